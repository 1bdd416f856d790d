// When a channel uses shared memory, and its resource usage. The general channel tests run on it as SharedMemory.*.

#include <boost/asio/executor_work_guard.hpp>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <filesystem>
#include <list>
#include <set>
#include <thread>

#include "base/mapped_pages.hpp"
#include "features/shared_memory/local_loop.hpp"
#include "support/network.hpp"
#include "support/resources.hpp"
#include "transport/shm/poller.hpp"

namespace weft::test {
namespace {

using testing::HasSubstr;

/// Connects two fabrics with different options. Holds the client's error, and the accepted channel if any.
struct cross_fabric_connection {
  cross_fabric_connection(local_loop& client_loop, local_loop& server_loop)
      : client(client_loop.fabric), listener(server_loop.fabric, fabric_loop::get_ephemeral_address()) {
    const auto accepted = listener.async_accept(as_pending);
    const auto connected = client.async_connect(listener.local_address(), as_pending);
    client_loop.run_until([&] {
      server_loop.context.restart();
      server_loop.context.poll();
      return connected.is_done() && (connected.error() ? listener.stats().failed > 0 : accepted.is_done());
    });
    error = connected.error();
    if (accepted.is_done()) server.emplace(std::move(accepted.value()));
  }

  channel client;
  channel_listener listener;
  std::optional<channel> server;
  error_code error;
};

class SameHost : public testing::Test, public local_loop {
 protected:
  port_stats get_provider_stats(const std::string& name) {
    port_stats total;
    for (const port_stats& port : fabric.stats().ports) {
      if (port.provider != name) continue;
      total.connections += port.connections;
      total.wakeups += port.wakeups;
      total.traffic += port.traffic;
    }
    return total;
  }
};

TEST_F(SameHost, ChannelUsesSharedMemoryAndKeepsAddresses) {
  auto [client, server] = make_channel_pair();
  EXPECT_EQ(client.provider(), "shm");
  EXPECT_EQ(server.provider(), "shm");
  EXPECT_EQ(client.remote_address(), latest_listener->local_address());
  EXPECT_EQ(server.local_address(), client.remote_address());
  EXPECT_EQ(server.remote_address(), client.local_address());
  EXPECT_EQ(send_and_receive(client, server, "hello"), "hello");
  ASSERT_EQ(client.rails().size(), 1U);
  EXPECT_EQ(client.rails().front().provider, "shm");
  EXPECT_EQ(get_provider_stats("shm").connections, 2U);
  EXPECT_EQ(get_provider_stats("shm").traffic.messages_sent, 1U);
  EXPECT_EQ(get_provider_stats(get_test_provider()).connections, 0U);
}

TEST_F(SameHost, StreamUsesSharedMemory) {
  auto [client, server] = make_pair<stream_listener, stream>();
  EXPECT_EQ(client.provider(), "shm");
  EXPECT_EQ(server.provider(), "shm");
}

TEST_F(SameHost, AcceptedChannelUsesWorkerFabric) {
  local_loop worker;
  channel_listener listener(fabric, get_ephemeral_address());
  listener.spread_over({worker.fabric});
  const auto work = asio::make_work_guard(worker.context);
  const std::jthread thread([&](const std::stop_token& stop) {
    const std::stop_callback stop_callback(stop, [&] { worker.context.stop(); });
    worker.context.run();
  });
  channel client(fabric);
  channel server = connect(client, listener);
  EXPECT_EQ(server.provider(), "shm");
  EXPECT_EQ(server.get_executor(), asio::any_io_executor(worker.context.get_executor()));
  const auto received = server.async_receive(asio::bind_executor(context, as_pending));
  send(client, make_long_pattern(large_message_size));
  EXPECT_TRUE(wait_for_result(received).text() == make_long_pattern(large_message_size));
}

TEST_F(SameHost, EitherSideSelectsNetworkByProviderNameOrOption) {
  local_loop named_provider_loop(get_test_provider());
  local_loop shm_disabled_loop({}, false);
  for (local_loop* other : {&named_provider_loop, &shm_disabled_loop}) {
    EXPECT_EQ(cross_fabric_connection(*other, *this).client.provider(), get_test_provider());
    log_text.clear();
    EXPECT_EQ(cross_fabric_connection(*this, *other).server->provider(), get_test_provider());
    wait_for_log("has named another provider");
    EXPECT_EQ(other->log_text, "");
  }
}

TEST_F(SameHost, ShmProviderRequiresSharedMemory) {
  local_loop shm_only_loop("shm");
  EXPECT_EQ(cross_fabric_connection(shm_only_loop, *this).client.provider(), "shm");
  EXPECT_EQ(cross_fabric_connection(*this, shm_only_loop).server->provider(), "shm");

  local_loop named_provider_loop(get_test_provider());
  for (const auto& [client_loop, server_loop] :
       {std::pair(&shm_only_loop, &named_provider_loop), std::pair(&named_provider_loop, &shm_only_loop)}) {
    const cross_fabric_connection failed(*client_loop, *server_loop);
    EXPECT_THAT(failed.error, Is(asio::error::connection_refused));
    EXPECT_THAT(failed.client.error_text(), HasSubstr("cannot use shared memory"));
    EXPECT_FALSE(failed.server);
  }
}

TEST_F(SameHost, ShmProviderSupportsNoMsgEndpoint) {
  local_loop shm_only_loop("shm");
  EXPECT_THROW(msg_listener(shm_only_loop.fabric, get_ephemeral_address()), setup_error);
  const msg_listener listener(fabric, get_ephemeral_address());
  msg_endpoint client(shm_only_loop.fabric);
  EXPECT_THAT(shm_only_loop.wait(client.async_connect(listener.local_address(), as_pending)), Is(error::no_provider));
}

TEST_F(SameHost, AddressListKeepsNetworkRailsButDiscoveryUsesSharedMemory) {
  channel_listener listener(fabric, address("0.0.0.0", 0));
  const std::vector<address> addresses{{get_routes()[0].server, listener.local_address().port()},
                                       {get_routes()[1].server, listener.local_address().port()}};
  channel multi_address_client(fabric);
  wait_for_result(multi_address_client.async_connect(addresses, as_pending));
  EXPECT_EQ(multi_address_client.provider(), get_test_provider());

  channel discovering_client(fabric, {.discover_rails = true});
  wait_for_result(discovering_client.async_connect(addresses[0], as_pending));
  EXPECT_EQ(discovering_client.provider(), "shm");
}

TEST_F(SameHost, TicketsAreValidOnNetworkConnections) {
  auto [client, server] = make_channel_pair();
  auto [local, remote] = make_msg_pair();
  std::string memory = "exposed";
  const grant exported = server.expose(asio::buffer(memory), remote_access::read);
  std::string read_data(memory.size(), '\0');
  wait_for_result(local.async_get(asio::buffer(read_data), exported.ticket(), 0, as_pending));
  EXPECT_EQ(read_data, memory);
}

TEST_F(SameHost, RawTicketIsLimitedToItsGrant) {
  auto [client, server] = make_channel_pair();
  std::string memory = "exposed";
  const grant exported = server.expose(asio::buffer(memory, 4), remote_access::read);
  const raw_ticket raw = exported.ticket().raw();
  const ticket overstated_ticket = ticket::from_raw(raw.address, raw.key, memory.size());
  std::string read_data(memory.size(), '-');
  EXPECT_THAT(wait(client.async_get(asio::buffer(read_data), overstated_ticket, 0, as_pending)),
              Is(asio::error::access_denied));
  EXPECT_THAT(wait(client.async_put(asio::buffer(read_data, 4), overstated_ticket, 0, as_pending)),
              Is(asio::error::access_denied));
  wait_for_result(client.async_get(asio::buffer(read_data, 4), overstated_ticket, 0, as_pending));
  EXPECT_EQ(read_data, "expo---");
  EXPECT_EQ(memory, "exposed");
}

TEST_F(SameHost, RemoteAccessNeedsNeitherTheListenerNorADescriptor) {
  auto [client, server] = make_pair<channel_listener, channel>();
  std::string memory(large_message_size, '\0');
  const descriptor_exhaustion exhaustion;
  for (int round = 0; round < 3; ++round) {
    const grant dropped = server.expose(asio::buffer(memory), remote_access::write);
    wait_for_result(client.async_put(asio::buffer(memory.data(), 8), dropped.ticket(), 8, as_pending));
    wait_for_result(client.async_put(asio::buffer(memory.data(), 8), dropped.ticket(), 8, as_pending));
  }
  EXPECT_EQ(send_and_receive(client, server, "alive"), "alive");
}

/// A link on which every poll finds a message. Real traffic would not do: its credit packets cause full polls.
/// `poll_duration` simulates the time of each message's handler.
class saturated_link final : private detail::shm::poller::link {
 public:
  saturated_link(const fabric& owner, std::chrono::microseconds poll_duration)
      : engine_(detail::engine::from(detail::access::core(owner))), poll_duration_(poll_duration) {
    pages_.get_bytes().front() = std::byte{1};  // A header that is never consumed.
    incoming_messages_ = &reader_;
    const detail::engine::guard lock(*engine_);
    engine_->use_service<detail::shm::poller>().wake(*this);
  }

  int full_poll_count = 0;
  int max_message_only_polls = 0;  // Consecutive ones.

 private:
  bool poll() override {
    ++full_poll_count;
    message_only_polls_ = 0;
    std::this_thread::sleep_for(poll_duration_);
    return true;
  }
  bool receive_message() override {
    max_message_only_polls = std::max(max_message_only_polls, ++message_only_polls_);
    std::this_thread::sleep_for(poll_duration_);
    return true;
  }
  bool try_sleep() override { return false; }

  std::shared_ptr<detail::engine> engine_;
  std::chrono::microseconds poll_duration_;
  detail::mapped_pages pages_{detail::queue_memory::size};
  std::atomic<std::uint64_t> consumed_ = 0;
  detail::message_reader reader_{{pages_.get_bytes().data(), &consumed_}};
  int message_only_polls_ = 0;
};

TEST_F(SameHost, RemoteAccessIsServedWhileEveryPollFindsAMessage) {
  local_loop initiator_loop;  // On the target's fabric, starting a put would itself cause a full poll.
  cross_fabric_connection connection(initiator_loop, *this);
  std::string memory(4, '-');
  const grant exported = connection.server->expose(asio::buffer(memory), remote_access::write);
  const auto work = asio::make_work_guard(context);
  saturated_link busy_link(fabric, {});
  for (const std::string data : {"abcd", "efgh", "ijkl"}) {
    const auto put = connection.client.async_put(asio::buffer(data), exported.ticket(), 0, as_pending);
    initiator_loop.run_until([&] {
      context.restart();
      context.poll_one();
      return put.is_done();
    });
    EXPECT_EQ(memory, data);
  }
  EXPECT_LT(busy_link.max_message_only_polls, 16);
}

TEST_F(SameHost, PollerChecksRingsAfterAtMost16PollsOrOneSlowPass) {
  // The engine reads the clock at least once in 8 polls.
  for (const auto& [microseconds, poll_limit] : {std::pair{0, 15}, std::pair{200, 8}}) {
    saturated_link busy_link(fabric, std::chrono::microseconds(microseconds));
    run_until([&] { return busy_link.full_poll_count >= 20; });
    EXPECT_LE(busy_link.max_message_only_polls, poll_limit) << "each poll takes " << microseconds << " us";
  }
}

TEST_F(SameHost, GetFromDroppedGrantLeavesEachByteOldOrNew) {
  auto [client, server] = make_channel_pair();
  std::string memory(8 * large_message_size, 'n');
  std::string destination(memory.size(), 'o');
  grant exported = server.expose(asio::buffer(memory), remote_access::read);
  const auto get = client.async_get(asio::buffer(destination), exported.ticket(), 0, as_pending);
  run_until([&] { return destination.front() == 'n'; });
  exported = {};
  std::ranges::fill(memory, 'x');
  wait(get);
  EXPECT_EQ(destination.find_first_not_of("no"), std::string::npos);
}

TEST_F(SameHost, NoWakeupWhileBothSidesPoll) {
  fabric = weft::fabric(context.get_executor(), {.busy_poll = std::chrono::microseconds::max()});
  auto [client, server] = make_channel_pair();
  // Busy polling may be suspended for the first few, as after any polling window without a completion.
  for (int count = 0; count < 200; ++count) send_and_receive(client, server, "warm");
  const std::uint64_t before = get_provider_stats("shm").wakeups;
  for (int count = 0; count < 200; ++count) send_and_receive(server, client, "hot");
  EXPECT_EQ(get_provider_stats("shm").wakeups, before);
}

TEST_F(SameHost, SleepingSideWakesThroughDescriptor) {
  local_loop no_poll_loop;
  no_poll_loop.fabric = weft::fabric(no_poll_loop.context.get_executor(), {.busy_poll = 0us});
  cross_fabric_connection connection(*this, no_poll_loop);
  for (int round = 0; round < 20; ++round) {
    const auto received = connection.server->async_receive(as_pending);
    no_poll_loop.context.restart();
    no_poll_loop.context.poll();  // Returns only when the engine sleeps.
    const std::uint64_t before = no_poll_loop.fabric.stats().wakeups;
    send(connection.client, "wake up");
    run_steps(2, connection.client.async_next_size(with_timeout(0ms, as_pending)));  // The message may wait for a pass.
    EXPECT_EQ(no_poll_loop.wait_for_result(received).text(), "wake up");
    EXPECT_GT(no_poll_loop.fabric.stats().wakeups, before);
  }
}

TEST_F(SameHost, IdleChannelReleasesPagesAndLeavesNoFile) {
  const auto get_max_rss = [] { return std::ranges::max(get_link_mappings(), {}, &link_mapping::rss_bytes).rss_bytes; };
  constexpr std::size_t limit = std::size_t{128} << 10U;
  {
    // Heartbeats must not count as traffic.
    auto [client, server] = make_channel_pair({.peer_timeout = get_short_timeout()});
    EXPECT_EQ(get_link_mappings().size(), 2U);
    EXPECT_LE(get_max_rss(), limit);
    std::string memory = make_long_pattern(60'000);
    const grant exported = server.expose(asio::buffer(memory), remote_access::read_write);
    for (int round = 0; round < 2; ++round) {
      for (int count = 0; count < 8; ++count) {
        EXPECT_TRUE(send_and_receive(client, server, memory) == memory);
        std::string copy(memory.size(), '\0');
        wait_for_result(client.async_get(asio::buffer(copy), exported.ticket(), 0, as_pending));
        wait_for_result(client.async_put(asio::buffer(copy), exported.ticket(), 0, as_pending));
      }
      EXPECT_TRUE(memory == make_long_pattern(60'000));
      run_until([&] { return get_max_rss() <= limit; });
    }
  }
  run_until([] { return get_link_mappings().empty(); });
}

TEST_F(SameHost, ManyConcurrentConnectsAllUseSharedMemory) {
  const std::size_t count = uses_verbs() ? 20 : 300;
  if (!raise_descriptor_limit(12 * count)) GTEST_SKIP() << "the hard RLIMIT_NOFILE is too low";
  channel_listener listener(fabric, get_ephemeral_address());
  std::list<channel> clients;
  std::vector<pending<error_code>> connects;
  while (clients.size() < count) {
    connects.push_back(clients.emplace_back(fabric).async_connect(listener.local_address(), as_pending));
  }
  for (const auto& connected : connects) wait_for_result(connected);
  run_until([&] {
    return get_provider_stats("shm").connections == 2 * count &&
           get_provider_stats(get_test_provider()).connections == 0;
  });
}

TEST_F(SameHost, AcceptedChannelsHaveUniqueAddresses) {
  SKIP_WITHOUT_NAMESPACES();
  if (uses_verbs()) GTEST_SKIP() << "RDMA devices do not move into a network namespace";
  const network_namespace small_port_range;
  small_port_range.run(
      "echo 40000 40031 >/proc/sys/net/ipv4/ip_local_port_range; echo 0 >/proc/sys/net/ipv4/tcp_max_tw_buckets");
  const auto guard = small_port_range.enter();
  channel_listener listener(fabric, address("127.0.0.1", 7000));
  std::list<channel> endpoints;
  std::set<address> remote_addresses;
  while (endpoints.size() < 16) {
    channel& client = endpoints.emplace_back(fabric);
    EXPECT_TRUE(remote_addresses.insert(endpoints.emplace_back(connect(client, listener)).remote_address()).second);
    EXPECT_EQ(client.provider(), "shm");
    // Short-lived channels make the kernel cycle through its ephemeral ports.
    channel temporary_client(fabric);
    connect(temporary_client, listener);
  }
  // The kernel picks ports at random, so continue until it has reused that of an open channel.
  for (int count = 0; count < 1000 && listener.stats().requests == listener.stats().accepted; ++count) {
    channel temporary_client(fabric);
    EXPECT_FALSE(remote_addresses.contains(connect(temporary_client, listener).remote_address()));
  }
  EXPECT_EQ(listener.stats().failed, 0U);
  EXPECT_GT(listener.stats().requests, listener.stats().accepted) << "no port was reused";
}

TEST_F(SameHost, FallsBackToNetworkWhenDescriptorsAreLow) {
  channel_listener listener(fabric, get_ephemeral_address());
  channel client(fabric);
  const descriptor_exhaustion exhaustion(24);
  channel server = connect(client, listener);
  EXPECT_EQ(client.provider(), get_test_provider());
  EXPECT_EQ(send_and_receive(client, server, "hello"), "hello");
  wait_for_log("ulimit -n");
}

}  // namespace
}  // namespace weft::test
