// A coroutine handler's strand and frames serve one call after another, and no state passes between those calls.

#include <list>

#include "features/rpc/service.hpp"

namespace weft::test {
namespace {

constexpr rpc::method<int(int)> run_step{"step"};

class RpcCoroutineReuse : public testing::Test, public rpc_loop {
 protected:
  using step_function = std::function<awaitable<int>()>;

  RpcCoroutineReuse() {
    local_service.server.handle(run_step, [this](rpc::call& /*call*/, int /*in*/) { return step(); });
  }

  int call_step(step_function next_step) {
    step = std::move(next_step);
    return call(run_step, 0);
  }

  step_function step;
};

/// Counts the calls that find no idle worker.
class counting_method final : public detail::calls::method_core {
 public:
  counting_method(std::unique_ptr<method_core> method, std::size_t& new_worker_count)
      : method_core(method->name, method->kind), method_(std::move(method)), new_worker_count_(new_worker_count) {}

  void invoke(detail::calls::served_call& call) override {
    ++new_worker_count_;
    method_->invoke(call);
  }

 private:
  std::unique_ptr<method_core> method_;
  std::size_t& new_worker_count_;
};

awaitable<int> wait_for_timer(asio::steady_timer& timer, int& started_count, rpc::call& /*call*/, int number) {
  ++started_count;
  if (number != 0) co_await timer.async_wait(as_tuple_awaitable);
  co_return number;
}

TEST_F(RpcCoroutineReuse, KeepsAtMost128IdleCoroutines) {
  using namespace detail::calls;
  asio::steady_timer gate(context, 1h);
  int started_count = 0;
  std::size_t new_worker_count = 0;
  auto handler = std::bind_front(wait_for_timer, std::ref(gate), std::ref(started_count));
  detail::io_handle<server_core> server(
      fabric, fabric.get_executor(),
      make_server_core(detail::access::core(fabric), detail::access::value(get_ephemeral_address()), {}));
  server.core()->add_method(std::make_unique<counting_method>(
      make_method_handler<int(int)>(run_step.name, handler, no_executor()), new_worker_count));
  server.launch<detail::plain_op>(asio::detached, [](server_core& core, detail::operation& op) { core.run(op); });
  client = rpc::client(fabric, server.local_address());

  for (int round = 0; round < 10; ++round) call(run_step, 0);
  EXPECT_EQ(new_worker_count, 1U);
  for (const std::size_t expected_count : {200U, 200U + 200U - 128U}) {
    started_count = 0;
    std::list<pending<error_code, int>> calls;
    while (calls.size() < 200) calls.push_back(client.async_call(run_step, 1, as_pending));
    run_until([&] { return started_count == 200; });
    gate.cancel();
    for (const auto& pending_call : calls) wait_for_result(pending_call);
    EXPECT_EQ(new_worker_count, expected_count);
  }
}

awaitable<int> store_executor(asio::any_io_executor& executor) {
  executor = co_await asio::this_coro::executor;
  co_return 0;
}

awaitable<int> compare_executor(const asio::any_io_executor& executor) {
  co_return executor == co_await asio::this_coro::executor;
}

TEST_F(RpcCoroutineReuse, ExecutorThatOutlivesItsCallIsNotSharedAndStillRunsFunctions) {
  asio::any_io_executor first_executor;
  call_step(std::bind_front(store_executor, std::ref(first_executor)));
  for (int round = 0; round < 20; ++round)
    EXPECT_FALSE(call_step(std::bind_front(compare_executor, std::cref(first_executor))));
  bool has_run = false;
  asio::post(first_executor, [&] { has_run = true; });
  run_until([&] { return has_run; });
}

awaitable<int> post_increment(int& counter) {
  asio::post(co_await asio::this_coro::executor, [&counter] { ++counter; });
  co_return counter;
}

TEST_F(RpcCoroutineReuse, FunctionPostedByHandlerThatNeverSuspendsRuns) {
  int counter = 0;
  for (int round = 0; round < 3; ++round) {
    EXPECT_EQ(call_step(std::bind_front(post_increment, std::ref(counter))), round);
    run_until([&] { return counter == round + 1; });
  }
}

awaitable<int> disable_cancellation() {
  co_await asio::this_coro::reset_cancellation_state(asio::disable_cancellation());
  co_await asio::this_coro::throw_if_cancelled(false);
  co_return 0;
}

awaitable<int> wait_for_cancellation(int& stage) {
  EXPECT_TRUE(co_await asio::this_coro::throw_if_cancelled());
  asio::steady_timer timer(co_await asio::this_coro::executor, 1h);
  stage = 1;
  co_await timer.async_wait(as_tuple_awaitable);
  stage = 2;
  co_return 0;
}

awaitable<int> get_cancellation_type() {
  co_await asio::post(asio::use_awaitable);
  co_return static_cast<int>((co_await asio::this_coro::cancellation_state).cancelled());
}

TEST_F(RpcCoroutineReuse, CancellationStateIsResetForEachCall) {
  call_step(disable_cancellation);
  int stage = 0;
  step = std::bind_front(wait_for_cancellation, std::ref(stage));
  const auto cancelled_call = client.async_call(run_step, 0, as_pending);
  run_until([&] { return stage == 1; });
  cancelled_call.cancel();
  run_until([&] { return stage == 2; });
  EXPECT_EQ(call_step(get_cancellation_type), 0);
}

awaitable<int> post_throwing_function() {
  asio::post(co_await asio::this_coro::executor, [] { throw std::domain_error("from a child"); });
  co_return 0;
}

TEST_F(RpcCoroutineReuse, ExceptionOfChildLeavesRunAndStrandStaysUsable) {
  step = post_throwing_function;
  client.async_call(run_step, 0, asio::detached);
  EXPECT_THROW(run_until([] { return false; }), std::domain_error);
  EXPECT_EQ(call_step(get_cancellation_type), 0);
}

TEST(RpcIdleCoroutines, DoNotKeepRunFromReturning) {
  fabric_loop handler_loop;
  fabric_loop local_loop;
  asio::steady_timer gate(local_loop.context, 1h);
  int started_count = 0;
  rpc::server server(local_loop.fabric, fabric_loop::get_ephemeral_address());
  server.spread_over({handler_loop.fabric});
  server.handle(run_step, std::bind_front(wait_for_timer, std::ref(gate), std::ref(started_count)));
  server.async_run(asio::detached);
  rpc::client client(local_loop.fabric, server.local_address());
  const auto poll_until = [&](const std::function<bool()>& condition) {
    const auto deadline = std::chrono::steady_clock::now() + process::default_timeout;
    while (!condition() && std::chrono::steady_clock::now() < deadline) {
      for (asio::io_context* context : {&local_loop.context, &handler_loop.context}) {
        context->restart();
        context->poll_one();
      }
    }
    return condition();
  };
  for (int round = 1; round <= 2; ++round) {
    auto work = asio::make_work_guard(handler_loop.context);
    const auto result = client.async_call(run_step, round, as_pending);
    ASSERT_TRUE(poll_until([&] { return started_count == round; }));
    gate.cancel();
    ASSERT_TRUE(poll_until([&] { return result.is_done(); }));
    work.reset();
    // A context stops when it runs out of work.
    EXPECT_TRUE(poll_until([&] { return handler_loop.context.stopped(); }));
  }
}

}  // namespace
}  // namespace weft::test
