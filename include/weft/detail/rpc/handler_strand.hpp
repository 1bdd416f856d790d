// The executor of a server's handler: a strand that the handler's connection can pause.

#pragma once

#include <weft/detail/asio_reactor.hpp>
#include <weft/detail/core/rpc_core.hpp>

#include <boost/asio/dispatch.hpp>
#include <boost/asio/execution.hpp>
#include <boost/asio/post.hpp>
#include <boost/smart_ptr/intrusive_ptr.hpp>

#include <pthread.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <utility>

namespace weft::detail::calls {

/// The Asio executor of a `handler_strand`. It fits the two pointers that `any_io_executor` stores without allocating.
template <class Strand>
class handler_executor {
  using blocking = asio::execution::blocking_t;
  using outstanding_work = asio::execution::outstanding_work_t;

 public:
  explicit handler_executor(boost::intrusive_ptr<Strand> strand, bool may_block = true,
                            bool tracks_work = false) noexcept
      : strand_(std::move(strand)), may_block_(may_block), tracks_work_(tracks_work) {
    if (tracks_work_ && strand_) strand_->get_context().get_executor().on_work_started();
  }
  handler_executor(const handler_executor& other) noexcept
      : handler_executor(other.strand_, other.may_block_, other.tracks_work_) {}
  handler_executor(handler_executor&& other) noexcept = default;
  handler_executor& operator=(handler_executor other) noexcept {
    strand_.swap(other.strand_);
    may_block_ = other.may_block_;
    std::swap(tracks_work_, other.tracks_work_);
    return *this;
  }
  ~handler_executor() {
    if (tracks_work_ && strand_) strand_->get_context().get_executor().on_work_finished();
  }

  bool operator==(const handler_executor& other) const noexcept = default;
  [[nodiscard]] Strand* get_strand() const noexcept { return strand_.get(); }

  template <class Function>
  void execute(Function function) const {
    if (may_block_ && strand_->is_running_in_this_thread()) return function();
    strand_->enqueue(std::move(function), may_block_);
  }

  [[nodiscard]] asio::io_context& query(asio::execution::context_t /*property*/) const noexcept {
    return strand_->get_context();
  }
  [[nodiscard]] blocking query(blocking /*property*/) const noexcept {
    return may_block_ ? blocking(blocking::possibly_t()) : blocking(blocking::never_t());
  }
  [[nodiscard]] outstanding_work query(outstanding_work /*property*/) const noexcept {
    return tracks_work_ ? outstanding_work(outstanding_work::tracked_t())
                        : outstanding_work(outstanding_work::untracked_t());
  }

  [[nodiscard]] handler_executor require(blocking::possibly_t /*property*/) const noexcept {
    return handler_executor(strand_, true, tracks_work_);
  }
  [[nodiscard]] handler_executor require(blocking::never_t /*property*/) const noexcept {
    return handler_executor(strand_, false, tracks_work_);
  }
  [[nodiscard]] handler_executor require(outstanding_work::tracked_t /*property*/) const noexcept {
    return handler_executor(strand_, may_block_, strand_->can_track_work());
  }
  [[nodiscard]] handler_executor require(outstanding_work::untracked_t /*property*/) const noexcept {
    return handler_executor(strand_, may_block_, false);
  }

 private:
  boost::intrusive_ptr<Strand> strand_;
  bool may_block_;
  bool tracks_work_;
};

/// Runs a call's handler, its children and its cancellation on the fabric's executor, in order and never concurrently.
/// Before each function, the call's connection may pause it. Without a call it is an ordinary strand.
///
/// Only the strand's *holder* may run a function. That is its creator, until it calls `release`, and then a `runner`
/// whenever a function is queued.
///
/// `Executor` is always `any_io_executor`. It is a template parameter so that only translation units with a handler
/// instantiate the Asio operations.
template <class Executor>
class handler_strand final {
 public:
  using pointer = boost::intrusive_ptr<handler_strand>;
  using function_type = std::move_only_function<void()>;

  static pointer make(const fabric_core& fabric) { return {new handler_strand(fabric), false}; }
  static void* operator new(std::size_t size) { return allocate_node(size); }
  static void operator delete(void* memory, std::size_t size) noexcept { free_node(memory, size); }

  /// If `may_block`, `function` may run before this returns.
  void enqueue(function_type function, bool may_block) {
    {
      const std::lock_guard lock(mutex_);
      functions_.push_back(std::move(function));
      if (state_.exchange(state::has_functions, std::memory_order_acq_rel) != state::free) return;
    }
    start_runner(may_block);
  }

  /// Whether `dispatch_from_loop` may be called from the event loop of `fabric`.
  [[nodiscard]] bool runs_in_loop_of(const fabric_core& fabric) const noexcept {
    return asio_reactor::from_core(fabric).is_loop_executor(fabric_executor_);
  }

  /// As `enqueue`, but if the strand is free, `function` runs without a queue and without the fabric's executor.
  template <class Function>
  void dispatch_from_loop(Function function) {
    const pointer self(this);
    state expected = state::free;
    if (!state_.compare_exchange_strong(expected, state::held, std::memory_order_acquire))
      return enqueue(std::move(function), true);
    if (call_ && call_->host->may_pause_handlers()) return release_to(std::move(function));
    run_inline(std::move(function));
    if (keep_if_needed()) start_runner(false);
  }

  [[nodiscard]] bool is_running_in_this_thread() const noexcept {
    return running_thread_.load(std::memory_order_relaxed) == ::pthread_self();
  }
  [[nodiscard]] asio::io_context& get_context() const noexcept { return context_; }
  [[nodiscard]] bool can_track_work() const noexcept { return can_track_work_; }

  [[nodiscard]] std::size_t get_reference_count() const noexcept {
    return reference_count_.load(std::memory_order_acquire);
  }
  /// Makes the caller the holder. Requires that it controls all references, so that no runner exists.
  void acquire() noexcept { state_.store(state::held, std::memory_order_relaxed); }

  // These are for the holder.
  /// `call` may be null, and must stay valid until it is replaced.
  void set_call(const served_call* call) noexcept { call_ = call; }
  /// Until this call, no executor of the strand counts as outstanding work.
  void enable_work_tracking() noexcept { can_track_work_ = true; }
  [[nodiscard]] bool has_functions() const noexcept {
    return state_.load(std::memory_order_relaxed) == state::has_functions;
  }

  /// Calls `function` on the strand. If it throws, releases the strand.
  template <class Function>
  void run_inline(Function function) {
    running_thread_.store(::pthread_self(), std::memory_order_relaxed);
    try {
      function();
    } catch (...) {
      running_thread_.store({}, std::memory_order_relaxed);
      release();
      throw;
    }
    running_thread_.store({}, std::memory_order_relaxed);
  }

  void release() {
    const pointer self(this);  // Another thread may drop the other references as soon as the strand is free.
    if (keep_if_needed()) start_runner(false);
  }

  /// Releases the strand, and runs `function` before all queued ones, possibly before this returns.
  void release_to(function_type function) {
    {
      const std::lock_guard lock(mutex_);
      functions_.push_front(std::move(function));
      state_.store(state::has_functions, std::memory_order_relaxed);
    }
    start_runner(true);
  }

 private:
  enum class state : std::uint8_t { free, held, has_functions };
  using function_list = std::list<function_type, node_allocator<function_type>>;

  // If the `io_context` destroys it, it destroys the queued functions, which may own the strand.
  class runner {
   public:
    explicit runner(pointer strand) noexcept : strand_(std::move(strand)) {}
    runner(runner&& other) noexcept = default;
    runner& operator=(runner&&) = delete;
    ~runner() {
      if (strand_) strand_->discard_functions();
    }

    void operator()() { pointer(std::move(strand_))->run_next_function(); }

   private:
    pointer strand_;
  };

  // Replaces the runner while the strand is paused. The connection completes it to resume the strand.
  struct resumption final : operation {
    resumption() noexcept {
      finish = [](operation& op, completion_action action) {
        const pointer strand = std::move(static_cast<resumption&>(op).strand);
        action == completion_action::destroy ? strand->discard_functions() : strand->start_runner(true);
      };
    }

    pointer strand;
  };

  explicit handler_strand(const fabric_core& fabric)
      : fabric_executor_(asio_reactor::from_core(fabric).get_executor()),
        posting_executor_(asio::require(fabric_executor_, asio::execution::blocking.never)),
        context_(static_cast<asio::io_context&>(asio::query(fabric_executor_, asio::execution::context))) {}

  friend void intrusive_ptr_add_ref(handler_strand* strand) noexcept {
    strand->reference_count_.fetch_add(1, std::memory_order_relaxed);
  }
  friend void intrusive_ptr_release(handler_strand* strand) noexcept {
    if (strand->reference_count_.fetch_sub(1, std::memory_order_acq_rel) == 1) strand->destroy();
  }
  [[gnu::noinline]] void destroy() noexcept { delete this; }

  void start_runner(bool may_block) { (may_block ? fabric_executor_ : posting_executor_).execute(runner(this)); }

  void run_next_function() {
    if (call_ && call_->host->may_pause_handlers() && try_pause()) return;
    run_inline([this] { pop_function()(); });
    if (keep_if_needed()) start_runner(false);
  }

  bool try_pause() {
    // Another thread may resume the strand, and end the call, before `try_pause_handler` returns.
    const std::shared_ptr<call_host> host = call_->host->get_shared_ptr();
    resumption_.strand = this;
    if (host->try_pause_handler(call_->id, resumption_)) return true;
    resumption_.strand.reset();
    return false;
  }

  function_type pop_function() {
    const std::lock_guard lock(mutex_);
    function_type function = std::move(functions_.front());
    functions_.pop_front();
    if (functions_.empty()) state_.store(state::held, std::memory_order_relaxed);
    return function;
  }

  // Releases the strand and returns false, unless a function is queued.
  bool keep_if_needed() noexcept {
    state expected = state::held;
    return !state_.compare_exchange_strong(expected, state::free, std::memory_order_acq_rel) &&
           expected == state::has_functions;
  }

  void discard_functions() noexcept {
    function_list discarded_functions;  // Destroyed without the lock, because a destructor may enqueue a function.
    const std::lock_guard lock(mutex_);
    discarded_functions.swap(functions_);
    state_.store(state::free, std::memory_order_release);
  }

  const Executor fabric_executor_;
  const Executor posting_executor_;
  asio::io_context& context_;
  std::atomic<std::size_t> reference_count_ = 1;
  bool can_track_work_ = false;

  // Only the holder uses these.
  const served_call* call_ = nullptr;
  resumption resumption_;

  std::mutex mutex_;
  function_list functions_;
  std::atomic<state> state_ = state::held;  // Enters and leaves `has_functions` only under the mutex.
  std::atomic<pthread_t> running_thread_{};
};

}  // namespace weft::detail::calls
