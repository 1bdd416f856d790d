// The upgrade of a channel from its first connection to shared memory: the decision to try, and failure diagnostics.

#pragma once

#include <optional>

#include "channel/rails.hpp"
#include "transport/shm/handshake.hpp"

namespace weft::detail {

/// The client side of the upgrade.
class shm_upgrade_request {
 public:
  explicit shm_upgrade_request(engine& io_engine) noexcept : engine_(io_engine) {}

  /// Sets the upgrade fields of `local_hello` for `peer`. Throws `failure` if the upgrade is required but impossible.
  void add_to_hello(protocol::hello& local_hello, const std::optional<ofi::socket_address>& peer,
                    const rail_security& security);

  /// Returns a shared-memory rail, or else the `accepted` connection as a rail. Throws `failure` if a required upgrade
  /// has failed.
  connected_rail finish_handshake(const protocol::hello& local_hello, const protocol::hello& reply,
                                  msg_ep_ptr accepted);

  /// The error for a `needs_shared_memory` rejection.
  [[nodiscard]] failure explain_rejection(const protocol::hello& reply) const;

 private:
  [[nodiscard]] std::string explain_missing_offer(const protocol::hello& reply) const;

  engine& engine_;
  std::optional<shm::client_handshake> handshake_;
  bool is_address_local_ = false;
  std::string local_error_text_;
};

/// The server side of the upgrade. It owns itself while it waits for the client's response.
class shm_upgrade_offer final : public std::enable_shared_from_this<shm_upgrade_offer>,
                                private shm::poller::socket_observer,
                                private msg_ep::observer,
                                private closable {
 public:
  /// Sends the shared memory to a client that requested it, and records the outcome in `reply`. Returns null if there
  /// is no upgrade. Throws `failure` if either side requires one; `reply` is then a rejection.
  static std::shared_ptr<shm_upgrade_offer> try_create(engine& io_engine, const location& client_address,
                                                       const protocol::hello& client, const rail_security& security,
                                                       protocol::hello& reply);

  shm_upgrade_offer(engine& io_engine, std::uint64_t socket_name, const protocol::hello& client,
                    const protocol::hello& reply);

  /// Takes the accepted connection. Calls `on_complete` once, either inline or from the event loop.
  void await_response(msg_ep_ptr accepted, rail_callback on_complete);

 private:
  void on_readable() override;
  void on_disconnected(msg_ep& endpoint, status cause) override;
  void force_close() noexcept override { finish_handshake(shm::server_handshake::response::declined, status::aborted); }
  /// `connection_status` is `ok` if the accepted connection is still usable.
  void finish_handshake(shm::server_handshake::response client_response, status connection_status);

  std::shared_ptr<engine> engine_;
  shm::poller& poller_;
  protocol::hello client_;
  shm::server_handshake handshake_;
  msg_ep_ptr accepted_;
  rail_callback on_complete_;
  std::shared_ptr<shm_upgrade_offer> self_;
  timer deadline_;
};

}  // namespace weft::detail
