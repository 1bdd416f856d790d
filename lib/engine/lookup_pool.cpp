#include "engine/lookup_pool.hpp"

#include <dlfcn.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <list>
#include <mutex>
#include <thread>
#include <utility>

#include "base/descriptor.hpp"
#include "base/signal_blocker.hpp"

namespace weft::detail {
namespace {

// A route lookup for an unreachable host blocks a thread for 2 s, which must not delay other lookups.
constexpr std::size_t max_threads = 32;

// `exit` destroys libfabric's state even while a lookup is using it. This `atexit` handler waits for the running
// lookups, and prevents new ones.
class exit_barrier {
 public:
  // Never destroyed, and first used after libfabric has started, so that its handler runs before libfabric's.
  static exit_barrier& get_instance() {
    static exit_barrier& barrier = *new exit_barrier;
    return barrier;
  }

  /// Returns null, without calling `lookup`, if the process is exiting.
  lookup_continuation run(lookup_function& lookup) {
    std::unique_lock lock(mutex_);
    if (is_exiting_) return nullptr;
    ++running_jobs_;
    lock.unlock();
    lookup_continuation result = lookup();
    lock.lock();
    --running_jobs_;
    job_finished_.notify_all();
    return result;
  }

 private:
  exit_barrier() {
    std::atexit([] { get_instance().close(); });
    // A thread may outlive its fabric, so `dlclose` must not unmap this code.
    if (Dl_info module{}; ::dladdr(&max_threads, &module) != 0)
      ::dlopen(module.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
  }

  void close() {
    // A route lookup takes at most 2 s.
    constexpr std::chrono::seconds exit_timeout{5};
    if (::getpid() != process_) return;  // A child of `fork` has none of the threads.
    std::unique_lock lock(mutex_);
    is_exiting_ = true;
    job_finished_.wait_for(lock, exit_timeout, [&] { return running_jobs_ == 0; });
  }

  const pid_t process_ = ::getpid();
  std::mutex mutex_;
  std::condition_variable job_finished_;
  std::size_t running_jobs_ = 0;
  bool is_exiting_ = false;
};

}  // namespace

struct lookup_pool::shared_state {
  struct job {
    lookup_function lookup;
    lookup_kind kind;
  };

  void run_worker(std::list<std::thread>::iterator self) {
    std::unique_lock lock(mutex);
    while (!jobs.empty()) {
      job next = std::move(jobs.front());
      jobs.pop_front();
      lock.unlock();
      auto result = next.kind == lookup_kind::provider ? exit_barrier::get_instance().run(next.lookup) : next.lookup();
      next.lookup = nullptr;
      lock.lock();
      if (is_stopped || !result) continue;
      results.push_back(std::move(result));
      if (wakeup) ::eventfd_write(wakeup.get(), 1);
    }
    if (!is_stopped) finished_threads.splice(finished_threads.end(), running_threads, self);
  }

  std::mutex mutex;
  std::deque<job> jobs;
  std::vector<lookup_continuation> results;
  descriptor wakeup;  // Only the pool's owner replaces it.
  std::list<std::thread> running_threads;
  std::list<std::thread> finished_threads;
  bool is_stopped = false;
};

lookup_pool::lookup_pool() : state_(std::make_shared<shared_state>()) { exit_barrier::get_instance(); }

lookup_pool::~lookup_pool() {
  const std::lock_guard lock(state_->mutex);
  state_->is_stopped = true;
  state_->jobs.clear();
  state_->results.clear();
  state_->wakeup = {};
  for (auto& thread : state_->finished_threads) thread.join();
  for (auto& thread : state_->running_threads) thread.detach();
}

void lookup_pool::start(lookup_function lookup, lookup_kind kind) {
  shared_state& state = *state_;
  const std::lock_guard lock(state.mutex);
  for (auto& thread : std::exchange(state.finished_threads, {})) thread.join();
  if (!state.wakeup) state.wakeup = descriptor(::eventfd(state.results.empty() ? 0 : 1, EFD_CLOEXEC | EFD_NONBLOCK));
  if (state.running_threads.size() < max_threads) {
    std::list<std::thread> new_thread(1);
    const signal_blocker blocker;
    new_thread.front() = std::thread(&shared_state::run_worker, state_, new_thread.begin());
    state.running_threads.splice(state.running_threads.end(), new_thread);
  }
  state.jobs.emplace_back(std::move(lookup), kind);
}

int lookup_pool::get_descriptor() const noexcept { return state_->wakeup.get(); }

std::vector<lookup_continuation> lookup_pool::take_results() {
  const std::lock_guard lock(state_->mutex);
  if (eventfd_t count = 0; state_->wakeup && !state_->results.empty()) ::eventfd_read(state_->wakeup.get(), &count);
  return std::exchange(state_->results, {});
}

}  // namespace weft::detail
