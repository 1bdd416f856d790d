#pragma once

#include <weft/detail/node_allocator.hpp>

#include <boost/asio/bind_executor.hpp>
#include <boost/asio/execution_context.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/intrusive/set.hpp>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <new>
#include <optional>
#include <utility>

namespace weft::detail {

namespace asio = boost::asio;

/// An entry of a `timeout_scheduler`.
class scheduled_timeout
    : public boost::intrusive::set_base_hook<boost::intrusive::link_mode<boost::intrusive::safe_link>> {
 public:
  using clock = std::chrono::steady_clock;

  [[nodiscard]] clock::time_point expiry() const noexcept { return expiry_; }
  bool operator<(const scheduled_timeout& other) const noexcept { return expiry_ < other.expiry_; }

  /// Called under the scheduler's lock, so it must run no handler.
  virtual void post_expiry() = 0;

 protected:
  explicit scheduled_timeout(clock::duration timeout) noexcept
      : expiry_(timeout == clock::duration::max() ? clock::time_point::max() : clock::now() + timeout) {}
  ~scheduled_timeout() = default;

 private:
  const clock::time_point expiry_;
};

/// The pending timeouts of one execution context. Most never expire, and setting a timer costs a system call. So they
/// share one timer, which is moved only to an earlier time.
///
/// It is a template so that only translation units that need the timer instantiate its Asio operations.
template <class Timer>
class timeout_scheduler : public std::enable_shared_from_this<timeout_scheduler<Timer>> {
  using clock = scheduled_timeout::clock;
  using executor_type = Timer::executor_type;

 public:
  /// The result may outlive the context of `executor`.
  static std::shared_ptr<timeout_scheduler> get_instance(const executor_type& executor) {
    // `use_service` locks the context and searches its services.
    static constinit thread_local cached_service cache;
    asio::execution_context& context = asio::query(executor, asio::execution::context);
    const std::uint64_t generation = service::generation.load(std::memory_order_relaxed);
    if (cache.context != &context || cache.generation != generation) [[unlikely]] {
      cache = {&context, generation, &asio::use_service<service>(context)};
    }
    return cache.instance->scheduler;
  }

  /// Keeps the context running until `timeout` expires or is removed. `executor` must belong to that context.
  void add_timeout(scheduled_timeout& timeout, const executor_type& executor) {
    const std::lock_guard lock(mutex_);
    if (is_shut_down_) return;
    if (!timer_ || timeout.expiry() < timer_expiry_) [[unlikely]] {
      start_timer(timeout.expiry(), executor);
    }
    timeouts_.insert(timeouts_.end(), timeout);
  }

  /// Afterwards, `timeout.post_expiry` is not called.
  void remove_timeout(scheduled_timeout& timeout) noexcept {
    const std::lock_guard lock(mutex_);
    if (timeout.is_linked()) timeouts_.erase(timeouts_.iterator_to(timeout));
    if (!is_idle_check_posted_ && timeouts_.empty() && timer_) post_idle_check();
  }

 private:
  struct service final : asio::execution_context::service {
    static inline asio::execution_context::id id;
    /// Invalidates every `cached_service` when a context is destroyed, because a new one may have the same address.
    static inline std::atomic<std::uint64_t> generation = 0;

    explicit service(asio::execution_context& context) : asio::execution_context::service(context) {}
    ~service() override { ++generation; }

    void shutdown() override {
      const std::lock_guard lock(scheduler->mutex_);
      scheduler->is_shut_down_ = true;
      scheduler->timer_.reset();
    }

    const std::shared_ptr<timeout_scheduler> scheduler = std::make_shared<timeout_scheduler>();
  };

  struct cached_service {
    const asio::execution_context* context = nullptr;
    std::uint64_t generation = 0;
    const service* instance = nullptr;
  };

  // The timer has the executor of one operation. If that is a strand, it must not delay the other operations' timeouts.
  struct direct_executor {
    void execute(auto function) const { std::move(function)(); }
    bool operator==(const direct_executor&) const = default;
  };

  [[gnu::noinline]] void start_timer(clock::time_point expiry, const executor_type& executor) {
    if (!timer_) timer_.emplace(executor);
    wait_until(expiry);
  }

  void wait_until(clock::time_point expiry) {
    timer_expiry_ = clock::time_point::max();  // In case the wait cannot be allocated.
    timer_->expires_at(expiry);
    auto on_expiry = [self = this->shared_from_this()](boost::system::error_code ec) {
      if (!ec) self->on_timer();
    };
    timer_->async_wait(asio::bind_executor(direct_executor(), with_node_allocator{std::move(on_expiry)}));
    timer_expiry_ = expiry;
  }

  void on_timer() {
    const std::lock_guard lock(mutex_);
    if (!timer_) return;
    for (const auto now = clock::now(); !timeouts_.empty() && timeouts_.begin()->expiry() <= now;) {
      timeouts_.begin()->post_expiry();
      timeouts_.erase(timeouts_.begin());
    }
    timeouts_.empty() ? timer_.reset() : wait_until(timeouts_.begin()->expiry());
  }

  // An idle timer would keep the context running. A handler usually starts the next operation, which reuses the timer.
  [[gnu::noinline]] void post_idle_check() noexcept try {
    asio::post(timer_->get_executor(),
               with_node_allocator{[self = this->shared_from_this()] { self->stop_timer_if_idle(); }});
    is_idle_check_posted_ = true;
  } catch (const std::bad_alloc&) {
    timer_.reset();
  }

  void stop_timer_if_idle() noexcept {
    const std::lock_guard lock(mutex_);
    is_idle_check_posted_ = false;
    if (timeouts_.empty()) timer_.reset();
  }

  std::mutex mutex_;
  boost::intrusive::multiset<scheduled_timeout, boost::intrusive::constant_time_size<false>> timeouts_;
  std::optional<Timer> timer_;  // Waits for `timer_expiry_`, which is no later than the first of `timeouts_`.
  clock::time_point timer_expiry_;
  bool is_idle_check_posted_ = false;
  bool is_shut_down_ = false;
};

}  // namespace weft::detail
