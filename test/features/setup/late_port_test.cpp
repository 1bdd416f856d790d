// An RDMA port that comes up late. The test modifies the VM's network and restores it.

#include <rdma/fabric.h>

#include "support/channels.hpp"

#include "support/network.hpp"

namespace weft::test {
namespace {

TEST(LatePort, JoinsWildcardListenerOnceUp) {
  if (!uses_verbs()) GTEST_SKIP() << "tcp lists no ports";
  if (fi_version() < FI_VERSION(2, 2)) GTEST_SKIP() << "libfabric cannot rescan ports before 2.2";
  channel_loop local_loop;
  run_shell("ip link set roce1 down");
  process server = echo_server.start({"0.0.0.0"});
  const std::uint16_t port = address::parse(server.read_line()).port();
  run_shell("ip link set roce1 up && ip neighbour replace 192.168.2.18 lladdr 02:00:00:00:00:03 dev roce1");

  // The provider drops connection requests until the listener has enumerated the ports again.
  channel client(local_loop.fabric);
  const auto deadline = std::chrono::steady_clock::now() + process::default_timeout;
  while (local_loop.wait(client.async_connect(address(get_routes()[1].server, port), with_timeout(3s, as_pending)))) {
    ASSERT_LT(std::chrono::steady_clock::now(), deadline) << client.error_text();
  }
  EXPECT_EQ(client.provider(), "verbs");
}

}  // namespace
}  // namespace weft::test
