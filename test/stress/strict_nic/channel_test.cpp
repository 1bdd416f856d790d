// A channel's ordering guarantees for puts, on a NIC that preserves order only within one connection.

#include <algorithm>
#include <vector>

#include "stress/strict_nic/violation_collector.hpp"
#include "support/channels.hpp"

namespace weft::test {
namespace {

/// A base class, so that it is constructed before the fabric.
struct nic_with_late_writes {
  nic_with_late_writes() { strict_nic::emulate_nic({.late_writes = true}); }

  violation_collector violations;
};

class NicTwoRails : public testing::Test, nic_with_late_writes, public channel_loop {
 protected:
  static constexpr std::size_t rounds = 8;
  static constexpr std::size_t size = 4 * large_message_size;

  NicTwoRails() : channel_loop({.provider = "tcp"}) {
    wait_for_result(client.async_connect(std::vector(2, listener.local_address()), as_pending));
    server = wait_for_result(listener.async_accept(as_pending));
    const auto has_both_rails = [](const channel& end) {
      return std::ranges::count(end.rails(), true, &rail_stats::up) == 2;
    };
    run_until([&] { return has_both_rails(client) && has_both_rails(server); });
  }

  /// Checks that both rails were used, because one rail cannot reorder.
  void TearDown() override {
    for (const rail_stats& rail : client.rails()) EXPECT_GT(rail.traffic.bytes_put, 0);
  }

  /// Puts and returns a buffer in which every byte differs from the previous round.
  std::string put(std::size_t round) {
    std::string bytes(size, static_cast<char>('a' + round));
    wait_for_result(client.async_put(asio::buffer(bytes), exposed.ticket(), 0, as_pending));
    return bytes;
  }

  void expect_messages_to_follow_puts(remote_access rights) {
    exposed = server.expose(asio::buffer(memory), rights);
    for (std::size_t round = 0; round < rounds; ++round) {
      const std::string bytes = put(round);
      send(client, "put complete");
      receive(server);
      EXPECT_TRUE(memory == bytes) << "round " << round;
    }
  }

  // A heartbeat would apply the deferred writes of its rail.
  const channel_options no_heartbeat_options{.peer_timeout = 0s, .rail_timeout = 1h};
  std::string memory = std::string(size, '.');
  channel_listener listener{fabric, {"127.0.0.1", 0}, no_heartbeat_options};
  channel client{fabric, no_heartbeat_options};
  channel server{fabric};
  grant exposed;
};

TEST_F(NicTwoRails, MessageAfterPutObservesPutData) { expect_messages_to_follow_puts(remote_access::read_write); }

TEST_F(NicTwoRails, MessageAfterPutObservesPutDataWithWriteOnlyGrant) {
  expect_messages_to_follow_puts(remote_access::write);
}

TEST_F(NicTwoRails, GetAfterPutObservesPutData) {
  exposed = server.expose(asio::buffer(memory), remote_access::read_write);
  for (std::size_t round = 0; round < rounds; ++round) {
    const std::string bytes = put(round);
    // Each get uses one rail, and some read data that the other rail wrote.
    for (std::size_t offset = 0; offset < size; offset += size / 61) {
      char received = 0;
      wait_for_result(client.async_get(asio::buffer(&received, 1), exposed.ticket(), offset, as_pending));
      ASSERT_EQ(received, bytes[offset]) << "round " << round << ", offset " << offset;
    }
  }
}

}  // namespace
}  // namespace weft::test
