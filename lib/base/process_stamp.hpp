#pragma once

#include <pthread.h>

namespace weft::detail {

/// Detects, without a system call, that its owner has been copied into a child process by `fork`.
class process_stamp {
 public:
  process_stamp() noexcept {
    [[maybe_unused]] static const int result = ::pthread_atfork(nullptr, nullptr, [] { ++fork_depth; });
  }

  [[nodiscard]] bool is_inherited() const noexcept { return creator_depth_ != fork_depth; }

 private:
  // Written only in a new child, which has one thread.
  static inline constinit unsigned fork_depth = 0;
  unsigned creator_depth_ = fork_depth;
};

}  // namespace weft::detail
