// Endpoints with introductions, within one process.

#include <array>
#include <set>
#include <unordered_set>

#include "features/rdm_endpoint/rdm_fixture.hpp"
#include "support/network.hpp"

namespace weft::test {
namespace {

using testing::HasSubstr;

class Rdm : public RdmFixture {
 protected:
  rdm_endpoint client = open();
  rdm_endpoint server = open();
  peer to_server = client.add_peer(server.local_address());
};

INSTANTIATE_TEST_SUITE_P(On, Rdm, testing::ValuesIn(get_channel_providers()), get_provider_label);

template <class Function>
std::string get_setup_error_text(Function function, error_code expected) {
  try {
    function();
  } catch (const setup_error& error) {
    EXPECT_THAT(error.code(), Is(expected)) << error.what();
    return error.what();
  }
  return "no setup_error was thrown";
}

TEST_P(Rdm, ServerRepliesToUnknownPeer) {
  EXPECT_EQ(client.provider(), GetParam());
  EXPECT_EQ(address::parse(server.local_address().to_string()), server.local_address());
  send(client, to_server, "ping", 7);
  const received_message request = receive(server);
  EXPECT_EQ(request.text, "ping");
  EXPECT_EQ(request.tag, 7U);
  EXPECT_EQ(request.sender.address(), client.local_address());
  send(server, request.sender, "pong");
  EXPECT_EQ(receive(client).sender, to_server);

  const peer_event joined = wait_for_event(server);
  EXPECT_EQ(joined.kind, peer_event::joined);
  EXPECT_EQ((std::unordered_set{joined.peer, request.sender, server.add_peer(client.local_address())}).size(), 1U);
  EXPECT_EQ(client.stats().bytes_sent, 4U);
  EXPECT_EQ(server.stats().messages_received, 1U);
}

TEST_P(Rdm, DeliversEverySizeWithScatterGatherBuffers) {
  for (const std::size_t size : {0U, 1U, 4032U, 16320U, 65528U, 262144U, 262145U, 524289U, 1500000U}) {
    const std::string text = make_pattern(size, 1);
    std::string buffer(size, '\0');
    const std::array<asio::const_buffer, 2> source_buffers{asio::buffer(text, size / 3), asio::buffer(text) + size / 3};
    const std::array<asio::mutable_buffer, 3> target_buffers{asio::buffer(buffer, size / 2), asio::mutable_buffer(),
                                                             asio::buffer(buffer) + size / 2};
    const auto sent = client.async_send_to(source_buffers, to_server, size, as_pending);
    EXPECT_EQ(wait_for_result(server.async_receive_from(target_buffers, match::tag(size), as_pending)).size, size);
    EXPECT_EQ(wait_for_result(sent), size);
    EXPECT_TRUE(buffer == text) << size;
  }
}

TEST_P(Rdm, ReceivesSelectByTagMaskAndSender) {
  rdm_endpoint other = open();
  const std::uint64_t top_bit = std::uint64_t{1} << 63U;
  send(client, to_server, "a", 0x10);
  send(client, to_server, "b", top_bit | 0x21);
  send(client, to_server, "c", 0x10);
  send(other, other.add_peer(server.local_address()), "d", 0x10);
  EXPECT_EQ(receive(server, match::tag(0x10).from(server.add_peer(other.local_address()))).text, "d");
  EXPECT_EQ(receive(server, match::tag(top_bit | 0x20, 0xf)).text, "b");
  EXPECT_EQ(receive(server, match::tag(0x10)).text, "a");
  EXPECT_EQ(receive(server).text, "c");
}

TEST_P(Rdm, SupportsSimultaneousFirstSendsAndSendToSelf) {
  const auto client_send = start_send(client, to_server, "there");
  const auto server_send = start_send(server, server.add_peer(client.local_address()), "back");
  EXPECT_EQ(receive(server).text, "there");
  EXPECT_EQ(receive(client).text, "back");
  const peer self = client.add_peer(client.local_address());
  send(client, self, "me");
  EXPECT_EQ(receive(client, match::any().from(self)).text, "me");
}

TEST_P(Rdm, SendToAbsentPeerWaitsWithoutBlockingOthersAndIsCancellable) {
  const address future_address = get_unused_address();
  const peer absent = client.add_peer(future_address);
  const auto cancelled = start_send(client, absent, "never");
  const auto pending_send = start_send(client, absent, "at last");
  send(client, to_server, "meanwhile");
  EXPECT_EQ(receive(server).text, "meanwhile");
  cancelled.cancel(asio::cancellation_type::total);
  EXPECT_THAT(wait(cancelled), Is(asio::error::operation_aborted));
  EXPECT_THAT(wait(client.async_flush(absent, with_timeout(20ms, as_pending))), Is(asio::error::timed_out));
  EXPECT_FALSE(pending_send.is_done());

  rdm_endpoint started(fabric, future_address);
  EXPECT_EQ(receive(started).text, "at last");
  EXPECT_THAT(wait(pending_send), Is(success));
}

TEST_P(Rdm, RetriesToAbsentPeerBackOff) {
  rdm_endpoint endpoint = open();
  client.close();
  server.close();
  const auto pending_send = start_send(endpoint, endpoint.add_peer(get_unused_address()), "x");
  run_for(400ms);
  context.restart();
  // Each retry runs at least one handler. Without back-off there would be thousands.
  EXPECT_LT(context.run_for(300ms), 500U);
  EXPECT_FALSE(pending_send.is_done());
}

TEST_P(Rdm, SlowReceiverBlocksSenderAtWindowLimit) {
  rdm_endpoint slow = open({.receive_window = 64 << 10});
  const peer to_slow = client.add_peer(slow.local_address());
  const std::string text = make_pattern(768);  // 1 KiB including the per-message overhead.
  std::vector<pending<error_code, std::size_t>> sends;
  for (std::uint64_t tag = 0; tag < 200; ++tag) sends.push_back(start_send(client, to_slow, text, tag));
  wait(sends[63]);
  send(client, to_server, "other peer");
  run_for(50ms);
  EXPECT_FALSE(sends[64].is_done());
  EXPECT_EQ(client.stats().credit_stalls, 1U);

  // Up to half of the window may stay unmatched indefinitely.
  for (std::uint64_t tag = 32; tag < 200; ++tag) ASSERT_EQ(receive(slow, match::tag(tag)).text, text);
  for (std::uint64_t tag = 0; tag < 32; ++tag) ASSERT_EQ(receive(slow).tag, tag);
}

TEST_P(Rdm, UnmatchedLargeMessageDoesNotBlockOthers) {
  const std::string large = make_pattern(1 << 20);
  const auto first = start_send(client, to_server, large, 1);
  send(client, to_server, "small", 2);
  EXPECT_EQ(receive(server, match::tag(2)).text, "small");
  EXPECT_FALSE(first.is_done());

  first.cancel();
  EXPECT_THAT(wait(first), Is(asio::error::operation_aborted));
  send(client, to_server, "instead", 1);
  EXPECT_EQ(receive(server, match::tag(1), large.size()).text, "instead");
}

TEST_P(Rdm, CancelledReceiveDoesNotConsumeMessage) {
  const std::string large = make_pattern(1 << 20);
  const auto sent = start_send(client, to_server, large);
  wait_for_result(client.async_flush(to_server, as_pending));
  std::string buffer(large.size(), 'x');
  const auto pending_receive = server.async_receive_from(asio::buffer(buffer), match::any(), as_pending);
  pending_receive.cancel();
  EXPECT_THAT(wait(pending_receive), Is(asio::error::operation_aborted));
  EXPECT_TRUE(receive(server, match::any(), large.size()).text == large);
  EXPECT_EQ(buffer.find_first_not_of('x'), std::string::npos);
  EXPECT_THAT(wait(sent), Is(success));
}

TEST_P(Rdm, OversizedMessageStaysQueuedForReceiveWithoutBuffer) {
  for (const std::size_t size : {11U, 100000U, 1000000U}) {
    const std::string text = make_pattern(size);
    const auto sent = start_send(client, to_server, text, 5);
    std::array<char, 10> buffer{};
    const auto received = server.async_receive_from(asio::buffer(buffer), match::any(), as_pending);
    EXPECT_THAT(wait(received), Is(asio::error::message_size));
    EXPECT_EQ(received.value().size, size);
    std::optional<std::pair<envelope, message>> result;
    server.async_receive_from(match::tag(5), [&](error_code ec, envelope description, message owned) {
      EXPECT_THAT(ec, Is(success));
      result.emplace(description, std::move(owned));
    });
    run_until([&] { return result.has_value(); });
    EXPECT_EQ(result->first.size, size);
    EXPECT_EQ(result->first.sender.address(), client.local_address());
    EXPECT_TRUE(result->second.text() == text);
    EXPECT_THAT(wait(sent), Is(success));
    send(client, to_server, "next");
    EXPECT_EQ(receive(server).text, "next");
  }
}

TEST_P(Rdm, ReceiveWithoutBufferAllocatesAtMostMaxMessageSize) {
  rdm_endpoint limited = open({.max_message_size = 4});
  send(client, client.add_peer(limited.local_address()), "12345");
  run([](rdm_endpoint& endpoint) -> asio::awaitable<void> {
    const auto [ec, description, owned] =
        co_await endpoint.async_receive_from(match::any())(asio::as_tuple(asio::use_awaitable));
    EXPECT_THAT(ec, Is(asio::error::message_size));
    EXPECT_EQ(description.size, 5U);
  }(limited));
  EXPECT_EQ(receive(limited).text, "12345");
}

TEST_P(Rdm, PutGetAndAtomicsAccessGrant) {
  std::vector<std::uint64_t> memory(200000);
  const grant exposed = server.expose(asio::buffer(memory), remote_access::read_write);
  const ticket remote_ticket = ticket::parse(exposed.ticket().to_string());
  EXPECT_EQ(remote_ticket.owner(), server.local_address());
  for (const bool zero_copy : {false, true}) {
    rdm_endpoint initiator = open({.zero_copy = zero_copy});
    const peer owner = initiator.add_peer(remote_ticket.owner());
    const std::string text = make_pattern(1500001, zero_copy ? 1 : 2);
    std::string read_back(text.size(), '\0');
    EXPECT_EQ(wait_for_result(initiator.async_put(asio::buffer(text), owner, remote_ticket, 11, as_pending)),
              text.size());
    EXPECT_TRUE(to_text(asio::buffer(asio::buffer(memory) + 11, text.size())) == text);
    EXPECT_EQ(wait_for_result(
                  initiator.async_get(asio::buffer(read_back), owner, remote_ticket.slice(10, 1550000), 1, as_pending)),
              text.size());
    EXPECT_TRUE(read_back == text);
    EXPECT_EQ(initiator.stats().bytes_zero_copy >= text.size(), !on_shm && !is_zero_copy_disabled());
  }
  memory[0] = 10;
  EXPECT_EQ(wait_for_result(client.async_fetch_add(to_server, remote_ticket, 0, 5, as_pending)), 10U);
  EXPECT_EQ(wait_for_result(client.async_compare_swap(to_server, remote_ticket, 0, 14, 1, as_pending)), 15U);
  EXPECT_EQ(wait_for_result(client.async_compare_swap(to_server, remote_ticket, 0, 15, 2, as_pending)), 15U);
  EXPECT_EQ(memory[0], 2U);
  EXPECT_THAT(wait(client.async_fetch_add(to_server, remote_ticket, 4, 1, as_pending)),
              Is(asio::error::invalid_argument));
}

TEST_P(Rdm, DeniedAccessModifiesNoMemoryAndLosesNoMessage) {
  std::string memory(64, 'o');
  const std::string text(8, 'n');
  const grant readable = server.expose(asio::buffer(memory), remote_access::read);
  const grant foreign = client.expose(asio::buffer(memory), remote_access::write);
  grant revoked = server.expose(asio::buffer(memory), remote_access::write);
  const auto put = [&](const grant& exposed, std::uint64_t offset) {
    return wait(client.async_put(asio::buffer(text), to_server, exposed.ticket(), offset, as_pending));
  };
  EXPECT_THAT(put(revoked, 57), Is(asio::error::access_denied));
  EXPECT_THAT(put(revoked, 0), Is(success));
  wait_for_result(revoked.async_revoke(as_pending));
  wait_for_result(client.async_flush(to_server, as_pending));
  for (const grant* exposed : {&readable, &foreign, &std::as_const(revoked)}) {
    EXPECT_THAT(put(*exposed, 8), Is(asio::error::access_denied));
  }
  EXPECT_EQ(memory, text + std::string(56, 'o'));
  send(client, to_server, "still here");
  EXPECT_EQ(receive(server).text, "still here");
}

TEST_P(Rdm, RawTicketIsDeniedAfterRevocation) {
  std::string memory(64, 'o');
  grant exposed = server.expose(asio::buffer(memory), remote_access::write);
  const raw_ticket raw = exposed.ticket().raw();
  const ticket remote_ticket = ticket::from_raw(raw.address, raw.key, raw.size);
  wait_for_result(client.async_put(asio::buffer("a", 1), to_server, remote_ticket, 0, as_pending));
  exposed = {};
  EXPECT_TRUE(wait(client.async_put(asio::buffer("b", 1), to_server, remote_ticket, 0, as_pending)).failed());
  EXPECT_EQ(memory[0], 'a');
  send(client, to_server, "still here");
  EXPECT_EQ(receive(server).text, "still here");
}

TEST_P(Rdm, DisconnectedPeersAreReportedAndRemoved) {
  for (int round = 0; round < 3; ++round) {
    rdm_endpoint transient_client = open();
    const address client_address = transient_client.local_address();
    send(transient_client, transient_client.add_peer(server.local_address()), "final message");
    transient_client.close();
    EXPECT_EQ(wait_for_event(server).kind, peer_event::joined);
    const peer_event left = wait_for_event(server);
    EXPECT_EQ(left.kind, peer_event::left);
    EXPECT_EQ(left.peer.address(), client_address);
    EXPECT_EQ(server.peer_count(), 0U);
    EXPECT_EQ(receive(server).text, "final message");
  }
}

TEST_P(Rdm, UnknownPeersWaitWhileMaxPeersIsReached) {
  rdm_endpoint small = open({.max_peers = 1});
  send(client, client.add_peer(small.local_address()), "first");
  const auto second = start_send(server, server.add_peer(small.local_address()), "second");
  run_until([&] { return small.stats().errors > 0; });
  EXPECT_THAT(small.error_text(), HasSubstr("max_peers"));
  EXPECT_FALSE(second.is_done());
  client.close();
  EXPECT_THAT(wait(second), Is(success));
}

TEST_P(Rdm, RemovingPeerAbortsItsOperations) {
  send(client, to_server, "hello");
  const std::string large = make_pattern(1 << 20);
  std::array<char, 8> buffer{};
  const auto sent = start_send(client, to_server, large);
  const auto directed = client.async_receive_from(asio::buffer(buffer), match::any().from(to_server), as_pending);
  const auto undirected = client.async_receive_from(asio::buffer(buffer), match::any(), as_pending);
  client.remove_peer(to_server);
  EXPECT_EQ(client.peer_count(), 0U);
  EXPECT_THAT(wait(start_send(client, to_server, "x")), Is(asio::error::not_connected));
  EXPECT_THAT(wait(sent), Is(asio::error::operation_aborted));
  EXPECT_THAT(wait(directed), Is(asio::error::operation_aborted));
  EXPECT_FALSE(undirected.is_done());
  EXPECT_EQ(wait_for_event(server).kind, peer_event::joined);
  EXPECT_EQ(wait_for_event(server).kind, peer_event::left);

  send(client, client.add_peer(server.local_address()), "again", 9);
  EXPECT_EQ(receive(server, match::tag(9)).text, "again");
}

TEST_P(Rdm, CloseAbortsAllOperationsAndReleasesAddress) {
  const address fixed = get_unused_address();
  rdm_endpoint first(fabric, fixed);
  EXPECT_THAT(get_setup_error_text([&] { rdm_endpoint second(fabric, fixed); }, asio::error::address_in_use),
              HasSubstr(fixed.to_string()));
  const peer absent_peer = first.add_peer(get_unused_address());
  std::array<char, 8> buffer{};
  const auto sent = start_send(first, absent_peer, "x");
  const auto received = first.async_receive_from(asio::buffer(buffer), match::any(), as_pending);
  const auto event = first.async_next_event(as_pending);
  first.close();
  EXPECT_THAT(wait(sent), Is(asio::error::operation_aborted));
  EXPECT_THAT(wait(received), Is(asio::error::operation_aborted));
  EXPECT_THAT(wait(event), Is(asio::error::operation_aborted));
  EXPECT_THAT(wait(start_send(first, absent_peer, "x")), Is(asio::error::bad_descriptor));

  rdm_endpoint second(fabric, fixed);
  send(client, client.add_peer(fixed), "to successor");
  EXPECT_EQ(receive(second).text, "to successor");
}

TEST_P(Rdm, InvalidArgumentsAreReported) {
  EXPECT_THAT(wait(start_send(client, peer(), "x")), Is(asio::error::invalid_argument));
  EXPECT_THAT(wait(start_send(server, to_server, "x")), Is(asio::error::invalid_argument));
  EXPECT_THAT(get_setup_error_text([&] { open({.receive_window = 1}); }, asio::error::invalid_argument),
              HasSubstr("4 KiB"));
  for (const char* text : on_shm ? std::vector{"fi_ns://../x", "fi_psm3://00ff"}
                                 : std::vector{"[::1]:7", "127.0.0.1:0", "fi_ns://x", "fi_psm3://00ff"}) {
    error_code ec;
    EXPECT_FALSE(client.add_peer(address::parse(text), ec));
    EXPECT_THAT(ec, Is(asio::error::invalid_argument)) << text;
  }
}

TEST_P(Rdm, DestroyingContextDestroysPendingHandlers) {
  std::array<char, 8> buffer{};
  auto temporary_context = std::make_unique<asio::io_context>();
  rdm_endpoint endpoint(weft::fabric(temporary_context->get_executor(), {.provider = GetParam()}),
                        get_ephemeral_address());
  const auto received = endpoint.async_receive_from(asio::buffer(buffer), match::any(), as_pending);
  const auto sent = start_send(endpoint, endpoint.add_peer(get_unused_address()), "x");
  temporary_context.reset();
  EXPECT_TRUE(received.is_abandoned());
  EXPECT_TRUE(sent.is_abandoned());
  EXPECT_FALSE(endpoint.is_open());
}

TEST_P(Rdm, EndpointWithoutAddressUsesFabricInterface) {
  const weft::fabric restricted_fabric(context.get_executor(),
                                       {.provider = GetParam(), .interfaces = {get_server_host()}});
  rdm_endpoint endpoint(restricted_fabric);
  send(client, client.add_peer(endpoint.local_address()), "found");
  EXPECT_EQ(receive(endpoint).text, "found");
}

TEST_P(Rdm, WildcardServesEveryInterface) {
  if (on_shm) GTEST_SKIP() << "shm has no interfaces";
  if (uses_verbs()) {
    rdm_endpoint wildcard_endpoint(fabric, address("0.0.0.0", 0));
    for (const route& path : get_routes()) {
      rdm_endpoint caller(fabric, address(path.client, 0));
      send(caller, caller.add_peer({path.server, wildcard_endpoint.local_address().port()}), "request");
      EXPECT_EQ(receive(wildcard_endpoint).sender.address(), caller.local_address());
    }
    return;
  }
  if (has_opaque_addresses()) GTEST_SKIP() << "this provider's NIC is not in the test's namespaces";
  SKIP_WITHOUT_NAMESPACES();
  const network_namespace local_host;
  const network_namespace remote_host;
  local_host.add_veth_link(remote_host, "one", "10.1.0.1/24", "10.1.0.2/24");
  local_host.add_veth_link(remote_host, "two", "10.2.0.1/24", "10.2.0.2/24");
  const auto namespace_guard = local_host.enter();
  rdm_loop local(GetParam());
  rdm_endpoint wildcard_endpoint(local.fabric, address("0.0.0.0", 0));
  for (const char* name : {"10.1.0.1", "10.2.0.1", "127.0.0.2"}) {
    rdm_endpoint caller(local.fabric, address("0.0.0.0", 0));
    const peer wildcard_peer = caller.add_peer({name, wildcard_endpoint.local_address().port()});
    local.send(caller, wildcard_peer, name);
    local.send(wildcard_endpoint, local.receive(wildcard_endpoint).sender, "reply");
    EXPECT_EQ(local.receive(caller).sender, wildcard_peer);
  }
  std::array<char, 8> memory{};
  const grant exposed = wildcard_endpoint.expose(asio::buffer(memory), remote_access::read);
  EXPECT_EQ(exposed.ticket().owner().host(), "10.1.0.1");
}

TEST(RdmWithoutAProvider, UsesSharedMemoryOnOneHost) {
  rdm_loop self("");
  rdm_endpoint server(self.fabric);
  rdm_endpoint client(self.fabric);
  self.send(client, client.add_peer(server.local_address()), "local");
  EXPECT_EQ(self.receive(server).sender.address(), client.local_address());
  EXPECT_EQ(client.provider(), "shm");
}

TEST(RdmWithoutAProvider, PlainEndpointReportsTcpFallbackOnRdmaHost) {
  if (!uses_verbs()) GTEST_SKIP() << "needs an RDMA device";
  std::string logged;
  fabric_loop self({.log = [&](log_level /*level*/, std::string_view text) { logged = text; }});
  EXPECT_THAT([&] { rdm_endpoint(self.fabric, address("0.0.0.0", 0), plain_options); },
              testing::ThrowsMessage<setup_error>(HasSubstr("name provider tcp;ofi_rxm")));
  EXPECT_EQ(rdm_endpoint(self.fabric, plain_options).provider(), "verbs;ofi_rxm");

  const rdm_endpoint local(self.fabric, address("127.0.0.1", 0), plain_options);
  EXPECT_EQ(local.stats().fallbacks, 1U);
  self.run_until([&] { return !logged.empty(); });
  EXPECT_THAT(logged, HasSubstr("uses provider tcp;ofi_rxm"));
  const weft::fabric strict(self.context.get_executor(), {.allow_fallback = false});
  EXPECT_THROW(rdm_endpoint(strict, address("127.0.0.1", 0), plain_options), setup_error);
}

TEST_P(Rdm, WorksOverIpv6) {
  if (uses_verbs() || has_opaque_addresses()) GTEST_SKIP() << "this provider has no IPv6 loopback address";
  SKIP_WITHOUT_NAMESPACES();
  const network_namespace local_host;
  const auto namespace_guard = local_host.enter();
  rdm_loop local(GetParam());
  const rdm_endpoint ipv4_endpoint = local.open();
  rdm_endpoint loopback_endpoint(local.fabric, address("::1", 0));
  rdm_endpoint wildcard_endpoint(local.fabric, address("::", 0));
  local.send(loopback_endpoint, loopback_endpoint.add_peer({"::1", wildcard_endpoint.local_address().port()}), "six");
  EXPECT_EQ(local.receive(wildcard_endpoint).sender.address(), loopback_endpoint.local_address());
}

}  // namespace
}  // namespace weft::test
