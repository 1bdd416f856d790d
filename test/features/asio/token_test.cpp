// Completion tokens and their associated executors, allocators and cancellation slots.

#include <boost/asio/experimental/awaitable_operators.hpp>
#include <boost/asio/experimental/parallel_group.hpp>
#include <boost/version.hpp>

#include <array>
#include <memory>

#include "support/counting_allocator.hpp"
#include "support/fixture.hpp"

namespace weft::test {
namespace {

using asio::error::operation_aborted;
using asio::error::timed_out;

class Tokens : public FabricTest {
 protected:
  asio::awaitable<void> exchange_with_default_token() {
    msg_listener listener(fabric, get_ephemeral_address());
    msg_endpoint local(fabric);
    const auto connected = local.async_connect(listener.local_address(), as_pending);
    connection_request request = co_await listener.async_next_request();
    msg_endpoint remote = co_await request.async_accept();
    const auto sent = local.async_send(hello, as_pending);
    EXPECT_EQ(co_await remote.async_receive(receive_buffer), 5);
    co_await remote.async_shutdown();
  }

  asio::awaitable<void> race_receives_with_timers() {
    using namespace asio::experimental::awaitable_operators;
    asio::steady_timer timer(context, 1h);
    const auto sent = client.async_send(hello, as_pending);
    auto first =
        co_await (server.async_receive(receive_buffer, asio::use_awaitable) || timer.async_wait(asio::use_awaitable));
    EXPECT_EQ(std::get<0>(first), 5);
    timer.expires_after(1ms);
    auto second =
        co_await (server.async_receive(receive_buffer, asio::use_awaitable) || timer.async_wait(asio::use_awaitable));
    EXPECT_EQ(second.index(), 1);
  }

  connected_pair<msg_endpoint> connection = make_msg_pair();
  msg_endpoint& client = connection.client;
  msg_endpoint& server = connection.server;
  const asio::const_buffer hello{"hello", 5};
  std::array<char, 16> bytes{};
  const asio::mutable_buffer receive_buffer = asio::buffer(bytes);
};

TEST_F(Tokens, CallbacksMayBeMoveOnly) {
  std::size_t total = 0;
  client.async_send(hello, [&, one = std::make_unique<int>(1)](error_code, std::size_t size) { total += size; });
  server.async_receive(receive_buffer, asio::any_completion_handler<void(error_code, std::size_t)>(
                                           [&](error_code /*ec*/, std::size_t size) { total += size; }));
  run_to_completion();
  EXPECT_EQ(total, 10);
}

TEST_F(Tokens, LvalueHandlerIsCopied) {
  std::size_t total = 0;
  std::function<void(error_code, std::size_t)> count = [&](error_code /*ec*/, std::size_t size) { total += size; };
  client.async_send(hello, count);
  server.async_receive(receive_buffer, with_timeout(1h, count));
  run_to_completion();
  EXPECT_EQ(total, 10);
  EXPECT_TRUE(count);
}

TEST_F(Tokens, DefaultTokenIsAwaitable) { run(exchange_with_default_token()); }

TEST_F(Tokens, UseAwaitableThrowsAndAsTupleDoesNot) {
  run([](msg_endpoint& local, msg_endpoint& remote, asio::mutable_buffer buffer) -> asio::awaitable<void> {
    remote.close();
    EXPECT_THROW(co_await local.async_receive(buffer, asio::use_awaitable), boost::system::system_error);
    const auto [ec, size] = co_await local.async_receive(buffer, asio::as_tuple(asio::use_awaitable));
    EXPECT_THAT(ec, Is(asio::error::eof));
    EXPECT_EQ(size, 0);
  }(client, server, receive_buffer));
}

TEST_F(Tokens, DeferredStartsOnlyWhenInvoked) {
  auto deferred_send = client.async_send(asio::buffer("later", 5));
  EXPECT_EQ(send_and_receive(client, server, "first"), "first");
  const auto received = server.async_receive(receive_buffer, as_pending);
  wait_for_result(std::move(deferred_send)(as_pending));
  EXPECT_EQ(std::string(bytes.data(), wait_for_result(received)), "later");
}

TEST_F(Tokens, SupportsUseFutureAndDetached) {
  client.async_send(hello, asio::detached);
  std::future<std::size_t> received = server.async_receive(receive_buffer, asio::use_future);
  msg_listener listener(fabric, get_ephemeral_address());
  std::future<msg_endpoint> accepted = listener.async_accept(asio::use_future);
  msg_endpoint other(fabric);
  other.async_connect(listener.local_address(), asio::detached);
  run_to_completion();
  EXPECT_EQ(received.get(), 5);
  EXPECT_TRUE(accepted.get().is_open());
}

TEST_F(Tokens, ParallelGroupCancelsRemainingOperation) {
  msg_listener listener(fabric, get_ephemeral_address());
  bool done = false;
  asio::experimental::make_parallel_group(listener.async_accept(), server.async_receive(receive_buffer))
      .async_wait(asio::experimental::wait_for_one(), [&](std::array<std::size_t, 2> order, error_code accepted,
                                                          msg_endpoint /*peer*/, error_code read, std::size_t size) {
        EXPECT_EQ(order[0], 1);
        EXPECT_THAT(accepted, Is(operation_aborted));
        EXPECT_THAT(read, Is(success));
        EXPECT_EQ(size, 5);
        done = true;
      });
  client.async_send(hello, asio::detached);
  run_to_completion();
  EXPECT_TRUE(done);
}

TEST_F(Tokens, OrOperatorReturnsFirstResult) { run(race_receives_with_timers()); }

TEST_F(Tokens, WithTimeoutLimitsEachOperationType) {
  msg_listener listener(fabric, get_ephemeral_address());
  EXPECT_THAT(wait(listener.async_accept(with_timeout(1ms, as_pending))), Is(timed_out));
  msg_endpoint unanswered(fabric);
  EXPECT_THAT(wait(unanswered.async_connect(listener.local_address(), with_timeout(20ms, as_pending))), Is(timed_out));
  EXPECT_FALSE(unanswered.is_open());

  const auto in_time = server.async_receive(receive_buffer, with_timeout(1h, as_pending));
  client.async_send(hello, asio::detached);
  EXPECT_EQ(wait_for_result(in_time), 5);
  EXPECT_THAT(wait(server.async_receive(receive_buffer, with_timeout(1ms, as_pending))), Is(timed_out));
  run_to_completion();
}

TEST_F(Tokens, HandlerRunsOnAssociatedExecutorAndCountsAsWork) {
  asio::io_context other_context;
  bool called = false;
  server.async_receive(receive_buffer, asio::bind_executor(other_context, [&](error_code /*ec*/, std::size_t /*size*/) {
                         called = other_context.get_executor().running_in_this_thread();
                       }));
  other_context.poll();
  EXPECT_FALSE(other_context.stopped());
  client.async_send(hello, asio::detached);
  run_to_completion();
  EXPECT_FALSE(called);
  other_context.run();
  EXPECT_TRUE(called);
}

#if BOOST_VERSION / 100 <= 1091
static_assert(detail::coroutine_handler<asio::detail::awaitable_thread<asio::any_io_executor>>);
#endif

TEST_F(Tokens, CoroutineResumesOnItsOwnContext) {
  asio::io_context other_context;
  const auto receive = [](msg_endpoint& endpoint, asio::mutable_buffer buffer,
                          asio::io_context& expected_context) -> asio::awaitable<void> {
    co_await endpoint.async_receive(buffer);
    EXPECT_TRUE(expected_context.get_executor().running_in_this_thread());
  };
  const auto received = asio::co_spawn(other_context, receive(server, receive_buffer, other_context), as_pending);
  other_context.poll();
  client.async_send(hello, asio::detached);
  run_to_completion();
  other_context.run();
  EXPECT_TRUE(received.is_done());
}

TEST_F(Tokens, HandlerDefaultsToObjectExecutor) {
  const auto local_strand = asio::make_strand(context);
  const auto remote_strand = asio::make_strand(context);
  msg_listener listener(fabric, get_ephemeral_address());
  msg_endpoint local(fabric, local_strand);
  const auto accepted = listener.async_accept(remote_strand, as_pending);
  wait_for_result(local.async_connect(listener.local_address(), as_pending));
  msg_endpoint remote = wait_for_result(accepted);

  int on_strand = 0;
  local.async_send(hello, [&](error_code, std::size_t) { on_strand += local_strand.running_in_this_thread() ? 1 : 0; });
  remote.async_receive(receive_buffer,
                       [&](error_code, std::size_t) { on_strand += remote_strand.running_in_this_thread() ? 1 : 0; });
  run_to_completion();
  EXPECT_EQ(on_strand, 2);
}

TEST_F(Tokens, ObjectsInheritFabricStrand) {
  const auto strand = asio::make_strand(context);
  const weft::fabric strand_fabric(strand, make_test_options());
  msg_listener listener(strand_fabric, get_ephemeral_address());
  msg_endpoint local(strand_fabric);
  bool on_strand = false;
  listener.async_accept([&](error_code /*ec*/, msg_endpoint remote) {
    on_strand = strand.running_in_this_thread() && remote.get_executor() == asio::any_io_executor(strand);
  });
  local.async_connect(listener.local_address(), asio::detached);
  run_to_completion();
  EXPECT_TRUE(on_strand);
}

TEST_F(Tokens, AssociatedAllocatorIsUsedAndFreedBeforeInvocation) {
  for (const asio::any_io_executor& executor :
       {asio::any_io_executor(context.get_executor()), asio::any_io_executor(asio::make_strand(context))}) {
    allocation_counts counts;
    int live_in_handler = -1;
    auto handler = [&](error_code /*ec*/, std::size_t /*size*/) { live_in_handler = counts.live; };
    server.async_receive(receive_buffer,
                         asio::bind_allocator(counting_allocator(counts), asio::bind_executor(executor, handler)));
    EXPECT_GT(counts.live, 0);
    client.async_send(hello, asio::detached);
    run_to_completion();
    EXPECT_EQ(live_in_handler, 0);
  }
}

TEST_F(Tokens, CancellationAfterCompletionHasNoEffect) {
  const auto first = server.async_receive(receive_buffer, as_pending);
  client.async_send(hello, asio::detached);
  wait_for_result(first);
  const auto second = server.async_receive(receive_buffer, as_pending);
  first.cancel();
  client.async_send(hello, asio::detached);
  EXPECT_EQ(wait_for_result(second), 5);
  server = msg_endpoint(fabric);
  second.cancel();
}

TEST_F(Tokens, NoOperationCompletesInlineFromHandler) {
  // `as_pending` checks this. Inside a handler, a dispatch would run inline.
  msg_endpoint idle(fabric);
  std::vector<pending<error_code, std::size_t>> started;
  server.async_receive(receive_buffer, [&](error_code /*ec*/, std::size_t /*size*/) {
    started.push_back(idle.async_send(hello, as_pending));
    started.push_back(client.async_send(hello, as_pending));
    started.push_back(server.async_receive(receive_buffer, as_pending));
    started.push_back(client.async_receive(receive_buffer, as_pending));
    started.back().cancel();
    client.close();
    server.close();
    for (const auto& operation : started) EXPECT_FALSE(operation.is_done());
  });
  client.async_send(hello, asio::detached);
  run_to_completion();
  ASSERT_EQ(started.size(), 4);
  for (const auto& operation : started) EXPECT_TRUE(operation.is_done());
}

TEST_F(Tokens, ThrowingHandlerLeavesEngineUsable) {
  constexpr int count = 20;
  int calls = 0;
  const auto token = std::make_shared<int>();
  auto throwing_handler = [&, token](error_code ec, std::size_t /*size*/) {
    EXPECT_THAT(ec, Is(success));
    throw std::domain_error(std::to_string(++calls));
  };
  for (int i = 0; i < count / 2; ++i) {
    server.async_receive(receive_buffer, throwing_handler);
    client.async_send(hello, throwing_handler);
  }
  for (int i = 0; i < count; ++i) EXPECT_THROW(run_to_completion(), std::domain_error);
  run_to_completion();
  EXPECT_EQ(calls, count);
  EXPECT_EQ(token.use_count(), 2) << "a copy of the handler was not destroyed";
  EXPECT_EQ(send_and_receive(client, server, "still here"), "still here");
}

}  // namespace
}  // namespace weft::test
