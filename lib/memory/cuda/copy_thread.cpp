#include "memory/cuda/copy_thread.hpp"

#include <algorithm>
#include <chrono>
#include <limits>
#include <map>

#include "base/format.hpp"
#include "memory/cuda/background_thread.hpp"

namespace weft::detail::cuda {
namespace {

// The work of one chunk, in bytes copied between devices. A byte to or from the host, and a driver call, cost more.
constexpr std::uint64_t chunk_budget = std::uint64_t{1} << 30U;
constexpr std::uint64_t host_byte_cost = 512;
constexpr std::uint64_t driver_call_cost = chunk_budget / 256;

constexpr std::size_t min_kernel_range_count = 4;
constexpr std::uint64_t max_kernel_entry_size = std::uint64_t{64} << 10U;
constexpr std::size_t max_kernel_entries = std::size_t{1} << 17U;
constexpr std::size_t kernel_table_size = max_kernel_entries * sizeof(kernel_entry);

// The next job of a pipeline usually arrives sooner than a sleeping thread would wake up.
constexpr std::chrono::microseconds copy_thread_spin_duration{100};

bool prefers_kernel(const copy_job& job) noexcept {
  return job.request.allows_kernel && job.mapping->kernel_address != 0 &&
         job.request.ranges.size() >= min_kernel_range_count;
}

// On a device that supports no flush, the launch of a later kernel is what orders the writes.
void flush_rdma_writes(int ordinal) {
  int options = 0;
  int ordering = 0;
  get_driver().get_device_attribute(&options, device_attribute::rdma_flush_options, ordinal);
  get_driver().get_device_attribute(&ordering, device_attribute::rdma_write_ordering, ordinal);
  if ((options & rdma_flush_from_host) != 0 && ordering < rdma_writes_ordered_for_owner)
    check_result(get_driver().flush_rdma_writes(0, rdma_writes_ordered_for_owner), "flush GPUDirect RDMA writes");
}

std::optional<failure> catch_failure(auto action) {
  try {
    action();
    return std::nullopt;
  } catch (const failure& cause) {
    return cause;
  }
}

}  // namespace

copy_thread& copy_thread::get_instance(context device_context) {
  static std::mutex mutex;
  static auto& threads = *new std::map<context, std::unique_ptr<copy_thread>>;
  const std::lock_guard lock(mutex);
  std::unique_ptr<copy_thread>& instance = threads[device_context];
  if (!instance) {
    std::unique_ptr<copy_thread> created(new copy_thread(device_context));
    start_background_thread([self = created.get()] { self->run_jobs(); });
    instance = std::move(created);
  }
  return *instance;
}

void copy_thread::submit(std::shared_ptr<copy_job> job) {
  {
    const std::lock_guard lock(mutex_);
    queue_.push_back(std::move(job));
    has_queued_jobs_ = true;
  }
  job_queued_.notify_one();
}

bool copy_thread::try_cancel(copy_job& job) noexcept {
  const std::lock_guard lock(mutex_);
  job.is_cancelled = true;
  return !job.is_running;
}

void copy_thread::cancel(copy_job& job) noexcept {
  std::unique_lock lock(mutex_);
  job.is_cancelled = true;
  chunk_finished_.wait(lock, [&] { return !job.is_running; });
}

void copy_thread::wait(const copy_job& job) noexcept {
  std::unique_lock lock(mutex_);
  chunk_finished_.wait(lock, [&] { return job.has_ended; });
}

copy_thread::job_list copy_thread::wait_for_jobs() {
  const auto deadline = std::chrono::steady_clock::now() + copy_thread_spin_duration;
  while (!has_queued_jobs_ && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
  std::unique_lock lock(mutex_);
  job_queued_.wait(lock, [&] { return !queue_.empty(); });
  has_queued_jobs_ = false;
  return std::exchange(queue_, {});
}

void copy_thread::run_jobs() {
  attach_thread(context_);
  for (job_list jobs;;) {
    if (jobs.empty() || has_queued_jobs_) {
      job_list added = wait_for_jobs();
      forget_destroyed_resources();
      // This can take long, but does not touch the application's memory, so a cancellation need not wait for it.
      for (const auto& job : added) job->error = catch_failure([&] { prepare_job(*job); });
      jobs.insert(jobs.end(), added.begin(), added.end());
    }
    run_chunk(jobs);
  }
}

// `cudaDeviceReset` destroys the stream, the kernel and all allocations, but the context keeps its handle.
void copy_thread::forget_destroyed_resources() {
  if (const context_id id = get_context_id(context_); id == std::exchange(context_id_, id)) return;
  stream_ = nullptr;
  kernel_ = nullptr;
  kernel_error_.reset();
  host_entries_.reset();
}

void copy_thread::prepare_job(copy_job& job) {
  // The driver clamps the priority to its highest.
  if (!stream_) check_result(get_driver().create_stream(&stream_, stream_non_blocking, -100), "create a CUDA stream");
  const copy_request& request = job.request;
  job.mapping = request.buffer ? request.buffer->get_mapping(context_, stream_)
                               : copy_buffer::mapping{.size = std::numeric_limits<std::size_t>::max()};
  for (const copy_range& range : request.ranges) {
    if (request.repeats_buffer) break;
    if (range.offset <= job.mapping->size && range.size <= job.mapping->size - range.offset) continue;
    throw failure(status::bad_address, format_text("{} bytes at offset {} exceed a CUDA allocation of {} bytes",
                                                   range.size, range.offset, job.mapping->size));
  }
  if (job.mapping->pin_result != result::success)
    job.warning = "use pageable host memory, because pinning has failed: " + describe_result(job.mapping->pin_result);
  if (kernel_ || !prefers_kernel(job)) return;
  if (!kernel_error_) kernel_error_ = catch_failure([&] { load_kernel(); });
  if (kernel_error_) job.warning = std::string("need a driver call for each extent: ") + kernel_error_->what();
}

void copy_thread::load_kernel() {
  const driver_api& api = get_driver();
  code_module loaded = nullptr;
  kernel function = nullptr;
  check_result(api.load_module(&loaded, copy_kernel_ptx), "compile the copy kernel");
  check_result(api.get_kernel(&function, loaded, copy_kernel_name), "find the copy kernel");
  check_result(api.allocate_memory(&device_entries_, kernel_table_size), "allocate a list of extents");
  host_entries_.emplace(kernel_table_size).get_mapping(context_, stream_);
  kernel_ = function;
}

// Removes the jobs that end, and moves an unfinished one to the back.
void copy_thread::run_chunk(job_list& jobs) {
  std::uint64_t budget = chunk_budget;
  std::size_t count = 0;
  for (; count < jobs.size() && budget > 0; ++count) {
    copy_job& job = *jobs[count];
    {
      const std::lock_guard lock(mutex_);
      job.is_running = !job.is_cancelled && !job.error;
      if (!job.is_running) continue;
      job.has_started = true;
    }
    job.error = catch_failure([&] { submit_ranges(job, budget); });
  }
  auto error = catch_failure([&] { launch_kernel(); });
  if (const result code = stream_ ? get_driver().synchronize_stream(stream_) : result::success; !error)
    error = catch_failure([&] { check_result(code, "copy device memory"); });

  const auto chunk_end = jobs.begin() + static_cast<std::ptrdiff_t>(count);
  job_list chunk(std::make_move_iterator(jobs.begin()), std::make_move_iterator(chunk_end));
  jobs.erase(jobs.begin(), chunk_end);
  const std::lock_guard lock(mutex_);
  for (auto& job : chunk) {
    if (std::exchange(job->is_running, false) && !job->error) job->error = error;
    job->has_ended = job->error || job->is_cancelled || job->next.index == job->request.ranges.size();
    const std::shared_ptr<job_inbox> inbox = job->inbox;
    job->has_ended ? inbox->post(std::move(job)) : jobs.push_back(std::move(job));
  }
  chunk_finished_.notify_all();
}

void copy_thread::submit_ranges(copy_job& job, std::uint64_t& budget) {
  const copy_request& request = job.request;
  if (request.ranges.empty()) return flush_rdma_writes(request.device_ordinal);
  const bool uses_kernel = kernel_ && prefers_kernel(job);
  const std::uint64_t byte_cost = job.mapping->is_on_device && request.allows_kernel ? 1 : host_byte_cost;
  while (job.next.index < request.ranges.size() && budget > 0) {
    const copy_range& range = request.ranges[job.next.index];
    const std::uint64_t max_size = uses_kernel ? max_kernel_entry_size : (budget + byte_cost - 1) / byte_cost;
    const std::uint64_t size = std::min({range.size - job.next.offset, max_size, std::uint64_t{job.mapping->size}});
    const std::uint64_t offset = request.repeats_buffer ? 0 : range.offset + job.next.offset;
    const device_address base = uses_kernel ? job.mapping->kernel_address : job.mapping->copy_address;
    kernel_entry entry{get_address(range.user) + job.next.offset, base + offset, size};
    if (request.writes_user) std::swap(entry.source, entry.destination);
    job.next = job.next.offset + size == range.size ? position{job.next.index + 1, 0}
                                                    : position{job.next.index, job.next.offset + size};
    budget -= std::min(budget, std::max(size * byte_cost, uses_kernel ? 0 : driver_call_cost));
    if (uses_kernel) {
      reinterpret_cast<kernel_entry*>(host_entries_->get_bytes().data())[entry_count_] = entry;
      if (++entry_count_ == max_kernel_entries) budget = 0;
    } else {
      check_result(get_driver().copy_async(entry.destination, entry.source, size, stream_), "copy device memory");
    }
  }
}

// One launch copies the ranges of all jobs in the chunk.
void copy_thread::launch_kernel() {
  const unsigned count = std::exchange(entry_count_, 0);
  if (count == 0) return;
  const driver_api& api = get_driver();
  check_result(api.copy_async(device_entries_, get_address(host_entries_->get_bytes().data()),
                              count * sizeof(kernel_entry), stream_),
               "upload a list of extents");
  void* parameter = &device_entries_;
  check_result(api.launch_kernel(kernel_, count, 1, 1, copy_kernel_thread_count, 1, 1, 0, stream_, &parameter, nullptr),
               "launch the copy kernel");
}

}  // namespace weft::detail::cuda
