// Peers in other processes that start late, are stopped, are killed and restart.

#include <array>
#include <csignal>
#include <deque>
#include <set>

#include "features/rdm_endpoint/rdm_fixture.hpp"
#include "support/resources.hpp"

namespace weft::test {
namespace {

class RdmPeers : public RdmFixture {
 protected:
  process start(const child_process_entry& entry, const address& local_address) const {
    return entry.start({GetParam(), local_address.to_string()});
  }
};

INSTANTIATE_TEST_SUITE_P(On, RdmPeers, testing::ValuesIn(get_channel_providers()), get_provider_label);

constexpr std::size_t large_size = 2 << 20;

// Prints its ticket, and echoes messages until it receives "quit".
const child_process_entry rdm_echo_server("rdm-echo", [](const child_process_entry::arguments& arguments) {
  rdm_loop self(arguments[0]);
  rdm_endpoint endpoint(self.fabric, address::parse(arguments[1]));
  std::string memory = make_pattern(large_size);
  const grant exposed = endpoint.expose(asio::buffer(memory), remote_access::read_write);
  child_process_entry::print_line(exposed.ticket().to_string());
  for (auto request = self.receive(endpoint); request.text != "quit"; request = self.receive(endpoint)) {
    self.send(endpoint, request.sender, request.text);
  }
});

const child_process_entry caller("rdm-caller", [](const child_process_entry::arguments& arguments) {
  rdm_loop self(arguments[0]);
  rdm_endpoint endpoint = self.open();
  child_process_entry::print_line("open");
  self.send(endpoint, endpoint.add_peer(address::parse(arguments[1])), "hello");
  EXPECT_EQ(self.receive(endpoint).text, "welcome");
});

// Starts a rendezvous send, and waits to be killed.
const child_process_entry large_sender("rdm-large-sender", [](const child_process_entry::arguments& arguments) {
  rdm_loop self(arguments[0]);
  rdm_endpoint endpoint = self.open();
  const peer destination = endpoint.add_peer(address::parse(arguments[1]));
  const std::string eager = make_pattern(200000);
  const std::string large = make_pattern(large_size);
  self.send(endpoint, destination, eager, 1);
  const auto offered = rdm_loop::start_send(endpoint, destination, large, 2);
  self.wait_for_result(endpoint.async_flush(destination, as_pending));
  child_process_entry::print_line("sent");
  self.wait(offered);
});

const child_process_entry streamer("rdm-streamer", [](const child_process_entry::arguments& arguments) {
  rdm_loop self(arguments[0]);
  rdm_endpoint endpoint = self.open();
  const peer destination = endpoint.add_peer(address::parse(arguments[1]));
  const std::string text = make_pattern(4000);
  for (std::uint64_t tag = 0; tag < 1000; ++tag) self.send(endpoint, destination, text, tag);
  self.wait_for_result(endpoint.async_flush(destination, as_pending));
});

const child_process_entry timeout_client("rdm-timeout-client", [](const child_process_entry::arguments& arguments) {
  rdm_loop self(arguments[0]);
  rdm_endpoint endpoint = self.open();
  const peer destination = endpoint.add_peer(address::parse(arguments[1]));
  EXPECT_THAT(self.wait(endpoint.async_flush(destination, with_timeout(50ms, as_pending))), Is(asio::error::timed_out));
});

TEST_P(RdmPeers, ClientsCanStartBeforeServer) {
  const address fixed = get_unused_address();
  std::deque<process> clients;
  for (int count = 0; count < 4; ++count) clients.emplace_back(caller.make_command({GetParam(), fixed.to_string()}));
  for (process& client : clients) client.read_line();
  rdm_endpoint server(fabric, fixed);
  std::set<peer> senders;
  while (senders.size() < clients.size()) senders.insert(receive(server).sender);
  for (const peer& sender : senders) send(server, sender, "welcome");
  for (process& client : clients) EXPECT_EQ(run_blocking([&] { return client.wait(); }).status, 0);
}

TEST_P(RdmPeers, RestartKeepsPeerHandleAndInvalidatesTickets) {
  const address fixed = get_unused_address();
  rdm_endpoint client = open({.peer_timeout = 0ms});
  const peer server = client.add_peer(fixed);
  std::array<char, 8> buffer{};
  const auto get = [&](const ticket& remote_ticket) {
    return wait(client.async_get(asio::buffer(buffer), server, remote_ticket, 0, as_pending));
  };

  process first = start(rdm_echo_server, fixed);
  const ticket stale_ticket = ticket::parse(first.read_line());
  EXPECT_THAT(get(stale_ticket), Is(success));
  EXPECT_EQ(wait_for_event(client).kind, peer_event::joined);
  first.kill();

  // The context has not run since the kill, so the client has not detected it.
  process second = start(rdm_echo_server, fixed);
  const ticket new_ticket = ticket::parse(second.read_line());
  EXPECT_THAT(get(stale_ticket), Is(asio::error::access_denied));
  EXPECT_THAT(get(new_ticket), Is(success));
  const peer_event event = wait_for_event(client);
  EXPECT_EQ(event.kind, peer_event::restarted);
  EXPECT_EQ(event.peer, server);
  second.kill();

  process third = start(rdm_echo_server, fixed);
  third.read_line();
  send(client, server, "not lost");
  EXPECT_EQ(receive(client, match::any().from(server)).text, "not lost");
  EXPECT_THAT(wait(client.async_fetch_add(server, new_ticket, 0, 1, as_pending)), Is(asio::error::access_denied));
  third.kill();
}

TEST_P(RdmPeers, SenderKilledWithUnmatchedLargeMessagesIsRemoved) {
  rdm_endpoint server = open({.peer_timeout = 200ms});
  process sender = start(large_sender, server.local_address());
  run_blocking([&] { return sender.read_line(); });
  sender.kill();
  std::string buffer(large_size, '\0');
  const auto pending_receive = server.async_receive_from(asio::buffer(buffer), match::tag(2), as_pending);
  EXPECT_EQ(wait_for_event(server).kind, peer_event::joined);
  EXPECT_EQ(wait_for_event(server).kind, peer_event::left);
  EXPECT_EQ(server.peer_count(), 0U);
  EXPECT_TRUE(receive(server, match::tag(1), large_size).text == make_pattern(200000));

  rdm_endpoint other = open();
  send(other, other.add_peer(server.local_address()), "alive", 2);
  EXPECT_EQ(wait_for_result(pending_receive).size, 5U);
}

TEST_P(RdmPeers, FrozenPeerStaysJoinedAndTransferCancelsImmediately) {
  const address fixed = get_unused_address();
  process child = start(rdm_echo_server, fixed);
  const ticket remote_ticket = ticket::parse(child.read_line());
  rdm_endpoint client = open({.peer_timeout = 40ms});
  const peer server = client.add_peer(fixed);
  std::string buffer(large_size, 'x');
  wait_for_result(client.async_get(asio::buffer(buffer, 1), server, remote_ticket, 0, as_pending));
  wait_for_event(client);
  const auto event = client.async_next_event(as_pending);

  child.suspend();
  const auto pending_get = client.async_get(asio::buffer(buffer) + 1, server, remote_ticket, 0, as_pending);
  pending_get.cancel();
  EXPECT_THAT(wait(pending_get), Is(asio::error::operation_aborted));
  run_for(200ms);
  child.resume();
  send(client, server, "awake?");
  EXPECT_EQ(receive(client).text, "awake?");
  EXPECT_EQ(buffer.find_first_not_of('x', 1), std::string::npos) << "the buffer was written after the handler ran";
  EXPECT_FALSE(event.is_done());
}

TEST_P(RdmPeers, CancellingZeroCopyTransferKeepsEndpointOpen) {
  if (uses_verbs()) GTEST_SKIP() << "this provider reads from a frozen process";
  const address fixed = get_unused_address();
  process child = start(rdm_echo_server, fixed);
  const ticket remote_ticket = ticket::parse(child.read_line());
  rdm_endpoint client = open({.zero_copy = true});
  const peer server = client.add_peer(fixed);
  std::string buffer(large_size, 'x');
  wait_for_result(client.async_get(asio::buffer(buffer), server, remote_ticket, 0, as_pending));
  child.suspend();
  const auto pending_get = client.async_get(asio::buffer(buffer), server, remote_ticket, 0, as_pending);
  pending_get.cancel(asio::cancellation_type::total);
  EXPECT_THAT(wait(pending_get), Is(asio::error::operation_aborted));
  child.resume();
  wait_for_result(client.async_get(asio::buffer(buffer), server, remote_ticket, 0, as_pending));
}

TEST_P(RdmPeers, RunReturnsAfterEachPhase) {
  const address fixed = get_unused_address();
  process child = start(rdm_echo_server, fixed);
  const ticket remote_ticket = ticket::parse(child.read_line());
  rdm_endpoint client = open();
  const peer server = client.add_peer(fixed);
  std::array<char, 8> buffer{};
  const grant exposed = client.expose(asio::buffer(buffer), remote_access::read);
  for (int phase = 0; phase < 10; ++phase) {
    const auto sent = start_send(client, server, "phase");
    run_to_completion();
    EXPECT_THAT(sent.error(), Is(success));
    const auto received = client.async_receive_from(asio::buffer(buffer), match::any(), as_pending);
    const auto added = client.async_fetch_add(server, remote_ticket, 0, 1, as_pending);
    run_to_completion();
    EXPECT_EQ(received.value().size, 5U);
    EXPECT_THAT(added.error(), Is(success));
  }
  send(client, server, "quit");
  EXPECT_EQ(run_blocking([&] { return child.wait(); }).status, 0);
}

TEST_P(RdmPeers, StreamOfSeveralWindowsArrivesInOrder) {
  rdm_endpoint server = open();
  process child = start(streamer, server.local_address());
  const std::string text = make_pattern(4000);
  for (std::uint64_t tag = 0; tag < 1000; ++tag) {
    const received_message next = receive(server, match::any(), text.size());
    ASSERT_EQ(next.tag, tag);
    ASSERT_TRUE(next.text == text);
  }
  EXPECT_EQ(run_blocking([&] { return child.wait(); }).status, 0);
}

TEST_P(RdmPeers, ClientThatTimedOutBeforeServerPollsDoesNotAffectOthers) {
  rdm_endpoint server = open();
  process child = start(timeout_client, server.local_address());
  EXPECT_EQ(child.wait().status, 0);
  rdm_endpoint other = open();
  send(other, other.add_peer(server.local_address()), "alive");
  EXPECT_EQ(receive(server).text, "alive");
}

TEST_P(RdmPeers, DisconnectedPeersLeakNoMemoryOrDescriptors) {
  rdm_endpoint server = open();
  const auto run_clients = [&](std::size_t count) {
    std::deque<rdm_endpoint> clients;
    while (clients.size() < count) {
      rdm_endpoint& client = clients.emplace_back(open());
      send(client, client.add_peer(server.local_address()), "hello");
      send(server, receive(server).sender, "welcome");
      EXPECT_EQ(receive(client).text, "welcome");
    }
    for (rdm_endpoint& client : clients) {
      client.close();
      while (wait_for_event(server).kind != peer_event::left) {
      }
    }
  };
  // The fabric keeps what the first clients make it open: their domain, and the descriptors of its route lookups. With
  // RDM rails it also keeps a receive for each rail that was open at once, and a closing rail can overlap the next.
  run_clients(6);
  const std::size_t descriptors = count_open_descriptors();
  const std::size_t before = get_heap_bytes();
  for (int round = 0; round < 10; ++round) run_clients(1);
  EXPECT_EQ(server.peer_count(), 0U);
  run_until([&] { return count_open_descriptors() <= descriptors + 2 && get_heap_bytes() < before + 16384; });
}

}  // namespace
}  // namespace weft::test
