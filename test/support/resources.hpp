// Resource usage and limits of the process.

#pragma once

#include <sys/resource.h>

#include <chrono>
#include <cstddef>
#include <vector>

namespace weft::test {

/// CPU time of all threads of this process.
std::chrono::nanoseconds get_cpu_time();

std::size_t count_open_descriptors();
std::size_t get_rss_bytes();
/// Bytes allocated with `malloc` and not freed.
std::size_t get_heap_bytes();

/// Until destruction, the process can open only `free_count` more descriptors.
class descriptor_exhaustion {
 public:
  explicit descriptor_exhaustion(std::size_t free_count = 0);
  descriptor_exhaustion(const descriptor_exhaustion&) = delete;
  descriptor_exhaustion& operator=(const descriptor_exhaustion&) = delete;
  ~descriptor_exhaustion();

 private:
  rlimit original_limit_{};
  std::vector<int> filler_fds_;
};

/// On verbs, the only provider that locks memory: sets RLIMIT_MEMLOCK to the usual 8 MiB, and drops root, which is
/// exempt from it.
void drop_privileges();

/// Raises RLIMIT_NOFILE to `count` if the hard limit allows, and returns whether it is at least `count`.
bool raise_descriptor_limit(std::size_t count);

}  // namespace weft::test
