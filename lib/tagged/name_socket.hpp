#pragma once

#include "transport/shm/poller.hpp"

namespace weft::detail::tagged {

/// Resolves `fi_ns://` names. A named endpoint binds an abstract Unix socket, which leaves no file behind, and answers
/// each empty datagram with the address of its listener.
///
/// An unread datagram counts against its sender's buffer. So each peer is queried from a socket of its own, and one
/// that is not running its event loop blocks no other.
class name_socket final : private shm::poller::socket_observer {
 public:
  using result_handler = std::function<void(const location& address)>;

  static bool is_name(const location& address) noexcept { return address.host.starts_with("fi_ns://"); }
  /// Throws `failure` unless `name` is a valid name.
  static void check_name(const location& name);

  /// Takes `name`. Throws `failure`.
  name_socket(engine& owner, const location& name, const location& listen_address);
  /// For queries. Throws `failure`.
  name_socket(engine& owner, result_handler on_result);
  ~name_socket() { poller_.unwatch(socket_); }

  /// There is no result if no endpoint has the name, or if a datagram is dropped.
  void query(const location& name) const;

 private:
  void open(const location* name);
  void on_readable() override;

  shm::poller& poller_;
  descriptor socket_;
  std::string listen_address_;
  result_handler on_result_;
};

}  // namespace weft::detail::tagged
