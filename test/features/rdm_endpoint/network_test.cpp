// Common host configurations: bridges, IPv6, NAT, /etc/hosts and memory limits.

#include <sys/mount.h>
#include <sys/wait.h>

#include "features/rdm_endpoint/rdm_fixture.hpp"
#include "support/channels.hpp"
#include "support/check_syscall.hpp"
#include "support/network.hpp"
#include "support/resources.hpp"
#include "support/tools.hpp"

namespace weft::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

const child_process_entry tagged_echo("tagged-echo", [](const child_process_entry::arguments& arguments) {
  rdm_loop test_loop("tcp");
  rdm_endpoint server(test_loop.fabric, address::parse(arguments.at(0)));
  child_process_entry::print_line("ready");
  for (;;) {
    const auto request = test_loop.receive(server);
    test_loop.send(server, request.sender, request.text);
  }
});

// The client of docs/rdm.md. Prints the echo or, if a "waiting" warning comes first, the logged text.
const child_process_entry tagged_client("tagged-client", [](const child_process_entry::arguments& arguments) {
  log_capture log;
  fabric_loop test_loop({.provider = "tcp", .log = log.make_options().log});
  rdm_endpoint client(test_loop.fabric);
  if (arguments.size() > 1) child_process_entry::print_line(client.local_address().host());
  const peer server = client.add_peer(address::parse(arguments.at(0)));
  std::string text(4, '\0');
  client.async_send_to(asio::buffer("echo", 4), server, 0, asio::detached);
  const auto received = client.async_receive_from(asio::buffer(text), match::any(), as_pending);
  test_loop.run_until([&] { return received.is_done() || log.log_contains("waiting"); });
  child_process_entry::print_line(received.is_done()                           ? text
                                  : log.log_text == client.error_text() + '\n' ? client.error_text()
                                                                               : "?");
});

class Networks : public testing::Test {
 protected:
  void SetUp() override {
    if (uses_verbs()) GTEST_SKIP() << "RDMA devices do not move to a network namespace";
    SKIP_WITHOUT_NAMESPACES();
    server.emplace();
    client.emplace();
  }

  void start_server(const std::string& server_address) {
    const auto namespace_guard = server->enter();
    echo.emplace(tagged_echo.make_command({server_address})).read_line();
  }

  std::string run_client(const std::string& server_address) {
    return client->start(tagged_client.make_command({server_address})).read_line();
  }

  /// Gives both hosts the same bridge address.
  void add_docker_bridges(const std::string& state) {
    for (const network_namespace* node : {&*server, &*client}) {
      node->run(
          "ip link add docker0 type veth peer name container; ip address add 172.17.0.1/16 dev docker0; "
          "ip link set docker0 up; ip link set container " +
          state);
    }
  }

  std::optional<network_namespace> server;
  std::optional<network_namespace> client;
  std::optional<process> echo;
};

TEST_F(Networks, ClientSelectsInterfaceThatRoutesToPeer) {
  client->add_veth_link(*server, "other", "10.1.0.18/24", "10.1.0.17/24");
  client->add_veth_link(*server, "nic", "192.168.1.18/24", "192.168.1.17/24");
  add_docker_bridges("up");
  server->run("ip address flush dev other");
  client->run("ip route add default dev other");
  start_server("192.168.1.17:7000");
  EXPECT_EQ(run_client("192.168.1.17:7000"), "echo");
}

TEST_F(Networks, FirstValidPeerMovesEndpointUnlessListeningFails) {
  client->add_veth_link(*server, "other", "10.1.0.18/24", "10.1.0.17/24");
  client->add_veth_link(*server, "nic", "192.168.1.18/24", "192.168.1.17/24");
  client->run("ip route add default dev other");
  const auto namespace_guard = client->enter();
  rdm_loop test_loop("tcp");
  const address remote("192.168.1.17", 7000);
  rdm_endpoint moved(test_loop.fabric);
  EXPECT_THROW(std::ignore = moved.add_peer(address("192.168.1.17", 0)), std::exception);
  std::ignore = moved.add_peer(remote);
  EXPECT_EQ(moved.local_address().host(), "192.168.1.18");

  rdm_endpoint unmoved(test_loop.fabric);
  client->run("echo '50000 50000' >/proc/sys/net/ipv4/ip_local_port_range");
  const msg_listener only_port_user(test_loop.fabric, address("192.168.1.18", 50000));
  EXPECT_EQ(unmoved.add_peer(remote).address(), remote);
  EXPECT_EQ(unmoved.local_address().host(), "10.1.0.18");
  EXPECT_THAT(unmoved.error_text(), HasSubstr("cannot move to 192.168.1.18"));
}

TEST_F(Networks, ReportedAddressIsStableAndNotAnUnusedBridge) {
  client->add_veth_link(*server, "nic", "192.168.1.18/24", "192.168.1.17/24");
  add_docker_bridges("down");
  start_server("192.168.1.17:7000");
  process caller = client->start(tagged_client.make_command({"192.168.1.17:7000", "print-address"}));
  EXPECT_EQ(caller.read_line(), "192.168.1.18");
  EXPECT_EQ(caller.read_line(), "echo");
}

TEST_F(Networks, WorksOnIpv6OnlyNetwork) {
  client->add_veth_link(*server, "nic", "fd00::18/64", "fd00::17/64");
  add_docker_bridges("up");
  start_server("[fd00::17]:7000");
  EXPECT_EQ(run_client("[fd00::17]:7000"), "echo");
}

TEST_F(Networks, LinkLocalIpv6WorksWithDifferentInterfaceNames) {
  client->add_veth_link(*server, "nic", "10.1.0.18/24", "10.1.0.17/24");
  for (const auto& [node, name, number] : {std::tuple(&*server, "left", "17"), std::tuple(&*client, "right", "18")}) {
    node->run(std::string("N=") + name + "; ip link set nic down; ip address flush dev nic; ip link set nic name $N; " +
              "ip link set $N addrgenmode none up; ip address add fe80::" + number + "/64 dev $N nodad");
  }
  for (const char* server_address : {"[fe80::17%left]:7000", "[::]:7001"}) {
    start_server(server_address);
    EXPECT_EQ(run_client(std::string("[fe80::17%right]:") + std::to_string(address::parse(server_address).port())),
              "echo")
        << server_address;
  }
}

TEST_F(Networks, AbsentPeerIsLoggedAfterTimeout) {
  client->add_veth_link(*server, "nic", "192.168.1.18/24", "192.168.1.17/24");
  EXPECT_THAT(run_client("192.168.1.17:7000"),
              AllOf(HasSubstr("still waiting for 192.168.1.17:7000"), HasSubstr("from 192.168.1.18:")));
}

TEST_F(Networks, EndpointAndChannelWorkBehindNat) {
  const network_namespace router;
  client->add_veth_link(router, "inside", "10.1.0.2/24", "10.1.0.1/24");
  router.add_veth_link(*server, "outside", "192.168.1.18/24", "192.168.1.17/24");
  client->run("ip route add default via 10.1.0.1");
  try {
    router.run(
        "echo 1 >/proc/sys/net/ipv4/ip_forward; nft 'add table nat; "
        "add chain nat out { type nat hook postrouting priority 100; }; add rule nat out masquerade'");
  } catch (const std::runtime_error& error) {
    GTEST_SKIP() << "needs nftables with NAT: " << error.what();
  }
  start_server("192.168.1.17:7000");
  EXPECT_EQ(run_client("192.168.1.17:7000"), "echo");

  {
    const auto namespace_guard = server->enter();
    rdm_loop test_loop("tcp");
    rdm_endpoint endpoint(test_loop.fabric, address("192.168.1.17", 7001), {.peer_timeout = 0ms});
    process caller = client->start(tagged_client.make_command({"192.168.1.17:7001"}));
    test_loop.receive(endpoint);
    caller.kill();
    test_loop.run_until([&] { return endpoint.peer_count() == 0; });
  }

  process listener = server->start(echo_server.make_command({"192.168.1.17"}));
  const auto namespace_guard = client->enter();
  channel_loop test_loop;
  channel nat_channel(test_loop.fabric);
  test_loop.connect_to_echo_server(nat_channel, address::parse(listener.read_line()));
  EXPECT_TRUE(test_loop.is_echoed(nat_channel, make_long_pattern(large_message_size)));
}

TEST_F(Networks, RailsOnSharedSubnetLogWarningWithRemedy) {
  client->add_veth_link(*server, "one", "192.168.1.18/24", "192.168.1.17/24");
  client->add_veth_link(*server, "two", "192.168.1.28/24", "192.168.1.27/24");
  process listener = server->start(echo_server.make_command({"0.0.0.0"}));
  const std::uint16_t port = address::parse(listener.read_line()).port();
  const auto namespace_guard = client->enter();
  log_capture log;
  channel_loop test_loop(log.make_options());
  channel two_rail_channel(test_loop.fabric);
  test_loop.connect_to_echo_server(two_rail_channel,
                                   std::vector{address("192.168.1.17", port), address("192.168.1.27", port)});
  test_loop.run_until([&] { return log.log_contains("the ports one and two share a subnet"); });
  EXPECT_TRUE(log.log_contains("a subnet of its own"));
}

const child_process_entry debian_host_name("debian-host-name", [](const child_process_entry::arguments& /*arguments*/) {
  const temporary_directory directory;
  make_mounts_private();
  const std::string hosts = directory.write("hosts", "127.0.0.1 localhost\n127.0.1.1 node1\n");
  check_syscall(::mount(hosts.c_str(), "/etc/hosts", nullptr, MS_BIND, nullptr), "mount");
  const auto get_startup_log = [&]<class Server>(std::type_identity<Server>, const char* name) {
    log_capture log;
    fabric_loop test_loop(log.make_options());
    const Server opened(test_loop.fabric, address(name, 0));
    test_loop.run_to_completion();
    return log.log_text;
  };
  const auto is_warning =
      AllOf(HasSubstr("no other host can reach node1"), HasSubstr("127.0.1.1"), HasSubstr("0.0.0.0"));
  EXPECT_THAT(get_startup_log(std::type_identity<msg_listener>(), "node1"), is_warning);
  EXPECT_THAT(get_startup_log(std::type_identity<channel_listener>(), "node1"), is_warning);
  EXPECT_THAT(get_startup_log(std::type_identity<rdm_endpoint>(), "node1"), is_warning);
  EXPECT_EQ(get_startup_log(std::type_identity<channel_listener>(), "localhost"), "");
  EXPECT_EQ(get_startup_log(std::type_identity<channel_listener>(), "127.0.1.1"), "");
});

TEST_F(Networks, HostNameResolvingToLoopbackLogsWarning) { expect_success(debian_host_name); }

const child_process_entry small_shm("small-shm", [](const child_process_entry::arguments& /*arguments*/) {
  make_mounts_private();
  check_syscall(::mount("tmpfs", "/dev/shm", "tmpfs", 0, "size=8m"), "mount");
  rdm_loop test_loop("shm");
  EXPECT_THAT([&] { const rdm_endpoint refused(test_loop.fabric, plain_options); },
              testing::ThrowsMessage<setup_error>(
                  AllOf(HasSubstr("/dev/shm has 8 MiB free"), testing::ContainsRegex("needs [0-9]+ .iB free"))));
});

TEST_F(Networks, SmallDevShmErrorReportsRequiredSize) { expect_success(small_shm); }

const child_process_entry low_memlock("low-memlock", [](const child_process_entry::arguments& /*arguments*/) {
  drop_privileges();
  const auto mentions_required_size = testing::ContainsRegex("pins about [0-9]+ MiB.*8 MiB.*ulimit -l");
  log_capture log;
  fabric_loop test_loop({.log = log.make_options().log});
  const rdm_endpoint fallback_endpoint(test_loop.fabric, test_loop.get_ephemeral_address(), plain_options);
  EXPECT_EQ(fallback_endpoint.provider(), "tcp;ofi_rxm");
  test_loop.run_to_completion();
  EXPECT_THAT(log.log_text, mentions_required_size);
  EXPECT_THAT([] { rdm_loop("verbs").open(plain_options); },
              testing::ThrowsMessage<setup_error>(mentions_required_size));
});

TEST(OnVerbs, PlainRdmEndpointFallsBackUnderDefaultMemlockLimitAndReportsSize) {
  if (!uses_verbs()) GTEST_SKIP() << "only verbs locks memory";
  expect_success(low_memlock);
}

const child_process_entry forked_worker("forked-worker", [](const child_process_entry::arguments& /*arguments*/) {
  const fabric_loop parent;
  const pid_t worker = check_syscall(::fork(), "fork");
  if (worker == 0) {
    EXPECT_THAT([] { const fabric_loop named; }, testing::ThrowsMessage<setup_error>(HasSubstr("was forked")));
    log_capture log;
    channel_loop test_loop({.log = log.make_options().log, .shared_memory = false});
    auto [client, server] = test_loop.make_channel_pair();
    EXPECT_EQ(test_loop.send_and_receive(client, server, "from the worker"), "from the worker");
    EXPECT_EQ(client.provider(), "tcp");
    EXPECT_TRUE(log.log_contains("was forked")) << log.log_text;
    ::_exit(testing::UnitTest::GetInstance()->Failed() ? 1 : 0);
  }
  int status = -1;
  ::waitpid(worker, &status, 0);
  EXPECT_EQ(status, 0);
});

TEST(OnVerbs, ForkedWorkerGetsErrorThatNamesFork) {
  if (!uses_verbs()) GTEST_SKIP() << "only verbs is unusable after a fork";
  expect_success(forked_worker);
}

}  // namespace
}  // namespace weft::test
