#pragma once

#include <pthread.h>

#include <csignal>

namespace weft::detail {

/// Threads created in its scope inherit the mask, so they never receive the application's signals.
class signal_blocker {
 public:
  signal_blocker() noexcept {
    sigset_t all_signals;
    ::sigfillset(&all_signals);
    ::pthread_sigmask(SIG_BLOCK, &all_signals, &previous_mask_);
  }
  signal_blocker(const signal_blocker&) = delete;
  signal_blocker& operator=(const signal_blocker&) = delete;
  ~signal_blocker() { ::pthread_sigmask(SIG_SETMASK, &previous_mask_, nullptr); }

 private:
  sigset_t previous_mask_{};
};

}  // namespace weft::detail
