#include "support/loop.hpp"

#include <string>

namespace weft::test {
namespace {

[[noreturn]] void throw_timeout(const std::string& description) {
  throw std::runtime_error(description + " after " + std::to_string(process::default_timeout.count()) + " s");
}

MATCHER_P(EqualsErrorCode, expected, expected.message()) {  // NOLINT(readability-identifier-naming)
  *result_listener << arg.message();
  return arg == expected;
}

}  // namespace

void rethrow_if_failed(const std::exception_ptr& exception) {
  if (exception) std::rethrow_exception(exception);
}

loop::loop() = default;
loop::~loop() = default;

void loop::run_until(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + process::default_timeout;
  context.restart();
  const auto work = asio::make_work_guard(context);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) throw_timeout("run_until: the condition is still false");
    context.run_one_for(10ms);  // Another thread or process may make `condition` true.
  }
}

void loop::run_for(std::chrono::milliseconds duration) {
  context.restart();
  const auto work = asio::make_work_guard(context);
  context.run_for(duration);
}

bool loop::run_steps(int count, const pending_base& operation) {
  context.restart();
  while (count-- > 0 && !operation.is_done()) {
    if (context.run_one_for(process::default_timeout) > 0) continue;
    if (context.stopped()) throw std::runtime_error("run_steps: the context has stopped with the operation pending");
    throw_timeout("run_steps: no handler is ready");
  }
  return operation.is_done();
}

void loop::run_to_completion() {
  context.restart();
  context.run_for(process::default_timeout);
  if (!context.stopped()) throw_timeout("run_to_completion: the context still has work");
}

void loop::run(asio::awaitable<void> coroutine) {
  rethrow_if_failed(wait(asio::co_spawn(context, std::move(coroutine), as_pending)));
}

void loop::run_until_done(const pending_base& operation) {
  run_until([&] { return operation.is_done(); });
}

void loop::run_on_thread(const std::function<void()>& function) {
  auto result = std::async(std::launch::async, function);
  run_until([&] { return result.wait_for(0s) == std::future_status::ready; });
  result.get();
}

testing::Matcher<const error_code&> Is(error_code expected) { return EqualsErrorCode(expected); }

}  // namespace weft::test
