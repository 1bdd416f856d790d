// RDMA device types other than Soft-RoCE.

#include <dlfcn.h>

#include "ofi/quirks/verbs_devices.hpp"
#include "stress/strict_nic/violation_collector.hpp"
#include "support/channels.hpp"

namespace weft::test {
namespace {

TEST(Iwarp, IsSkippedWithLoggedReason) {
  if (!uses_verbs()) GTEST_SKIP() << "needs an RDMA device to report as iWARP";
  const violation_collector violations;
  strict_nic::emulate_nic({.verbs_is_iwarp = true});
  log_capture log;
  fabric_options options = log.make_options();
  options.provider.clear();
  options.shared_memory = false;
  channel_loop test_loop(options);
  EXPECT_EQ(test_loop.make_channel_pair().client.provider(), "tcp");
  EXPECT_THAT(log.log_text, testing::HasSubstr("skips iWARP"));
}

// On iWARP, one packet without a posted receive would close the connection.
TEST(Iwarp, SupportsChannelWhenProviderIsNamed) {
  const violation_collector violations;
  strict_nic::emulate_nic({.iwarp = true});
  channel_loop test_loop({.provider = "tcp"});
  auto [client, server] = test_loop.make_channel_pair();
  const std::string message = make_pattern(4096);
  for (int count = 0; count < 100; ++count) test_loop.send(client, message);
  for (int count = 0; count < 100; ++count) ASSERT_EQ(test_loop.receive(server), message);
  EXPECT_TRUE(strict_nic::get_connections().at(0).counts_receives);
}

TEST(DeviceAtomics, AreDisabledOnlyIfLibibverbsReportsNone) {
  const std::unique_ptr<void, int (*)(void*)> loaded(::dlopen(WEFT_FAKE_VERBS, RTLD_NOW), ::dlclose);
  ASSERT_TRUE(loaded);
  EXPECT_FALSE(detail::ofi::may_have_atomics("without", WEFT_FAKE_VERBS));
  EXPECT_TRUE(detail::ofi::may_have_atomics("with", WEFT_FAKE_VERBS));
  EXPECT_TRUE(detail::ofi::may_have_atomics("unknown", WEFT_FAKE_VERBS));
}

TEST(DeviceAtomics, AreDetectedOnSoftRoce) {
  if (!uses_verbs()) GTEST_SKIP() << "needs an RDMA device";
  EXPECT_TRUE(detail::ofi::may_have_atomics("rxe0"));
}

}  // namespace
}  // namespace weft::test
