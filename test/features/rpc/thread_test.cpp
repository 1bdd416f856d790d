#include <weft/rpc.hpp>

#include <list>
#include <mutex>
#include <set>
#include <thread>

#include "support/fixture.hpp"

namespace weft::test {
namespace {

constexpr rpc::method<void(rpc::writable)> fill_slowly{"fill"};
constexpr rpc::method<int(int)> echo_number{"echo number"};

asio::awaitable<void> fill_after_delay(rpc::call& call, rpc::writable destination) {
  asio::steady_timer delay_timer(co_await asio::this_coro::executor, 200us);
  co_await delay_timer.async_wait(asio::use_awaitable);
  const std::string bytes(destination.size(), 'x');
  co_await call.async_put(asio::buffer(bytes), destination, 0);
}

asio::awaitable<void> race_with_deadlines(rpc::client& client) {
  std::string page(20'000, '.');
  for (int round = 0; round < (uses_verbs() ? 10 : 100); ++round) {
    const auto timeout_token = with_timeout(round * 10us, asio::as_tuple(asio::use_awaitable));
    const auto [ec] = co_await client.async_call(fill_slowly, rpc::writable(asio::buffer(page)), timeout_token);
    EXPECT_THAT(ec, testing::AnyOf(Is(success), Is(asio::error::timed_out)));
    std::ranges::fill(page, '.');
    EXPECT_EQ(co_await client.async_call(echo_number, round), round);
  }
}

struct worker : fabric_loop {
  explicit worker(int count) {
    while (count-- > 0) threads.emplace_back([this] { context.run(); });
  }
  worker(const worker&) = delete;
  worker& operator=(const worker&) = delete;
  ~worker() { context.stop(); }

  asio::executor_work_guard<asio::io_context::executor_type> work = asio::make_work_guard(context);
  std::list<std::jthread> threads;
};

TEST(RpcThreads, ServerSpreadsOverMultithreadedFabrics) {
  worker first(2);
  worker second(1);
  fabric_loop local_loop;
  std::mutex mutex;
  std::set<bool> handler_contexts;
  rpc::server server(local_loop.fabric, fabric_loop::get_ephemeral_address());
  server.spread_over({first.fabric, second.fabric});
  server.handle(fill_slowly, fill_after_delay);
  server.handle(echo_number, [&](rpc::call& /*call*/, int number) {
    EXPECT_FALSE(local_loop.context.get_executor().running_in_this_thread());
    const std::lock_guard lock(mutex);
    handler_contexts.insert(first.context.get_executor().running_in_this_thread());
    return number;
  });
  server.async_run(asio::detached);

  worker callers(2);
  std::list<rpc::client> clients;
  std::vector<std::future<void>> loads;
  while (clients.size() < 2) {
    rpc::client& client = clients.emplace_back(callers.fabric, server.local_address());
    for (int count = 0; count < 3; ++count)
      loads.push_back(asio::co_spawn(callers.context, race_with_deadlines(client), asio::use_future));
  }
  for (auto& load : loads) local_loop.run_blocking([&] { load.get(); });
  local_loop.wait_for_result(server.async_shutdown(as_pending));
  EXPECT_EQ(handler_contexts.size(), 2U);
  EXPECT_EQ(server.stats().methods.at("echo number").calls, uses_verbs() ? 60U : 600U);
}

asio::awaitable<void> increment_repeatedly(int& counter) {
  for (int round = 0; round < 500; ++round) {
    const int previous = counter;
    std::this_thread::yield();
    counter = previous + 1;
    co_await asio::post(asio::use_awaitable);
  }
}

asio::awaitable<int> count_in_children(rpc::call& /*call*/, int child_count) {
  const auto executor = co_await asio::this_coro::executor;
  // The executor is accepted wherever that of an `io_context` is.
  const fabric handler_fabric(executor, make_test_options());
  int counter = 0;
  asio::steady_timer children_done(executor, 1h);
  const auto on_child_done = [&](const std::exception_ptr& /*exception*/) {
    if (--child_count == 0) children_done.cancel();
  };
  for (int index = child_count; index > 0; --index)
    asio::co_spawn(executor, increment_repeatedly(counter), on_child_done);
  co_await children_done.async_wait(asio::as_tuple(asio::use_awaitable));
  co_return counter;
}

TEST(RpcThreads, HandlerExecutorSerialisesItsChildren) {
  worker server_threads(3);
  rpc::server server(server_threads.fabric, fabric_loop::get_ephemeral_address());
  server.handle(echo_number, count_in_children);
  server.async_run(asio::detached);
  fabric_loop local_loop;
  rpc::client client(local_loop.fabric, server.local_address());
  EXPECT_EQ(local_loop.wait_for_result(client.async_call(echo_number, 4, as_pending)), 2000);
}

/// Request 0 waits for its cancellation. The others end without suspending, on the strand, or on another executor.
asio::awaitable<int> end_as_requested(rpc::call& /*call*/, int number) {
  const auto executor = co_await asio::this_coro::executor;
  if (number == 0) co_await asio::steady_timer(executor, 1h).async_wait(asio::use_awaitable);
  if (number % 4 == 1) asio::post(executor, [] {});
  if (number % 4 == 2) co_await asio::post(asio::use_awaitable);
  if (number % 4 == 3) {
    auto& context = static_cast<asio::io_context&>(asio::query(executor, asio::execution::context));
    co_await asio::post(asio::bind_executor(context, asio::use_awaitable));
  }
  co_return number;
}

asio::awaitable<void> alternate_timeouts_and_calls(rpc::client& client) {
  for (int number = 1; number <= (uses_verbs() ? 20 : 200); ++number) {
    const auto timeout_token = with_timeout(number * 1us, asio::as_tuple(asio::use_awaitable));
    co_await client.async_call(echo_number, number % 2 == 0 ? 0 : 4, timeout_token);
    EXPECT_EQ(co_await client.async_call(echo_number, number), number);
  }
}

TEST(RpcThreads, CancellationNeverReachesLaterCallOfReusedCoroutine) {
  worker server_threads(4);
  rpc::server server(server_threads.fabric, fabric_loop::get_ephemeral_address());
  server.handle(echo_number, end_as_requested);
  server.async_run(asio::detached);
  fabric_loop local_loop;
  rpc::client client(local_loop.fabric, server.local_address());
  std::list<pending<std::exception_ptr>> loads;
  while (loads.size() < 8)
    loads.push_back(asio::co_spawn(local_loop.context, alternate_timeouts_and_calls(client), as_pending));
  for (const auto& load : loads) EXPECT_FALSE(local_loop.wait(load));
}

TEST(RpcThreads, RunCompletesAfterPlainHandlerOnAnotherThread) {
  worker server_thread(1);
  fabric_loop local_loop;
  std::promise<void> started;
  std::promise<void> may_return;
  rpc::server server(local_loop.fabric, fabric_loop::get_ephemeral_address());
  server.spread_over({server_thread.fabric});
  server.handle(echo_number, [&](rpc::call& /*call*/, int number) {
    started.set_value();
    may_return.get_future().wait();
    return number;
  });
  const auto running = server.async_run(as_pending);
  rpc::client client(local_loop.fabric, server.local_address());
  client.async_call(echo_number, 0, asio::detached);
  local_loop.run_blocking([&] { started.get_future().wait(); });
  server.close();
  local_loop.run_for(10ms);
  EXPECT_FALSE(running.is_done());
  may_return.set_value();
  EXPECT_THAT(local_loop.wait(running), Is(asio::error::operation_aborted));
}

TEST(RpcThreads, HandlersRunInTheStrandOfTheirFabric) {
  loop local_loop;
  const auto strand = asio::make_strand(local_loop.context);
  const fabric strand_fabric(strand, make_test_options());
  rpc::server server(strand_fabric, fabric_loop::get_ephemeral_address());
  server.handle(echo_number, [&](rpc::call& /*call*/, int /*in*/) { return strand.running_in_this_thread() ? 1 : 0; });
  server.handle(fill_slowly, [&](rpc::call& call, rpc::writable destination) {
    EXPECT_TRUE(strand.running_in_this_thread());
    return fill_after_delay(call, destination);
  });
  server.async_run(asio::detached);
  rpc::client client(strand_fabric, server.local_address());
  EXPECT_EQ(local_loop.wait_for_result(client.async_call(echo_number, 0, as_pending)), 1);
  local_loop.wait_for_result(client.async_call(fill_slowly, {}, as_pending));
}

}  // namespace
}  // namespace weft::test
