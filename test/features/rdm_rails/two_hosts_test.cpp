// RDM rails over veth links. Each end is a new process, because psm3 enumerates its NICs only once.

#include <csignal>

#include "support/channels.hpp"
#include "support/dual_link_network.hpp"

namespace weft::test {
namespace {

using testing::HasSubstr;

constexpr const char* first_key = "00112233-4455-6677-8899-AABBCCDDEEFF";

fabric_options make_host_options(const std::string& job_key) {
  mount_private_sysfs();
  fabric_options options = make_test_options();
  options.job_key = job_key;
  return options;
}

const child_process_entry remote_server("remote-rail-server", [](const child_process_entry::arguments& arguments) {
  fabric_loop test_loop(make_host_options(arguments.at(0)));
  channel_listener listener(test_loop.fabric, {"0.0.0.0", 7000}, {.peer_timeout = 0s});
  child_process_entry::print_line("ready");
  asio::co_spawn(test_loop.context, accept_echo_sessions(listener), asio::detached);
  test_loop.context.run();
});

/// A client on one host, and a server on the other.
class two_hosts : public dual_link_network, public channel_loop {
 public:
  explicit two_hosts(const std::string& local_key = {}, const std::string& remote_key = {})
      : channel_loop(make_host_options(local_key)), server(start_server(remote_server.make_command({remote_key}))) {
    server.read_line();
  }

  static address get_server_address(std::size_t link_index = 0) {
    return {dual_link_network::get_server_host(link_index), 7000};
  }

  process server;
  channel client{fabric};
  const std::string bytes = make_long_pattern(large_message_size);
  std::string buffer = std::string(large_message_size, '\0');
};

const child_process_entry traffic("remote-rail-traffic", [](const child_process_entry::arguments& /*arguments*/) {
  two_hosts hosts;
  const ticket memory =
      hosts.connect_to_echo_server(hosts.client, std::vector{hosts.get_server_address(0), hosts.get_server_address(1)});
  EXPECT_EQ(hosts.client.provider(), get_rail_provider());
  hosts.run_until([&] { return hosts.client.rails().size() == 2; });
  for (std::size_t size = 1; size < 8 * large_message_size; size *= 3)
    ASSERT_TRUE(hosts.is_echoed(hosts.client, make_long_pattern(size)));

  const std::array<extent, 2> swapped{{{0, large_message_size - 1000, 1000}, {1000, 0, large_message_size - 1000}}};
  hosts.wait_for_result(hosts.client.async_put(asio::buffer(hosts.bytes), memory, swapped, as_pending));
  hosts.wait_for_result(hosts.client.async_get(asio::buffer(hosts.buffer), memory, 0, as_pending));
  EXPECT_TRUE(hosts.buffer == hosts.bytes.substr(1000) + hosts.bytes.substr(0, 1000));
  const std::vector<rail_stats> rails = hosts.client.rails();
  EXPECT_NE(rails[0].domain, rails[1].domain);
  for (const rail_stats& rail : rails) EXPECT_GT(rail.traffic.bytes_received, large_message_size / 8);
});

const child_process_entry stop_and_kill(
    "remote-rail-stop-and-kill", [](const child_process_entry::arguments& /*arguments*/) {
      two_hosts hosts;
      const ticket memory = hosts.connect_to_echo_server(hosts.client, hosts.get_server_address());
      hosts.wait_for_result(hosts.client.async_put(asio::buffer(hosts.bytes), memory, 0, as_pending));
      hosts.wait_for_result(hosts.client.async_get(asio::buffer(hosts.buffer, 1), memory, 0, as_pending));
      hosts.server.suspend();
      const auto pending_get =
          hosts.client.async_get(asio::buffer(hosts.buffer), memory, 0, with_timeout(50ms, as_pending));
      EXPECT_THAT(hosts.wait(pending_get), Is(asio::error::timed_out));
      std::ranges::fill(hosts.buffer, '.');
      hosts.server.resume();
      EXPECT_TRUE(hosts.is_echoed(hosts.client, hosts.bytes));
      EXPECT_EQ(hosts.buffer.find_first_not_of('.'), std::string::npos);

      hosts.server.suspend();
      const auto put = hosts.client.async_put(asio::buffer(hosts.bytes), memory, 0, as_pending);
      hosts.server.kill();
      EXPECT_THAT(hosts.wait(put), Is(asio::error::connection_reset));
      EXPECT_THAT(hosts.wait(hosts.client.async_connect(hosts.get_server_address(), as_pending)),
                  Is(asio::error::connection_refused));
      process successor = hosts.start_server(remote_server.make_command({""}));
      successor.read_line();
      hosts.connect_to_echo_server(hosts.client, hosts.get_server_address());
      EXPECT_TRUE(hosts.is_echoed(hosts.client, hosts.bytes));
    });

// Each round kills the server one handshake step later, so the client processes a message from a dead server.
const child_process_entry kill_in_handshake("remote-rail-kill-in-handshake",
                                            [](const child_process_entry::arguments& /*arguments*/) {
                                              two_hosts hosts;
                                              hosts.server.kill();
                                              for (int steps = 1;; ++steps) {
                                                process server = hosts.start_server(remote_server.make_command({""}));
                                                server.read_line();
                                                const auto connected =
                                                    hosts.client.async_connect(hosts.get_server_address(), as_pending);
                                                // Each step waits for the server's response to the previous step.
                                                for (int step = 0; step < steps && !connected.is_done(); ++step) {
                                                  hosts.context.restart();
                                                  hosts.context.run_one();
                                                  hosts.context.poll();
                                                }
                                                if (connected.is_done()) break;
                                                server.kill();
                                                hosts.wait(connected);
                                                hosts.client.close();
                                              }
                                              EXPECT_TRUE(hosts.client.is_open());
                                            });

const child_process_entry job_keys("remote-rail-job-keys", [](const child_process_entry::arguments& arguments) {
  two_hosts hosts(arguments.at(0), first_key);
  hosts.wait(hosts.client.async_connect(hosts.get_server_address(), as_pending));
  if (!hosts.client.is_open()) return child_process_entry::print_line(hosts.client.error_text());
  hosts.receive(hosts.client);
  child_process_entry::print_line(hosts.is_echoed(hosts.client, hosts.bytes) ? "echoed" : "corrupted");
});

class RdmRailBetweenHosts : public testing::Test {
 protected:
  void SetUp() override {
    if (get_rail_provider() != "psm3" && get_rail_provider() != "tcp;ofi_rxm")
      GTEST_SKIP() << "needs psm3 or tcp;ofi_rxm";
    SKIP_WITHOUT_DUAL_LINK_NETWORK();
  }
};

TEST_F(RdmRailBetweenHosts, MessagesAndAccessesUseBothNics) { expect_success(traffic); }
TEST_F(RdmRailBetweenHosts, StoppedPeerRetainsNoBufferAndKilledPeerIsReplaced) { expect_success(stop_and_kill); }
TEST_F(RdmRailBetweenHosts, PeerKilledDuringHandshakeIsNotContacted) { expect_success(kill_in_handshake); }

TEST_F(RdmRailBetweenHosts, JobKeysMustMatch) {
  if (get_rail_provider() != "psm3") GTEST_SKIP() << "this provider has no job keys";
  EXPECT_EQ(job_keys.start({"00112233445566778899aabbccddeeff"}).read_line(), "echoed");
  EXPECT_THAT(job_keys.start({""}).read_line(), HasSubstr("different job keys"));
}

}  // namespace
}  // namespace weft::test
