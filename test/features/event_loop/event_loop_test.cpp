// The engine in a shared io_context: fairness, idling, returning from run(), and destruction.

#include <algorithm>
#include <array>
#include <deque>
#include <memory>
#include <optional>
#include <set>

#include "support/fixture.hpp"
#include "support/resources.hpp"

namespace weft::test {
namespace {

using asio::ip::tcp;

/// Expects only the wake-ups of the slowest timer, after the engine has backed off. Their cost depends on the machine's
/// load, so the CPU time limit only detects spinning.
void expect_idle(loop& idle) {
  idle.run_for(300ms);
  idle.context.restart();
  const auto work = asio::make_work_guard(idle.context);
  const auto before = get_cpu_time();
  // That timer runs about 200 handlers per second, and up to 340 in a sanitized build on a loaded machine.
  EXPECT_LT(idle.context.run_for(1s), 600U);
  EXPECT_LT((get_cpu_time() - before) / 1ms, 50);
}

class EventLoop : public FabricTest {
 protected:
  /// Replies to each message, and starts the next receive from the handler.
  void start_ping_pong(msg_endpoint& endpoint) {
    endpoint.async_receive(receive_buffer, [&](error_code ec, std::size_t /*size*/) {
      if (ec) return;
      ++ping_pong_count;
      start_ping_pong(endpoint);
      endpoint.async_send(hello, asio::detached);
    });
  }

  msg_listener listener{fabric, get_ephemeral_address()};
  msg_endpoint client{fabric};
  msg_endpoint server = connect(client, listener);
  const asio::const_buffer hello{"hello", 5};
  std::array<char, 16> bytes{};
  const asio::mutable_buffer receive_buffer = asio::buffer(bytes);
  std::size_t ping_pong_count = 0;
};

TEST_F(EventLoop, HeavyTrafficDoesNotStarveTimersSocketsOrOtherConnections) {
  for (int i = 0; i < 32; ++i) {
    start_ping_pong(client);
    start_ping_pong(server);
    client.async_send(hello, asio::detached);
  }
  tcp::acceptor acceptor(context, {asio::ip::address_v4::loopback(), 0});
  tcp::socket writer(context);
  writer.connect(acceptor.local_endpoint());
  tcp::socket reader = acceptor.accept();
  asio::steady_timer timer(context);
  auto [local, remote] = make_msg_pair();

  for (int round = 0; round < 30; ++round) {
    const std::size_t before = ping_pong_count;
    timer.expires_after(1ms);
    wait_for_result(timer.async_wait(as_pending));
    char byte = 0;
    const auto read = reader.async_read_some(asio::buffer(&byte, 1), as_pending);
    asio::write(writer, asio::buffer("x", 1));
    const std::size_t count_at_write = ping_pong_count;
    wait_for_result(read);
    EXPECT_LT(ping_pong_count - count_at_write, 5000) << "messages handled while the socket was readable";
    ASSERT_EQ(send_and_receive(local, remote, "not starved"), "not starved");
    run_until([&] { return ping_pong_count > before; });
  }
}

// On tcp before 1.22, the first few connections share a queue of another kind than the rest.
TEST_F(EventLoop, WakesForEveryConnectionWhileOthersAreBusyOrReplaced) {
  std::deque<connected_pair<msg_endpoint>> pairs;
  while (pairs.size() < 8) pairs.push_back(make_msg_pair());
  for (const bool is_busy : {false, true}) {
    if (is_busy) {
      start_ping_pong(client);
      start_ping_pong(server);
      client.async_send(hello, asio::detached);
    }
    for (std::size_t iteration = 0; iteration < pairs.size(); ++iteration) {
      auto& [local, remote] = pairs.back();
      std::array<char, 8> received_data{};
      const auto received = remote.async_receive(asio::buffer(received_data), as_pending);
      run_for(5ms);  // Long enough for its queue to become idle.
      local.async_send(hello, asio::detached);
      EXPECT_EQ(wait_for_result(received), hello.size());
      pairs.pop_back();
      pairs.push_front(make_msg_pair());
    }
  }
}

TEST_F(EventLoop, EndlessChainOfFailedOperationsCausesNoStarvation) {
  msg_endpoint unconnected(fabric);
  std::function<void(error_code, std::size_t)> resend = [&](error_code, std::size_t) {
    unconnected.async_send(hello, resend);
  };
  resend({}, 0);
  asio::steady_timer timer(context, 1ms);
  EXPECT_THAT(wait(timer.async_wait(as_pending)), Is(success));
  EXPECT_EQ(send_and_receive(client, server, "not starved"), "not starved");
}

TEST_F(EventLoop, IsIdleAfterTrafficWithOperationsPending) {
  for (const std::size_t size : {1UL, 1UL << 20}) send_and_receive(client, server, std::string(size, 't'));
  make_msg_pair();
  const auto accepted = listener.async_accept(as_pending);
  const auto received = server.async_receive(receive_buffer, as_pending);
  expect_idle(*this);
  client.async_send(hello, asio::detached);
  EXPECT_EQ(wait_for_result(received), 5);
}

TEST_F(EventLoop, IsIdleWithUnreceivedMessagesWaiting) {
  const std::string large(100'000, 'l');
  client.async_send(hello, asio::detached);
  client.async_send(asio::buffer(large), asio::detached);
  auto [local, remote] = make_msg_pair();
  const auto other = remote.async_receive(receive_buffer, as_pending);
  expect_idle(*this);
  local.async_send(hello, asio::detached);
  EXPECT_EQ(wait_for_result(other), 5);
  EXPECT_EQ(wait_for_result(server.async_receive(receive_buffer, as_pending)), 5);
  client.close();
}

TEST_F(EventLoop, IsIdleAfterPeerCloses) {
  client.close();
  expect_idle(*this);
}

TEST(TimerPolling, ProviderWithoutWaitObjectIsPolledAtLowRate) {
  if (uses_verbs()) GTEST_SKIP() << "polling under emulation exceeds the CPU time limit";
#ifdef WEFT_SANITIZED
  GTEST_SKIP() << "the net provider leaks";
#endif
  loop probe;
  error_code ec;
  if (weft::fabric(probe.context.get_executor(), {.provider = "net"}, ec); ec)
    GTEST_SKIP() << "the net provider is not available";
  fabric_loop test_loop({.provider = "net"});
  auto [local, remote] = test_loop.make_msg_pair();
  EXPECT_EQ(test_loop.send_and_receive(local, remote, "before"), "before");
  expect_idle(test_loop);
  EXPECT_EQ(test_loop.send_and_receive(local, remote, "after"), "after");
}

TEST_F(EventLoop, LosesNoWakeupWithoutBusyPolling) {
  const fabric_options no_poll_options{.provider = get_provider_option(), .busy_poll = 0us};
  msg_listener acceptor(weft::fabric(context.get_executor(), no_poll_options), get_ephemeral_address());
  msg_endpoint local(weft::fabric(context.get_executor(), no_poll_options));
  msg_endpoint remote = connect(local, acceptor);
  start_ping_pong(local);
  // Soft-RoCE can deliver every message before the engine sleeps, so every tenth response is delayed.
  asio::steady_timer delay_timer(context);
  const std::function<void()> respond = [&] {
    remote.async_receive(receive_buffer, [&](error_code ec, std::size_t /*size*/) {
      if (ec) return;
      respond();
      delay_timer.expires_after(ping_pong_count % 10 == 0 ? 1ms : 0ms);
      delay_timer.async_wait([&](error_code aborted) {
        if (!aborted) remote.async_send(hello, asio::detached);
      });
    });
  };
  respond();
  local.async_send(hello, asio::detached);
  run_until([&] { return ping_pong_count >= 1000 && local.get_fabric().stats().wakeups > (uses_verbs() ? 10 : 100); });
  EXPECT_TRUE(local.is_open() && remote.is_open());
}

TEST_F(EventLoop, RunReturnsWhenNoOperationIsPendingAndNotBefore) {
  for (int round = 0; round < 20; ++round) {
    run_to_completion();
    const auto received = server.async_receive(receive_buffer, as_pending);
    context.restart();
    context.run_for(2ms);
    ASSERT_FALSE(context.stopped());
    const auto sent = client.async_send(hello, as_pending);
    run_to_completion();
    ASSERT_TRUE(received.is_done() && sent.is_done());
  }
}

TEST_F(EventLoop, LongBusyPollDoesNotKeepRunFromReturning) {
  fabric_loop polling_loop({.provider = get_provider_option(), .busy_poll = std::chrono::microseconds::max()});
  auto [local, remote] = polling_loop.make_msg_pair();
  EXPECT_EQ(polling_loop.send_and_receive(local, remote, "spin"), "spin");
  polling_loop.run_to_completion();
}

TEST_F(EventLoop, CreatingAndDestroyingObjectsDoesNotStopContext) {
  asio::io_context unused_context;
  {
    const msg_listener temporary_listener(weft::fabric(unused_context.get_executor(), make_test_options()),
                                          get_ephemeral_address());
  }
  bool ran = false;
  asio::post(unused_context, [&] { ran = true; });
  unused_context.run();
  EXPECT_TRUE(ran);
}

TEST_F(EventLoop, PollMakesProgress) {
  const auto received = server.async_receive(receive_buffer, as_pending);
  client.async_send(hello, asio::detached);
  context.restart();
  context.poll();  // Must return, although a receive may be pending.
  const auto unmatched_receive = client.async_receive(receive_buffer, as_pending);
  for (const auto deadline = std::chrono::steady_clock::now() + process::default_timeout; !received.is_done();) {
    ASSERT_LT(std::chrono::steady_clock::now(), deadline);
    context.restart();
    context.poll();
  }
}

TEST_F(EventLoop, BackgroundWorkContinuesWhileOnlyTimerIsPending) {
  run_to_completion();
  server.close();
  asio::steady_timer timer(context);
  for (int ticks = 0; client.is_open(); ++ticks) {
    ASSERT_LT(ticks, 6000);
    timer.expires_after(10ms);
    timer.async_wait(asio::detached);
    run_to_completion();
  }
}

asio::awaitable<void> receive_once(msg_endpoint& endpoint, asio::mutable_buffer receive_buffer) {
  co_await endpoint.async_receive(receive_buffer);
}

TEST_F(EventLoop, SimultaneousCoroutineExceptionsPropagateOnePerRun) {
  constexpr int count = 20;
  msg_endpoint unconnected(fabric);
  for (int index = 0; index < count; ++index) {
    asio::co_spawn(context, receive_once(unconnected, receive_buffer),
                   [](std::exception_ptr exception) { std::rethrow_exception(exception); });
  }
  for (int remaining = count; remaining > 0; --remaining)
    EXPECT_THROW(run_to_completion(), boost::system::system_error);
}

asio::awaitable<void> send_twice_and_throw(msg_endpoint& endpoint, asio::const_buffer message, int index) {
  co_await endpoint.async_send(message);
  endpoint.async_send(message,
                      asio::detached);  // The progress pass continues after a handler that starts an operation.
  throw std::runtime_error(std::to_string(index));
}

TEST_F(EventLoop, LosesNoExceptionOfCoroutinesThatStartedAnOperation) {
  constexpr int count = 100;
  std::set<std::string> caught;
  for (int index = 0; index < 2 * count; ++index) server.async_receive(receive_buffer, asio::detached);
  for (int index = 0; index < count; ++index)
    asio::co_spawn(context, send_twice_and_throw(client, hello, index), rethrow_if_failed);
  for (bool is_done = false; !is_done;) {
    try {
      run_to_completion();
      is_done = true;
    } catch (const std::runtime_error& exception) {
      ASSERT_TRUE(caught.insert(exception.what()).second) << exception.what();
    }
  }
  EXPECT_EQ(caught.size(), count);
}

TEST_F(EventLoop, HandlerMayDestroyAllObjects) {
  auto connection = std::make_unique<connected_pair<msg_endpoint>>([&] {
    const weft::fabric private_fabric(context.get_executor(), make_test_options());
    msg_listener acceptor(private_fabric, get_ephemeral_address());
    msg_endpoint local(private_fabric);
    msg_endpoint remote = connect(local, acceptor);
    return connected_pair<msg_endpoint>{std::move(local), std::move(remote)};
  }());
  int calls = 0;
  auto destroy = [&](error_code /*ec*/, std::size_t /*size*/) {
    ++calls;
    connection.reset();
  };
  for (int i = 0; i < 4; ++i) connection->server.async_receive(receive_buffer, destroy);
  for (int i = 0; i < 2; ++i) connection->client.async_send(hello, destroy);
  run_to_completion();
  EXPECT_EQ(calls, 6);
}

TEST(Lifetime, ObjectsAndContextMayBeDestroyedInAnyOrder) {
  std::array<char, 16> bytes{};
  for (std::size_t first = 0; first < 5; ++first) {
    for (const std::size_t stride : {1UL, 2UL, 4UL}) {
      auto test_loop = std::make_unique<fabric_loop>();
      std::optional<msg_listener> listener(std::in_place, test_loop->fabric, fabric_loop::get_ephemeral_address());
      std::optional<msg_endpoint> client(test_loop->fabric);
      std::optional<msg_endpoint> server(test_loop->connect(*client, *listener));
      msg_endpoint connecting_client(test_loop->fabric);
      const auto connected = connecting_client.async_connect(listener->local_address(), as_pending);
      std::optional<connection_request> request(test_loop->wait_for_result(listener->async_next_request(as_pending)));
      const auto accepted = listener->async_accept(as_pending);
      const auto received = server->async_receive(asio::buffer(bytes), as_pending);

      const std::array<std::function<void()>, 5> destructors{[&] { test_loop.reset(); }, [&] { listener.reset(); },
                                                             [&] { client.reset(); }, [&] { server.reset(); },
                                                             [&] { request.reset(); }};
      for (std::size_t i = 0; i < destructors.size(); ++i) destructors.at((first + i * stride) % destructors.size())();
      EXPECT_TRUE(connected.is_abandoned() && accepted.is_abandoned() && received.is_abandoned());
      EXPECT_FALSE(connecting_client.is_open());
      received.cancel();
    }
  }
}

TEST(Lifetime, DestroyingTheContextDestroysSuspendedCoroutines) {
  const auto tracker = std::make_shared<int>();
  const address listen_address = fabric_loop::reserve_address();
  {
    fabric_loop test_loop;
    auto [client, server] = test_loop.make_msg_pair();
    msg_listener listener(test_loop.fabric, listen_address);
    auto receive = [](msg_endpoint endpoint, std::shared_ptr<int> /*tracker*/) -> asio::awaitable<void> {
      std::array<char, 16> bytes{};
      co_await endpoint.async_receive(asio::buffer(bytes));
    };
    auto accept = [](msg_listener acceptor, std::shared_ptr<int> /*tracker*/) -> asio::awaitable<void> {
      co_await acceptor.async_accept();
    };
    asio::co_spawn(test_loop.context, receive(std::move(client), tracker), asio::detached);
    asio::co_spawn(asio::make_strand(test_loop.context), receive(std::move(server), tracker), asio::detached);
    asio::co_spawn(test_loop.context, accept(std::move(listener), tracker), asio::detached);
    test_loop.run_for(5ms);
    EXPECT_EQ(tracker.use_count(), 4);
  }
  EXPECT_EQ(tracker.use_count(), 1);
  EXPECT_TRUE(msg_listener(fabric_loop().fabric, listen_address).local_address() == listen_address);
}

TEST(Lifetime, ContextMayBeDestroyedAtAnyStageOfConnect) {
  for (int stage = 0;; ++stage) {
    std::optional<fabric_loop> test_loop(fabric_options{.provider = get_provider_option(), .busy_poll = 0us});
    msg_listener listener(test_loop->fabric, fabric_loop::get_ephemeral_address());
    msg_endpoint client(test_loop->fabric);
    const auto connected = client.async_connect(listener.local_address(), as_pending);
    const auto accepted = listener.async_accept(as_pending);
    if (test_loop->run_steps(stage, accepted)) break;
    test_loop.reset();
    EXPECT_TRUE(accepted.is_abandoned());
    EXPECT_TRUE(connected.is_done() || connected.is_abandoned());
  }
}

}  // namespace
}  // namespace weft::test
