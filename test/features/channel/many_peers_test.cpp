// Many peers, slow links and unreachable hosts. None of them may block the event loop.

#include <poll.h>
#include <rdma/fabric.h>

#include <list>

#include "features/rdm_endpoint/rdm_fixture.hpp"
#include "support/channels.hpp"
#include "support/dual_link_network.hpp"
#include "support/plain_socket.hpp"
#include "support/resources.hpp"

namespace weft::test {
namespace {

std::size_t get_peer_count() { return uses_verbs() ? 100 : 1500; }

/// Opens idle channels to `args[0]`, and closes them gracefully on SIGUSR1.
const child_process_entry many_peers("many-peers", [](const child_process_entry::arguments& args) {
  raise_descriptor_limit(2 * get_peer_count());
  channel_loop test_loop;
  asio::signal_set close_signal(test_loop.context, SIGUSR1);
  std::list<channel> channels;
  while (channels.size() < get_peer_count()) {
    channel& next = channels.emplace_back(test_loop.fabric, channel_options{.peer_timeout = 0s});
    test_loop.wait_for_result(next.async_connect(address::parse(args.at(0)), as_pending));
  }
  test_loop.wait(close_signal.async_wait(as_pending));
  channels.clear();
  test_loop.run_to_completion();
});

class ManyPeers : public testing::TestWithParam<int>, public channel_loop {
 protected:
  [[nodiscard]] std::uint64_t count_connections() const {
    std::uint64_t count = 0;
    for (const port_stats& port : fabric.stats().ports) count += port.connections;
    return count;
  }
};

TEST_P(ManyPeers, DisconnectsAreProcessedInBatchesAndDoNotAffectOtherChannels) {
  if (!raise_descriptor_limit(2 * get_peer_count())) GTEST_SKIP() << "the hard RLIMIT_NOFILE is too low";
  auto [client, server] = make_channel_pair();
  channel_listener listener(fabric, get_ephemeral_address(), {.peer_timeout = 0s});
  process peers = many_peers.start({listener.local_address().to_string()});
  std::list<channel> accepted;
  while (accepted.size() < get_peer_count()) accepted.push_back(wait_for_result(listener.async_accept(as_pending)));

  peers.signal(GetParam());
  std::uint64_t open_count = count_connections();
  std::uint64_t max_closed_per_handler = 0;
  run_until([&] {
    const std::uint64_t before = std::exchange(open_count, count_connections());
    max_closed_per_handler = std::max(max_closed_per_handler, before - open_count);
    return open_count == 2;
  });
  EXPECT_LE(max_closed_per_handler, 32U);
  EXPECT_EQ(send_and_receive(client, server, "unaffected"), "unaffected");
  const error_code expected = GetParam() == SIGKILL ? error_code(asio::error::connection_reset) : asio::error::eof;
  for (channel& accepted_channel : accepted) ASSERT_THAT(get_receive_error(accepted_channel), Is(expected));
}

INSTANTIATE_TEST_SUITE_P(, ManyPeers, testing::Values(SIGKILL, SIGUSR1),
                         [](const auto& info) { return info.param == SIGKILL ? "Killed" : "Closing"; });

class ManyPeersKilled : public testing::Test, public channel_loop {};

TEST_F(ManyPeersKilled, ProviderClosesBoundedSocketCountBetweenTimers) {
  if (uses_verbs() || FI_VERSION_GE(fi_version(), FI_VERSION(1, 18)))
    GTEST_SKIP() << "this provider limits the work of one poll itself";
  if (!raise_descriptor_limit(2 * get_peer_count())) GTEST_SKIP() << "the hard RLIMIT_NOFILE is too low";
  channel_listener listener(fabric, get_ephemeral_address(), {.peer_timeout = 0s});
  process peers = many_peers.start({listener.local_address().to_string()});
  std::list<channel> accepted;
  while (accepted.size() < get_peer_count()) accepted.push_back(wait_for_result(listener.async_accept(as_pending)));
  std::vector<pollfd> open_sockets;
  for (const int fd : find_connected_sockets(listener.local_address().port())) open_sockets.push_back({.fd = fd});
  ASSERT_EQ(open_sockets.size(), get_peer_count());

  peers.kill();
  asio::steady_timer timer(context);
  std::size_t max_closed_count = 0;
  run_until([&, is_waiting = std::make_shared<bool>()] {
    if (std::exchange(*is_waiting, true)) return open_sockets.empty();
    // A socket reports POLLHUP only once the provider has shut down this end too.
    ::poll(open_sockets.data(), open_sockets.size(), 0);
    max_closed_count =
        std::max(max_closed_count, std::erase_if(open_sockets, [](const pollfd& entry) { return entry.revents != 0; }));
    timer.expires_after(0s);
    timer.async_wait([is_waiting](error_code /*ec*/) { *is_waiting = false; });
    return open_sockets.empty();
  });
  EXPECT_LE(max_closed_count, 3 * 256U);
}

TEST(SlowLink, PartialPacketResetsPeerTimeout) {
  if (uses_verbs()) GTEST_SKIP() << "packets on verbs are 8 KiB at most";
  SKIP_WITHOUT_DUAL_LINK_NETWORK();
  dual_link_network network;
  process server = network.start_server(echo_server.make_command({dual_link_network::get_server_host(0)}));
  channel_loop test_loop;
  channel client(test_loop.fabric, {.peer_timeout = 2s});
  test_loop.connect_to_echo_server(client, address::parse(server.read_line()));
  // After the packet size has grown, each echo is one packet, which takes over 3 s.
  const std::string message = make_long_pattern(400'000);
  network.throttle_link(0, 1);
  test_loop.send(client, message);
  test_loop.send(client, message);
  for (int count = 0; count < 2; ++count) EXPECT_TRUE(test_loop.receive(client) == message);
}

/// The client host, and an unassigned address on its subnet.
class UnreachableHost : public testing::Test {
 protected:
  void SetUp() override {
    SKIP_WITHOUT_DUAL_LINK_NETWORK();
    network.emplace();
    test_loop.emplace(
        fabric_options{.provider = get_test_provider(), .interfaces = dual_link_network::get_client_ports()});
  }

  /// Runs a 100 ms timer for 5 s, longer than two failed lookups. A blocking lookup would delay it by 2 s.
  void expect_timer_not_delayed(const std::function<void()>& on_tick = [] {}) {
    using clock = std::chrono::steady_clock;
    asio::steady_timer timer(test_loop->context);
    for (const auto end = clock::now() + 5s; clock::now() < end;) {
      timer.expires_after(100ms);
      test_loop->wait(timer.async_wait(as_pending));
      on_tick();
      ASSERT_LT(clock::now() - timer.expiry(), 1500ms);
    }
  }

  const address unreachable_address{"192.168.1.99", 7000};
  std::optional<dual_link_network> network;
  std::optional<channel_loop> test_loop;
};

TEST_F(UnreachableHost, SendDoesNotBlockEventLoop) {
  for (const rdm_options& options : {rdm_options(), plain_options}) {
    rdm_endpoint endpoint(test_loop->fabric, {dual_link_network::get_client_host(0), 0}, options);
    const peer unreachable_peer = endpoint.add_peer(unreachable_address);
    const auto sent = endpoint.async_send_to(asio::buffer("x", 1), unreachable_peer, 1, as_pending);
    expect_timer_not_delayed([&, ticks = 0]() mutable {
      if (++ticks == 30) endpoint.remove_peer(unreachable_peer);
    });
    endpoint.close();
    EXPECT_THAT(test_loop->wait(sent), Is(asio::error::operation_aborted));
  }
}

TEST_F(UnreachableHost, ConnectDoesNotDelayAccept) {
  channel_listener listener(test_loop->fabric, {dual_link_network::get_client_host(0), 0});
  const auto connect_to_listener = [&] {
    channel client(test_loop->fabric);
    test_loop->connect(client, listener);
  };
  connect_to_listener();  // Opens the domain.
  channel failing_client(test_loop->fabric);
  auto connected = failing_client.async_connect(unreachable_address, as_pending);
  expect_timer_not_delayed([&] {
    if (connected.is_done()) connected = failing_client.async_connect(unreachable_address, as_pending);
    connect_to_listener();
  });
}

}  // namespace
}  // namespace weft::test
