// try_send and try_receive.

#include <array>
#include <vector>

#include "support/channels.hpp"

namespace weft::test {
namespace {

class ChannelImmediate : public testing::Test, public channel_loop {};

TEST_F(ChannelImmediate, AcceptedMessagesArriveInOrderWithNoFurtherCall) {
  auto [client, server] = make_channel_pair();
  const std::string head = "scattered ";
  const std::vector<asio::const_buffer> long_sequence(20, asio::buffer("x", 1));
  ASSERT_TRUE(client.try_send(asio::buffer(head)));
  ASSERT_TRUE(client.try_send(asio::const_buffer()));
  ASSERT_TRUE(client.try_send(std::array{asio::buffer(head), asio::buffer("parts", 5)}));
  ASSERT_TRUE(client.try_send(long_sequence));
  EXPECT_EQ(receive(server), head);
  EXPECT_EQ(receive(server), "");
  EXPECT_EQ(receive(server), "scattered parts");
  EXPECT_EQ(receive(server), std::string(20, 'x'));
  EXPECT_EQ(client.stats().messages_sent, 4U);
}

TEST_F(ChannelImmediate, ReceiveTakesOnlyAMessageThatFits) {
  auto [client, server] = make_channel_pair();
  std::string buffer(8, '-');
  EXPECT_EQ(server.try_receive(asio::buffer(buffer)), std::nullopt);
  send(client, "hello");
  wait_for_result(server.async_next_size(as_pending));
  EXPECT_EQ(server.try_receive(asio::buffer(buffer, 4)), std::nullopt);
  EXPECT_EQ(server.try_receive(std::array<asio::mutable_buffer, 2>{asio::buffer(buffer, 2), asio::buffer(buffer) + 3}),
            5U);
  EXPECT_EQ(buffer, "he-llo--");
  EXPECT_EQ(server.try_receive(asio::buffer(buffer)), std::nullopt);
  EXPECT_EQ(server.stats().messages_received, 1U);
}

TEST_F(ChannelImmediate, PendingOperationsAreNotOvertaken) {
  auto [client, server] = make_channel_pair();
  const std::string large_message = make_long_pattern(large_message_size);
  EXPECT_FALSE(client.try_send(asio::buffer(large_message)));
  const auto sent = client.async_send(asio::buffer(large_message), as_pending);
  EXPECT_FALSE(client.try_send(asio::buffer("late", 4)));
  EXPECT_TRUE(receive(server) == large_message);
  wait_for_result(sent);

  send(client, "first");
  wait_for_result(server.async_next_size(as_pending));
  const auto received = server.async_receive(as_pending);
  std::string buffer(8, '-');
  EXPECT_EQ(server.try_receive(asio::buffer(buffer)), std::nullopt);
  EXPECT_EQ(wait_for_result(received).text(), "first");
}

TEST_F(ChannelImmediate, SendDeclinesWhenTheWindowIsFull) {
  auto [client, server] = make_channel_pair({.receive_window = 64});
  const std::string message(32, 'm');
  EXPECT_TRUE(client.try_send(asio::buffer(message)));
  EXPECT_TRUE(client.try_send(asio::buffer(message)));
  EXPECT_FALSE(client.try_send(asio::buffer(message)));
  EXPECT_EQ(client.stats().messages_sent, 2U);
}

TEST_F(ChannelImmediate, FailuresAreLeftToTheAsynchronousCalls) {
  std::string buffer(8, '-');
  channel unconnected(fabric);
  EXPECT_FALSE(unconnected.try_send(asio::buffer(buffer)));
  EXPECT_EQ(unconnected.try_receive(asio::buffer(buffer)), std::nullopt);

  auto [client, server] = make_channel_pair();
  wait_for_result(client.async_shutdown(as_pending));
  EXPECT_FALSE(client.try_send(asio::buffer(buffer)));
  EXPECT_THAT(get_send_error(client), Is(asio::error::broken_pipe));
  EXPECT_EQ(server.try_receive(asio::buffer(buffer)), std::nullopt);
  EXPECT_THAT(get_receive_error(server), Is(asio::error::eof));
}

TEST(ChannelImmediateLifetime, ChannelThatOutlivesItsContextDeclines) {
  std::optional<channel_loop> loop(std::in_place);
  auto [client, server] = loop->make_channel_pair();
  loop.reset();
  const std::string message(10'000, 'm');
  EXPECT_FALSE(client.try_send(asio::buffer(message)));
}

TEST_F(ChannelImmediate, CallerThatKeepsTheLoopIsDeclinedUntilItYields) {
  constexpr std::size_t window = std::size_t{8} << 20U;
  auto [client, server] = make_channel_pair({.receive_window = window});
  // No machine sends a whole window of short messages within one time slice.
  std::size_t sent_count = 0;
  asio::post(context, [&] {
    while (client.try_send(asio::buffer("12345678", 8))) ++sent_count;
  });
  run_until([&] { return sent_count > 0; });
  EXPECT_LT(sent_count, 50'000U);
  bool is_accepted = false;
  const auto sent = client.async_send(asio::buffer("async", 5), as_pending);
  wait_for_result(sent);
  asio::post(context, [&] { is_accepted = client.try_send(asio::buffer("again", 5)); });
  run_until([&] { return is_accepted; });
}

}  // namespace
}  // namespace weft::test
