#pragma once

#include <array>
#include <cerrno>

#include "engine/scheduling.hpp"
#include "transport/shm/pool_exchange.hpp"

namespace weft::detail::pubsub {

inline constexpr std::chrono::milliseconds socket_retry_interval{20};

/// Whether a system call on a lease socket that has failed with `error` may succeed later.
constexpr bool is_transient_socket_error(int error) noexcept {
  return error == EAGAIN || error == ENOBUFS || error == ENOMEM || error == EINTR;
}

/// The pool exchange on a lease socket. An end of file there releases every lease, so a command that cannot be sent is
/// retried instead. Members require the fabric's lock.
class lease_pool_exchange final : public shm::pool_exchange {
 public:
  lease_pool_exchange(engine& owner_engine, const descriptor& socket, const location& peer_address)
      : pool_exchange(owner_engine, socket, peer_address), retry_timer_(owner_engine, [this] { flush_commands(); }) {}

  void send_command(command type, std::size_t slot) noexcept override;
  /// If true, an offer could overtake the release of its slot.
  [[nodiscard]] bool has_unsent_commands() const noexcept { return retry_timer_.is_set(); }
  /// Required before destruction without the lock.
  void cancel_retries() noexcept { retry_timer_.cancel(); }

 private:
  void flush_commands() noexcept;

  // A slot has at most one, since each follows an offer. `command::wake` means none.
  std::array<command, slot_count> unsent_commands_{};
  timer retry_timer_;
};

}  // namespace weft::detail::pubsub
