// Listening, and accepting or rejecting connection requests.

#include <list>

#include "features/msg_endpoint/peers.hpp"
#include "support/network.hpp"

namespace weft::test {
namespace {

using asio::error::bad_descriptor;
using asio::error::connection_refused;
using asio::error::operation_aborted;
using testing::AllOf;
using testing::AnyOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

class Listener : public FabricTest {
 protected:
  /// Accepts a `hello_client`, checks that both sides report the same addresses, and returns the domain.
  std::string accept_hello_client(msg_listener& acceptor, process& client, const std::string& server_host) {
    msg_endpoint peer = wait_for_result(acceptor.async_accept(as_pending));
    std::string message(8, '\0');
    message.resize(wait_for_result(peer.async_receive(asio::buffer(message), as_pending)));
    EXPECT_EQ(message, "hello");
    EXPECT_EQ(peer.local_address(), address(server_host, acceptor.local_address().port()));
    EXPECT_EQ(peer.remote_address().to_string(), client.read_line());
    EXPECT_EQ(peer.provider(), get_test_provider());
    peer.close();
    const process_result result = client.wait();
    EXPECT_EQ(result.status, 0) << result;
    return peer.domain();
  }

  static std::string format_address(const std::string& host, const msg_listener& acceptor) {
    return address(host, acceptor.local_address().port()).to_string();
  }

  void expect_listener_accepts() {
    msg_endpoint local(fabric);
    msg_endpoint remote = connect(local, listener);
    EXPECT_EQ(send_and_receive(local, remote, "served"), "served");
  }

  pending<error_code> start_connect(std::string_view data = {}) {
    return client.async_connect(listener.local_address(), asio::const_buffer(data.data(), data.size()), as_pending);
  }

  connection_request wait_for_request() { return wait_for_result(listener.async_next_request(as_pending)); }

  msg_listener listener{fabric, reserve_address()};
  msg_endpoint client{fabric};
  const std::size_t max_private_data = uses_verbs() ? 55 : 256;
};

TEST_F(Listener, ServesEveryPortAndReportsDomain) {
  msg_listener wildcard_listener(fabric, {"0.0.0.0", 0});
  EXPECT_EQ(wildcard_listener.local_address().host(), "0.0.0.0");
  std::vector<std::string> ports;
  for (const route& port_route : get_routes()) {
    process client_process =
        hello_client.start({format_address(port_route.server, wildcard_listener), port_route.client});
    ports.push_back(accept_hello_client(wildcard_listener, client_process, port_route.server));
  }
  EXPECT_EQ(ports, (uses_verbs() ? std::vector<std::string>{"rxe0", "rxe1"} : std::vector<std::string>{"lo", "lo"}));
  EXPECT_EQ(wildcard_listener.stats().accepted, 2);
}

TEST_F(Listener, ServesRemoteHostOnExistingAndNewPorts) {
  if (uses_verbs()) GTEST_SKIP() << "RDMA devices do not move into namespaces; the VM's links cover this on verbs";
  SKIP_WITHOUT_NAMESPACES();
  const network_namespace server;
  const network_namespace other;
  server.add_veth_link(other, "port0", "192.168.1.17/24", "192.168.1.18/24");
  server.add_veth_link(other, "port1", "192.168.2.17/24", "192.168.2.18/24");
  const auto guard = server.enter();
  const weft::fabric local(context.get_executor(), make_test_options());
  msg_listener wildcard_listener(local, {"::", 12345});
  auto connect_via = [&](const std::string& server_host) {
    process client_process = other.start(hello_client.make_command({format_address(server_host, wildcard_listener)}));
    return accept_hello_client(wildcard_listener, client_process, server_host);
  };
  EXPECT_EQ(connect_via("192.168.1.17"), "port0");
  EXPECT_EQ(connect_via("192.168.2.17"), "port1");
  server.add_veth_link(other, "port2", "192.168.3.17/24", "192.168.3.18/24");
  EXPECT_EQ(connect_via("192.168.3.17"), "port2");
  server.add_veth_link(other, "port3", "fd00::17/64", "fd00::18/64");
  EXPECT_EQ(connect_via("fd00::17"), "port3");
}

TEST_F(Listener, ServesAddressAddedToRdmaPortLater) {
  if (!uses_verbs()) GTEST_SKIP() << "reconfigures the VM's links; namespaces cover this on tcp";
  msg_listener wildcard_listener(fabric, {"0.0.0.0", 0});
  run_shell("ip address add 192.168.3.17/24 dev roce1");
  const std::shared_ptr<void> cleanup(nullptr, [](void*) { run_shell("ip address del 192.168.3.17/24 dev roce1"); });
  process client_process = hello_client.start({format_address("192.168.3.17", wildcard_listener)});
  EXPECT_EQ(accept_hello_client(wildcard_listener, client_process, "192.168.3.17"), "rxe1");
  msg_listener specific_listener(fabric, {"192.168.3.17", 0});
  msg_endpoint server = connect(client, specific_listener);
  EXPECT_EQ(send_and_receive(client, server, "new"), "new");
}

TEST_F(Listener, BoundToOneAddressServesNoOther) {
  const auto accepted = listener.async_accept(as_pending);
  const address other_address(get_routes()[1].server, listener.local_address().port());
  EXPECT_THAT(wait(client.async_connect(other_address, as_pending)), Is(connection_refused));
}

TEST_F(Listener, AcceptsHostName) {
  if (uses_verbs()) GTEST_SKIP() << "localhost is on no RDMA port";
  msg_listener named_listener(fabric, {"LOCALHOST", 0});
  const auto accepted = named_listener.async_accept(as_pending);
  wait_for_result(client.async_connect({"localhost", named_listener.local_address().port()}, as_pending));
  EXPECT_EQ(wait_for_result(accepted).local_address(), client.remote_address());
}

TEST_F(Listener, ReportsPortInUse) {
  const address used_address = listener.local_address();
  EXPECT_THAT([&] { msg_listener(fabric, used_address); },
              ThrowsMessage<setup_error>(AllOf(HasSubstr(used_address.to_string()), HasSubstr("in use"))));
  error_code ec;
  msg_listener second(fabric, used_address, ec);
  EXPECT_THAT(ec, Is(asio::error::address_in_use));
  EXPECT_FALSE(second.is_open());
  EXPECT_THAT(wait(second.async_accept(as_pending)), Is(bad_descriptor));
  expect_listener_accepts();
}

TEST_F(Listener, ReportsNonLocalAddress) {
  const address foreign("192.0.2.1", 0);  // Reserved for documentation.
  EXPECT_THAT([&] { msg_listener(fabric, foreign); }, ThrowsMessage<setup_error>(HasSubstr("192.0.2.1")));
  error_code ec;
  const msg_listener failed(fabric, foreign, ec);
  EXPECT_EQ(ec, boost::system::errc::address_not_available) << ec.message();
}

TEST_F(Listener, CloseFreesPortAndLeavesConnectionsOpen) {
  msg_endpoint server = connect(client, listener);
  const address listen_address = listener.local_address();
  listener.close();
  EXPECT_EQ(send_and_receive(client, server, "still connected"), "still connected");
  server.close();
  client.close();
  listener = msg_listener(fabric, listen_address);
  expect_listener_accepts();
}

TEST_F(Listener, FreesPortWhileConnectionsAreOpen) {
  const msg_endpoint server = connect(client, listener);
  const address listen_address = listener.local_address();
  listener.close();
  listener = msg_listener(fabric, listen_address);
  expect_listener_accepts();
}

TEST_F(Listener, TransfersPrivateDataInBothDirections) {
  const std::string request_data = make_pattern(max_private_data, 1);
  const std::string reply_data = make_pattern(max_private_data, 2);
  const auto connected = start_connect(request_data);
  connection_request request = wait_for_request();
  EXPECT_EQ(to_text(request.private_data()), request_data);
  EXPECT_EQ(request.local_address(), listener.local_address());
  const msg_endpoint server = wait_for_result(request.async_accept(asio::buffer(reply_data), as_pending));
  wait_for_result(connected);
  EXPECT_EQ(to_text(client.private_data()), reply_data);
  EXPECT_EQ(to_text(server.private_data()), request_data);
  EXPECT_EQ(request.remote_address(), client.local_address());
  EXPECT_EQ(client.limits().max_private_data, max_private_data);
  EXPECT_THAT(wait(request.async_accept(as_pending)), Is(bad_descriptor));
}

TEST_F(Listener, RejectsExplicitlyOrOnRequestDestruction) {
  const auto rejected = start_connect();
  wait_for_request().reject(asio::buffer("full", 4));
  EXPECT_THAT(wait(rejected), Is(connection_refused));
  EXPECT_EQ(to_text(client.private_data()), "full");

  const auto dropped = start_connect();
  wait_for_request();
  EXPECT_THAT(wait(dropped), Is(connection_refused));
  EXPECT_EQ(to_text(client.private_data()), "");
  expect_listener_accepts();
}

TEST_F(Listener, OversizedPrivateDataLeavesRequestPending) {
  const std::string oversized(max_private_data + 1, 'x');
  EXPECT_THAT(wait(start_connect(oversized)), Is(asio::error::message_size));
  EXPECT_THAT(client.error_text(), HasSubstr(std::to_string(max_private_data)));

  const auto connected = start_connect();
  connection_request request = wait_for_request();
  error_code ec;
  request.reject(asio::buffer(oversized), ec);
  EXPECT_THAT(ec, Is(asio::error::message_size));
  EXPECT_THAT(wait(request.async_accept(asio::buffer(oversized), as_pending)), Is(asio::error::message_size));
  const msg_endpoint server = wait_for_result(request.async_accept(as_pending));
  wait_for_result(connected);
}

TEST_F(Listener, ServesBurstReceivedBeforeAccept) {
  std::list<msg_endpoint> endpoints;
  std::vector<pending<error_code>> connects;
  connects.reserve(20);
  for (int i = 0; i < 20; ++i)
    connects.push_back(endpoints.emplace_back(fabric).async_connect(listener.local_address(), as_pending));
  run_until([&] { return listener.stats().requests == 20; });
  for (int i = 0; i < 20; ++i) endpoints.push_back(wait_for_result(listener.async_accept(as_pending)));
  for (const auto& connected : connects) wait_for_result(connected);
}

TEST_F(Listener, CancelCloseAndDestructionAbortEveryWait) {
  const std::function<void()> abort_actions[] = {[&] { listener.cancel(); }, [&] { listener.close(); },
                                                 [&] { const msg_listener dropped = std::move(listener); }};
  for (const auto& abort_action : abort_actions) {
    listener = msg_listener(fabric, get_ephemeral_address());
    const auto first = listener.async_accept(as_pending);
    const auto second = listener.async_next_request(as_pending);
    abort_action();
    run_to_completion();
    EXPECT_THAT(first.error(), Is(operation_aborted));
    EXPECT_FALSE(first.value().is_open());
    EXPECT_THAT(second.error(), Is(operation_aborted));
    if (listener.is_open()) {
      expect_listener_accepts();
    } else {
      EXPECT_THAT(wait(listener.async_accept(as_pending)), Is(bad_descriptor));
    }
  }
}

// The loops below stop the context after each number of handlers in turn, and so visit every stage of the handshake.

TEST_F(Listener, CancelledAcceptLosesNoConnection) {
  fabric = weft::fabric(context.get_executor(), {.provider = get_test_provider(), .busy_poll = 0us});
  listener = msg_listener(fabric, get_ephemeral_address());
  for (int stage = 0;; ++stage) {
    client = msg_endpoint(fabric);
    const auto connected = start_connect();
    const auto accepted = listener.async_accept(as_pending);
    const bool completed = run_steps(stage, accepted);
    accepted.cancel(asio::cancellation_type::total);
    msg_endpoint server =
        wait(accepted) ? wait_for_result(listener.async_accept(as_pending)) : wait_for_result(accepted);
    wait_for_result(connected);
    ASSERT_EQ(send_and_receive(client, server, "kept"), "kept");
    if (completed) break;
  }
}

TEST_F(Listener, MayCloseAtAnyStageOfHandshake) {
  fabric = weft::fabric(context.get_executor(), {.provider = get_test_provider(), .busy_poll = 0us});
  for (int stage = 0;; ++stage) {
    listener = msg_listener(fabric, get_ephemeral_address());
    client = msg_endpoint(fabric);
    const auto connected = start_connect();
    const auto accepted = listener.async_accept(as_pending);
    const bool completed = run_steps(stage, accepted);
    listener.close();
    EXPECT_THAT(wait(accepted), AnyOf(Is(success), Is(operation_aborted)));
    accepted.value().close();
    char byte = 0;
    if (const error_code ec = wait(connected)) {
      EXPECT_THAT(ec, Is(connection_refused)) << "at stage " << stage;
    } else {
      EXPECT_THAT(wait(client.async_receive(asio::buffer(&byte, 1), as_pending)), Is(asio::error::eof));
    }
    if (completed) break;
  }
}

TEST_F(Listener, RequestAcceptMayBeCancelledAtAnyStage) {
  for (int stage = 0;; stage += 1 + stage / 4) {
    const auto connected = start_connect();
    const auto accepted = wait_for_request().async_accept(as_pending);
    const bool completed = run_steps(stage, accepted);
    accepted.cancel();
    EXPECT_THAT(wait(accepted), AnyOf(Is(success), Is(operation_aborted)));
    accepted.value().close();
    // verbs reports timed_out if the accept is cancelled before the client has processed it.
    EXPECT_THAT(wait(connected), AnyOf(Is(success), Is(connection_refused), Is(asio::error::timed_out)));
    client.close();
    if (completed) break;
  }
}

TEST_F(Listener, CloseRejectsOutstandingRequests) {
  const auto connected = start_connect();
  connection_request request = wait_for_request();
  listener.close();
  EXPECT_THAT(wait(connected), Is(connection_refused));
  EXPECT_THAT(wait(request.async_accept(as_pending)), Is(bad_descriptor));
  request.reject();
}

TEST_F(Listener, SurvivesClientCloseBeforeAccept) {
  const auto connected = start_connect();
  connection_request request = wait_for_request();
  client.close();
  const auto accepted = request.async_accept(as_pending);
  char byte = 0;
  if (const error_code ec = wait(accepted)) {
    EXPECT_THAT(ec, Is(asio::error::connection_aborted));
  } else {
    EXPECT_THAT(wait(accepted.value().async_receive(asio::buffer(&byte, 1), as_pending)), Is(asio::error::eof));
  }
  expect_listener_accepts();
}

}  // namespace
}  // namespace weft::test
