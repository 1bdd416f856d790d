#pragma once

#include <weft/detail/check_toolchain.hpp>
#include <weft/detail/timed_initiation.hpp>

#include <boost/asio/any_io_executor.hpp>
#include <boost/asio/async_result.hpp>
#include <boost/asio/deferred.hpp>

#include <chrono>
#include <type_traits>
#include <utility>

namespace weft {

/// Adapts `token` so that any Asio operation receives a terminal cancellation `timeout` after it starts. The handler
/// keeps its executor and allocator, and its own cancellation slot still works.
///
/// @par Errors
/// If the cancellation causes `operation_aborted`, the handler receives `timed_out` instead, also inside an
/// `exception_ptr`. Any other result is forwarded unchanged, so a success that races with the timer is not lost.
/// @par Thread safety
/// The timeout needs no strand of its own. If several threads run the context, a coroutine that is passed to `co_spawn`
/// with this token needs a strand, as it does for any cancellation.
template <class Rep, class Period, class Token = boost::asio::deferred_t>
[[nodiscard]] detail::timed_token<std::decay_t<Token>> with_timeout(std::chrono::duration<Rep, Period> timeout,
                                                                    Token&& token = {}) {
  return {{}, detail::to_saturated_duration(timeout), std::forward<Token>(token)};
}

/// Adapts `token` so that any Asio operation receives a terminal cancellation `timeout` after it starts. Use this
/// overload if neither the operation nor the handler has an executor: the timer and the handler then run on `executor`.
///
/// @par Errors
/// If the cancellation causes `operation_aborted`, the handler receives `timed_out` instead, also inside an
/// `exception_ptr`. Any other result is forwarded unchanged, so a success that races with the timer is not lost.
/// @par Thread safety
/// The timeout needs no strand of its own. If several threads run the context, a coroutine that is passed to `co_spawn`
/// with this token needs a strand, as it does for any cancellation.
template <class Rep, class Period, class Token = boost::asio::deferred_t>
[[nodiscard]] detail::timed_token<std::decay_t<Token>, boost::asio::any_io_executor> with_timeout(
    boost::asio::any_io_executor executor, std::chrono::duration<Rep, Period> timeout, Token&& token = {}) {
  return {std::move(executor), detail::to_saturated_duration(timeout), std::forward<Token>(token)};
}

}  // namespace weft

template <class Token, class Executor, class... Signatures>
struct boost::asio::async_result<weft::detail::timed_token<Token, Executor>, Signatures...> {
  // An operation that enforces its own deadline needs no timer.
  template <weft::detail::accepts_timeout Initiation, class... Arguments>
  static auto initiate(Initiation initiation, weft::detail::timed_token<Token, Executor> adapter,
                       Arguments&&... arguments) {
    initiation.set_timeout(adapter.timeout);
    return async_initiate<Token, Signatures...>(std::move(initiation), adapter.token,
                                                std::forward<Arguments>(arguments)...);
  }

  template <weft::detail::has_timed_form Initiation, class... Arguments>
  static auto initiate(Initiation initiation, weft::detail::timed_token<Token, Executor> adapter,
                       Arguments&&... arguments) {
    return initiate(initiation.make_timed(), std::move(adapter), std::forward<Arguments>(arguments)...);
  }

  template <class Initiation, class... Arguments>
  static auto initiate(Initiation initiation, weft::detail::timed_token<Token, Executor> adapter,
                       Arguments&&... arguments) {
    return async_initiate<Token, Signatures...>(
        weft::detail::timed_initiation<Initiation, Executor>{std::move(initiation), std::move(adapter.executor),
                                                             adapter.timeout},
        adapter.token, std::forward<Arguments>(arguments)...);
  }
};
