#pragma once

#include <weft/detail/core/fabric_core.hpp>
#include <weft/detail/node_allocator.hpp>

#include <boost/asio/any_io_executor.hpp>
#include <boost/asio/detail/thread_context.hpp>
#include <boost/asio/detail/thread_info_base.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/basic_stream_descriptor.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>

#include <fcntl.h>
#include <unistd.h>

#include <memory>
#include <mutex>
#include <optional>
#include <typeinfo>
#include <utility>

namespace weft::detail {

namespace asio = boost::asio;

/// Registers the engine's descriptors and timer with an `io_context`.
///
/// It is a template so that only translation units that construct a `fabric` instantiate its Asio operations.
template <class Context>
class basic_asio_reactor final : public reactor {
  using loop_executor = Context::executor_type;
  using clock = std::chrono::steady_clock;

 public:
  basic_asio_reactor(Context& context, asio::any_io_executor executor)
      : loop_(context.get_executor()), executor_(std::move(executor)), timer_(loop_) {}

  /// For an executor without an `io_context`. Such a reactor can only deliver errors to handlers.
  explicit basic_asio_reactor(asio::any_io_executor executor)
      : loop_(get_idle_context().get_executor()), executor_(std::move(executor)), is_usable_(false) {}

  [[nodiscard]] bool is_usable() const noexcept override { return is_usable_; }

  static basic_asio_reactor& from_core(const fabric_core& core) noexcept {
    return static_cast<basic_asio_reactor&>(core.get_reactor());
  }

  void set_core(const std::shared_ptr<fabric_core>& core) noexcept { core_ = core; }

  /// Returns the executor that the fabric was constructed with, or null after its context has been destroyed.
  asio::any_io_executor get_executor() {
    const std::lock_guard lock(mutex_);
    return executor_;
  }

  /// Returns whether the poll loop may invoke a handler with `executor` inline.
  template <class Executor>
  [[nodiscard, gnu::always_inline]] bool is_loop_executor(const Executor& executor) const noexcept {
    if constexpr (std::is_same_v<Executor, loop_executor>) return executor == loop_;
    if constexpr (std::is_same_v<Executor, asio::any_io_executor>) {
      // `target` compares types through an indirect call. Equal function tables imply equal types.
      if constexpr (requires { executor.target_fns_; }) {
        if (executor.target_fns_ == loop_function_table_) [[likely]] {
          return *static_cast<const loop_executor*>(executor.target_) == loop_;
        }
      }
      return has_loop_target(executor);
    }
    return false;
  }

  /// Returns whether `is_loop_executor` holds for the fabric's executor.
  [[nodiscard]] bool uses_loop_executor() const noexcept { return uses_loop_executor_; }

  std::unique_ptr<watch> make_watch(int fd, watch_id id) override {
    auto new_watch = std::make_unique<descriptor_watch>(*this, id);
    return new_watch->assign_duplicate(fd) ? std::move(new_watch) : nullptr;
  }

  void set_timer(clock::time_point expiry) override {
    if (!timer_) return;
    timer_->expires_at(expiry);
    wait_without_work([this](auto handler) { timer_->async_wait(std::move(handler)); },
                      [](fabric_core& core) { core.on_timer(); });
  }

  void post_pass() override {
    auto core = core_.lock();
    if (!core) return;
    with_node_allocator pass{[core = std::move(core)] { core->on_pass(); }};
    if (is_usable_) return asio::post(loop_, std::move(pass));
    if (const auto fallback_executor = get_executor()) asio::post(fallback_executor, std::move(pass));
  }

  bool post(std::move_only_function<void()> function) override {
    const std::lock_guard lock(mutex_);
    if (!timer_) return false;
    asio::post(loop_, std::move(function));
    return true;
  }

  // Asio catches an exception from a dispatched function, such as the handler of a failed `co_spawn`, and rethrows it
  // when its own handler returns. It keeps only the first, and has no public interface to collect that earlier.
  [[nodiscard]] exception_source get_exception_source() const noexcept override {
    using thread_info = asio::detail::thread_info_base;
    thread_info* const thread = asio::detail::thread_context::top_of_thread_call_stack();
    if (!thread) return {[](void* /*state*/) {}, nullptr};
    return {[](void* state) { static_cast<thread_info*>(state)->rethrow_pending_exception(); }, thread};
  }

  [[nodiscard]] bool is_running_in_this_thread() const noexcept override { return loop_.running_in_this_thread(); }

  void work_started() noexcept override { loop_.on_work_started(); }
  void work_finished() noexcept override { loop_.on_work_finished(); }

  void detach() noexcept override {
    const std::lock_guard lock(mutex_);
    timer_.reset();
    executor_ = nullptr;
  }

 private:
  [[nodiscard, gnu::noinline]] bool has_loop_target(const asio::any_io_executor& executor) const noexcept {
    const auto* const target = executor.template target<loop_executor>();
    return target && *target == loop_;
  }

  // Another shared object may have its own table for the same type.
  template <class Executor>
  static const void* get_function_table(const Executor& executor) noexcept {
    if constexpr (requires { executor.target_fns_; }) return executor.target_fns_;
    return nullptr;
  }

  // Never run, and never destroyed.
  static Context& get_idle_context() {
    static Context& context = *new Context;
    return context;
  }

  class descriptor_watch final : public watch {
   public:
    descriptor_watch(basic_asio_reactor& owner, watch_id id) : owner_(owner), id_(id), descriptor_(owner.loop_) {}

    // Asio closes the descriptor that it is assigned, so assign a duplicate.
    bool assign_duplicate(int fd) {
      const int duplicate_fd = ::fcntl(fd, F_DUPFD_CLOEXEC, 0);
      if (duplicate_fd < 0) return false;
      boost::system::error_code ec;
      if (descriptor_.assign(duplicate_fd, ec); ec) ::close(duplicate_fd);
      return !ec;
    }

    void arm() override {
      owner_.wait_without_work(
          [this](auto handler) { descriptor_.async_wait(asio::posix::descriptor_base::wait_read, std::move(handler)); },
          [id = id_](fabric_core& core) { core.on_readable(id); });
    }

   private:
    basic_asio_reactor& owner_;
    watch_id id_;
    asio::posix::basic_stream_descriptor<loop_executor> descriptor_;
  };

  // Starts a wait that does not keep `run()` from returning: decrements the context's work count, and restores it when
  // the wait ends. The count cannot reach zero here, because the running handler counts as work.
  template <class Start, class Callback>
  void wait_without_work(Start start, Callback on_complete) {
    start(with_node_allocator{[loop = loop_, weak_core = core_, on_complete](boost::system::error_code ec) {
      loop.on_work_started();
      if (ec == asio::error::operation_aborted) return;
      if (const auto core = weak_core.lock()) on_complete(*core);
    }});
    loop_.on_work_finished();
  }

  loop_executor loop_;
  const void* const loop_function_table_ = get_function_table(asio::any_io_executor(loop_));
  std::weak_ptr<fabric_core> core_;

  std::mutex mutex_;  // Serializes `detach` with calls from other fabrics and threads.
  asio::any_io_executor executor_;
  std::optional<asio::basic_waitable_timer<clock, asio::wait_traits<clock>, loop_executor>> timer_;
  const bool is_usable_ = true;
  const bool uses_loop_executor_ = is_loop_executor(executor_);
};

using asio_reactor = basic_asio_reactor<asio::io_context>;

}  // namespace weft::detail
