#include "support/unused_port.hpp"

#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <stdexcept>
#include <string>

#include "support/check_syscall.hpp"

namespace weft::test {
namespace {

// Linux picks ports from 32768 up, for sockets and for RDMA alike.
constexpr int first_port = 20'000;
constexpr int port_block_count = 120;
constexpr int ports_per_block = 100;

template <class Address>
bool can_bind(int socket, const Address& address) {
  return ::bind(socket, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0;
}

// The lock is an abstract socket name, which the kernel frees however the process exits.
int claim_port_block() {
  const int lock_socket = check_syscall(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket");
  for (int attempt = 0; attempt < port_block_count; ++attempt) {
    const int start = first_port + (::getpid() + attempt) % port_block_count * ports_per_block;
    sockaddr_un name{};
    name.sun_family = AF_UNIX;
    ("weft-test-ports-" + std::to_string(start)).copy(&name.sun_path[1], sizeof name.sun_path - 1);
    if (can_bind(lock_socket, name)) return start;
  }
  ::close(lock_socket);
  throw std::runtime_error("other test processes hold all " + std::to_string(port_block_count) + " port blocks");
}

bool is_port_unused(std::uint16_t port) {
  const int probe = check_syscall(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket");
  const int enabled = 1;
  ::setsockopt(probe, SOL_SOCKET, SO_REUSEADDR, &enabled, sizeof enabled);  // As the providers do.
  sockaddr_in wildcard{};
  wildcard.sin_family = AF_INET;
  wildcard.sin_port = htons(port);
  const bool bound = can_bind(probe, wildcard);
  ::close(probe);
  return bound;
}

}  // namespace

std::uint16_t reserve_unused_port() {
  static const int start = claim_port_block();
  static int next_offset = 0;
  for (int attempt = 0; attempt < ports_per_block; ++attempt) {
    const auto port = static_cast<std::uint16_t>(start + next_offset++ % ports_per_block);
    if (is_port_unused(port)) return port;
  }
  throw std::runtime_error("every port of the block that starts at " + std::to_string(start) + " is in use");
}

}  // namespace weft::test
