#include "ofi/quirks/provider_sockets.hpp"

#include <fcntl.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <memory>

namespace weft::detail::ofi {
namespace {

bool belongs_to_listener(const socket_address& listener, const socket_address& local) {
  if (local.port() != listener.port() || local.is_ipv6() != listener.is_ipv6()) return false;
  return listener.is_wildcard() || listener.is_same_network(local);
}

template <class Visit>
void visit_epoll_descriptors(int epoll_fd, const Visit& visit) {
  // Uses stdio, because this runs during close, which must not throw std::bad_alloc.
  std::array<char, 256> line{};
  std::snprintf(line.data(), line.size(), "/proc/self/fdinfo/%d", epoll_fd);
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> fdinfo(std::fopen(line.data(), "re"), std::fclose);
  while (fdinfo && std::fgets(line.data(), line.size(), fdinfo.get())) {
    int watched_fd = -1;
    // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion): the kernel prints an int
    if (std::sscanf(line.data(), "tfd: %d", &watched_fd) == 1) visit(watched_fd);
  }
}

template <class Visit>
std::size_t visit_epoll_sockets(int epoll_fd, const Visit& visit, const std::optional<socket_address>& listener = {}) {
  std::size_t count = 0;
  // Nested descriptors are visited after the fdinfo file is closed, so that one free descriptor is enough.
  std::array<int, 16> nested_fds{};
  std::size_t nested_count = 0;
  visit_epoll_descriptors(epoll_fd, [&](int watched_fd) {
    const auto local = get_socket_address(watched_fd, ::getsockname);
    if (!local && nested_count < nested_fds.size()) {
      nested_fds[nested_count++] = watched_fd;
    } else if (!local) {
      count += visit_epoll_sockets(watched_fd, visit, listener);  // The kernel forbids cycles among epoll descriptors.
    } else if (!listener || belongs_to_listener(*listener, *local)) {
      visit(watched_fd);
      ++count;
    }
  });
  for (const int nested_fd : std::span(nested_fds).first(nested_count))
    count += visit_epoll_sockets(nested_fd, visit, listener);
  return count;
}

}  // namespace

std::optional<std::size_t> discard_socket_input(int socket) noexcept {
  constexpr std::size_t max_size = std::size_t{16} << 20U;
  // With MSG_TRUNC the kernel writes nothing, but memcheck requires a valid buffer.
  std::array<std::byte, 16384> unused;
  std::size_t size = 0;
  while (size < max_size) {
    const long result = ::recv(socket, unused.data(), unused.size(), MSG_TRUNC | MSG_DONTWAIT);
    if (result < 0 && errno == EAGAIN) break;
    if (result <= 0) return std::nullopt;
    size += static_cast<std::size_t>(result);
  }
  return size;
}

void shut_down_socket(int socket) noexcept {
  ::shutdown(socket, SHUT_RDWR);
  while (discard_socket_input(socket).value_or(0) > 0) {
  }
}

void enable_keepalive(int socket, std::chrono::seconds idle_time, std::chrono::seconds probe_interval) noexcept {
  const auto set_option = [socket](int level, int name, int value) {
    ::setsockopt(socket, level, name, &value, sizeof value);
  };
  constexpr int probe_count = 6;
  set_option(IPPROTO_TCP, TCP_KEEPIDLE, static_cast<int>(idle_time.count()));
  set_option(IPPROTO_TCP, TCP_KEEPINTVL, static_cast<int>(probe_interval.count()));
  set_option(IPPROTO_TCP, TCP_KEEPCNT, probe_count);
  set_option(SOL_SOCKET, SO_KEEPALIVE, 1);
}

std::vector<int> list_epoll_sockets(int epoll_fd) {
  std::vector<int> sockets;
  visit_epoll_sockets(epoll_fd, [&](int fd) { sockets.push_back(fd); });
  return sockets;
}

std::size_t shut_down_epoll_sockets(int epoll_fd, const std::optional<socket_address>& listener) {
  return visit_epoll_sockets(epoll_fd, shut_down_socket, listener);
}

int remove_completion_signal(int epoll_fd) noexcept {
  int signal_fd = -1;
  visit_epoll_descriptors(epoll_fd, [&](int fd) { signal_fd = fd; });
  return ::epoll_ctl(epoll_fd, EPOLL_CTL_DEL, signal_fd, nullptr) == 0 ? signal_fd : -1;
}

void set_epoll_sockets_close_on_exec(int epoll_fd) {
  visit_epoll_sockets(epoll_fd, [](int fd) { ::fcntl(fd, F_SETFD, FD_CLOEXEC); });
}

}  // namespace weft::detail::ofi
