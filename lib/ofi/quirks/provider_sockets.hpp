// Workarounds that operate directly on the tcp provider's sockets.
//
// - Before 1.18, closing an endpoint while a read response is partly received frees that read twice.
//   1.18 replaced the provider's code.
// - From 1.17 to 2.6, closing a listener leaks the sockets of clients whose request has not been read.
//   No upstream report is known.
//
// Both closes are safe once the provider has read end-of-file from the socket.

#pragma once

#include <chrono>
#include <cstddef>
#include <optional>
#include <vector>

#include "ofi/socket_address.hpp"

namespace weft::detail::ofi {

/// Discards up to 16 MiB of unread data, and returns the byte count. Returns nullopt at end-of-file, or on an error.
std::optional<std::size_t> discard_socket_input(int socket) noexcept;
/// Shuts `socket` down and discards unread data, so that the provider's next read returns end-of-file. The descriptor
/// stays open: the provider owns and closes it.
void shut_down_socket(int socket) noexcept;
/// Calls `shut_down_socket` on each IP socket registered with `epoll_fd`, or only on the socket that listens at
/// `listener` and those that it accepted. Returns their count.
std::size_t shut_down_epoll_sockets(int epoll_fd, const std::optional<socket_address>& listener = std::nullopt);

/// Makes `socket` fail once the peer's host has ignored six probes, which start after `idle_time`. The provider sets no
/// keepalive.
void enable_keepalive(int socket, std::chrono::seconds idle_time = std::chrono::seconds(30),
                      std::chrono::seconds probe_interval = std::chrono::seconds(5)) noexcept;

/// The IP sockets registered with `epoll_fd`. Needs one free descriptor.
std::vector<int> list_epoll_sockets(int epoll_fd);

/// Removes the socket pair that signals completions from `epoll_fd`, the wait descriptor of a new completion queue. The
/// provider then writes and reads that pair once between sleeps, instead of once for each completion.
/// Returns the pair's readable end, or -1.
int remove_completion_signal(int epoll_fd) noexcept;

/// Sets `FD_CLOEXEC` on the IP sockets registered with `epoll_fd`.
void set_epoll_sockets_close_on_exec(int epoll_fd);

}  // namespace weft::detail::ofi
