#pragma once

#include <sched.h>
#include <sys/mount.h>

#include <map>
#include <string>

#include "support/check_syscall.hpp"
#include "support/fixture.hpp"
#include "support/network.hpp"
#include "support/resources.hpp"
#include "support/tools.hpp"

namespace weft::test {

/// Gives this process a resolver configuration of its own, which sorts the silent addresses of these tests first.
inline void replace_resolver_files(const std::string& hosts, const std::string& sources) {
  make_mounts_private();
  const temporary_directory directory;
  const std::map<std::string, std::string> files{
      {"hosts", "127.0.0.1 localhost\n" + hosts},
      {"host.conf", "multi on\n"},
      {"gai.conf", "precedence ::ffff:10.0.0.2/127 100\nprecedence ::ffff:192.168.1.99/128 100\n"},
      {"nsswitch.conf", "hosts: " + sources + "\n"},
      {"resolv.conf", "nameserver 127.0.0.1\noptions timeout:30 attempts:5\n"}};
  for (const auto& [name, text] : files) {
    check_syscall(::mount(directory.write(name, text).c_str(), ("/etc/" + name).c_str(), nullptr, MS_BIND, nullptr),
                  "mount");
  }
}

/// Moves this process to a network and resolver configuration of its own. 10.0.0.1 is local, and packets to 10.0.0.2
/// and 10.0.0.3 are dropped. The DNS server is 127.0.0.1, and a lookup outlasts `process::default_timeout`.
inline void isolate_resolver(const std::string& hosts) {
  check_syscall(::unshare(CLONE_NEWNET), "unshare");
  run_shell(
      "ip link set lo up; ip link add drop0 type veth peer name drop1; ip address add 10.0.0.1/24 dev drop0;"
      "ip link set drop0 up; ip link set drop1 up;"
      "for host in 2 3; do ip neighbour add 10.0.0.$host lladdr 02:00:00:00:00:01 dev drop0; done");
  replace_resolver_files(hosts, "files dns");
}

}  // namespace weft::test
