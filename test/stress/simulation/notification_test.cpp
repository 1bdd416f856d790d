// Put notifications in virtual time: their cost, their delivery and invalid frames.

#include <gmock/gmock.h>

#include <deque>

#include "stress/simulation/session_pair.hpp"

namespace weft::simulation {
namespace {

class SimulatedNotification : public testing::Test, public session_pair {
 protected:
  SimulatedNotification() { enable_bulk_rails(); }

  grant_id expose() { return remote.expose(std::as_writable_bytes(std::span(memory))); }

  remote_transfer& start_put(grant_id grant, std::optional<std::uint64_t> notification, std::size_t size = 8) {
    auto& op = puts.emplace_back(std::string(size, 'x'));
    op.kind = transfer::opcode::put;
    op.target = {.grant = grant, .size = memory.size(), .rights = remote_access::write};
    op.notification = notification;
    local.protocol.access(op);
    return op;
  }

  std::string memory = "........";
  std::deque<buffered_operation<remote_transfer>> puts;
};

TEST_F(SimulatedNotification, CostsNoRoundTrip) {
  wait_for_completion(start_put(expose(), std::nullopt));
  run_for(100ms);
  constexpr duration delay = 10ms;
  for (const auto& link : links) link->set_delay(delay);
  const auto measure_puts = [&](std::optional<std::uint64_t> notification) {
    const grant_id grant = expose();
    const time_point start = event_loop.now();
    for (int count = 0; count < 300; ++count) wait_for_completion(start_put(grant, notification));
    return event_loop.now() - start;
  };
  const duration plain_time = measure_puts(std::nullopt);
  EXPECT_LT(measure_puts(1), plain_time + delay);
}

TEST_F(SimulatedNotification, KeepsLoopRunningUntilAcknowledged) {
  const grant_id grant = expose();
  wait_for_completion(start_put(grant, 7));
  EXPECT_TRUE(local.has_pending_work);
  run_for(100ms);
  EXPECT_FALSE(local.has_pending_work || remote.has_pending_work);
  EXPECT_THAT(remote.unread_notifications[grant], testing::ElementsAre(7));
}

TEST_F(SimulatedNotification, ManyGrantsStayWithinResponseLimit) {
  for (std::uint64_t value = 0; value < 3000; ++value) start_put(expose(), value, 0);
  for (remote_transfer& put : puts) {
    wait_for_completion(put);
    ASSERT_EQ(put.result, status::ok) << remote.ended_text;
  }
}

TEST(NotificationProtocol, ViolationEndsSession) {
  const std::string request = encode_frame(frame::notification_request{grant_id{1}});
  for (const auto& [frames, expected_text] : {
           std::pair(encode_frame(frame::notification{grant_id{1}}), "notification for grant 1 without credit"),
           std::pair(request + request, "but has 128 and no pending request"),
           std::pair(encode_frame(frame::notification_reply{}), "matches no request"),
       }) {
    session_pair pair;
    std::byte byte{};
    pair.local.expose({&byte, 1});
    pair.inject_packet(encode_header({1}) + frames);
    EXPECT_THAT(pair.local.ended_text, testing::HasSubstr(expected_text));
  }
}

}  // namespace
}  // namespace weft::simulation
