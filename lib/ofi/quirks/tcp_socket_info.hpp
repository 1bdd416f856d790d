#pragma once

#include <chrono>
#include <cstdint>
#include <optional>

namespace weft::detail::ofi {

/// Kernel state of a provider's socket, which the provider does not expose.
struct tcp_socket_info {
  bool is_listening = false;
  bool is_closed = false;
  std::uint32_t backlog = 0;  ///< For a listener: connections not yet accepted.
  std::uint64_t bytes_received = 0;
  std::chrono::milliseconds time_since_last_data{};  ///< Since the last data, or the connect.
  std::chrono::milliseconds idle_time{};             ///< Since the last data or acknowledgement.
  std::chrono::microseconds min_round_trip_time{};
  unsigned unanswered_count = 0;       ///< Consecutive probes or retransmissions without an acknowledgement.
  bool is_peer_window_closed = false;  ///< Always true before Linux 5.4.
};

/// Returns nullopt if `fd` is not a TCP socket.
std::optional<tcp_socket_info> get_tcp_socket_info(int fd) noexcept;

}  // namespace weft::detail::ofi
