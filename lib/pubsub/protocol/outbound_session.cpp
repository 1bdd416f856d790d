#include "pubsub/protocol/outbound_session.hpp"

namespace weft::detail::pubsub {

void outgoing_message::begin_frame(const frame_header& frame, std::optional<record_header> record) {
  byte_writer out(header.data());
  frame.write(out);
  if (record) record->write(out);
  append(out.get_written());
}

void outbound_session::on_frame(const_segment frame) {
  byte_reader in(frame);
  const frame_header header = read_frame_header(in);
  if (state_ == session_state::awaiting_hello && header.type == frame_type::hello) return on_hello(header, in);
  if (is_refused() || state_ == session_state::stopped) return;
  if (!is_admitted() || !in.get_remaining().empty())
    throw_malformed("type {:#x} with size {} is unexpected", std::to_underlying(header.type), frame.size());
  switch (header.type) {
    case frame_type::subscribe:
    case frame_type::unsubscribe:
      change_subscription({header.first, header.second}, header.type == frame_type::subscribe);
      ++request_count_;
      return;
    case frame_type::credit:
      if (header.first < consumed_cost_ || header.first > sent_cost_)
        throw_malformed("credit {} is outside the range from {} to {}", header.first, consumed_cost_, sent_cost_);
      consumed_cost_ = header.first;
      return;
    case frame_type::release:
      return release_lease(header.first);
    default:
      throw_malformed("type {:#x} is not a subscriber's", std::to_underlying(header.type));
  }
}

void outbound_session::on_hello(const frame_header& hello, byte_reader& in) {
  if (hello.first > std::to_underlying(overflow_policy::drop_oldest) || hello.second < min_receive_window ||
      hello.second > max_receive_window || in.get_remaining().size() % encoded_range_size != 0) {
    throw_malformed("a hello has overflow policy {}, window {} and {} bytes of ranges", hello.first, hello.second,
                    in.get_remaining().size());
  }
  const bool is_blocking_policy = hello.first == std::to_underlying(overflow_policy::block_publisher);
  if (is_blocking_policy && !options_.allow_blocking_subscribers) {
    refusal_ = refusal::blocking_policy;
  } else if (!try_admit()) {
    refusal_ = refusal::subscriber_limit;
  }
  state_ = is_refused() ? session_state::refusing : session_state::admitted;
  if (is_refused()) return;
  is_blocking_ = is_blocking_policy;
  window_ = hello.second;
  request_count_ = 1;
  while (!in.get_remaining().empty()) {
    topic_range range;
    in(range.first, range.last);
    change_subscription(range, true);
  }
}

// After `std::bad_alloc` the session is stopped, which needs every range of the router to be in `ranges_`.
void outbound_session::change_subscription(topic_range range, bool is_subscribed) {
  range_set::change planned;
  try {
    planned = ranges_.plan_change(range, is_subscribed);
  } catch (const failure& cause) {
    throw_malformed("{}", cause.what());
  }
  ranges_.apply_change(planned);
  for (const topic_range removed : planned.removed) routes_.remove_range(removed, *this);
  for (const topic_range added : planned.added) routes_.add_range(added, *this);
}

void outbound_session::push_entry(queue_entry entry) {
  const std::size_t cost = get_entry_cost(entry.bytes.size());
  queue_.push_back(std::move(entry));
  add_queued_bytes(cost);
}

// The newest entry stays, so that a publication always follows to report the drops.
void outbound_session::drop_oldest() noexcept {
  while (queued_bytes_ > options_.max_queued_bytes && queue_.size() > 1) dropped_count_ += pop_entry().count;
}

outbound_session::queue_entry outbound_session::pop_entry() noexcept {
  queued_bytes_ -= get_entry_cost(queue_.front().bytes.size());
  return queue_.pop_front();
}

bool outbound_session::prepare_message(outgoing_message& message) {
  if (long_payload_.owner) {
    message.append(long_payload_.bytes);
    message.owners.push_back(std::move(long_payload_.owner));
  } else if (state_ == session_state::refusing) {
    message.begin_frame({frame_type::refuse, std::to_underlying(refusal_), options_.max_subscribers});
    state_ = session_state::stopped;
  } else if (acknowledged_count_ != request_count_) {
    acknowledged_count_ = request_count_;
    message.begin_frame({frame_type::acknowledge, request_count_});
  } else if (!queue_.empty()) {
    return has_credit() && prepare_publications(message);
  } else if (drain_ == drain_state::end_pending && is_admitted()) {
    drain_ = drain_state::draining;
    message.begin_frame({frame_type::end});
  }
  return !message.parts.empty();
}

bool outbound_session::prepare_publications(outgoing_message& message) {
  constexpr std::size_t max_part_count = 512;
  const queue_entry& first = queue_.front();
  const record_header record{static_cast<std::uint32_t>(first.bytes.size()), first.topic};
  if (first.kind == entry_kind::lease) {
    const pool_lookup lookup = export_lease(first);
    if (lookup.is_pending) return false;
    if (lookup.reference) {
      message.begin_frame({frame_type::mapped, lookup.reference->slot, lookup.reference->offset}, record);
      pop_entry();
      record_frame(message.size);
      return true;
    }
  }

  const std::uint64_t gap_size = dropped_count_ - std::exchange(reported_dropped_count_, dropped_count_);
  const auto append_next_entry = [&] {
    message.append(queue_.front().bytes);
    message.owners.push_back(pop_entry().owner);
  };
  if (first.kind == entry_kind::records) {
    message.begin_frame({frame_type::batch, gap_size});
    do {
      append_next_entry();
    } while (!queue_.empty() && queue_.front().kind == entry_kind::records && message.parts.size() < max_part_count &&
             message.size + queue_.front().bytes.size() <= std::min(2 * batch_size, window_));
  } else if (record.size <= max_inline_size) {
    message.begin_frame({frame_type::batch, gap_size}, record);
    append_next_entry();
  } else {
    message.begin_frame({frame_type::long_record, gap_size}, record);
    long_payload_ = pop_entry();
    record_frame(record.size);
    return true;
  }
  record_frame(message.size);
  return true;
}

void outbound_session::begin_drain(bool sends_end) noexcept {
  if (drain_ == drain_state::none) drain_ = sends_end ? drain_state::end_pending : drain_state::draining;
}

void outbound_session::stop() noexcept {
  for (const auto& [first, last] : std::exchange(ranges_, {})) routes_.remove_range({first, last}, *this);
  queue_.clear();
  long_payload_ = {};
  queued_bytes_ = 0;
  acknowledged_count_ = request_count_;
  state_ = session_state::stopped;
}

}  // namespace weft::detail::pubsub
