// Closing a channel: graceful shutdown, destruction, and a killed or unresponsive peer.

#include <csignal>
#include <optional>
#include <thread>

#include "support/channels.hpp"
#include "support/dual_link_network.hpp"
#include "support/resources.hpp"

namespace weft::test {
namespace {

using asio::error::broken_pipe;
using asio::error::connection_reset;
using asio::error::eof;
using asio::error::operation_aborted;
using asio::error::timed_out;
using std::chrono::steady_clock;
using testing::HasSubstr;

constexpr std::uint32_t final_message_count = 200;
std::string make_final_message(std::uint32_t number) { return make_pattern(1000, number); }

awaitable<void> send_final_messages(weft::fabric fabric, address server, std::string exit_mode) {
  channel peer(fabric);
  co_await peer.async_connect(server);
  for (std::uint32_t i = 0; i < final_message_count; ++i) {
    const std::string bytes = make_final_message(i);
    co_await peer.async_send(asio::buffer(bytes));
  }
  if (exit_mode == "drop") co_return;
  co_await peer.async_shutdown();
  std::raise(SIGKILL);
}

const child_process_entry exiting_client("channel-exiting-client", [](const child_process_entry::arguments& args) {
  fabric_loop test_loop;
  asio::co_spawn(test_loop.context, send_final_messages(test_loop.fabric, address::parse(args.at(0)), args.at(1)),
                 asio::detached);
  test_loop.context.run();
});

class ChannelClose : public testing::Test, public channel_loop {
 protected:
  /// Receives only after the client has exited. Also sends the client a message that it never reads, which would make a
  /// TCP socket lose data.
  void expect_final_messages(const std::string& exit_mode, int status) {
    channel_listener listener(fabric, get_ephemeral_address());
    process child = exiting_client.start({listener.local_address().to_string(), exit_mode});
    channel peer = wait_for_result(listener.async_accept(as_pending));
    get_send_error(peer);
    EXPECT_EQ(run_blocking([&] { return child.wait(); }).status, status);
    for (std::uint32_t i = 0; i < final_message_count; ++i) ASSERT_TRUE(receive(peer) == make_final_message(i)) << i;
    EXPECT_THAT(get_receive_error(peer), Is(eof));
  }

  const std::string bytes = std::string(large_message_size, 'b');
};

TEST_F(ChannelClose, SendThenExitLosesNoMessage) { expect_final_messages("drop", 0); }

TEST_F(ChannelClose, ShutdownCompletesAfterPeerReceivesAllData) { expect_final_messages("kill", -SIGKILL); }

TEST_F(ChannelClose, ShutdownFollowsPendingSendsAndLeavesReverseDirectionOpen) {
  auto [client, server] = make_channel_pair();
  const auto sent = client.async_send(asio::buffer(bytes), as_pending);
  const auto shutdown_result = client.async_shutdown(as_pending);
  EXPECT_THAT(get_send_error(client), Is(broken_pipe));
  EXPECT_FALSE(shutdown_result.is_done());
  EXPECT_TRUE(receive(server) == bytes);
  wait_for_result(sent);
  wait_for_result(shutdown_result);
  EXPECT_THAT(get_receive_error(server), Is(eof));
  EXPECT_THAT(get_receive_error(server), Is(eof));
  EXPECT_TRUE(send_and_receive(server, client, bytes) == bytes);
}

TEST_F(ChannelClose, CloseAbortsPendingOperationsAndBypassesUnreadMessages) {
  auto [client, server] = make_channel_pair({.receive_window = 64});
  send(client, std::string(64, 'c'));
  send(server, std::string(64, 's'));
  const auto server_send = server.async_send(asio::buffer(bytes), as_pending);
  const auto client_send = client.async_send(asio::buffer(bytes), as_pending);
  client.close();
  EXPECT_FALSE(client.is_open());
  EXPECT_THAT(wait(client_send), Is(operation_aborted));
  EXPECT_THAT(wait(server_send), Is(broken_pipe));
  EXPECT_THAT(get_send_error(client), Is(asio::error::bad_descriptor));
  EXPECT_THAT(get_receive_error(client), Is(asio::error::bad_descriptor));
  EXPECT_EQ(receive(server), std::string(64, 'c'));
  EXPECT_THAT(get_receive_error(server), Is(eof));
  EXPECT_EQ(server.stats().errors, 0);
}

TEST_F(ChannelClose, TransfersWaitForConnectAndChannelReconnects) {
  channel_listener listener(fabric, get_ephemeral_address());
  channel client(fabric);
  EXPECT_THAT(get_send_error(client), Is(asio::error::not_connected));
  for (int round = 0; round < 2; ++round) {
    const auto connected = client.async_connect(listener.local_address(), as_pending);
    const auto second_connect = client.async_connect(listener.local_address(), as_pending);
    send(client, "early");
    wait_for_result(connected);
    EXPECT_THAT(wait(second_connect), Is(asio::error::already_started));
    EXPECT_THAT(wait(client.async_connect(listener.local_address(), as_pending)), Is(asio::error::already_connected));
    channel server = wait_for_result(listener.async_accept(as_pending));
    EXPECT_EQ(server.remote_address(), client.local_address());
    EXPECT_EQ(receive(server), "early");
    server.close();
    run_until([&] { return get_send_error(client) == broken_pipe; });
  }
}

TEST_F(ChannelClose, IdleChannelsLetRunReturn) {
  auto [client, server] = make_channel_pair({.peer_timeout = 100ms});
  send(client, "unread");
  run_to_completion();
  EXPECT_EQ(receive(server), "unread");
}

TEST_F(ChannelClose, OperationsSurviveMoveAndAreAbortedOnDestruction) {
  auto [client, server] = make_channel_pair();
  const auto first = server.async_receive(as_pending);
  const auto second = server.async_receive(as_pending);
  std::optional<channel> moved(std::move(server));
  send(client, "kept");
  const message first_message = wait_for_result(first);
  moved.reset();
  EXPECT_THAT(wait(second), Is(operation_aborted));
  EXPECT_THAT(get_receive_error(client), Is(eof));
  EXPECT_EQ(first_message.text(), "kept");
}

TEST_F(ChannelClose, ClosedChannelsLeakNoResources) {
  const auto exchange = [&] {
    auto [client, server] = make_channel_pair();
    EXPECT_TRUE(send_and_receive(client, server, bytes) == bytes);
  };
  const auto all_closed = [&] {
    return std::ranges::all_of(fabric.stats().ports, [](const port_stats& port) { return port.connections == 0; });
  };
  exchange();
  run_until(all_closed);
  const std::size_t before = count_open_descriptors();
  for (int i = 0; i < 3; ++i) exchange();
  // On an RDM rail, the provider's connection stays open until the next sweep of the address vector.
  EXPECT_NO_THROW(run_until([&] { return all_closed() && count_open_descriptors() <= before; }));
}

TEST_F(ChannelClose, ContextMayBeDestroyedAtAnyStage) {
  std::string receive_buffer(large_message_size, '\0');
  bool done = false;
  for (int steps = 0; !done; steps += 1 + steps) {
    std::optional<channel_loop> temporary_loop(std::in_place);
    channel_listener listener(temporary_loop->fabric, get_ephemeral_address());
    auto [client, server] = temporary_loop->make_channel_pair();
    auto lingering = temporary_loop->make_channel_pair();
    const grant exported = server.expose(asio::buffer(receive_buffer, 8), remote_access::read_write);
    channel late_client(temporary_loop->fabric);
    late_client.async_connect(listener.local_address(), as_pending);
    client.async_fetch_add(exported.ticket(), 0, 0, as_pending);
    client.async_send(asio::buffer(bytes), as_pending);
    lingering.client.async_send(asio::buffer(bytes, 1000), as_pending);
    lingering.client.close();
    const auto received = server.async_receive(asio::buffer(receive_buffer), as_pending);
    const auto idle = client.async_receive(as_pending);
    done = temporary_loop->run_steps(steps, received);
    temporary_loop.reset();
    EXPECT_TRUE(done || received.is_abandoned());
    EXPECT_TRUE(idle.is_abandoned());
    EXPECT_FALSE(client.is_open() || server.is_open() || late_client.is_open());
  }
}

TEST_F(ChannelClose, SlowReaderDoesNotTimeOut) {
  auto [client, server] = make_channel_pair({.peer_timeout = get_short_timeout() / 4, .receive_window = 64});
  send(client, std::string(64, 'c'));
  const auto sent = client.async_send(asio::buffer(bytes), as_pending);
  run_for(get_short_timeout());
  EXPECT_EQ(receive(server).size(), 64);
  EXPECT_TRUE(receive(server) == bytes);
  wait_for_result(sent);
}

/// A channel to a server in another process.
class ChannelPeer : public ChannelClose {
 protected:
  void connect_client(const channel_options& options) {
    client = channel(fabric, options);
    memory = connect_to_echo_server(client, address::parse(server.read_line()));
  }

  process server = echo_server.start({get_server_host()});
  channel client{fabric};
  ticket memory;
};

TEST_F(ChannelPeer, KilledPeerResetsPendingOperationsAndKeepsReceivedMessages) {
  connect_client({.peer_timeout = 0s});
  send(client, "final message");
  wait_for_result(client.async_next_size(as_pending));
  server.suspend();
  const auto sent = client.async_send(asio::buffer(bytes), as_pending);
  const auto put = client.async_put(asio::buffer(bytes), memory, 0, as_pending);
  const auto added = client.async_fetch_add(memory, 0, 1, as_pending);
  const auto shutdown_result = client.async_shutdown(as_pending);
  server.kill();
  EXPECT_THAT((std::array{wait(sent), wait(put), wait(added), wait(shutdown_result)}),
              testing::Each(Is(connection_reset)));
  EXPECT_FALSE(client.is_open());
  EXPECT_EQ(receive(client), "final message");
  EXPECT_THAT(get_receive_error(client), Is(connection_reset));
  EXPECT_EQ(client.stats().errors, 1);
}

TEST_F(ChannelPeer, KilledPeerIsDetectedWhileIdleAndDiscardsRendezvousOffer) {
  connect_client({.peer_timeout = 0s});
  send(client, bytes);
  EXPECT_EQ(wait_for_result(client.async_next_size(as_pending)), large_message_size);
  run_for(50ms);
  server.kill();
  run_until([&] { return !client.is_open(); });
  EXPECT_THAT(get_receive_error(client), Is(connection_reset));
}

TEST_F(ChannelPeer, SuspendedPeerTimesOut) {
  connect_client({.peer_timeout = get_short_timeout()});
  const auto start = steady_clock::now();
  ASSERT_TRUE(is_echoed(client, "alive"));
  server.suspend();
  EXPECT_THAT(get_receive_error(client), Is(timed_out));
  EXPECT_GE(steady_clock::now() - start, get_short_timeout());
  EXPECT_LT(steady_clock::now() - start, channel_options().peer_timeout);
  EXPECT_THAT(client.error_text(), HasSubstr("peer_timeout"));
}

TEST_F(ChannelPeer, LocalStallDoesNotCauseTimeout) {
  connect_client({.peer_timeout = get_short_timeout()});
  // This peer stalls too, so no heartbeat is queued afterwards.
  auto local = make_channel_pair({.peer_timeout = get_short_timeout()});
  run_for(10ms);
  std::this_thread::sleep_for(get_short_timeout() * 3 / 2);
  run_for(50ms);
  EXPECT_TRUE(is_echoed(client, "alive"));
  EXPECT_EQ(send_and_receive(local.client, local.server, "alive"), "alive");
}

TEST(ChannelWithoutLinger, CloseResetsIdlePeer) {
  channel_loop test_loop;
  auto [client, server] = test_loop.make_channel_pair({.linger = 0s});
  client.close();
  EXPECT_THAT(test_loop.get_receive_error(server), Is(asio::error::connection_reset));
}

TEST_F(ChannelPeer, LingerExpiresForSuspendedPeer) {
  if (uses_shared_memory()) GTEST_SKIP() << "a completed send is already in the peer's memory, and needs no linger";
  connect_client({.peer_timeout = 0s, .linger = 300ms});
  server.suspend();
  send(client, "unconfirmed");
  const auto start = steady_clock::now();
  client.close();
  run_to_completion();
  EXPECT_GE(steady_clock::now() - start, 300ms);
  EXPECT_THAT(client.error_text(), HasSubstr("linger"));
}

TEST_F(ChannelPeer, TransfersTimeOutWhilePeerIsSuspendedAndChannelStaysOpen) {
  connect_client({.peer_timeout = 0s});
  std::string receive_buffer(large_message_size, '?');
  const auto timeout_token = with_timeout(50ms, as_pending);
  const std::array<std::function<pending<error_code, std::size_t>()>, 4> transfers{
      [&] { return client.async_put(asio::buffer(bytes, 8), memory, 0, timeout_token); },
      [&] { return client.async_put(asio::buffer(bytes), memory, 0, timeout_token); },
      [&] { return client.async_get(asio::buffer(receive_buffer), memory, 0, timeout_token); },
      [&] { return client.async_send(asio::buffer(bytes), timeout_token); }};
  for (const auto& start : transfers) {
    // Opens the bulk rail, caches the grant's key, and makes each later message carry its key.
    for (int count = 0; count < 2; ++count)
      wait_for_result(client.async_get(asio::buffer(receive_buffer, 1), memory, 0, as_pending));
    ASSERT_TRUE(is_echoed(client, bytes));
    server.suspend();
    const error_code result = wait(start());
    // A NIC serves remote access without the peer process.
    if (!uses_verbs() || &start == &transfers.back()) {
      EXPECT_THAT(result, Is(timed_out));
    }
    server.resume();
    EXPECT_TRUE(is_echoed(client, "nothing else arrives")) << client.error_text();
  }
}

TEST(ChannelLinkFailure, CutLinkTimesOut) {
  SKIP_WITHOUT_DUAL_LINK_NETWORK();
  dual_link_network network;
  process server = network.start_server(echo_server.make_command({dual_link_network::get_server_host(0)}));
  log_capture log;
  channel_loop test_loop(log.make_options(dual_link_network::get_client_ports()));
  channel client(test_loop.fabric, {.peer_timeout = get_short_timeout()});
  const ticket memory = test_loop.connect_to_echo_server(client, address::parse(server.read_line()));
  const std::string bytes(large_message_size, 'b');
  test_loop.wait_for_result(client.async_put(asio::buffer(bytes), memory, 0, as_pending));
  network.cut_link(0);
  const auto put = client.async_put(asio::buffer(bytes), memory, 0, as_pending);
  EXPECT_THAT(test_loop.get_receive_error(client), Is(timed_out));
  EXPECT_THAT(test_loop.wait(put), Is(timed_out));
  test_loop.run_until([&] { return log.log_contains("has failed"); });
}

}  // namespace
}  // namespace weft::test
