// A session's rail management: attachment, failover, and closing bulk rails to reclaim buffers.

#include <algorithm>

#include "channel/protocol/session.hpp"

namespace weft::detail::protocol {

using close_reason = bulk_rails::close_reason;

void session::attach(rail_id id, rail& transport, std::uint8_t peer_receive_count) {
  WEFT_ASSERT(!has_ended());
  const bool is_main = !is_bulk(id);
  if (is_main && context_.window_extension > 0) transport.enable_overflow();
  transport.start(is_main ? static_cast<rail::observer&>(*this) : bulk_observer_);
  if (auto queues = transport.get_message_queues()) {
    sender_.attach_queue(transport, *queues);
    receiver_.attach_queue(std::move(queues));
  }
  run_and_advance([&] {
    context_.closing_rails.reserve(context_.closing_rails.size() + 2 * context_.packets.get_rails().size() + 1);
    rail_state& added =
        is_main ? context_.packets.attach(id, transport, peer_receive_count) : context_.bulk.attach(id, transport);
    is_main || context_.bulk.announce_ready(added) ? target_.on_rail_attached(added)
                                                   : abandon_bulk_rail(added, status::ok);
  });
}

void session::on_bulk_failed(std::size_t path, const failure& cause) {
  run_and_advance([&] { context_.bulk.on_dial_failed(path, cause); });
}

void session::drop_rail(rail_id id, status cause) {
  if (rail_state* lost = context_.bulk.find(id)) run_guarded([&] { abandon_rail(*lost, cause); });
}

void session::on_lost(rail& target_rail, status cause) {
  run_guarded([&] { abandon_rail(context_.packets.get_state(target_rail), cause); });
}

void session::bulk_observer::on_lost(rail& target_rail, status cause) {
  owner_.drop_rail(owner_.context_.bulk.get_state(target_rail).id, cause);
}

void session::bulk_observer::on_packet(rail& source, packet& incoming, bool /*may_retain*/) {
  owner_.run_guarded([&] {
    try {
      owner_.packed_.on_packet(owner_.context_.bulk.get_state(source), incoming.get_bytes());
    } catch (const failure& cause) {
      return owner_.end(cause.get_code(), cause.what());
    }
    owner_.advance();
  });
}

void session::abandon_rail(rail_state& lost, status cause) {
  const rail_id id = lost.id;
  if (is_bulk(id)) {
    abandon_bulk_rail(lost, cause);
  } else if (context_.packets.get_rails().size() > 1) {
    close_path(lost, cause);
    // The peer closes its end of the rail before it processes any later frame.
    context_.packets.write(frame::close_rail{id});
    ++unconfirmed_close_count_;
  } else {
    return end_on_last_rail(lost, cause);
  }
  finish_released();
  advance();
}

void session::end_on_last_rail(const rail_state& lost, status cause) {
  if (closing_ && !is_delivering()) return end(status::ok, {});
  if (cause == status::message_size)
    return end(status::malformed_frame, "the peer sent a packet that exceeds the negotiated size", true);
  if (cause == status::malformed_frame) return end(cause, lost.transport.get_connection_info().error_text, true);
  if (cause == status::no_memory) return end(cause, "no memory is available for a packet", true);
  const std::string reason = cause == status::eof ? lost.transport.get_connection_info().error_text : std::string();
  if (!reason.empty()) return end(status::connection_reset, reason, true);
  end(status::connection_reset, "the peer has died, or has closed the connection without a bye frame");
}

// `cause` is `ok` if the rail has not failed.
void session::abandon_bulk_rail(rail_state& target_rail, status cause) {
  const rail_id id = target_rail.id;
  close_rail(target_rail, cause);
  context_.bulk.detach(id, cause == status::ok ? close_reason::reclaimed : close_reason::failed);
  if (cause == status::ok) {
    context_.packets.write(frame::bulk_rail{id, frame::bulk_rail::event_type::reclaimed});
  } else {
    context_.packets.write(frame::close_rail{id});
  }
  ++unconfirmed_close_count_;
}

// A bulk rail has no heartbeats, so it is closed with its main rail.
void session::close_path(rail_state& main, status cause) {
  const rail_id id = main.id;
  if (rail_state* bulk = context_.bulk.find_on_path(get_path_index(id))) abandon_bulk_rail(*bulk, status::ok);
  const bool ends_dialling = main.transport.get_capabilities().opens_bulk_rail;
  close_rail(main, cause);
  context_.packets.detach(id);
  context_.bulk.reset_path(get_path_index(id), ends_dialling);
}

void session::close_rail(rail_state& target_rail, status cause) {
  target_rail.transport.close();
  packed_.on_rail_lost(target_rail.id);
  context_.chunks.on_rail_lost(target_rail.id);
  sender_.get_rendezvous().on_rail_lost(target_rail.id);
  initiator_.on_rail_lost(target_rail.id);
  target_.on_rail_lost(target_rail.id);
  if (target_rail.transport.is_closed()) return context_.host.on_rail_closed(target_rail.id, cause);
  // Until the close finishes, neither the application nor the peer may be told that a buffer is released.
  context_.closing_rails.push_back({target_rail.id, &target_rail.transport, cause});
  context_.packets.set_suspended(true);
}

// The peer's next frame may depend on this, so it cannot wait for `advance`.
void session::finish_released() {
  sender_.get_rendezvous().finish_released();
  receiver_.process_finished_pulls();
  target_.finish_released();
}

void session::on_closed(rail& target_rail) {
  auto& closing = context_.closing_rails;
  const auto found = std::ranges::find(closing, &target_rail, &session_context::closing_rail::transport);
  WEFT_ASSERT(found != closing.end() && context_.packets.is_suspended());
  const session_context::closing_rail closed = *found;
  closing.erase(found);
  context_.host.on_rail_closed(closed.id, closed.cause);
  resume_if_closed();
}

void session::on_device_copies_ended() {
  std::erase_if(context_.closing_rails, [](const auto& closing) { return !closing.transport; });
  resume_if_closed();
}

void session::resume_if_closed() {
  if (!context_.closing_rails.empty()) return;
  context_.packets.set_suspended(false);
  while (operation* op = context_.deferred_completions.pop_front()) context_.sink->complete(*op, op->result);
  for (const grant_id grant : std::exchange(context_.deferred_revocations, {})) context_.host.on_revoked(grant);
  run_guarded([&] { advance(); });
  report_end();
}

void session::on(const frame::close_rail& request) {
  if (!context_.parameters.is_multi_rail && !is_bulk(request.rail))
    throw_malformed("close_rail names main rail {}, but the channel has only one", std::to_underlying(request.rail));
  on_closed_by_peer(request.rail, close_reason::failed);
}

void session::on(const frame::bulk_rail& event) {
  if (event.event != frame::bulk_rail::event_type::reclaimed) return context_.bulk.on(event);
  if (!is_bulk(event.rail)) throw_malformed("a reclaimed event names main rail {}", std::to_underlying(event.rail));
  on_closed_by_peer(event.rail, close_reason::reclaimed);
}

void session::on_closed_by_peer(rail_id id, close_reason close_cause) {
  rail_state* lost = context_.bulk.find(id);
  if (is_bulk(id)) {
    if (lost) close_rail(*lost, status::ok);
    context_.bulk.detach(id, close_cause);
  } else if (lost) {
    if (context_.packets.get_rails().size() == 1) throw failure(status::connection_reset, "every rail has been lost");
    close_path(*lost, status::connection_reset);
  }
  if (unconfirmed_close_count_ == 0) context_.chunks.clear_fence();
  context_.packets.write_response(frame::rail_closed{});
  finish_released();
}

void session::on(const frame::rail_closed& /*frame*/) {
  if (unconfirmed_close_count_ == 0) throw_malformed("rail_closed has no matching close_rail");
  if (--unconfirmed_close_count_ == 0) context_.chunks.clear_fence();
}

void session::reclaim_rails(const std::vector<rail_id>& rails) {
  for (const rail_id id : rails) {
    if (rail_state* bulk = is_bulk(id) ? context_.bulk.find(id) : nullptr) abandon_rail(*bulk, status::ok);
  }
}

// A firewall can drop an idle bulk rail's state, while heartbeats keep the main rail alive.
void session::abandon_silent_bulk_rails(time_point now) {
  const duration limit = context_.parameters.local.peer_timeout / 2;
  for (std::size_t path = 0; path < max_paths && limit > duration::zero(); ++path) {
    rail_state* bulk = context_.bulk.find_on_path(path);
    if (!bulk || context_.chunks.get_oldest_launch_time(bulk->id) > now - limit) continue;
    if (const auto idle = bulk->transport.get_idle_time(); idle && *idle >= limit)
      abandon_rail(*bulk, status::timed_out);
  }
}

void session::reclaim_overdue(time_point now) {
  std::vector<rail_id> rails;
  sender_.get_rendezvous().collect_overdue_rails(now, rails);
  receiver_.collect_overdue_rails(now, rails);
  initiator_.collect_overdue_rails(now, rails);
  target_.collect_overdue_rails(now, rails);
  reclaim_rails(rails);
  sender_.get_rendezvous().finish_released();
}

}  // namespace weft::detail::protocol
