// An io_context that a test drives, with a timeout on every wait.

#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <boost/asio.hpp>

#include <chrono>
#include <exception>
#include <functional>
#include <future>
#include <optional>
#include <stdexcept>
#include <type_traits>
#include <utility>

#include "support/pending.hpp"
#include "support/process.hpp"

namespace weft::test {

namespace asio = boost::asio;
using boost::system::error_code;
using namespace std::chrono_literals;

/// A completion handler for `co_spawn` that propagates the coroutine's exception out of `run()`.
void rethrow_if_failed(const std::exception_ptr& exception);

/// Every wait throws after `process::default_timeout`, so that the test fails instead of hanging.
class loop {
 public:
  loop();
  loop(const loop&) = delete;
  loop& operator=(const loop&) = delete;
  ~loop();

  /// Runs the context, background work included, until `condition` is true.
  void run_until(const std::function<bool()>& condition);

  /// Runs the context for `duration`. Use it to show that an event does not occur, never to wait for one.
  void run_for(std::chrono::milliseconds duration);

  /// Runs up to `count` handlers, stopping when `operation` is done, and returns whether it is. A loop over `count`
  /// visits every stage of the operation.
  bool run_steps(int count, const pending_base& operation);

  /// Like `context.run()`: returns when no work is left.
  void run_to_completion();

  /// Runs `coroutine` to completion, and returns its result or rethrows its exception.
  void run(asio::awaitable<void> coroutine);

  template <class T>
  T run(asio::awaitable<T> coroutine) {
    const auto result = asio::co_spawn(context, std::move(coroutine), as_pending);
    rethrow_if_failed(wait(result));
    return std::move(result.value());
  }

  /// Waits for `operation` and returns its error.
  template <class Error, class... Values>
  Error wait(const pending<Error, Values...>& operation) {
    run_until_done(operation);
    return operation.error();
  }

  /// Waits for `operation` and returns its value, if any. Throws if it failed.
  template <class... Values>
  auto wait_for_result(const pending<error_code, Values...>& operation) {
    if (const error_code ec = wait(operation)) throw boost::system::system_error(ec);
    if constexpr (sizeof...(Values) > 0) return std::move(operation.value());
  }

  /// Calls the blocking `function` on another thread, and runs the context until it returns. Returns its result or
  /// rethrows its exception.
  template <class Function, class Result = std::invoke_result_t<Function&>>
  Result run_blocking(Function function) {
    if constexpr (std::is_void_v<Result>) {
      run_on_thread(std::ref(function));
    } else {
      std::optional<Result> result;
      run_on_thread([&] { result.emplace(function()); });
      return std::move(*result);
    }
  }

  asio::io_context context;

 private:
  void run_until_done(const pending_base& operation);
  void run_on_thread(const std::function<void()>& function);
};

/// `EXPECT_THAT(ec, Is(asio::error::eof))`, which prints both messages on failure.
testing::Matcher<const error_code&> Is(error_code expected);  // NOLINT(readability-identifier-naming)

inline const error_code success;

}  // namespace weft::test
