#pragma once

#include <weft/detail/core/status.hpp>

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/descriptor.hpp"
#include "memory/cuda/copy_buffer.hpp"

namespace weft::detail::cuda {

struct copy_range {
  std::byte* user;       ///< The application's memory, on the host or on a device.
  std::uint64_t offset;  ///< In `copy_request::buffer`. Without a buffer, a host address.
  std::uint64_t size;
};

/// A copy between the application's memory and weft's. One without ranges makes a NIC's writes visible to kernels.
struct copy_request {
  context device_context = nullptr;
  int device_ordinal = 0;
  bool allows_kernel = false;  ///< Whether the application's side of every range is device memory of that context.
  bool writes_user = false;
  std::shared_ptr<copy_buffer> buffer{};
  std::vector<copy_range> ranges{};
  bool repeats_buffer =
      false;  ///< Whether every range is filled from the start of `buffer`, whose bytes are all equal.
};

struct copy_job;

/// Carries finished jobs from any thread to a fabric's event loop.
class job_inbox {
 public:
  /// Throws `failure`.
  job_inbox();

  void post(std::shared_ptr<copy_job> job);
  std::vector<std::shared_ptr<copy_job>> take_jobs();
  /// Drops all jobs, including later ones.
  void close() noexcept;
  /// Readable while there are jobs to take.
  [[nodiscard]] int get_descriptor() const noexcept { return wakeup_.get(); }

 private:
  std::mutex mutex_;
  std::vector<std::shared_ptr<copy_job>> jobs_;
  std::atomic<bool> has_jobs_ = false;
  bool is_closed_ = false;
  descriptor wakeup_;
};

struct copy_job {
  copy_request request;
  std::shared_ptr<job_inbox> inbox;
  std::optional<failure> error;            ///< Valid once the job is in its inbox.
  std::string warning;                     ///< Why it has taken a slower path. Likewise.
  result stream_result = result::success;  ///< Of a wait for the application's stream. Likewise.

  /// The fabric's lock protects these.
  std::function<void()> on_finished;
  bool is_finished = false;

  /// The copy thread's mutex protects these.
  bool is_running = false;
  bool is_cancelled = false;
  bool has_ended = false;
  bool has_started = false;  ///< Constant once the job is cancelled or finished.

  /// Only the copy thread uses these.
  std::optional<copy_buffer::mapping> mapping;
  position next;
};

}  // namespace weft::detail::cuda
