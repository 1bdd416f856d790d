// The paths of an endpoint with introductions for short messages, and for many first sends.

#include <list>

#include "features/rdm_endpoint/rdm_fixture.hpp"
#include "tagged/dial_pacer.hpp"

namespace weft::test {
namespace {

class RdmShortPath : public RdmFixture {};

INSTANTIATE_TEST_SUITE_P(On, RdmShortPath, testing::ValuesIn(get_channel_providers()), get_provider_label);

// The total size exceeds the windows of the endpoint and of its channel, so both must return credit.
TEST_P(RdmShortPath, PostedReceivesTakeEverySizeAndReturnCredit) {
  rdm_endpoint sender = open();
  rdm_endpoint receiver = open({.receive_window = 4096});
  const peer destination = sender.add_peer(receiver.local_address());
  const std::string pattern = make_pattern(512);
  std::string buffer(pattern.size(), '\0');
  for (std::uint64_t tag = 0; tag < 3000; ++tag) {
    const std::string_view text = std::string_view(pattern).substr(tag % (pattern.size() + 1));
    const auto pending_receive = receiver.async_receive_from(asio::buffer(buffer), match::tag(tag), as_pending);
    send(sender, destination, text, tag);
    ASSERT_EQ(buffer.substr(0, wait_for_result(pending_receive).size), text);
  }
}

TEST_P(RdmShortPath, UnresponsivePeersDoNotBlockDialWithoutPriority) {
  rdm_loop stopped_loop(GetParam());
  std::list<rdm_endpoint> unresponsive;
  while (unresponsive.size() < 8) unresponsive.push_back(stopped_loop.open());
  rdm_endpoint sender = open();
  rdm_endpoint receiver = open();
  if (sender.local_address().port() < receiver.local_address().port()) std::swap(sender, receiver);
  for (const rdm_endpoint& target : unresponsive)
    std::ignore = start_send(sender, sender.add_peer(target.local_address()), "unread");
  send(sender, sender.add_peer(receiver.local_address()), "delivered");
  EXPECT_EQ(receive(receiver).text, "delivered");
}

TEST(RdmDialPacer, SkipsWaitingPeerThatHasConnected) {
  struct counting_peer final : detail::tagged::dial_pacer::entry {
    void start_dial() override { ++dial_count; }
    int dial_count = 0;
  };
  rdm_loop loop(get_channel_provider());
  const auto engine = detail::engine::from(detail::access::core(loop.fabric));
  detail::tagged::dial_pacer pacer(*engine);
  std::array<counting_peer, 7> peers;
  {
    const detail::engine::guard lock(*engine);
    for (counting_peer& entry : peers) pacer.submit(entry, &entry == &peers.back());
    EXPECT_EQ(peers[3].dial_count, 1);
    EXPECT_EQ(peers[5].dial_count, 0);
    EXPECT_EQ(peers[6].dial_count, 1);
    pacer.remove(peers[4]);
  }
  loop.run_until([&] { return peers[5].dial_count == 1; });
  EXPECT_EQ(peers[4].dial_count, 0);
}

}  // namespace
}  // namespace weft::test
