#include "transport/msg/listener.hpp"

#include <algorithm>

#include "base/format.hpp"
#include "diagnosis/warnings.hpp"
#include "transport/handshake_scheduler.hpp"

namespace weft::detail {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t max_handshakes = 256;
// A handshake that takes longer than this stops blocking later requests.
constexpr auto stall_timeout = 100ms;

}  // namespace

listener::listener(std::shared_ptr<engine> owner, const location& local_address, std::shared_ptr<accept_policy> policy)
    : engine_(std::move(owner)),
      policy_(std::move(policy)),
      connection_waiters_(*engine_),
      request_waiters_(*engine_),
      stall_timer_(*engine_,
                   [this] {
                     is_stalled_ = true;
                     dispatch();
                   }),
      remove_lost_task_([this] {
        std::erase_if(endpoints_,
                      [&](const auto& endpoint) { return std::ranges::contains(lost_endpoints_, endpoint.get()); });
        lost_endpoints_.clear();
        if (endpoints_.empty()) stop_listening(status::no_such_device, status::no_such_device);
      }) {
  try {
    if (!policy_->supports_migration()) engine_->require_connected_provider();
    const ofi::socket_address local = ofi::resolve(local_address).front();
    const engine::guard lock(*engine_);
    engine_->register_closable(*this);
    try {
      endpoints_ = passive_endpoint::open_all(*engine_, local, *this);
    } catch (...) {
      closable::unlink();
      throw;
    }
    address_ = endpoints_.front()->get_address().to_location();
    if (const auto warning = ofi::explain_loopback_name(local_address, address_))
      engine_->log(log_level::warning, *warning);
  } catch (const failure& cause) {
    throw cause.with_context("cannot listen on " + local_address.to_string());
  }
}

void listener::enqueue_operation(accept_operation& op, wait_queue& queue) {
  const engine::guard lock(*engine_);
  engine_->start(op);
  if (close_error_ != status::ok) return engine_->complete(op, close_error_);
  op.listener = shared_from_this();
  queue.push(op);
  dispatch();
}

std::shared_ptr<connection_core> listener::take_connection(accept_operation& op) {
  const engine::guard lock(*engine_);
  if (!connection_waiters_.claim(op)) return nullptr;
  WEFT_ASSERT(connection_waiters_.get_ready_count() < ready_.size());
  auto result = std::move(ready_.front()->connection);
  ready_.pop_front();
  ++stats_.accepted;
  dispatch();
  return result;
}

std::shared_ptr<request_core> listener::take_request(accept_operation& op) {
  const engine::guard lock(*engine_);
  if (!request_waiters_.claim(op)) return nullptr;
  WEFT_ASSERT(request_waiters_.get_ready_count() < backlog_.size());
  auto result = std::move(backlog_.front());
  backlog_.pop_front();
  result->destination = get_next_worker();
  return result;
}

void listener::abandon(accept_operation& op) noexcept {
  const engine::guard lock(*engine_);
  if (connection_waiters_.claim(op) || request_waiters_.claim(op)) dispatch();
}

void listener::dispatch() {
  while (request_waiters_.front() && request_waiters_.get_ready_count() < backlog_.size())
    request_waiters_.wake_front();
  while (connection_waiters_.front() && connection_waiters_.get_ready_count() < ready_.size())
    connection_waiters_.wake_front();

  // The first requests are reserved for the ready operations in `request_waiters_`.
  while (backlog_.size() > request_waiters_.get_ready_count() && can_start_handshake()) {
    const auto next = backlog_.begin() + static_cast<std::ptrdiff_t>(request_waiters_.get_ready_count());
    const auto incoming = std::move(*next);
    backlog_.erase(next);
    start_handshake(incoming);
  }
  if (active_handshakes_ == 0 || !connection_waiters_.front()) {
    is_stalled_ = false;
    stall_timer_.cancel();
  } else if (!is_stalled_ && !stall_timer_.is_set()) {
    stall_timer_.expire_after(stall_timeout);
  }
}

bool listener::can_start_handshake() const noexcept {
  // A client can stall a TLS handshake at no cost, so the policy limits those by ending the oldest.
  if (active_handshakes_ >= max_handshakes && !engine_->get_credentials()) return false;
  if (active_handshakes_ + ready_.size() >= max_backlog) return false;
  if (policy_->is_eager()) return true;
  std::size_t waiters = 0;
  for ([[maybe_unused]] const operation& op : connection_waiters_.get_waiting()) {
    if (is_stalled_ || ++waiters > active_handshakes_) return true;
  }
  return false;
}

void listener::start_handshake(const std::shared_ptr<request>& incoming) {
  const std::string error_prefix = "a request from " + incoming->remote.to_string() + " failed: ";
  std::shared_ptr<engine> destination;
  try {
    destination = policy_->select_engine(*incoming, [this] { return get_next_worker(); });
  } catch (const failure& cause) {
    return count_failure(error_prefix + cause.what());
  }

  // The two fabrics' locks are never held together: each step is posted to its own event loop.
  auto on_done = [self = weak_from_this(), weak_engine = std::weak_ptr(engine_), worker = destination.get(),
                  error_prefix](std::shared_ptr<connection_core> connection, const std::string& error_text) {
    auto result = std::make_shared<pending_connection>();
    result->connection = std::move(connection);
    const auto listener_engine = weak_engine.lock();
    auto report = [self, result, error_text = error_text.empty() ? error_text : error_prefix + error_text] {
      const auto locked_self = self.lock();
      if (!locked_self) return;
      locked_self->engine_->destroy_unlocked(locked_self);
      locked_self->on_handshake(result, error_text);
    };
    if (listener_engine) listener_engine->post(std::move(report));
    worker->destroy_unlocked(std::move(result));
    worker->destroy_unlocked(listener_engine);
  };
  const bool posted = destination->post([policy = policy_, worker = destination.get(), incoming, on_done] {
    auto run_handshake = [=] {
      try {
        policy->run_handshake(*worker, *incoming, on_done);
      } catch (const failure& cause) {
        on_done(nullptr, cause.what());
      }
    };
    if (!worker->get_credentials()) return worker->run_throttled(std::move(run_handshake));
    const auto priority = policy->classify_request(*worker, *incoming);
    if (!priority) return on_done(nullptr, {});
    incoming->priority = *priority;
    auto& scheduler = worker->use_service<handshake_scheduler>();
    scheduler.schedule_request(incoming->remote.host, incoming->priority, [=](bool is_evicted) {
      if (!is_evicted) return run_handshake();
      on_done(nullptr, "it was the oldest queued request, and descriptors are nearly exhausted");
    });
  });
  engine_->destroy_unlocked(std::move(destination));
  if (!posted) return count_failure(error_prefix + "the io_context of its worker fabric has been destroyed");
  ++active_handshakes_;
}

void listener::on_handshake(const std::shared_ptr<pending_connection>& result, const std::string& error_text) {
  if (close_error_ != status::ok) return;
  WEFT_ASSERT(active_handshakes_ > 0);
  --active_handshakes_;
  if (result->connection) ready_.push_back(result);
  if (!error_text.empty()) count_failure(error_text);
  dispatch();
}

void listener::count_failure(const std::string& error_text) {
  ++stats_.failed;
  engine_->log(log_level::warning, "listener " + address_.to_string() + ": " + error_text);
}

std::shared_ptr<engine> listener::get_next_worker() {
  for (std::size_t tried = 0; tried < workers_.size(); ++tried) {
    const auto& worker = workers_[next_worker_++ % workers_.size()];
    if (!static_cast<engine&>(*worker).is_stopped()) return engine::from(worker);
  }
  return engine_;
}

void listener::on_request(std::shared_ptr<request> incoming) {
  if (!policy_->is_auxiliary(*incoming)) ++stats_.requests;
  if (backlog_.size() >= max_backlog)
    return count_failure(format_text("a request was rejected: the backlog has reached its limit of {}", max_backlog));
  backlog_.push_back(std::move(incoming));
  dispatch();
}

void listener::on_request_failed(status cause) {
  // While descriptors are exhausted, the same client fails in every poll.
  const auto now = clock::now();
  if (now < next_warning_time_) return;
  next_warning_time_ = now + 1s;
  count_failure("cannot accept a request (" + describe(cause) + "); the process may be out of descriptors");
}

void listener::on_silent_clients(std::size_t count, const std::string& text) {
  stats_.failed += count - 1;
  count_failure(text);
}

void listener::on_lost(passive_endpoint& lost) {
  engine_->log(log_level::error,
               "listener " + address_.to_string() + " has lost its device on " + lost.get_provider_name());
  lost_endpoints_.push_back(&lost);
  engine_->defer(remove_lost_task_);
}

void listener::stop_listening(status pending_error, status later_error) noexcept {
  WEFT_ASSERT(later_error != status::ok);
  close_error_ = later_error;
  policy_->on_closed();
  connection_waiters_.fail_all(pending_error);
  request_waiters_.fail_all(pending_error);
  backlog_.clear();
  endpoints_.clear();
  for (auto& result : std::exchange(ready_, {})) engine_->destroy_unlocked(std::move(result));
  for (auto& worker : std::exchange(workers_, {})) engine_->destroy_unlocked(std::move(worker));
  stall_timer_.cancel();
  remove_lost_task_.cancel();
  closable::unlink();
}

void listener::spread_over(std::vector<std::shared_ptr<fabric_core>> fabrics) {
  for (std::size_t index = 0; index < fabrics.size(); ++index) {
    if (engine::from(fabrics[index])->get_options().tls != engine_->get_options().tls) {
      throw failure(status::invalid_argument,
                    format_text("spread_over: fabric {} has other tls_options than the listener's fabric", index));
    }
  }
  const engine::guard lock(*engine_);
  workers_.swap(fabrics);
  next_worker_ = 0;
}

std::vector<std::string> listener::providers() {
  const engine::guard lock(*engine_);
  if (engine_->get_rail_provider() && !endpoints_.empty()) return {engine_->get_rail_provider()->get_name()};
  std::vector<std::string> names;
  names.reserve(endpoints_.size());
  for (const auto& endpoint : endpoints_) {
    if (has_connected_provider(*engine_, endpoint->get_provider_name())) names.push_back(endpoint->get_provider_name());
  }
  return names;
}

listener_stats listener::stats() {
  const engine::guard lock(*engine_);
  return stats_;
}

void listener::cancel(operation_id id, cancel_mode /*mode*/) {
  const engine::guard lock(*engine_);
  connection_waiters_.cancel(id);
  request_waiters_.cancel(id);
  dispatch();
}

void listener::cancel_all() {
  const engine::guard lock(*engine_);
  connection_waiters_.fail_all(status::aborted);
  request_waiters_.fail_all(status::aborted);
  dispatch();
}

void listener::close() noexcept {
  const engine::guard lock(*engine_);
  force_close();
}

bool listener::is_open() {
  const engine::guard lock(*engine_);
  return close_error_ == status::ok;
}

}  // namespace weft::detail
