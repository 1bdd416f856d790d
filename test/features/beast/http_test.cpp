// The server of docs/embedding.md, and stream timeouts, each on TCP and on the fabric.

#include <weft/beast.hpp>

#include <boost/beast/core.hpp>
#include <boost/beast/http.hpp>

#include <array>
#include <string>
#include <thread>
#include <vector>

#include "support/fixture.hpp"
#include "support/tools.hpp"

namespace weft::test {
namespace {

namespace beast = boost::beast;
namespace http = beast::http;
using asio::ip::tcp;

namespace on_tcp {
#include "tcp_server.ipp"
}
namespace on_weft {
#include "weft_server.ipp"
}

TEST(Embedding, ManualShowsExactDiff) {
  const std::string directory = WEFT_SOURCE_DIRECTORY "/test/features/beast/";
  const std::string diff_output =
      process({"diff", "-U99", directory + "tcp_server.ipp", directory + "weft_server.ipp"}).wait().out;
  std::string expected_diff = diff_output.substr(diff_output.find("@@\n") + 3);
  for (std::size_t blank = 0; (blank = expected_diff.find("\n \n")) != std::string::npos;)
    expected_diff.erase(blank + 1, 1);
  EXPECT_THAT(read_file(WEFT_SOURCE_DIRECTORY "/docs/embedding.md"),
              testing::HasSubstr("```diff\n" + expected_diff + "```"));
}

template <class Socket>
asio::awaitable<void> run_client(Socket server, std::string name, std::size_t max_body_size) {
  constexpr int requests = 10;
  for (int count = 1; count <= requests; ++count) {
    const std::string body =
        name + make_pattern(count == 2 ? max_body_size : 100, static_cast<std::uint32_t>(count)) + "<end>";
    const std::string request = "POST / HTTP/1.1\r\nContent-Length: " + std::to_string(body.size()) +
                                (count == requests ? "\r\nConnection: close" : "") + "\r\n\r\n" + body;
    co_await asio::async_write(server, asio::buffer(request), asio::deferred);
    std::string response;
    co_await asio::async_read_until(server, asio::dynamic_buffer(response), "<end>", asio::deferred);
    EXPECT_TRUE(response.starts_with("HTTP/1.1 200 OK\r\n") && response.ends_with("\r\n\r\necho: " + body));
  }
  std::array<char, 1> receive_buffer{};
  const auto [ec, size] = co_await server.async_read_some(asio::buffer(receive_buffer), asio::as_tuple(asio::deferred));
  EXPECT_THAT(ec, Is(asio::error::eof));
}

/// Runs a context on four threads until destruction.
class context_threads {
 public:
  explicit context_threads(asio::io_context& context) : context_(context) {
    for (std::jthread& thread : threads_) thread = std::jthread([&context] { context.run(); });
  }
  context_threads(const context_threads&) = delete;
  context_threads& operator=(const context_threads&) = delete;
  ~context_threads() { context_.stop(); }

 private:
  asio::io_context& context_;
  std::array<std::jthread, 4> threads_;
};

TEST(Embedding, BothServersShareOneContextWithFourThreads) {
  fabric_loop clients;
  asio::io_context service;
  auto acceptor = on_tcp::listen(service, {asio::ip::address_v4::loopback(), 0});
  auto listener = on_weft::listen(service, {asio::ip::make_address(get_server_host()), 0});
  const tcp::endpoint tcp_address = acceptor.local_endpoint();
  const address weft_address = listener.local_address();
  asio::co_spawn(service, on_tcp::serve(std::move(acceptor)), asio::detached);
  asio::co_spawn(service, on_weft::serve(std::move(listener)), asio::detached);
  const context_threads threads(service);

  std::vector<pending<std::exception_ptr>> sessions;
  for (const char* name : {"a", "b", "c", "d", "e", "f"}) {
    const std::size_t max_body_size = sessions.empty() ? 300'000 : 2000;  // One exceeds the stream's window.
    tcp::socket socket(clients.context);
    socket.connect(tcp_address);
    sessions.push_back(asio::co_spawn(clients.context, run_client(std::move(socket), name, 2000), as_pending));
    stream rail(clients.fabric);
    clients.wait_for_result(rail.async_connect(weft_address, as_pending));
    sessions.push_back(asio::co_spawn(clients.context, run_client(std::move(rail), name, max_body_size), as_pending));
  }
  for (const auto& session : sessions) {
    if (const std::exception_ptr exception = clients.wait(session)) std::rethrow_exception(exception);
  }
}

template <class Stream>
class StreamTimeout : public FabricTest {
 protected:
  using socket = typename Stream::socket_type;

  connected_pair<socket> make_connection() {
    if constexpr (std::is_same_v<Stream, beast_stream>) {
      return make_pair<stream_listener, stream>();
    } else {
      tcp::acceptor acceptor(context, {asio::ip::address_v4::loopback(), 0});
      socket local(context);
      local.connect(acceptor.local_endpoint());
      return {std::move(local), acceptor.accept()};
    }
  }

  auto start_read() { return timed_stream.async_read_some(asio::buffer(receive_buffer), as_pending); }
  void send_byte() { wait_for_result(peer.async_write_some(asio::const_buffer("x", 1), as_pending)); }

  std::array<char, 16> receive_buffer{};
  connected_pair<socket> connection = make_connection();
  Stream timed_stream{std::move(connection.client)};
  socket& peer = connection.server;
};

struct stream_name {
  template <class Stream>
  static std::string GetName(int /*index*/) {  // NOLINT(readability-identifier-naming)
    return std::is_same_v<Stream, beast_stream> ? "weft" : "tcp";
  }
};

using streams = testing::Types<beast::tcp_stream, beast_stream>;
TYPED_TEST_SUITE(StreamTimeout, streams, stream_name);

TYPED_TEST(StreamTimeout, AbortsReadAndClosesStream) {
  const auto start = std::chrono::steady_clock::now();
  this->timed_stream.expires_after(30ms);
  EXPECT_THAT(this->wait(this->start_read()), Is(beast::error::timeout));
  EXPECT_GE(std::chrono::steady_clock::now() - start, 30ms);
  EXPECT_FALSE(this->timed_stream.socket().is_open());
  EXPECT_THAT(this->wait(this->peer.async_read_some(asio::buffer(this->receive_buffer), as_pending)),
              Is(asio::error::eof));
}

TYPED_TEST(StreamTimeout, AbortsBlockedWrite) {
  const std::string bytes(32 << 20, 'x');
  this->timed_stream.expires_after(30ms);
  EXPECT_THAT(this->wait(asio::async_write(this->timed_stream, asio::buffer(bytes), as_pending)),
              Is(beast::error::timeout));
}

TYPED_TEST(StreamTimeout, PastDeadlineFailsNextOperationAndLeavesIdleStreamOpen) {
  this->timed_stream.expires_at(std::chrono::steady_clock::now() - 1s);
  this->run_for(10ms);
  EXPECT_TRUE(this->timed_stream.socket().is_open());
  EXPECT_THAT(this->wait(this->start_read()), Is(beast::error::timeout));
}

TYPED_TEST(StreamTimeout, CanBeDisabled) {
  this->timed_stream.expires_after(1ms);
  this->timed_stream.expires_never();
  const auto reading = this->start_read();
  this->run_for(20ms);
  this->send_byte();
  EXPECT_EQ(this->wait_for_result(reading), 1);
}

TYPED_TEST(StreamTimeout, NewDeadlineDoesNotAffectPendingRead) {
  this->timed_stream.expires_after(1h);
  const auto reading = this->start_read();
  this->timed_stream.expires_after(1ms);
  this->run_for(20ms);
  this->send_byte();
  EXPECT_EQ(this->wait_for_result(reading), 1);
  this->send_byte();
  EXPECT_EQ(this->wait_for_result(this->start_read()), 1);
}

TYPED_TEST(StreamTimeout, AllowsCancelAndLeavesNoPendingWork) {
  this->timed_stream.expires_after(1h);
  const auto reading = this->start_read();
  this->timed_stream.cancel();
  EXPECT_THAT(this->wait(reading), Is(asio::error::operation_aborted));
  this->send_byte();
  EXPECT_EQ(this->wait_for_result(this->start_read()), 1);
  this->run_to_completion();
}

TYPED_TEST(StreamTimeout, MovesWithStreamAndDestructionAbortsRead) {
  this->timed_stream.expires_after(1h);
  const auto reading = [&] {
    return TypeParam(std::move(this->timed_stream)).async_read_some(asio::buffer(this->receive_buffer), as_pending);
  }();
  EXPECT_THAT(this->wait(reading), Is(asio::error::operation_aborted));
  this->run_to_completion();
}

using BeastStream = FabricTest;

TEST_F(BeastStream, TimeoutAppliesToConnect) {
  fabric_loop stopped_loop;
  const stream_listener unresponsive_listener(stopped_loop.fabric, get_ephemeral_address());
  beast_stream client(fabric);
  client.expires_after(30ms);
  EXPECT_THAT(wait(client.async_connect(unresponsive_listener.local_address(), as_pending)), Is(beast::error::timeout));
}

TEST_F(BeastStream, KeepsAssociatedStrandAndCancellationSlot) {
  auto [local, remote] = make_pair<stream_listener, stream>();
  beast_stream timed_stream(std::move(local));
  const auto strand = asio::make_strand(context);
  asio::cancellation_signal signal;
  std::array<char, 1> receive_buffer{};
  std::optional<error_code> result;
  const auto handler = [&](error_code ec, std::size_t /*size*/) {
    EXPECT_TRUE(strand.running_in_this_thread());
    result = ec;
  };
  timed_stream.expires_after(std::chrono::steady_clock::duration::max());
  timed_stream.async_read_some(asio::buffer(receive_buffer),
                               asio::bind_cancellation_slot(signal.slot(), asio::bind_executor(strand, handler)));
  signal.emit(asio::cancellation_type::total);
  run_until([&] { return result.has_value(); });
  EXPECT_THAT(*result, Is(asio::error::operation_aborted));
  EXPECT_TRUE(timed_stream.release_socket().is_open());
}

}  // namespace
}  // namespace weft::test
