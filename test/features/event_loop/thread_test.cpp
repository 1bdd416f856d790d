// Several threads on one io_context, and one io_context per thread. These also run under ThreadSanitizer.

#include <array>
#include <atomic>
#include <list>
#include <map>
#include <thread>

#include "support/fixture.hpp"

namespace weft::test {
namespace {

using asio::awaitable;

constexpr auto as_tuple_awaitable = asio::as_tuple(asio::use_awaitable);

awaitable<void> echo_until_error(msg_endpoint peer) {
  std::string receive_buffer(70'000, '\0');
  for (;;) {
    const auto [ec, size] = co_await peer.async_receive(asio::buffer(receive_buffer), as_tuple_awaitable);
    if (ec) co_return;
    co_await peer.async_send(asio::buffer(receive_buffer, size), as_tuple_awaitable);
  }
}

awaitable<void> serve(msg_listener& listener, int connections) {
  for (int i = 0; i < connections; ++i) {
    msg_endpoint peer = co_await listener.async_accept();
    const auto executor = peer.get_executor();
    asio::co_spawn(executor, echo_until_error(std::move(peer)), rethrow_if_failed);
  }
}

awaitable<void> run_client(weft::fabric fabric, address server, std::uint32_t rounds, std::atomic<int>& finished) {
  msg_endpoint endpoint(fabric);
  co_await endpoint.async_connect(server);
  for (std::uint32_t round = 0; round < rounds; ++round) {
    const std::string message = make_pattern(round % 16 == 15 ? 70'000 : round * 9, round);
    std::string reply(message.size(), '\0');
    co_await endpoint.async_send(asio::buffer(message));
    co_await endpoint.async_receive(asio::buffer(reply), with_timeout(process::default_timeout));
    EXPECT_TRUE(reply == message);
    EXPECT_GT(fabric.stats().traffic.messages_sent, round);
  }
  co_await endpoint.async_shutdown();
  ++finished;
}

/// An io_context with a fabric and a thread of its own.
struct worker : fabric_loop {
  ~worker() { context.stop(); }
  asio::executor_work_guard<asio::io_context::executor_type> work = asio::make_work_guard(context);
  std::jthread thread{[this] { context.run(); }};
};

class Threads : public FabricTest {
 protected:
  void run_on_four_threads() {
    context.restart();
    std::array<std::future<std::size_t>, 4> threads;
    for (auto& thread : threads)
      thread = std::async(std::launch::async, [&] { return context.run_for(process::default_timeout); });
    for (auto& thread : threads) thread.get();
    EXPECT_TRUE(context.stopped()) << "the context still has work after the timeout";
  }

  msg_listener listener{fabric, get_ephemeral_address()};
  std::atomic<int> finished = 0;
};

TEST_F(Threads, FourThreadsShareOneContext) {
  constexpr int connections = 8;
  asio::co_spawn(context, serve(listener, connections), rethrow_if_failed);
  for (int i = 0; i < connections; ++i) {
    asio::co_spawn(context, run_client(fabric, listener.local_address(), 48, finished), rethrow_if_failed);
  }
  run_on_four_threads();
  EXPECT_EQ(finished, connections);
}

TEST_F(Threads, HandlersOnStrandKeepOrder) {
  constexpr int count = 3000;
  auto [client, server] = make_msg_pair();
  const auto strand = asio::make_strand(context);
  int next = 0;
  char byte = 0;
  for (int i = 0; i < count; ++i) {
    server.async_receive(asio::buffer(&byte, 0), asio::bind_executor(strand, [&next, i](error_code ec, std::size_t) {
                           if (!ec && next == i) ++next;
                         }));
    client.async_send(asio::const_buffer(), asio::detached);
  }
  run_on_four_threads();
  EXPECT_EQ(next, count);
}

awaitable<void> connect_with_short_timeouts(weft::fabric fabric, address server, std::atomic<int>& finished) {
  for (int round = 0; round < 12; ++round) {
    const auto timeout = std::chrono::microseconds(25 << round);
    msg_endpoint endpoint(fabric);
    char byte = 0;
    auto [ec] = co_await endpoint.async_connect(server, with_timeout(timeout, as_tuple_awaitable));
    if (!ec)
      ec =
          std::get<0>(co_await endpoint.async_receive(asio::buffer(&byte, 1), with_timeout(100us, as_tuple_awaitable)));
    EXPECT_THAT(ec, Is(asio::error::timed_out));
  }
  ++finished;
}

awaitable<void> serve_until(msg_listener& listener, const std::atomic<int>& finished, int count) {
  while (finished < count) {
    auto [ec, peer] = co_await listener.async_accept(with_timeout(300us, as_tuple_awaitable));
    if (!ec) asio::co_spawn(listener.get_executor(), echo_until_error(std::move(peer)), rethrow_if_failed);
  }
  listener.close();
}

TEST_F(Threads, TimeoutsRaceWithCompletions) {
  asio::co_spawn(context, serve_until(listener, finished, 4), rethrow_if_failed);
  for (int i = 0; i < 4; ++i)
    asio::co_spawn(context, connect_with_short_timeouts(fabric, listener.local_address(), finished), rethrow_if_failed);
  run_on_four_threads();
  EXPECT_EQ(finished, 4);
}

awaitable<void> wait_with_zero_timeout(int rounds) {
  asio::steady_timer unexpired_timer(co_await asio::this_coro::executor, asio::steady_timer::time_point::max());
  for (int round = 0; round < rounds; ++round) {
    const auto [ec] = co_await unexpired_timer.async_wait(with_timeout(0s, as_tuple_awaitable));
    EXPECT_THAT(ec, Is(asio::error::timed_out));
  }
}

// The timeout may expire on another thread before the operation has filled its cancellation slot.
TEST_F(Threads, TimeoutThatExpiresBeforeInitiationCancelsOperation) {
  for (int i = 0; i < 4; ++i)
    asio::co_spawn(context, wait_with_zero_timeout(uses_verbs() ? 200 : 10'000), rethrow_if_failed);
  run_on_four_threads();
}

template <class Stream>
awaitable<void> read_in_slices(Stream& socket, std::string& destination) {
  for (std::size_t filled = 0; filled < destination.size();) {
    const auto [ec, size] =
        co_await asio::async_read(socket, asio::buffer(destination) + filled, with_timeout(50us, as_tuple_awaitable));
    if (ec && ec != asio::error::timed_out) co_return;
    filled += size;
  }
}

TEST_F(Threads, WithTimeoutNeedsNoStrandForComposedOperation) {
  asio::local::stream_protocol::socket reader(context);
  asio::local::stream_protocol::socket writer(context);
  asio::local::connect_pair(reader, writer);
  const std::string sent = make_pattern(5000);
  std::string received(sent.size(), '\0');
  asio::co_spawn(context, read_in_slices(reader, received), rethrow_if_failed);
  const std::jthread byte_writer([&] {
    for (const char& byte : sent) asio::write(writer, asio::buffer(&byte, 1));
  });
  run_on_four_threads();
  EXPECT_TRUE(received == sent);
}

awaitable<void> write_single_bytes(stream& writer, const std::string& source) {
  for (const char& byte : source) co_await asio::async_write(writer, asio::buffer(&byte, 1), with_timeout(1h));
}

// The poll loop runs these steps inline, while the timer cancels from another thread.
TEST_F(Threads, WithTimeoutNeedsNoStrandForComposedOperationOnStream) {
  auto [reader, writer] = make_pair<stream_listener, stream>();
  const std::string sent = make_pattern(5000);
  std::string received(sent.size(), '\0');
  asio::co_spawn(context, read_in_slices(reader, received), rethrow_if_failed);
  asio::co_spawn(context, write_single_bytes(writer, sent), rethrow_if_failed);
  run_on_four_threads();
  EXPECT_TRUE(received == sent);

  const auto read = asio::async_read(reader, asio::buffer(received), with_timeout(1ms, as_pending));
  EXPECT_THAT(wait(read), Is(asio::error::timed_out));
}

TEST_F(Threads, OperationStartedOnAnotherThreadWakesLoop) {
  worker io_worker;
  msg_listener acceptor(io_worker.fabric, get_ephemeral_address());
  msg_endpoint client(io_worker.fabric);
  auto accepted = acceptor.async_accept(asio::use_future);
  client.async_connect(acceptor.local_address(), asio::use_future).get();
  msg_endpoint server = accepted.get();
  std::array<char, 8> bytes{};
  for (int round = 0; round < 100; ++round) {
    auto received = server.async_receive(asio::buffer(bytes), asio::use_future);
    client.async_send(asio::buffer("hello", 5), asio::use_future).get();
    ASSERT_EQ(received.get(), 5);
  }
  auto aborted = server.async_receive(asio::buffer(bytes), asio::use_future);
  server.close();
  EXPECT_THROW(aborted.get(), boost::system::system_error);
}

TEST_F(Threads, ConnectionsAreDistributedRoundRobin) {
  std::array<worker, 3> workers;
  listener.spread_over({workers[0].fabric, workers[1].fabric, workers[2].fabric});
  for (std::size_t i = 0; i < 6; ++i) {
    asio::co_spawn(context, run_client(fabric, listener.local_address(), 16, finished), rethrow_if_failed);
    msg_endpoint peer = wait_for_result(listener.async_accept(as_pending));
    const auto executor = peer.get_executor();
    EXPECT_TRUE(executor == workers.at(i % 3).fabric.get_executor());
    asio::co_spawn(executor, echo_until_error(std::move(peer)), rethrow_if_failed);
  }
  listener.close();
  run_until([&] { return finished == 6; });
  for (const worker& io_worker : workers) EXPECT_EQ(io_worker.fabric.stats().traffic.messages_received, 32);
}

TEST_F(Threads, RequestsAreDistributedToWorkers) {
  worker other;
  listener.spread_over({other.fabric});
  asio::co_spawn(context, run_client(fabric, listener.local_address(), 4, finished), rethrow_if_failed);
  msg_endpoint peer =
      wait_for_result(wait_for_result(listener.async_next_request(as_pending)).async_accept(as_pending));
  EXPECT_TRUE(peer.get_fabric() == other.fabric);
  asio::co_spawn(other.context, echo_until_error(std::move(peer)), rethrow_if_failed);
  run_until([&] { return finished == 1; });
}

TEST_F(Threads, ListenerMayCloseWhileWorkersAreAccepting) {
  std::array<worker, 2> workers;
  for (int stage = 0; stage < 24; stage += 2) {
    listener = msg_listener(fabric, get_ephemeral_address());
    listener.spread_over({workers[0].fabric, workers[1].fabric});
    std::list<msg_endpoint> clients;
    std::list<pending<error_code>> connects;
    for (int i = 0; i < 3; ++i)
      connects.push_back(clients.emplace_back(fabric).async_connect(listener.local_address(), as_pending));
    const auto accepted = listener.async_accept(as_pending);
    listener.async_accept(asio::detached);
    run_until([&] { return listener.stats().requests > 0; });
    run_steps(stage, accepted);
    listener.close();
    wait(accepted);
    for (const auto& connected : connects) {
      EXPECT_THAT(wait(connected), testing::AnyOf(Is(success), Is(asio::error::connection_refused)));
    }
  }
}

TEST_F(Threads, ListenerOutlivesWorker) {
  worker remaining_worker;
  listener.spread_over({worker().fabric, remaining_worker.fabric});
  const auto accepted = listener.async_accept(as_pending);
  msg_endpoint client(fabric);
  wait_for_result(client.async_connect(listener.local_address(), as_pending));
  EXPECT_TRUE(wait_for_result(accepted).get_fabric() == remaining_worker.fabric);
}

}  // namespace
}  // namespace weft::test
