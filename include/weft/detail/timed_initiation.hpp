#pragma once

#include <weft/detail/timeout_state.hpp>

#include <boost/asio/associated_allocator.hpp>
#include <boost/asio/associated_cancellation_slot.hpp>
#include <boost/asio/associated_executor.hpp>
#include <boost/asio/async_result.hpp>
#include <boost/asio/error.hpp>
#include <boost/asio/multiple_exceptions.hpp>
#include <boost/asio/system_executor.hpp>
#include <boost/system/system_error.hpp>

#include <chrono>
#include <concepts>
#include <exception>
#include <memory>
#include <mutex>
#include <tuple>
#include <type_traits>
#include <utility>

namespace weft::detail {

struct no_executor {};

/// Excludes the default executor that Asio reports for an object without one, which is unsuitable for a timer.
template <class Executor>
concept io_executor =
    !std::same_as<Executor, asio::associated_executor_t<no_executor>> &&
    !std::same_as<Executor, asio::system_executor> && std::convertible_to<Executor, asio::any_io_executor>;

template <class T>
concept has_io_executor = io_executor<std::decay_t<decltype(std::declval<const T&>().get_executor())>>;

template <class Initiation>
concept accepts_timeout =
    requires(Initiation initiation) { initiation.set_timeout(std::chrono::steady_clock::duration()); };

/// The initiation of one of weft's operations, which has a form that accepts a timeout.
template <class Initiation>
concept has_timed_form = requires(const Initiation& initiation) {
  { initiation.make_timed() } -> accepts_timeout;
};

// Not a static_assert, which would fire when Asio checks the token concept with a dummy operation.
[[gnu::error("neither the operation nor the handler has an executor: use with_timeout(executor, duration)")]]
asio::any_io_executor missing_executor();

template <class Rep, class Period>
std::chrono::steady_clock::duration to_saturated_duration(std::chrono::duration<Rep, Period> timeout) {
  using ticks = std::chrono::steady_clock::duration;
  const std::chrono::duration<double> seconds = timeout;
  if (seconds <= ticks::zero()) return ticks::zero();
  return seconds < ticks::max() / 2 ? std::chrono::ceil<ticks>(timeout) : ticks::max();
}

inline bool is_operation_aborted(const std::exception_ptr& exception) noexcept {
  try {
    if (exception) std::rethrow_exception(exception);
  } catch (const boost::system::system_error& failure) {
    return failure.code() == asio::error::operation_aborted;
  } catch (const asio::multiple_exceptions& failures) {
    return is_operation_aborted(failures.first_exception());
  } catch (...) {  // NOLINT(bugprone-empty-catch): any other exception is passed on unchanged
  }
  return false;
}

/// Replaces `operation_aborted` with `timed_out` in an error code, an `exception_ptr` or a tuple's first element.
template <class T>
void map_aborted_to_timed_out(T& /*value*/) {}

inline void map_aborted_to_timed_out(boost::system::error_code& ec) {
  if (ec == asio::error::operation_aborted) ec = asio::error::timed_out;
}

inline void map_aborted_to_timed_out(std::exception_ptr& exception) {
  if (is_operation_aborted(exception))
    exception = std::make_exception_ptr(boost::system::system_error(asio::error::timed_out));
}

template <class First, class... Rest>
void map_aborted_to_timed_out(std::tuple<First, Rest...>& values) {
  map_aborted_to_timed_out(std::get<0>(values));
}

template <class Handler, class Executor>
class timed_handler {
  // A Networking TS executor cannot be wrapped. In practice it is `io_context::strand`, which serializes the steps.
  static constexpr bool wraps_executor = asio::execution::is_executor_v<Executor>;

 public:
  using executor_type = std::conditional_t<wraps_executor, stepping_executor<Executor>, Executor>;
  using allocator_type = asio::associated_allocator_t<Handler>;
  using cancellation_slot_type = asio::cancellation_slot;

  /// Starts `state`, which it finishes when it is invoked or destroyed.
  template <class Source>
  timed_handler(Source&& handler, const std::shared_ptr<timeout_timer<Executor>>& state)
      : handler_(std::forward<Source>(handler)), state_(state.get()) {
    state->start(state);
  }
  timed_handler(timed_handler&& other) noexcept(std::is_nothrow_move_constructible_v<Handler>)
      : handler_(std::move(other.handler_)), state_(std::exchange(other.state_, nullptr)) {}
  ~timed_handler() {
    if (state_) state_->finish();
  }

  [[nodiscard]] executor_type get_executor() const noexcept {
    if constexpr (wraps_executor) {
      return {state_->get_handler_executor(), state_->get_shared_ptr()};
    } else {
      return state_->get_handler_executor();
    }
  }
  [[nodiscard]] allocator_type get_allocator() const noexcept { return asio::get_associated_allocator(handler_); }
  [[nodiscard]] cancellation_slot_type get_cancellation_slot() const noexcept {
    return state_ ? state_->slot() : cancellation_slot_type();
  }

  void operator()() {
    const auto result = std::exchange(state_, nullptr)->finish();
    std::move(handler_)();
  }

  template <class First, class... Rest>
  void operator()(First first, Rest&&... rest) {
    const auto result = std::exchange(state_, nullptr)->finish();
    if (result.has_expired) map_aborted_to_timed_out(first);
    std::move(handler_)(std::move(first), std::forward<Rest>(rest)...);
  }

 private:
  Handler handler_;
  timeout_timer<Executor>* state_;
};

/// `Executor` is the type of the executor passed to `with_timeout`, or `no_executor`. The operation's own takes
/// precedence.
template <class Initiation, class Executor>
struct timed_initiation {
  static constexpr bool has_executor = has_io_executor<Initiation> || !std::is_same_v<Executor, no_executor>;

  using executor_type = std::conditional_t<has_executor, asio::any_io_executor, no_executor>;
  [[nodiscard]] executor_type get_executor() const noexcept {
    if constexpr (has_io_executor<Initiation>) {
      return initiation.get_executor();
    } else {
      return executor;
    }
  }

  template <class Handler, class... Arguments>
  void operator()(this timed_initiation self, Handler&& handler, Arguments&&... arguments) {
    using handler_executor = asio::associated_executor_t<std::decay_t<Handler>, asio::any_io_executor>;
    // Does not use the handler's allocator: the state outlives the handler, which may own that memory.
    const auto state = std::allocate_shared<timeout_timer<handler_executor>>(
        node_allocator<>(), handler, [&] { return self.select_executor(handler); }, self.timeout);
    const timeout_state::step_guard guard(*state, std::adopt_lock);
    auto outer_slot = asio::get_associated_cancellation_slot(handler);
    timed_handler<std::decay_t<Handler>, handler_executor> timed(std::forward<Handler>(handler), state);
    if (outer_slot.is_connected()) {
      outer_slot.assign([weak_state = std::weak_ptr(state)](asio::cancellation_type type) {
        if (const auto locked_state = weak_state.lock()) locked_state->cancel(type);
      });
    }
    std::move(self.initiation)(std::move(timed), std::forward<Arguments>(arguments)...);
  }

  template <class Handler>
  [[nodiscard]] asio::any_io_executor select_executor(const Handler& handler) const {
    if constexpr (has_executor) {
      return get_executor();
    } else if constexpr (io_executor<asio::associated_executor_t<Handler>>) {
      return asio::get_associated_executor(handler);
    } else {
      return missing_executor();
    }
  }

  Initiation initiation;
  Executor executor;
  std::chrono::steady_clock::duration timeout;
};

/// The completion token that `with_timeout` returns.
template <class Token, class Executor = no_executor>
struct timed_token {
  Executor executor;
  std::chrono::steady_clock::duration timeout;
  Token token;
};

}  // namespace weft::detail
