#pragma once

#include <condition_variable>

#include "memory/cuda/copy_job.hpp"
#include "memory/cuda/copy_kernel.hpp"

namespace weft::detail::cuda {

/// Runs the device copies of one CUDA context, for all fabrics, because almost any driver call may block.
///
/// It submits a bounded chunk of the queued jobs to its stream, and waits for that. Jobs take turns between chunks.
class copy_thread {
 public:
  /// Starts the thread on first use. It is never destroyed. Throws `failure`.
  static copy_thread& get_instance(context device_context);

  void submit(std::shared_ptr<copy_job> job);
  /// Returns whether the job's memory is no longer in use. Otherwise the job reaches its inbox after this chunk.
  bool try_cancel(copy_job& job) noexcept;
  /// Returns when the job's memory is no longer in use.
  void cancel(copy_job& job) noexcept;
  /// Returns when the job has finished, failed or been cancelled.
  void wait(const copy_job& job) noexcept;

 private:
  using job_list = std::vector<std::shared_ptr<copy_job>>;

  explicit copy_thread(context device_context) noexcept : context_(device_context) {}

  [[noreturn]] void run_jobs();
  job_list wait_for_jobs();
  void forget_destroyed_resources();
  void prepare_job(copy_job& job);
  void load_kernel();
  void run_chunk(job_list& jobs);
  void submit_ranges(copy_job& job, std::uint64_t& budget);
  void launch_kernel();

  const context context_;
  std::mutex mutex_;
  std::condition_variable job_queued_;
  std::condition_variable chunk_finished_;
  job_list queue_;
  std::atomic<bool> has_queued_jobs_ = false;  // Written under `mutex_`, so it implies that `queue_` has a job.

  // Only the thread uses these.
  context_id context_id_ = 0;
  stream stream_ = nullptr;
  kernel kernel_ = nullptr;
  std::optional<failure> kernel_error_;  // If it cannot be loaded, each range needs a driver call.
  std::optional<pinned_buffer> host_entries_;
  device_address device_entries_ = 0;
  unsigned entry_count_ = 0;
};

}  // namespace weft::detail::cuda
