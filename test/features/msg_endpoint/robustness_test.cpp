// Unknown peers, descriptor exhaustion, and devices that are added and removed.

#include "features/msg_endpoint/peers.hpp"
#include "support/network.hpp"
#include "support/resources.hpp"

namespace weft::test {
namespace {

using asio::error::connection_refused;
using asio::ip::tcp;
using testing::HasSubstr;

class ListenerRobustness : public FabricTest {
 protected:
  void expect_listener_accepts() {
    msg_endpoint local(fabric);
    msg_endpoint remote = connect(local, listener);
    EXPECT_EQ(send_and_receive(local, remote, "served"), "served");
  }

  msg_listener listener{fabric, reserve_address()};
  msg_endpoint client{fabric};
};

class PlainSockets : public ListenerRobustness {
 protected:
  void SetUp() override {
    if (uses_verbs()) GTEST_SKIP() << "a socket cannot reach an RDMA listener";
  }

  tcp::socket connect_plain_socket() {
    tcp::socket socket(context);
    socket.connect({asio::ip::make_address(get_server_host()), listener.local_address().port()});
    return socket;
  }
};

TEST_F(PlainSockets, IgnoresGarbageAndSilentClients) {
  const auto accepted = listener.async_accept(as_pending);
  std::vector<tcp::socket> plain_sockets;
  for (const std::string& garbage :
       {std::string(), std::string("G"), std::string("GET / HTTP/1.1\r\n\r\n"), make_pattern(4096)}) {
    asio::write(plain_sockets.emplace_back(connect_plain_socket()), asio::buffer(garbage));
  }
  connect_plain_socket().close();
  wait_for_result(client.async_connect(listener.local_address(), as_pending));
  EXPECT_EQ(wait_for_result(accepted).remote_address(), client.local_address());
}

TEST_F(PlainSockets, ListenerMayCloseBeforeClientSendsRequest) {
  tcp::socket silent_socket = connect_plain_socket();
  expect_listener_accepts();  // The provider has now accepted the earlier socket too.
  const address listen_address = listener.local_address();
  listener.close();
  char byte = 0;
  EXPECT_THAT(wait(silent_socket.async_read_some(asio::buffer(&byte, 1), as_pending)), Is(asio::error::eof));
  listener = msg_listener(fabric, listen_address);
  expect_listener_accepts();
}

TEST_F(PlainSockets, LeaksNoSocketOfSilentClient) {
  expect_listener_accepts();
  const std::size_t before = count_open_descriptors();
  {
    std::vector<tcp::socket> silent;
    silent.reserve(150);
    for (int i = 0; i < 150; ++i) silent.push_back(connect_plain_socket());
    expect_listener_accepts();
    listener = msg_listener(fabric, get_ephemeral_address());
  }
  expect_listener_accepts();
  EXPECT_LE(count_open_descriptors(), before);
}

TEST_F(PlainSockets, ConnectToPlainServerIsRefused) {
  tcp::acceptor http_acceptor(context, {asio::ip::make_address(get_server_host()), 0});
  const auto connected = client.async_connect(http_acceptor.local_endpoint(), as_pending);
  tcp::socket socket = wait_for_result(http_acceptor.async_accept(as_pending));
  asio::write(socket, asio::buffer("HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\r\n"));
  EXPECT_THAT(wait(connected), Is(connection_refused));
  EXPECT_THAT(client.error_text(), HasSubstr("libfabric listener"));
}

TEST_F(ListenerRobustness, RecoversFromDescriptorExhaustion) {
  msg_endpoint server = connect(client, listener);
  const auto accepted = listener.async_accept(as_pending);
  process client_process = hello_client.start({listener.local_address().to_string()});
  {
    const descriptor_exhaustion exhaustion;
    error_code ec;
    const msg_listener second(fabric, get_ephemeral_address(), ec);
    EXPECT_THAT(ec, Is(asio::error::no_descriptors));
    const auto before = get_cpu_time();
    run_for(500ms);
    if (!accepted.is_done()) {  // verbs needs no descriptor for another connection.
      EXPECT_LT(get_cpu_time() - before, 100ms);
    }
    EXPECT_EQ(send_and_receive(client, server, "still open"), "still open");
  }
  EXPECT_TRUE(wait_for_result(accepted).is_open());
}

TEST_F(ListenerRobustness, SetupFailsCleanlyAtEveryDescriptorLimit) {
  expect_listener_accepts();
  fabric_loop other;  // The listener's fabric runs only after the exhaustion has ended.
  for (std::size_t free_count = 0;; ++free_count) {
    ASSERT_LT(free_count, 40);
    msg_endpoint local(weft::fabric(other.context.get_executor(), make_test_options()));
    std::optional<descriptor_exhaustion> exhaustion(free_count);
    const auto connected = local.async_connect(listener.local_address(), as_pending);
    other.run_for(20ms);
    exhaustion.reset();
    const auto accepted = listener.async_accept(as_pending);
    run_until([&] {
      other.run_for(1ms);
      return connected.is_done();
    });
    accepted.cancel();
    if (!connected.error()) break;
    EXPECT_THAT(connected.error(), Is(asio::error::no_descriptors))
        << free_count << " free descriptors: " << local.error_text();
  }
}

TEST_F(ListenerRobustness, FailedHandshakeIsCountedLoggedAndSkipped) {
  const auto [allowed, other] = get_routes();
  std::string log;
  const weft::fabric restricted_fabric(context.get_executor(),
                                       {.provider = get_test_provider(),
                                        .interfaces = {allowed.server},
                                        .log = [&](log_level, std::string_view line) { log += line; }});
  msg_listener wildcard_listener(restricted_fabric, {"0.0.0.0", 0});
  const auto accepted = wildcard_listener.async_accept(as_pending);
  EXPECT_THAT(wait(client.async_connect({other.server, wildcard_listener.local_address().port()}, as_pending)),
              Is(connection_refused));
  wait_for_result(client.async_connect({allowed.server, wildcard_listener.local_address().port()}, as_pending));
  EXPECT_EQ(wait_for_result(accepted).local_address().host(), allowed.server);
  EXPECT_EQ(wildcard_listener.stats().failed, 1);
  EXPECT_THAT(log, HasSubstr(other.server + " is not on one of the fabric's interfaces"));
}

const child_process_entry late_port_server("late-port-server", [](const child_process_entry::arguments& /*args*/) {
  fabric_loop test_loop;
  msg_listener wildcard_listener(test_loop.fabric, {"0.0.0.0", 0});
  child_process_entry::print_line(std::to_string(wildcard_listener.local_address().port()));
  msg_endpoint peer = test_loop.wait_for_result(wildcard_listener.async_accept(as_pending));
  std::string receive_buffer(8, '\0');
  EXPECT_EQ(test_loop.wait_for_result(peer.async_receive(asio::buffer(receive_buffer), as_pending)), 5);

  msg_listener specific_listener(test_loop.fabric, {peer.local_address().host(), 0});
  const auto accepted = specific_listener.async_accept(as_pending);
  const auto received = peer.async_receive(asio::buffer(receive_buffer), as_pending);
  child_process_entry::print_line(peer.domain());
  EXPECT_THAT(test_loop.wait(accepted), Is(asio::error::no_such_device));
  EXPECT_THAT(test_loop.wait(received), Is(asio::error::eof));

  msg_endpoint client(test_loop.fabric);
  const auto other_accept = wildcard_listener.async_accept(as_pending);
  test_loop.wait_for_result(
      client.async_connect({get_server_host(), wildcard_listener.local_address().port()}, as_pending));
  test_loop.wait_for_result(other_accept);
});

TEST(RdmaDevice, MayGetFirstAddressLateAndBeRemoved) {
  if (!uses_verbs()) GTEST_SKIP() << "adds a Soft-RoCE device to the VM";
  run_shell(
      "ip link add spare0 type veth peer name spare1; ip link set spare0 up; ip link set spare1 up;"
      "rdma link add rxe4 type rxe netdev spare0");
  const std::shared_ptr<void> cleanup(nullptr, [](void*) { run_shell("ip link del spare0"); });
  process server = late_port_server.start();
  const std::string port = server.read_line();
  run_shell("ip address add 192.168.4.17/24 dev spare0");
  process client = hello_client.start({"192.168.4.17:" + port});
  EXPECT_EQ(server.read_line(), "rxe4");
  run_shell("rdma link delete rxe4");  // On Soft-RoCE this returns only when both processes have finished.
  for (process* child : {&server, &client}) {
    const process_result result = child->wait();
    EXPECT_EQ(result.status, 0) << result;
  }
}

}  // namespace
}  // namespace weft::test
