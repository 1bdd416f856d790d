#pragma once

#include <weft/detail/core/msg_core.hpp>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "memory/grant.hpp"
#include "msg/plain_ep.hpp"
#include "transport/msg/dialer.hpp"

namespace weft::detail {

/// Implements `msg_endpoint`. Each connection, and each attempt, uses a new `plain_ep`.
class msg_endpoint_impl final : public msg_core,
                                private closable,
                                private msg_ep::observer,
                                private work_queue::owner,
                                private grant_user {
 public:
  explicit msg_endpoint_impl(std::shared_ptr<engine> owner) : engine_(std::move(owner)) {}

  /// Takes ownership of a newly connected endpoint. Requires the lock.
  void adopt(msg_ep_ptr connected);

  void connect(operation& op, const location& peer, std::string_view private_data) override;
  void accept(operation& op, const std::shared_ptr<request_core>& incoming, std::string_view private_data) override;
  void accept_deferred(operation& op, std::shared_ptr<request_core> incoming, std::string private_data) override;
  void send(transfer& op) override;
  void receive(transfer& op) override;
  void start_access(remote_transfer& op) override;
  void shutdown(operation& op) override;
  std::shared_ptr<grant_core> expose(segment memory, remote_access rights) override;

  void bind(const location& source) override;
  void cancel(operation_id id, cancel_mode mode) override;
  void cancel_all() override;
  void close() noexcept override;

  bool is_open() override;
  connection_info get_connection_info() override;
  traffic_stats stats() override;
  std::string_view private_data() override;
  fid_ep* native_handle() override;
  location local_address() override { return get_connection_info().local; }
  std::shared_ptr<fabric_core> fabric() override { return engine_; }

 private:
  ///     idle       -> connecting      `connect` or `accept`
  ///     connecting -> connected       the handshake succeeds
  ///     idle       -> connected       `adopt`, for an endpoint that a listener has accepted
  ///     connected  -> shutting_down   `shutdown`
  ///     any        -> idle            `disconnect`
  enum class state { idle, connecting, connected, shutting_down };

  // These three are allocated on demand, to keep an idle connection small.
  struct deferred_accept {
    explicit deferred_accept(msg_endpoint_impl& endpoint)
        : accept_task([&endpoint] { endpoint.run_deferred_accept(); }) {}

    std::shared_ptr<request_core> incoming;
    std::string reply;
    task accept_task;
  };
  struct optional_state {
    std::optional<location> source;
    std::unique_ptr<deferred_accept> pending_accept;
    std::vector<std::weak_ptr<grant_record>> grants;
    std::string error_text;
    std::string private_data;
  };
  struct history {
    connection_info info;    // Of the last connection, until the next handshake.
    traffic_stats counters;  // Of closed connections, and of failures outside a connection.
  };

  [[nodiscard]] bool has_connection() const noexcept {
    return state_ == state::connected || state_ == state::shutting_down;
  }
  bool begin_handshake(operation& op);
  void on_dial_result(dialer::dial_result result);
  void accept_request(request_core* incoming, std::string_view reply);
  void run_deferred_accept();
  history& get_history();
  optional_state& get_optional_state();
  msg_ep::factory make_factory(std::string private_data);
  template <transfer::opcode Kind>
  inline void start_message(transfer& op);
  [[gnu::noinline]] void start_slow_path(transfer& op);
  void submit(transfer& op);

  void fail_transfer(transfer& op, status error, std::string text);
  void finish_shutdown();
  /// Ends the connection or the attempt. Pending operations fail with `pending_error`, and later ones with
  /// `later_error`.
  void disconnect(status pending_error, status later_error) noexcept;
  void close_now() noexcept { disconnect(status::aborted, status::bad_descriptor); }

  void force_close() noexcept override { close_now(); }
  void on_connected(msg_ep& endpoint) override;
  void on_transferred(transfer& op) override;
  void on_disconnected(msg_ep& endpoint, status cause) override;
  void begin_revoke(grant_record& /*grant*/) override { close_now(); }
  void force_revoke(grant_record& /*grant*/) noexcept override { close_now(); }

  std::shared_ptr<engine> engine_;
  state state_ = state::idle;
  status idle_error_ = status::not_connected;
  owned<plain_ep> ep_;
  plain_ep* fast_path_ep_ = nullptr;  // Equals `ep_` in `state::connected`. Otherwise null.
  owned<dialer> dialer_;

  list<operation> connect_operations_;  // The pending connect or accept.
  list<operation> queued_transfers_;    // Waiting for the handshake, or returned by a closed endpoint.
  list<operation> early_receives_;      // Completed before the handshake did.
  list<operation> shutdown_operations_;

  std::unique_ptr<optional_state> optional_;
  std::unique_ptr<history> history_;
};

}  // namespace weft::detail
