#pragma once

#include <atomic>
#include <cstdint>

namespace weft::detail {

/// A mutex that is biased towards the thread that runs the event loop, and that reports contention.
///
/// Every operation locks it twice, and an atomic read-modify-write would wait each time for the previous message to
/// leave the store buffer. So while only that thread uses the mutex, it locks with plain stores. Another thread first
/// revokes the bias with `membarrier`, after which all threads use a futex.
class fabric_mutex {
 public:
  /// May block for some milliseconds, once in a process.
  fabric_mutex() noexcept;

  [[gnu::always_inline]] void lock() noexcept {
    if (!try_lock_biased()) [[unlikely]] {
      lock_futex();
    }
  }
  [[gnu::always_inline]] void unlock() noexcept {
    if (is_held_by_futex_) [[unlikely]] {
      return unlock_futex();
    }
    unlock_biased();
  }

  /// Locks only if this thread has the bias.
  [[gnu::always_inline]] bool try_lock_biased() noexcept { return is_biased_to_this_thread() && try_relock_biased(); }
  /// The same, in a thread that has had the bias before.
  [[gnu::always_inline]] bool try_relock_biased() noexcept {
    is_held_by_bias_.store(true, std::memory_order_relaxed);
    // Pairs with the `membarrier` in `revoke_bias`: it sees that store, or this thread sees the revocation.
    std::atomic_signal_fence(std::memory_order_seq_cst);
    if (is_biased_to_this_thread()) [[likely]] {
      return true;
    }
    unlock_biased();
    return false;
  }
  [[gnu::always_inline]] void unlock_biased() noexcept { is_held_by_bias_.store(false, std::memory_order_release); }
  /// Requires the lock.
  [[nodiscard]] bool is_held_by_futex() const noexcept { return is_held_by_futex_; }

  /// Makes the calling thread, which holds the lock, the only one that can get the bias. Later calls have no effect:
  /// a thread may still write `is_held_by_bias_` after it has lost the bias, so no other thread can use that flag.
  void prefer_this_thread() noexcept {
    if (!preferred_thread_) preferred_thread_ = get_thread_id();
  }

  /// Whether any thread holds it. For assertions.
  [[nodiscard]] bool is_locked() const noexcept { return is_held_by_futex_ || is_held_by_bias_; }
  [[nodiscard]] bool is_contended() const noexcept { return waiters_.load(std::memory_order_relaxed) > 0; }

 private:
  enum class state : std::uint32_t { unlocked, locked, contended };
  using thread_id = const void*;

  static thread_id get_thread_id() noexcept { return __builtin_thread_pointer(); }
  [[nodiscard]] bool is_biased_to_this_thread() const noexcept {
    return biased_thread_.load(std::memory_order_acquire) == get_thread_id();
  }

  [[gnu::noinline]] void lock_futex() noexcept;
  [[gnu::noinline]] void unlock_futex() noexcept;
  void revoke_bias() noexcept;

  std::atomic<thread_id> biased_thread_ = nullptr;  // Null, or `preferred_thread_`.
  std::atomic<bool> is_held_by_bias_ = false;
  std::atomic<state> state_ = state::unlocked;
  std::atomic<unsigned> waiters_ = 0;

  // The lock protects these.
  bool is_held_by_futex_ = false;
  const bool can_be_biased_;
  thread_id preferred_thread_ = nullptr;
  unsigned consecutive_lock_count_ = 0;  // By `preferred_thread_`.
  unsigned bias_threshold_ = 256;        // Doubles with each revocation, to bound their share of the time.
};

}  // namespace weft::detail
