// weft's side of a device copy. A constructor makes no CUDA call, so it is safe under the fabric's lock. The copy
// thread makes those calls on first use, and a background thread releases the memory.

#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <utility>

#include "base/mapped_pages.hpp"
#include "memory/cuda/driver.hpp"

namespace weft::detail::cuda {

class copy_buffer {
 public:
  struct mapping {
    device_address copy_address = 0;
    device_address kernel_address = 0;  ///< Zero if kernels cannot access the memory.
    std::size_t size = 0;
    bool is_on_device = false;
    result pin_result = result::success;
  };

  copy_buffer() = default;
  copy_buffer(const copy_buffer&) = delete;
  copy_buffer& operator=(const copy_buffer&) = delete;
  virtual ~copy_buffer() = default;

  /// Called by the copy thread of `current`, which owns `queue`. Throws `failure`.
  mapping get_mapping(context current, stream queue);

 protected:
  context owner_ = nullptr;  ///< Set once `mapping_` is valid.
  context_id owner_id_ = 0;
  mapping mapping_;

 private:
  virtual mapping create_mapping(stream queue) = 0;

  std::mutex mutex_;
};

/// The total size of the `pinned_buffer`s that a process may pin.
inline constexpr std::size_t max_pinned_size = std::size_t{512} << 20U;

/// Zeroed host memory, which is pinned for the GPU if possible. Otherwise the driver copies it as pageable memory.
class pinned_buffer final : public copy_buffer {
 public:
  /// Throws `failure`.
  explicit pinned_buffer(std::size_t size);
  /// Pageable memory, which keeps `permit` for its lifetime. Throws `failure`.
  pinned_buffer(std::size_t size, std::shared_ptr<void> permit) : permit_(std::move(permit)), pages_(size) {}
  ~pinned_buffer() override;

  [[nodiscard]] segment get_bytes() const noexcept { return pages_.get_bytes(); }
  /// False if it would exceed `max_pinned_size`. It must then not be registered with a NIC either.
  [[nodiscard]] bool may_pin() const noexcept { return reservation_ != nullptr; }

 private:
  mapping create_mapping(stream queue) override;

  std::shared_ptr<void> permit_;
  mapped_pages pages_;
  std::shared_ptr<void> reservation_;  // Its share of `max_pinned_size`.
};

/// The total size of the `exported_buffer`s that a process may allocate, so that its peers cannot fill a device.
inline constexpr std::size_t max_exported_size = std::size_t{1} << 30U;

/// Returns a share of `max_exported_size`, or null if less than `size` remains.
std::shared_ptr<void> reserve_exported_memory(std::size_t size);

/// Zeroed device memory, for a peer on this host to import. If it cannot be allocated, a copy fails with
/// `not_supported`, and the next one tries again.
class exported_buffer final : public copy_buffer {
 public:
  explicit exported_buffer(std::size_t size) noexcept : size_(size) {}
  ~exported_buffer() override;

  /// True once a copy has started.
  [[nodiscard]] bool has_handle() const noexcept { return has_handle_; }
  [[nodiscard]] const ipc_handle& get_handle() const noexcept { return handle_; }

 private:
  mapping create_mapping(stream queue) override;

  std::size_t size_;
  std::shared_ptr<void> reservation_;
  ipc_handle handle_{};
  std::atomic<bool> has_handle_ = false;
};

/// An allocation of another process.
class imported_buffer final : public copy_buffer {
 public:
  explicit imported_buffer(const ipc_handle& handle) noexcept : handle_(handle) {}
  ~imported_buffer() override;

  /// Keeps `guard` until the handle has been closed, and then destroys it on any thread.
  void set_close_guard(std::shared_ptr<void> guard) noexcept { close_guard_ = std::move(guard); }

 private:
  mapping create_mapping(stream queue) override;

  ipc_handle handle_;
  std::shared_ptr<void> close_guard_;
};

}  // namespace weft::detail::cuda
