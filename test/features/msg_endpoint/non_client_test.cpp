// Plain TCP sockets at a listener's port: health checks, port scans and browsers.

#include <sys/resource.h>

#include <list>

#include "features/rdm_endpoint/rdm_fixture.hpp"
#include "support/channels.hpp"
#include "support/resources.hpp"
#include "support/tools.hpp"

namespace weft::test {
namespace {

using asio::ip::tcp;
using testing::HasSubstr;

class NonClients : public testing::Test, public log_capture, public channel_loop {
 protected:
  NonClients() : channel_loop(make_options()) {}

  void SetUp() override {
    if (uses_verbs()) GTEST_SKIP() << "a socket cannot reach an RDMA listener";
  }

  tcp::socket& connect_socket(const address& to) {
    sockets.emplace_back(context).connect({asio::ip::make_address(to.host()), to.port()});
    return sockets.back();
  }

  void expect_listener_accepts(channel_listener& listener) {
    channel client(fabric);
    channel server = connect(client, listener);
    EXPECT_EQ(send_and_receive(client, server, "served"), "served");
  }

  error_code wait_for_disconnect(tcp::socket& socket) {
    char byte = 0;
    return wait(socket.async_read_some(asio::buffer(&byte, 1), as_pending));
  }

  std::list<tcp::socket> sockets;
};

// If the queue were polled only by its timer, these would take longer than a client's connect timeout.
TEST_F(NonClients, ThousandsOfConnectsAndClosesDoNotTimeOutClient) {
  channel_listener listener(fabric, get_ephemeral_address());
  for (int count = 0; count < 3000; ++count) connect_socket(listener.local_address()).close();
  expect_listener_accepts(listener);
}

TEST_F(NonClients, SilentSocketsAreClosedCountedAndLogged) {
  channel_listener listener(fabric, get_ephemeral_address());
  channel client(fabric);
  channel server = connect(client, listener);
  msg_listener unaccepting_listener(fabric, get_ephemeral_address());
  msg_endpoint waiting(fabric);
  const auto connected = waiting.async_connect(unaccepting_listener.local_address(), as_pending);
  const rdm_endpoint endpoint(fabric, get_ephemeral_address());

  for (const address& server_address :
       {listener.local_address(), unaccepting_listener.local_address(), endpoint.local_address()}) {
    connect_socket(server_address);
  }
  for (tcp::socket& socket : sockets) EXPECT_THAT(wait_for_disconnect(socket), Is(asio::error::eof));
  EXPECT_EQ(listener.stats().failed, 1U);
  EXPECT_EQ(endpoint.stats().errors, 1U);
  run_until([&] { return log_contains("disconnected 1 client that sent no request within 10000 ms"); });

  EXPECT_EQ(send_and_receive(client, server, "unaffected"), "unaffected");
  const msg_endpoint accepted = wait_for_result(unaccepting_listener.async_accept(as_pending));
  wait_for_result(connected);
}

const child_process_entry descriptor_limited_server(
    "descriptor-limited-server", [](const child_process_entry::arguments& /*args*/) {
      const rlimit limit{1024, 1024};
      ASSERT_EQ(::setrlimit(RLIMIT_NOFILE, &limit), 0);
      log_capture log;
      channel_loop test_loop(log.make_options());
      channel_listener listener(test_loop.fabric, channel_loop::get_ephemeral_address());
      child_process_entry::print_line(listener.local_address().to_string());
      channel client = test_loop.wait_for_result(listener.async_accept(as_pending));
      test_loop.send(client, log.log_text);
      test_loop.wait_for_result(client.async_shutdown(as_pending));
      EXPECT_GT(listener.stats().failed, 76U);
    });

TEST_F(NonClients, SocketsAreEvictedWhenDescriptorsRunOut) {
  if (!raise_descriptor_limit(1200)) GTEST_SKIP() << "the hard RLIMIT_NOFILE is below 1200";
  // With about as many old sockets as the accept backlog holds, closing only the old ones would free a descriptor for
  // the client's socket, but none for the rest of its connection.
  for (int old_socket_count = 80; old_socket_count <= 116; old_socket_count += 4) {
    SCOPED_TRACE(old_socket_count);
    process server = descriptor_limited_server.start();
    const address server_address = address::parse(server.read_line());
    for (int count = 0; count < 1100; ++count) {
      connect_socket(server_address);
      if (count == old_socket_count) run_for(110ms);
    }
    channel client(fabric);
    wait_for_result(client.async_connect(server_address, as_pending));
    EXPECT_THAT(receive(client), HasSubstr("descriptors are nearly exhausted"));
    const process_result result = run_blocking([&] { return server.wait(); });
    EXPECT_EQ(result.status, 0) << result;
    sockets.clear();
  }
}

long count_voluntary_switches() {
  rusage used{};
  ::getrusage(RUSAGE_THREAD, &used);
  return used.ru_nvcsw;
}

TEST_F(NonClients, PartialRequestsDoNotBlock) {
  constexpr long count = 400;
  channel_listener listener(fabric, get_ephemeral_address());
  // The provider's header: its version, a connection request, and 16 bytes of private data, which are never sent.
  const std::array<char, 32> header{3, 0, 0, 16};
  for (long index = 0; index < count; ++index)
    asio::write(connect_socket(listener.local_address()), asio::buffer(header));
  const long before = count_voluntary_switches();
  expect_listener_accepts(listener);
  EXPECT_LT(count_voluntary_switches() - before, count / 2);
}

TEST_F(NonClients, BusyRdmEndpointClosesSilentSockets) {
  rdm_loop test_loop("tcp;ofi_rxm");
  rdm_endpoint client = test_loop.open();
  rdm_endpoint server = test_loop.open();
  const peer to_server = client.add_peer(server.local_address());
  const auto exchange = [&] {
    test_loop.send(client, to_server, "busy");
    test_loop.receive(server);
  };
  exchange();
  connect_socket(server.local_address());
  const auto deadline = std::chrono::steady_clock::now() + 40s;
  while (server.stats().errors == 0 && std::chrono::steady_clock::now() < deadline) exchange();
  EXPECT_EQ(server.stats().errors, 1U);
}

const child_process_entry close_with_pending_socket(
    "close-with-pending-socket", [](const child_process_entry::arguments& /*args*/) {
      fabric_loop test_loop;
      msg_listener listener(test_loop.fabric, fabric_loop::get_ephemeral_address());
      tcp::socket silent(test_loop.context);
      silent.connect({asio::ip::make_address(get_server_host()), listener.local_address().port()});
      listener.close();
      child_process_entry::print_line("closed");
    });

TEST_F(NonClients, ListenerCloseWithPendingSocketPassesMemcheck) {
#ifdef WEFT_SANITIZED
  GTEST_SKIP() << "valgrind cannot run a sanitized program";
#endif
  std::vector<std::string> command = close_with_pending_socket.make_command();
  command.insert(command.begin(), {"valgrind", "--quiet"});
  const process_result result = process(command).wait();
  if (result.status == command_not_found) GTEST_SKIP() << "needs valgrind";
  EXPECT_THAT(result.out, HasSubstr("closed"));
  EXPECT_THAT(result.err, testing::Not(HasSubstr("recvfrom")));
}

}  // namespace
}  // namespace weft::test
