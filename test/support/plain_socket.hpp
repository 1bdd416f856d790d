#pragma once

#include <arpa/inet.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include "support/process.hpp"

namespace weft::test {

/// A blocking socket on 127.0.0.1. Errors and timeouts throw.
class plain_socket {
 public:
  plain_socket() : plain_socket(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {}
  plain_socket(const plain_socket&) = delete;
  plain_socket& operator=(const plain_socket&) = delete;
  ~plain_socket() { ::close(fd_); }

  /// Returns the port.
  std::string bind() const {
    sockaddr_in socket_address = make_loopback_address("0");
    socklen_t size = sizeof socket_address;
    check_result(::bind(fd_, reinterpret_cast<sockaddr*>(&socket_address), size));
    check_result(::getsockname(fd_, reinterpret_cast<sockaddr*>(&socket_address), &size));
    return std::to_string(ntohs(socket_address.sin_port));
  }

  void listen() const { check_result(::listen(fd_, SOMAXCONN)); }
  plain_socket accept() const { return plain_socket(::accept4(fd_, nullptr, nullptr, SOCK_CLOEXEC)); }

  void connect(const std::string& port) const {
    const sockaddr_in socket_address = make_loopback_address(port);
    check_result(::connect(fd_, reinterpret_cast<const sockaddr*>(&socket_address), sizeof socket_address));
  }

  std::size_t send(std::string_view bytes, int flags = 0) const {
    return check_result(::send(fd_, bytes.data(), bytes.size(), flags | MSG_NOSIGNAL));
  }

  bool wait_until_writable() const {
    pollfd request{.fd = fd_, .events = POLLOUT};
    return check_result(::poll(&request, 1, 1000)) > 0;
  }

  /// Empty at the end of the stream.
  std::string receive() const {
    std::array<char, 1 << 16> bytes;
    return {bytes.data(), check_result(::recv(fd_, bytes.data(), bytes.size(), 0))};
  }

  std::string receive_all() const {
    std::string received;
    for (std::string chunk; !(chunk = receive()).empty();) received += chunk;
    return received;
  }

  void half_close() const { check_result(::shutdown(fd_, SHUT_WR)); }

  void reset_on_close() const {
    const linger no_linger{.l_onoff = 1, .l_linger = 0};
    check_result(::setsockopt(fd_, SOL_SOCKET, SO_LINGER, &no_linger, sizeof no_linger));
  }

 private:
  explicit plain_socket(int fd) : fd_(fd) {
    const timeval receive_timeout{.tv_sec = process::default_timeout.count()};
    check_result(fd);
    check_result(::setsockopt(fd_, SOL_SOCKET, SO_RCVTIMEO, &receive_timeout, sizeof receive_timeout));
  }

  static sockaddr_in make_loopback_address(const std::string& port) {
    return {AF_INET, htons(static_cast<std::uint16_t>(std::stoi(port))), {htonl(INADDR_LOOPBACK)}, {}};
  }

  static std::size_t check_result(ssize_t result) {
    if (result < 0) throw std::system_error(errno, std::generic_category());
    return static_cast<std::size_t>(result);
  }

  int fd_;
};

/// The descriptors of this process's connected IPv4 sockets whose local port is `port`.
inline std::vector<int> find_connected_sockets(std::uint16_t port) {
  std::vector<int> sockets;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int fd = std::stoi(entry.path().filename());
    sockaddr_in socket_address{};
    socklen_t size = sizeof socket_address;
    auto* const name = reinterpret_cast<sockaddr*>(&socket_address);
    if (::getpeername(fd, name, &size) == 0 && ::getsockname(fd, name, &size) == 0 &&
        socket_address.sin_family == AF_INET && ntohs(socket_address.sin_port) == port) {
      sockets.push_back(fd);
    }
  }
  return sockets;
}

}  // namespace weft::test
