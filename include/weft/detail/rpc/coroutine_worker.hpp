// A long-lived coroutine with its strand, which runs one call of a method after another.

#pragma once

#include <weft/detail/rpc/handler_strand.hpp>
#include <weft/detail/rpc/suspended_coroutine.hpp>

#include <boost/asio/awaitable.hpp>
#include <boost/asio/bind_cancellation_slot.hpp>
#include <boost/asio/cancellation_signal.hpp>
#include <boost/asio/cancellation_state.hpp>
#include <boost/asio/co_spawn.hpp>
#include <boost/asio/deferred.hpp>

#include <exception>
#include <memory>
#include <utility>

namespace weft::detail::calls {

/// The library owns the worker from before `start` until the reply, which is therefore the last use of its members.
/// They are accessed only on the strand.
template <class Executor>
class coroutine_worker final : public handler_worker, public std::enable_shared_from_this<coroutine_worker<Executor>> {
  using strand = handler_strand<Executor>;

  struct call_finisher {
    void operator()(coroutine_worker* worker) const noexcept { worker->finish_call(); }
  };

 public:
  /// Enables terminal cancellation. Asio destroys it when a handler resets its cancellation state.
  struct cancellation_filter : asio::enable_terminal_cancellation {
    explicit cancellation_filter(coroutine_worker& owner) noexcept : owner(&owner) {}
    cancellation_filter(const cancellation_filter&) = default;
    cancellation_filter& operator=(const cancellation_filter&) = delete;
    ~cancellation_filter() { owner->has_filter_ = false; }

    coroutine_worker* owner;
  };

  /// Sends the reply when it is reset, so a call also ends if its coroutine is destroyed.
  using call_guard = std::unique_ptr<coroutine_worker, call_finisher>;

  explicit coroutine_worker(const fabric_core& fabric)
      : strand_(strand::make(fabric)), uses_loop_executor_(asio_reactor::from_core(fabric).uses_loop_executor()) {}
  coroutine_worker(coroutine_worker&&) = delete;
  ~coroutine_worker() override {
    coroutine_.reset();
    if (holds_strand_) strand_->release();
  }

  /// Runs `coroutine` until its first `async_wait_for_call`. The work guards of `co_spawn` do not count, so an idle
  /// worker lets `run()` return. During a call, the library keeps the event loop running.
  void spawn(asio::awaitable<void, Executor> coroutine) {
    holds_strand_ = false;
    strand_->run_inline([&] {
      asio::co_spawn(Executor(handler_executor<strand>(strand_)), std::move(coroutine),
                     asio::bind_cancellation_slot(signal_.slot(), [](const std::exception_ptr& /*exception*/) {}));
    });
    holds_strand_ = true;
    strand_->enable_work_tracking();
    idle_reference_count_ = strand_->get_reference_count();
  }

  /// Suspends the coroutine, ends the call that `guard` holds, if any, and completes when `guard` holds the next call.
  auto async_wait_for_call(call_guard& guard) {
    const auto initiate = [this, &guard](auto handler) { this->suspend(guard, std::move(handler)); };
    return asio::async_initiate<const asio::deferred_t&, void()>(initiate, asio::deferred);
  }

  /// Whether the coroutine's cancellation state still has its `cancellation_filter`, and so needs no reset.
  [[nodiscard]] bool has_filter() const noexcept { return has_filter_; }
  void on_filter_installed() noexcept { has_filter_ = true; }

  [[nodiscard]] served_call& get_call() const noexcept { return *call_; }

  // Any further reference is a runner, or belongs to a child that has outlived its call.
  bool try_reserve() noexcept override {
    if (strand_->get_reference_count() != idle_reference_count_ || !coroutine_.has_handler()) return false;
    strand_->acquire();
    holds_strand_ = true;
    return true;
  }

  void start(served_call& call) override {
    call_ = &call;
    strand_->set_call(&call);
    holds_strand_ = false;
    uses_loop_executor_ ? run_first_step(call) : dispatch_first_step();
  }

  void cancel() override {
    auto emit_signal = [weak_self = this->weak_from_this()] {
      if (const auto self = weak_self.lock(); self && self->call_)
        self->signal_.emit(asio::cancellation_type::terminal);
    };
    strand_->enqueue(std::move(emit_signal), true);
  }

 private:
  // A handler that ends without suspending takes no mutex and no atomic read-modify-write: the worker keeps the strand.
  void run_first_step(served_call& call) {
    is_in_first_step_ = true;
    strand_->run_inline([this] {
      const std::unique_ptr<bool, flag_clearer> first_step(&is_in_first_step_);
      resume(call_guard(this));
    });
    if (call_) return strand_->release();
    holds_strand_ = strand_->get_reference_count() == idle_reference_count_ && !strand_->has_functions();
    if (!holds_strand_) strand_->release();
    call.host->reply(call);
  }

  [[gnu::noinline]] void dispatch_first_step() {
    strand_->release_to([this, guard = call_guard(this)]() mutable { resume(std::move(guard)); });
  }

  void resume(call_guard guard) {
    *coroutine_guard_ = std::move(guard);
    coroutine_.resume();
  }

  template <class Handler>
  void suspend(call_guard& guard, Handler handler) {
    if (!strand_->is_running_in_this_thread()) return suspend_on_strand(guard, std::move(handler));
    coroutine_.set_handler(std::move(handler));
    coroutine_guard_ = &guard;
    guard.reset();
  }

  // For a handler that has moved to another executor.
  template <class Handler>
  [[gnu::noinline]] void suspend_on_strand(call_guard& guard, Handler handler) {
    const typename strand::pointer target = strand_;
    target->enqueue([this, &guard, handler = std::move(handler)]() mutable { suspend(guard, std::move(handler)); },
                    false);
  }

  void finish_call() noexcept {
    served_call& call = *std::exchange(call_, nullptr);
    strand_->set_call(nullptr);
    if (!is_in_first_step_) call.host->reply(call);
  }

  struct flag_clearer {
    void operator()(bool* flag) const noexcept { *flag = false; }
  };

  const strand::pointer strand_;
  const bool uses_loop_executor_;
  bool has_filter_ = false;
  asio::cancellation_signal signal_;
  std::size_t idle_reference_count_ = 0;
  bool holds_strand_ = true;  // While it is idle or reserved.

  // Set while the coroutine waits for a call.
  suspended_coroutine coroutine_;
  call_guard* coroutine_guard_ = nullptr;

  served_call* call_ = nullptr;
  bool is_in_first_step_ = false;
};

}  // namespace weft::detail::calls
