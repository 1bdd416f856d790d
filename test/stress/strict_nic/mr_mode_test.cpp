// Registration modes that no commonly available provider requires.

#include <rdma/fabric.h>

#include <array>
#include <set>

#include "features/memory/ports.hpp"
#include "features/rdm_endpoint/rdm_fixture.hpp"
#include "ofi/legacy.hpp"
#include "stress/strict_nic/violation_collector.hpp"

namespace weft::test {
namespace {

namespace legacy = detail::ofi::legacy;
using strict_nic::memory_requirements;

const route loopback{"127.0.0.1", "127.0.0.1"};

/// Runs every transfer type on two connections that share a memory region.
void exercise_connections(const memory_requirements& requirements) {
  SCOPED_TRACE("mr_mode " + std::to_string(requirements.mr_mode));
  const violation_collector violations;
  strict_nic::set_requirements(requirements);
  {
    fabric_loop loop({.provider = "tcp"});
    const std::string data = make_pattern(300'000);
    std::string shared = data;
    std::string memory;
    grant exposed;
    const memory_region region(loop.fabric, asio::buffer(shared));
    std::array connections{make_pair_on_route(loop, loopback), make_pair_on_route(loop, loopback)};
    for (auto& [client, server] : connections) {
      EXPECT_EQ(client.limits().needs_registration,
                requirements.legacy_local || (requirements.mr_mode & FI_MR_LOCAL) != 0);
      for (const std::size_t size : {10U, 5000U, 70'000U}) {
        EXPECT_TRUE(loop.send_and_receive(client, server, data.substr(0, size)) == data.substr(0, size));
      }
      memory.assign(data.size() + 5, '.');
      exposed = server.expose(asio::buffer(memory), remote_access::read_write);
      const ticket target = exposed.ticket().slice(5, data.size());
      const traffic_stats before = client.stats();
      loop.wait_for_result(client.async_put(region.buffer(), target, 0, as_pending));
      EXPECT_EQ(client.stats().bytes_zero_copy - before.bytes_zero_copy, data.size());
      EXPECT_EQ(client.stats().registrations, before.registrations);
      EXPECT_TRUE(memory == "....." + data);
      std::string read_back(data.size(), '\0');
      loop.wait_for_result(client.async_get(split_into_segments(read_back, 70'000), target, 0, as_pending));
      EXPECT_TRUE(read_back == data);

      // Close the connection while a receive is posted and the grant is open.
      const auto received = server.async_receive(asio::buffer(read_back, 100), as_pending);
      server.close();
      EXPECT_THAT(loop.wait(received), Is(asio::error::operation_aborted));
      exposed = {};
    }
  }
  EXPECT_EQ(strict_nic::get_open_registration_count(), 0U);
}

/// Runs every transfer type between two connectionless endpoints.
void exercise_rdm_endpoints(const memory_requirements& requirements, const rdm_options& options) {
  SCOPED_TRACE("mr_mode " + std::to_string(requirements.mr_mode));
  const violation_collector violations;
  strict_nic::set_requirements(requirements);
  {
    rdm_loop loop("tcp;ofi_rxm");
    const std::string data = make_pattern(300'000);
    std::string memory(data.size(), '.');
    std::string read_back(data.size(), '\0');
    rdm_endpoint client = loop.open(options);
    rdm_endpoint server = loop.open(options);
    const peer destination = client.add_peer(server.local_address());
    for (const std::size_t size : {10U, 5000U, 70'000U}) {
      if (size > client.limits().max_message_size) continue;
      const auto received =
          server.async_receive_from(split_into_segments(read_back, 100'000), match::any(), as_pending);
      loop.send(client, destination, std::string_view(data).substr(0, size));
      EXPECT_TRUE(read_back.substr(0, loop.wait_for_result(received).size) == data.substr(0, size));
    }
    const grant exposed = server.expose(asio::buffer(memory), remote_access::read_write);
    loop.wait_for_result(client.async_put(asio::buffer(data), destination, exposed.ticket(), 0, as_pending));
    loop.wait_for_result(
        client.async_get(split_into_segments(read_back, 70'000), destination, exposed.ticket(), 0, as_pending));
    EXPECT_TRUE(read_back == data);

    const auto received = server.async_receive_from(asio::buffer(read_back), match::any(), as_pending);
    server.close();
    EXPECT_THAT(loop.wait(received), Is(asio::error::operation_aborted));
  }
  EXPECT_EQ(strict_nic::get_open_registration_count(), 0U);
}

constexpr int all_bits =
    FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT | FI_MR_MMU_NOTIFY;

TEST(MrMode, EveryCombinationOfBitsWorks) {
  for (int mode = 0; mode <= all_bits; ++mode) {
    if ((mode & ~all_bits) == 0) exercise_connections({.mr_mode = mode});
  }
}

TEST(MrMode, IovArraysOutliveThePostCall) { exercise_connections({.async_iov = true}); }

TEST(MrMode, RdmEndpointsFollowSameRules) {
  for (const int mode : {0, int{FI_MR_LOCAL}, all_bits})
    exercise_rdm_endpoints({.mr_mode = mode, .async_iov = true}, {});
}

TEST(MrMode, RdmEndpointsWithoutIntroductionsFollowSameRules) {
  if (fi_version() < FI_VERSION(1, 19))
    GTEST_SKIP() << "before libfabric 1.19, each receive has an overflow buffer that needs tcp's default mr_mode";
  for (const int mode : {0, int{FI_MR_LOCAL}, all_bits})
    exercise_rdm_endpoints({.mr_mode = mode, .async_iov = true}, {.introductions = false, .zero_copy = true});
}

TEST(MrMode, LegacyBasicAndScalableModesWork) {
  for (const int mode : {legacy::mr_basic, legacy::mr_scalable}) {
    for (const bool local : {false, true}) exercise_connections({.mr_mode = mode, .legacy_local = local});
  }
}

TEST(MrMode, TransfersAreSplitAtProviderLimits) {
  for (const int mode : {0, int{FI_MR_LOCAL}})
    exercise_connections({.mr_mode = mode, .iov_limit = 1, .max_message_size = 80'000});
}

TEST(MrMode, RequestedKeysAreRandomFitKeySizeAndAvoidCollisions) {
  for (const std::size_t key_size : {4U, 8U}) {
    exercise_connections({.mr_mode = FI_MR_LOCAL, .key_size = key_size, .taken_keys = 3});
    const std::vector<std::uint64_t> keys = strict_nic::get_requested_keys();
    ASSERT_GE(keys.size(), 10U);
    // A counter, a clock or an address would have constant high bits.
    std::set<std::uint64_t> high_bits;
    for (const std::uint64_t key : keys) high_bits.insert(key >> (8 * key_size - 16));
    EXPECT_GT(high_bits.size(), keys.size() / 2);
  }
}

}  // namespace
}  // namespace weft::test
