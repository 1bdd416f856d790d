// When the strict NIC's writes become visible in the target's memory.

#include "stress/strict_nic/raw_endpoint.hpp"

namespace weft::test {
namespace {

using NicWrites = NicPairTest;

TEST_F(NicWrites, WriteIsVisibleAtCompletionByDefault) {
  client.bytes[0] = 'w';
  ASSERT_EQ(client.write(1, server), 0);
  EXPECT_EQ(client.wait_for_completion().err, 0);
  EXPECT_EQ(server.bytes[0], 'w');
}

TEST_F(NicWrites, DeliveryCompleteFlagIsViolation) {
  const iovec segment{client.bytes.data(), 1};
  void* descriptor = client.get_descriptor();
  const fi_rma_iov remote_iov{server.get_address(), 1, server.get_key()};
  const fi_msg_rma message{&segment, &descriptor, 1, 0, &remote_iov, 1};
  fi_writemsg(client.get_ep(), &message, FI_COMPLETION | FI_DELIVERY_COMPLETE);
  EXPECT_THAT(violations.take(), is_single_violation("FI_DELIVERY_COMPLETE"));
}

/// Starts with a write that has completed.
class NicLateWrites : public NicPairTest {
 protected:
  NicLateWrites() : NicPairTest({.late_writes = true}) {
    client.bytes.replace(0, 4, "late");
    client.write(4, server, this);
    EXPECT_EQ(client.wait_for_completion().op_context, this);
    client.bytes.replace(0, 4, "gone");
    EXPECT_FALSE(is_write_visible());
  }

  [[nodiscard]] bool is_write_visible() const { return server.bytes.starts_with("late"); }
};

TEST_F(NicLateWrites, MessageOnOtherConnectionOrDirectionOvertakesWrite) {
  raw_endpoint local;
  raw_endpoint remote;
  connect_raw_pair(local, remote, {.early_receives = 1});
  local.send(1);
  remote.wait_for_completion();
  client.receive(1);
  server.send(1);
  client.wait_for_completion();
  EXPECT_FALSE(is_write_visible());
  EXPECT_EQ(strict_nic::get_connections().at(0).late_bytes, 4);
}

TEST_F(NicLateWrites, SendAppliesWritesInOrder) {
  client.write(1, server);
  client.send(1);
  EXPECT_THAT(server.bytes, testing::StartsWith("gate."));
}

TEST_F(NicLateWrites, ReadObservesWrite) {
  client.read(4, server);
  client.wait_for_completion();
  EXPECT_THAT(client.bytes, testing::StartsWith("late"));
}

TEST_F(NicLateWrites, InitiatorCloseAppliesWrite) {
  client.endpoint.reset();
  EXPECT_TRUE(is_write_visible());
}

TEST_F(NicLateWrites, TargetShutdownAppliesWrite) {
  fi_shutdown(server.get_ep(), 0);
  EXPECT_TRUE(is_write_visible());
}

TEST_F(NicLateWrites, DeregisteringTargetRegionAppliesWrite) {
  server.register_memory(server.bytes, any_access).reset();
  EXPECT_FALSE(is_write_visible());
  server.region.reset();
  EXPECT_TRUE(is_write_visible());
}

}  // namespace
}  // namespace weft::test
