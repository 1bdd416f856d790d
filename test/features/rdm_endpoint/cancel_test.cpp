// Cancellation must neither wait for a peer nor search a long queue.

#include <latch>
#include <thread>

#include "features/rdm_endpoint/rdm_fixture.hpp"
#include "ofi/quirks/region_name.hpp"

namespace weft::test {
namespace {

TEST(RdmCancel, DoesNotWaitForStoppedPeerHoldingRegionMutex) {
  if (uses_verbs()) GTEST_SKIP() << "covered by the tcp run";
  rdm_loop test_loop("shm");
  rdm_endpoint endpoint(test_loop.fabric, plain_options);
  char buffer = 0;
  const auto received = endpoint.async_receive_from(asio::buffer(&buffer, 1), match::tag(1), as_pending);

  const auto mutex = detail::ofi::open_region_mutex(detail::access::value(endpoint.local_address()).host);
  std::latch is_locked(1);
  std::latch may_unlock(1);
  std::jthread stopped_peer([&] {
    const detail::ofi::region_mutex::guard lock(mutex.get());
    is_locked.count_down();
    may_unlock.wait();
  });
  is_locked.wait();
  received.cancel();
  test_loop.context.poll();
  EXPECT_FALSE(received.is_done());
  may_unlock.count_down();
  EXPECT_THAT(test_loop.wait(received), Is(asio::error::operation_aborted));
}

class RdmQueues : public testing::TestWithParam<std::string>, public rdm_loop {
 protected:
  RdmQueues() : rdm_loop(GetParam()) {}
};

TEST_P(RdmQueues, CancelInMiddleOfQueueRemovesOnlyThatOperation) {
  for (const rdm_options& options : {rdm_options(), plain_options}) {
    if (on_shm && !options.introductions) continue;  // Plain shm endpoints have no fixed addresses.
    rdm_endpoint sender = open(options);
    rdm_endpoint receiver = open(options);
    const peer destination = sender.add_peer(receiver.local_address());
    std::vector<pending<error_code, std::size_t>> sends;
    const std::string bytes = "abcde";
    for (const char& byte : bytes)
      sends.push_back(sender.async_send_to(asio::buffer(&byte, 1), destination, 1, as_pending));
    sends[3].cancel(asio::cancellation_type::total);
    sends[1].cancel(asio::cancellation_type::total);
    EXPECT_THAT(wait(sends[1]), Is(asio::error::operation_aborted));
    EXPECT_THAT(wait(sends[3]), Is(asio::error::operation_aborted));
    std::string received_text(3, '.');
    for (char& received_byte : received_text)
      wait_for_result(receiver.async_receive_from(asio::buffer(&received_byte, 1), match::tag(1), as_pending));
    EXPECT_EQ(received_text, "ace");
  }
}

INSTANTIATE_TEST_SUITE_P(Provider, RdmQueues, testing::ValuesIn(get_rdm_providers()), get_provider_label);

TEST(PeerEvent, KindsAreAccessibleInGenericLambda) {
  const auto has_left = [](const auto& event) { return event.kind == peer_event::left; };
  EXPECT_TRUE(has_left(peer_event{{}, peer_change::left}));
  EXPECT_FALSE(has_left(peer_event()));
}

}  // namespace
}  // namespace weft::test
