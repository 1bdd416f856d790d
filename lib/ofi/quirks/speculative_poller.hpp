// The tcp provider calls `epoll_wait` before it reads a socket, which puts two system calls between a message's arrival
// and its completion. While one socket gets all the traffic, a wrapper of `epoll_wait` reports that socket as readable
// without a system call, so that the provider spins in `recv` instead. It treats EAGAIN as a spurious event.

#pragma once

#include <sys/epoll.h>

#include <cstdint>

namespace weft::detail::ofi {

/// Predicts the result of the `epoll_wait` in a poll of one completion queue.
class speculative_poller {
 public:
  /// Speculation starts after this many consecutive events of one socket, each of which has produced a completion.
  static constexpr unsigned min_hit_count = 4;
  /// Bounds the delay for other sockets: the next poll asks the kernel.
  static constexpr unsigned max_consecutive_speculations = 7;

  /// Installs the wrappers, once for each process. Without them, `poll` only calls its argument.
  static void install_wrappers() noexcept;

  /// Returns `read_queue()`, which must call `epoll_wait` on one descriptor and return the number of completions.
  long poll(auto read_queue) {
    begin_poll();
    const long count = read_queue();
    end_poll(count > 0);
    return count;
  }

  /// Makes later polls ask the kernel, until there are `min_hit_count` new hits.
  void reset_prediction() noexcept { hit_count_ = 0; }

  // The wrappers of `epoll_wait` and `epoll_ctl`. `noexcept` on the first would prevent its tail call.
  static int wait_for_events(int epoll_fd, epoll_event* events, int max_count, int timeout_ms);
  static int modify_epoll_set(int epoll_fd, int operation, int fd, epoll_event* event) noexcept;

 private:
  void begin_poll() noexcept;
  void end_poll(bool has_completions) noexcept;
  [[gnu::noinline]] int predict_or_wait(int epoll_fd, epoll_event* events, int max_count) noexcept;

  std::uint64_t event_data_ = 0;  // The provider's pointer to the endpoint of the latest event.
  std::uint64_t epoll_generation_ = 0;
  int epoll_fd_ = -1;
  unsigned hit_count_ = 0;
  unsigned speculation_count_ = 0;
  bool has_kernel_event_ = false;  // In the current poll.
};

}  // namespace weft::detail::ofi
