#include "support/resources.hpp"

#include <malloc.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <iterator>
#include "support/check_syscall.hpp"
#include "support/provider.hpp"

namespace weft::test {

std::chrono::nanoseconds get_cpu_time() {
  timespec used{};
  ::clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
  return std::chrono::seconds(used.tv_sec) + std::chrono::nanoseconds(used.tv_nsec);
}

std::size_t get_rss_bytes() {
  std::size_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
}

std::size_t get_heap_bytes() {
  const struct mallinfo2 info = ::mallinfo2();
  return info.uordblks + info.hblkhd;
}

std::size_t count_open_descriptors() {
  return static_cast<std::size_t>(std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {}));
}

descriptor_exhaustion::descriptor_exhaustion(std::size_t free_count) {
  ::getrlimit(RLIMIT_NOFILE, &original_limit_);
  const rlimit lowered_limit{std::min<rlim_t>(original_limit_.rlim_cur, count_open_descriptors() + free_count + 64),
                             original_limit_.rlim_max};
  ::setrlimit(RLIMIT_NOFILE, &lowered_limit);
  for (int fd = 0; (fd = ::eventfd(0, EFD_CLOEXEC)) >= 0;) filler_fds_.push_back(fd);
  for (; free_count > 0 && !filler_fds_.empty(); --free_count) {
    ::close(filler_fds_.back());
    filler_fds_.pop_back();
  }
}

descriptor_exhaustion::~descriptor_exhaustion() {
  for (const int fd : filler_fds_) ::close(fd);
  ::setrlimit(RLIMIT_NOFILE, &original_limit_);
}

void drop_privileges() {
  if (!uses_verbs()) return;
  constexpr uid_t nobody_uid = 65534;
  constexpr rlimit limit{8 << 20, 8 << 20};
  check_syscall(::setrlimit(RLIMIT_MEMLOCK, &limit), "setrlimit");
  if (::geteuid() == 0) check_syscall(::setuid(nobody_uid), "setuid");
}

bool raise_descriptor_limit(std::size_t count) {
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = std::max(limit.rlim_cur, std::min<rlim_t>(limit.rlim_max, count));
  return ::setrlimit(RLIMIT_NOFILE, &limit) == 0 && limit.rlim_cur >= count;
}

}  // namespace weft::test
