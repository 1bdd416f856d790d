#pragma once

#include <chrono>
#include <optional>

#include "channel/protocol/session.hpp"

namespace weft::detail::protocol {

/// A view of a session's main rails, for the library's higher protocols.
class main_rails {
 public:
  explicit main_rails(const session& owner) noexcept : packets_(owner.get_packets()) {}

  [[nodiscard]] std::size_t size() const noexcept { return packets_.get_rails().size(); }
  [[nodiscard]] bool empty() const noexcept { return size() == 0; }

  /// Returns whether every rail has been disconnected, even if no event has reported that yet.
  [[nodiscard]] bool poll_disconnection() const {
    // Polling may dispatch events that add a rail, which would invalidate an iterator.
    for (std::size_t index = 0; index < size(); ++index) {
      if (!get_state(index).transport.poll_disconnection()) return false;
    }
    return true;
  }

  /// Probes the peer's host on each rail. Returns the first rail on which it has been silent for `timeout`.
  [[nodiscard]] std::optional<rail_id> probe_peer_host(std::chrono::milliseconds timeout) const {
    std::optional<rail_id> silent_rail;
    for (std::size_t index = 0; index < size(); ++index) {
      const rail_id id = get_state(index).id;
      if (!get_state(index).transport.probe_host(timeout) && !silent_rail) silent_rail = id;
    }
    return silent_rail;
  }

  /// Whether there is a rail, and the provider has completed every send on the first one.
  [[nodiscard]] bool is_first_idle() const noexcept {
    return !empty() && !get_state(0).transport.has_sends_in_flight();
  }

  /// Null unless the channel is on shared memory, where it has one rail.
  [[nodiscard]] shm::pool_exchange* find_pool_exchange() const noexcept {
    return empty() ? nullptr : get_state(0).transport.find_pool_exchange();
  }

 private:
  [[nodiscard]] const rail_state& get_state(std::size_t index) const noexcept { return *packets_.get_rails()[index]; }

  const packetiser& packets_;
};

}  // namespace weft::detail::protocol
