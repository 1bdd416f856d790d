// Bounds the host memory that a process uses for windows, however many peers it has.
//
// A window is pinned while `cuda::max_pinned_size` allows. Any other is small and pageable, and needs a permit. There
// are so many permits that stopped peers, which keep theirs, delay nobody else. The initiator returns both sides'
// permits after a time slice. It waits for the target's permit while it holds its own, so each role has its own count.

#pragma once

#include <atomic>
#include <memory>

#include "base/list.hpp"
#include "memory/cuda/copy_buffer.hpp"

namespace weft::detail::device {

class link_context;

enum class window_role : std::uint8_t { initiator, target };

/// For each role, in the whole process.
inline constexpr std::size_t max_small_window_count = 1024;

/// The right to one small window. Permits are granted in the order of their construction. Thread-safe.
class window_permit : public list_hook<> {
 public:
  /// `guard` is destroyed, on any thread, once the permit is granted.
  window_permit(window_role role, std::shared_ptr<void> guard);
  window_permit(const window_permit&) = delete;
  window_permit& operator=(const window_permit&) = delete;
  ~window_permit();

  [[nodiscard]] bool is_granted() const noexcept { return is_granted_; }

 private:
  const window_role role_;
  std::shared_ptr<void> guard_;
  std::atomic<bool> is_granted_ = false;
};

/// Allocates the host windows of one role of a link.
class window_allocator {
 public:
  window_allocator(link_context& context, window_role role) noexcept : context_(context), role_(role) {}

  /// Returns null if it must wait. The link's progress is scheduled when the wait ends. Throws `failure`.
  std::shared_ptr<cuda::pinned_buffer> try_allocate();
  void cancel_wait() noexcept { permit_.reset(); }

 private:
  link_context& context_;
  const window_role role_;
  std::shared_ptr<window_permit> permit_;
};

}  // namespace weft::detail::device
