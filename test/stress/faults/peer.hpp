// The peer: a process in its own network namespace that runs the counterpart of any operation.

#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "stress/faults/object_adapter.hpp"
#include "support/dual_link_network.hpp"
#include "support/tools.hpp"

namespace weft::test::faults {

/// Text lines over a Unix socket, which injected faults do not affect. Owns `fd`.
class control_connection {
 public:
  explicit control_connection(int fd) noexcept : fd_(fd) {}
  control_connection(const control_connection&) = delete;
  control_connection& operator=(const control_connection&) = delete;
  ~control_connection();

  void send_line(const std::string& line) const;

  /// Blocks until a line arrives. Returns nullopt if the other end has closed.
  [[nodiscard]] std::optional<std::string> receive_line() const;
  [[nodiscard]] bool is_readable() const;

 private:
  int fd_;
};

/// During its lifetime, the constructing thread is in the client's namespace. Without namespaces, both use loopback.
class remote_peer {
 public:
  remote_peer();

  [[nodiscard]] std::string get_local_host() const;
  [[nodiscard]] fabric_options get_local_options() const;

  /// Makes the peer create an object, which lives until the returned connection closes. The protocol:
  ///
  /// 1. The peer sends the object's address.
  /// 2. Once it is connected, the peer sends a ticket, unless `action` is a connect or an accept.
  /// 3. This side sends its own address and a ticket. The peer then repeats `action`, whatever the result.
  /// 4. The peer echoes any further line.
  [[nodiscard]] std::unique_ptr<control_connection> create_peer_object(object_type object_kind, operation_type action,
                                                                       std::size_t size) const;

  /// Call when a control connection closes unexpectedly. Throws with the peer's stderr.
  [[noreturn]] void report_crash();

  void freeze();
  void thaw();

  /// Returns once the peer is dead and a new process has replaced it.
  void kill();

  [[nodiscard]] bool has_veth_link() const noexcept { return veth_links_.has_value(); }
  void cut_link();
  /// Like `cut_link`, and also removes the peer's entry from the neighbour cache.
  void disconnect_host();
  void restore_link();

 private:
  void expect_spawner_status(const std::string& expected);

  std::optional<dual_link_network> veth_links_;
  temporary_directory directory_;
  process process_spawner_;
  pid_t pid_;
  bool is_frozen_ = false;
  bool is_cut_ = false;
};

}  // namespace weft::test::faults
