// Two endpoints replay a recorded exchange. Each must send the recorded frames, and receives only the recording.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "recording.hpp"
#include "stress/simulation/tagged_test_hosts.hpp"

namespace weft::detail::tagged {
namespace {

TEST(TaggedVersion2, ExchangesEveryFrameType) {
  const auto recorded = formats::read_recording(2, "tagged.hex");
  test_endpoint client(0x11);
  test_endpoint server(0x22);
  auto& client_link = client.links.emplace_back(client);
  auto& server_link = server.links.emplace_back(server);
  const auto deliver_frames = [&](test_endpoint::test_link& sender, const std::vector<std::string>& names) {
    auto& receiver = &sender == &client_link ? server_link : client_link;
    for (const std::string& name : names) {
      ASSERT_FALSE(sender.outbox.empty()) << name;
      EXPECT_EQ(sender.outbox.front(), recorded.at(name)) << name;
      sender.outbox.pop_front();
      receiver.inbox.push_back(recorded.at(name));
      receiver.deliver();
    }
  };

  client.peer.on_connected(client_link, "10.0.0.1:7000");
  deliver_frames(client_link, {"client-introduction"});
  deliver_frames(server_link, {"server-introduction"});

  const std::string large(513, 'x');
  const test_operation& first = server.receive(large.size(), 7);
  const test_operation& second = server.receive(large.size(), 7);
  client.send("hi", 7);
  client.send(large, 7);
  deliver_frames(client_link, {"message", "announcement"});
  deliver_frames(server_link, {"acceptance"});
  deliver_frames(client_link, {"payload", "data"});
  EXPECT_EQ(first.text, "hi");
  EXPECT_EQ(second.text, large);

  client.cancel(client.send(large, 8));
  const test_operation& flushed = client.flush();
  deliver_frames(client_link, {"second-announcement", "withdrawal", "flush"});
  deliver_frames(server_link, {"report"});
  EXPECT_TRUE(flushed.is_done);
  EXPECT_THAT(client_link.outbox, testing::IsEmpty());
  EXPECT_THAT(server_link.outbox, testing::IsEmpty());
}

}  // namespace
}  // namespace weft::detail::tagged
