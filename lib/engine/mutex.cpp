#include "engine/mutex.hpp"

#include <linux/futex.h>
#include <linux/membarrier.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <thread>

namespace weft::detail {
namespace {

constexpr unsigned max_bias_threshold = 1U << 16U;

bool run_membarrier(membarrier_cmd command) noexcept { return ::syscall(SYS_membarrier, command, 0, 0) == 0; }

}  // namespace

fabric_mutex::fabric_mutex() noexcept : can_be_biased_(run_membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED)) {}

void fabric_mutex::lock_futex() noexcept {
  if (state expected = state::unlocked;
      !state_.compare_exchange_strong(expected, state::locked, std::memory_order_acquire)) {
    ++waiters_;
    while (state_.exchange(state::contended, std::memory_order_acquire) != state::unlocked) {
      ::syscall(SYS_futex, &state_, FUTEX_WAIT_PRIVATE, state::contended, nullptr);
    }
    --waiters_;
  }
  if (biased_thread_.load(std::memory_order_relaxed)) revoke_bias();
  is_held_by_futex_ = true;
  if (get_thread_id() != preferred_thread_) {
    consecutive_lock_count_ = 0;
  } else if (++consecutive_lock_count_ >= bias_threshold_ && can_be_biased_) {
    biased_thread_.store(preferred_thread_, std::memory_order_relaxed);
  }
}

void fabric_mutex::unlock_futex() noexcept {
  is_held_by_futex_ = false;
  // The next owner may destroy the mutex, so the system call uses only its address.
  if (state_.exchange(state::unlocked, std::memory_order_release) == state::contended)
    ::syscall(SYS_futex, &state_, FUTEX_WAKE_PRIVATE, 1);
}

void fabric_mutex::revoke_bias() noexcept {
  using namespace std::chrono_literals;
  ++waiters_;
  biased_thread_ = nullptr;
  // It fails only under a seccomp filter that was installed later. Any store buffer drains within a scheduler tick.
  if (!run_membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED)) std::this_thread::sleep_for(20ms);
  // The holder makes no system call when it unlocks.
  while (is_held_by_bias_.load(std::memory_order_acquire)) std::this_thread::sleep_for(1us);
  // A release store does not order the holder's non-temporal stores, which this thread may now publish to a peer.
  run_membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED);
  bias_threshold_ = std::min(2 * bias_threshold_, max_bias_threshold);
  --waiters_;
}

}  // namespace weft::detail
