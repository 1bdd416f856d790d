// Behaviour specific to channels on a connectionless provider. The channel and RPC suites also run on such providers.

#include <list>

#include "features/channel/raw_packets.hpp"
#include "ofi/job_key.hpp"
#include "support/channels.hpp"
#include "support/resources.hpp"
#include "support/tools.hpp"
#include "transport/rdm_rail/wire.hpp"

namespace weft::test {
namespace {

using asio::error::connection_refused;
using asio::error::connection_reset;
using testing::HasSubstr;

class RdmRail : public testing::Test, public log_capture, public channel_loop {
 protected:
  RdmRail() : channel_loop(make_options()) {}

  void SetUp() override {
    if (!uses_rdm_rails()) GTEST_SKIP() << "needs a provider in WEFT_TEST_RDM_RAILS";
  }

  weft::fabric make_fabric(const fabric_options& overrides) { return weft::fabric(context.get_executor(), overrides); }
};

TEST_F(RdmRail, ManyChannelsShareOneEndpoint) {
  auto first = make_channel_pair();
  EXPECT_EQ(latest_listener->providers(), std::vector{get_rail_provider()});
  ASSERT_EQ(send_and_receive(first.client, first.server, "first"), "first");
  constexpr std::size_t count = 40;
  const std::size_t before = count_open_descriptors();
  std::list<connected_pair<channel>> pairs;
  while (pairs.size() < count) {
    channel client(fabric);
    channel server = connect(client, *latest_listener);
    pairs.push_back({std::move(client), std::move(server)});
  }
  for (auto& [client, server] : pairs)
    EXPECT_EQ(send_and_receive(client, server, make_pattern(30'000)), make_pattern(30'000));
  EXPECT_LT(count_open_descriptors() - before, 2 * count + 8) << "each end should use one descriptor, for TCP";
}

TEST_F(RdmRail, ChannelsBeyondZeroCopyLimitCopyAndLogReason) {
  SKIP_WITHOUT_ZERO_COPY();
  fabric_options limited = make_options();
  limited.zero_copy_channels = 1;
  const weft::fabric limited_fabric = make_fabric(limited);
  channel_listener listener(limited_fabric, get_ephemeral_address());
  const std::string bytes = make_long_pattern(large_message_size);
  const auto measure_bytes_copied = [&](channel& client, channel& server) {
    EXPECT_TRUE(send_and_receive(server, client, bytes) == bytes);
    return client.stats().bytes_copied;
  };

  std::array clients{channel(fabric), channel(fabric), channel(fabric)};
  std::array servers{connect(clients[0], listener), connect(clients[1], listener), connect(clients[2], listener)};
  EXPECT_LT(measure_bytes_copied(clients[0], servers[0]), large_message_size / 8);
  EXPECT_GE(measure_bytes_copied(clients[1], servers[1]), large_message_size);
  run_until([&] { return log_contains("zero_copy_channels"); });
  clients[0].close();
  servers[0].close();
  run_to_completion();
  EXPECT_LT(measure_bytes_copied(clients[2], servers[2]), large_message_size / 8)
      << "closing the first channel should release its endpoint";
}

TEST_F(RdmRail, PathsUseNicsRoundRobin) {
  if (!has_opaque_addresses() || get_rail_provider() == "psm3") GTEST_SKIP() << "needs two NICs without IP addresses";
  channel_listener listener(fabric, get_ephemeral_address());
  channel client(fabric);
  const auto accepted = listener.async_accept(as_pending);
  wait_for_result(client.async_connect(std::vector{listener.local_address(), listener.local_address()}, as_pending));
  channel server = wait_for_result(accepted);
  const std::string bytes = make_long_pattern(8 * large_message_size);
  run_until([&] { return client.rails().size() == 2 && server.rails().size() == 2; });
  for (int count = 0; count < 4; ++count) ASSERT_TRUE(send_and_receive(server, client, bytes) == bytes);
  for (std::size_t path = 0; path < 2; ++path) {
    EXPECT_EQ(client.rails()[path].domain, get_rail_provider() + std::to_string(path));
    EXPECT_GT(client.rails()[path].traffic.bytes_received, 0U);
  }

  channel restricted(make_fabric(make_options({get_rail_provider() + "1"})));
  connect(restricted, listener);
  EXPECT_EQ(restricted.domain(), get_rail_provider() + "1");
}

TEST_F(RdmRail, ProviderMismatchIsReportedOnBothSides) {
  const weft::fabric tcp_fabric = make_fabric({.provider = "tcp", .log = make_options().log});
  channel_listener on_rails(fabric, get_ephemeral_address());
  channel on_tcp(tcp_fabric);
  EXPECT_THAT(wait(on_tcp.async_connect(on_rails.local_address(), as_pending)), Is(connection_refused));
  EXPECT_THAT(on_tcp.error_text(), HasSubstr("the listener has named \"" + get_rail_provider() + '"'));
  run_until([&] { return log_contains("the client has named none"); });

  channel_listener listener(tcp_fabric, get_ephemeral_address());
  channel client(fabric);
  EXPECT_THAT(wait(client.async_connect(listener.local_address(), as_pending)), Is(connection_refused));
  EXPECT_THAT(client.error_text(), HasSubstr("the listener has named none"));
  run_until([&] { return log_contains("the client has named \"" + get_rail_provider() + '"'); });
}

TEST_F(RdmRail, ForgedControlMessageFailsOnlyItsOwnHandshake) {
  using detail::rdm::control_message;
  const weft::fabric tcp_fabric = make_fabric({.provider = "tcp"});
  channel_listener listener(fabric, get_ephemeral_address());
  protocol::hello hello = make_client_hello();
  hello.minor = protocol::minor_version;
  hello.upgrade = protocol::hello::transport_upgrade::rdm;
  hello.rdm_provider = get_rail_provider();
  const std::string encoded_hello = hello.encode();
  const auto encode_to_string = [](const control_message& forged) {
    return std::string(detail::to_text(forged.encode()->get_bytes()));
  };
  const auto encode_request = [&](const std::string& address) {
    const auto job = detail::ofi::job_key("", get_rail_provider()).get_fingerprint();
    return encode_to_string({.kind = control_message::type::request,
                             .token = detail::rdm::rail_token{1},
                             .job_fingerprint = job,
                             .text = address});
  };
  const rdm_endpoint passive_endpoint = has_opaque_addresses()
                                            ? rdm_endpoint(fabric, {.introductions = false})
                                            : rdm_endpoint(fabric, get_ephemeral_address(), {.introductions = false});
  const std::vector<std::vector<std::string>> forgeries{
      {"\x01"},
      {std::string(30, '\x7f')},
      {std::string(600, '\x01')},
      {encode_to_string({control_message::type::open})},
      {encode_to_string({control_message::type::reply})},
      {encode_to_string({control_message::type::open_copying, detail::rail_number{1}})},
      {encode_request("fi_other://00")},
      {encode_request("\x1b[")},
      {encode_request(passive_endpoint.local_address().to_string()), encode_to_string({control_message::type::open})}};
  for (const std::vector<std::string>& messages : forgeries) {
    const std::uint64_t before = listener.stats().failed;
    msg_endpoint forger(tcp_fabric);
    wait_for_result(forger.async_connect(listener.local_address(), asio::buffer(encoded_hello), as_pending));
    for (const std::string& encoded : messages) wait_for_result(forger.async_send(asio::buffer(encoded), as_pending));
    run_until([&] { return listener.stats().failed > before; });
  }
  EXPECT_FALSE(log_contains("job keys"));
  EXPECT_FALSE(log_contains("in time"));
  EXPECT_FALSE(log_contains("\x1b"));
  channel client(fabric);
  channel server = connect(client, listener);
  EXPECT_EQ(send_and_receive(client, server, "served"), "served");
}

TEST_F(RdmRail, StoppedOrKilledPeersDoNotAffectOtherChannels) {
  process healthy = echo_server.start({get_server_host()});
  channel unrelated_connection(fabric);
  const ticket healthy_ticket = connect_to_echo_server(unrelated_connection, address::parse(healthy.read_line()));
  const std::string bytes = make_long_pattern(large_message_size);
  std::string buffer(large_message_size, '\0');
  for (int round = 0; round < 3; ++round) {
    process target_process = echo_server.start({get_server_host()});
    channel target_connection(fabric);
    const ticket target_ticket = connect_to_echo_server(target_connection, address::parse(target_process.read_line()));
    ASSERT_TRUE(is_echoed(target_connection, bytes));
    target_process.suspend();
    const auto put = target_connection.async_put(asio::buffer(bytes), target_ticket, 0, as_pending);
    const auto sent = target_connection.async_send(asio::buffer(bytes), as_pending);
    for (int count = 0; count < 40; ++count) target_connection.async_send(asio::buffer(bytes, 10'000), asio::detached);

    EXPECT_TRUE(is_echoed(unrelated_connection, bytes));
    const auto unrelated_put = unrelated_connection.async_put(asio::buffer(bytes), healthy_ticket, 0, as_pending);
    target_process.kill();
    wait(put);
    EXPECT_THAT(wait(sent), Is(connection_reset));
    wait_for_result(unrelated_put);
    wait_for_result(unrelated_connection.async_get(asio::buffer(buffer), healthy_ticket, 0, as_pending));
    EXPECT_TRUE(buffer == bytes);
  }
  EXPECT_EQ(unrelated_connection.stats().errors, 0U);
}

TEST_F(RdmRail, JobKeyIsValidatedAtFabricConstruction) {
  const auto get_setup_error_text = [&](const std::string& key) -> std::string {
    fabric_options keyed = make_options();
    keyed.job_key = key;
    try {
      make_fabric(keyed);
      return {};
    } catch (const setup_error& cause) {
      return cause.what();
    }
  };
  if (!has_opaque_addresses() || get_rail_provider() == "efa") {
    EXPECT_THAT(get_setup_error_text("00ff"), HasSubstr("only for the providers psm3, opx and cxi"));
    return;
  }
  EXPECT_THAT(get_setup_error_text("secret"), HasSubstr("hexadecimal"));
  EXPECT_THAT(get_setup_error_text("00ff"),
              get_rail_provider() == "cxi" ? testing::Matcher<std::string>("") : HasSubstr("must be a UUID"));
}

const child_process_entry opaque_echo("opaque-echo", [](const child_process_entry::arguments& arguments) {
  fabric_loop test_loop;
  rdm_endpoint server(test_loop.fabric, {.introductions = false});
  const peer client = server.add_peer(address::parse(arguments.at(1)));
  std::string memory = "exposed";
  const grant exposed = server.expose(asio::buffer(memory), remote_access::read);
  write_contact_file(arguments.at(0), {server.local_address()});
  child_process_entry::print_line(exposed.ticket().to_string());
  for (std::string text(8, '\0');;) {
    const envelope received =
        test_loop.wait_for_result(server.async_receive_from(asio::buffer(text), match::tag(7), as_pending));
    test_loop.wait_for_result(server.async_send_to(asio::buffer(text, received.size), client, 7, as_pending));
  }
});

TEST_F(RdmRail, OpaqueAddressRoundTripsAsText) {
  if (!has_opaque_addresses()) GTEST_SKIP() << "this provider has IP addresses";
  const temporary_directory directory;
  rdm_endpoint client(fabric, {.introductions = false});
  process server = opaque_echo.start({directory.path("contacts"), client.local_address().to_string()});
  const ticket memory = ticket::parse(server.read_line());
  const address server_address = read_contact_file(directory.path("contacts")).at(0);
  EXPECT_EQ(memory.owner(), server_address);
  EXPECT_THAT(server_address.to_string(), testing::MatchesRegex("fi_" + get_rail_provider() + "://[0-9a-f]+"));

  std::string uppercase_address = server_address.to_string();
  std::ranges::transform(uppercase_address, uppercase_address.begin(), ::toupper);
  const peer remote = client.add_peer(address::parse(" " + uppercase_address + "\r\n"));
  EXPECT_EQ(remote, client.add_peer(server_address));
  client.async_send_to(asio::buffer("one", 3), remote, 7, asio::detached);
  std::string buffer(8, '\0');
  EXPECT_EQ(wait_for_result(client.async_receive_from(asio::buffer(buffer), match::tag(7), as_pending)).size, 3U);
  EXPECT_TRUE(buffer.starts_with("one"));
  wait_for_result(client.async_get(asio::buffer(buffer, 7), remote, memory, 0, as_pending));
  EXPECT_TRUE(buffer.starts_with("exposed"));

  for (const std::string& invalid_address :
       {std::string("127.0.0.1:7000"), server_address.to_string() + "00", std::string("fi_ns://name")}) {
    EXPECT_THAT([&] { std::ignore = client.add_peer(address::parse(invalid_address)); },
                testing::ThrowsMessage<setup_error>(HasSubstr("hexadecimal digits")));
  }
  EXPECT_THAT([&] { rdm_endpoint(fabric, get_ephemeral_address(), {.introductions = false}); },
              testing::ThrowsMessage<setup_error>(HasSubstr("contact file")));
  EXPECT_THAT([&] { std::ignore = rdm_endpoint(fabric, get_ephemeral_address()).add_peer(server_address); },
              testing::ThrowsMessage<setup_error>(HasSubstr("use HOST:PORT")));
}

}  // namespace
}  // namespace weft::test
