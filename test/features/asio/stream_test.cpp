// Runs the same cases on a TCP socket and on a stream, to detect differences.

#include <array>
#include <csignal>
#include <string>
#include <thread>
#include <type_traits>

#include "support/fixture.hpp"

namespace weft::test {
namespace {

using asio::ip::tcp;
using testing::AnyOf;

/// A completion condition without the default limit of 64 KiB per call.
constexpr auto transfer_unlimited = [](error_code ec, std::size_t /*transferred*/) { return ec ? 0 : SIZE_MAX; };

template <class Socket>
class SocketCompatibility : public FabricTest {
 protected:
  static constexpr bool is_tcp = std::is_same_v<Socket, tcp::socket>;

  connected_pair<Socket> make_connection() {
    if constexpr (is_tcp) {
      tcp::acceptor acceptor(context, {asio::ip::address_v4::loopback(), 0});
      tcp::socket local(context);
      local.connect(acceptor.local_endpoint());
      return {std::move(local), acceptor.accept()};
    } else {
      return make_pair<stream_listener, stream>();
    }
  }

  void write(Socket& to, std::string_view bytes) {
    EXPECT_EQ(wait_for_result(asio::async_write(to, asio::const_buffer(bytes.data(), bytes.size()), as_pending)),
              bytes.size());
  }

  std::string read(Socket& from, std::size_t size) {
    std::string bytes(size, '\0');
    wait_for_result(asio::async_read(from, asio::buffer(bytes), as_pending));
    return bytes;
  }

  auto start_read(Socket& from) { return from.async_read_some(asio::buffer(receive_buffer), as_pending); }
  auto start_write(Socket& to) { return to.async_write_some(asio::buffer(receive_buffer), as_pending); }

  /// Only a write detects that the peer has closed, so the first few may succeed.
  error_code write_until_error(Socket& to) {
    for (;;) {
      if (const error_code ec = wait(start_write(to))) return ec;
    }
  }

  void reset(Socket& socket) {
    if constexpr (is_tcp) {
      socket.set_option(tcp::socket::linger(true, 0));
      socket.close();
    } else {
      socket.abort();
    }
  }

  std::array<char, 64> receive_buffer{};
  connected_pair<Socket> connection = make_connection();
  Socket& client = connection.client;
  Socket& server = connection.server;
};

struct socket_name {
  template <class Socket>
  static std::string GetName(int /*index*/) {  // NOLINT(readability-identifier-naming)
    return std::is_same_v<Socket, stream> ? "weft" : "tcp";
  }
};

using sockets = testing::Types<tcp::socket, stream>;
TYPED_TEST_SUITE(SocketCompatibility, sockets, socket_name);

TYPED_TEST(SocketCompatibility, ReadReturnsAvailableBytesAndKeepsRemainder) {
  this->write(this->client, "abc");
  this->write(this->client, "defgh");
  this->run_until([&] { return this->server.available() == 8; });
  EXPECT_EQ(this->wait_for_result(this->server.async_read_some(asio::buffer(this->receive_buffer, 2), as_pending)), 2);
  EXPECT_EQ(this->server.available(), 6);
  EXPECT_EQ(this->wait_for_result(this->start_read(this->server)), 6);
  EXPECT_EQ(std::string(this->receive_buffer.data(), 6), "cdefgh");
}

TYPED_TEST(SocketCompatibility, EmptyReadsAndWritesSucceedWithoutEffect) {
  const auto waiting = this->start_read(this->server);
  EXPECT_EQ(this->wait_for_result(this->server.async_read_some(asio::mutable_buffer(), as_pending)), 0);
  EXPECT_EQ(this->wait_for_result(this->client.async_write_some(asio::const_buffer(), as_pending)), 0);
  this->write(this->client, "x");
  EXPECT_EQ(this->wait_for_result(waiting), 1);

  this->client.shutdown(TypeParam::shutdown_send);
  EXPECT_THAT(this->wait(this->start_read(this->server)), Is(asio::error::eof));
  EXPECT_THAT(this->wait(this->server.async_read_some(asio::mutable_buffer(), as_pending)), Is(success));
  EXPECT_THAT(this->wait(this->client.async_write_some(asio::const_buffer(), as_pending)), Is(success));
}

TYPED_TEST(SocketCompatibility, SupportsBufferSequencesAndReadUntil) {
  const std::array segments{asio::const_buffer("one\r", 4), asio::const_buffer(), asio::const_buffer("\ntwo\r\n", 6)};
  EXPECT_EQ(this->wait_for_result(asio::async_write(this->client, segments, as_pending)), 10);
  std::string lines;
  EXPECT_EQ(
      this->wait_for_result(asio::async_read_until(this->server, asio::dynamic_buffer(lines), "\r\n", as_pending)), 5);
  lines.erase(0, 5);
  EXPECT_EQ(
      this->wait_for_result(asio::async_read_until(this->server, asio::dynamic_buffer(lines), "\r\n", as_pending)), 5);
  EXPECT_EQ(lines, "two\r\n");
}

TYPED_TEST(SocketCompatibility, TransfersLargeBuffersFullDuplexWithAnyReadSize) {
  const std::string client_data = make_pattern(1'500'000, 1);
  const std::string server_data = make_pattern(1'500'000, 2);
  std::string received_by_server(client_data.size(), '\0');
  std::string received_by_client(server_data.size(), '\0');
  const std::array operations{
      asio::async_write(this->client, asio::buffer(client_data), transfer_unlimited, as_pending),
      asio::async_write(this->server, asio::buffer(server_data), transfer_unlimited, as_pending),
      asio::async_read(this->server, asio::buffer(received_by_server), transfer_unlimited, as_pending),
      asio::async_read(this->client, asio::buffer(received_by_client), as_pending),
  };
  for (const auto& operation : operations) EXPECT_EQ(this->wait_for_result(operation), client_data.size());
  EXPECT_TRUE(received_by_server == client_data && received_by_client == server_data);
}

TYPED_TEST(SocketCompatibility, HalfCloseEndsOneDirection) {
  this->write(this->client, "last");
  this->client.shutdown(TypeParam::shutdown_send);
  EXPECT_THAT(this->wait(this->start_write(this->client)), Is(asio::error::broken_pipe));
  EXPECT_EQ(this->read(this->server, 4), "last");
  EXPECT_THAT(this->wait(this->start_read(this->server)), Is(asio::error::eof));
  this->write(this->server, "reply");
  EXPECT_EQ(this->read(this->client, 5), "reply");
  EXPECT_TRUE(this->client.is_open() && this->server.is_open());
}

TYPED_TEST(SocketCompatibility, ShutdownReceiveEndsPendingRead) {
  const auto reading = this->start_read(this->client);
  this->client.shutdown(TypeParam::shutdown_receive);
  EXPECT_THAT(this->wait(reading), Is(asio::error::eof));
  this->write(this->client, "still");
  EXPECT_EQ(this->read(this->server, 5), "still");
}

TYPED_TEST(SocketCompatibility, WrittenDataIsDeliveredAfterClose) {
  const std::string bytes = make_pattern(30'000);
  this->write(this->client, bytes);
  this->client.close();
  EXPECT_TRUE(this->read(this->server, bytes.size()) == bytes);
  EXPECT_THAT(this->wait(this->start_read(this->server)), Is(asio::error::eof));
  EXPECT_TRUE(this->server.is_open());
  error_code ec;
  this->server.shutdown(TypeParam::shutdown_send, ec);
  EXPECT_THAT(ec, Is(success));
}

TYPED_TEST(SocketCompatibility, WriteToClosedPeerReportsBrokenPipe) {
  this->server.close();
  EXPECT_THAT(this->wait(this->start_read(this->client)), Is(asio::error::eof));
  EXPECT_THAT(this->write_until_error(this->client), Is(asio::error::broken_pipe));
}

TYPED_TEST(SocketCompatibility, BlockedWriteFailsWhenPeerCloses) {
  const std::string bytes(32 << 20, 'x');
  const auto writing = asio::async_write(this->client, asio::buffer(bytes), transfer_unlimited, as_pending);
  this->run_until([&] { return this->server.available() > 0; });
  this->server.close();
  EXPECT_THAT(this->wait(writing), AnyOf(Is(asio::error::broken_pipe), Is(asio::error::connection_reset)));
}

TYPED_TEST(SocketCompatibility, ResetIsNotReportedAsEof) {
  const auto local_read = this->start_read(this->server);
  const auto peer_read = this->start_read(this->client);
  this->reset(this->server);
  EXPECT_THAT(this->wait(local_read), Is(asio::error::operation_aborted));
  EXPECT_THAT(this->wait(peer_read), Is(asio::error::connection_reset));
  EXPECT_THAT(this->wait(this->start_read(this->server)), Is(asio::error::bad_descriptor));
}

TYPED_TEST(SocketCompatibility, CancelledReadLosesNoData) {
  using type = asio::cancellation_type;
  for (const type kind : {type::terminal, type::partial, type::total, type::none}) {
    const auto reading = this->start_read(this->server);
    kind == type::none ? this->server.cancel() : reading.cancel(kind);
    EXPECT_THAT(this->wait(reading), Is(asio::error::operation_aborted));
    this->write(this->client, "next");
    EXPECT_EQ(this->read(this->server, 4), "next");
  }
}

TYPED_TEST(SocketCompatibility, CancelledWriteReportsExactByteCount) {
  std::string bytes = make_pattern(1 << 20);
  while (bytes.size() < 32 << 20) bytes += bytes;
  const auto writing = asio::async_write(this->client, asio::buffer(bytes), transfer_unlimited, as_pending);
  this->run_until([&] { return this->server.available() > 0; });
  writing.cancel();
  EXPECT_THAT(this->wait(writing), Is(asio::error::operation_aborted));
  this->client.shutdown(TypeParam::shutdown_send);
  EXPECT_TRUE(this->read(this->server, writing.value()) == bytes.substr(0, writing.value()));
  EXPECT_THAT(this->wait(this->start_read(this->server)), Is(asio::error::eof));
}

TYPED_TEST(SocketCompatibility, CloseAbortsPendingAndRejectsNewOperations) {
  const auto reading = this->start_read(this->client);
  this->client.close();
  EXPECT_FALSE(this->client.is_open());
  EXPECT_THAT(this->wait(reading), Is(asio::error::operation_aborted));
  EXPECT_THAT(this->wait(this->start_read(this->client)), Is(asio::error::bad_descriptor));
  EXPECT_THAT(this->wait(this->start_write(this->client)), Is(asio::error::bad_descriptor));
  EXPECT_THROW(this->client.shutdown(TypeParam::shutdown_both), boost::system::system_error);
}

TYPED_TEST(SocketCompatibility, PendingReadSurvivesMove) {
  const auto reading = this->start_read(this->server);
  const TypeParam moved = std::move(this->server);
  this->write(this->client, "x");
  EXPECT_EQ(this->wait_for_result(reading), 1);
}

TYPED_TEST(SocketCompatibility, StopRestartPollAndRunForKeepTheirSemantics) {
  asio::io_context& context = this->context;
  this->run_to_completion();
  const auto reading = this->start_read(this->server);
  context.restart();
  context.poll();
  context.run_for(5ms);
  EXPECT_FALSE(context.stopped());

  std::jthread stop_thread([&] { context.stop(); });
  context.run();
  stop_thread.join();
  const auto writing = this->start_write(this->client);
  EXPECT_EQ(context.run() + context.poll(), 0);
  EXPECT_FALSE(writing.is_done() || reading.is_done());

  context.restart();
  context.run();
  EXPECT_TRUE(writing.is_done() && reading.is_done() && context.stopped());
}

TYPED_TEST(SocketCompatibility, SignalSetWorksDuringPendingRead) {
  asio::signal_set signals(this->context, SIGINT, SIGTERM, SIGUSR1);
  const auto reading = this->start_read(this->server);
  for (const int number : {SIGINT, SIGTERM, SIGUSR1}) {
    const auto caught = signals.async_wait(as_pending);
    this->make_connection();  // Opening connections must not replace the signal handlers.
    std::raise(number);
    EXPECT_EQ(this->wait_for_result(caught), number);
  }
  this->write(this->client, "x");
  EXPECT_EQ(this->wait_for_result(reading), 1);
}

}  // namespace
}  // namespace weft::test
