#include "channel/protocol/packetiser.hpp"

#include <algorithm>
#include <limits>

namespace weft::detail::protocol {
namespace {

using namespace std::chrono_literals;

constexpr duration report_delay = 1ms;
// A stream mostly carries requests and responses, and a busy server takes this long to send a packet that can carry the
// report.
constexpr duration stream_report_delay = 10ms;
constexpr std::size_t max_part_size = std::numeric_limits<std::uint16_t>::max();
// Time without demand after which packets shrink and extra receives are no longer posted.
constexpr duration demand_timeout = 100ms;
// Receives in addition to the peer's backlog, for packets in flight and for credit updates.
constexpr std::size_t spare_receives = 4;

}  // namespace

rail_state& packetiser::attach(rail_id id, rail& transport, std::uint8_t peer_receive_count) {
  const time_point now = time_.now();
  const receive_credit_counter credit_counter(transport.get_capabilities().initial_receives, peer_receive_count);
  rail_state& added = *rails_.emplace_back(std::make_unique<rail_state>(
      id, transport, transport.get_counters(), credit_counter, !parameters_.is_multi_rail, now, now));
  if (!primary_) {
    primary_ = &added;
    stats_ = &added.stats;
    last_receive_time_ = now;
  }
  transport.configure_receives(receive_size_, 0);
  if (parameters_.is_multi_rail) send_heartbeat(added);
  on_timer(now);
  return added;
}

void packetiser::detach(rail_id id) {
  WEFT_ASSERT(rails_.size() > 1 && find(id));
  const bool was_primary = primary_->id == id;
  if (was_primary) {
    seal_packet();
    unposted_count_ = sealed_.size();
    // A report on the lost rail may not have arrived.
    is_report_due_ = true;
  }
  std::erase_if(rails_, [&](const auto& state) { return state->id == id; });
  if (!was_primary) return;
  // Prefer the confirmed rail that received a packet most recently.
  std::iter_swap(rails_.begin(), std::ranges::max_element(rails_, {}, [](const auto& state) {
                   return std::pair(state->is_confirmed, state->last_receive_time);
                 }));
  primary_ = rails_.front().get();
  stats_ = &primary_->stats;
}

rail_state* packetiser::find(rail_id id) const noexcept {
  for (const auto& state : rails_) {
    if (state->id == id) return state.get();
  }
  return nullptr;
}

rail_state* packetiser::find_on_path(std::size_t index) const noexcept {
  const auto found = std::ranges::find(rails_, index, [](const auto& state) { return get_path_index(state->id); });
  return found == rails_.end() ? nullptr : found->get();
}

traffic_stats& packetiser::get_stats(rail_id id) noexcept {
  rail_state* main = find_on_path(get_path_index(id));
  return main ? main->stats : get_stats();
}

void packetiser::begin_packet(std::size_t requested_size) {
  if (open_packet_) [[unlikely]] {
    sizer_.on_demand(static_cast<std::size_t>(cursor_ - open_packet_->data) + requested_size);
    seal_packet();
  }
  const std::size_t size = sizer_.get_size_limit(written_sequence_ + 1);
  packet_ptr new_packet = primary_->transport.allocate(size);
  ++written_sequence_;
  cursor_ = new_packet->data + header_size;
  limit_ = new_packet->data + size;
  fill_target_ = sizer_.is_enlarged() ? new_packet->data + std::min(size, sizer_.get_fill_target()) : limit_;
  // `open_packet_` is null, which an assignment would check again.
  std::construct_at(&open_packet_, std::move(new_packet));
}

packet_ptr packetiser::take_open_packet() noexcept {
  open_packet_->size = static_cast<std::uint32_t>(cursor_ - open_packet_->data);
  cursor_ = fill_target_ = limit_ = nullptr;
  return std::move(open_packet_);
}

void packetiser::seal_packet() {
  if (!open_packet_) return;
  sealed_.reserve_one();
  sealed_.push_back({take_open_packet(), written_sequence_, std::exchange(open_response_count_, 0), primary_->id});
  ++unposted_count_;
}

void packetiser::write_parts(std::span<const segment> buffers, std::size_t size) {
  if (size >= min_long_message_size && supports_long_payloads(buffers)) return write_long_parts(buffers, size);
  sizer_.on_demand(size);
  if (sizer_.should_enlarge()) enlarge_packets();
  position cursor;
  for (bool is_last = false; !is_last;) {
    reserve_bytes(frame::message::overhead + std::min(size, min_part_size));
    const std::size_t free_bytes = static_cast<std::size_t>(limit_ - cursor_) - frame::message::overhead;
    const std::size_t part_size = std::min({size, free_bytes, max_part_size});
    is_last = part_size == size;
    byte_writer{cursor_}(is_last ? frame::type::message : frame::type::part, static_cast<std::uint16_t>(part_size));
    gather(buffers, cursor, {cursor_ + frame::message::overhead, part_size});
    cursor_ += frame::message::overhead + part_size;
    size -= part_size;
    // The provider can send this packet while the next is copied.
    if (!is_last && part_size == free_bytes) {
      sizer_.on_demand(static_cast<std::size_t>(cursor_ - open_packet_->data) + size);
      seal_packet();
      post_sealed();
    }
  }
  if (cursor_ < fill_target_) return;
  sizer_.on_demand(static_cast<std::size_t>(cursor_ - open_packet_->data));
  seal_packet();
}

void packetiser::enlarge_packets() {
  write(frame::packet_size{static_cast<std::uint32_t>(sizer_.get_large_size())});
  sizer_.enlarge(written_sequence_);
  shrink_deadline_ = time_.schedule_after(demand_timeout);
}

void packetiser::shrink_packets() {
  sizer_.shrink();
  shrink_deadline_ = never;
  write(frame::packet_size{static_cast<std::uint32_t>(parameters_.packet_size)});
  seal_packet();
  // The frame consumes one of the peer's large receives, and heartbeats consume the others.
  post_sealed();
  send_heartbeat(*primary_);
  report_now();
}

void packetiser::on(const frame::packet_size& change) {
  const std::size_t max_size = get_max_packet_size(parameters_, parameters_.local.window);
  if (change.size < parameters_.packet_size || change.size > max_size)
    throw_malformed("packet_size {} is outside the range {} to {}", change.size, parameters_.packet_size, max_size);
  receive_size_ = change.size;
  primary_->transport.configure_receives(receive_size_, primary_->planned_receives);
}

[[gnu::always_inline]] inline void packetiser::post_packet(rail_state& state, packet_ptr outgoing,
                                                           std::uint64_t sequence, bool uses_overflow) {
  const bool is_primary = &state == primary_;
  const std::size_t backlog = is_primary ? unposted_count_ : 0;
  encode_header(outgoing->data, state, sequence, uses_overflow ? receive_credit::overflow_marker : backlog);
  if (uses_overflow) state.credit_counter.refund_credit();
  state.transport.send(std::move(outgoing));
  // Only a report on the primary rail counts: nothing would retransmit one that is lost on another rail.
  if (is_primary) record_report();
}

void packetiser::flush() {
  if (!primary_) return;
  rail_state& state = *primary_;
  if (unposted_count_ > 0) post_sealed();
  if (open_packet_ && unposted_count_ == 0 && !is_suspended_ && state.may_send() &&
      (is_report_due_ || !state.transport.defers_packets())) {
    if (parameters_.is_multi_rail) {
      seal_packet();
      post_sealed();
    } else {
      if (queued_response_count_ > 0) {
        in_flight_response_count_ += queued_response_count_;
        queued_response_count_ = open_response_count_ = 0;
      }
      posted_sequence_ = written_sequence_;
      return post_packet(state, take_open_packet(), posted_sequence_);
    }
  }
  if (is_report_due_) send_heartbeat(state);
}

void packetiser::post_to_overflow() {
  // The peer prepares for the queue when it gets its first packet.
  if (!primary_ || !primary_->credit_counter.is_enabled() || primary_->may_send() || acknowledged_sequence_ == 0)
    return;
  seal_packet();
  post_sealed(true);
}

void packetiser::post_sealed(bool uses_overflow) {
  WEFT_ASSERT(primary_ && unposted_count_ <= sealed_.size());
  rail_state& state = *primary_;
  // Bounds the packets retained for a peer that does not acknowledge.
  while (unposted_count_ > 0 && !is_suspended_ && (uses_overflow || state.may_send()) &&
         (sealed_.size() - unposted_count_) * parameters_.packet_size < 4 * max_queued_bytes) {
    sealed_packet& next = sealed_[sealed_.size() - unposted_count_];
    if (next.allocating_rail != state.id) {
      packet_ptr copy = state.transport.allocate(next.bytes->size);
      std::ranges::copy(next.bytes->get_bytes(), copy->data);
      copy->size = next.bytes->size;
      state.stats.bytes_copied += copy->size;
      next.bytes = std::move(copy);
      next.allocating_rail = state.id;
    }
    if (uses_overflow && !state.transport.reserve_overflow(next.bytes->size)) return;
    next.allocating_rail = rail_id::none;
    --unposted_count_;
    posted_sequence_ = std::max(posted_sequence_, next.sequence);
    post_packet(state, packet_ptr::share(*next.bytes), next.sequence, uses_overflow);
    if (parameters_.is_multi_rail) continue;
    queued_response_count_ -= next.response_count;
    in_flight_response_count_ += sealed_.pop_front().response_count;
  }
}

bool packetiser::send_heartbeat(rail_state& state) {
  if (!state.may_send()) return false;
  packet_ptr heartbeat = state.transport.allocate(header_size);
  heartbeat->size = static_cast<std::uint32_t>(header_size);
  post_packet(state, std::move(heartbeat), 0);
  return true;
}

void packetiser::release_acknowledged() noexcept {
  while (!sealed_.empty() && sealed_.front().sequence <= acknowledged_sequence_)
    queued_response_count_ -= sealed_.pop_front().response_count;
  unposted_count_ = std::min(unposted_count_, sealed_.size());
}

bool packetiser::accept_multi_rail_sequence(std::uint64_t sequence) {
  constexpr std::uint64_t packets_per_report = 32;
  release_acknowledged();
  if (sequence == 0) return false;
  if (sequence > received_sequence_ + 1)
    throw_malformed("packet sequence {} does not match expected {}", sequence, received_sequence_ + 1);
  sequence % packets_per_report == 0 ? report_now() : report_soon();
  if (sequence <= received_sequence_) return false;
  ++received_sequence_;
  return true;
}

void packetiser::on_backlog(rail_state& state, std::size_t packets) {
  has_seen_backlog_ = true;
  if (trim_deadline_ == never) trim_deadline_ = time_.schedule_after(demand_timeout);
  const std::size_t receive_count =
      std::min<std::size_t>(2 * packets, parameters_.local.window / parameters_.packet_size) + spare_receives;
  if (receive_count <= state.planned_receives) return;
  state.planned_receives = receive_count;
  state.transport.configure_receives(receive_size_, receive_count);
}

void packetiser::record_activity(rail_state& state, time_point now) noexcept {
  // After silence on all rails, activity on one rail is no evidence that the others have failed.
  if (parameters_.is_multi_rail && now - last_receive_time_ > parameters_.local.rail_timeout / 2) {
    for (const auto& other : rails_) other->last_receive_time = now;
  }
  state.is_confirmed = true;
  state.last_receive_time = last_receive_time_ = now;
}

void packetiser::schedule_report() {
  report_deadline_ = time_.schedule_after(parameters_.kind == framing::bytes ? stream_report_delay : report_delay);
  has_reported_ = false;
  can_defer_timestamps_ = !parameters_.is_multi_rail;
}

// A quarter of the peer's shortest timeout.
duration packetiser::get_heartbeat_period() const noexcept {
  const auto& peer = parameters_.peer;
  if (!parameters_.is_multi_rail) return peer.peer_timeout / 4;
  if (peer.peer_timeout == duration::zero()) return peer.rail_timeout / 4;
  return std::min(peer.peer_timeout, peer.rail_timeout) / 4;
}

void packetiser::on_timer(time_point now) {
  if (time_.has_passed(shrink_deadline_, now)) {
    if (sizer_.consume_demand()) {
      shrink_deadline_ = time_.schedule_after(demand_timeout);
    } else {
      shrink_packets();
    }
  }
  if (time_.has_passed(trim_deadline_, now)) {
    trim_deadline_ = std::exchange(has_seen_backlog_, false) ? time_.schedule_after(demand_timeout) : never;
    for (const auto& state : rails_) {
      if (trim_deadline_ != never) break;
      state->planned_receives = 0;
      state->transport.configure_receives(receive_size_, 0);
    }
  }
  if (sealed_.empty() && report_deadline_ == never) sealed_.clear();
  if (time_.has_passed(report_deadline_, now)) {
    report_deadline_ = never;
    can_defer_timestamps_ = false;
    // While packets flow, the next one will probably carry the report.
    if (is_report_pending_) has_reported_ ? report_soon() : report_now();
  }
  if (const duration period = get_heartbeat_period(); period > duration::zero()) {
    // Even on a busy rail, which costs less than a timestamp for each packet.
    for (const auto& state : rails_) {
      if (now - state->last_heartbeat_time >= period / 2 && send_heartbeat(*state)) state->last_heartbeat_time = now;
    }
    time_.schedule_periodic_wakeup(now, period);
  }
  // A local stall is detected only by a late timer, so the timer must expire several times within each timeout.
  if (parameters_.local.peer_timeout > duration::zero())
    time_.schedule_periodic_wakeup(now, parameters_.local.peer_timeout / 4);
  if (parameters_.is_multi_rail) time_.schedule_periodic_wakeup(now, parameters_.local.rail_timeout / 4);
}

// On a slow link one packet can take longer than any timeout, so partially received packets count as activity.
void packetiser::poll_transport_activity(rail_state& state, time_point now) noexcept {
  const auto idle_duration = state.transport.get_time_since_receive();
  if (!idle_duration) return;
  state.last_receive_time = std::max(state.last_receive_time, now - *idle_duration);
  last_receive_time_ = std::max(last_receive_time_, state.last_receive_time);
}

rail_state* packetiser::find_silent_rail(time_point now) {
  if (now - last_receive_time_ > parameters_.local.rail_timeout / 2 || rails_.size() < 2) return nullptr;
  for (const auto& state : rails_) {
    if (now >= state->last_receive_time + parameters_.local.rail_timeout) poll_transport_activity(*state, now);
    if (time_.has_passed(state->last_receive_time + parameters_.local.rail_timeout, now)) return state.get();
  }
  return nullptr;
}

bool packetiser::has_peer_timed_out(time_point now) {
  if (std::exchange(has_untimed_receive_, false)) record_activity(*primary_, now);
  const duration timeout = parameters_.local.peer_timeout;
  if (timeout == duration::zero()) return false;
  if (now >= last_receive_time_ + timeout) {
    for (const auto& state : rails_) poll_transport_activity(*state, now);
  }
  return time_.has_passed(last_receive_time_ + timeout, now);
}

void packetiser::clear() noexcept {
  primary_ = nullptr;
  stats_ = &unassigned_stats_;
  rails_.clear();
  open_packet_ = {};
  sealed_.clear();
  cursor_ = fill_target_ = limit_ = nullptr;
  unposted_count_ = 0;
  is_report_pending_ = is_report_due_ = has_untimed_receive_ = false;
}

}  // namespace weft::detail::protocol
