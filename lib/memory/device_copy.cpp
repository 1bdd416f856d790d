#include "memory/device_copy.hpp"

#include <weft/detail/core/device_core.hpp>

#include <set>
#include <string>
#include <thread>
#include <unordered_map>

#include "base/bytes.hpp"
#include "engine/engine.hpp"
#include "memory/cuda/copy_thread.hpp"

namespace weft::detail {
namespace {

cuda::copy_thread& get_copy_thread(const cuda::copy_job& job) {
  return cuda::copy_thread::get_instance(job.request.device_context);
}

/// Delivers finished jobs, and waits for the application's streams.
class device_service final : public wait_source, public stream_waiter_core, private closable {
 public:
  explicit device_service(engine& owner) : wait_source(owner, source_kind::data) {
    if (!owner.is_stopped()) owner.register_closable(*this);
  }
  ~device_service() override {
    if (inbox_) inbox_->close();
  }

  /// Throws `failure`.
  const std::shared_ptr<cuda::job_inbox>& get_inbox() {
    if (!inbox_) {
      inbox_ = std::make_shared<cuda::job_inbox>();
      set_wait_object(inbox_->get_descriptor());
      wake();
    }
    return inbox_;
  }

  /// Reports a job that has not reached a thread.
  void fail_job(const std::shared_ptr<cuda::copy_job>& job, const failure& cause) {
    job->error = cause;
    job->is_finished = true;
    engine_.run_throttled([job] { report_job(*job); });
  }

  /// Keeps `resources` until the cancelled `job` has finished its chunk.
  void adopt_job(const std::shared_ptr<cuda::copy_job>& job, std::shared_ptr<void> resources) {
    detached_jobs_.emplace(job, std::move(resources));
    job->on_finished = [this, key = std::weak_ptr(job)] { detached_jobs_.erase(key.lock()); };
  }

  // Waking up from sleep takes as long as copying 100 MiB on a GPU.
  void expect_copy() noexcept {
    constexpr std::chrono::milliseconds spin_duration{2};
    if (engine_.get_options().busy_poll.count() > 0) polling_deadline_ = clock::now() + spin_duration;
    wake();
  }

  void wait(operation& op, void* stream) override {
    const auto job = std::make_shared<cuda::copy_job>();
    {
      const engine::guard lock(engine_);
      engine_.start(op);
      if (engine_.is_stopped()) return engine_.complete(op, status::aborted);
      waits_.emplace(&op, job);
      job->on_finished = [this, &op, &finished = *job] { report_wait(op, finished); };
      try {
        job->inbox = get_inbox();
      } catch (const failure& cause) {
        return fail_job(job, cause);
      }
    }
    // Without the lock, since any driver call may block.
    auto reference = std::make_unique<std::shared_ptr<cuda::copy_job>>(job);
    try {
      cuda::check_result(cuda::get_driver().add_stream_callback(static_cast<cuda::stream>(stream), &on_stream_finished,
                                                                reference.get(), 0),
                         wait_action);
      std::ignore = reference.release();
    } catch (const failure& cause) {
      job->error = cause;
      job->inbox->post(job);
    }
  }

  void cancel(operation_id id, cancel_mode /*mode*/) override {
    const engine::guard lock(engine_);
    if (operation* op = engine_.find(id)) finish_wait(*op, status::aborted);
  }

 private:
  static constexpr const char* wait_action = "wait for a CUDA stream";

  // Runs on a thread of the driver, which permits no CUDA call.
  static void on_stream_finished(cuda::stream /*stream*/, cuda::result code, void* argument) {
    const std::unique_ptr<std::shared_ptr<cuda::copy_job>> reference(
        static_cast<std::shared_ptr<cuda::copy_job>*>(argument));
    cuda::copy_job& job = **reference;
    job.stream_result = code;
    job.inbox->post(*reference);
  }

  void report_wait(operation& op, cuda::copy_job& job) {
    try {
      cuda::check_result(job.stream_result, wait_action);
    } catch (const failure& cause) {
      job.error = cause;
    }
    if (job.error) engine_.log(log_level::warning, job.error->what());
    finish_wait(op, job.error ? job.error->get_code() : status::ok);
  }

  static void report_job(cuda::copy_job& job) {
    job.is_finished = true;
    if (const auto on_finished = std::exchange(job.on_finished, nullptr)) on_finished();
  }

  void finish_wait(operation& op, status result) noexcept {
    waits_.extract(&op).mapped()->on_finished = nullptr;
    engine_.complete(op, result);
  }

  bool read() override {
    if (!inbox_) return false;
    const auto jobs = inbox_->take_jobs();
    for (const auto& job : jobs) {
      if (!job->warning.empty() && logged_warnings_.insert(job->warning).second)
        engine_.log(log_level::warning, "CUDA copies " + job->warning);
      report_job(*job);
    }
    return !jobs.empty();
  }

  bool try_sleep() override {
    if (clock::now() < polling_deadline_) {
      std::this_thread::yield();  // The copy thread may need this core.
      return false;
    }
    if (inbox_) return wait_source::try_sleep();
    wait_source::unlink();
    return true;
  }

  void force_close() noexcept override {
    while (!waits_.empty()) finish_wait(*waits_.begin()->first, status::aborted);
    for (const auto& [job, resources] : std::exchange(detached_jobs_, {})) get_copy_thread(*job).cancel(*job);
  }

  std::shared_ptr<cuda::job_inbox> inbox_;
  std::unordered_map<operation*, std::shared_ptr<cuda::copy_job>> waits_;
  std::unordered_map<std::shared_ptr<cuda::copy_job>, std::shared_ptr<void>> detached_jobs_;
  std::set<std::string> logged_warnings_;
  clock::time_point polling_deadline_;
};

}  // namespace

std::shared_ptr<stream_waiter_core> get_stream_waiter(const std::shared_ptr<fabric_core>& fabric) {
  const std::shared_ptr<engine> owner = engine::from(fabric);
  const engine::guard lock(*owner);
  return {owner, &owner->use_service<device_service>()};
}

void expect_device_copy(engine& owner) { owner.use_service<device_service>().expect_copy(); }

cuda::copy_request make_copy_request(const device_usage& usage, copy_direction direction,
                                     std::shared_ptr<cuda::copy_buffer> buffer) {
  return {usage.memory->context, usage.memory->ordinal, usage.is_uniform, direction == copy_direction::to_user,
          std::move(buffer)};
}

cuda::copy_request make_copy_request(const device_usage& usage, copy_direction direction,
                                     std::span<const segment> buffers, segment host) {
  cuda::copy_request request = make_copy_request(usage, direction);
  position cursor;
  std::uint64_t address = cuda::get_address(host.data());
  for_each_segment(buffers, cursor, host.size(), [&](segment part) {
    request.ranges.push_back({part.data(), std::exchange(address, address + part.size()), part.size()});
  });
  return request;
}

cuda::copy_request make_clear_request(const device_usage& usage) {
  constexpr std::size_t zero_buffer_size = std::size_t{2} << 20U;
  // Host memory, since the device's may be full. Never freed, since the driver may be unloaded first at exit.
  static const auto& zero_buffer = *new auto(std::make_shared<cuda::pinned_buffer>(zero_buffer_size));
  cuda::copy_request request = make_copy_request(usage, copy_direction::to_user, zero_buffer);
  request.repeats_buffer = true;
  return request;
}

std::shared_ptr<void> make_notifying_guard(engine& owner, std::function<void()> on_destroyed) {
  const auto job = std::make_shared<cuda::copy_job>();
  job->inbox = owner.use_service<device_service>().get_inbox();
  job->on_finished = std::move(on_destroyed);
  return {job.get(), [job](cuda::copy_job* /*released*/) { job->inbox->post(job); }};
}

device_copy::device_copy(engine& owner, cuda::copy_request request, std::function<void()> on_finished)
    : engine_(owner), job_(std::make_shared<cuda::copy_job>()) {
  device_service& service = owner.use_service<device_service>();
  job_->request = std::move(request);
  job_->on_finished = std::move(on_finished);
  try {
    job_->inbox = service.get_inbox();
    get_copy_thread(*job_).submit(job_);
    service.expect_copy();
  } catch (const failure& cause) {
    service.fail_job(job_, cause);
  }
}

device_copy::~device_copy() {
  if (!job_) return;
  job_->on_finished = nullptr;
  if (!job_->is_finished) get_copy_thread(*job_).cancel(*job_);
}

bool device_copy::try_cancel() noexcept {
  if (!job_->is_finished && !get_copy_thread(*job_).try_cancel(*job_)) {
    if (!engine_.is_stopped()) return false;
    get_copy_thread(*job_).cancel(*job_);
  }
  job_->on_finished = nullptr;
  return true;
}

void device_copy::detach(std::unique_ptr<device_copy> copy, std::shared_ptr<void> resources) noexcept {
  if (copy->try_cancel()) return;
  copy->engine_.use_service<device_service>().adopt_job(std::exchange(copy->job_, nullptr), std::move(resources));
}

std::function<void()> device_copy::make_wait_function() const {
  if (job_->is_finished) return [] {};
  return [job = job_] { get_copy_thread(*job).wait(*job); };
}

}  // namespace weft::detail
