#include "msg/msg_endpoint_impl.hpp"

#include "base/format.hpp"
#include "base/text.hpp"
#include "memory/range_check.hpp"
#include "memory/ticket.hpp"
#include "transport/msg/background_accept.hpp"
#include "transport/msg/listener.hpp"

namespace weft::detail {
namespace {

using opcode = transfer::opcode;

class msg_accept_policy final : public accept_policy {
 public:
  [[nodiscard]] bool is_eager() const noexcept override { return false; }

  void run_handshake(engine& owner, request& incoming, callback on_done) const override {
    const auto make_endpoint = [&owner](const ofi::provider& provider, const fi_info& entry) {
      return make_owned<plain_ep>(owner, provider, entry, std::string(), std::nullopt);
    };
    accept_in_background(owner, incoming, make_endpoint,
                         [&owner, on_done = std::move(on_done)](msg_ep_ptr accepted, status cause) {
                           if (!accepted) return on_done(nullptr, describe(cause));
                           auto connection = std::make_shared<msg_endpoint_impl>(owner.get_shared());
                           connection->adopt(std::move(accepted));
                           on_done(std::move(connection), {});
                         });
  }
};

owned<plain_ep> to_plain_ep(msg_ep_ptr endpoint) noexcept {
  return owned<plain_ep>(static_cast<plain_ep*>(endpoint.release()));
}

std::string describe_disconnect(const msg_ep& endpoint, status cause) {
  const std::string reason = endpoint.has_faulted() ? endpoint.get_connection_info().error_text : std::string();
  const auto with_reason = [&](const std::string& text) { return reason.empty() ? text : text + " (" + reason + ")"; };
  if (cause == status::message_size)
    return with_reason("a message was longer than the receive buffer, which closes the connection");
  if (cause == status::bad_address)
    return "a buffer is not accessible, which closes the connection: its mapped file may have been truncated";
  if (cause == status::access_denied)
    return with_reason("the target refused a remote access: its grant may have been revoked");
  return reason.empty() ? describe(cause) : "the connection has failed: " + reason;
}

}  // namespace

std::shared_ptr<msg_core> make_msg_core(const std::shared_ptr<fabric_core>& fabric) {
  return std::make_shared<msg_endpoint_impl>(engine::from(fabric));
}

std::shared_ptr<listener_core> make_msg_listener_core(const std::shared_ptr<fabric_core>& fabric,
                                                      const location& local_address) {
  engine::from(fabric)->require_no_credentials("a msg_listener");
  return std::make_shared<listener>(engine::from(fabric), local_address, std::make_shared<msg_accept_policy>());
}

bool msg_endpoint_impl::begin_handshake(operation& op) {
  engine_->start(op);
  if (state_ != state::idle) {
    engine_->complete(op, has_connection() ? status::already_connected : status::already_started);
    return false;
  }
  WEFT_ASSERT(!ep_ && !dialer_ && connect_operations_.empty());
  state_ = state::connecting;
  connect_operations_.push_back(op);
  if (history_) history_->info = {};
  if (optional_) {
    optional_->error_text.clear();
    optional_->private_data.clear();
  }
  return true;
}

void msg_endpoint_impl::connect(operation& op, const location& peer, std::string_view private_data) {
  const engine::guard lock(*engine_);
  if (!begin_handshake(op)) return;
  try {
    engine_->register_closable(*this);
    engine_->require_no_credentials("a msg_endpoint");
    engine_->require_connected_provider();
    const auto source = optional_ ? optional_->source : std::nullopt;
    dialer_ = make_owned<dialer>(*engine_, peer, source, make_factory(std::string(private_data)),
                                 [this](dialer::dial_result result) { on_dial_result(std::move(result)); });
  } catch (const failure& cause) {
    on_dial_result({nullptr, cause.get_code(), cause.what()});
  }
}

void msg_endpoint_impl::accept(operation& op, const std::shared_ptr<request_core>& incoming,
                               std::string_view private_data) {
  const engine::guard lock(*engine_);
  if (begin_handshake(op)) accept_request(incoming.get(), private_data);
}

void msg_endpoint_impl::accept_deferred(operation& op, std::shared_ptr<request_core> incoming,
                                        std::string private_data) {
  const engine::guard lock(*engine_);
  if (!begin_handshake(op)) return;
  if (engine_->is_stopped()) return close_now();
  engine_->register_closable(*this);
  const auto& deferred = get_optional_state().pending_accept = std::make_unique<deferred_accept>(*this);
  deferred->incoming = std::move(incoming);
  deferred->reply = std::move(private_data);
  engine_->defer_after_handlers(deferred->accept_task);
}

void msg_endpoint_impl::run_deferred_accept() {
  const std::unique_ptr<deferred_accept> deferred = std::move(optional_->pending_accept);
  accept_request(deferred->incoming.get(), deferred->reply);
}

msg_endpoint_impl::history& msg_endpoint_impl::get_history() {
  if (!history_) history_ = std::make_unique<history>();
  return *history_;
}

msg_endpoint_impl::optional_state& msg_endpoint_impl::get_optional_state() {
  if (!optional_) optional_ = std::make_unique<optional_state>();
  return *optional_;
}

void msg_endpoint_impl::accept_request(request_core* incoming, std::string_view reply) {
  try {
    if (!incoming) throw failure(status::bad_descriptor, "there is no request to accept");
    engine_->register_closable(*this);
    static_cast<request*>(incoming)->check_reply(reply);
    ep_ = to_plain_ep(msg_ep::accept(make_factory(std::string(reply)), *static_cast<request*>(incoming), *this));
  } catch (const failure& cause) {
    on_dial_result({nullptr, cause.get_code(), cause.what()});
  }
}

msg_ep::factory msg_endpoint_impl::make_factory(std::string private_data) {
  return [this, data = std::move(private_data)](const ofi::provider& provider, const fi_info& entry) {
    // Receives that were posted on a failed attempt are reused, so reset their state.
    for (operation& op : queued_transfers_) {
      op.result = status::ok;
      static_cast<transfer&>(op).posted = 0;
      static_cast<transfer&>(op).next = {};
    }
    return make_owned<plain_ep>(*engine_, provider, entry, data, plain_ep::transfer_owner{*this, queued_transfers_});
  };
}

void msg_endpoint_impl::adopt(msg_ep_ptr connected) {
  engine_->register_closable(*this);
  dialer_.reset();
  ep_ = to_plain_ep(std::move(connected));
  ep_->set_observer(*this);
  ep_->set_transfer_owner({*this, queued_transfers_});
  on_connected(*ep_);
}

void msg_endpoint_impl::on_dial_result(dialer::dial_result result) {
  if (result.connection) return adopt(std::move(result.connection));
  ++get_history().counters.errors;
  get_optional_state().private_data = std::move(result.rejection_data);
  get_optional_state().error_text = std::move(result.error_text);
  disconnect(result.error, status::not_connected);
}

void msg_endpoint_impl::on_connected(msg_ep& endpoint) {
  WEFT_ASSERT(!has_connection() && &endpoint == ep_.get());
  state_ = state::connected;
  if (!endpoint.get_private_data().empty()) get_optional_state().private_data = endpoint.get_private_data();
  endpoint.enable_keepalive();
  fast_path_ep_ = ep_.get();
  ep_->set_direct_completion(true);
  engine_->complete_all(connect_operations_, status::ok);
  while (operation* op = early_receives_.pop_front()) on_transferred(static_cast<transfer&>(*op));
  while (operation* op = queued_transfers_.pop_front()) submit(static_cast<transfer&>(*op));
}

template <transfer::opcode Kind>
[[gnu::always_inline]] inline void msg_endpoint_impl::start_message(transfer& op) {
  op.kind = Kind;
  engine& owner = *engine_;
  const engine::guard lock(owner);
  owner.start(op);
  const bool needs_check = Kind == opcode::send && op.size >= min_checked_size;
  if (!fast_path_ep_ || needs_check || !fast_path_ep_->get_queue(Kind).try_push<Kind>(op)) start_slow_path(op);
}

void msg_endpoint_impl::send(transfer& op) { start_message<opcode::send>(op); }

void msg_endpoint_impl::receive(transfer& op) { start_message<opcode::receive>(op); }

void msg_endpoint_impl::start_access(remote_transfer& op) {
  op.remote = {op.target.base.address + op.target.offset + op.offset, op.target.base.key};
  const engine::guard lock(*engine_);
  engine_->start(op);
  start_slow_path(op);
}

void msg_endpoint_impl::start_slow_path(transfer& op) {
  WEFT_ASSERT((fast_path_ep_ != nullptr) == (state_ == state::connected));
  if (state_ == state::idle) return engine_->complete(op, idle_error_);
  if (state_ == state::connecting) {
    plain_ep* attempt = dialer_ ? static_cast<plain_ep*>(dialer_->get_endpoint()) : ep_.get();
    const bool posts_early = op.kind == opcode::receive && attempt && attempt->needs_early_receives();
    return posts_early ? attempt->get_queue(op.kind).push(op) : queued_transfers_.push_back(op);
  }
  if (state_ == state::shutting_down && op.kind != opcode::receive) return engine_->complete(op, status::broken_pipe);
  submit(op);
}

void msg_endpoint_impl::submit(transfer& op) {
  const connection_info& info = ep_->get_connection_info();
  if (op.kind == opcode::send && op.size > info.limits.max_message_size) {
    return fail_transfer(op, status::message_size,
                         format_text("message size {} exceeds the limit: provider {} sends at most {}", op.size,
                                     info.provider, format_byte_count(info.limits.max_message_size)));
  }
  if (const auto error = find_bad_buffer(*engine_, op)) return fail_transfer(op, error->get_code(), error->what());
  if (!is_message(op)) {
    const auto& access = static_cast<const remote_transfer&>(op);
    if (const status error = check_access(access); error != status::ok)
      return fail_transfer(op, error, describe_access_error(access));
    if (access.notification)
      return fail_transfer(op, status::not_supported, "a msg_endpoint cannot carry a notification: use a channel");
    if (is_atomic(op) && !info.limits.atomics)
      return fail_transfer(op, status::not_supported, describe_missing_atomics(info.provider));
    if (op.kind == opcode::get) ep_->prepare_destination(op.buffers);
  }
  ep_->get_queue(op.kind).push(op);
}

void msg_endpoint_impl::fail_transfer(transfer& op, status error, std::string text) {
  ++ep_->get_counters().errors;
  get_optional_state().error_text = std::move(text);
  op.transferred = 0;
  engine_->complete(op, error);
}

void msg_endpoint_impl::on_transferred(transfer& op) {
  if (state_ == state::connecting) {
    op.is_in_progress = true;  // Cancelling it would lose its message.
    return early_receives_.push_back(op);
  }
  if (op.result == status::ok) {
    count_transfer(op.kind, op.transferred, ep_->get_counters());
    engine_->complete(op, status::ok);
  } else {
    fail_transfer(op, op.result, ep_->get_connection_info().error_text);
  }
  finish_shutdown();
}

void msg_endpoint_impl::shutdown(operation& op) {
  const engine::guard lock(*engine_);
  engine_->start(op);
  if (state_ == state::idle) return engine_->complete(op, idle_error_);
  if (state_ == state::connecting) return engine_->complete(op, status::not_connected);
  if (state_ == state::shutting_down) return engine_->complete(op, status::already_started);
  state_ = state::shutting_down;
  shutdown_operations_.push_back(op);
  fast_path_ep_ = nullptr;
  ep_->set_direct_completion(false);
  finish_shutdown();
}

void msg_endpoint_impl::finish_shutdown() {
  WEFT_ASSERT(shutdown_operations_.empty() == (state_ != state::shutting_down));
  if (state_ != state::shutting_down || ep_->is_sending()) return;
  engine_->complete_all(shutdown_operations_, status::ok);
  ep_->linger_on_close();
  close_now();
}

std::shared_ptr<grant_core> msg_endpoint_impl::expose(segment memory, remote_access rights) {
  const engine::guard lock(*engine_);
  if (!has_connection()) throw failure(status::not_connected, "cannot expose memory: not connected");
  check_exposed_range(*engine_, memory, rights);
  if (ep_->get_registrar().get_devices().is_enabled() && device_memory::identify(memory))
    throw failure(status::not_supported, "cannot expose CUDA memory on a msg_endpoint: use a channel");
  if (rights != remote_access::read) ep_->prepare_destination({&memory, 1});
  auto& grants = get_optional_state().grants;
  // Prune before each reallocation, so that the size stays proportional to the number of live grants.
  if (grants.size() == grants.capacity())
    std::erase_if(grants, [](const auto& weak_grant) { return weak_grant.expired(); });
  auto grant =
      std::make_shared<grant_record>(*engine_, memory, rights, ep_->get_connection_info().local, incarnation::unknown,
                                     std::bind_front(&registrar::expose, &ep_->get_registrar()));
  grant->add_user(*this);
  grants.push_back(grant);
  return grant;
}

void msg_endpoint_impl::on_disconnected(msg_ep& endpoint, status cause) {
  get_optional_state().error_text = describe_disconnect(endpoint, cause);
  if (state_ == state::connecting) {
    ++get_history().counters.errors;
    return disconnect(status::connection_aborted, status::not_connected);
  }
  if (endpoint.has_faulted()) {
    engine_->log(log_level::warning, "the connection with " + endpoint.get_connection_info().remote.to_string() +
                                         " has failed: " + endpoint.get_connection_info().error_text);
  }
  cause == status::message_size ? close_now() : disconnect(status::eof, status::eof);
}

void msg_endpoint_impl::disconnect(status pending_error, status later_error) noexcept {
  const bool was_connected = has_connection();
  state_ = state::idle;
  fast_path_ep_ = nullptr;
  idle_error_ = later_error;
  closable::unlink();
  dialer_.reset();
  if (optional_) optional_->pending_accept.reset();
  engine_->complete_all(connect_operations_, pending_error);
  if (const owned<plain_ep> endpoint = std::move(ep_)) {
    endpoint->close();
    get_history().counters += endpoint->get_counters();
    if (was_connected) get_history().info = endpoint->get_connection_info();
  }
  for (const list<operation>* operations : {&early_receives_, &queued_transfers_}) {
    for (operation& op : *operations) {
      static_cast<transfer&>(op).transferred = 0;
      // The error of a flushed post only means that the connection has ended.
      const bool has_own_cause = was_connected && op.result != status::ok && op.result != status::eof;
      engine_->complete(op, has_own_cause ? op.result : pending_error);
    }
  }
  engine_->complete_all(shutdown_operations_, pending_error);
  if (!optional_) return;
  for (const auto& weak_grant : std::exchange(optional_->grants, {})) {
    auto grant = weak_grant.lock();
    if (!grant) continue;
    grant->release(*this);
    engine_->destroy_unlocked(std::move(grant));
  }
}

void msg_endpoint_impl::cancel(operation_id id, cancel_mode mode) {
  const engine::guard lock(*engine_);
  operation* op = engine_->find_for_cancellation(id, mode);
  if (!op) return;
  if (op == connect_operations_.front()) return disconnect(status::aborted, status::not_connected);
  if (op != shutdown_operations_.front()) {
    auto& transfer_op = static_cast<transfer&>(*op);
    if (op->is_in_progress) return;
    if (transfer_op.in_flight_posts == 0 && (transfer_op.posted == 0 || state_ == state::connecting)) {
      engine_->complete(*op, status::aborted);
      return finish_shutdown();
    }
  }
  if (mode != cancel_mode::terminal) return;
  if (state_ == state::connecting) return disconnect(status::aborted, status::not_connected);
  // If its completion is already queued, the connection need not be closed.
  ep_->drain();
  if (engine_->find(id)) close_now();
}

void msg_endpoint_impl::cancel_all() {
  const engine::guard lock(*engine_);
  if (state_ == state::connecting) return disconnect(status::aborted, status::not_connected);
  if (ep_) ep_->drain();
  if (ep_ && (!ep_->is_idle() || state_ == state::shutting_down)) close_now();
}

void msg_endpoint_impl::close() noexcept {
  const engine::guard lock(*engine_);
  close_now();
}

void msg_endpoint_impl::bind(const location& source) {
  const engine::guard lock(*engine_);
  get_optional_state().source = source;
}

bool msg_endpoint_impl::is_open() {
  const engine::guard lock(*engine_);
  return state_ != state::idle;
}

connection_info msg_endpoint_impl::get_connection_info() {
  const engine::guard lock(*engine_);
  connection_info info = has_connection() ? ep_->get_connection_info() : history_ ? history_->info : connection_info();
  info.error_text = optional_ ? optional_->error_text : std::string();
  return info;
}

traffic_stats msg_endpoint_impl::stats() {
  const engine::guard lock(*engine_);
  traffic_stats totals = history_ ? history_->counters : traffic_stats();
  if (ep_) totals += ep_->get_counters();
  return totals;
}

std::string_view msg_endpoint_impl::private_data() {
  const engine::guard lock(*engine_);
  return optional_ ? optional_->private_data : std::string_view();
}

fid_ep* msg_endpoint_impl::native_handle() {
  const engine::guard lock(*engine_);
  return has_connection() ? &ep_->native_handle() : nullptr;
}

}  // namespace weft::detail
