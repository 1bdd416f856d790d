// The one interface through which weft copies device memory. Everything here requires the fabric's lock.

#pragma once

#include <functional>
#include <memory>

#include "memory/cuda/copy_job.hpp"
#include "memory/device_table.hpp"

namespace weft::detail {

class engine;

enum class copy_direction : std::uint8_t { from_user, to_user };

/// A request without ranges. With a null `buffer`, their offsets are host addresses.
cuda::copy_request make_copy_request(const device_usage& usage, copy_direction direction,
                                     std::shared_ptr<cuda::copy_buffer> buffer = nullptr);
/// A request that copies between `host` and as many of the first bytes of `buffers`.
cuda::copy_request make_copy_request(const device_usage& usage, copy_direction direction,
                                     std::span<const segment> buffers, segment host);

/// A request without ranges, which sets to zero those that are added. Throws `failure`.
cuda::copy_request make_clear_request(const device_usage& usage);

/// Returns a guard that any thread may destroy. The event loop then calls `on_destroyed`. Throws `failure`.
std::shared_ptr<void> make_notifying_guard(engine& owner, std::function<void()> on_destroyed);

/// Keeps the event loop polling for a short time, since a peer's device copy is about to finish.
void expect_device_copy(engine& owner);

/// A copy on a copy thread. When it has finished, a kernel on any stream sees its data.
class device_copy {
 public:
  /// `on_finished` is called from the event loop, unless the copy has been cancelled. It may destroy this object.
  device_copy(engine& owner, cuda::copy_request request, std::function<void()> on_finished);
  device_copy(const device_copy&) = delete;
  device_copy& operator=(const device_copy&) = delete;
  /// Cancels the copy, and waits for a chunk that is in progress.
  ~device_copy();

  /// Returns whether the memory is no longer in use. Otherwise `on_finished` still follows, after one chunk. Once
  /// the engine has stopped, this waits for the chunk instead.
  [[nodiscard]] bool try_cancel() noexcept;
  /// Cancels and destroys `copy` without waiting. `resources` is destroyed when the memory is no longer in use.
  static void detach(std::unique_ptr<device_copy> copy, std::shared_ptr<void> resources) noexcept;
  /// Whether it may have accessed the memory. Valid once it is cancelled or has finished.
  [[nodiscard]] bool has_started() const noexcept { return job_->has_started; }
  /// Valid from `on_finished` on.
  [[nodiscard]] const std::optional<failure>& get_error() const noexcept { return job_->error; }

  /// Returns a function that blocks until the copy has ended. Call that without the lock. It may outlive this object.
  [[nodiscard]] std::function<void()> make_wait_function() const;

 private:
  engine& engine_;
  std::shared_ptr<cuda::copy_job> job_;  // Null once it is detached.
};

}  // namespace weft::detail
