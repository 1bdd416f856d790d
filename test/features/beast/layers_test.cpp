// TLS and WebSocket on a stream.

#include <weft/beast.hpp>

#include <boost/asio/ssl.hpp>
#include <boost/beast/core.hpp>
#include <boost/beast/http.hpp>
#include <boost/beast/websocket.hpp>
#include <boost/beast/websocket/ssl.hpp>

#include <array>
#include <string>

#include "support/fixture.hpp"
#include "support/tools.hpp"

namespace weft::test {
namespace {

namespace beast = boost::beast;
namespace http = beast::http;
namespace ssl = asio::ssl;
namespace websocket = beast::websocket;

/// A certificate for localhost, a server context that presents it and a client context that verifies it.
struct credentials {
  credentials() {
    const process_result result =
        process({"openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc", "-subj",
                 "/CN=localhost", "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", directory.path("key"), "-out",
                 certificate})
            .wait();
    if (result.status != 0) throw std::runtime_error("openssl failed: " + result.err);
    server.use_certificate_chain_file(certificate);
    server.use_private_key_file(directory.path("key"), ssl::context::pem);
    client.load_verify_file(certificate);
    client.set_verify_mode(ssl::verify_peer);
  }

  static credentials& get() {
    static credentials instance;
    return instance;
  }

  temporary_directory directory;
  std::string certificate = directory.path("certificate");
  ssl::context server{ssl::context::tls_server};
  ssl::context client{ssl::context::tls_client};
};

using awaiting_executor = asio::use_awaitable_t<>::executor_with_default<asio::any_io_executor>;
static_assert(std::is_same_v<ssl::stream<beast_stream::rebind_executor<awaiting_executor>::other>::executor_type,
                             awaiting_executor>);

class Layers : public FabricTest {
 protected:
  template <class Tls>
  void perform_handshake(Tls& client, Tls& server) {
    const auto accepted = server.async_handshake(ssl::stream_base::server, as_pending);
    wait_for_result(client.async_handshake(ssl::stream_base::client, as_pending));
    wait_for_result(accepted);
  }

  credentials& keys = credentials::get();
  connected_pair<stream> connection = make_pair<stream_listener, stream>();
};

class Tls : public Layers {
 protected:
  Tls() { perform_handshake(client, server); }

  void transfer_and_close(ssl::stream<stream>& first, ssl::stream<stream>& second) {
    const std::string bytes = make_pattern(700'000);
    std::string received_data(bytes.size(), '\0');
    const auto written = asio::async_write(first, asio::buffer(bytes), as_pending);
    wait_for_result(asio::async_read(second, asio::buffer(received_data), as_pending));
    wait_for_result(written);
    EXPECT_TRUE(received_data == bytes);

    const auto closed = first.async_shutdown(as_pending);
    EXPECT_THAT(wait(asio::async_read(second, asio::buffer(received_data), as_pending)), Is(asio::error::eof));
    EXPECT_THAT(wait(second.async_shutdown(as_pending)), Is(success));
    EXPECT_THAT(wait(closed), Is(success));
  }

  ssl::stream<stream> client{std::move(connection.client), keys.client};
  ssl::stream<stream> server{std::move(connection.server), keys.server};
};

TEST_F(Tls, TransfersDataAndClientCloses) { transfer_and_close(client, server); }
TEST_F(Tls, TransfersDataAndServerCloses) { transfer_and_close(server, client); }

TEST_F(Tls, DetectsMissingCloseNotify) {
  server.lowest_layer().close();
  std::string receive_buffer(1, '\0');
  EXPECT_THAT(wait(asio::async_read(client, asio::buffer(receive_buffer), as_pending)),
              Is(ssl::error::stream_truncated));
}

TEST_F(Layers, CurlUsesHttpsThroughBridge) {
#ifndef WEFT_HAS_SAMPLES
  GTEST_SKIP() << "requires weft-bridge, and WEFT_BUILD_SAMPLES is off";
#else
  stream_listener listener(fabric, get_ephemeral_address());
  process bridge({std::string(WEFT_PROGRAM_DIRECTORY) + "/weft-bridge", "--provider", get_test_provider(),
                  "tcp:127.0.0.1:0", "weft:" + listener.local_address().to_string()});
  const std::string banner = bridge.read_line();
  const std::string url = "https://127.0.0.1" + banner.substr(banner.rfind(':')) + "/";
  const std::string body = make_pattern(300'000);
  const temporary_directory directory;
  process curl(
      make_curl_command({"--cacert", keys.certificate, "--data-binary", "@" + directory.write("body", body),  //
                         "--write-out", "%{num_connects} ", url + "one", url + "two"}));

  ssl::stream<beast_stream> tls_stream(wait_for_result(listener.async_accept(as_pending)), keys.server);
  beast::get_lowest_layer(tls_stream).expires_after(process::default_timeout);
  wait_for_result(tls_stream.async_handshake(ssl::stream_base::server, as_pending));
  beast::flat_buffer buffer;
  for (int count = 0; count < 2; ++count) {
    http::request<http::string_body> request;
    wait_for_result(http::async_read(tls_stream, buffer, request, as_pending));
    EXPECT_TRUE(request.body() == body);
    http::response<http::string_body> response(http::status::ok, 11, std::string(request.target()) + ' ');
    response.prepare_payload();
    wait_for_result(http::async_write(tls_stream, response, as_pending));
  }
  http::request<http::string_body> extra_request;
  EXPECT_THAT(wait(http::async_read(tls_stream, buffer, extra_request, as_pending)), Is(http::error::end_of_stream));
  EXPECT_EQ(run_blocking([&] { return curl.wait(); }).out, "/one 1 /two 0 ");
#endif
}

template <class Transport>
class WebSocket : public Layers {
 protected:
  using web_socket = websocket::stream<Transport, false>;  // No compression: it only adds compile time.
  static constexpr bool is_plain = std::is_same_v<Transport, stream>;

  WebSocket() {
    if constexpr (!is_plain) perform_handshake(client.next_layer(), server.next_layer());
    const auto accepted = server.async_accept(as_pending);
    wait_for_result(client.async_handshake("localhost", "/", as_pending));
    wait_for_result(accepted);
  }

  static web_socket make_websocket(stream& socket, [[maybe_unused]] ssl::context& tls) {
    if constexpr (is_plain) {
      return web_socket(std::move(socket));
    } else {
      return web_socket(std::move(socket), tls);
    }
  }

  static bool is_connected(web_socket& socket) { return beast::get_lowest_layer(socket).lowest_layer().is_open(); }

  void transfer_and_close(web_socket& first, web_socket& second) {
    first.binary(true);
    for (const std::size_t size : {0U, 5U, 700'000U}) {
      const std::string message = make_pattern(size);
      const auto written = first.async_write(asio::buffer(message), as_pending);
      wait_for_result(second.async_read(buffer, as_pending));
      wait_for_result(written);
      EXPECT_TRUE(to_text(buffer.data()) == message);
      buffer.clear();
    }
    const auto closed = first.async_close(websocket::close_code::going_away, as_pending);
    EXPECT_THAT(wait(second.async_read(buffer, as_pending)), Is(websocket::error::closed));
    EXPECT_THAT(wait(closed), Is(success));
    EXPECT_EQ(second.reason().code, websocket::close_code::going_away);
    if (is_plain) {  // Over TLS, Beast does not close the transport.
      EXPECT_FALSE(is_connected(first) || is_connected(second));
    }
  }

  beast::flat_buffer buffer;
  web_socket client = make_websocket(connection.client, keys.client);
  web_socket server = make_websocket(connection.server, keys.server);
};

struct transport_name {
  template <class Transport>
  static std::string GetName(int /*index*/) {  // NOLINT(readability-identifier-naming)
    return std::is_same_v<Transport, stream> ? "plain" : "tls";
  }
};

using transports = testing::Types<stream, ssl::stream<beast_stream>>;
TYPED_TEST_SUITE(WebSocket, transports, transport_name);

TYPED_TEST(WebSocket, TransfersMessagesAndClientCloses) { this->transfer_and_close(this->client, this->server); }
TYPED_TEST(WebSocket, TransfersMessagesAndServerCloses) { this->transfer_and_close(this->server, this->client); }

TYPED_TEST(WebSocket, IdleTimeoutClosesStream) {
  this->server.set_option(websocket::stream_base::timeout{1h, 30ms, false});
  EXPECT_THAT(this->wait(this->server.async_read(this->buffer, as_pending)), Is(beast::error::timeout));
  EXPECT_FALSE(this->is_connected(this->server));
}

TEST_F(Layers, BeastStreamTeardownClosesServerFirst) {
  beast_stream client(std::move(connection.client));
  beast_stream server(std::move(connection.server));
  int completed_count = 0;
  const auto on_teardown = [&](error_code ec) {
    EXPECT_THAT(ec, Is(success));
    ++completed_count;
  };
  wait_for_result(server.async_write_some(asio::const_buffer("unread", 6), as_pending));
  async_teardown(beast::role_type::client, client, decltype(on_teardown)(on_teardown));
  run_for(20ms);
  EXPECT_EQ(completed_count, 0);
  async_teardown(beast::role_type::server, server, decltype(on_teardown)(on_teardown));
  run_until([&] { return completed_count == 2; });
  EXPECT_FALSE(client.socket().is_open() || server.socket().is_open());
}

}  // namespace
}  // namespace weft::test
