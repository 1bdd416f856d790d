// An attacker on the path, that relays, changes or replays traffic.

#include <rdma/fi_rma.h>

#include <fstream>
#include <map>
#include <ranges>

#include "base/descriptor.hpp"
#include "channel/protocol/hello.hpp"
#include "support/raw_peer.hpp"
#include "wire_fixture.hpp"

namespace weft::test {
namespace {

using testing::HasSubstr;

/// The listener is in another network namespace, behind a relay that neither side can detect.
class TlsOnPath : public TlsWire {
 protected:
  void SetUp() override {
    SKIP_WITHOUT_NAMESPACES();
    server_namespace.emplace();
  }

  void listen_behind_relay(const tls_options& credentials) {
    {
      const auto guard = server_namespace->enter();
      listen(credentials);
    }
    relay.emplace(context, listener->local_address(), &*server_namespace);
  }

  asio::ip::tcp::socket send_past_relay(const char* source_host, const std::string& bytes) {
    const auto guard = server_namespace->enter();
    return send_from(source_host, bytes);
  }

  std::optional<network_namespace> server_namespace;
};

TEST_F(TlsWire, ChangedReplayedOrReorderedRecordEndsTheRail) {
  enum class attack { change, replay, reorder };
  listen(make_key());
  relay.emplace(context, listener->local_address());
  const std::string payload = make_pattern(2000);
  for (const attack kind : {attack::change, attack::replay, attack::reorder}) {
    auto [client, server] = connect_client(make_key(), relay->get_address());
    std::string first_packet;
    relay->modify_bytes = [&](std::string& bytes) {
      if (bytes.size() < payload.size()) return;
      if (!first_packet.empty()) return void(bytes += first_packet);
      first_packet = bytes;
      if (kind == attack::change) bytes[bytes.size() / 2] ^= 1;
      if (kind == attack::replay) bytes += first_packet;
      if (kind == attack::reorder) bytes.clear();
    };
    send(client, payload);
    run_until([&] { return !first_packet.empty(); });
    if (kind == attack::reorder) send(client, payload);
    if (kind == attack::replay) {
      EXPECT_EQ(receive(server), payload);
    }
    EXPECT_THAT(get_receive_error(server), Is(error::malformed_frame));
    EXPECT_THAT(server.error_text(), HasSubstr("changed, replayed or reordered"));
    EXPECT_THAT(get_receive_error(client), Is(asio::error::connection_reset));
    relay->modify_bytes = [](std::string& /*bytes*/) {};
  }
}

TEST_F(TlsOnPath, RecordDivertedToTheHandshakeConnectionEndsTheRail) {
  listen_behind_relay(make_key());
  relay->forwards_disconnection = false;
  auto [client, server] = connect_client(make_key('a', false));  // So the rail is a second connection, as on verbs.
  bool is_diverted = false;
  relay->modify_bytes = [&](std::string& bytes) {
    if (!std::exchange(is_diverted, true))
      asio::write(*relay->server_sockets.front(), asio::buffer(std::exchange(bytes, {})));
  };
  send(client, "first");
  run_until([&] { return is_diverted; });
  relay->server_sockets.front()->shutdown(asio::socket_base::shutdown_send);
  run_until([&] { return detail::has_hung_up(relay->server_sockets.front()->native_handle()); });
  send(client, "second");
  EXPECT_THAT(get_receive_error(server), Is(error::malformed_frame));
  EXPECT_THAT(server.error_text(), HasSubstr("changed, replayed or reordered"));
}

const child_process_entry shm_tls_server("shm-tls-server", [](const child_process_entry::arguments& args) {
  asio::io_context context;
  const weft::fabric secured(context.get_executor(), {.provider = "shm", .tls = {args.at(0)}});
  channel_listener listener(secured, {"127.0.0.1", 0});
  child_process_entry::print_line(listener.local_address().to_string());
  asio::co_spawn(context, accept_echo_sessions(listener), asio::detached);
  context.run();
});

TEST(TlsSharedMemory, ServerPassesNoMemoryToTheClientsSocketNameInAnotherNamespace) {
  if (uses_verbs()) GTEST_SKIP() << "independent of the provider, and slow under emulation";
  SKIP_WITHOUT_NAMESPACES();
  const network_namespace client_namespace;
  const network_namespace server_namespace;
  const auto client_guard = client_namespace.enter();
  tls_loop test;
  test.provider = "shm";
  process server = server_namespace.start(shm_tls_server.make_command({test.make_key().pre_shared_key_file}));
  recording_relay relay(test.context, address::parse(server.read_line()), &server_namespace);
  using unix_protocol = asio::local::stream_protocol;
  std::map<std::string, unix_protocol::acceptor> acceptors;
  relay.modify_bytes = [&](std::string& /*bytes*/) {
    std::ifstream sockets("/proc/thread-self/net/unix");
    for (std::string field; sockets >> field;) {
      if (!field.starts_with("@weft-channel-")) continue;
      const auto server_guard = server_namespace.enter();
      acceptors.try_emplace(field, test.context, unix_protocol::endpoint('\0' + field.substr(1)));
    }
  };
  channel client(test.make_fabric(test.make_key()));
  EXPECT_THAT(test.wait(client.async_connect(relay.get_address(), as_pending)), Is(asio::error::connection_refused));
  ASSERT_EQ(acceptors.size(), 1U) << client.error_text();
  pollfd request{.fd = acceptors.begin()->second.native_handle(), .events = POLLIN};
  EXPECT_EQ(::poll(&request, 1, 0), 0);
}

TEST_F(TlsWire, RelayGetsNoTokenAndNoPlaintext) {
  const std::string marker = "<plaintext-marker>";
  listen(make_key('a', false));
  relay.emplace(context, listener->local_address());
  auto pair = connect_client(make_key('a', false), relay->get_address());
  expect_transfers(pair, marker);
  EXPECT_THAT(relay->recordings, testing::ElementsAre(testing::Each(testing::Not(HasSubstr(marker)))));
  EXPECT_THAT(log_text, HasSubstr("passes through a relay or a NAT"));
}

TEST(TlsAddresses, DirectConnectionIsNotMistakenForARelay) {
  SKIP_WITHOUT_NAMESPACES();
  const network_namespace isolated;
  isolated.run(
      "ip link add left type veth peer name right && ip link set left addrgenmode none up && "
      "ip link set right addrgenmode none up && ip address add fe80::17/64 dev left nodad && "
      "ip address add fe80::18/64 dev right nodad && ip address add fd00::17/64 dev left nodad && "
      "ip address add 10.1.0.17/24 dev left && ip address add 10.1.0.19/24 dev left");
  const auto guard = isolated.enter();
  tls_loop test;
  test.provider = "tcp";
  const weft::fabric secured = test.make_fabric(test.make_key('a', false));
  for (const auto& [listen_host, dialled_host] : {std::pair{"::1", "::1"},
                                                  {"::", "::"},
                                                  {"::", "fd00::17"},
                                                  {"::", "127.0.0.1"},
                                                  {"::", "::ffff:10.1.0.17"},
                                                  {"::", "fe80::17%left"},
                                                  {"fe80::17%left", "fe80::17%right"},
                                                  {"0.0.0.0", "0.0.0.0"},
                                                  {"0.0.0.0", "127.0.0.2"},
                                                  {"0.0.0.0", "10.1.0.19"}}) {
    SCOPED_TRACE(std::string(dialled_host) + " to " + listen_host);
    test.listener.emplace(secured, address(listen_host, 0));
    channel client(secured);
    const address server(dialled_host, test.listener->local_address().port());
    ASSERT_THAT(test.wait(client.async_connect(server, as_pending)), Is(success)) << client.error_text();
    connected_pair<channel> pair{std::move(client), test.wait_for_result(test.listener->async_accept(as_pending))};
    test.expect_transfers(pair, make_pattern(100'000));
    EXPECT_GT(pair.client.stats().bytes_zero_copy, 0U) << test.log_text;
  }
}

TEST_F(TlsOnPath, TokensOfRailAndBulkRailAreRejectedFromAnotherHostThatUsesThemFirst) {
  listen_behind_relay(make_key('a', false));
  std::string withheld;
  relay->modify_bytes = [&](std::string& bytes) {
    if (relay->recordings.size() > 1 && &bytes == &relay->recordings.back().front()) withheld.swap(bytes);
  };
  const auto use_token_first = [&] {
    run_until([&] { return !withheld.empty(); });
    const std::uint64_t failed_count = listener->stats().failed;
    const auto attacker = send_past_relay("127.0.0.2", withheld);
    run_until([&] { return attacker.available() > 0 && listener->stats().failed > failed_count; });
    asio::write(*relay->server_sockets.back(), asio::buffer(std::exchange(withheld, {})));
  };
  channel client(make_fabric(make_key('a', false)));
  const auto connected = client.async_connect(listener->local_address(), as_pending);
  use_token_first();
  wait_for_result(connected);
  channel server = wait_for_result(listener->async_accept(as_pending));
  std::string memory(100'000, '\0');
  const std::string bytes = make_pattern(memory.size());
  const grant exposed = server.expose(asio::buffer(memory), remote_access::read_write);
  const auto put = client.async_put(asio::buffer(bytes), exposed.ticket(), 0, as_pending);
  use_token_first();
  wait_for_result(put);
  EXPECT_TRUE(memory == bytes);
  EXPECT_GT(client.stats().bytes_zero_copy, 0U);
  EXPECT_EQ(relay->recordings.size(), 3U) << "the attacker has not used up a token";
}

TEST_F(TlsOnPath, ReplayedHandshakeRailAndBulkRailAreRejected) {
  listen_behind_relay(make_key('a', false));
  auto pair = connect_client(make_key('a', false));
  expect_transfers(pair, "text");
  ASSERT_EQ(relay->recordings.size(), 3U);
  for (const std::vector<std::string>& recording : relay->recordings) {
    const std::uint64_t failed_count = listener->stats().failed;
    auto attacker = send_past_relay("127.0.0.1", recording.front());
    if (&recording == &relay->recordings.front()) {
      run_until([&] { return attacker.available() > 0; });
      for (const std::string& bytes : recording | std::views::drop(1)) asio::write(attacker, asio::buffer(bytes));
    }
    run_until([&] { return listener->stats().failed > failed_count; });
  }
  EXPECT_THAT(log_text, testing::AllOf(HasSubstr("the TLS handshake failed"), HasSubstr("the wrong secret")));
  expect_transfers(pair, "more text");
}

TEST_F(TlsWire, ClientInHandshakeCannotUseALeakedKey) {
  if (uses_verbs()) GTEST_SKIP() << "the raw peer must use tcp";
  for (const bool encrypts_data : {false, true}) {
    listen(make_key('a', encrypts_data));
    auto pair = connect_client(make_key('a', encrypts_data));
    std::string memory = "secret";
    const grant exposed = pair.server.expose(asio::buffer(memory), remote_access::read_write);
    const raw_ticket remote = exposed.ticket().raw();
    auto request = detail::protocol::hello::from_options(detail::framing::messages, {});
    request.rail = detail::protocol::make_rail_id(1, 0);
    request.upgrade = detail::protocol::hello::transport_upgrade::tls_key;
    std::string stolen(memory.size(), '\0');
    run_blocking([&] {
      raw_peer attacker;
      attacker.connect("127.0.0.1", listener->local_address().port(), request.encode());
      ASSERT_EQ(
          fi_read(attacker.endpoint(), stolen.data(), stolen.size(), nullptr, 0, remote.address, remote.key, &stolen),
          0);
      attacker.wait_for_shutdown();
    });
    EXPECT_NE(stolen, memory);
  }
}

}  // namespace
}  // namespace weft::test
