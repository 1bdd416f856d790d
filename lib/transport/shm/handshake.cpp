#include "transport/shm/handshake.hpp"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cstdlib>
#include <filesystem>
#include <tuple>

#include "base/format.hpp"
#include "transport/shm/descriptor_passing.hpp"
#include "transport/shm/mapping.hpp"

namespace weft::detail::shm {
namespace {

// The server connects once for each provider and address that the client tries.
constexpr int max_connections = 16;

/// Creates a socket and calls `attach`, which is `bind` or `connect`, on it.
descriptor open_socket(std::uint64_t name, int (*attach)(int, const sockaddr*, socklen_t), const char* action) {
  const std::string path = std::string(1, '\0') + "weft-channel-" + std::to_string(name);
  sockaddr_un address{.sun_family = AF_UNIX};
  path.copy(address.sun_path, path.size());
  const auto size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + path.size());
  descriptor socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!socket || attach(socket.get(), reinterpret_cast<const sockaddr*>(&address), size) != 0) {
    throw make_system_failure(action);
  }
  return socket;
}

// Empty if /proc is not mounted.
std::string read_boot_id() {
  std::array<char, 37> text{};  // A UUID and a terminator.
  const descriptor file(::open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC));
  std::ignore = ::read(file.get(), text.data(), text.size() - 1);
  return text.data();
}

}  // namespace

std::uint16_t get_host_id() {
  static const auto id = static_cast<std::uint16_t>(std::strtoul(read_boot_id().substr(0, 4).c_str(), nullptr, 16));
  return id;
}

std::string get_network_namespace_id() {
  std::error_code error;
  return read_boot_id() + ' ' + std::filesystem::read_symlink("/proc/thread-self/ns/net", error).native();
}

client_handshake::client_handshake(std::uint64_t name)
    : listener_(open_socket(name, ::bind, "cannot open a Unix socket")) {
  if (::listen(listener_.get(), max_connections) != 0) throw make_system_failure("cannot listen on a Unix socket");
}

std::unique_ptr<shm_rail> client_handshake::complete(engine& io_engine, secrets shared_secrets,
                                                     const connection_info& replaced_info) {
  for (int attempt = 0; attempt <= max_connections; ++attempt) {
    descriptor socket(::accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (!socket) throw make_system_failure("cannot accept the server's Unix connection");
    std::uint64_t secret = 0;
    descriptor file;
    const ssize_t count = receive_with_descriptor(socket, std::as_writable_bytes(std::span(&secret, 1)), file);
    if (count != sizeof secret || secret != shared_secrets.server) continue;
    if (!file) throw failure(status{EMFILE}, "cannot receive the server's memfd: no file descriptor is free");
    const int fd = socket.get();
    auto rail = std::make_unique<shm_rail>(
        io_engine, link_resources{std::move(socket), map_link_file(file), side::client}, replaced_info);
    if (::send(fd, &shared_secrets.client, sizeof shared_secrets.client, MSG_NOSIGNAL) < 0) {
      throw make_system_failure("cannot send the handshake response to the server");
    }
    return rail;
  }
  throw failure(status::access_denied,
                format_text("more than {} Unix connections lacked the server's secret", max_connections));
}

server_handshake::server_handshake(std::uint64_t name, secrets shared_secrets)
    : secrets_(shared_secrets), socket_(open_socket(name, ::connect, "cannot connect to the client's Unix socket")) {
  const descriptor file = make_link_file();
  memory_.emplace(map_link_file(file));
  send_with_descriptor(socket_, std::as_bytes(std::span(&shared_secrets.server, 1)), file);
}

server_handshake::response server_handshake::read_response() {
  std::uint64_t secret = 0;
  const ssize_t count = ::recv(socket_.get(), &secret, sizeof secret, 0);
  if (count < 0 && errno == EAGAIN) return response::pending;
  return count == sizeof secret && secret == secrets_.client ? response::accepted : response::declined;
}

server_handshake::response server_handshake::read_final_response() {
  if (const response result = read_response(); result != response::pending) return result;
  // A response that arrives between the read and the shutdown is lost, and the channel fails as on any handshake
  // timeout.
  ::shutdown(socket_.get(), SHUT_RDWR);
  return response::declined;
}

std::unique_ptr<shm_rail> server_handshake::complete(engine& io_engine, const connection_info& replaced_info) {
  return std::make_unique<shm_rail>(io_engine, link_resources{std::move(socket_), std::move(*memory_), side::server},
                                    replaced_info);
}

}  // namespace weft::detail::shm
