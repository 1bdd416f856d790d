// What an endpoint with introductions gets from its channels: exact revocation, linger, liveness and scale.

#include <netinet/tcp.h>

#include <csignal>
#include <list>

#include "features/rdm_endpoint/rdm_fixture.hpp"
#include "support/channels.hpp"
#include "support/credentials.hpp"
#include "support/dual_link_network.hpp"
#include "support/plain_socket.hpp"
#include "support/resources.hpp"

namespace weft::test {
namespace {

class RdmGuarantee : public RdmFixture {};

INSTANTIATE_TEST_SUITE_P(On, RdmGuarantee, testing::ValuesIn(get_channel_providers()), get_provider_label);

// Sends `args[2]` messages, and closes. With `args[3]`, it ends a phase after each that many messages, and then stays
// outside its event loop. `args[4]` is then their size, and `args[5]` a key file.
const child_process_entry phase_sender("rdm-phase-sender", [](const child_process_entry::arguments& args) {
  const bool has_phases = args.size() > 3;
  rdm_loop self(fabric_options{.provider = args[0], .tls = {.pre_shared_key_file = has_phases ? args[5] : ""}});
  rdm_endpoint endpoint = self.open();
  const peer destination = endpoint.add_peer(address::parse(args[1]));
  asio::signal_set start_signal(self.context, SIGUSR1);
  self.wait_for_result(endpoint.async_flush(destination, as_pending));
  child_process_entry::print_line("joined");
  self.wait(start_signal.async_wait(as_pending));
  const std::string text = make_pattern(has_phases ? std::stoul(args[4]) : 4000);
  for (std::uint64_t tag = 0; tag < std::stoul(args[2]); ++tag) {
    self.send(endpoint, destination, text, tag);
    if (has_phases && (tag + 1) % std::stoul(args[3]) == 0) self.run_to_completion();
  }
  child_process_entry::print_line("sent");
  if (has_phases) ::pause();
  endpoint.close();
  child_process_entry::print_line("closed");
  self.run_to_completion();
});

TEST_P(RdmGuarantee, CloseDeliversCompletedSendsToSlowReceiver) {
  rdm_endpoint server = open();
  process child = phase_sender.start({GetParam(), server.local_address().to_string(), "100"});
  run_blocking([&] { return child.read_line(); });
  child.signal(SIGUSR1);
  EXPECT_EQ(child.read_line(), "sent");
  EXPECT_EQ(child.read_line(), "closed");
  for (std::uint64_t tag = 0; tag < 100; ++tag) ASSERT_EQ(receive(server, match::any(), 4000).tag, tag);
  EXPECT_EQ(run_blocking([&] { return child.wait(); }).status, 0);
}

// The sender runs all its phases while `receiver` is outside its event loop, and the reverse.
void exchange_in_phases(rdm_loop& receiver, const std::string& provider, unsigned message_count, unsigned phase_size,
                        unsigned size, const std::string& key_file = {}) {
  rdm_endpoint server = receiver.open({.peer_timeout = 20ms});
  process child = phase_sender.start({provider, server.local_address().to_string(), std::to_string(message_count),
                                      std::to_string(phase_size), std::to_string(size), key_file});
  receiver.run_blocking([&] { return child.read_line(); });
  child.signal(SIGUSR1);
  ASSERT_EQ(child.read_line(), "sent");
  child.suspend();  // Also stops a provider's own threads.
  const std::string text = make_pattern(size);
  for (std::uint64_t tag = 0; tag < message_count; ++tag) {
    const auto next = receiver.receive(server, match::any(), text.size());
    ASSERT_EQ(next.tag, tag);
    ASSERT_TRUE(next.text == text);
  }
  receiver.run_to_completion();
  EXPECT_EQ(receiver.wait_for_event(server).kind, peer_event::joined);
  EXPECT_THAT(receiver.wait(server.async_next_event(with_timeout(150ms, as_pending))), Is(asio::error::timed_out));
}

TEST_P(RdmGuarantee, RunReturnsWhileReceiverIsOutsideItsEventLoop) {
  exchange_in_phases(*this, GetParam(), 490, 490, 4000);  // A full window.
  exchange_in_phases(*this, GetParam(), 12, 1, 4000);
  if (on_rxm && !uses_verbs())
    exchange_in_phases(*this, GetParam(), 4000, 4000, 64);  // More packets than a provider queues.
}

TEST_P(RdmGuarantee, EncryptedRunReturnsWhileReceiverIsOutsideItsEventLoop) {
  const test_credentials credentials;
  const tls_options key = credentials.make_key();
  rdm_loop receiver(fabric_options{.provider = GetParam(), .tls = key});
  exchange_in_phases(receiver, GetParam(), 490, 490, 4000, key.pre_shared_key_file);
}

// Sends a message of `args[2]` bytes with tag 1, and then a short one with tag 2.
const child_process_entry announcing_sender("rdm-announcing-sender", [](const child_process_entry::arguments& args) {
  rdm_loop self(args[0]);
  rdm_endpoint endpoint = self.open();
  const peer destination = endpoint.add_peer(address::parse(args[1]));
  const std::string large(std::stoul(args[2]), 'x');
  const auto sent = rdm_loop::start_send(endpoint, destination, large, 1);
  self.send(endpoint, destination, "later", 2);
  self.wait_for_result(endpoint.async_flush(destination, as_pending));
  child_process_entry::print_line("announced");
  self.wait_for_result(sent);
});

TEST_P(RdmGuarantee, FrozenSenderOfLargeMessageDoesNotBlockOtherSenders) {
  const std::size_t size = uses_verbs() ? large_message_size : 32 << 20;
  for (const bool freezes_in_transfer : {false, true}) {
    rdm_endpoint server = open();
    rdm_endpoint other = open();
    const peer to_server = other.add_peer(server.local_address());
    process child = announcing_sender.start({GetParam(), server.local_address().to_string(), std::to_string(size)});
    run_blocking([&] { return child.read_line(); });
    std::string buffer(size, '.');
    if (!freezes_in_transfer) child.suspend();
    const auto first = server.async_receive_from(asio::buffer(buffer), match::any(), as_pending);
    if (freezes_in_transfer) {
      run_until([&] { return buffer.front() == 'x'; });
      child.suspend();
    }
    send(other, to_server, "queued", 3);
    // The transfer may have ended before the signal, and a NIC reads from a frozen process.
    if (wait_for_result(first).tag == 1 && freezes_in_transfer) continue;
    EXPECT_EQ(first.value().tag, 3U);
    const auto second = server.async_receive_from(asio::buffer(buffer), match::any(), as_pending);
    send(other, to_server, "new", 4);
    EXPECT_EQ(wait_for_result(second).tag, 4U);
    child.resume();
    const received_message large = receive(server, match::any(), size);
    EXPECT_TRUE(large.text == std::string(size, 'x')) << large.tag;
    EXPECT_EQ(receive(server).text, "later");
    EXPECT_EQ(run_blocking([&] { return child.wait(); }).status, 0);
  }
}

TEST_P(RdmGuarantee, KilledPeerAffectsNoOtherAndLeavesNoFile) {
  rdm_endpoint server = open({.peer_timeout = 50ms});
  rdm_endpoint other = open();
  const peer to_server = other.add_peer(server.local_address());
  send(other, to_server, "before", 1'000'000);
  process child = phase_sender.start({GetParam(), server.local_address().to_string(), "999999"});
  const std::string process_id = "-" + std::to_string(child.id()) + "-";
  run_blocking([&] { return child.read_line(); });
  child.signal(SIGUSR1);
  receive(server, match::tag(50), 4000);
  child.kill();
  while (wait_for_event(server).kind != peer_event::left) {
  }
  send(other, to_server, "after", 1'000'000);
  EXPECT_EQ(receive(server, match::tag(1'000'000)).text, "before");
  EXPECT_EQ(receive(server, match::tag(1'000'000)).text, "after");
  EXPECT_EQ(server.peer_count(), 1U);
  for (const auto& file : std::filesystem::directory_iterator("/dev/shm"))
    EXPECT_FALSE(file.path().string().contains("weft-rdm" + process_id));
}

TEST_P(RdmGuarantee, FlushFailsOnceIfResetHasLostEarlierMessage) {
  rdm_endpoint client = open({.peer_timeout = 50ms});
  process child = phase_sender.start({GetParam(), client.local_address().to_string(), "0"});
  run_blocking([&] { return child.read_line(); });
  const peer destination = wait_for_event(client).peer;
  std::ignore = client.add_peer(destination.address());
  child.suspend();
  send(client, destination, "lost");
  child.kill();
  EXPECT_EQ(wait_for_event(client).kind, peer_event::left);
  const rdm_endpoint restarted(fabric, destination.address());
  EXPECT_THAT(wait(client.async_flush(destination, as_pending)), Is(asio::error::connection_reset));
  EXPECT_THAT(wait(client.async_flush(destination, as_pending)), Is(success));
}

TEST_P(RdmGuarantee, SimultaneousFirstSendsLeaveOneChannelForEachPair) {
  std::list<rdm_endpoint> endpoints;
  constexpr std::size_t endpoint_count = 4;
  while (endpoints.size() < endpoint_count) endpoints.push_back(open());
  for (rdm_endpoint& sender : endpoints) {
    for (const rdm_endpoint& receiver : endpoints) {
      if (&sender == &receiver) continue;
      for (const char* text : {"1", "2"})
        std::ignore = start_send(sender, sender.add_peer(receiver.local_address()), text);
    }
  }
  for (rdm_endpoint& receiver : endpoints) {
    for (const rdm_endpoint& sender : endpoints) {
      if (&sender == &receiver) continue;
      for (const char* text : {"1", "2"})
        EXPECT_EQ(receive(receiver, match::any().from(receiver.add_peer(sender.local_address()))).text, text);
    }
    EXPECT_EQ(receiver.peer_count(), endpoint_count - 1);
  }
  run_until([&] {
    std::uint64_t connection_count = 0;
    for (const port_stats& port : fabric.stats().ports) connection_count += port.connections;
    return connection_count == endpoint_count * (endpoint_count - 1);
  });
}

TEST_P(RdmGuarantee, FullWindowBlocksNoLargeMessageInOtherDirection) {
  rdm_endpoint client = open();
  rdm_endpoint server = open({.receive_window = 4096});
  const peer to_server = client.add_peer(server.local_address());
  for (int count = 0; count < 100; ++count) std::ignore = start_send(client, to_server, "unmatched");
  run_until([&] { return client.stats().credit_stalls > 0; });
  const std::string large = make_long_pattern(large_message_size);
  const auto sent = start_send(server, server.add_peer(client.local_address()), large);
  EXPECT_TRUE(receive(client, match::any(), large.size()).text == large);
  EXPECT_THAT(wait(sent), Is(success));
}

TEST_P(RdmGuarantee, LargeMessageArrivesIfAndOnlyIfItsSendSucceeds) {
  rdm_endpoint client = open();
  rdm_endpoint server = open();
  const peer to_server = client.add_peer(server.local_address());
  wait_for_result(client.async_flush(to_server, as_pending));
  const std::string large = make_long_pattern(large_message_size);
  std::string buffer(large.size(), '\0');
  for (const bool cancels_send : {true, false}) {
    for (int steps = 0; steps < 64; steps += 1 + steps / 2) {
      const auto sent = start_send(client, to_server, large);
      const auto received = server.async_receive_from(asio::buffer(buffer), match::any(), as_pending);
      run_steps(steps, received);
      cancels_send ? sent.cancel() : received.cancel();
      if (!cancels_send && wait(received).failed()) {
        EXPECT_TRUE(receive(server, match::any(), large.size()).text == large);
      } else if (wait(sent).failed()) {
        send(client, to_server, "instead");
        EXPECT_EQ(wait_for_result(received).size, 7U);
      } else {
        EXPECT_EQ(wait_for_result(received).size, large.size());
        EXPECT_TRUE(buffer == large);
      }
      wait(sent);
    }
  }
  EXPECT_EQ(server.stats().errors, 0U);
}

TEST(RdmNames, PeersOutsideTheirEventLoopDoNotBlockOtherNames) {
  if (uses_rdm_rails()) GTEST_SKIP() << "a fabric with RDM rails does not allow shared memory";
  rdm_loop self("shm");
  rdm_loop idle_loop("shm");
  rdm_endpoint client(self.fabric, self.get_unused_address());
  std::list<rdm_endpoint> idle_peers;
  while (idle_peers.size() < 64) {
    const rdm_endpoint& idle_peer = idle_peers.emplace_back(idle_loop.fabric, self.get_unused_address());
    std::ignore = self.start_send(client, client.add_peer(idle_peer.local_address()), "unread");
  }
  self.run_for(150ms);  // Ten retries for each peer would fill the send buffer of a shared socket.
  rdm_endpoint other(self.fabric, self.get_unused_address());
  self.send(other, other.add_peer(client.local_address()), "request");
  EXPECT_EQ(self.receive(client).text, "request");
}

class RdmSockets : public testing::Test {
 protected:
  void SetUp() override {
    if (uses_verbs() || uses_rdm_rails()) GTEST_SKIP() << "the test accesses the sockets of provider tcp";
  }

  /// The accepting ends of the connections between the two endpoints.
  static std::vector<int> find_sockets(const rdm_endpoint& first, const rdm_endpoint& second) {
    std::vector<int> sockets = find_connected_sockets(first.local_address().port());
    sockets.append_range(find_connected_sockets(second.local_address().port()));
    return sockets;
  }

  /// Returns when both endpoints have noticed.
  void cut_connection(const rdm_endpoint& first, const rdm_endpoint& second) {
    const std::uint64_t first_error_count = first.stats().errors;
    const std::uint64_t second_error_count = second.stats().errors;
    for (const int socket : find_sockets(first, second)) ::shutdown(socket, SHUT_RDWR);
    self.run_until(
        [&] { return first.stats().errors > first_error_count && second.stats().errors > second_error_count; });
  }

  rdm_loop self{"tcp"};
};

// Without keepalive, an idle peer would be taken for a vanished host.
TEST_F(RdmSockets, LinkFromSimultaneousFirstSendsHasKeepalive) {
  for (int round = 0; round < 8; ++round) {
    rdm_endpoint first = self.open();
    rdm_endpoint second = self.open();
    std::ignore = self.start_send(first, first.add_peer(second.local_address()), "first");
    self.send(second, second.add_peer(first.local_address()), "second");
    self.receive(first);
    self.receive(second);
    self.run_until([&] { return find_sockets(first, second).size() == 1; });
    int idle_seconds = 0;
    socklen_t size = sizeof idle_seconds;
    ASSERT_EQ(::getsockopt(find_sockets(first, second).front(), IPPROTO_TCP, TCP_KEEPIDLE, &idle_seconds, &size), 0);
    EXPECT_EQ(idle_seconds, 1);
  }
}

TEST_F(RdmSockets, ReconnectingStopsAtLimitOfUnreceivedMessages) {
  rdm_endpoint sender = self.open();
  rdm_endpoint receiver = self.open({.receive_window = 4096});
  const peer destination = sender.add_peer(receiver.local_address());
  for (int window_count = 0; window_count <= 32; ++window_count) {
    for (int count = 0; count < 4096 / 256; ++count) self.send(sender, destination, "");
    self.wait_for_result(sender.async_flush(destination, as_pending));
    cut_connection(sender, receiver);
  }
  const auto sent = self.start_send(sender, destination, "");
  self.run_for(100ms);
  EXPECT_FALSE(sent.is_done());
  for (int count = 0; count < 4096 / 256; ++count) self.receive(receiver);
  EXPECT_THAT(self.wait(sent), Is(success));
}

TEST_F(RdmSockets, GetFailsAndPeersReconnectWithoutEvents) {
  rdm_endpoint client = self.open();
  rdm_endpoint server = self.open();
  const peer owner = client.add_peer(server.local_address());
  const std::string memory(32 << 20, 'x');
  std::string buffer(memory.size(), '\0');
  const grant exposed = server.expose(asio::buffer(memory), remote_access::read);
  const auto pending_get = client.async_get(asio::buffer(buffer), owner, exposed.ticket(), 0, as_pending);
  self.run_until([&] { return client.stats().bytes_zero_copy > 0; });
  ASSERT_FALSE(pending_get.is_done());
  for (const int socket : find_connected_sockets(server.local_address().port())) ::shutdown(socket, SHUT_RDWR);
  EXPECT_THAT(self.wait(pending_get), Is(asio::error::connection_reset));
  self.wait_for_result(client.async_get(asio::buffer(buffer), owner, exposed.ticket(), 0, as_pending));
  EXPECT_TRUE(buffer == memory);
  EXPECT_EQ(self.wait_for_event(client).kind, peer_event::joined);
  EXPECT_THAT(self.wait(client.async_next_event(with_timeout(10ms, as_pending))), Is(asio::error::timed_out));
}

// Prints its address, which is `args[0]` if given. Each message that it receives is a ticket, which it fills until that
// is denied.
const child_process_entry remote_writer("rdm-remote-writer", [](const child_process_entry::arguments& args) {
  rdm_loop self(get_channel_provider());
  rdm_endpoint endpoint(self.fabric,
                        args.empty() ? address(dual_link_network::get_server_host(0), 0) : address::parse(args[0]));
  child_process_entry::print_line(endpoint.local_address().to_string());
  for (;;) {
    const auto request = self.receive(endpoint);
    const ticket target = ticket::parse(request.text);
    const std::string data(target.size(), 'w');
    while (!self.wait(endpoint.async_put(asio::buffer(data), request.sender, target, 0, as_pending)).failed()) {
    }
    self.send(endpoint, request.sender, "denied");
  }
});

class RdmBetweenHosts : public testing::Test {
 protected:
  void SetUp() override {
    if (uses_shared_memory()) GTEST_SKIP() << "shared memory uses no network link";
    SKIP_WITHOUT_DUAL_LINK_NETWORK();
    network.emplace();
    self.emplace(
        fabric_options{.provider = get_channel_provider(), .interfaces = dual_link_network::get_client_ports()});
  }

  std::optional<dual_link_network> network;
  std::optional<rdm_loop> self;
};

TEST_F(RdmBetweenHosts, NoByteArrivesAfterRevocationOnSlowLink) {
  network->throttle_link(0, 100);
  process writer = network->start_server(remote_writer.make_command({}));
  rdm_endpoint endpoint(self->fabric);
  const peer remote = endpoint.add_peer(address::parse(writer.read_line()));
  for (const bool is_dropped : {false, true}) {
    std::string memory(uses_verbs() ? 1 << 20 : 4 << 20, '.');
    grant exposed = endpoint.expose(asio::buffer(memory), remote_access::write);
    self->send(endpoint, remote, exposed.ticket().to_string());
    // A NIC's write causes no event here.
    while (memory[100'000] != 'w') self->run_for(1ms);
    is_dropped ? void(exposed = {}) : self->wait_for_result(exposed.async_revoke(as_pending));
    std::ranges::fill(memory, '.');
    EXPECT_EQ(self->receive(endpoint).text, "denied");
    EXPECT_EQ(memory.find('w'), std::string::npos);
  }
}

TEST_F(RdmBetweenHosts, VanishedHostLeavesButStoppedProcessDoesNot) {
  process writer = network->start_server(remote_writer.make_command({}));
  rdm_endpoint endpoint(self->fabric, {.peer_timeout = 200ms});
  self->wait_for_result(endpoint.async_flush(endpoint.add_peer(address::parse(writer.read_line())), as_pending));
  EXPECT_EQ(self->wait_for_event(endpoint).kind, peer_event::joined);
  const auto event = endpoint.async_next_event(as_pending);
  writer.suspend();
  self->run_for(3500ms);  // A silent host would have left after 3 s.
  EXPECT_FALSE(event.is_done());
  network->cut_link(0);
  EXPECT_EQ(self->wait_for_result(event).kind, peer_event::left);
}

TEST_F(RdmBetweenHosts, DiscoveredRailTakesOverFromCutLink) {
  process writer = network->start_server(remote_writer.make_command({"0.0.0.0:0"}));
  const address server(dual_link_network::get_server_host(0), address::parse(writer.read_line()).port());
  rdm_endpoint endpoint(self->fabric, {.discover_rails = true});
  const peer remote = endpoint.add_peer(server);
  self->wait_for_result(endpoint.async_flush(remote, as_pending));
  EXPECT_EQ(self->wait_for_event(endpoint).kind, peer_event::joined);
  self->run_until([&] {
    return std::ranges::count_if(self->fabric.stats().ports,
                                 [](const port_stats& port) { return port.connections > 0; }) >= 2;
  });
  const auto event = endpoint.async_next_event(as_pending);
  network->cut_link(0);
  std::string memory(large_message_size, '.');
  grant exposed = endpoint.expose(asio::buffer(memory), remote_access::write);
  self->send(endpoint, remote, exposed.ticket().to_string());
  while (memory.back() != 'w') self->run_for(1ms);
  exposed = {};
  EXPECT_EQ(self->receive(endpoint).text, "denied");
  EXPECT_FALSE(event.is_done());
}

TEST_F(RdmBetweenHosts, SendReachesHostThatRebootedDuringHandshake) {
  if (uses_verbs()) GTEST_SKIP() << "a NIC repeats its connection request for about a minute";
  process writer = network->start_server(remote_writer.make_command({}));
  const std::string server_address = writer.read_line();
  writer.suspend();
  rdm_endpoint endpoint(self->fabric);
  const auto flushed = endpoint.async_flush(endpoint.add_peer(address::parse(server_address)), as_pending);
  self->run_for(200ms);  // The server's kernel acknowledges the request.
  network->cut_link(0);
  writer.kill();
  network->restore_link(0);
  const process restarted = network->start_server(remote_writer.make_command({server_address}));
  EXPECT_THAT(self->wait(flushed), Is(success));
}

// Opens `args[2]` endpoints, each of which exchanges a message with the server.
const child_process_entry many_clients("rdm-many-clients", [](const child_process_entry::arguments& args) {
  raise_descriptor_limit(16'384);
  rdm_loop self(args[0]);
  std::list<rdm_endpoint> clients;
  while (clients.size() < std::stoul(args[2])) {
    rdm_endpoint& client = clients.emplace_back(self.open());
    self.send(client, client.add_peer(address::parse(args[1])), "request");
    EXPECT_EQ(self.receive(client).text, "reply");
  }
  self.receive(clients.front());
});

const child_process_entry unprivileged_server("rdm-unprivileged-server", [](const child_process_entry::arguments&) {
  drop_privileges();
  fabric_loop self(fabric_options{});
  rdm_endpoint server(self.fabric, fabric_loop::get_ephemeral_address());
  child_process_entry::print_line(server.local_address().to_string());
  for (std::array<char, 8> buffer{}; server.peer_count() < 100;) {
    const envelope request =
        self.wait_for_result(server.async_receive_from(asio::buffer(buffer), match::any(), as_pending));
    EXPECT_EQ(server.provider(), "verbs");
    self.wait_for_result(server.async_send_to(asio::buffer("reply", 5), request.sender, 0, as_pending));
  }
  EXPECT_EQ(server.stats().errors, 0U);
});

TEST(OnVerbs, RdmEndpointServes100PeersUnderDefaultMemlockLimit) {
  if (!uses_verbs()) GTEST_SKIP() << "only verbs locks memory";
  process server = unprivileged_server.start({});
  const process clients = many_clients.start({"verbs", server.read_line(), "100"});
  const process_result result = server.wait();
  EXPECT_EQ(result.status, 0) << result;
}

}  // namespace
}  // namespace weft::test
