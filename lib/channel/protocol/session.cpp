#include "channel/protocol/session.hpp"

#include <algorithm>

namespace weft::detail::protocol {
namespace {

using namespace std::chrono_literals;

constexpr duration close_grace_period = 100ms;

negotiated_parameters::side_parameters get_side_parameters(const hello& message) {
  return {message.window, message.max_message_size, std::chrono::milliseconds(message.peer_timeout_ms),
          std::chrono::milliseconds(message.rail_timeout_ms)};
}

}  // namespace

negotiated_parameters negotiate(const hello& local, const hello& peer, std::size_t packet_size, bool is_multi_rail,
                                duration linger) {
  return {local.kind, is_multi_rail, packet_size, linger, get_side_parameters(local), get_side_parameters(peer)};
}

void session::fail_out_of_memory() { end(status::no_memory, "no memory is available for a packet"); }

// Entry points update state and then call this, so that the components need not call each other.
void session::advance() {
  receiver_.advance();
  if (receiver_.has_rendezvous() || !initiator_.is_idle() || !sender_.is_idle() || closing_) advance_slow_path();
  flush();
}

void session::advance_slow_path() {
  if (!initiator_.is_idle()) initiator_.advance();
  if (has_ended()) return;
  context_.chunks.schedule_chunks();
  // Flushing may relieve the congestion that blocks waiting sends.
  if (context_.packets.is_congested()) context_.packets.flush();
  sender_.advance();
  if (closing_) advance_closing();
}

[[gnu::always_inline]] inline void session::flush() {
  if (context_.packets.has_output()) context_.packets.flush();
  if (has_pending_work() != is_work_pending_) {
    is_work_pending_ = !is_work_pending_;
    context_.host.set_work_pending(is_work_pending_);
  }
  is_receiver_steady_ = receiver_.is_steady();
  is_steady_ = compute_is_steady();
}

[[gnu::always_inline]] inline bool session::has_pending_work() const noexcept {
  if (state_ != state::open) return !context_.closing_rails.empty();
  return is_delivering() || receiver_.has_pending_receipt() || notifications_.has_pending_receipt() ||
         (closing_ && closing_->grace_deadline != never);
}

[[gnu::always_inline]] inline bool session::send_immediately(std::span<const segment> buffers, std::size_t size,
                                                             transfer* op) {
  // Not `run_guarded`, whose lambda the compiler would not inline here.
  bool is_sent = false;
  try {
    // A write to a shared-memory queue adds no packet, so a steady session has nothing to flush after it.
    const bool is_steady_queue = sender_.has_queue() && is_steady();
    const bool is_steady_send = buffers.size() == 1 && try_send_contiguous(buffers.front());
    is_sent = is_steady_send || sender_.try_send(buffers, size);
    if (!is_sent) return false;
    if (op) {
      op->transferred = size;
      context_.complete_unlinked(*op, status::ok);
    }
    if (!is_steady_send && !is_steady_queue) flush();
  } catch (const std::bad_alloc&) {
    fail_out_of_memory();
  }
  return is_sent;
}

bool session::try_send(std::span<const segment> buffers, std::size_t size) {
  return send_immediately(buffers, size, nullptr);
}

void session::send(transfer& op) {
  if (!send_immediately(op.buffers, op.size, &op)) enqueue_send(op);
}

void session::enqueue_send(transfer& op) {
  run_guarded([&] {
    sender_.enqueue_send(op);
    flush();
  });
}

bool session::try_receive(std::span<const segment> buffers, std::size_t size) {
  bool is_received = false;
  catch_bad_alloc([&] {
    if (!receiver_.can_write(buffers, size)) return;
    is_received = true;
    receiver_.take_eager(buffers, size);
    if (!receiver_.is_idle() || context_.packets.has_output()) advance();
  });
  return is_received;
}

void session::start_receive(receive_operation& op) {
  run_and_advance([&] { receiver_.receive(op); });
}

void session::take_result(operation& op) {
  auto& receive = static_cast<receive_operation&>(op);
  if (!is_receiver_steady() || !receiver_.try_take(receive)) return take_slow_path(receive);
  if (!receiver_.try_advance() || context_.packets.is_report_due()) advance_guarded();
}

void session::take_slow_path(receive_operation& op) {
  catch_bad_alloc([&] { receiver_.take(op); });
  if (!receiver_.is_idle() || closing_ || context_.packets.has_output()) advance_guarded();
}

void session::advance_guarded() {
  run_and_advance([] {});
}

void session::abandon(operation& op) noexcept {
  run_and_advance([&] { receiver_.abandon(op); });
}

void session::access(remote_transfer& op) {
  run_and_advance([&] { initiator_.start(op); });
}

void session::revoke(grant_id grant) {
  run_and_advance([&] {
    target_.revoke(grant);
    notifications_.remove_grant(grant);
  });
}

void session::drop(grant_id grant) {
  run_guarded([&] {
    const auto rails = target_.get_key_rails(grant);
    target_.remove_grant(grant);
    reclaim_rails(rails);
    if (notifications_.remove_grant(grant)) advance();
  });
}

void session::on_notification_space(grant_id grant) {
  if (!has_ended()) run_and_advance([&] { notifications_.on_space_available(grant); });
}

void session::shutdown(operation* op) {
  if (state_ == state::open) return run_and_advance([&] { sender_.shutdown(op); });
  if (!op) return;
  if (!has_received_bye()) return context_.complete(*op, end_status_);
  context_.complete(*op, is_delivering() ? status::broken_pipe : status::ok);
}

void session::shutdown_receiving() {
  run_and_advance([&] { receiver_.stop_waiting(); });
}

void session::cancel(operation_id id, operation* op) {
  run_and_advance([&] {
    if (op && !op->is_in_progress) return context_.complete(*op, status::aborted);
    receiver_.cancel(id, op);
    if (op) sender_.get_rendezvous().cancel(*op);
    if (op) initiator_.cancel(*op);
  });
}

void session::cancel_all() {
  run_and_advance([&] {
    receiver_.cancel_all();
    initiator_.cancel_all(status::aborted);
    sender_.cancel_all(status::aborted);
  });
}

void session::cancel_accesses() {
  run_and_advance([&] { initiator_.cancel_all(status::aborted); });
}

void session::advertise_address(std::string_view address) {
  if (has_ended()) return;
  run_and_advance([&] {
    const auto size = static_cast<std::uint16_t>(address.size());
    std::ranges::copy(to_bytes(address), context_.packets.write(frame::port{size}, size).begin());
  });
}

void session::close() {
  if (closing_) return;
  run_and_advance([&] {
    closing_ = {never, never};
    receiver_.close();
    initiator_.stop(status::aborted);
    sender_.stop(status::aborted);
    if (context_.parameters.linger == duration::zero()) {
      // No `bye` is sent, so the peer sees a reset.
      context_.packets.flush();
      end(status::ok, {});
    }
    if (!has_ended())
      closing_ = {context_.time.schedule_after(context_.parameters.linger),
                  context_.time.schedule_after(close_grace_period)};
  });
}

void session::advance_closing() {
  if (!sender_.get_rendezvous().empty() || receiver_.is_pulling() || initiator_.has_active_transfers()) return;
  if (!closing_->bye_packet) {
    context_.packets.write(frame::bye{});
    closing_->bye_packet = context_.packets.get_written_sequence();
  }
  if (context_.packets.get_acknowledged_sequence() >= *closing_->bye_packet) end(status::ok, {});
}

void session::end(status cause, const std::string& text, bool is_counted) {
  if (has_ended()) {
    // When the event loop is destroyed, the transport waits for its copies.
    const bool awaits_copies =
        std::ranges::contains(context_.closing_rails, rail_id::none, &session_context::closing_rail::id);
    if (awaits_copies && cause == status::aborted && context_.device->try_end_copies(end_status_))
      on_device_copies_ended();
    return;
  }
  end_reason_.follows_bye = std::exchange(state_, state::ending) == state::peer_closed;
  if (end_reason_.follows_bye && cause != status::aborted) cause = status::ok;
  end_reason_.cause = cause;
  if (cause != status::ok && cause != status::aborted && !is_counted) ++context_.packets.get_stats().errors;

  for (std::size_t path = 0; path < max_paths; ++path) {
    if (rail_state* bulk = context_.bulk.find_on_path(path)) close_rail(*bulk, status::ok);
  }
  for (const auto& main : context_.packets.get_rails()) close_rail(*main, status::ok);
  context_.bulk.clear();
  context_.packets.clear();

  end_status_ = cause == status::ok ? status::broken_pipe : cause;
  if (context_.device && !context_.device->try_end_copies(end_status_)) {
    context_.closing_rails.push_back({rail_id::none, nullptr, status::ok});
    context_.packets.set_suspended(true);
  }
  sender_.end(end_status_);
  receiver_.end(end_status_);
  initiator_.stop(end_status_);
  if (context_.device) initiator_.advance();  // A pull from device memory waits for its internal accesses.
  advance();
  end_reason_.text = text;
  report_end();
}

void session::report_end() {
  if (state_ != state::ending || !context_.closing_rails.empty()) return;
  WEFT_ASSERT(context_.packets.get_rails().empty() && context_.deferred_completions.empty());
  state_ = state::ended;
  context_.host.on_ended(end_reason_.cause, end_reason_.text);
}

void session::on(const frame::bye& /*frame*/) {
  if (!receiver_.has_seen_fin()) throw_malformed("bye precedes fin");
  if (state_ == state::open) state_ = state::peer_closed;
  // The peer no longer reads from this side, but local chunks still have to complete.
  sender_.end(status::broken_pipe);
  if (closing_) sender_.shutdown(nullptr);
  initiator_.stop(status::broken_pipe);
  context_.packets.report_now();
}

void session::on_packet(rail& source, packet& incoming, bool may_retain) {
  const const_segment message = packetiser::find_single_message(incoming);
  if (!is_steady() || !may_retain || message.empty() || !receiver_.can_accept_single_message(message.size()) ||
      !context_.packets.try_accept_header(incoming, sender_.get_used_credit()))
    return process_packet(source, incoming, may_retain);
  receive_operation* const op = receiver_.try_deliver_single_message(message);
  if (!op) return match_single_message(incoming);
  context_.packets.is_report_due() ? complete_and_advance(*op) : context_.host.complete(*op, status::ok);
}

bool session::on_queued_message() {
  receive_operation* const op = is_receiver_steady() ? receiver_.try_deliver_new_record() : nullptr;
  if (!op) return process_queued_message();
  const bool needs_advance = receiver_.has_waiting_receive() || context_.packets.is_report_due();
  needs_advance ? complete_and_advance(*op) : context_.host.complete(*op, status::ok);
  return true;
}

void session::complete_and_advance(receive_operation& op) {
  context_.host.complete(op, status::ok);
  if (!receiver_.try_advance() || context_.packets.is_report_due()) advance_guarded();
}

bool session::process_queued_message() {
  const bool is_found = receiver_.on_queued_message();
  if (context_.packets.is_report_due()) advance_guarded();
  return is_found;
}

void session::match_single_message(packet& incoming) {
  const const_segment message = packetiser::find_single_message(incoming);
  if (receiver_.try_match_single_message(incoming, message)) return;
  catch_bad_alloc([&] {
    if (!receiver_.offer_single_message(incoming, message) || context_.packets.is_report_due()) advance_guarded();
  });
}

void session::process_packet(rail& source, packet& incoming, bool may_retain) {
  const const_segment message = may_retain ? packetiser::find_single_message(incoming) : const_segment();
  run_guarded([&] {
    packetiser& packets = context_.packets;
    try {
      rail_state& source_state = packets.get_state(source);
      byte_reader in(incoming.get_bytes());
      const bool is_new = packets.on_packet(source_state, in);
      packets.announce_receives(source_state);
      sender_.check_credit();
      if (is_new && !message.empty() && receiver_.is_steady() && receiver_.can_accept_single_message(message.size())) {
        packets.report_soon();
        receiver_.retain_single_message(incoming, message);
      } else if (is_new) {
        on_frames(may_retain ? &incoming : nullptr, in.get_remaining());
      }
      advance();
    } catch (const failure& cause) {
      end(cause.get_code(), cause.what());
    }
  });
}

void session::on_frames(packet* source, const_segment frames) {
  receiver_.on_sequence_received();
  for (byte_reader in(frames); !in.get_remaining().empty();) {
    frame::type type{};
    in(type);
    if (type == frame::type::message || type == frame::type::part) {
      const std::size_t length = frame::read<frame::message>(in).size;
      receiver_.on_bytes(source, frame::read_bytes(in, length), type == frame::type::message);
    } else {
      byte_reader rest = in;  // A copy, so that the loop's reader can stay in registers.
      dispatch_frame(source, type, rest);
      in = rest;
      context_.packets.check_response_limit();
    }
  }
}

// Decodes a frame and passes it to `handler.on`, if `type` is that of one of `Frames`. Returns whether it is.
template <class... Frames, class Handler>
bool session::try_dispatch(Handler& handler, frame::type type, byte_reader& in) {
  return ((type == Frames::code && (handler.on(frame::read<Frames>(in)), true)) || ...);
}

// Handles every type but `message` and `part`.
void session::dispatch_frame(packet* source, frame::type type, byte_reader& in) {
  using namespace frame;
  if (try_dispatch<credit_request, rendezvous_request, rendezvous_push, rendezvous_cancel, rendezvous_commit,
                   rendezvous_abort, key_reply, fin>(receiver_, type, in) ||
      try_dispatch<rendezvous_done, key_request, key_release, rail_bytes>(sender_.get_rendezvous(), type, in) ||
      try_dispatch<rendezvous_claim>(sender_, type, in) ||
      try_dispatch<lookup, atomic, revoked, grant_release>(target_, type, in) ||
      try_dispatch<key, transient_key, result, frame::revoke, flush_key>(initiator_, type, in) ||
      try_dispatch<notification_request, notification>(notifications_, type, in) ||
      try_dispatch<notification_reply, notification_credit>(initiator_.get_notifications(), type, in) ||
      try_dispatch<packet_size>(context_.packets, type, in) ||
      try_dispatch<bulk_rail, frame::close_rail, rail_closed, bye>(*this, type, in)) {
    return;
  }
  if (type == type::long_part) {
    const auto header = read<long_part>(in);
    return receiver_.on_bytes(source, read_bytes(in, header.size), header.is_last != 0);
  }
  if (type == type::rendezvous_data)
    return receiver_.on_pushed_bytes(source, read_bytes(in, read<rendezvous_data>(in).size));
  if (type == type::inline_data) {
    const auto response = read<inline_data>(in);
    return receiver_.on(response, read_bytes(in, response.size));
  }
  if (type == type::copied_access) {
    const auto header = read<copied_access>(in);
    return framed_.on(header, read_bytes(in, header.size));
  }
  if (device_transport* const transport = type == type::device ? context_.host.get_device_transport() : nullptr)
    return transport->on_frame(read_bytes(in, read<device>(in).size));
  if (type == type::port) return context_.host.on_port(to_text(read_bytes(in, read<port>(in).size)));
  throw_malformed("unknown type {}", std::to_underlying(type));
}

void session::on_ready(rail& target_rail) {
  catch_bad_alloc([&] {
    context_.packets.on_progress();
    context_.packets.announce_receives(context_.packets.get_state(target_rail));
    if (context_.packets.has_output() || !sender_.is_idle()) advance();
  });
}

void session::on_transferred(rail& target_rail, transfer& op) {
  run_and_advance([&] {
    if (op.result != status::ok) context_.host.set_error_text(target_rail.get_connection_info().error_text);
    context_.chunks.on_transferred(op);
  });
}

void session::on_timer() {
  if (!has_ended()) run_guarded([&] { check_deadlines(); });
}

void session::check_deadlines() {
  session_clock& time = context_.time;
  const time_point now = time.on_timer();

  if (context_.packets.has_peer_timed_out(now)) {
    return end(status::timed_out,
               format_text("nothing was received for {} ms (peer_timeout): the peer is frozen, or the link is down",
                           context_.parameters.local.peer_timeout / 1ms));
  }
  reclaim_overdue(now);
  abandon_silent_bulk_rails(now);
  if (has_ended()) return;
  if (closing_) {
    if (time.has_passed(closing_->grace_deadline, now)) closing_->grace_deadline = never;
    if (time.has_passed(closing_->linger_deadline, now)) {
      return is_delivering()
                 ? end(status::timed_out, format_text("the peer did not acknowledge all messages within {} ms (linger)",
                                                      context_.parameters.linger / 1ms))
                 : end(status::ok, {});
    }
  }
  while (rail_state* silent = context_.packets.find_silent_rail(now)) abandon_rail(*silent, status::timed_out);
  if (has_ended()) return;
  context_.packets.on_timer(now);
  if (!is_work_pending_) receiver_.trim_memory();
  advance();
}

}  // namespace weft::detail::protocol
