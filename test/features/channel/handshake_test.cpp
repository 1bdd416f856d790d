// Channels and listeners with peers that are slow or incompatible, or violate the protocol.

#include <list>

#include "features/channel/raw_packets.hpp"
#include "formats/recording.hpp"
#include "support/channels.hpp"

namespace weft::test {
namespace {

using asio::error::connection_refused;
using intent = protocol::hello::hello_type;
using testing::HasSubstr;

constexpr const char* version1_mismatch_text =
    "the peer uses version 1 of weft's channel protocol, but this side uses version 2";

class ChannelHandshake : public testing::Test, public log_capture, public channel_loop {
 protected:
  ChannelHandshake() : channel_loop(make_options()) {}

  error_code send_hello(msg_endpoint& endpoint, const std::string& hello) {
    return wait(endpoint.async_connect(listener.local_address(), asio::buffer(hello), as_pending));
  }

  void expect_rejection(const std::string& hello, const std::string& expected_log) {
    msg_endpoint unknown_peer(fabric);
    EXPECT_THAT(send_hello(unknown_peer, hello), Is(connection_refused));
    run_until([&] { return log_contains(expected_log); });
  }

  void expect_listener_accepts() {
    channel client(fabric);
    channel server = connect(client, listener);
    EXPECT_EQ(send_and_receive(client, server, "served"), "served");
  }

  /// Sends `packets` from a raw client, and returns the accepted channel once it has closed.
  channel inject_packets(const std::vector<std::string>& packets) {
    msg_endpoint& raw_client = raw_clients.emplace_back(fabric);
    EXPECT_THAT(send_hello(raw_client, make_client_hello().encode()), Is(success));
    channel target = wait_for_result(listener.async_accept(as_pending));
    for (const std::string& packet : packets) wait(raw_client.async_send(asio::buffer(packet), as_pending));
    run_until([&] { return !target.is_open(); });
    return target;
  }

  channel_listener listener{fabric, reserve_address(), {.receive_window = 1000}};
  std::list<msg_endpoint> raw_clients;
};

TEST_F(ChannelHandshake, CompletesWithoutAccept) {
  channel client(fabric);
  wait_for_result(client.async_connect(listener.local_address(), as_pending));
  send(client, "before");
  wait_for_result(client.async_shutdown(as_pending));
  client.close();
  channel server = wait_for_result(listener.async_accept(as_pending));
  EXPECT_EQ(receive(server), "before");
  EXPECT_THAT(get_receive_error(server), Is(asio::error::eof));
}

TEST_F(ChannelHandshake, ListenerCloseEndsOnlyUnacceptedChannels) {
  channel accepted_client(fabric);
  channel server = connect(accepted_client, listener);
  channel unaccepted_client(fabric);
  const address listen_address = listener.local_address();
  wait_for_result(unaccepted_client.async_connect(listen_address, as_pending));
  listener.close();
  EXPECT_THAT(get_receive_error(unaccepted_client),
              testing::AnyOf(Is(asio::error::eof), Is(asio::error::connection_reset)));
  EXPECT_EQ(send_and_receive(accepted_client, server, "open"), "open");
  channel late_client(fabric);
  const auto connected = late_client.async_connect(listen_address, as_pending);
  const auto early_receive = late_client.async_receive(as_pending);
  EXPECT_THAT(wait(connected), Is(connection_refused));
  EXPECT_THAT(wait(early_receive), Is(connection_refused));
}

TEST_F(ChannelHandshake, CancelledConnectLeavesChannelUsable) {
  channel client(fabric);
  bool done = false;
  for (int steps = 0; !done; steps += 1 + steps / 2) {
    const auto connected = client.async_connect(listener.local_address(), as_pending);
    done = run_steps(steps, connected);
    connected.cancel();
    if (const error_code ec = wait(connected)) {
      ASSERT_THAT(ec, Is(asio::error::operation_aborted));
      ASSERT_FALSE(client.is_open());
    } else {
      client.close();
    }
  }
}

TEST_F(ChannelHandshake, IncompatibleClientIsRejectedCountedAndLogged) {
  expect_rejection("", "msg_endpoint");
  expect_rejection(make_next_version_hello(), "version 3");
  expect_rejection(make_client_hello().encode().substr(0, 20), "truncated");
  expect_rejection(make_client_hello(intent::accepted).encode(), "not a request");
  EXPECT_EQ(listener.stats().failed, 4);
  expect_listener_accepts();
}

TEST_F(ChannelHandshake, IncompatibleServerIsIdentified) {
  msg_listener foreign(fabric, get_ephemeral_address());
  channel client(fabric);
  auto connected = client.async_connect(foreign.local_address(), as_pending);
  foreign.async_accept(as_pending);
  EXPECT_THAT(wait(connected), Is(error::not_weft));
  EXPECT_THAT(client.error_text(), HasSubstr("msg_endpoint"));

  foreign.cancel();
  connected = client.async_connect(foreign.local_address(), as_pending);
  const std::string reply = make_next_version_hello();
  wait_for_result(foreign.async_next_request(as_pending)).reject(asio::buffer(reply));
  EXPECT_THAT(wait(connected), Is(error::version_mismatch));
  EXPECT_THAT(client.error_text(), HasSubstr("version 3"));
}

TEST_F(ChannelHandshake, Version1ClientGetsRejectionWithVersion2) {
  const auto recorded = formats::read_recording(1, "channel-hello.hex");
  for (const char* name : {"request-1.0", "request-1.1", "request-1.1-shm"}) {
    msg_endpoint old_client(fabric);
    EXPECT_THAT(send_hello(old_client, recorded.at(name)), Is(connection_refused)) << name;
    // A version 1 client reads only the magic and the major version before it reports `version_mismatch`.
    const asio::const_buffer data = old_client.private_data();
    const std::string_view rejection(static_cast<const char*>(data.data()), data.size());
    ASSERT_TRUE(rejection.starts_with("weft\x02")) << name;
    EXPECT_EQ(protocol::hello::decode(rejection).type, intent::wrong_version) << name;
  }
  run_until([&] { return listener.stats().failed == 3 && log_contains(version1_mismatch_text); });
  expect_listener_accepts();
}

TEST_F(ChannelHandshake, Version1ListenerCausesVersionMismatch) {
  msg_listener old_listener(fabric, get_ephemeral_address());
  channel client(fabric);
  const auto connected = client.async_connect(old_listener.local_address(), as_pending);
  auto request = wait_for_result(old_listener.async_next_request(as_pending));
  const asio::const_buffer data = request.private_data();
  EXPECT_TRUE(std::string_view(static_cast<const char*>(data.data()), data.size()).starts_with("weft\x02"));
  const std::string rejection = formats::read_recording(1, "channel-hello.hex").at("rejection-1.1");
  request.reject(asio::buffer(rejection));
  EXPECT_THAT(wait(connected), Is(error::version_mismatch));
  EXPECT_THAT(client.error_text(), HasSubstr(version1_mismatch_text));
  run_until([&] { return log_contains(version1_mismatch_text); });
}

TEST_F(ChannelHandshake, SilentPeerTimesOutWithoutDelayingOthers) {
  listener = channel_listener(fabric, get_ephemeral_address(), {.peer_timeout = get_short_timeout()});
  fabric_loop stopped_loop;
  channel silent_client(stopped_loop.fabric);
  silent_client.async_connect(listener.local_address(), as_pending);
  run_until([&] {
    if (listener.stats().requests > 0) return true;
    stopped_loop.run_for(1ms);
    return false;
  });
  // On tcp an accept needs no response from the client, so the channel times out instead of the handshake.
  channel half_open = uses_verbs() ? channel(fabric) : wait_for_result(listener.async_accept(as_pending));

  const msg_listener unresponsive_listener(fabric, get_ephemeral_address());
  channel client(fabric);
  const auto connected = client.async_connect(unresponsive_listener.local_address(), as_pending);
  expect_listener_accepts();
  EXPECT_EQ(listener.stats().failed, 0);

  EXPECT_THAT(wait(connected), Is(asio::error::timed_out));
  EXPECT_THAT(client.error_text(), HasSubstr("no response"));
  if (uses_verbs()) {
    run_until([&] { return listener.stats().failed == 1; });
  } else {
    EXPECT_THAT(get_receive_error(half_open), Is(asio::error::timed_out));
  }
}

TEST_F(ChannelHandshake, PlainSocketsDoNotDelayClients) {
  if (uses_verbs()) GTEST_SKIP() << "a socket cannot reach an RDMA listener";
  std::list<asio::ip::tcp::socket> plain_sockets;
  for (int i = 0; i < 300; ++i) {  // Exceeds the limit on concurrent handshakes.
    plain_sockets.emplace_back(context).connect(
        {asio::ip::make_address(get_server_host()), listener.local_address().port()});
    if (i % 30 == 0) asio::write(plain_sockets.back(), asio::buffer("GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"));
    context.poll();
  }
  expect_listener_accepts();
}

TEST_F(ChannelHandshake, CreditOverrunFailsOnlyOffendingChannel) {
  channel client(fabric);
  channel unrelated_connection = connect(client, listener);
  const std::string half(500, 'h');
  channel target = inject_packets(
      {make_packet(1, make_message_frame(half) + make_message_frame(half)), make_packet(2, make_message_frame(""))});
  EXPECT_EQ(receive(target), half);
  EXPECT_EQ(receive(target), half);
  EXPECT_THAT(get_receive_error(target), Is(error::credit_overrun));
  EXPECT_THAT(get_send_error(target), Is(error::credit_overrun));
  EXPECT_EQ(send_and_receive(client, unrelated_connection, "unaffected"), "unaffected");
}

TEST_F(ChannelHandshake, MalformedPacketFailsChannelWithReason) {
  for (const auto& [packet, expected_text] :
       {std::pair<std::string, const char*>{make_packet(1, "\xee"), "unknown type 238"},
        {make_packet(1, make_message_frame("cut short").substr(0, 6)), "past the end"},
        {make_packet(7, make_message_frame("early")), "packet sequence 7 does not match expected 1"},
        {"tiny", "ends inside"}}) {
    channel target = inject_packets({packet});
    EXPECT_THAT(get_receive_error(target), Is(error::malformed_frame));
    EXPECT_THAT(target.error_text(), HasSubstr(expected_text));
    run_until([&, expected_log = expected_text] { return log_contains(expected_log); });
  }
  // verbs reports the cause of this failure to neither side.
  channel target = inject_packets({make_packet(1, std::string(70'000, '\0'))});
  EXPECT_THAT(get_receive_error(target), testing::AnyOf(Is(error::malformed_frame), Is(asio::error::connection_reset)));
  expect_listener_accepts();
}

TEST_F(ChannelHandshake, RailJoinRequiresChannelSecret) {
  protocol::hello hello = make_client_hello(intent::multi_rail);
  hello.channel = 17;
  hello.secret = 4711;
  ASSERT_THAT(send_hello(raw_clients.emplace_back(fabric), hello.encode()), Is(success));
  const channel server = wait_for_result(listener.async_accept(as_pending));

  hello.rail = protocol::make_rail_id(2, 1);
  for (const intent hello_type : {intent::join, intent::multi_rail}) {
    hello.type = hello_type;
    protocol::hello wrong_secret = hello;
    ++wrong_secret.secret;
    expect_rejection(wrong_secret.encode(), "wrong secret");
  }
  hello.type = intent::join;
  protocol::hello wrong_channel = hello;
  ++wrong_channel.channel;
  expect_rejection(wrong_channel.encode(), "wrong secret");
  EXPECT_EQ(listener.stats().failed, 3);
  EXPECT_EQ(server.rails().size(), 1);

  ASSERT_THAT(send_hello(raw_clients.emplace_back(fabric), hello.encode()), Is(success));
  run_until([&] { return server.rails().size() == 2; });
}

}  // namespace
}  // namespace weft::test
