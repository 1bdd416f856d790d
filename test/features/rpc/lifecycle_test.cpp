// Start order, shutdown and restarts.

#include <list>

#include "features/rpc/service.hpp"

namespace weft::test {
namespace {

class RpcLifecycle : public FabricTest {
 protected:
  const address server_address = reserve_address();
};

TEST_F(RpcLifecycle, ClientMayStartFirstAndBacksOff) {
  rpc::client client(fabric, server_address);
  const auto sum = client.async_call(add, {1, 2}, as_pending);
  run_until([&] { return client.stats().errors >= 2; });
  run_for(300ms);
  EXPECT_LE(client.stats().errors, 12U);
  EXPECT_THAT(client.error_text(), testing::HasSubstr("cannot reach " + server_address.to_string()));

  service local_service(fabric, server_address);
  run_for(50ms);
  EXPECT_FALSE(sum.is_done()) << "the server does not run yet";
  local_service.server.async_run(asio::detached);
  EXPECT_EQ(wait_for_result(sum), 3);
}

TEST_F(RpcLifecycle, CallWaitsForServerUntilDeadlineOrConnectTimeout) {
  rpc::client client(fabric, server_address, {.connect_timeout = 20ms});
  const auto call_with_deadline = client.async_call(add, {}, with_timeout(200ms, as_pending));
  EXPECT_THAT(wait(client.async_call(add, {}, as_pending)), Is(rpc::error::unavailable));
  EXPECT_THAT(wait(call_with_deadline), Is(asio::error::timed_out));
}

TEST_F(RpcLifecycle, ShutdownCompletesRunningCallsAndReleasesPortImmediately) {
  service old_service(fabric, server_address);
  const auto running = old_service.server.async_run(as_pending);
  rpc::client client(fabric, server_address);
  const auto running_call = client.async_call(block, 1, as_pending);
  run_until([&] { return old_service.blocked_calls.contains(1); });
  const auto in_flight_call = client.async_call(add, {}, as_pending);
  const auto shutdown = old_service.server.async_shutdown(as_pending);
  EXPECT_THAT(wait(in_flight_call), Is(rpc::error::unavailable));

  service successor(fabric, server_address);
  successor.server.async_run(asio::detached);
  EXPECT_EQ(wait_for_result(client.async_call(add, {1, 2}, as_pending)), 3);
  EXPECT_FALSE(shutdown.is_done() || running.is_done());
  old_service.unblock(1);
  EXPECT_EQ(wait_for_result(running_call), 1);
  wait_for_result(shutdown);
  wait_for_result(running);
  EXPECT_EQ(old_service.add_count, 0);
}

TEST_F(RpcLifecycle, ShutdownWithoutClientsCompletesImmediately) {
  service local_service(fabric, server_address);
  const auto running = local_service.server.async_run(as_pending);
  local_service.server.async_shutdown(asio::detached);
  run_to_completion();
  EXPECT_THAT(running.error(), Is(success));
}

TEST_F(RpcLifecycle, CancellingRunClosesServer) {
  service local_service(fabric, server_address);
  const auto running = local_service.server.async_run(as_pending);
  rpc::client client(fabric, server_address);
  const auto lost = client.async_call(block, 1, as_pending);
  run_until([&] { return local_service.blocked_calls.contains(1); });
  EXPECT_THAT(wait(local_service.server.async_shutdown(with_timeout(10ms, as_pending))), Is(asio::error::timed_out));
  running.cancel();
  EXPECT_THAT(wait(running), Is(asio::error::operation_aborted));
  EXPECT_THAT(wait(lost), Is(rpc::error::connection_lost));
  run_until([&] { return local_service.blocked_calls.empty(); });
}

/// Continues after its cancellation, until `cleanup` expires. `frame_token` counts the live frames.
awaitable<int> clean_up_after_cancellation(asio::steady_timer& cleanup, std::weak_ptr<int> weak_token,
                                           rpc::call& /*call*/, int number) {
  const std::shared_ptr<int> frame_token = weak_token.lock();
  asio::steady_timer timer(co_await asio::this_coro::executor, 1h);
  co_await timer.async_wait(as_tuple_awaitable);
  co_await asio::this_coro::reset_cancellation_state();
  ++*frame_token;
  co_await cleanup.async_wait(as_tuple_awaitable);
  co_return number;
}

TEST_F(RpcLifecycle, RunAndShutdownCompleteAfterLastHandlerHoweverServerIsClosed) {
  constexpr int handler_count = 10;
  enum class close_method { close, cancel_run, destroy };
  for (const close_method method : {close_method::close, close_method::cancel_run, close_method::destroy}) {
    SCOPED_TRACE(std::to_underlying(method));
    const auto cancelled_count = std::make_shared<int>();
    asio::steady_timer cleanup(context, 1h);
    std::optional<rpc::server> server(std::in_place, fabric, get_ephemeral_address());
    server->handle(block,
                   std::bind_front(clean_up_after_cancellation, std::ref(cleanup), std::weak_ptr(cancelled_count)));
    const auto running = server->async_run(as_pending);
    rpc::client client(fabric, server->local_address());
    for (int number = 0; number < handler_count; ++number) client.async_call(block, number, asio::detached);
    run_until([&] { return cancelled_count.use_count() == 1 + handler_count; });
    const auto shutdown = server->async_shutdown(as_pending);

    method == close_method::cancel_run ? running.cancel() : server->close();
    const auto late_run = server->async_run(as_pending);
    if (method == close_method::destroy) server.reset();
    run_until([&] { return *cancelled_count == handler_count; });
    run_for(10ms);
    EXPECT_FALSE(running.is_done() || shutdown.is_done() || late_run.is_done());
    cleanup.cancel();
    EXPECT_THAT(wait(running), Is(asio::error::operation_aborted));
    EXPECT_EQ(cancelled_count.use_count(), 1);
    EXPECT_THAT(wait(shutdown), Is(asio::error::operation_aborted));
    EXPECT_THAT(wait(late_run), Is(asio::error::bad_descriptor));
  }
}

awaitable<void> call_add_repeatedly(rpc::client& client, const bool& should_continue, int& reply_count) {
  while (should_continue) {
    const auto [ec, sum] = co_await client.async_call(add, {1, 2}, as_tuple_awaitable);
    reply_count += ec ? 0 : 1;
    EXPECT_THAT(ec, testing::AnyOf(Is(success), Is(rpc::error::unavailable))) << client.error_text();
  }
}

TEST_F(RpcLifecycle, RollingRestartUnderLoadExecutesEachCallOnce) {
  std::list<rpc::client> clients;
  std::vector<pending<std::exception_ptr>> loads;
  bool should_continue = true;
  int reply_count = 0;
  while (clients.size() < 3) {
    rpc::client& client = clients.emplace_back(fabric, server_address, rpc::client_options{.connect_timeout = 1min});
    for (int count = 0; count < 16; ++count)
      loads.push_back(asio::co_spawn(context, call_add_repeatedly(client, should_continue, reply_count), as_pending));
  }
  int executed_count = 0;
  for (int round = uses_verbs() ? 2 : 5; round > 0; --round) {
    process server = rpc_server.start({server_address.to_string()});
    const int initial_count = reply_count;
    run_until([&] { return reply_count > initial_count + 1000; });
    if (round == 1) {
      should_continue = false;
      for (const auto& load : loads) wait(load);
    }
    server.signal(SIGTERM);
    const process_result result = run_blocking([&] { return server.wait(); });
    EXPECT_EQ(result.status, 0) << result;
    executed_count += std::stoi(result.out.substr(result.out.find('\n')));
  }
  EXPECT_EQ(executed_count, reply_count);
}

TEST_F(RpcLifecycle, CallThatExpiredWhileServerWasStoppedIsNotStarted) {
  process server = rpc_server.start({server_address.to_string()});
  rpc::client client(fabric, server_address, {.peer_timeout = 0s});
  wait_for_result(client.async_call(add, {}, with_timeout(1min, as_pending)));
  server.suspend();
  EXPECT_THAT(wait(client.async_call(add, {}, with_timeout(100ms, as_pending))), Is(asio::error::timed_out));
  run_for(100ms);  // The server underestimates a call's queueing delay, so leave a margin.
  server.resume();
  wait_for_result(client.async_call(add, {}, as_pending));
  server.signal(SIGTERM);
  EXPECT_THAT(run_blocking([&] { return server.wait(); }).out, testing::EndsWith("\n2\n"));
}

TEST_F(RpcLifecycle, UnresponsiveServerReportsConnectionLost) {
  process server = rpc_server.start({server_address.to_string()});
  rpc::client client(fabric, server_address, {.peer_timeout = get_short_timeout()});
  wait_for_result(client.async_call(add, {}, as_pending));
  server.suspend();
  EXPECT_THAT(wait(client.async_call(add, {}, as_pending)), Is(rpc::error::connection_lost));
  EXPECT_THAT(client.error_text(), testing::HasSubstr("peer_timeout"));
}

const child_process_entry rpc_blocking_client("rpc-blocking-client",
                                              [](const child_process_entry::arguments& arguments) {
                                                fabric_loop local_loop;
                                                rpc::client client(local_loop.fabric, address::parse(arguments.at(0)));
                                                const auto call_without_deadline =
                                                    client.async_call(block, 1, as_pending);
                                                const auto call_with_deadline = client.async_call(
                                                    block, 2, with_timeout(uses_verbs() ? 6s : 1500ms, as_pending));
                                                local_loop.wait(call_without_deadline);
                                              });

TEST_F(RpcLifecycle, DeadlineOfStoppedClientAndExitOfKilledClientCancelHandlers) {
  service local_service(fabric, server_address, {.peer_timeout = 0s});
  local_service.server.async_run(asio::detached);
  process client = rpc_blocking_client.start({server_address.to_string()});
  run_until([&] { return local_service.blocked_calls.size() == 2; });
  client.suspend();
  run_until([&] { return !local_service.blocked_calls.contains(2); });
  EXPECT_TRUE(local_service.blocked_calls.contains(1));
  client.kill();
  run_until([&] { return local_service.blocked_calls.empty(); });
}

}  // namespace
}  // namespace weft::test
