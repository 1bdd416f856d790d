// Connecting by host name: the lookup thread, a silent DNS server, and addresses that drop packets.

#include <unistd.h>

#include <deque>
#include <functional>
#include <map>

#include "ofi/socket_address.hpp"
#include "support/check_syscall.hpp"
#include "support/child_process_entry.hpp"
#include "support/fixture.hpp"
#include "support/isolated_resolver.hpp"
#include "support/network.hpp"
#include "support/resources.hpp"
#include "support/tools.hpp"

namespace weft::test {
namespace {

const fabric_options tcp_only_options{.provider = "tcp"};

const child_process_entry silent_dns("silent-dns", [](const child_process_entry::arguments& /*args*/) {
  isolate_resolver("");
  fabric_loop test_loop(tcp_only_options);
  // Never closed, so that the query stays unanswered during `exit`.
  asio::ip::udp::socket dns_server(test_loop.context, {asio::ip::address_v4::loopback(), 53});
  check_syscall(::dup(dns_server.native_handle()), "dup");
  channel client(test_loop.fabric);
  const auto connected = client.async_connect({"node.test", 7000}, as_pending);
  test_loop.wait_for_result(dns_server.async_wait(asio::socket_base::wait_read, as_pending));
  connected.cancel();
  EXPECT_THAT(test_loop.wait(connected), Is(asio::error::operation_aborted));
  test_loop.run_to_completion();
});

TEST(HostName, SilentDnsServerDelaysNeitherContextDestructionNorExit) {
  SKIP_WITHOUT_NAMESPACES();
  expect_success(silent_dns);
}

const child_process_entry unlocked_context("unlocked-context", [](const child_process_entry::arguments& /*args*/) {
  isolate_resolver("10.0.0.1 node\n");
  asio::io_context context(BOOST_ASIO_CONCURRENCY_HINT_UNSAFE);
  const weft::fabric unlocked_fabric(context.get_executor(), tcp_only_options);
  msg_endpoint client(unlocked_fabric);
  int remaining_connects = 100;
  std::function<void()> connect_next = [&] {
    client.async_connect({"node", 7000}, [&](error_code ec) {
      EXPECT_THAT(ec, Is(asio::error::connection_refused));
      if (--remaining_connects > 0) connect_next();
    });
  };
  // Each chain of handlers ends early if the queue loses one of them.
  int active_chains = 8;
  std::function<void()> post_next = [&] {
    if (remaining_connects > 0) return asio::post(context, post_next);
    --active_chains;
  };
  for (int index = 0; index < active_chains; ++index) post_next();
  connect_next();
  context.run();
  EXPECT_EQ(active_chains, 0);

  // Nothing but the lookup can wake the context.
  remaining_connects = 20;
  connect_next();
  context.restart();
  context.run();
  EXPECT_EQ(remaining_connects, 0);
});

TEST(HostName, LookupWorksOnContextWithoutLocking) {
  if (uses_verbs()) GTEST_SKIP() << "uses only tcp, and is slow under emulation";
  SKIP_WITHOUT_NAMESPACES();
  expect_success(unlocked_context);
}

template <class Listener, class Object>
void expect_one_connection(const fabric_options& options, const std::string& host = "10.0.0.1") {
  ASSERT_NE(detail::ofi::resolve({"node", 0}).front().host(), host);
  fabric_loop test_loop(options);
  Listener listener(test_loop.fabric, address(host, 0));
  Object client(test_loop.fabric);
  const auto accepted = listener.async_accept(as_pending);
  const address server_address("node", listener.local_address().port());
  test_loop.wait_for_result(client.async_connect(server_address, with_timeout(10s, as_pending)));
  Object server = test_loop.wait_for_result(accepted);
  if constexpr (!std::is_same_v<Object, stream>) {
    EXPECT_EQ(test_loop.send_and_receive(client, server, "hello"), "hello");
  }
  EXPECT_EQ(client.remote_address().host(), host);
  EXPECT_EQ(listener.stats().requests, 1U);
  EXPECT_EQ(listener.stats().failed, 0U);
}

const child_process_entry dropped_packets("dropped-packets", [](const child_process_entry::arguments& /*args*/) {
  isolate_resolver("10.0.0.2 node\n10.0.0.3 node\n10.0.0.1 node\n");
  expect_one_connection<msg_listener, msg_endpoint>(tcp_only_options);
  expect_one_connection<stream_listener, stream>(tcp_only_options);
  expect_one_connection<channel_listener, channel>({});
});

TEST(HostName, ConnectSkipsAddressesThatDropPackets) {
  SKIP_WITHOUT_NAMESPACES();
  expect_success(dropped_packets);
}

const child_process_entry silent_neighbour("silent-neighbour", [](const child_process_entry::arguments& /*args*/) {
  // On the subnet of the VM's link.
  replace_resolver_files("192.168.1.99 node\n" + get_server_host() + " node\n", "files");
  expect_one_connection<msg_listener, msg_endpoint>(make_test_options(), get_server_host());
  expect_one_connection<channel_listener, channel>(make_test_options(), get_server_host());
});

TEST(HostName, ConnectSkipsAddressWhoseRouteLookupStalls) {
  if (!uses_verbs()) GTEST_SKIP() << "only verbs waits for the neighbour inside fi_getinfo";
  expect_success(silent_neighbour);
}

const child_process_entry slow_server("slow-server", [](const child_process_entry::arguments& /*args*/) {
  isolate_resolver("127.0.0.1 node\n127.0.0.2 node\n");
  fabric_loop test_loop(tcp_only_options);
  msg_listener listener(test_loop.fabric, address("0.0.0.0", 0));
  msg_endpoint client(test_loop.fabric);
  const auto connected = client.async_connect({"node", listener.local_address().port()}, as_pending);
  test_loop.run_for(600ms);
  msg_endpoint server = test_loop.wait_for_result(listener.async_accept(as_pending));
  test_loop.wait_for_result(connected);
  EXPECT_EQ(test_loop.send_and_receive(client, server, "hello"), "hello");
  EXPECT_EQ(listener.stats().requests, 1U);
});

TEST(HostName, ServerThatIsSlowToAcceptReceivesOneRequest) {
  SKIP_WITHOUT_NAMESPACES();
  expect_success(slow_server);
}

const child_process_entry interface_owners("interface-owners", [](const child_process_entry::arguments& /*args*/) {
  isolate_resolver("");
  run_shell(
      "ip address add 10.1.0.1/24 dev drop1 label drop1:alias; ip address add 10.2.0.1 peer 10.2.0.2 dev drop1;"
      "ip link add down0 type veth peer name down1; ip address add 10.3.0.1/24 dev down0;"
      "for host in $(seq 250); do echo address add 10.4.0.$host/32 dev drop1; done | ip -batch -");
  const std::map<std::string, std::string> expected_interfaces{
      {"127.0.0.9", "lo"},   {"10.0.0.1", "drop0"}, {"10.0.0.2", ""}, {"10.1.0.1", "drop1:alias"},
      {"10.2.0.1", "drop1"}, {"10.2.0.2", ""},      {"10.3.0.1", ""}, {"10.4.0.250", "drop1"},
      {"::1", "lo"}};
  for (const auto& [host, interface] : expected_interfaces)
    EXPECT_EQ(detail::ofi::find_interface(*detail::ofi::socket_address::from_numeric({host, 0})), interface) << host;
});

TEST(LocalAddress, IsMappedToItsInterface) {
  SKIP_WITHOUT_NAMESPACES();
  expect_success(interface_owners);
}

TEST(ManyConnects, AreSpreadOverProgressPasses) {
  constexpr std::size_t count = 200;
  fabric_loop test_loop(tcp_only_options);
  const asio::ip::tcp::acceptor silent_server(test_loop.context, {asio::ip::address_v4::loopback(), 0});
  const std::size_t initial_count = count_open_descriptors();
  std::deque<msg_endpoint> clients;
  while (clients.size() < count)
    clients.emplace_back(test_loop.fabric).async_connect(silent_server.local_endpoint(), asio::detached);
  for (std::size_t open_count = initial_count; open_count < initial_count + count;) {
    ASSERT_EQ(test_loop.context.run_one_for(process::default_timeout), 1U);
    const std::size_t previous_count = std::exchange(open_count, count_open_descriptors());
    ASSERT_LT(open_count, previous_count + count / 4) << "sockets opened by one handler of the io_context";
  }
}

}  // namespace
}  // namespace weft::test
