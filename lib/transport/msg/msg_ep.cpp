#include "transport/msg/msg_ep.hpp"

#include <rdma/fi_cm.h>

#include "diagnosis/failures.hpp"
#include "ofi/quirks/close_on_exec.hpp"
#include "ofi/quirks/provider_sockets.hpp"
#include "transport/msg/lingering_close.hpp"

namespace weft::detail {
namespace {

using namespace std::chrono_literals;
using opcode = transfer::opcode;

constexpr std::size_t reserved_entries = 2 * ofi::queue_depth;
// How long a post waits for resources that other connections hold, while its own has nothing in flight.
constexpr clock::duration post_retry_timeout = 500ms;
constexpr clock::duration max_retry_interval = 20ms;

}  // namespace

msg_ep::msg_ep(engine& owner, const ofi::provider& provider, const fi_info& entry, std::string local_private_data,
               std::uint32_t depth)
    : fabric_ep(owner, owner.get_domain(provider, entry)),
      transmit_queue_(*this, *this, {depth}),
      local_private_data_(std::make_unique<std::string>(std::move(local_private_data))),
      disconnect_task_([this] { disconnect(status::eof); }) {
  info_.remote = ofi::to_location_or_empty(entry.dest_addr, entry.dest_addrlen);
  info_.provider = provider.get_name();
}

msg_ep_ptr msg_ep::connect(const factory& make_endpoint, const ofi::provider& provider, fi_info& route,
                           observer& endpoint_observer) {
  msg_ep_ptr endpoint = make_endpoint(provider, route);
  endpoint->set_observer(endpoint_observer);
  endpoint->open(route);
  const std::string local_private_data = *std::exchange(endpoint->local_private_data_, nullptr);
  check_private_data(local_private_data, endpoint->info_.limits.max_private_data, provider);
  const int result =
      fi_connect(endpoint->handle_.get(), route.dest_addr, local_private_data.data(), local_private_data.size());
  if (result != 0) throw failure(ofi::to_status(result), fi_strerror(-result));
  endpoint->find_socket(route);
  return endpoint;
}

msg_ep_ptr msg_ep::accept(const factory& make_endpoint, request& incoming, observer& endpoint_observer) {
  msg_ep_ptr endpoint;
  const auto accept_entry = [&](fi_info& entry) {
    msg_ep_ptr accepting = make_endpoint(incoming.get_provider(), entry);
    accepting->set_observer(endpoint_observer);
    accepting->state_ = state::accepting;
    accepting->peer_private_data_ = incoming.private_data;
    const std::string reply = *std::exchange(accepting->local_private_data_, nullptr);
    accepting->open(entry);
    accepting->find_socket(entry);
    // On tcp, only the endpoint knows which local address the peer connected to.
    const auto local = ofi::get_bound_address(accepting->handle_->fid);
    if (local && !accepting->engine_.get_allowed_ports().allows(*local)) {
      throw failure(status::address_not_available, local->host() + " is not on one of the fabric's interfaces");
    }
    ofi::check_result(fi_accept(accepting->handle_.get(), reply.data(), reply.size()), "accept the connection");
    endpoint = std::move(accepting);
  };
  try {
    incoming.accept(accept_entry);
  } catch (const failure& cause) {
    // verbs reports EINVAL for a request that the client has withdrawn.
    if (cause.get_code() != status::invalid_argument) throw;
    throw failure(status::connection_aborted, std::string("the client has probably disconnected: ") + cause.what());
  }
  return endpoint;
}

void msg_ep::open(fi_info& entry) {
  event_queue& events = domain_.get_event_queue();
  completions_ = &domain_.reserve_completions(reserved_entries);
  fid_ep* endpoint = nullptr;
  ofi::check_endpoint(fi_endpoint(&domain_.native_handle(), &entry, &endpoint, nullptr), entry);
  handle_.reset(endpoint);
  if (get_traits().stages_sends) prefetch_buffer_ = ofi::disable_staging_buffer(*endpoint, info_.provider);
  if (get_traits().endpoint_owns_request) entry.handle = nullptr;
  ofi::check_result(fi_ep_bind(endpoint, &events.native_handle(), 0), "bind an endpoint to its event queue");
  ofi::check_result(fi_ep_bind(endpoint, &completions_->native_handle(), FI_TRANSMIT | FI_RECV),
                    "bind an endpoint to its queue");
  ofi::check_endpoint(fi_enable(endpoint), entry);
  on_enabled(domain_.get_info());
  info_.limits.max_private_data = query_max_private_data(endpoint->fid);
  events.subscribe(endpoint->fid, *this);
  events.wake();
  on_opened();
}

void msg_ep::find_socket(const fi_info& entry) {
  if (!get_traits().has_inheritable_sockets) return;
  socket_ = ofi::set_close_on_exec(handle_->fid, ofi::socket_address::from_native(entry.dest_addr, entry.dest_addrlen));
}

void msg_ep::prepare_destination(std::span<const segment> buffers) {
  if (handle_ && prefetch_buffer_.is_enabled() &&
      engine_.use_service<memory_table>().get_address_space().may_map_file(buffers)) {
    prefetch_buffer_.disable();
  }
}

void msg_ep::enable_keepalive() const noexcept {
  if (socket_ >= 0) ofi::enable_keepalive(socket_);
}

void msg_ep::on_event(connection_event& event) {
  WEFT_ASSERT(state_ != state::closed);
  if (is_connected()) return disconnect_after_drain();
  if (event.kind == connection_event::type::connected) {
    // On the accepting side, newer tcp versions repeat the local reply here.
    if (state_ == state::connecting) peer_private_data_ = event.private_data;
    return on_connected();
  }
  was_rejected_ = event.rejected;
  if (was_rejected_) peer_private_data_ = event.private_data;
  // If the peer disconnects, tcp reports a stale `errno` from another endpoint, such as ENOENT.
  constexpr std::array spurious_errors{status::io_error, status::aborted, status::not_connected, status{ENOENT}};
  const bool has_cause =
      event.kind == connection_event::type::error && !std::ranges::contains(spurious_errors, event.error);
  disconnect(has_cause ? event.error : status::connection_aborted);
}

void msg_ep::on_connected() {
  const auto local = ofi::get_bound_address(handle_->fid);
  if (local) info_.local = local->to_location();
  info_.nic = domain_.get_port_name(local);
  info_.limits.max_message_size = get_limits().size;
  info_.limits.atomics = has_atomics();
  info_.limits.enforces_access = get_registrar().enforces_access();
  info_.limits.needs_registration = get_traits().needs_local_registration;
  meter_.attach(domain_.get_port_totals(info_.nic), meter_kind_);
  state_ = state::connected;
  if (is_broken_) disconnect_after_drain();
  // On tcp 1.17, only a CQ poll detects that the peer has disconnected.
  completions_->wake();
  observer_->on_connected(*this);
}

bool msg_ep::post(const work_queue& queue, work_request& request) {
  const long result =
      request.staged->post(*handle_, FI_ADDR_UNSPEC, *request.op, static_cast<completion_context*>(&request));
  result == 0 ? on_posted(request.op->kind) : on_post_failed(request.op->kind, result, queue.get_post_count());
  return result == 0;
}

bool msg_ep::may_wait(const work_queue& /*queue*/, const transfer& op, const failure& cause) {
  if (cause.get_code() == status::no_memory && schedule_retry(op.kind)) return true;
  on_posted(op.kind);
  info_.error_text = cause.what();
  return false;
}

void msg_ep::on_posted(opcode kind) noexcept {
  if (retry_state_) retry_state_->blocked_since[kind == opcode::receive ? 1 : 0].reset();
}

void msg_ep::on_post_failed(opcode kind, long result, std::uint32_t in_flight) {
  // verbs reports every post failure as FI_EAGAIN, so retries must time out.
  if (result != -FI_EAGAIN || (in_flight == 0 && !schedule_retry(kind))) disconnect_after_drain();
}

bool msg_ep::schedule_retry(opcode kind) {
  if (!retry_state_) retry_state_ = std::make_unique<retry_state>(*this);
  const auto now = clock::now();
  // A gap between attempts means that the blocked post was cancelled, or that the event loop was not running.
  if (now - std::exchange(retry_state_->last_attempt_time, now) > post_retry_timeout / 2)
    retry_state_->blocked_since = {};
  auto& blocked_since = retry_state_->blocked_since[kind == opcode::receive ? 1 : 0];
  // A chunk is small enough that any released memory may let it proceed.
  const bool memory_was_released =
      std::exchange(retry_state_->last_release_count, get_registrar().release_count) != get_registrar().release_count;
  if (!blocked_since || (memory_was_released && (kind == opcode::put || kind == opcode::get))) blocked_since = now;
  if (now - *blocked_since > post_retry_timeout) return false;
  retry_state_->retry_timer.expire_at(now +
                                      std::clamp<clock::duration>(now - *blocked_since, 200us, max_retry_interval));
  return true;
}

void msg_ep::on_failed(work_queue& /*queue*/, transfer& op, const completion& entry) { on_error(op.kind, entry, &op); }

void msg_ep::on_error(opcode kind, const completion& entry, transfer* op) {
  // Any buffer can be inaccessible, but only a receive can be truncated, and only a remote access can be denied.
  const bool is_specific_error =
      entry.result == status::bad_address ||
      (kind != opcode::send &&
       entry.result == (kind == opcode::receive ? status::message_size : status::access_denied));
  const status cause = is_specific_error ? entry.result : status::eof;
  if (op) op->result = cause;
  if (entry.reason && !std::exchange(has_faulted_, true))
    info_.error_text = "the NIC reports \"" + std::string(entry.reason) + '"';
  is_connected() && (is_specific_error || entry.reason) ? disconnect(cause) : disconnect_after_drain();
}

// The disconnect event can overtake the last messages, and the completion with the real error may follow flushed ones.
// During the handshake, the connection event reports the cause more accurately.
void msg_ep::disconnect_after_drain() {
  is_broken_ = true;
  if (is_connected()) completions_->defer_until_drained(disconnect_task_);
}

void msg_ep::disconnect(status cause) {
  if (state_ == state::closed) return;
  if (is_connected() && (cause != status::eof || has_faulted_)) ++meter_.errors;
  if (!has_faulted_) info_.error_text.clear();
  msg_ep::close();
  observer_->on_disconnected(*this, cause);
}

void msg_ep::close() noexcept {
  const state previous_state = std::exchange(state_, state::closed);
  if (previous_state == state::closed || !completions_) return;
  is_broken_ = true;
  disconnect_task_.cancel();
  if (retry_state_) retry_state_->retry_timer.cancel();
  if (handle_) domain_.get_event_queue().unsubscribe(handle_->fid);
  if (get_traits().frees_reads_twice && transmit_queue_.has_posted_get()) {
    ofi::shut_down_socket(socket_);
    completions_->make_progress(completions_->get_reserved_entries() / reserved_entries);
  }
  const bool is_lingering = lingers_on_close_ && socket_ >= 0 && start_lingering_close(engine_, socket_);
  if (previous_state == state::connected && !is_lingering) fi_shutdown(handle_.get(), 0);
  on_closing();
  WEFT_ASSERT(transmit_queue_.is_empty());
  completions_->release(reserved_entries, close_handle());
  meter_.detach();
}

}  // namespace weft::detail
