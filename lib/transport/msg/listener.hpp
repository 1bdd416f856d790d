#pragma once

#include <weft/detail/core/listener_core.hpp>

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/engine.hpp"
#include "engine/wait_queue.hpp"
#include "transport/msg/passive_endpoint.hpp"
#include "transport/msg/request.hpp"

namespace weft::detail {

/// Determines how a listener turns requests into connections.
class accept_policy {
 public:
  /// Receives the new connection. If that is null, `error_text` has the reason, or is empty if the request joined an
  /// existing connection.
  using callback = std::function<void(std::shared_ptr<connection_core> connection, const std::string& error_text)>;

  virtual ~accept_policy() = default;

  /// Whether handshakes run without waiting for an accept.
  [[nodiscard]] virtual bool is_eager() const noexcept = 0;

  /// Whether its connections can migrate to shared memory.
  [[nodiscard]] virtual bool supports_migration() const noexcept { return false; }

  /// Whether a request only adds a rail to a connection, invisibly to the application.
  [[nodiscard]] virtual bool is_auxiliary(const request& /*incoming*/) const { return false; }

  /// On a fabric with credentials, classifies a request once, under the lock of the selected fabric. Returns nullopt if
  /// it has told the client to connect again instead.
  virtual std::optional<handshake_priority> classify_request(engine& /*owner*/, request& /*incoming*/) const {
    return handshake_priority::high;
  }

  /// Called when the listener stops accepting requests.
  virtual void on_closed() noexcept {}

  /// Selects the fabric for a request, under the listener's lock. To refuse it, rejects it and throws `failure`.
  virtual std::shared_ptr<engine> select_engine(request& /*incoming*/,
                                                const std::function<std::shared_ptr<engine>()>& get_next_worker) {
    return get_next_worker();
  }

  /// Runs the handshake under the lock of the selected fabric. Either calls `on_done` or throws `failure`.
  virtual void run_handshake(engine& owner, request& incoming, callback on_done) const = 0;
};

/// The passive endpoints at one address, their queued requests, and the connections that no accept has taken yet.
class listener final : public listener_core,
                       public std::enable_shared_from_this<listener>,
                       private closable,
                       private passive_endpoint::owner {
 public:
  /// Limits queued requests, and separately handshakes and connections that are not yet taken.
  static constexpr std::size_t max_backlog = 4096;

  /// Throws `failure`.
  listener(std::shared_ptr<engine> owner, const location& local_address, std::shared_ptr<accept_policy> policy);

  void await_connection(accept_operation& op) override { enqueue_operation(op, connection_waiters_); }
  void await_request(accept_operation& op) override { enqueue_operation(op, request_waiters_); }
  std::shared_ptr<connection_core> take_connection(accept_operation& op) override;
  std::shared_ptr<request_core> take_request(accept_operation& op) override;
  void abandon(accept_operation& op) noexcept override;

  void spread_over(std::vector<std::shared_ptr<fabric_core>> fabrics) override;
  std::vector<std::string> providers() override;
  listener_stats stats() override;

  void cancel(operation_id id, cancel_mode mode) override;
  void cancel_all() override;
  void close() noexcept override;
  bool is_open() override;
  location local_address() override { return address_; }
  std::shared_ptr<fabric_core> fabric() override { return engine_; }

 private:
  /// Closes a connection that no accept has taken. That acquires its fabric's lock, so destroy this only unlocked.
  struct pending_connection {
    ~pending_connection() {
      if (connection) connection->close();
    }
    std::shared_ptr<connection_core> connection;
  };

  void enqueue_operation(accept_operation& op, wait_queue& queue);
  void dispatch();
  [[nodiscard]] bool can_start_handshake() const noexcept;
  void start_handshake(const std::shared_ptr<request>& incoming);
  void on_handshake(const std::shared_ptr<pending_connection>& result, const std::string& error_text);
  void count_failure(const std::string& error_text);
  std::shared_ptr<engine> get_next_worker();
  void stop_listening(status pending_error, status later_error) noexcept;

  void force_close() noexcept override { stop_listening(status::aborted, status::bad_descriptor); }
  void on_request(std::shared_ptr<request> incoming) override;
  void on_request_failed(status cause) override;
  void on_silent_clients(std::size_t count, const std::string& text) override;
  void on_lost(passive_endpoint& lost) override;

  std::shared_ptr<engine> engine_;
  std::shared_ptr<accept_policy> policy_;
  location address_;
  std::vector<std::unique_ptr<passive_endpoint>> endpoints_;
  std::vector<const passive_endpoint*> lost_endpoints_;
  std::vector<std::shared_ptr<fabric_core>> workers_;
  std::size_t next_worker_ = 0;

  std::deque<std::shared_ptr<request>> backlog_;
  std::deque<std::shared_ptr<pending_connection>> ready_;
  std::size_t active_handshakes_ = 0;
  bool is_stalled_ = false;
  wait_queue connection_waiters_;
  wait_queue request_waiters_;

  status close_error_ = status::ok;  // `ok` while listening. Afterwards, the result of every new operation.
  listener_stats stats_;
  clock::time_point next_warning_time_;
  timer stall_timer_;
  task remove_lost_task_;
};

}  // namespace weft::detail
