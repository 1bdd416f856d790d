// The handshake by which two processes with a network connection set up shared memory.
//
// The client listens on an abstract Unix socket, which creates no file and is visible only in its network namespace.
// The server connects, passes the memory, and then accepts the network connection. The client responds on the socket,
// or closes it to stay on the network. Any process can read the socket's name, so each side authenticates with a secret
// that was sent only on the network connection.

#pragma once

#include <optional>
#include <string>

#include "transport/shm/shm_rail.hpp"

namespace weft::detail::shm {

struct secrets {
  std::uint64_t client;
  std::uint64_t server;
};

/// 16 bits of the kernel's boot id. Used only to diagnose why shared memory is unavailable.
std::uint16_t get_host_id();

/// The kernel's boot id and the calling thread's network namespace, which are the scope of an abstract socket's name.
std::string get_network_namespace_id();

class client_handshake {
 public:
  /// Throws `failure`.
  explicit client_handshake(std::uint64_t name);

  /// Call after the server has reported that it passed the memory. Throws `failure`.
  std::unique_ptr<shm_rail> complete(engine& io_engine, secrets shared_secrets, const connection_info& replaced_info);

 private:
  descriptor listener_;
};

class server_handshake {
 public:
  enum class response { pending, accepted, declined };

  /// Throws `failure`: `connection_refused` if no client listens on `name` in this network namespace.
  server_handshake(std::uint64_t name, secrets shared_secrets);

  /// Readable when the client has responded.
  [[nodiscard]] const descriptor& get_socket() const noexcept { return socket_; }
  response read_response();
  /// Never returns `pending`. A later response fails on the client, which then also stays on the network.
  response read_final_response();

  /// Call after the client has accepted. Throws `failure`.
  std::unique_ptr<shm_rail> complete(engine& io_engine, const connection_info& replaced_info);

 private:
  secrets secrets_;
  descriptor socket_;
  std::optional<mapped_pages> memory_;
};

}  // namespace weft::detail::shm
