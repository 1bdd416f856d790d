#include "rpc/protocol/server_session.hpp"

#include <algorithm>
#include <atomic>
#include <bit>

namespace weft::detail::calls {
namespace {

using stage = server_call::stage;

// Limit on a timeout and on a client's clock value, so that their sums cannot overflow.
constexpr duration max_duration = std::chrono::years(70);
// The backlog limit of a server, and that of each connection while the server is above its limit, relative to
// `max_message_size`.
constexpr std::size_t server_backlog_factor = 4;
constexpr std::size_t reduced_backlog_divisor = 64;
// Two NTP-disciplined clocks drift apart by at most 1 / `drift_divisor`.
constexpr int drift_divisor = 1000;

// Each connection has its own range of serial numbers, so that an attachment from another connection is rejected.
std::uint64_t allocate_serial_range() noexcept {
  static std::atomic<std::uint64_t> connection_count = 0;
  return connection_count++ << 40U;
}

duration read_duration(frame_reader& in) {
  const duration value(in.read<duration::rep>());
  if (value < duration::zero() || value > max_duration) {
    throw_protocol_violation("time {} ns is out of range", value.count());
  }
  return value;
}

}  // namespace

server_session::server_session(host& owner_host, link& connection_link, const rpc::server_options& options) noexcept
    : host_(owner_host), link_(connection_link), options_(options), serial_(allocate_serial_range()) {
  large_value_budget_.set_limit(options.max_message_size);
}

template <class Visit>
void server_session::for_each_call(Visit visit) {
  for (const auto& call : slots_) {
    if (call) visit(*call);
  }
}

void server_session::send_welcome(server_id server) {
  if (std::exchange(is_accepting_calls_, true)) return;
  server_id_ = server;
  is_welcome_pending_ = true;
  send_queue_.schedule(*this);
}

void server_session::shut_down() {
  if (!is_accepting_calls_ || is_welcome_pending_) return end();
  if (std::exchange(is_closing_, true)) return;
  is_closing_pending_ = true;
  send_queue_.schedule(*this);
  stream_deadline_ = host_.now() + std::min<std::chrono::milliseconds>(options_.stream_grace, std::chrono::years(10));
  host_.schedule_timer(stream_deadline_);
}

void server_session::end() {
  if (!std::exchange(is_open_, false)) return;
  for_each_call([](server_call& call) { call.cancel(outcome::interrupted); });
  link_.close();
}

void server_session::process_send_queue() {
  if (is_open_) send_queue_.process_send_queue();
  if (sendable_.bytes + blocked_.bytes + reported_backlog_bytes_ != 0 || may_pause_handlers_) process_backlog();
  if (is_closing_ && is_open_ && call_count_ == 0 && link_.is_writable()) {
    link_.send_fields(frame_type::closed);
    end();
  }
  if (ended_calls_.method && (!link_.has_batched_frames() || !is_open_)) record_ended_calls();
}

sender::pending_frame server_session::get_pending_frame() const noexcept {
  return is_welcome_pending_ || is_closing_pending_ || is_pong_pending_ ? pending_frame::short_frame
                                                                        : pending_frame::none;
}

void server_session::send_next() {
  if (std::exchange(is_welcome_pending_, false)) {
    frame_header header(frame_type::welcome);
    header.add_version();
    header.out(static_cast<std::uint32_t>(options_.max_calls_per_connection),
               static_cast<std::uint32_t>(options_.max_message_size), server_id_);
    link_.send(header);
  } else if (std::exchange(is_closing_pending_, false)) {
    link_.send_fields(frame_type::closing);
  } else if (std::exchange(is_pong_pending_, false)) {
    link_.send_fields(frame_type::pong);
  }
  send_queue_.schedule(*this);
}

void server_session::on_frame(message_bytes&& frame) {
  if (!is_open_) return;
  frame_reader in({frame.get(), frame.get_deleter().size});
  if (max_reply_size_ == 0) return on_hello(in);
  const auto type = in.read<frame_type>();
  if (type == frame_type::call) return on_call(in, frame);
  if (type == frame_type::ping) {
    is_pong_pending_ = true;
    return send_queue_.schedule(*this);
  }
  on_call_frame(type, in, frame);
}

void server_session::on_call_frame(frame_type type, frame_reader& in, message_bytes& frame) {
  const bool is_cancellation = type == frame_type::cancel || type == frame_type::expire;
  const bool is_stream_frame = type == frame_type::value || type == frame_type::more || type == frame_type::finish;
  if (!is_cancellation && !is_stream_frame && type != frame_type::credit) {
    throw_protocol_violation("unexpected frame type {}", std::to_underlying(type));
  }
  const auto slot = in.read<std::uint32_t>();
  if (slot >= slots_.size()) throw_protocol_violation("frame for slot {}, which has never had a call", slot);
  server_call* const call = slots_[slot].get();
  if (!call) return;  // The frame has crossed the reply in flight.
  if (is_cancellation) return call->cancel(type == frame_type::expire ? outcome::expired : outcome::cancelled);
  if (!is_stream_frame) return call->add_credit(in.read<std::uint64_t>());
  if (type != frame_type::more || call->current_stage != stage::receiving)
    return call->on_stream_frame(type, in, frame);
  call->incoming.append_fragment(in.rest());
  if (!call->incoming.is_incomplete()) on_request(*call);
}

void server_session::on_hello(frame_reader& in) {
  in.expect_version(frame_type::hello);
  const auto limit = in.read<std::uint32_t>();
  if (limit < min_message_limit) throw_protocol_violation("message size limit {} is below 1 KiB", limit);
  clock_offset_time_ = host_.now();
  clock_offset_ = clock_offset_time_.time_since_epoch() - read_duration(in);
  max_reply_size_ = limit;
}

void server_session::on_call(frame_reader& in, message_bytes& frame) {
  std::uint32_t slot = 0;
  std::uint8_t flags = 0;
  in(slot, flags);
  if (!is_accepting_calls_ || slot >= options_.max_calls_per_connection || (slot < slots_.size() && slots_[slot])) {
    throw_protocol_violation("call in slot {}, which is in use or outside the announced limit", slot);
  }
  if (slot >= slots_.size()) slots_.resize(slot + 1);
  slots_[slot] = std::make_unique<server_call>(*this, call_id{slot, ++serial_});
  server_call& call = *slots_[slot];
  ++call_count_;
  call.kind = static_cast<method_kind>(flags & call_flag::kind_mask);
  call.has_metadata = (flags & call_flag::metadata) != 0;
  const bool has_deadline = (flags & call_flag::deadline) != 0;
  call.arrival_time = has_deadline ? host_.now() : host_.get_batch_time();
  if (has_deadline) read_deadline(call, in, (flags & call_flag::new_clock) != 0);
  const std::string_view name = to_text(in.take(in.read<std::uint8_t>()));
  call.attachment_count = in.read<std::uint16_t>();
  const std::size_t size = in.read<std::uint32_t>();
  if (size > fragment_size) fragmented_request_bytes_ += call.fragmented_size = size;
  if (std::max(size, fragmented_request_bytes_) > options_.max_message_size || in.rest().size() > size ||
      call.attachment_count > max_attachment_count) {
    throw_protocol_violation("request of {} bytes with {} attachments exceeds the limits", size, call.attachment_count);
  }

  call.method = host_.find_method(name);
  call.is_counted =
      call.method && call.method->kind == call.kind && !is_closing_ && host_.try_admit_call(admitted_call_count_);
  call.is_counted ? void(++admitted_call_count_) : reject_call(call, name);
  // A shutdown does not wait for the rest of a request that it rejects.
  if (is_closing_ && in.rest().size() < size) return call.set_reply(outcome::unavailable);
  call.incoming.begin(size, in.rest(), frame);
  if (!call.incoming.is_incomplete()) on_request(call);
}

void server_session::reject_call(server_call& call, std::string_view name) {
  if (call.method && call.method->kind != call.kind) {
    call.rejection_code = static_cast<std::uint8_t>(std::to_underlying(call.method->kind) + 1);
    call.method = nullptr;
  }
  if (!call.method) call.unknown_name.append(name);
  call.rejection = is_closing_ ? outcome::unavailable : call.method ? outcome::overloaded : outcome::unknown_method;
}

// A call may have been queued while this process was stopped or busy. The amount by which `offset` exceeds
// `expected_offset` estimates that delay.
void server_session::read_deadline(server_call& call, frame_reader& in, bool has_new_clock) {
  const time_point now = call.arrival_time;
  const duration offset = now.time_since_epoch() - read_duration(in);
  const duration time_left = read_duration(in);
  const duration expected_offset = clock_offset_ + (now - clock_offset_time_) / drift_divisor;
  if (has_new_clock || offset <= expected_offset) {
    clock_offset_ = offset;
    clock_offset_time_ = now;
  }
  call.start_deadline =
      now + time_left - (has_new_clock ? duration::zero() : std::max(offset - expected_offset, duration::zero()));
  if (call.is_stream()) return;
  call.deadline = now + time_left;
  deadlines_.set_timeout(call, *call.deadline);
  host_.schedule_timer(*call.deadline);
}

void server_session::on_request(server_call& call) {
  call.request = call.incoming.bytes();
  const bool is_valid = call.read_request_prefix();
  if (call.rejection) return call.set_reply(*call.rejection, {}, call.rejection_code);
  is_valid ? dispatch(call) : call.set_reply(outcome::bad_message);
}

void server_session::dispatch(server_call& call) {
  call.operation::unlink();
  call.current_stage = stage::dispatched;
  host_.dispatch(call);
}

bool server_session::begin_call(server_call& call) {
  WEFT_ASSERT(call.current_stage == stage::dispatched);
  if (call.is_cancelled() || (call.start_deadline != never && host_.now() >= call.start_deadline)) {
    call.set_reply(outcome::late);
    return false;
  }
  call.current_stage = may_pause_handlers_ && try_wait(call, sendable_) ? stage::deferred : stage::running;
  return call.current_stage == stage::running;
}

// The interceptors have run, so the client must not hear `late`, which would let it move the call to another server.
bool server_session::begin_blocking_call(server_call& call) {
  call.start_deadline = never;
  if (call.deadline && host_.now() >= *call.deadline) call.cancel(outcome::expired);
  call.current_stage = stage::dispatched;
  return begin_call(call);
}

// A handler that has a transfer pending holds its memory already, and must be able to cancel that transfer.
bool server_session::try_pause_handler(server_call& call, operation& resumption) {
  if (call.current_stage != stage::running || call.is_cancelled() || call.has_transfers()) return false;
  if (!try_wait(call, call.has_credit() ? sendable_ : blocked_)) return false;
  call.resumption = &resumption;
  return true;
}

void server_session::resume_paused_handler(server_call& call) {
  call.operation::unlink();
  host_.resume_handler(*std::exchange(call.resumption, nullptr));
}

// Only the connection's own backlog can make this true, so no connection waits for another one's client.
bool server_session::is_full(const backlog& part) const noexcept {
  const std::size_t limit = options_.max_message_size;
  return part.bytes > limit / reduced_backlog_divisor &&
         (part.bytes > limit || host_.get_server_backlog() > server_backlog_factor * limit);
}

bool server_session::try_wait(server_call& call, backlog& part) {
  const bool was_first = std::exchange(call.was_first_waiter, false);
  if (!call.method->has_long_messages || !is_full(part)) return false;
  was_first ? part.waiting_calls.push_front(call) : part.waiting_calls.push_back(call);
  return true;
}

// Wakes one call at a time, because its reply may fill the backlog again. That call's next event wakes the next one.
void server_session::process_backlog() {
  const std::size_t bytes = sendable_.bytes + blocked_.bytes;
  if (bytes != reported_backlog_bytes_) host_.add_server_backlog(bytes - std::exchange(reported_backlog_bytes_, bytes));
  may_pause_handlers_ = false;
  for (backlog* part : {&sendable_, &blocked_}) {
    auto* const call = static_cast<server_call*>(part->waiting_calls.front());
    may_pause_handlers_ =
        may_pause_handlers_ || call || part->bytes > options_.max_message_size / reduced_backlog_divisor;
    if (!call || is_full(*part)) continue;
    call->was_first_waiter = true;
    call->current_stage == stage::deferred ? dispatch(*call) : resume_handler(*call);
  }
}

server_call* server_session::find_call(call_id id) const noexcept {
  server_call* const call = id.slot < slots_.size() ? slots_[id.slot].get() : nullptr;
  return call && call->id.serial == id.serial ? call : nullptr;
}

void server_session::on_transferred(call_transfer& op) { find_call(op.call)->on_transferred(op); }

void server_session::on_timer() {
  host_.reset_timer_expiry();
  const time_point now = host_.now();
  while (server_call* call = deadlines_.pop_expired(now)) {
    // A call that is still receiving fragments is rejected as late by `begin_call`.
    if (call->current_stage != stage::receiving) call->cancel(outcome::expired);
  }
  if (now >= stream_deadline_) {
    stream_deadline_ = never;
    for_each_call([](server_call& call) {
      // A client could keep an incomplete request, and so the shutdown, waiting for ever.
      if (call.current_stage == stage::receiving) return call.cancel(outcome::unavailable);
      if (call.is_stream()) call.cancel(outcome::interrupted);
    });
  }
  host_.schedule_timer(std::min(deadlines_.get_next_expiry(), stream_deadline_));
}

void server_session::record_ended_calls() noexcept {
  using histogram = rpc::latency_histogram;
  rpc::method_stats& stats = std::exchange(ended_calls_.method, nullptr)->stats;
  const std::uint32_t call_count = ended_calls_.call_count;
  stats.calls += call_count;
  stats.errors += ended_calls_.error_count;
  const duration latency = host_.now() - ended_calls_.arrival_time;
  // The bound of bucket n is 4^n microseconds.
  const auto microseconds = static_cast<std::uint64_t>((latency - duration(1)) / std::chrono::microseconds(1));
  const auto bucket = static_cast<std::size_t>(std::bit_width(microseconds) + 1) / 2;
  stats.latency.buckets[std::min(bucket, histogram::size - 1)] += call_count;
  stats.latency.sum += call_count * latency;
}

void server_session::remove_call(server_call& call) noexcept {
  WEFT_ASSERT(call.current_stage == stage::replied && slots_[call.id.slot].get() == &call);
  if (call.method) {
    if (call.method != ended_calls_.method || call.arrival_time != ended_calls_.arrival_time) {
      if (ended_calls_.method) record_ended_calls();
      ended_calls_ = {call.method, call.arrival_time};
    }
    ++ended_calls_.call_count;
    ended_calls_.error_count += call.has_failed() ? 1U : 0U;
  }
  if (call.is_counted) {
    --admitted_call_count_;
    host_.release_call();
  }
  fragmented_request_bytes_ -= call.fragmented_size;
  update_backlog(call.backlog_share, {});
  --call_count_;
  call.operation::unlink();
  call.sender::unlink();
  call.clear_timeout();
  std::unique_ptr<server_call> ended = std::move(slots_[call.id.slot]);
  host_.on_call_ended(ended);
}

}  // namespace weft::detail::calls
