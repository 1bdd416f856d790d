#pragma once

#include <weft/detail/node_allocator.hpp>
#include <weft/detail/timeout_scheduler.hpp>

#include <boost/asio/any_io_executor.hpp>
#include <boost/asio/cancellation_signal.hpp>
#include <boost/asio/dispatch.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>

#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <optional>
#include <type_traits>
#include <utility>

namespace weft::detail {

/// The state shared by an operation and its timeout timer.
///
/// A cancellation slot is not thread-safe, and a composed operation reassigns its slot at every step. A cancellation
/// that arrives during a step is therefore deferred until the step ends, and a step waits for a cancellation in
/// progress. Until the first cancellation, steps are only counted, and take no lock.
class timeout_state : public scheduled_timeout {
 public:
  /// Marks a step of the operation as running, for the guard's lifetime.
  class step_guard {
   public:
    explicit step_guard(timeout_state& state) : state_(state) {
      if (state_.add_step()) [[unlikely]] {
        const std::lock_guard lock(state_.mutex_);
      }
    }
    /// Adopts the step that initiates the operation, which begins when `state` is constructed.
    step_guard(timeout_state& state, std::adopt_lock_t /*tag*/) noexcept : state_(state) {}
    step_guard(const step_guard&) = delete;
    step_guard& operator=(const step_guard&) = delete;
    ~step_guard() {
      if ((state_.steps_.fetch_sub(step_unit) & needs_lock_flag) != 0) [[unlikely]] {
        state_.cancel(asio::cancellation_type::none);
      }
    }

   private:
    timeout_state& state_;
  };

  explicit timeout_state(clock::duration timeout) noexcept : scheduled_timeout(timeout) {}
  timeout_state(const timeout_state&) = delete;
  timeout_state& operator=(const timeout_state&) = delete;

  [[nodiscard]] asio::cancellation_slot slot() noexcept { return signal_.slot(); }

  /// Emits `type`, and any deferred cancellation, as soon as no step is running.
  [[gnu::noinline]] void cancel(asio::cancellation_type type) {
    const std::lock_guard lock(mutex_);
    require_lock();
    if ((type & asio::cancellation_type::terminal) != asio::cancellation_type::none) cancelled_by_caller_ = true;
    pending_cancellation_ |= type;
    if (steps_ != needs_lock_flag || pending_cancellation_ == asio::cancellation_type::none) return;
    const step_guard guard(*this);
    signal_.emit(std::exchange(pending_cancellation_, asio::cancellation_type::none));
  }

 protected:
  ~timeout_state() = default;

  /// Returns whether `require_lock` has been called.
  bool add_step() noexcept { return (steps_.fetch_add(step_unit) & needs_lock_flag) != 0; }
  /// Makes every later step synchronize with `mutex_`.
  void require_lock() noexcept { steps_ |= needs_lock_flag; }

  void expire() {
    const std::lock_guard lock(mutex_);
    expired_ = !cancelled_by_caller_;
    cancel(asio::cancellation_type::terminal);
  }

  std::recursive_mutex mutex_;  // Recursive, because a cancelled operation may complete inline.
  bool expired_ = false;

 private:
  static constexpr unsigned needs_lock_flag = 1;
  static constexpr unsigned step_unit = 2;

  bool cancelled_by_caller_ = false;
  asio::cancellation_type pending_cancellation_ = asio::cancellation_type::none;
  std::atomic<unsigned> steps_ = step_unit;  // `step_unit` for each running step, and `needs_lock_flag`.
  asio::cancellation_signal signal_;
};

/// Emits the cancellation on the handler's executor, which may be a strand that protects the I/O object. It owns itself
/// until `finish`, so that a handler, which is moved often, needs only a plain pointer.
template <class Executor>
class timeout_timer final : public timeout_state {
  // Dependent, to defer the instantiation of the scheduler.
  using scheduler = timeout_scheduler<std::conditional_t<true, asio::steady_timer, Executor>>;

 public:
  /// `get_timer_executor()` returns the operation's executor, which is also the default for that of `handler`.
  timeout_timer(const auto& handler, const auto& get_timer_executor, clock::duration timeout)
      : timeout_state(timeout), executors_(std::in_place, handler, get_timer_executor) {}

  /// Must be called within the step that initiates the operation. An earlier expiry would find the slot empty.
  void start(const std::shared_ptr<timeout_timer>& self) {
    scheduler_ = scheduler::get_instance(executors_->timer);
    self_ = self;
    try {
      scheduler_->add_timeout(*this, executors_->timer);
    } catch (...) {
      self_.reset();
      throw;
    }
  }

  // These two require that `finish` has not been called.
  [[nodiscard]] const Executor& get_handler_executor() const noexcept { return executors_->handler; }
  [[nodiscard]] const std::shared_ptr<timeout_timer>& get_shared_ptr() const noexcept { return self_; }

  struct finish_result {
    std::shared_ptr<timeout_timer> owner;  ///< The handler may be running inside the state's cancellation signal.
    bool has_expired;                      ///< Whether the timer has cancelled the operation.
  };

  /// Stops the timer. Call it exactly once, when the operation completes or is destroyed.
  finish_result finish() noexcept {
    scheduler_->remove_timeout(*this);
    std::unique_lock lock(mutex_, std::defer_lock);
    if (add_step()) lock.lock();  // This step never ends, so nothing more is emitted.
    executors_.reset();           // The handler's context may be destroyed as soon as the handler has run.
    return {std::move(self_), expired_};
  }

 private:
  struct executor_pair {
    executor_pair(const auto& completion_handler, const auto& get_timer_executor)
        : timer(get_timer_executor()), handler(asio::get_associated_executor(completion_handler, timer)) {}

    asio::any_io_executor timer;
    Executor handler;
  };

  // The handler's executor need not support `post`.
  void post_expiry() override {
    require_lock();
    asio::post(executors_->timer, with_node_allocator{[self = self_] {
                 const std::lock_guard lock(self->mutex_);
                 if (!self->executors_) return;
                 asio::dispatch(Executor(self->executors_->handler), with_node_allocator{[self] { self->expire(); }});
               }});
  }

  std::optional<executor_pair> executors_;
  std::shared_ptr<scheduler> scheduler_;
  std::shared_ptr<timeout_timer> self_;
};

/// Wraps the handler's executor, and runs each function inside a `step_guard`.
template <class Inner>
class stepping_executor {
 public:
  // Takes a reference, because moving a type-erased executor costs almost as much as copying it
  stepping_executor(const Inner& inner, std::shared_ptr<timeout_state> state) noexcept
      : inner_(inner), state_(std::move(state)) {}

  template <class Function>
  void execute(Function&& function) const {
    inner_.execute([state = state_, function = std::forward<Function>(function)]() mutable {
      const timeout_state::step_guard guard(*state);
      std::move(function)();
    });
  }

  template <class Property>
    requires asio::can_query_v<const Inner&, const Property&>
  [[nodiscard]] decltype(auto) query(const Property& property) const noexcept {
    return asio::query(inner_, property);
  }

  template <class Property>
    requires asio::can_require_v<const Inner&, const Property&>
  [[nodiscard]] auto require(const Property& property) const {
    return rewrap(asio::require(inner_, property));
  }

  template <class Property>
    requires asio::can_prefer_v<const Inner&, const Property&>
  [[nodiscard]] auto prefer(const Property& property) const {
    return rewrap(asio::prefer(inner_, property));
  }

  [[nodiscard]] std::chrono::steady_clock::time_point expiry() const noexcept { return state_->expiry(); }

  /// For a caller that is already on the inner executor, and runs the step itself. The guard must not outlive `*this`.
  [[nodiscard]] const Inner& get_inner() const noexcept { return inner_; }
  [[nodiscard]] timeout_state::step_guard begin_step() const { return timeout_state::step_guard(*state_); }

  bool operator==(const stepping_executor& other) const noexcept {
    return inner_ == other.inner_ && state_ == other.state_;
  }

 private:
  template <class Other>
  [[nodiscard]] stepping_executor<Other> rewrap(const Other& other) const {
    return {other, state_};
  }

  Inner inner_;
  std::shared_ptr<timeout_state> state_;
};

}  // namespace weft::detail
