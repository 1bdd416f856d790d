// The poll loop. A progress pass is one callback from the event loop: it polls and invokes handlers for a bounded time
// slice, then posts another pass or sleeps.

#include <algorithm>
#include <optional>
#include <thread>

#include "engine/engine.hpp"

namespace weft::detail {
namespace {

using namespace std::chrono_literals;

// The maximum time that a pass delays the event loop's timers and sockets, unless a single handler takes longer.
constexpr clock::duration max_time_slice = 40us;
constexpr clock::duration min_time_slice = 2us;
constexpr unsigned max_posted_passes = 32;
// Maximum timers and throttled tasks per progress pass. A heartbeat costs one system call, and a close several.
constexpr unsigned max_timers_per_pass = 128;
constexpr unsigned max_throttled_tasks_per_pass = 32;
constexpr clock::duration throttled_time_slice = 2ms;
// Event queue polling interval while data is flowing. Connection events are rare.
constexpr clock::duration event_poll_interval = 200us;
// Minimum CQ polling interval while `ready_` is not empty. A poll then only lengthens `ready_`, and some providers
// visit every endpoint in it.
constexpr clock::duration backlog_poll_interval = 200us;
// A round of CQ polls stops after this time. One poll may close hundreds of sockets, and a fabric may have many CQs.
constexpr clock::duration max_poll_round_duration = 200us;

// Makes `next` the first of `sources`, and keeps their cyclic order.
[[gnu::noinline]] void rotate_sources(list<wait_source, wait_source>& sources, const wait_source& next) noexcept {
  while (&sources.first() != &next) sources.push_back(sources.first());
}

// Blocks an engine's other handlers until the current one is in its executor's queue. Otherwise a second thread could
// overtake it, and a strand would receive a connection's messages out of order.
class dispatch_guard {
 public:
  explicit dispatch_guard(std::atomic<bool>& is_dispatching) noexcept {
    release();
    is_dispatching.store(true, std::memory_order_relaxed);
    current = &is_dispatching;
  }
  dispatch_guard(const dispatch_guard&) = delete;
  dispatch_guard& operator=(const dispatch_guard&) = delete;
  ~dispatch_guard() { release(); }

  static void release() noexcept {
    if (current) std::exchange(current, nullptr)->store(false, std::memory_order_release);
  }

 private:
  static inline constinit thread_local std::atomic<bool>* current = nullptr;
};

// Returns false if the dispatch takes so long that its thread has probably been preempted.
[[gnu::noinline]] bool spin_until_dispatched(const std::atomic<bool>& is_dispatching, coarse_clock& time) noexcept {
  for (const auto deadline = time.refresh() + min_time_slice; time.refresh() < deadline;) {
    if (!is_dispatching.load(std::memory_order_relaxed)) return true;
  }
  return false;
}

}  // namespace

void on_handler_dispatched() noexcept { dispatch_guard::release(); }

void engine::on_pass() {
  guard lock(*this);
  mutex_.prefer_this_thread();
  WEFT_ASSERT(passes_posted_ > 0);
  --passes_posted_;
  mark_unscheduled();
  run_pass(lock);
}

void engine::on_readable(watch_id id) {
  guard lock(*this);
  ++wakeups_;
  if (const auto source = sources_.find(id); source != sources_.end()) source->second->on_readable();
  // The event loop calls this for all ready descriptors before it checks its timers, so they share one pass.
  const bool is_pass_scheduled = passes_posted_ > 0 || (timer_deadline_ && *timer_deadline_ <= clock::now());
  if (!is_pass_scheduled) run_pass(lock);
}

void engine::on_timer() {
  guard lock(*this);
  timer_deadline_.reset();
  run_pass(lock);
}

bool engine::renew_immediate_budget() {
  constexpr std::ptrdiff_t max_immediate_budget = 64 * immediate_operation_cost;
  immediate_budget_ = 0;
  if (loop_state_ == loop_state::stopped) return false;
  // A thread that is not running the event loop delays nothing.
  if (get_reactor().is_running_in_this_thread()) {
    const auto now = time_.refresh();
    if (!immediate_deadline_) {
      immediate_deadline_ = now + max_time_slice;
      immediate_stride_ = min_immediate_budget;
      post_pass();
    }
    if (now >= *immediate_deadline_) return false;
  }
  immediate_budget_ = std::exchange(immediate_stride_, std::min(2 * immediate_stride_, max_immediate_budget));
  return true;
}

void engine::run_pass(guard& lock) {
  immediate_deadline_.reset();
  if (loop_state_ != loop_state::idle) {
    is_multithreaded_ = true;
    return;
  }
  loop_state_ = loop_state::polling;
  poll_result result = poll_result::busy;
  try {
    time_.refresh();
    expire_timers();
    if (!throttled_tasks_.empty()) run_throttled_tasks();
    if (passes_posted_ <= 1 && time_.now() - last_event_poll_time_ >= event_poll_interval) poll_event_queues(true);
    result = poll_time_slice(lock);
    if (result == poll_result::preempted) return;
    // After the handlers, since the wakeup of an event queue may have been caused only by data.
    if (passes_posted_ <= 1) poll_event_queues(false);
    if (result == poll_result::idle && !try_sleep()) result = poll_result::busy;
  } catch (...) {
    // A handler throws without the lock, and with the next pass already posted.
    if (lock.owns_lock_) {
      loop_state_ = loop_state::idle;
      is_next_handler_immediate_ = false;
    }
    throw;
  }
  WEFT_ASSERT(loop_state_ == loop_state::polling);
  loop_state_ = loop_state::idle;
  destroy_later_.clear();
  set_work_guard(pending_work_ > 0);
  schedule_next_pass(result == poll_result::busy);
  lock.unlock();
}

engine::poll_result engine::poll_time_slice(guard& lock) {
  const auto start = time_.now();
  const reactor::exception_source exceptions = get_reactor().get_exception_source();
  // While more passes are queued, each invokes only one handler, so that together they take no longer than the
  // handlers.
  if (passes_posted_ > 1) {
    if (!ready_.empty() && run_handlers(lock, start, exceptions) == handlers_result::preempted)
      return poll_result::preempted;
    last_handler_time_ = time_.now();
    return poll_result::busy;
  }
  const auto slice_end = start + max_time_slice;
  // A handler may have posted other work to the event loop, so empty polls end sooner just after one.
  auto idle_deadline = start + std::clamp(start - last_handler_time_, min_time_slice, max_time_slice);
  for (bool handled = false;;) {
    const bool active = poll_completion_queues();
    task::run_all(tasks_);
    if (!ready_.empty()) {
      const handlers_result next = run_handlers(lock, slice_end, exceptions);
      if (next == handlers_result::preempted) return poll_result::preempted;
      if (next == handlers_result::yield) [[unlikely]] {
        last_handler_time_ = time_.now();
        post_passes_for_ready();
        return poll_result::busy;
      }
      handled = true;
    } else if (!post_handler_tasks_.empty()) {
      task::run_all(post_handler_tasks_);
    } else if (!active) {
      if (std::exchange(handled, false)) idle_deadline = (last_handler_time_ = time_.now()) + min_time_slice;
      if (active_completion_queues_.empty() || !window_.keep_polling(time_.now())) return poll_result::idle;
      if (time_.now() >= idle_deadline) return poll_result::busy;
      // Post the pass that the next handler requires now, while idle. With several threads, another would run it
      // immediately.
      if (pending_work_ > 0 && !is_multithreaded_) post_pass();
    }
    if (time_.now() >= slice_end) {
      if (handled) last_handler_time_ = time_.now();
      return poll_result::busy;
    }
    if (mutex_.is_contended()) yield_lock(lock);
  }
}

// With only one pass posted at a time, the event loop would make a system call between any two handlers.
void engine::post_passes_for_ready() {
  if (passes_posted_ > 1) return;
  for (auto next = ready_.begin(); next != ready_.end() && passes_posted_ < max_posted_passes; ++next) {
    if (next == ready_.begin()) continue;
    get_reactor().post_pass();
    ++passes_posted_;
  }
}

void engine::expire_timers() {
  const auto now = time_.now();
  if (timers_.empty() || timers_.begin()->deadline_ > now) return;
  unsigned budget = passes_posted_ > 1 ? max_timers_per_pass / max_posted_passes : max_timers_per_pass;
  do {
    timer& expired = *timers_.begin();
    expired.cancel();
    expired.function_();
  } while (--budget > 0 && !timers_.empty() && timers_.begin()->deadline_ <= now);
  time_.refresh();
}

void engine::run_throttled_tasks() {
  if (passes_posted_ > 1) return;
  const auto slice_end = time_.now() + throttled_time_slice;
  unsigned budget = max_throttled_tasks_per_pass;
  do {
    task::run_first(throttled_tasks_);
  } while (time_.refresh() < slice_end && --budget > 0 && !throttled_tasks_.empty());
}

// No poll destroys a source, so the lists are safe to iterate.
void engine::poll_event_queues(bool poll_all) {
  for (wait_source& source : active_event_queues_) {
    if (poll_all || source.needs_poll_) source.poll(time_);
  }
  if (!poll_all) return;
  last_event_poll_time_ = time_.now();
  suspend_idle_queues();
}

// Spares a busy queue the cost of polling the idle ones.
void engine::suspend_idle_queues() {
  const auto now = time_.now();
  for (wait_source& source : active_completion_queues_) {
    if (std::exchange(source.was_used_, false)) {
      source.last_used_ = now;
      source.on_poll_interval();
    } else if (!source.needs_poll_ && now - source.last_used_ > get_idle_queue_timeout()) {
      source.try_sleep();  // This may poll the provider.
      if (time_.refresh() - now > max_poll_round_duration) break;
    }
  }
}

[[gnu::always_inline]] inline bool engine::poll_completion_queues() {
  if (ready_.empty()) {
    is_next_handler_immediate_ = true;
  } else if (time_.now() - last_completion_poll_time_ < backlog_poll_interval) {
    return false;
  }
  const bool active =
      active_completion_queues_.has_one_element() ? active_completion_queues_.first().poll(time_) : poll_queue_round();
  is_next_handler_immediate_ = false;
  last_completion_poll_time_ = time_.now();
  if (active) window_.on_activity();
  return active;
}

bool engine::poll_queue_round() {
  bool active = false;
  const auto deadline = time_.now() + max_poll_round_duration;
  for (wait_source& source : active_completion_queues_) {
    if (time_.now() > deadline) [[unlikely]] {
      rotate_sources(active_completion_queues_, source);
      break;
    }
    active |= source.poll(time_);
  }
  return active;
}

bool engine::prepare_for_handler(guard& lock) {
  if (is_dispatching_.load(std::memory_order_acquire)) {
    if (!spin_until_dispatched(is_dispatching_, time_)) yield_lock(lock);
    return false;
  }
  // While a handler runs, another thread may run the next pass. If the handler throws, that pass continues the work.
  set_work_guard(true);
  post_pass();
  if (unlock_state_ == unlock_state::unscheduled) unlock_state_ = unlock_state::scheduled;
  return true;
}

[[gnu::always_inline]] inline void engine::call_handler(operation& op, reactor::exception_source exceptions) {
  if (op.needs_dispatch || unlock_state_ != unlock_state::scheduled || mutex_.is_held_by_futex()) [[unlikely]] {
    return call_handler_slow_path(op, exceptions);
  }
  check_invariants();
  mutex_.unlock_biased();
  op.finish(op, operation::completion_action::invoke);
  exceptions.rethrow_pending_exception();
  if (!mutex_.try_relock_biased()) [[unlikely]] {
    relock_slow_path();
  }
}

void engine::relock_slow_path() noexcept { mutex_.lock(); }

void engine::call_handler_slow_path(operation& op, reactor::exception_source exceptions) {
  std::optional<dispatch_guard> ordering;
  if (op.needs_dispatch) ordering.emplace(is_dispatching_);
  unlock_in_pass();
  op.finish(op, operation::completion_action::invoke);
  ordering.reset();
  exceptions.rethrow_pending_exception();
  mutex_.lock();
}

[[gnu::always_inline]] inline void engine::run_deferred_tasks() {
  task::run_all(tasks_);
  task::run_all(post_handler_tasks_);
}

// The pass ends after a handler that started no operation, which has usually posted other work or stopped the loop.
[[gnu::always_inline]] inline engine::handlers_result engine::run_handlers(guard& lock, clock::time_point deadline,
                                                                           reactor::exception_source exceptions) {
  do {
    if (is_dispatching_.load(std::memory_order_acquire) || unlock_state_ != unlock_state::scheduled) [[unlikely]] {
      if (!prepare_for_handler(lock)) break;
    }
    WEFT_ASSERT(loop_state_ == loop_state::polling);
    operation& op = ready_.first();
    list<operation>::erase(op);
    if (op.source) op.source->take_result(op);
    work_finished();
    loop_state_ = loop_state::idle;
    operation_started = false;
    try {
      call_handler(op, exceptions);
    } catch (...) {
      lock.owns_lock_ = false;
      throw;
    }
    if (loop_state_ != loop_state::idle) return handlers_result::preempted;
    loop_state_ = loop_state::polling;
    time_.step();
    if (!operation_started) [[unlikely]] {
      run_deferred_tasks();
      return handlers_result::yield;
    }
  } while (!ready_.empty() && time_.now() < deadline);
  run_deferred_tasks();
  return handlers_result::resume;
}

// The mutex is not fair: relocking it immediately would starve a thread that is blocked on it. A thread that is
// dispatching a handler may need this core, because the pass that it has just posted can preempt it.
void engine::yield_lock(guard& lock) {
  constexpr int max_yields = 64;
  lock.unlock();
  for (int yields = 0; yields < max_yields && (mutex_.is_contended() || is_dispatching_); ++yields) {
    std::this_thread::yield();
  }
  lock.lock();
  time_.refresh();
}

bool engine::try_sleep() {
  for (const auto* active : {&active_completion_queues_, &active_event_queues_}) {
    for (wait_source& source : *active) {
      if (!source.needs_poll_) source.try_sleep();
    }
  }
  return !has_work();
}

void engine::schedule_next_pass(bool immediately) {
  // A posted pass counts as work. Background work must let `run()` return, so it uses the timer instead.
  if (immediately && pending_work_ > 0) post_pass();
  if (immediately && passes_posted_ == 0) {
    timer_deadline_ = clock::now();
  } else if (!immediately && needs_earlier_timer()) {
    timer_deadline_ = timers_.begin()->deadline_;
  } else {
    return;
  }
  get_reactor().set_timer(*timer_deadline_);
}

void engine::set_work_guard(bool enabled) noexcept {
  if (has_work_guard_ == enabled) return;
  has_work_guard_ = enabled;
  mark_unscheduled();
  enabled ? get_reactor().work_started() : get_reactor().work_finished();
}

bool engine::has_work() const noexcept {
  return !ready_.empty() || !tasks_.empty() || !post_handler_tasks_.empty() || !throttled_tasks_.empty() ||
         !active_completion_queues_.empty() || !active_event_queues_.empty();
}

bool engine::needs_earlier_timer() const noexcept {
  return !timers_.empty() && (!timer_deadline_ || timers_.begin()->deadline_ < *timer_deadline_);
}

void engine::schedule_and_unlock() noexcept {
  check_invariants();
  if (!destroy_later_.empty()) destroy_later_.clear();
  list<operation> abandoned;
  if (loop_state_ == loop_state::stopped) {
    while (operation* op = ready_.pop_front()) {
      if (op->source) op->source->abandon(*op);
      abandoned.push_back(*op);
    }
  } else {
    // Only a pass releases the work guard: outside a handler, that could stop the context before it has been run.
    if (pending_work_ > 0) set_work_guard(true);
    if (passes_posted_ == 0 && loop_state_ == loop_state::idle &&
        (has_work() || needs_earlier_timer() || has_work_guard_ != (pending_work_ > 0)))
      post_pass();
  }
  // `abandoned` and `destroy_unlocked_` may hold the last reference to the engine.
  clean_up_and_unlock();
  while (operation* op = abandoned.pop_front()) op->finish(*op, operation::completion_action::destroy);
}

void engine::clean_up_and_unlock() noexcept {
  const auto garbage = std::exchange(destroy_unlocked_, {});
  WEFT_ASSERT(unlock_state_ != unlock_state::scheduled);
  const bool is_clean = loop_state_ != loop_state::stopped && destroy_later_.empty();
  unlock_state_ = is_clean ? unlock_state::unscheduled : unlock_state::needs_cleanup;
  mutex_.unlock();
}

}  // namespace weft::detail
