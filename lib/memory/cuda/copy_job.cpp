#include "memory/cuda/copy_job.hpp"

#include <sys/eventfd.h>

#include <utility>

namespace weft::detail::cuda {

job_inbox::job_inbox() : wakeup_(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (!wakeup_) throw make_system_failure("cannot create a descriptor for device copies");
}

void job_inbox::post(std::shared_ptr<copy_job> job) {
  const std::lock_guard lock(mutex_);
  if (is_closed_) return;
  jobs_.push_back(std::move(job));
  if (!has_jobs_.exchange(true)) ::eventfd_write(wakeup_.get(), 1);
}

std::vector<std::shared_ptr<copy_job>> job_inbox::take_jobs() {
  if (!has_jobs_) return {};
  const std::lock_guard lock(mutex_);
  eventfd_t count = 0;
  ::eventfd_read(wakeup_.get(), &count);
  has_jobs_ = false;
  return std::exchange(jobs_, {});
}

void job_inbox::close() noexcept {
  std::vector<std::shared_ptr<copy_job>> dropped;  // Destroying a job's buffer may post another job.
  const std::lock_guard lock(mutex_);
  is_closed_ = true;
  dropped.swap(jobs_);
}

}  // namespace weft::detail::cuda
