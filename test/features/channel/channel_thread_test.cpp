// Channels on several threads. These also run under ThreadSanitizer.

#include <array>
#include <atomic>
#include <thread>

#include "support/channels.hpp"

namespace weft::test {
namespace {

/// An io_context with a fabric and a thread of its own.
struct worker : fabric_loop {
  ~worker() { context.stop(); }
  asio::executor_work_guard<asio::io_context::executor_type> work = asio::make_work_guard(context);
  std::jthread thread{[this] { context.run(); }};
};

awaitable<void> serve(channel_listener& listener, int client_count) {
  while (client_count-- > 0) {
    channel peer = co_await listener.async_accept();
    const auto executor = peer.get_executor();
    asio::co_spawn(executor, run_echo_session(std::move(peer)), rethrow_if_failed);
  }
}

// Each reply is destroyed on a thread of `other_executor`.
awaitable<void> run_client(weft::fabric fabric, std::vector<address> server, asio::any_io_executor other_executor) {
  const channel_options options{.receive_window = 4096};
  channel peer(fabric, co_await asio::this_coro::executor, options);
  co_await peer.async_connect(server);
  const message ticket_message = co_await peer.async_receive();
  const ticket memory = ticket::parse(ticket_message.text());
  const auto has_all_rails = [&] { return peer.rails().size() == server.size(); };
  for (std::uint32_t round = 0; round < (uses_verbs() ? 4 : 60) || !has_all_rails(); ++round) {
    const std::string bytes = make_pattern(round % 4 == 3 ? 20'000 : round % 100 * 9, round);
    co_await peer.async_send(asio::buffer(bytes));
    auto [ec, reply] = co_await peer.async_receive(with_timeout(1us * (round % 100), as_tuple_awaitable));
    if (ec == asio::error::timed_out) reply = co_await peer.async_receive();
    EXPECT_TRUE(reply.text() == bytes) << "round " << round;
    asio::post(other_executor, [dropped = std::move(reply)] {});
    co_await peer.async_put(asio::buffer(bytes), memory, 8);
    const std::uint64_t before = co_await peer.async_fetch_add(memory, 0, 1);
    EXPECT_EQ(before, round);
  }
  co_await peer.async_shutdown();
  const auto [ec, empty_message] = co_await peer.async_receive(as_tuple_awaitable);
  EXPECT_THAT(ec, Is(asio::error::eof));
}

class ChannelThreads : public FabricTest {
 protected:
  /// Every other client has two rails.
  void start_clients(int count, const asio::any_io_executor& other_executor) {
    for (int i = 0; i < count; ++i) {
      std::vector<address> server{{get_routes()[0].server, listener.local_address().port()}};
      if (i % 2 == 1) server.emplace_back(get_routes()[1].server, listener.local_address().port());
      asio::co_spawn(asio::make_strand(context), run_client(fabric, server, other_executor), [this](auto exception) {
        rethrow_if_failed(exception);
        ++finished;
      });
    }
  }

  channel_listener listener{fabric, {"0.0.0.0", 0}};
  std::atomic<int> finished = 0;
};

TEST_F(ChannelThreads, FourThreadsShareOneContext) {
  asio::co_spawn(context, serve(listener, 6), rethrow_if_failed);
  start_clients(6, context.get_executor());
  std::array<std::future<std::size_t>, 4> threads;
  for (auto& thread : threads) {
    thread = std::async(std::launch::async, [&] { return context.run_for(process::default_timeout); });
  }
  for (auto& thread : threads) thread.get();
  EXPECT_TRUE(context.stopped()) << "the context still has work after the timeout";
  EXPECT_EQ(finished, 6);
}

TEST_F(ChannelThreads, AllRailsOfChannelUseSameWorker) {
  std::array<worker, 2> workers;
  listener.spread_over({workers[0].fabric, workers[1].fabric});
  asio::co_spawn(context, serve(listener, 4), rethrow_if_failed);
  start_clients(4, workers[0].context.get_executor());
  run_until([&] { return finished == 4; });
  EXPECT_EQ(listener.stats().accepted, 4);
  EXPECT_EQ(listener.stats().failed, 0);
  EXPECT_GT(workers[0].fabric.stats().traffic.messages_received, 0);
  EXPECT_GT(workers[1].fabric.stats().traffic.messages_received, 0);
}

TEST_F(ChannelThreads, GrantMayBeDroppedOnAnotherThreadDuringPut) {
  channel_listener listener(fabric, get_ephemeral_address());
  channel client(fabric);
  channel server = connect(client, listener);
  std::string memory(large_message_size, '\0');
  const std::string bytes(large_message_size, 'p');
  grant exported = server.expose(asio::buffer(memory), remote_access::write);
  for (int count = 0; count < 2; ++count)
    wait_for_result(client.async_put(asio::buffer(bytes, 1), exported.ticket(), 0, as_pending));
  const auto put = client.async_put(asio::buffer(bytes), exported.ticket(), 0, as_pending);
  run_blocking([&] {
    exported = grant();
    std::ranges::fill(memory, '\0');
  });
  wait(put);
  EXPECT_EQ(send_and_receive(client, server, "open"), "open");
  EXPECT_EQ(memory.find('p'), std::string::npos);
}

}  // namespace
}  // namespace weft::test
