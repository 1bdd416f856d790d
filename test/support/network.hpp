// Network namespaces and veth links.

#pragma once

#include <string>
#include <vector>

#include "support/process.hpp"

namespace weft::test {

/// Runs a shell command, and throws if it fails.
void run_shell(const std::string& command);

/// Makes later mounts visible only to this process and its children. The process must be single-threaded.
void make_mounts_private();

/// Calls `make_mounts_private`, and remounts /sys to show the interfaces of the current network namespace, for psm3.
void mount_private_sysfs();

/// A network namespace with only a loopback interface. It affects only sockets: RDMA devices do not move into it.
class network_namespace {
 public:
  /// Until destruction, the constructing thread and the threads and processes that it starts are in the namespace.
  class entry_guard {
   public:
    entry_guard(const entry_guard&) = delete;
    entry_guard& operator=(const entry_guard&) = delete;
    ~entry_guard();

   private:
    friend network_namespace;
    static constexpr int current_namespace = -1;
    explicit entry_guard(int namespace_fd);
    int original_fd_;
  };

  /// The reason why this process cannot create a namespace, or an empty string.
  static std::string get_skip_reason();

  network_namespace();
  network_namespace(const network_namespace&) = delete;
  network_namespace& operator=(const network_namespace&) = delete;
  ~network_namespace();

  [[nodiscard]] entry_guard enter() const { return entry_guard(fd_); }

  [[nodiscard]] process start(const std::vector<std::string>& command) const {
    const entry_guard guard = enter();
    return process(command);
  }

  /// Runs a shell command in the namespace, and throws if it fails.
  void run(const std::string& command) const;

  /// Moves `interface` into this namespace.
  void move_interface(const std::string& interface) const;

  /// Adds a veth pair to `other`, called `name` at both ends. The addresses have the form `192.168.1.17/24`.
  void add_veth_link(const network_namespace& other, const std::string& name, const std::string& local_address,
                     const std::string& remote_address) const;

 private:
  int fd_ = -1;
};

}  // namespace weft::test

#define SKIP_WITHOUT_NAMESPACES()                                                                               \
  if (const std::string skip_reason = ::weft::test::network_namespace::get_skip_reason(); !skip_reason.empty()) \
  GTEST_SKIP() << skip_reason
