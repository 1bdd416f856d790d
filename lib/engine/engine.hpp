#pragma once

#include <weft/detail/core/fabric_core.hpp>

#include <boost/intrusive/set.hpp>

#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "base/assert.hpp"
#include "engine/coarse_clock.hpp"
#include "engine/domain.hpp"
#include "engine/lookup.hpp"
#include "engine/mutex.hpp"
#include "engine/operation_index.hpp"
#include "engine/poll_window.hpp"
#include "engine/port_filter.hpp"
#include "engine/scheduling.hpp"
#include "engine/service_registry.hpp"
#include "engine/timeout_queue.hpp"
#include "engine/wait_source.hpp"
#include "ofi/discovery.hpp"
#include "ofi/job_key.hpp"

namespace weft::detail {

namespace tls {
class credentials;
}

/// Polls a fabric's queues from the application's event loop, invokes handlers, and decides when to sleep.
///
/// One lock protects the engine and every object built on it. Functions require the lock unless documented otherwise.
/// No application code runs under it, not even a destructor: pass any object that may own such code to
/// `destroy_unlocked`.
class engine final : public fabric_core {
 public:
  /// Holds the lock. The destructor schedules a pass for any work that was started under it.
  class guard {
   public:
    [[gnu::always_inline]] explicit guard(engine& owner) : engine_(owner) { lock(); }
    guard(const guard&) = delete;
    guard& operator=(const guard&) = delete;
    [[gnu::always_inline]] ~guard() {
      if (!owns_lock_) return;
      engine_.unlock_state_ == unlock_state::scheduled ? engine_.mutex_.unlock() : engine_.schedule_and_unlock();
    }

   private:
    friend engine;
    guard(engine& owner, std::adopt_lock_t /*tag*/) noexcept : engine_(owner), owns_lock_(true) {}
    [[gnu::always_inline]] void lock() noexcept {
      engine_.mutex_.lock();
      owns_lock_ = true;
    }
    void unlock() noexcept {
      owns_lock_ = false;
      engine_.unlock_in_pass();
    }

    engine& engine_;
    bool owns_lock_ = false;
  };

  engine(std::unique_ptr<reactor> event_loop, fabric_options options);
  ~engine() override;

  static std::shared_ptr<engine> from(const std::shared_ptr<fabric_core>& core) noexcept {
    return std::static_pointer_cast<engine>(core);
  }
  std::shared_ptr<engine> get_shared() { return from(shared_from_this()); }

  // These acquire the lock themselves.
  void open() override;
  void on_pass() override;
  void on_readable(watch_id id) override;
  void on_timer() override;
  void shutdown() noexcept override;
  void fail_operation(operation& op, status error) override;
  fabric_stats stats() override;

  /// Acquires the lock, and calls `general_path` unless `try_short_path` has been called and has returned true. Only
  /// tail calls surround the short path, so it saves no registers for them.
  [[gnu::always_inline]] void run_locked(auto try_short_path, auto general_path) {
    static_assert(noexcept(try_short_path()));
    if (!mutex_.try_lock_biased()) [[unlikely]] {
      return lock_and_run(general_path);
    }
    if (!try_short_path()) [[unlikely]] {
      return run_and_unlock(general_path);
    }
    unlock_state_ == unlock_state::scheduled ? mutex_.unlock_biased() : schedule_and_unlock();
  }

  // These are constant once the fabric is open, and need no lock.
  [[nodiscard]] const fabric_options& get_options() const noexcept { return options_; }
  [[nodiscard]] const ofi::port_filter& get_allowed_ports() const noexcept { return allowed_ports_; }
  /// In order of preference. Throws `failure` if there is none. Channels may use these only to bootstrap another
  /// transport.
  [[nodiscard]] const ofi::provider_candidates& get_connected_providers() const;
  /// Throws `failure` unless those providers may carry data, and not only bootstrap.
  void require_connected_provider() const;
  /// The provider of the RDM rails to which channels must migrate, or null.
  [[nodiscard]] const std::shared_ptr<const ofi::provider>& get_rail_provider() const noexcept {
    return rail_provider_;
  }
  /// Null if the fabric has none. Using them requires the lock.
  [[nodiscard]] tls::credentials* get_credentials() const noexcept { return credentials_.get(); }
  /// The socket provider for TLS handshakes, or null. Its endpoints have a domain of their own, without remote access.
  [[nodiscard]] const std::shared_ptr<const ofi::provider>& get_authentication_provider() const noexcept {
    return authentication_provider_;
  }
  /// Throws `failure` if the fabric has credentials, which `raw_type` cannot use.
  void require_no_credentials(const char* raw_type) const;
  [[nodiscard]] const ofi::job_key& get_job_key() const noexcept { return job_key_; }
  [[nodiscard]] bool requires_shared_memory() const noexcept { return options_.provider == "shm"; }
  [[nodiscard]] bool allows_shared_memory() const noexcept {
    return requires_shared_memory() || (options_.provider.empty() && options_.shared_memory);
  }
  /// How long an idle queue is still polled while other queues are busy.
  [[nodiscard]] clock::duration get_idle_queue_timeout() const noexcept {
    return std::max<clock::duration>(window_.get_length(), std::chrono::milliseconds(1));
  }

  /// Whether the event loop has been destroyed. Needs no lock.
  [[nodiscard]] bool is_stopped() const noexcept { return is_stopped_; }

  /// Whether an endpoint may use a domain that another endpoint is using.
  enum class domain_sharing { shared, exclusive };
  /// Returns the domain for an endpoint created from `entry`, opening it if necessary. Throws `failure`.
  domain& get_domain(const ofi::provider& provider, const fi_info& entry,
                     domain_sharing sharing = domain_sharing::shared);

  /// Adds a port that belongs to no domain to the result of `stats`.
  void add_port(std::function<port_stats()> get_stats) { other_ports_.push_back(std::move(get_stats)); }

  template <class Service>
  Service& use_service() {
    return services_.use_service<Service>(*this);
  }

  /// Counts `op` as pending work, which keeps the event loop running until its handler has been invoked.
  void start(operation& op) noexcept {
    WEFT_ASSERT(mutex_.is_locked());
    ++pending_work_;
    if (op.id != operation_id::none) [[unlikely]] {
      add_cancellable(op);
    }
  }
  /// As `start` and then `complete`, for an operation that has succeeded at once.
  void start_completed(operation& op) noexcept {
    work_started();
    make_ready(op);
  }
  /// Returns null if the operation has completed.
  [[nodiscard]] operation* find(operation_id id) noexcept { return index_.find(id); }
  /// As `find`. A terminal cancellation stops the operation's timeout, so that the result stays `operation_aborted`
  /// even if the operation ends after its deadline.
  [[nodiscard]] operation* find_for_cancellation(operation_id id, cancel_mode mode) noexcept;
  /// Unlinks a started operation and makes it ready. The poll loop invokes its handler later.
  void complete(operation& op, status result) noexcept {
    op.unlink();
    complete_unlinked(op, result);
  }
  void complete_unlinked(operation& op, status result) noexcept {
    WEFT_ASSERT(mutex_.is_locked());
    op.result = result;
    make_ready(op);
    if (op.id != operation_id::none) remove_cancellable(op);
  }
  void complete_all(list<operation>& operations, status result) noexcept {
    while (operation* op = operations.front()) complete(*op, result);
  }

  [[nodiscard]] bool has_handlers_ready() const noexcept { return !ready_.empty(); }
  /// A flag that is set while the poll loop polls and no handler is ready. If an operation completes then, the loop
  /// calls its `finish` before any other application code.
  [[nodiscard]] const bool& get_next_handler_flag() const noexcept { return is_next_handler_immediate_; }

  /// Counts an operation of `size` bytes that completes without a handler. Returns false if such operations have kept
  /// the event loop for a time slice, until the next pass.
  [[nodiscard]] bool allow_immediate_operation(std::size_t size) {
    immediate_budget_ -= immediate_operation_cost + static_cast<std::ptrdiff_t>(size);
    return immediate_budget_ > 0 || renew_immediate_budget();
  }
  /// For such an operation whose size was not known before.
  void count_immediate_bytes(std::size_t size) noexcept { immediate_budget_ -= static_cast<std::ptrdiff_t>(size); }

  /// Between these calls the event loop keeps running, as it does for a pending operation.
  void work_started() noexcept { ++pending_work_; }
  void work_finished() noexcept {
    WEFT_ASSERT(pending_work_ > 0);
    --pending_work_;
  }

  void defer(task& deferred) noexcept {
    if (!deferred.is_linked()) tasks_.append(deferred);
  }

  /// As `defer`, but runs after the ready handlers. For work that must not delay a response.
  void defer_after_handlers(task& deferred) noexcept {
    if (!deferred.is_linked()) post_handler_tasks_.append(deferred);
  }

  /// For work that thousands of objects may request at once, such as closing. Each pass runs a bounded number of these
  /// tasks, in order.
  void defer_throttled(task& deferred) noexcept { throttled_tasks_.push_back(deferred); }

  /// Has `object` closed at shutdown. Throws `failure` if the event loop has been destroyed.
  void register_closable(closable& object);

  /// Drops a reference once the lock has been released.
  void destroy_unlocked(std::shared_ptr<void> object) {
    destroy_unlocked_.push_back(std::move(object));
    unlock_state_ = unlock_state::needs_cleanup;
  }
  /// Destroys a library object under the lock, after the current call stack has unwound.
  void destroy_later(std::shared_ptr<void> object) {
    destroy_later_.push_back(std::move(object));
    unlock_state_ = unlock_state::needs_cleanup;
  }

  void log(log_level level, std::string text);

  /// Runs `function` in this engine's event loop, under its lock. Callable from any thread, with any lock held or none.
  /// If the event loop has been destroyed, returns false and destroys `function`, under any lock that the caller holds.
  bool post(std::move_only_function<void()> function);
  /// Runs `function` as a throttled task. It is dropped if the event loop is destroyed first.
  void run_throttled(std::function<void()> function);

  /// Runs `lookup` on another thread, and then the function that it returns as a throttled task. The engine may be
  /// destroyed while `lookup` runs. Throws `failure`.
  void start_lookup(lookup_function lookup, lookup_kind kind = lookup_kind::provider);

 private:
  friend timer;
  friend wait_source;

  /// Whether a thread may enter the poll loop.
  ///
  ///     idle    -> polling   a pass begins, or resumes after a handler
  ///     polling -> idle      the pass ends, or releases the lock to invoke a handler
  ///     idle    -> stopped   `shutdown`; final
  ///
  /// A pass that does not find `idle` when it begins or resumes returns, and leaves the work to the polling thread.
  enum class loop_state : std::uint8_t { idle, polling, stopped };

  /// What must be done when the lock is released.
  ///
  ///     unscheduled   -> scheduled       `prepare_for_handler`
  ///     scheduled     -> unscheduled     a posted pass begins, or the work guard is released
  ///     any           -> needs_cleanup   `destroy_unlocked`, `destroy_later` or `shutdown`
  ///     needs_cleanup -> unscheduled     nothing is left to destroy, unless the engine is stopped
  enum class unlock_state : std::uint8_t {
    scheduled,      ///< Nothing: a pass is posted and the work guard is held. The usual state in a handler.
    unscheduled,    ///< Post a pass and acquire the work guard, if there is work.
    needs_cleanup,  ///< As `unscheduled`, and destroy the queued objects.
  };

  enum class poll_result { idle, busy, preempted };
  enum class handlers_result { resume, yield, preempted };

  [[nodiscard]] bool uses_bootstrap_only() const noexcept { return requires_shared_memory() || rail_provider_; }

  /// The fixed cost of an operation, in bytes of copying.
  static constexpr std::ptrdiff_t immediate_operation_cost = 1024;
  static constexpr std::ptrdiff_t min_immediate_budget = 4 * immediate_operation_cost;

  void make_ready(operation& op) noexcept {
    ready_.append(op);
    is_next_handler_immediate_ = false;
  }
  // Not inline, to keep the data path small: only operations with a cancellation slot or a timeout have an id.
  [[gnu::noinline]] void add_cancellable(operation& op) noexcept;
  [[gnu::noinline]] void remove_cancellable(operation& op) noexcept;
  [[gnu::noinline]] bool renew_immediate_budget();
  [[gnu::noinline]] void lock_and_run(auto action) {
    mutex_.lock();
    run_and_unlock(action);
  }
  [[gnu::noinline]] void run_and_unlock(auto action) {
    const guard lock(*this, std::adopt_lock);
    action();
  }
  void run_pass(guard& lock);
  poll_result poll_time_slice(guard& lock);
  void expire_timers();
  void run_throttled_tasks();
  void run_next_function();
  void poll_event_queues(bool poll_all);
  void suspend_idle_queues();
  inline void run_deferred_tasks();
  inline bool poll_completion_queues();
  [[gnu::noinline]] bool poll_queue_round();
  /// Returns false if the pass must end, because another thread is dispatching a handler.
  [[gnu::noinline]] bool prepare_for_handler(guard& lock);
  inline handlers_result run_handlers(guard& lock, clock::time_point deadline, reactor::exception_source exceptions);
  /// Both release the lock, and acquire it again unless they throw.
  inline void call_handler(operation& op, reactor::exception_source exceptions);
  [[gnu::noinline]] void call_handler_slow_path(operation& op, reactor::exception_source exceptions);
  [[gnu::noinline]] void relock_slow_path() noexcept;
  [[gnu::noinline]] void yield_lock(guard& lock);
  bool try_sleep();
  void schedule_next_pass(bool immediately);
  void post_pass() {
    if (passes_posted_ > 0) return;
    get_reactor().post_pass();
    ++passes_posted_;
  }
  [[gnu::noinline]] void post_passes_for_ready();
  void set_work_guard(bool enabled) noexcept;
  [[nodiscard]] bool has_work() const noexcept;
  [[nodiscard]] bool needs_earlier_timer() const noexcept;
  void schedule_and_unlock() noexcept;
  void clean_up_and_unlock() noexcept;
  /// Releases the lock without scheduling, which the current pass does itself.
  void unlock_in_pass() noexcept {
    check_invariants();
    unlock_state_ == unlock_state::needs_cleanup ? clean_up_and_unlock() : mutex_.unlock();
  }
  void mark_unscheduled() noexcept {
    if (unlock_state_ == unlock_state::scheduled) unlock_state_ = unlock_state::unscheduled;
  }
  void check_invariants() const noexcept {
    WEFT_ASSERT(is_stopped_ == (loop_state_ == loop_state::stopped));
    WEFT_ASSERT(unlock_state_ != unlock_state::scheduled || (passes_posted_ > 0 && has_work_guard_));
    WEFT_ASSERT(unlock_state_ == unlock_state::needs_cleanup ||
                (destroy_later_.empty() && destroy_unlocked_.empty() && !is_stopped_));
  }

  fabric_options options_;
  ofi::provider_candidates providers_;
  std::shared_ptr<const ofi::provider> rail_provider_;
  std::unique_ptr<tls::credentials> credentials_;
  std::shared_ptr<const ofi::provider> authentication_provider_;
  ofi::job_key job_key_;
  ofi::port_filter allowed_ports_;
  std::optional<failure> connected_provider_error_;

  fabric_mutex mutex_;

  operation_index index_;
  list<operation> ready_;
  list<task, task> tasks_;
  list<task, task> post_handler_tasks_;
  list<task, task> throttled_tasks_;
  list<closable, closable> closables_;
  list<wait_source, wait_source> active_completion_queues_;
  list<wait_source, wait_source> active_event_queues_;
  std::unordered_map<watch_id, wait_source*> sources_;
  boost::intrusive::multiset<timer, boost::intrusive::constant_time_size<false>> timers_;
  timeout_queue timeouts_{*this};
  std::uint64_t last_source_id_ = 0;

  coarse_clock time_;
  poll_window window_;
  clock::time_point last_handler_time_;
  clock::time_point last_event_poll_time_;
  clock::time_point last_completion_poll_time_;
  std::optional<clock::time_point> timer_deadline_;
  std::size_t pending_work_ = 0;
  // The cost that immediate operations may have before the clock is read, and its latest value.
  std::ptrdiff_t immediate_budget_ = min_immediate_budget;
  std::ptrdiff_t immediate_stride_ = min_immediate_budget;
  std::optional<clock::time_point> immediate_deadline_;  // Reset by each pass.
  std::uint64_t wakeups_ = 0;
  unsigned passes_posted_ = 0;

  loop_state loop_state_ = loop_state::idle;
  unlock_state unlock_state_ = unlock_state::unscheduled;
  bool is_next_handler_immediate_ = false;
  std::atomic<bool> is_stopped_ = false;      // A copy of `loop_state::stopped`, for readers without the lock.
  bool has_work_guard_ = false;               // Whether the event loop counts this engine as outstanding work.
  bool is_multithreaded_ = false;             // Set permanently once two passes have overlapped.
  std::atomic<bool> is_dispatching_ = false;  // Owned by `dispatch_guard`, which clears it without the lock.

  // Members are destroyed in reverse order, and each of these may use those above it.
  std::multimap<std::tuple<std::string, fi_ep_type, std::string>, std::unique_ptr<domain>> domains_;
  service_registry<engine> services_;
  std::vector<std::function<port_stats()>> other_ports_;
  std::vector<std::shared_ptr<void>> destroy_later_;
  std::vector<std::shared_ptr<void>> destroy_unlocked_;
  std::deque<std::function<void()>> throttled_functions_;
  task next_function_{[this] { run_next_function(); }};
};

}  // namespace weft::detail
