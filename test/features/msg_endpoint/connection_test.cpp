// The lifecycle of a connection: connect, cancellation, shutdown and failure.

#include <netinet/tcp.h>

#include <array>

#include "features/msg_endpoint/peers.hpp"
#include "support/network.hpp"
#include "support/plain_socket.hpp"
#include "support/raw_peer.hpp"
#include "support/resources.hpp"

namespace weft::test {
namespace {

using asio::error::bad_descriptor;
using asio::error::connection_refused;
using asio::error::eof;
using asio::error::not_connected;
using asio::error::operation_aborted;
using testing::AnyOf;
using testing::HasSubstr;

using transfer = pending<error_code, std::size_t>;

class Connection : public FabricTest {
 protected:
  /// Starts more receives and sends than the provider's queues hold, to a peer that receives nothing.
  std::vector<transfer> saturate_queues(msg_endpoint& endpoint) {
    std::vector<transfer> blocked;
    blocked.reserve(620);
    for (int i = 0; i < 600; ++i) blocked.push_back(endpoint.async_receive(receive_buffer, as_pending));
    for (int i = 0; i < 20; ++i) blocked.push_back(endpoint.async_send(asio::buffer(bulk), as_pending));
    run_for(20ms);
    EXPECT_FALSE(blocked.back().is_done());
    return blocked;
  }

  /// The first sends may have succeeded, since they fit in the network's buffers.
  void expect_all_failed(const std::vector<transfer>& blocked, error_code expected) {
    run_to_completion();
    for (std::size_t i = 0; i < blocked.size(); ++i) {
      if (i < 600 || i + 1 == blocked.size() || blocked[i].error()) {
        ASSERT_THAT(blocked[i].error(), Is(expected)) << "transfer " << i;
        ASSERT_EQ(blocked[i].value(), 0);
      }
    }
  }

  msg_listener listener{fabric, reserve_address()};
  msg_endpoint client{fabric};
  const std::string bulk = std::string(1 << 20, 'b');
  const asio::const_buffer hello{"hello", 5};
  std::array<char, 16> bytes{};
  const asio::mutable_buffer receive_buffer = asio::buffer(bytes);
};

TEST_F(Connection, KeepsConnectionInfoAfterClose) {
  EXPECT_FALSE(client.is_open());
  EXPECT_EQ(client.remote_address(), address());
  EXPECT_EQ(client.native_handle(), nullptr);
  client.bind({get_routes()[0].client, 0});
  const msg_endpoint server = connect(client, listener);
  EXPECT_TRUE(client.is_open());
  ASSERT_NE(client.native_handle(), nullptr);
  EXPECT_EQ(client.native_handle()->fid.fclass, FI_CLASS_EP);
  EXPECT_EQ(client.limits().needs_registration, uses_verbs());

  client.close();
  EXPECT_EQ(client.native_handle(), nullptr);
  EXPECT_EQ(client.local_address().host(), get_routes()[0].client);
  EXPECT_EQ(client.local_address(), server.remote_address());
  EXPECT_EQ(client.remote_address(), listener.local_address());
  EXPECT_EQ(client.provider(), get_test_provider());
  EXPECT_EQ(client.domain(), uses_verbs() ? "rxe2" : "lo");
}

TEST_F(Connection, IsRefusedWithoutListenerAndMayRetry) {
  const address listen_address = listener.local_address();
  listener.close();
  EXPECT_THAT(wait(client.async_connect(listen_address, as_pending)), Is(connection_refused));
  EXPECT_THAT(client.error_text(), HasSubstr("check that the server is running"));
  EXPECT_FALSE(client.is_open());
  listener = msg_listener(fabric, listen_address);
  msg_endpoint server = connect(client, listener);
  EXPECT_EQ(send_and_receive(client, server, "second try"), "second try");
}

TEST_F(Connection, ReportsMissingRouteAndUnknownHost) {
  if (uses_verbs()) GTEST_SKIP() << "RDMA devices do not move into namespaces";
  SKIP_WITHOUT_NAMESPACES();
  const network_namespace isolated_namespace;
  const auto guard = isolated_namespace.enter();
  msg_endpoint isolated_client(weft::fabric(context.get_executor(), make_test_options()));
  EXPECT_THAT(wait(isolated_client.async_connect({"192.168.9.9", 1}, as_pending)),
              Is(asio::error::network_unreachable));
  EXPECT_THAT(wait(isolated_client.async_connect({"nowhere.invalid", 1}, as_pending)), Is(asio::error::host_not_found));
  EXPECT_THAT(isolated_client.error_text(), HasSubstr("nowhere.invalid"));
}

TEST_F(Connection, UnreachableHostBlocksNeitherLoopNorCancel) {
  if (!uses_verbs()) GTEST_SKIP() << "only verbs waits for the neighbour inside fi_getinfo";
  // On the subnet of the VM's link.
  const auto unreachable_connect = client.async_connect({"192.168.1.99", 1}, as_pending);
  auto [local, remote] = make_msg_pair();
  EXPECT_EQ(send_and_receive(local, remote, "concurrent"), "concurrent");
  msg_endpoint cancelling_client(fabric);
  const auto cancelled_connect = cancelling_client.async_connect({"192.168.1.98", 1}, as_pending);
  cancelled_connect.cancel();
  EXPECT_THAT(wait(cancelled_connect), Is(operation_aborted));
  EXPECT_THAT(wait(unreachable_connect),
              AnyOf(Is(asio::error::host_unreachable), Is(asio::error::network_unreachable)));
}

TEST_F(Connection, RejectsOperationsInvalidForState) {
  EXPECT_THAT(wait(client.async_send(hello, as_pending)), Is(not_connected));
  EXPECT_THAT(wait(client.async_receive(receive_buffer, as_pending)), Is(not_connected));
  EXPECT_THAT(wait(client.async_shutdown(as_pending)), Is(not_connected));
  EXPECT_THAT(wait(client.async_connect(address(), as_pending)), Is(asio::error::invalid_argument));

  const auto connected = client.async_connect(listener.local_address(), as_pending);
  EXPECT_THAT(wait(client.async_connect(listener.local_address(), as_pending)), Is(asio::error::already_started));
  msg_endpoint server = wait_for_result(listener.async_accept(as_pending));
  wait_for_result(connected);
  EXPECT_THAT(wait(client.async_connect(listener.local_address(), as_pending)), Is(asio::error::already_connected));
  EXPECT_EQ(send_and_receive(client, server, "unaffected"), "unaffected");

  client.close();
  EXPECT_THAT(wait(client.async_send(hello, as_pending)), Is(bad_descriptor));
  EXPECT_THAT(wait(client.async_receive(receive_buffer, as_pending)), Is(bad_descriptor));
  EXPECT_THAT(wait(client.async_shutdown(as_pending)), Is(bad_descriptor));
}

TEST_F(Connection, TransfersStartedDuringAConnectWaitForIt) {
  const auto connected = client.async_connect(listener.local_address(), as_pending);
  const auto sent = client.async_send(hello, as_pending);
  const auto cancelled_send = client.async_send(asio::buffer(bulk), as_pending);
  cancelled_send.cancel(asio::cancellation_type::total);
  EXPECT_THAT(wait(cancelled_send), Is(operation_aborted));
  msg_endpoint server = wait_for_result(listener.async_accept(as_pending));
  EXPECT_EQ(wait_for_result(server.async_receive(receive_buffer, as_pending)), 5);
  EXPECT_EQ(wait_for_result(sent), 5);
  EXPECT_EQ(send_and_receive(client, server, "next"), "next");
}

TEST_F(Connection, TransfersStartedDuringAConnectFailWithIt) {
  const auto connected = client.async_connect(listener.local_address(), as_pending);
  const auto sent = client.async_send(hello, as_pending);
  wait_for_result(listener.async_next_request(as_pending)).reject();
  EXPECT_THAT(wait(connected), Is(connection_refused));
  EXPECT_THAT(wait(sent), AnyOf(Is(connection_refused), Is(not_connected)));
}

TEST_F(Connection, OperationsSurviveMove) {
  msg_endpoint server = connect(client, listener);
  const auto received = server.async_receive(receive_buffer, as_pending);
  msg_endpoint moved = std::move(server);
  // NOLINTBEGIN(bugprone-use-after-move): the moved-from state is under test
  EXPECT_FALSE(server.is_open());
  EXPECT_THAT(wait(server.async_send(hello, as_pending)), Is(bad_descriptor));
  server = msg_endpoint(fabric);
  // NOLINTEND(bugprone-use-after-move)
  wait_for_result(client.async_send(hello, as_pending));
  EXPECT_EQ(wait_for_result(received), 5);
}

enum class cancel_method { slot, cancel, close, destroy };

class Cancellation : public Connection, public testing::WithParamInterface<cancel_method> {
 protected:
  template <class Operation>
  void cancel_operation(const Operation& operation) {
    switch (GetParam()) {
      case cancel_method::slot:
        return operation.cancel();
      case cancel_method::cancel:
        return client.cancel();
      case cancel_method::close:
        return client.close();
      case cancel_method::destroy:
        client = msg_endpoint(client.get_fabric());
    }
  }
};

TEST_P(Cancellation, AbortsConnectAtEveryStage) {
  const weft::fabric no_poll_fabric(context.get_executor(), {.provider = get_test_provider(), .busy_poll = 0us});
  for (int stage = 0;; ++stage) {
    listener = msg_listener(no_poll_fabric, get_ephemeral_address());
    client = msg_endpoint(no_poll_fabric);
    const auto accepted = listener.async_accept(as_pending);
    const auto connected = client.async_connect(listener.local_address(), as_pending);
    const auto received = client.async_receive(receive_buffer, as_pending);
    if (run_steps(stage, connected)) break;
    cancel_operation(connected);
    if (!wait(connected)) client.close();  // It had already succeeded.
    EXPECT_THAT(connected.error(), AnyOf(Is(success), Is(operation_aborted))) << "at stage " << stage;
    EXPECT_THAT(wait(received), Is(operation_aborted)) << "at stage " << stage;
    EXPECT_FALSE(client.is_open());
  }
}

TEST_P(Cancellation, AbortsUnansweredConnect) {
  const auto connected = client.async_connect(listener.local_address(), as_pending);
  const connection_request ignored = wait_for_result(listener.async_next_request(as_pending));
  cancel_operation(connected);
  run_to_completion();
  EXPECT_THAT(connected.error(), Is(operation_aborted));
}

TEST_P(Cancellation, AbortsPostedAndQueuedTransfersOnce) {
  const msg_endpoint server = connect(client, listener);
  const auto blocked = saturate_queues(client);
  cancel_operation(blocked.front());
  expect_all_failed(blocked, operation_aborted);
  EXPECT_FALSE(client.is_open());
}

TEST_P(Cancellation, AbortsBlockedShutdown) {
  const msg_endpoint server = connect(client, listener);
  const auto blocked = saturate_queues(client);
  const auto shutdown_result = client.async_shutdown(as_pending);
  cancel_operation(shutdown_result);
  expect_all_failed(blocked, operation_aborted);
  EXPECT_THAT(shutdown_result.error(), Is(operation_aborted));
}

TEST_P(Cancellation, PartlyFilledBufferIsNotWrittenAfterCompletion) {
  msg_endpoint server = connect(client, listener);
  const std::string message(6 << 20, 'm');
  std::string target(message.size(), '-');
  const auto received = client.async_receive(asio::buffer(target), as_pending);
  const auto sent = server.async_send(asio::buffer(message), as_pending);
  run_until([&] { return received.is_done() || *static_cast<volatile char*>(target.data()) == 'm'; });
  cancel_operation(received);
  EXPECT_THAT(wait(received), AnyOf(Is(success), Is(operation_aborted)));
  target.assign(target.size(), '-');
  wait(sent);
  run_for(10ms);
  EXPECT_EQ(target.find('m'), std::string::npos);
}

constexpr std::array cancel_method_names{"Slot", "Cancel", "Close", "Destroy"};
INSTANTIATE_TEST_SUITE_P(Methods, Cancellation,
                         testing::Values(cancel_method::slot, cancel_method::cancel, cancel_method::close,
                                         cancel_method::destroy),
                         [](const auto& test) { return cancel_method_names.at(test.index); });

TEST_F(Connection, OnlyTerminalCancellationAffectsPostedTransfer) {
  msg_endpoint server = connect(client, listener);
  const auto received = client.async_receive(receive_buffer, as_pending);
  received.cancel(asio::cancellation_type::partial | asio::cancellation_type::total);
  wait_for_result(server.async_send(hello, as_pending));
  EXPECT_EQ(wait_for_result(received), 5);
}

TEST_F(Connection, CancelWithoutPostedTransferLeavesConnectionOpen) {
  msg_endpoint server = connect(client, listener);
  client.cancel();
  const auto blocked = saturate_queues(client);
  blocked[599].cancel();
  EXPECT_THAT(wait(blocked[599]), Is(operation_aborted));
  wait_for_result(server.async_send(hello, as_pending));
  EXPECT_EQ(wait_for_result(blocked[0]), 5);
  client.close();
}

TEST_F(Connection, KilledPeerFailsEachOperationOnceAndNoOtherConnection) {
  auto [local, remote] = make_msg_pair();
  process peer = idle_server.start();
  wait_for_result(client.async_connect(address::parse(peer.read_line()), as_pending));
  ASSERT_EQ(peer.read_line(), "accepted");
  const auto blocked = saturate_queues(client);
  const auto shutdown_result = client.async_shutdown(as_pending);
  peer.kill();
  expect_all_failed(blocked, eof);
  EXPECT_THAT(shutdown_result.error(), Is(eof));
  EXPECT_FALSE(client.is_open());
  EXPECT_THAT(wait(client.async_send(hello, as_pending)), Is(eof));
  EXPECT_THAT(wait(client.async_receive(receive_buffer, as_pending)), Is(eof));
  EXPECT_EQ(send_and_receive(local, remote, "unaffected"), "unaffected");
}

TEST_F(Connection, DetectsKilledPeerWhileIdle) {
  process peer = idle_server.start();
  wait_for_result(client.async_connect(address::parse(peer.read_line()), as_pending));
  ASSERT_EQ(peer.read_line(), "accepted");
  peer.kill();
  run_until([&] { return !client.is_open(); });
}

TEST_F(Connection, KillingSuspendedServerFailsConnect) {
  process peer = idle_server.start();
  const address listen_address = address::parse(peer.read_line());
  peer.suspend();
  const auto connected = client.async_connect(listen_address, as_pending);
  run_for(50ms);
  EXPECT_FALSE(connected.is_done());
  peer.kill();
  EXPECT_THAT(wait(connected), Is(connection_refused));
}

TEST_F(Connection, LastMessagePrecedesEof) {
  for (const std::size_t size : {8UL, 20'000UL, bulk.size()}) {
    for (const bool posted_early : {true, false}) {
      msg_endpoint server = connect(client, listener);
      std::string target(size, '\0');
      std::optional<transfer> last;
      if (posted_early) last = server.async_receive(asio::buffer(target), as_pending);
      const auto sent = client.async_send(asio::buffer(bulk, size), as_pending);
      const auto shutdown_result = client.async_shutdown(as_pending);
      EXPECT_THAT(wait(client.async_send(hello, as_pending)), AnyOf(Is(asio::error::broken_pipe), Is(bad_descriptor)));
      if (!posted_early) {
        run_for(20ms);
        last = server.async_receive(asio::buffer(target), as_pending);
      }
      EXPECT_THAT(wait(*last), Is(success)) << size << " bytes, posted early: " << posted_early;
      EXPECT_TRUE(target == bulk.substr(0, size));
      EXPECT_THAT(wait(server.async_receive(receive_buffer, as_pending)), Is(eof));
      wait_for_result(sent);
      wait_for_result(shutdown_result);
    }
  }
}

TEST_F(Connection, SlowReaderReceivesWholeBurstBeforeEof) {
  msg_endpoint server = connect(client, listener);
  constexpr int count = 20;
  for (int i = 0; i < count; ++i) client.async_send(hello, asio::detached);
  const auto shutdown_result = client.async_shutdown(as_pending);
  for (int i = 0; i < count; ++i) {
    run_for(2ms);
    ASSERT_THAT(wait(server.async_receive(receive_buffer, as_pending)), Is(success)) << "message " << i;
  }
  EXPECT_THAT(wait(server.async_receive(receive_buffer, as_pending)), Is(eof));
  wait_for_result(shutdown_result);
}

TEST_F(Connection, ShutdownLosesNoMessageIfPeerAlsoSends) {
  if (uses_verbs()) GTEST_SKIP() << "on verbs, a send completes only when the peer has received it";
  for (const bool has_unread_input : {true, false}) {
    SCOPED_TRACE(has_unread_input);
    msg_endpoint server = connect(client, listener);
    const auto message = asio::buffer(bulk, 50'000);
    if (has_unread_input) wait_for_result(server.async_send(message, as_pending));
    constexpr int message_count = 8;  // More than the server's socket holds.
    for (int index = 0; index < message_count; ++index) wait_for_result(client.async_send(message, as_pending));
    wait_for_result(client.async_shutdown(as_pending));
    std::string target(message.size(), '\0');
    for (int index = 0; index < message_count; ++index) {
      ASSERT_THAT(wait(server.async_receive(asio::buffer(target), as_pending)), Is(success)) << "message " << index;
      if (index + 1 < message_count) wait_for_result(server.async_send(hello, as_pending));
    }
    EXPECT_THAT(wait(server.async_receive(receive_buffer, as_pending)), Is(eof));
    run_to_completion();
    EXPECT_THAT(find_connected_sockets(client.local_address().port()), testing::IsEmpty());
  }
}

const child_process_entry namespace_server("namespace-server", [](const child_process_entry::arguments& /*args*/) {
  fabric_loop test_loop;
  msg_listener listener(test_loop.fabric, {"192.168.7.1", 0});
  child_process_entry::print_line(listener.local_address().to_string());
  const msg_endpoint peer = test_loop.wait_for_result(listener.async_accept(as_pending));
  test_loop.run_for(process::default_timeout);
});

TEST(ConnectionKeepalive, DeadHostFailsPendingReceive) {
  if (uses_verbs()) GTEST_SKIP() << "verbs has no keepalive";
  SKIP_WITHOUT_NAMESPACES();
  const network_namespace server_host;
  const network_namespace client_host;
  server_host.add_veth_link(client_host, "link0", "192.168.7.1/24", "192.168.7.2/24");
  process server = server_host.start(namespace_server.make_command());
  const auto client_scope = client_host.enter();
  fabric_loop test_loop;
  msg_endpoint client(test_loop.fabric);
  test_loop.wait_for_result(client.async_connect(address::parse(server.read_line()), as_pending));
  const int socket = find_connected_sockets(client.local_address().port()).at(0);
  // Returns weft's value, and lowers it to 1 to shorten the test.
  const auto lower_option = [socket](int name) {
    int value = 0;
    socklen_t size = sizeof value;
    EXPECT_EQ(::getsockopt(socket, IPPROTO_TCP, name, &value, &size), 0);
    constexpr int minimum = 1;
    EXPECT_EQ(::setsockopt(socket, IPPROTO_TCP, name, &minimum, sizeof minimum), 0);
    return value;
  };
  ASSERT_EQ(lower_option(TCP_KEEPIDLE) + lower_option(TCP_KEEPCNT) * lower_option(TCP_KEEPINTVL), 60);
  server_host.run("ip address flush dev link0");
  char byte = 0;
  EXPECT_THAT(test_loop.wait(client.async_receive(asio::buffer(&byte, 1), as_pending)), Is(eof));
}

TEST_F(Connection, LeaksNoDescriptors) {
  auto run_cycle = [&] {
    const weft::fabric temporary_fabric(context.get_executor(), make_test_options());
    msg_listener acceptor(temporary_fabric, get_ephemeral_address());
    msg_endpoint local(temporary_fabric);
    msg_endpoint remote = connect(local, acceptor);
    send_and_receive(local, remote, "hello");
    local.close();
    const auto refused = local.async_connect(acceptor.local_address(), as_pending);
    wait_for_result(acceptor.async_next_request(as_pending));
    wait(refused);
  };
  run_cycle();
  run_to_completion();
  const std::size_t before = count_open_descriptors();
  for (int i = 0; i < 3; ++i) run_cycle();
  run_until([&] { return count_open_descriptors() <= before; });
}

TEST_F(Connection, AcceptsPlainLibfabricClient) {
  raw_peer peer;
  auto peer_task = std::async(std::launch::async, [&, port = listener.local_address().port()] {
    const std::string reply = peer.connect(get_server_host(), port, "request");
    peer.send(reply + peer.receive());
    peer.wait_for_shutdown();
  });
  connection_request request = wait_for_result(listener.async_next_request(as_pending));
  EXPECT_EQ(to_text(request.private_data()), "request");
  msg_endpoint server = wait_for_result(request.async_accept(asio::buffer("oh, ", 4), as_pending));
  wait_for_result(server.async_send(hello, as_pending));
  EXPECT_EQ(std::string(bytes.data(), wait_for_result(server.async_receive(receive_buffer, as_pending))), "oh, hello");
  wait_for_result(server.async_shutdown(as_pending));
  peer_task.get();
}

TEST_F(Connection, ConnectsToPlainLibfabricServer) {
  raw_peer peer;
  const auto connected = client.async_connect({get_server_host(), peer.listen(get_server_host())}, hello, as_pending);
  EXPECT_EQ(run_blocking([&] { return peer.accept("welcome"); }), "hello");
  wait_for_result(connected);
  EXPECT_EQ(to_text(client.private_data()), "welcome");
  const auto sent = client.async_send(asio::buffer(bulk), as_pending);
  EXPECT_TRUE(run_blocking([&] { return peer.receive(); }) == bulk);
  peer.close();
  EXPECT_THAT(wait(client.async_receive(receive_buffer, as_pending)), Is(eof));
}

}  // namespace
}  // namespace weft::test
