#pragma once

#include <weft/detail/asio_reactor.hpp>
#include <weft/detail/core/operation.hpp>
#include <weft/detail/node_allocator.hpp>

#include <boost/asio/associated_allocator.hpp>
#include <boost/asio/associated_executor.hpp>
#include <boost/asio/dispatch.hpp>
#include <boost/asio/executor_work_guard.hpp>

#include <algorithm>
#include <cstddef>
#include <memory>
#include <span>
#include <tuple>
#include <type_traits>
#include <utility>

namespace weft::detail {

/// An operation whose handler arguments are `result` and `transferred`, if the handler runs inline.
template <class Op>
concept yields_size =
    Op::has_size_result && std::is_same_v<typename Op::signature, void(boost::system::error_code, std::size_t)>;

/// An operation whose handler arguments on success are known without `make_arguments`.
template <class Op>
concept yields_value =
    yields_size<Op> ||
    std::is_same_v<typename Op::signature, void(boost::system::error_code, decltype(std::declval<Op&>().take_value()))>;

/// A handler that resumes an `asio::awaitable`. It only selects an optimisation, which is lost if Asio renames the
/// member.
template <class Handler>
concept coroutine_handler = requires(Handler& handler) { handler.entry_point(); };

/// False if `Op` owns nothing once it has succeeded and its handler runs inline, so that its destructor has no effect.
template <class Op>
inline constexpr bool needs_destructor = true;

/// An executor that adds a guard to each function of an inner executor, as that of `with_timeout` does. The poll loop
/// can take that guard itself.
template <class Executor>
concept guarding_executor = requires(const Executor& executor) {
  executor.get_inner();
  executor.begin_step();
};

/// Owns an operation. A `unique_ptr` for each type of handler would be much slower to compile.
template <class Op>
class operation_ptr {
 public:
  explicit operation_ptr(Op* op) noexcept : op_(op) {}
  operation_ptr(operation_ptr&& other) noexcept : op_(other.release()) {}
  [[gnu::always_inline]] ~operation_ptr() {
    if (op_) op_->finish(*op_, operation::completion_action::destroy);
  }

  Op* operator->() const noexcept { return op_; }
  Op* release() noexcept { return std::exchange(op_, nullptr); }

 private:
  Op* op_;
};

/// Owns an operation while it is queued on its handler's executor. It does not depend on the handler's type, so that
/// handlers share the instantiation of `asio::dispatch`.
template <class Allocator>
struct dispatched_completion {
  using allocator_type = Allocator;
  [[nodiscard]] allocator_type get_allocator() const noexcept { return allocator; }

  void operator()() {
    on_handler_dispatched();
    operation& completed = *op.release();
    completed.finish(completed, operation::completion_action::invoke);
  }

  operation_ptr<operation> op;
  [[no_unique_address]] Allocator allocator;
};

/// An operation, its handler and its buffer list, in one allocation.
///
/// `Op` derives from `operation`. Its `make_arguments()` returns the handler's arguments, and runs on the handler's
/// executor. If a dispatched `Op` has `try_take_result()`, that runs first. False means that the library completes the
/// operation again later.
template <class Op, class Handler>
class handler_node final : public Op {
  using executor = asio::associated_executor_t<Handler, asio::any_io_executor>;
  using handler_allocator = asio::associated_allocator_t<Handler, node_allocator<>>;

  // Coroutines and wrappers report std::allocator if no allocator is associated.
  static constexpr bool has_own_allocator = !std::is_same_v<handler_allocator, std::allocator<void>>;
  using node_allocator_type = std::conditional_t<has_own_allocator, handler_allocator, node_allocator<>>;

  struct alignas(std::max({alignof(Op), alignof(Handler), alignof(std::max_align_t)})) unit {};
  using unit_allocator = typename std::allocator_traits<node_allocator_type>::template rebind_alloc<unit>;

 public:
  /// Always inlined, so that `segment_count`, and therefore the node size, is usually a compile-time constant.
  template <class Source>
  [[gnu::always_inline]] static operation_ptr<handler_node> make(Source&& handler, std::size_t segment_count) {
    unit_allocator allocator(select_allocator(handler));
    const std::size_t unit_count = get_unit_count(segment_count);
    unit* const memory = allocator.allocate(unit_count);
    try {
      return operation_ptr(new (memory) handler_node(std::forward<Source>(handler), segment_count));
    } catch (...) {
      allocator.deallocate(memory, unit_count);
      throw;
    }
  }

  /// Completes through `asio::dispatch`, for a handler that the poll loop may not invoke inline.
  [[gnu::noinline]] void enable_dispatch(const asio::any_io_executor& fallback) {
    std::construct_at(&work_guard_, asio::get_associated_executor(handler_, fallback));
    this->needs_dispatch = true;
    this->finish = &finish_dispatched;
  }

  [[nodiscard]] const Handler& get_handler() const noexcept { return handler_; }

  /// Returns the storage for the buffer list, which follows the node.
  segment* get_segment_storage() noexcept { return reinterpret_cast<segment*>(this + 1); }

 private:
  template <class Source>
  handler_node(Source&& handler, std::size_t segment_count)
      : handler_(std::forward<Source>(handler)), segment_count_(segment_count) {
    if constexpr (coroutine_handler<Handler> && yields_value<Op>) {
      this->finish = &finish_coroutine;
    } else {
      this->finish = &finish_inline;
    }
  }

  [[gnu::always_inline]] ~handler_node() {}  // NOLINT(modernize-use-equals-default): the union would delete it

  static constexpr std::size_t get_unit_count(std::size_t segment_count) noexcept {
    return (sizeof(handler_node) + segment_count * sizeof(segment) + sizeof(unit) - 1) / sizeof(unit);
  }

  static node_allocator_type select_allocator(const Handler& handler) noexcept {
    if constexpr (has_own_allocator) {
      return asio::get_associated_allocator(handler, node_allocator<>());
    } else {
      return {};
    }
  }

  // Moves the handler out before deallocating, because the handler may own the memory.
  [[gnu::always_inline]] Handler release_handler() noexcept {
    unit_allocator allocator(select_allocator(handler_));
    Handler handler(std::move(handler_));
    const std::size_t segment_count = segment_count_;
    this->~handler_node();
    auto* memory = reinterpret_cast<unit*>(this);
    // A constant size selects its free list at compile time.
    segment_count == 1 ? allocator.deallocate(memory, get_unit_count(1)) : deallocate(allocator, memory, segment_count);
    return handler;
  }

  [[gnu::noinline]] void destroy() noexcept { release_handler(); }

  [[gnu::noinline]] static void deallocate(unit_allocator allocator, unit* memory, std::size_t segment_count) noexcept {
    allocator.deallocate(memory, get_unit_count(segment_count));
  }

  static void finish_inline(operation& op, operation::completion_action action) {
    auto* node = static_cast<handler_node*>(&op);
    if (action == operation::completion_action::destroy) return node->destroy();
    if constexpr (guarding_executor<executor>) {
      const executor guarded = asio::get_associated_executor(node->handler_);
      const auto guard = guarded.begin_step();
      return node->invoke();
    } else if constexpr (yields_value<Op>) {
      // A constant error code and node size halve the instruction count of the common case.
      if (op.result == status::ok && node->segment_count_ == 1) [[likely]] {
        return node->invoke_with_value();
      }
    }
    node->invoke();
  }

  // Inlines Asio's functions between the handler and the coroutine. They are short, because the coroutine is resumed
  // through a pointer.
  [[gnu::flatten]] static void finish_coroutine(operation& op, operation::completion_action action) {
    finish_inline(op, action);
  }

  [[gnu::always_inline]] auto take_success_value() noexcept {
    if constexpr (yields_size<Op>) {
      return this->transferred;
    } else {
      return this->take_value();
    }
  }

  // Only a handler's own allocator requires that the node is freed first, and hence that the handler is moved.
  [[gnu::always_inline]] void invoke_with_value() {
    auto value = take_success_value();
    if constexpr (std::is_same_v<node_allocator_type, node_allocator<>>) {
      operation_ptr<operation> owner(this);
      std::move(handler_)(boost::system::error_code(), std::move(value));
      owner.release();
      needs_destructor<Op> ? this->~handler_node() : handler_.~Handler();
      unit_allocator().deallocate(reinterpret_cast<unit*>(this), get_unit_count(1));
    } else {
      release_handler()(boost::system::error_code(), std::move(value));
    }
  }

  [[gnu::noinline]] void invoke() {
    operation_ptr<operation> owner(this);
    auto arguments = this->make_arguments();
    owner.release();
    std::apply(release_handler(), std::move(arguments));
  }

  static void finish_dispatched(operation& op, operation::completion_action action) {
    auto& node = static_cast<handler_node&>(op);
    node.finish = &finish_on_executor;
    dispatched_completion<node_allocator_type> completion{operation_ptr(&op), select_allocator(node.handler_)};
    if (action == operation::completion_action::invoke)
      asio::dispatch(node.work_guard_.get_executor(), std::move(completion));
  }

  // Unlike `finish_inline`, always calls `make_arguments`, which may have yet to take the result.
  static void finish_on_executor(operation& op, operation::completion_action action) {
    auto& node = static_cast<handler_node&>(op);
    if constexpr (requires { node.try_take_result(); }) {
      node.finish = &finish_dispatched;
      operation_ptr owner(&op);  // For an exception.
      const bool is_deferred = action == operation::completion_action::invoke && !node.try_take_result();
      owner.release();
      if (is_deferred) return;
    }
    const auto work = std::move(node.work_guard_);
    std::destroy_at(&node.work_guard_);
    node.finish = &finish_inline;
    action == operation::completion_action::invoke ? node.invoke() : node.destroy();
  }

  Handler handler_;
  std::size_t segment_count_;
  union {
    asio::executor_work_guard<executor> work_guard_;  // Alive from `enable_dispatch` until `finish_on_executor`.
  };
};

}  // namespace weft::detail
