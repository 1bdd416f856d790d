// with_timeout on weft's own operations, whose deadlines the fabric keeps.

#include <deque>

#include "support/channels.hpp"

namespace weft::test {
namespace {

class ChannelTimeouts : public testing::Test, public channel_loop {
 protected:
  auto start_receive(std::chrono::milliseconds timeout) {
    return server.async_receive(with_timeout(timeout, as_pending));
  }

  connected_pair<channel> connection = make_channel_pair();
  channel& client = connection.client;
  channel& server = connection.server;
};

TEST_F(ChannelTimeouts, ExpireInOrderOfDeadline) {
  const auto start = std::chrono::steady_clock::now();
  const auto unexpired = start_receive(1h);
  const auto later = start_receive(30ms);
  const auto earlier = start_receive(1ms);
  EXPECT_THAT(wait(earlier), Is(asio::error::timed_out));
  EXPECT_THAT(wait(later), Is(asio::error::timed_out));
  EXPECT_GE(std::chrono::steady_clock::now() - start, 30ms);
  send(client, "in time");
  EXPECT_EQ(wait_for_result(unexpired).text(), "in time");
}

TEST_F(ChannelTimeouts, DeadlineOfCompletedOperationDoesNotAffectNext) {
  wait_for_result(client.async_send(asio::buffer("", 1), with_timeout(5ms, as_pending)));
  receive(server);
  const auto start = std::chrono::steady_clock::now();
  EXPECT_THAT(wait(client.async_receive(with_timeout(30ms, as_pending))), Is(asio::error::timed_out));
  EXPECT_GE(std::chrono::steady_clock::now() - start, 30ms);
}

TEST_F(ChannelTimeouts, AllOfManySimultaneousTimeoutsExpire) {
  std::deque<decltype(start_receive(0ms))> receives;
  while (receives.size() < 500) receives.push_back(start_receive(0ms));
  for (const auto& operation : receives) ASSERT_THAT(wait(operation), Is(asio::error::timed_out));
  EXPECT_EQ(send_and_receive(client, server, "usable"), "usable");
}

TEST_F(ChannelTimeouts, ShorterOfNestedTimeoutsApplies) {
  EXPECT_THAT(wait(server.async_receive(with_timeout(1ms, with_timeout(1h, as_pending)))), Is(asio::error::timed_out));
  EXPECT_THAT(wait(server.async_receive(with_timeout(1h, with_timeout(1ms, as_pending)))), Is(asio::error::timed_out));
}

TEST_F(ChannelTimeouts, CancellationIsNotReportedAsTimeoutAndLeavesNoWork) {
  const auto expired = start_receive(0ms);
  const auto unexpired = start_receive(1h);
  expired.cancel();
  unexpired.cancel();
  run_to_completion();
  EXPECT_THAT(expired.error(), Is(asio::error::operation_aborted));
  EXPECT_THAT(unexpired.error(), Is(asio::error::operation_aborted));
}

TEST_F(ChannelTimeouts, CancelledTransferThatEndsAfterItsDeadlineIsAborted) {
  std::string source(large_message_size, 'x');
  std::string destination(source.size(), '\0');
  const grant source_grant = server.expose(asio::buffer(source), remote_access::read);
  const auto start_get = [&](std::chrono::milliseconds timeout) {
    return client.async_get(asio::buffer(destination), source_grant.ticket(), 0, with_timeout(timeout, as_pending));
  };
  // From its second use the key is cached, so a get is in flight at once, and a cancellation must wait for its chunks.
  for (int round = 0; round < 2; ++round) wait_for_result(start_get(1h));
  const auto get = start_get(0ms);
  get.cancel();
  EXPECT_THAT(wait(get), Is(asio::error::operation_aborted));
}

}  // namespace
}  // namespace weft::test
