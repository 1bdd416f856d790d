// How weft's connections handle a NIC's receive requirements, queue sizes and faults.

#include <array>
#include <bit>
#include <list>

#include "stress/strict_nic/violation_collector.hpp"
#include "support/channels.hpp"

namespace weft::test {
namespace {

using testing::HasSubstr;
namespace verbs_status = strict_nic::verbs_status;

/// A base class, so that it is constructed before the fabric.
struct nic_and_log {
  nic_and_log() { strict_nic::emulate_nic({.count_all_receives = true}); }

  fabric_options make_options() {
    fabric_options result = log.make_options();
    result.provider = "tcp";
    return result;
  }

  violation_collector violations;
  log_capture log;
};

class NicConnection : public testing::Test, public nic_and_log, public channel_loop {
 protected:
  NicConnection() : channel_loop(make_options()) {}

  template <class Listener, class Object>
  connected_pair<Object> make_loopback_pair() {
    Listener listener(fabric, loopback);
    Object client(fabric);
    Object server = connect(client, listener);
    return {std::move(client), std::move(server)};
  }

  static void fail_next(const auto& end, strict_nic::verb kind, int status) {
    strict_nic::fail_next({end.local_address().to_string(), end.remote_address().to_string()}, kind, status);
  }

  const address loopback{"127.0.0.1", 0};
  std::array<char, 8> buffer{};
};

TEST_F(NicConnection, ReceiveStartedDuringConnectIsPostedBeforeServerCanSend) {
  msg_listener listener(fabric, loopback);
  msg_endpoint client(fabric);
  const auto connected = client.async_connect(listener.local_address(), as_pending);
  const auto received = client.async_receive(asio::buffer(buffer), as_pending);
  msg_endpoint server(fabric);
  connection_request request = wait_for_result(listener.async_next_request(as_pending));
  const auto accepted = request.async_accept(server, as_pending);
  const auto sent = server.async_send(asio::buffer("first", 5), as_pending);
  EXPECT_EQ(wait_for_result(received), 5U);
  wait_for_result(connected);
  wait_for_result(accepted);
  wait_for_result(sent);
}

TEST_F(NicConnection, ReceiveStartedDuringAcceptIsPostedBeforeClientCanSend) {
  msg_listener listener(fabric, loopback);
  msg_endpoint client(fabric);
  const auto connected = client.async_connect(listener.local_address(), as_pending);
  const auto sent = client.async_send(asio::buffer("first", 5), as_pending);
  msg_endpoint server(fabric);
  connection_request request = wait_for_result(listener.async_next_request(as_pending));
  const auto accepted = request.async_accept(server, asio::buffer("welcome", 7), as_pending);
  EXPECT_EQ(wait_for_result(server.async_receive(asio::buffer(buffer), as_pending)), 5U);
  wait_for_result(accepted);
  wait_for_result(connected);
  wait_for_result(sent);
  EXPECT_EQ(to_text(client.private_data()), "welcome");
}

TEST_F(NicConnection, AcceptIntoConnectedEndpointLeavesRequestPending) {
  auto [busy, other] = make_loopback_pair<msg_listener, msg_endpoint>();
  msg_listener listener(fabric, loopback);
  msg_endpoint client(fabric);
  const auto connected = client.async_connect(listener.local_address(), as_pending);
  connection_request request = wait_for_result(listener.async_next_request(as_pending));
  EXPECT_THAT(wait(request.async_accept(busy, as_pending)), Is(asio::error::already_connected));
  msg_endpoint server(fabric);
  wait_for_result(request.async_accept(server, as_pending));
  wait_for_result(connected);
  msg_endpoint second(fabric);
  EXPECT_THAT(wait(request.async_accept(second, as_pending)), Is(asio::error::bad_descriptor));
}

TEST_F(NicConnection, ChannelReportsRetryCounterExceeded) {
  auto [client, server] = make_loopback_pair<channel_listener, channel>();
  fail_next(client, strict_nic::verb::send, verbs_status::retry_exceeded);
  send(client, "lost");
  EXPECT_THAT(get_receive_error(client), Is(asio::error::connection_reset));
  EXPECT_THAT(client.error_text(), HasSubstr("retry counter exceeded"));
  run_until([&] { return log.log_contains("retry counter exceeded"); });
  EXPECT_EQ(client.stats().errors, 1U);
}

TEST_F(NicConnection, EndpointReportsProtectionError) {
  auto [client, server] = make_loopback_pair<msg_listener, msg_endpoint>();
  const auto received = server.async_receive(asio::buffer(buffer), as_pending);
  fail_next(client, strict_nic::verb::send, verbs_status::local_protection_error);
  EXPECT_THAT(wait(client.async_send(asio::buffer("lost", 4), as_pending)), Is(asio::error::eof));
  EXPECT_THAT(client.error_text(), HasSubstr("protection error"));
  run_until([&] { return log.log_contains("protection error"); });
  EXPECT_EQ(client.stats().errors, 1U);

  // The peer's receive was only flushed.
  EXPECT_THAT(wait(received), Is(asio::error::eof));
  EXPECT_EQ(server.stats().errors, 0U);
}

TEST_F(NicConnection, QueueSizesAreOneBelowPowerOfTwo) {
  std::list<connected_pair<channel>> pairs;
  while (strict_nic::get_queue_sizes().size() < 3) pairs.push_back(make_loopback_pair<channel_listener, channel>());
  for (const std::size_t size : strict_nic::get_queue_sizes()) EXPECT_TRUE(std::has_single_bit(size + 1)) << size;
}

}  // namespace
}  // namespace weft::test
