#include "ofi/resources.hpp"

#include <linux/capability.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <string>
#include <vector>

#include "base/assert.hpp"
#include "base/descriptor.hpp"
#include "base/kernel_file.hpp"

namespace weft::detail::ofi {
namespace {

std::uint64_t read_process_status(const std::string& key, int base) {
  kernel_file status("/proc/self/status");
  std::istream& in = status.get_stream();
  for (std::string line; std::getline(in, line);) {
    if (line.starts_with(key)) return std::strtoull(line.c_str() + key.size(), nullptr, base);
  }
  return 0;
}

}  // namespace

std::optional<std::uint64_t> get_memlock_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return std::nullopt;
  return limit.rlim_cur;
}

// Capabilities in a user namespace do not lift RLIMIT_MEMLOCK.
bool is_exempt_from_memlock() {
  std::string namespace_uid;
  std::string parent_uid;
  std::string count;
  kernel_file("/proc/self/uid_map").get_stream() >> namespace_uid >> parent_uid >> count;
  const bool initial_namespace = count.empty() || count == "4294967295";
  return initial_namespace && ((read_process_status("CapEff:", 16) >> CAP_IPC_LOCK) & 1U) != 0;
}

std::uint64_t get_pinned_bytes() { return read_process_status("VmPin:", 10) * 1024; }

bool are_descriptors_exhausted(std::size_t required_count) {
  WEFT_ASSERT(required_count > 0);
  std::vector<descriptor> probes(required_count);
  for (descriptor& probe : probes) probe = descriptor(::eventfd(0, EFD_CLOEXEC));
  return !probes.back() && errno == EMFILE;
}

// A new descriptor gets the lowest free number.
bool has_spare_descriptors() noexcept {
  const descriptor lowest_free(::eventfd(0, EFD_CLOEXEC));
  return lowest_free && lowest_free.get() < ::sysconf(_SC_OPEN_MAX) / 2;
}

}  // namespace weft::detail::ofi
