#include "ofi/quirks/tcp_socket_info.hpp"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <algorithm>

namespace weft::detail::ofi {

std::optional<tcp_socket_info> get_tcp_socket_info(int fd) noexcept {
  // Only glibc's header defines the states, and only the kernel's has tcpi_bytes_received.
  constexpr int closed = 7;
  constexpr int listening = 10;
  tcp_info info{};
  socklen_t size = sizeof info;
  if (::getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size) != 0) return std::nullopt;
  return tcp_socket_info{info.tcpi_state == listening,
                         info.tcpi_state == closed,
                         info.tcpi_unacked,
                         info.tcpi_bytes_received,
                         std::chrono::milliseconds(info.tcpi_last_data_recv),
                         std::chrono::milliseconds(std::min(info.tcpi_last_data_recv, info.tcpi_last_ack_recv)),
                         std::chrono::microseconds(info.tcpi_min_rtt),
                         std::max(info.tcpi_probes, info.tcpi_retransmits),
                         info.tcpi_snd_wnd == 0};
}

}  // namespace weft::detail::ofi
