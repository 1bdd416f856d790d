#include "tagged/channel_link.hpp"

#include "channel/receive_failure.hpp"
#include "memory/range_check.hpp"
#include "tagged/protocol/peer_session.hpp"
#include "transport/silent_client_monitor.hpp"

namespace weft::detail::tagged {
namespace {

// `run()` waits for a peer's acknowledgement for two of these, since the peer may be blocked outside its event loop.
constexpr auto hold_period = std::chrono::milliseconds(5);
// A sender that makes no progress for this long no longer keeps other senders' messages from a receive.
constexpr auto stall_timeout = std::chrono::milliseconds(500);

}  // namespace

channel_link::channel_link(std::shared_ptr<endpoint> parent, owner& link_owner, session_context& context,
                           const protocol::negotiated_parameters& parameters)
    : connection(*engine::from(parent->fabric()), parameters),
      link_session(context),
      parent_(std::move(parent)),
      owner_(link_owner),
      loop_(*engine::from(parent_->fabric())),
      hold_timer_(loop_, [this] { on_hold_timer(); }),
      stall_timer_(loop_, [this] { on_stall_timer(); }),
      introduction_timer_(loop_,
                          [this] {
                            if (is_introducing()) close(status::aborted);
                          }),
      probe_timer_(loop_, [this] { on_probe_timer(); }) {
  // The link takes each message at once, so the endpoint's window should be the only limit.
  get_session().extend_window(queue_memory::capacity);
  receive_.id = allocate_operation_id();
  receive_.kind = transfer::opcode::receive;
  receive_.mode = receive_operation::receive_mode::next_size;
}

void channel_link::on_established() {
  loop_.defer(process_task_);
  if (!get_session().get_parameters().is_client) introduction_timer_.expire_after(handshake_timeout);
  probe_start_time_ = clock::now();
  on_probe_timer();
  owner_.on_link_established(*this);
}

void channel_link::check_connection() {
  const long time = read_tick_time();
  if (std::exchange(last_check_time_, time) == time) return;
  fail_if_inherited();
  if (get_rails().poll_disconnection()) stop_sending();
}

void channel_link::on_probe_timer() {
  const std::chrono::milliseconds timeout = parent_->get_options().peer_timeout;
  if (timeout.count() == 0 || get_rails().empty() || get_info().provider == shm::provider_name) return;
  // The connection may have been idle, without probes, while its handshake waited for an event loop.
  if (const auto silent_rail = get_rails().probe_peer_host(timeout);
      silent_rail && clock::now() - probe_start_time_ >= timeout) {
    if (get_rails().size() == 1) {
      return fail({status::timed_out,
                   format_text("the peer's host has not responded for {} ms (peer_timeout)", timeout.count())});
    }
    get_session().drop_rail(*silent_rail, status::timed_out);
    return probe_timer_.expire_after({});
  }
  // A multiple of the period, so that idle links share their wakeups.
  const clock::duration period = std::max(timeout / 4, std::chrono::milliseconds(100));
  probe_timer_.expire_after(period - clock::now().time_since_epoch() % period);
}

std::uint64_t channel_link::get_progress_count() noexcept {
  const traffic_stats totals = get_stats();
  // The copies of this side's own messages show nothing about the peer.
  return get_session().get_packets().get_received_sequence() + totals.bytes_zero_copy + totals.bytes_copied -
         totals.bytes_sent;
}

void channel_link::watch_payloads() {
  if (stall_timer_.is_set()) return;
  progress_count_ = get_progress_count();
  stall_timer_.expire_after(stall_timeout);
}

void channel_link::on_stall_timer() {
  try {
    if (check_payloads(get_progress_count() != progress_count_)) watch_payloads();
  } catch (...) {
    fail(get_receive_failure());
  }
}

void channel_link::write(std::span<const segment> buffers, std::size_t size, bool has_application_data) {
  send_.buffers = buffers;
  send_.size = size;
  send_.is_in_progress = false;
  has_application_data_ = has_application_data;
  if (has_device_memory() && try_start_device_operation(send_)) return;
  is_writing_ = true;
  get_session().send(send_);
  is_writing_ = false;
}

void channel_link::cancel_write() {
  if (device_ && device_->send_id != operation_id::none) return cancel_device_operation(device_->send_id);
  get_session().cancel(operation_id::none, &send_);
}

[[gnu::flatten]] bool channel_link::try_consume(const_segment frame) {
  static_assert(protocol::max_packet_size < min_checked_size, "the receive's buffer would need a range check");
  tagged_transfer* const op = try_deliver(frame);
  if (!op) return false;
  count_transfer(transfer::opcode::receive, op->transferred, get_endpoint_counters());
  loop_.complete_unlinked(*op, status::ok);
  hold_event_loop();
  if (is_report_due()) loop_.defer(process_task_);
  return true;
}

void channel_link::read_payload(std::span<const segment> buffers, std::size_t size) {
  receive_.mode = receive_operation::receive_mode::fill_buffers;
  receive_.buffers = buffers;
  receive_.size = size;
  receive_.is_in_progress = false;
  receive_state_ = receive_state::pending;
  if (!has_device_memory() || !try_start_device_operation(receive_)) get_session().receive(receive_);
}

void channel_link::cancel_payload() {
  if (device_ && device_->receive_id != operation_id::none) return cancel_device_operation(device_->receive_id);
  get_session().cancel(receive_.id, receive_state_ == receive_state::pending ? &receive_ : nullptr);
}

void channel_link::complete(operation& op, status result) {
  if (&op == &send_) {
    if (has_application_data_) mark_application_data();
    on_written(result);
    if (is_writing_) return;
  } else if (&op == &receive_) {
    op.result = result;
    receive_state_ = receive_state::completed;
    if (is_closed()) finish_receive();
  } else if (static_cast<transfer&>(op).kind <= transfer::opcode::receive) {
    return loop_.complete(op, result);  // A `device_operation`, or a receive on its behalf.
  } else {
    const bool is_reset = result == status::broken_pipe || result == status::timed_out;
    return parent_->complete(static_cast<transfer&>(op), is_reset ? status::connection_reset : map_result(result));
  }
  schedule_processing();
}

void channel_link::schedule_processing() noexcept {
  if (is_closed()) return;
  // A ready handler will probably start the receive for the next message, which saves a copy.
  loop_.has_handlers_ready() ? loop_.defer_after_handlers(process_task_) : loop_.defer(process_task_);
}

void channel_link::process_events() {
  try {
    send_queued();
    // A peer on shared memory can supply frames as fast as they are taken.
    constexpr int max_frames_per_call = 256;
    for (int count = 0; !is_closed() && receive_state_ != receive_state::pending; ++count) {
      if (count == max_frames_per_call) return loop_.defer_throttled(process_task_);
      // The handler will probably start the receive for the next message, which saves a copy.
      if (receive_next()) return is_closed() ? void() : loop_.defer(yield_task_);
    }
  } catch (...) {
    fail(get_receive_failure());
  }
}

// Returns whether a receive of the application has completed.
bool channel_link::receive_next() {
  protocol::session& session = get_session();
  const bool has_completed = receive_state_ == receive_state::completed;
  if (has_completed) finish_receive();
  if (is_closed() || receive_state_ != receive_state::idle) return false;
  if (const auto size = session.get_immediate_size()) {
    std::array<std::byte, message_header_size> header{};
    if (*size >= header.size()) session.peek(header);
    hold_event_loop();
    return on_frame(header, *size);
  }
  if (has_completed && receive_.transferred > 0)
    throw failure(status::malformed_frame, format_text("a frame of {} bytes is too long", receive_.transferred));
  receive_state_ = receive_state::pending;
  session.receive(receive_);
  return false;
}

void channel_link::finish_receive() {
  if (receive_.source) receive_.source->take_result(receive_);
  receive_state_ = receive_state::idle;
  using enum receive_operation::receive_mode;
  if (std::exchange(receive_.mode, next_size) == next_size) {
    if (receive_.result != status::ok) on_lost(receive_.result);
    return;
  }
  receive_.size = 0;
  receive_.is_in_progress = false;
  mark_application_data();
  on_payload(receive_.result, std::exchange(receive_.transferred, 0), is_copy_error(receive_.result));
}

void channel_link::fail(const failure& cause) {
  parent_->report("the link with " + get_info().remote.to_string() + " has failed: " + cause.what());
  get_session().fail(cause.get_code(), cause.what());
  on_lost(cause.get_code());
}

void channel_link::close_channel() {
  process_task_.cancel();
  yield_task_.cancel();
  introduction_timer_.cancel();
  probe_timer_.cancel();
  stall_timer_.cancel();
  if (receive_state_ == receive_state::completed) finish_receive();
  if (device_) close_device_state();
  get_session().close();
  hold_event_loop();
  owner_.on_link_closed(*this);
}

void channel_link::on_ended(status cause, const std::string& text) {
  release_event_loop();
  hold_timer_.cancel();
  connection::on_ended(cause, text);
}

// A channel keeps `run()` from returning until its peer has acknowledged everything. A link does so only until the
// application's data has left this process or, once it is closed, has been acknowledged.
void channel_link::set_work_pending(bool is_pending) {
  is_work_pending_ = is_pending;
  is_pending ? hold_event_loop() : release_event_loop();
}

void channel_link::begin_hold() {
  is_holding_ = true;
  loop_.work_started();
  if (!hold_timer_.is_set()) hold_timer_.expire_after(hold_period);
}

void channel_link::release_event_loop() noexcept {
  if (std::exchange(is_holding_, false)) loop_.work_finished();
}

void channel_link::on_hold_timer() {
  const protocol::packetiser& packets = get_session().get_packets();
  const bool is_blocked = std::exchange(held_sequence_, packets.get_posted_sequence()) == packets.get_posted_sequence();
  if (is_blocked && !is_closed() && packets.get_written_sequence() > held_sequence_) get_session().post_to_overflow();
  const bool is_transmitted =
      packets.get_acknowledged_sequence() >= last_data_packet_ ||
      (!is_closed() && packets.get_posted_sequence() >= last_data_packet_ && get_rails().is_first_idle());
  if (!std::exchange(is_hold_renewed_, false) && is_transmitted && !get_session().has_unread_copies())
    release_event_loop();
  if (is_holding_) hold_timer_.expire_after(hold_period);
}

}  // namespace weft::detail::tagged
