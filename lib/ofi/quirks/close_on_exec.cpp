#include "ofi/quirks/close_on_exec.hpp"

#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <functional>
#include <string_view>
#include <utility>

#include "ofi/quirks/provider_imports.hpp"
#include "ofi/quirks/tcp_socket_info.hpp"

namespace weft::detail::ofi {
namespace {

// A new descriptor gets the lowest free number, so the search stops after this many consecutive unused numbers.
constexpr int max_descriptor_gap = 4096;

/// The sockets that the wrappers have created, and that no search has returned. A closed socket may stay in the set.
class new_socket_set {
 public:
  /// Returns `fd`. A socket beyond the set's capacity loses `FD_CLOEXEC`, so that the search still examines it.
  int add(int fd) noexcept {
    if (fd >= capacity) {
      ::fcntl(fd, F_SETFD, 0);
    } else if (fd >= 0) {
      get_word(fd) |= get_bit(fd);
    }
    return fd;
  }
  void remove(int fd) noexcept {
    if (fd < capacity) get_word(fd) &= ~get_bit(fd);
  }
  [[nodiscard]] bool contains(int fd) noexcept { return fd < capacity && (get_word(fd) & get_bit(fd)) != 0; }

 private:
  static constexpr int capacity = 1 << 20;  // The default of fs.nr_open.

  static std::uint64_t get_bit(int fd) noexcept { return std::uint64_t{1} << (static_cast<unsigned>(fd) % 64); }
  std::atomic<std::uint64_t>& get_word(int fd) noexcept { return words_[static_cast<unsigned>(fd) / 64]; }

  std::array<std::atomic<std::uint64_t>, capacity / 64> words_{};
};

constinit new_socket_set new_sockets;

// The socket that was last accepted from a peer with the same hash, or 0. A listener with credentials takes its
// requests out of order, for which a search would visit thousands of descriptors.
std::atomic<int>& get_accepted_socket_hint(const socket_address& peer) noexcept {
  static constinit std::array<std::atomic<int>, 1U << 16U> hints{};
  const socket_address host = peer.with_port(0);
  const std::size_t hash = std::hash<std::string_view>()({reinterpret_cast<const char*>(host.data()), host.size()});
  return hints[(hash + peer.port()) % hints.size()];
}

int accept_socket(int listener, sockaddr* peer, socklen_t* size) {
  sockaddr_storage name{};
  socklen_t name_size = sizeof name;
  const int fd = ::accept4(listener, reinterpret_cast<sockaddr*>(&name), &name_size, SOCK_CLOEXEC);
  if (fd < 0) return fd;
  if (peer) std::memcpy(peer, &name, std::min(std::exchange(*size, name_size), name_size));
  if (const auto address = socket_address::from_native(&name, name_size)) get_accepted_socket_hint(*address) = fd;
  return new_sockets.add(fd);
}

bool is_same_endpoint(const socket_address& a, const socket_address& b) {
  return a.port() == b.port() && a.is_same_network(b);
}

// Unlike getpeername, this also works while the socket connects and after it has been reset.
int get_peer_name(int fd, sockaddr* name, socklen_t* size) {
  sockaddr_storage bound_address{};
  if (::getsockname(fd, reinterpret_cast<sockaddr*>(&bound_address), size) != 0) return -1;
  return ::getsockopt(fd, SOL_SOCKET, SO_PEERNAME, name, size);
}

// The state of `fd` if it is a TCP socket with these addresses, otherwise nullopt.
std::optional<tcp_socket_info> get_matching_socket_state(int fd, const socket_address& local,
                                                         const std::optional<socket_address>& peer) {
  const auto bound_address = get_socket_address(fd, ::getsockname);
  const bool any_interface = peer && local.is_wildcard();
  if (!bound_address ||
      !(any_interface ? bound_address->port() == local.port() : is_same_endpoint(*bound_address, local)))
    return std::nullopt;
  const auto state = get_tcp_socket_info(fd);
  if (!state) return std::nullopt;
  if (!peer) return state->is_listening ? state : std::nullopt;
  const auto peer_address = get_socket_address(fd, get_peer_name);
  if (!peer_address || peer_address->port() != peer->port()) return std::nullopt;
  // The kernel replaces a wildcard destination with the loopback address or the socket's own.
  const bool is_match = peer->is_wildcard()
                            ? peer_address->is_loopback() || peer_address->is_same_network(*bound_address)
                            : peer_address->is_same_network(*peer);
  return is_match ? state : std::nullopt;
}

}  // namespace

void wrap_descriptor_creation() noexcept {
  [[maybe_unused]] static const bool is_installed = [] {
    wrap_provider_import(
        "socket", +[](int family, int type, int protocol) {
          return new_sockets.add(::socket(family, type | SOCK_CLOEXEC, protocol));
        });
    wrap_provider_import("accept", &accept_socket);
    wrap_provider_import(
        "socketpair", +[](int family, int type, int protocol, int* fds) {
          return ::socketpair(family, type | SOCK_CLOEXEC, protocol, fds);
        });
    wrap_provider_import("epoll_create", +[](int /*size*/) { return ::epoll_create1(EPOLL_CLOEXEC); });
    wrap_provider_import("eventfd", +[](unsigned count, int flags) { return ::eventfd(count, flags | EFD_CLOEXEC); });
    wrap_provider_import("pipe", +[](int* fds) { return ::pipe2(fds, O_CLOEXEC); });
    return true;
  }();
}

int set_close_on_exec(const socket_address& local, const std::optional<socket_address>& peer) {
  // New descriptors tend to have adjacent numbers, so the search expands in both directions from the last match,
  // unless there is a hint.
  static std::atomic<int> last_match = 0;
  const int hint = peer ? get_accepted_socket_hint(*peer).exchange(0) : 0;
  const int start_fd = hint > 0 ? hint - 1 : last_match.load();
  int highest_open = start_fd;
  for (int step = 0; step <= start_fd || start_fd + step <= highest_open + max_descriptor_gap; ++step) {
    for (const int fd : {start_fd + step + 1, start_fd - step}) {
      const int flags = fd < 0 ? -1 : ::fcntl(fd, F_GETFD);
      if (flags >= 0 && fd > highest_open) highest_open = fd;
      const bool is_candidate = flags >= 0 && ((flags & FD_CLOEXEC) == 0 || new_sockets.contains(fd));
      const auto state = is_candidate ? get_matching_socket_state(fd, local, peer) : std::nullopt;
      if (!state) continue;
      last_match = fd;
      // A reset socket may belong to an earlier connection with the same addresses.
      if (state->is_closed) return -1;
      new_sockets.remove(fd);
      if ((flags & FD_CLOEXEC) == 0) ::fcntl(fd, F_SETFD, flags | FD_CLOEXEC);
      return fd;
    }
  }
  return -1;
}

}  // namespace weft::detail::ofi
