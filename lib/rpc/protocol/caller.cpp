#include "rpc/protocol/caller.hpp"

#include <algorithm>

namespace weft::detail::calls {
namespace {

// Longer timeouts mean no deadline, so that adding one to a time point cannot overflow.
constexpr duration max_timeout = std::chrono::years(10);
// Bounds the time that one timer expiry blocks the event loop.
constexpr int max_timeouts_per_pass = 1024;

}  // namespace

void caller::add_address(const location& name, bool is_host_name) {
  replicas_.add_address(name, is_host_name);
  has_replicas_ = replicas_.get_address_count() > 1;
}

void caller::start(call_op& op, outgoing_request&& request, duration timeout) {
  if (is_closed_) return host_.finish_operation(op, status::bad_descriptor);
  if (request.encode_status != status::ok) {
    set_error_text("cannot encode the request: " + std::string(request.bytes.get_view()));
    return host_.finish_operation(op, request.encode_status);
  }
  const bool has_deadline = timeout < max_timeout;
  const time_point now = has_deadline ? host_.now() : never;
  client_call* call = nullptr;
  try {
    call = new client_call(*this, op, std::move(request), has_deadline ? now + timeout : never);
  } catch (const std::bad_alloc&) {
    return host_.finish_operation(op, status::no_memory);
  }
  if (has_deadline) set_timeout(*call, call->get_deadline());
  client_session* const session = sole_session_ ? sole_session_ : balancer_.try_repeat_selection();
  if (session && !has_new_calls() && !call->is_long() && session->can_send_now()) return session->send_call(*call, now);
  route_new_call(*call, has_deadline || sole_session_ ? now : host_.now());
}

void caller::route_new_call(client_call& call, time_point now) {
  if (needs_connect_ || !is_reachable()) connect();
  client_session* const session = balancer_.select_session({}, now);
  if (session && !has_new_calls() && session->can_send_now() && session->has_capacity_for(call)) {
    session->send_call(call, now);
    return session->process_send_queue();
  }
  (call.is_long() ? get_long_calls() : get_short_calls()).append(call);
  if (is_reachable()) return process_send_queue();
  options_.wait_for_ready || replicas_.is_connecting({}) ? start_connect_timeout(call, now)
                                                         : call.abort(status::unavailable);
}

void caller::move_call(client_call& call) {
  if (!can_route(call) && !replicas_.has_alternative(call.get_refusing_servers()))
    return call.abort(call.get_refusal());
  if (needs_connect_) connect();
  start_connect_timeout(call, host_.now());
  route_refused_call(call);
}

void caller::route_refused_call(client_call& call) {
  const auto excluded = call.get_refusing_servers();
  const time_point now = host_.now();
  if (client_session* const session = balancer_.select_session(excluded, now)) return session->add_call(call);
  // In a rolling restart, a server that is down now is about to return. An overloaded service should fail quickly.
  const bool waits_for_restart = options_.wait_for_ready && call.get_refusal() == status::unavailable &&
                                 (replicas_.has_known_server(excluded) || replicas_.is_connecting(excluded));
  if (!waits_for_restart) {
    const time_point response_deadline = get_response_deadline(call);
    if (now >= response_deadline) return call.abort(call.get_refusal());
    schedule_update(response_deadline);
  }
  refused_calls_.push_back(call);
  if (!call.has_timeout()) start_connect_timeout(call, now);
}

time_point caller::get_response_deadline(const client_call& call) const {
  time_point start_time = replicas_.get_latest_attempt_time(call.get_refusing_servers()).value_or(time_point::min());
  for (const client_session* session : balancer_.get_sessions()) {
    if (session->is_stalled() && !std::ranges::contains(call.get_refusing_servers(), session->get_server_id()))
      start_time = std::max(start_time, session->get_stall_time());
  }
  return start_time + max_response_time;
}

void caller::reclaim_calls(list<client_call, client_call>& calls) {
  if (calls.empty()) return;
  refused_calls_.splice_back(calls);
  schedule_update(host_.now());
}

bool caller::can_route(const client_call& call) const noexcept {
  return std::ranges::any_of(balancer_.get_sessions(), [&](const client_session* session) {
    return !std::ranges::contains(call.get_refusing_servers(), session->get_server_id());
  });
}

void caller::start_connect_timeout(client_call& call, time_point now) {
  if (call.get_deadline() != never) return;
  set_timeout(call, now + std::min<std::chrono::milliseconds>(options_.connect_timeout, std::chrono::years(10)));
}

void caller::set_timeout(client_call& call, time_point expiry) {
  deadlines_.set_timeout(call, expiry);
  host_.schedule_timer(expiry);
}

void caller::read(client_call& stream, client_op& op) {
  stream.read(op);
  process_send_queue();
}

bool caller::try_read(client_call& stream, received_message& value) {
  if (!stream.try_read(value)) return false;
  process_send_queue();
  return true;
}

void caller::write(client_call& stream, stream_write& op) {
  stream.write(op);
  process_send_queue();
}

void caller::release(client_call& stream) {
  stream.release_reader();
  process_send_queue();
}

void caller::cancel(client_op& op) {
  op.call ? op.call->cancel(status::aborted) : host_.finish_operation(op, status::aborted);
  if (op.write_target) op.write_target->reschedule();
  process_send_queue();
}

template <class Visit>
void caller::for_each_call(Visit visit) {
  for (auto& calls : waiting_) {
    for (client_call& call : calls) visit(call);
  }
  for (client_call& call : refused_calls_) visit(call);
  for (client_session& session : sessions_) session.for_each_call(visit);
}

void caller::cancel_all() {
  for_each_call(
      [](client_call& call) { call.has_reader() ? call.cancel_stream_operations() : call.cancel(status::aborted); });
  process_send_queue();
}

void caller::close() {
  is_closed_ = true;
  for_each_call([](client_call& call) { call.abort(status::aborted); });
  for (client_session& session : sessions_) {
    balancer_.remove_session(session);
    session.end(status::aborted);
  }
  sole_session_ = nullptr;
}

void caller::process_send_queue() {
  for (client_session& session : sessions_) session.process_send_queue();
}

void caller::connect() {
  needs_connect_ = false;
  schedule_update(replicas_.start_due_attempts());
  update_sole_session();
}

void caller::update_sole_session() noexcept {
  const auto sessions = balancer_.get_sessions();
  sole_session_ =
      sessions.size() == 1 && balancer_.has_responsive_session() && !needs_connect_ ? sessions.front() : nullptr;
}

// Runs after each change to the state of a replica, and when an attempt is due.
void caller::update_routes() {
  needs_connect_ = true;
  update_sole_session();
  if (!has_new_calls() && refused_calls_.empty()) return;
  connect();
  list<client_call, client_call> calls;
  calls.splice_back(refused_calls_);
  while (client_call* const call = calls.pop_front()) route_refused_call(*call);
  if (!is_reachable() && !options_.wait_for_ready && !replicas_.is_connecting({})) abort_new_calls(status::unavailable);
}

void caller::abort_new_calls(status reason) {
  for (auto& calls : waiting_) {
    while (!calls.empty()) calls.first().abort(reason);
  }
}

void caller::on_resolved(server_address& target, std::span<const location> addresses) {
  replicas_.on_resolved(target, addresses);
  update_routes();
}

void caller::on_resolve_failed(server_address& target, status cause, const std::string& reason) {
  replicas_.on_resolve_failed(target, cause, reason);
  on_attempt_failed();
}

client_session& caller::attach(replica& target, link& connection_link, std::size_t transport_rank) {
  return sessions_.emplace_back(*this, connection_link, target, transport_rank);
}

void caller::on_dial_failed(replica& target, status cause, const std::string& reason) {
  replicas_.on_disconnected(target, cause, reason);
  on_attempt_failed();
}

void caller::on_attempt_failed() {
  if (!is_reachable()) {
    set_error_text(replicas_.describe_failures());
    if (const status error = replicas_.get_permanent_error(); error != status::ok) abort_new_calls(error);
  }
  update_routes();
}

void caller::on_welcome(client_session& session) {
  const auto sessions = balancer_.get_sessions();
  const auto existing = std::ranges::find(sessions, session.get_server_id(), &client_session::get_server_id);
  client_session* duplicate = existing == sessions.end() ? nullptr : *existing;
  if (duplicate && duplicate->get_transport_rank() <= session.get_transport_rank()) duplicate = &session;
  balancer_.add_session(session);
  replicas_.on_connected(session.get_replica(), session.get_server_id());
  if (duplicate) {
    balancer_.remove_session(*duplicate);
    replicas_.on_duplicate(duplicate->stop_accepting_calls());
    duplicate->process_send_queue();
  }
  has_replicas_ = has_replicas_ || balancer_.get_sessions().size() > 1;
  update_routes();
}

void caller::on_stall_ended() {
  balancer_.update_order();
  update_sole_session();
  if (!refused_calls_.empty()) schedule_update(host_.now());
}

void caller::withdraw_session(client_session& session, status cause, const std::string& reason) {
  if (session.is_handshaking()) return on_dial_failed(session.stop_accepting_calls(), cause, reason);
  if (!session.is_ready()) return;
  balancer_.remove_session(session);
  replicas_.on_disconnected(session.stop_accepting_calls(), cause, reason);
  // In a rolling restart, the servers that were down at their latest dial may be the only ones that are up.
  if (!balancer_.has_responsive_session()) replicas_.cancel_delays();
  if (!is_reachable()) {
    set_error_text(reason);
    const time_point now = host_.now();
    for (auto& calls : waiting_) {
      for (client_call& call : calls) {
        if (!call.has_timeout()) start_connect_timeout(call, now);
      }
    }
  }
  update_routes();
}

void caller::detach(client_session& session, status cause, const std::string& reason) {
  if (!session.has_ended()) set_error_text(reason);
  withdraw_session(session, cause, reason);
  session.end(status::connection_lost);
  sessions_.remove_if([&](const client_session& candidate) { return &candidate == &session; });
}

void caller::on_timer() {
  host_.reset_timer_expiry();
  const time_point now = host_.now();
  for (int count = 0; count < max_timeouts_per_pass; ++count) {
    client_call* const call = deadlines_.pop_expired(now);
    if (!call) break;
    call->on_timeout();
  }
  if (now >= update_time_) {
    update_time_ = never;
    update_routes();
  }
  process_send_queue();
  host_.schedule_timer(std::min(deadlines_.get_next_expiry(), update_time_));
}

}  // namespace weft::detail::calls
