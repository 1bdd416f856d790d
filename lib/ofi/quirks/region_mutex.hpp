// A robust mutex around an shm endpoint's queue, which detects the death of its owner.
//
// The provider's own lock does not. In libfabric 1.17 a process that is killed inside a call leaves a spin lock held,
// and the next caller spins forever. Later versions leave a queue slot reserved, which blocks all later entries. So
// weft holds this mutex during every call that accesses a queue, and makes no such call once it is poisoned.
//
// shm, 1.17 to 2.6. No upstream report is known.

#pragma once

#include <pthread.h>

#include <atomic>
#include <cstdint>
#include <memory>

#include "ofi/quirks/owner_token.hpp"

namespace weft::detail::ofi {

/// Stored in a page that weft appends to the endpoint's file.
class region_mutex {
 public:
  struct unmap_deleter {
    void operator()(region_mutex* mutex) const noexcept;
  };
  using pointer = std::unique_ptr<region_mutex, unmap_deleter>;

  /// A scoped `try_lock`. A null mutex counts as acquired.
  class guard {
   public:
    explicit guard(region_mutex* mutex) noexcept : mutex_(mutex), owns_lock_(!mutex || mutex->try_lock()) {}
    guard(const guard&) = delete;
    guard& operator=(const guard&) = delete;
    ~guard() {
      if (mutex_ && owns_lock_) mutex_->unlock();
    }

    explicit operator bool() const noexcept { return owns_lock_; }

   private:
    region_mutex* mutex_;
    bool owns_lock_;
  };

  /// Both throw `failure`. `open_in_file` returns null if `fd` contains no mutex.
  static pointer create_in_file(int fd, const owner_identity& owner);
  static pointer open_in_file(int fd);

  /// Returns false if the mutex stays locked or is poisoned. Never sleeps, because the holder may have been stopped.
  bool try_lock() noexcept {
    const int result = ::pthread_mutex_trylock(&mutex_);
    return (result == 0 && !is_poisoned()) || retry_lock(result);
  }
  void unlock() noexcept { ::pthread_mutex_unlock(&mutex_); }
  [[nodiscard]] bool is_poisoned() const noexcept { return poisoned_.load(std::memory_order_relaxed); }

  /// The number of peers that have not yet read the owner's connection request, for which they must open its file.
  std::atomic<std::uint32_t> pending_connect_count = 0;

  [[nodiscard]] owner_identity get_owner() const noexcept { return owner_; }

 private:
  explicit region_mutex(const owner_identity& owner) noexcept;
  bool retry_lock(int result) noexcept;

  std::atomic<bool> poisoned_ = false;
  pthread_mutex_t mutex_{};
  std::atomic<std::uint64_t> magic_ = 0;
  owner_identity owner_;
};

}  // namespace weft::detail::ofi
