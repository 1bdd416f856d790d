#include "support/network.hpp"

#include <fcntl.h>
#include <sched.h>
#include <sys/mount.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <stdexcept>
#include <system_error>

#include "support/check_syscall.hpp"

namespace weft::test {
namespace {

int open_current_namespace() { return check_syscall(::open("/proc/thread-self/ns/net", O_RDONLY | O_CLOEXEC), "open"); }

}  // namespace

void run_shell(const std::string& command) {
  const process_result result = process({"sh", "-ec", "PATH=$PATH:/usr/sbin:/sbin; " + command}).wait();
  if (result.status != 0) throw std::runtime_error(command + ": " + result.err);
}

void make_mounts_private() {
  check_syscall(::unshare(CLONE_NEWNS), "unshare");
  check_syscall(::mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr), "mount");
}

void mount_private_sysfs() {
  make_mounts_private();
  check_syscall(::mount("sysfs", "/sys", "sysfs", 0, nullptr), "mount");
}

network_namespace::entry_guard::entry_guard(int namespace_fd) : original_fd_(open_current_namespace()) {
  if (::setns(namespace_fd == current_namespace ? original_fd_ : namespace_fd, CLONE_NEWNET) == 0) return;
  const int error_number = errno;
  ::close(original_fd_);
  throw std::system_error(error_number, std::generic_category(), "setns");
}

network_namespace::entry_guard::~entry_guard() {
  if (::setns(original_fd_, CLONE_NEWNET) != 0) std::abort();  // Every later test would run on the wrong network.
  ::close(original_fd_);
}

std::string network_namespace::get_skip_reason() {
  try {
    const network_namespace probe;
    probe.run("ip link add veth0 type veth peer name veth1");
    return {};
  } catch (const std::exception& error) {
    return std::string("requires network namespaces and veth, which need root and iproute2: ") + error.what();
  }
}

network_namespace::network_namespace() {
  // Checks that setns can return to the original namespace.
  const entry_guard restore_guard(entry_guard::current_namespace);
  check_syscall(::unshare(CLONE_NEWNET), "unshare");
  run_shell("ip link set lo up");
  fd_ = open_current_namespace();
}

network_namespace::~network_namespace() { ::close(fd_); }

void network_namespace::run(const std::string& command) const {
  const entry_guard guard = enter();
  run_shell(command);
}

void network_namespace::move_interface(const std::string& interface) const {
  run_shell("ip link set " + interface + " netns /proc/" + std::to_string(::getpid()) + "/fd/" + std::to_string(fd_));
}

void network_namespace::add_veth_link(const network_namespace& other, const std::string& name,
                                      const std::string& local_address, const std::string& remote_address) const {
  const std::string peer_namespace_path = "/proc/" + std::to_string(::getpid()) + "/fd/" + std::to_string(other.fd_);
  auto make_link_up_command = [&](const std::string& address) {
    const char* dad_option = address.contains(':') ? " nodad" : "";
    return "ip address add " + address + " dev " + name + dad_option + "; ip link set " + name + " up";
  };
  // If both ends have the same index, the kernel takes up to 1 s to set IFF_RUNNING, which psm3 requires.
  static int index = 1000;
  index += 2;
  run("ip link add " + name + " index " + std::to_string(index) + " type veth peer name " + name + " index " +
      std::to_string(index + 1) + " netns " + peer_namespace_path + "; " + make_link_up_command(local_address));
  other.run(make_link_up_command(remote_address));
}

}  // namespace weft::test
