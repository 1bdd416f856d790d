// Operations that end while the test driver holds one of their copies. A wait inside the event loop would hang these.

#include <boost/asio/bind_executor.hpp>

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "memory/cuda/copy_buffer.hpp"
#include "stress/cuda/gpu.hpp"

namespace weft::test {
namespace {

constexpr auto aborted = asio::error::operation_aborted;

class CudaCancellation : public cuda_fixture {
 protected:
  void SetUp() override {
    SKIP_ON_REAL_GPU();
    controls->rejects_registration = true;  // A NIC needs no copy.
  }

  void reconnect() { channels = make_channel_pair({.linger = 0s}); }
  void wait_for_closed_handles() {
    run_until([&] { return (run_for(1ms), controls->open_handle_count == 0); });
  }

  connected_pair<channel> channels = make_channel_pair({.linger = 0s});
  channel& client = channels.client;
  channel& server = channels.server;
  test_memory host{fabric, memory_kind::host, pattern};
  test_memory device{fabric, memory_kind::device, pattern};
};

TEST_F(CudaCancellation, CloseDefersCompletionsUntilTheCopyHasStopped) {
  const auto sent = start_paused([&] { return client.async_send(device.get_buffer(8), as_pending); });
  client.close();
  EXPECT_THAT(resume_and_wait(sent), Is(aborted));

  reconnect();
  send(server, "message");
  const auto received = start_paused([&] { return client.async_receive(device.get_buffer(), as_pending); });
  client.close();
  EXPECT_THAT(resume_and_wait(received), Is(aborted));

  reconnect();
  const grant source = server.expose(host.get_buffer(), remote_access::read);
  const auto get = start_paused([&] { return client.async_get(device.get_buffer(), source.ticket(), 0, as_pending); });
  client.close();
  EXPECT_THAT(resume_and_wait(get), Is(aborted));

  reconnect();
  grant destination = server.expose(device.get_buffer(), remote_access::write);
  const auto put =
      start_paused([&] { return client.async_put(host.get_buffer(), destination.ticket(), 0, as_pending); });
  server.close();
  EXPECT_THAT(resume_and_wait(destination.async_revoke(as_pending)), Is(success));
  EXPECT_TRUE(wait(put));
}

TEST_F(CudaCancellation, MessageFollowsTheCopyOfACancelledPut) {
  const grant exposed = server.expose(device.get_buffer(), remote_access::write);
  const auto put = start_paused([&] { return client.async_put(host.get_buffer(), exposed.ticket(), 0, as_pending); });
  put.cancel();
  EXPECT_THAT(wait(put), Is(aborted));
  const auto sent = client.async_send(host.get_buffer(8), as_pending);
  EXPECT_THAT(resume_and_wait(server.async_next_size(as_pending)), Is(success));
  wait_for_result(sent);
}

TEST_F(CudaCancellation, MessageBehindACancelledPutEndsByCancellationOrDisconnection) {
  const grant exposed = server.expose(device.get_buffer(), remote_access::write);
  const auto put = start_paused([&] { return client.async_put(host.get_buffer(), exposed.ticket(), 0, as_pending); });
  put.cancel();
  EXPECT_THAT(wait(put), Is(aborted));
  const auto cancelled = client.async_send(host.get_buffer(8), as_pending);
  const auto interrupted = client.async_send(host.get_buffer(8), as_pending);
  cancelled.cancel();
  EXPECT_THAT(wait(cancelled), Is(aborted));
  server.close();
  EXPECT_THAT(wait(interrupted), Is(asio::error::connection_reset));
  set_paused(false);
}

TEST_F(CudaCancellation, DestroyedContextDestroysDeferredHandlers) {
  for (const bool is_send : {true, false}) {
    const auto handler_state = std::make_shared<int>();
    const auto handler = [handler_state](error_code, std::size_t) { ADD_FAILURE() << "the handler was invoked"; };
    const long use_count = handler_state.use_count();
    std::optional<channel_loop> other(std::in_place);
    const test_memory memory(other->fabric, memory_kind::device);
    auto pair = other->make_channel_pair({.linger = 0s});
    other->send(pair.server, "message");
    const int copy_count = controls->started_copy_count;
    set_paused(true);
    is_send ? pair.client.async_send(memory.get_buffer(8), handler)
            : pair.client.async_receive(memory.get_buffer(), handler);
    other->run_until([&] { return (other->run_for(1ms), controls->started_copy_count > copy_count); });
    pair.client.close();
    other->run_for(10ms);
    set_paused(false);
    other.reset();
    EXPECT_EQ(handler_state.use_count(), use_count);
  }
}

TEST_F(CudaCancellation, CopyOfAWithdrawnMessagePrecedesTheNextMessage) {
  controls->rejects_registration = false;
  const std::string expected = pattern.substr(1) + 'x';
  const test_memory source(fabric, memory_kind::device, expected);
  const auto received = server.async_receive(device.get_buffer(), as_pending);
  const auto withdrawn = start_paused([&] { return client.async_send(host.get_buffer(), as_pending); });
  withdrawn.cancel();
  EXPECT_THAT(wait(withdrawn), Is(aborted));
  const auto sent = client.async_send(source.get_buffer(), as_pending);
  EXPECT_THAT(resume_and_wait(received), Is(success));
  wait_for_result(sent);
  EXPECT_TRUE(device.read() == expected);
}

TEST_F(CudaCancellation, LongMessagesArePipelinedAndCanBeWithdrawn) {
  // The pipeline is shorter than the message, so the send cannot complete.
  const auto received = server.async_receive(device.get_buffer(), as_pending);
  const auto from_host = start_paused([&] { return client.async_send(host.get_buffer(), as_pending); });
  run_for(20ms);
  from_host.cancel();
  EXPECT_THAT(wait(from_host), Is(aborted));
  send(client, "");
  EXPECT_THAT(resume_and_wait(received), Is(success));
  EXPECT_EQ(received.value(), 0U);

  // This one is announced before any copy.
  set_paused(true);
  const auto mixed = client.async_send(std::array{host.get_buffer(5), device.get_buffer()}, as_pending);
  EXPECT_EQ(wait_for_result(server.async_next_size(as_pending)), test_memory_size + 5);
  const auto into_message = start_paused([&] { return server.async_receive(as_pending); });
  mixed.cancel();
  EXPECT_THAT(resume_and_wait(mixed), Is(aborted));
  send(client, "next");
  EXPECT_EQ(wait_for_result(into_message).text(), "next");
}

TEST_F(CudaCancellation, LateCancellationRecoversTheMessage) {
  constexpr std::size_t size = test_memory_size / 2;
  // The send succeeds when the whole message is in the receive's buffer.
  for (int step_count = 0;; ++step_count) {
    const auto received = server.async_receive(device.get_buffer(), as_pending);
    wait_for_result(client.async_send(host.get_buffer(size, 1), as_pending));
    run_steps(step_count, received);
    ASSERT_TRUE(step_count > 0 || !received.is_done());
    if (received.is_done()) break;
    set_paused(true);
    received.cancel();
    EXPECT_THAT(resume_and_wait(received), Is(aborted));
    device.write(pattern);
    EXPECT_TRUE(receive(server) == pattern.substr(1, size));
  }
}

TEST_F(CudaCancellation, ReceiveThatIsQueuedOnItsExecutorRecoversTheMessage) {
  constexpr std::size_t size = test_memory_size / 2;
  for (const bool is_destroyed : {false, true}) {
    std::optional<asio::io_context> handler_context(std::in_place);
    std::optional<error_code> result;
    server.async_receive(device.get_buffer(), asio::bind_executor(handler_context->get_executor(),
                                                                  [&](error_code ec, std::size_t) { result = ec; }));
    const std::uint64_t message_count = server.stats().messages_received;
    wait_for_result(client.async_send(host.get_buffer(size, 1), as_pending));
    // It is counted when it leaves the session. Its handler is dispatched before any later one.
    run_until([&] { return (run_for(1ms), server.stats().messages_received > message_count); });
    EXPECT_EQ(send_and_receive(server, client, "later"), "later");
    std::jthread destroyer;
    start_paused([&] {
      is_destroyed ? void(destroyer = std::jthread([&] { handler_context.reset(); })) : server.cancel();
      return 0;
    });
    if (!is_destroyed) handler_context->poll();
    EXPECT_EQ(send_and_receive(server, client, "the loop runs"), "the loop runs");
    EXPECT_FALSE(result);
    set_paused(false);
    if (is_destroyed) {
      destroyer.join();
    } else {
      run_until([&] { return (run_for(1ms), handler_context->poll(), result.has_value()); });
      EXPECT_THAT(*result, Is(aborted));
    }
    device.write(pattern);
    EXPECT_TRUE(receive(server) == pattern.substr(1, size));
  }
}

TEST_F(CudaCancellation, LateReadThroughAHandleLeavesZeros) {
  if (client.provider() != "shm") GTEST_SKIP() << "CUDA IPC needs shared memory";
  controls->opens_own_handles = true;
  const test_memory source(fabric, memory_kind::exported, pattern);
  const std::string zeros(test_memory_size, '\0');
  controls->rejects_allocation = true;

  const grant destination = server.expose(device.get_buffer(), remote_access::write);
  const auto put =
      start_paused([&] { return client.async_put(source.get_buffer(), destination.ticket(), 0, as_pending); });
  put.cancel();
  EXPECT_THAT(wait(put), Is(aborted));
  const auto later_put = client.async_put(source.get_buffer(8), destination.ticket(), 0, as_pending);
  EXPECT_THAT(resume_and_wait(later_put), Is(success));
  EXPECT_TRUE(device.read() == pattern.substr(0, 8) + zeros.substr(8));

  for (const bool is_closed : {false, true}) {
    grant exposed = server.expose(source.get_buffer(), remote_access::read);
    const auto get =
        start_paused([&] { return client.async_get(device.get_buffer(), exposed.ticket(), 0, as_pending); });
    if (is_closed) server.close();
    exposed = {};
    EXPECT_THAT(resume_and_wait(get), Is(is_closed ? asio::error::connection_reset : asio::error::access_denied));
    EXPECT_TRUE(device.read() == zeros);
  }
  channels = {channel(fabric), channel(fabric)};
  wait_for_closed_handles();
}

TEST_F(CudaCancellation, IdleDeviceBufferIsFreedAfterThePeerHasClosedIt) {
  if (client.provider() != "shm") GTEST_SKIP() << "CUDA IPC needs shared memory";
  controls->opens_own_handles = true;
  wait_for_closed_handles();
  const grant exposed = server.expose(device.get_buffer(8, 8), remote_access::write);
  const auto put = [&] { wait_for_result(client.async_put(device.get_buffer(8), exposed.ticket(), 0, as_pending)); };
  put();
  const int free_count = controls->free_count;
  const int early_free_count = controls->early_free_count;
  controls->delays_next_close = true;
  wait_for_closed_handles();
  put();
  run_until([&] { return (run_for(1ms), controls->free_count > free_count); });
  EXPECT_EQ(controls->early_free_count, early_free_count);
}

TEST_F(CudaCancellation, PeersBeyondThePinnedLimitUsePageableMemory) {
  constexpr std::size_t pair_count = 18;  // Each has two windows of 16 MiB.
  constexpr std::size_t size = 4096;
  const test_memory destination(fabric, memory_kind::device);
  const grant exposed = server.expose(destination.get_buffer(), remote_access::write);
  std::vector<connected_pair<channel>> pairs;
  while (pairs.size() < pair_count) pairs.push_back(make_channel_pair());
  std::vector<pending<error_code, std::size_t>> puts;
  for (auto& pair : pairs) {
    const std::size_t offset = puts.size() * size;
    puts.push_back(pair.client.async_put(device.get_buffer(size, offset), exposed.ticket(), offset, as_pending));
  }
  for (const auto& put : puts) wait_for_result(put);
  EXPECT_LE(controls->pinned_size, driver::max_pinned_size);
  EXPECT_TRUE(log_contains("limit of 512 MiB of pinned staging memory"));
  EXPECT_TRUE(destination.read(pair_count * size) == pattern.substr(0, pair_count * size));
}

}  // namespace
}  // namespace weft::test
