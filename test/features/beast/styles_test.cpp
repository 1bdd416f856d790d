// The styles of Beast's own examples, which must port by renaming types.

#include <weft/beast.hpp>

#include <boost/beast/core.hpp>
#include <boost/beast/http.hpp>
#include <boost/beast/websocket.hpp>

#include <string>
#include <vector>

#include "support/fixture.hpp"

namespace weft::test {
namespace {

namespace beast = boost::beast;
namespace http = beast::http;
namespace websocket = beast::websocket;
using asio::ip::tcp;

using awaiting_executor = asio::use_awaitable_t<>::executor_with_default<asio::any_io_executor>;
using awaiting_stream = beast_stream::rebind_executor<awaiting_executor>::other;

template <class Transport>
using websocket_stream = websocket::stream<Transport, false>;  // No compression: it only adds compile time.

tcp::resolver::results_type make_resolver_results(const std::vector<tcp::endpoint>& endpoints) {
  return tcp::resolver::results_type::create(endpoints.begin(), endpoints.end(), "", "");
}

class BeastStyles : public testing::Test, public loop {
 protected:
  static tcp::endpoint make_server_endpoint(std::uint16_t port) {
    return {asio::ip::make_address(get_server_host()), port};
  }
  [[nodiscard]] tcp::endpoint get_listen_endpoint() const {
    return make_server_endpoint(listener.local_address().port());
  }

  stream_listener listener{context.get_executor(), make_server_endpoint(0)};
};

asio::awaitable<void> serve_one_request(stream_listener listener) {
  auto acceptor = asio::use_awaitable_t<>::as_default_on(std::move(listener));
  awaiting_stream client(co_await acceptor.async_accept());
  beast::flat_buffer buffer;
  http::request<http::string_body> request;
  co_await http::async_read(client, buffer, request);
  http::response<http::string_body> response(http::status::ok, 11, std::string(request.target()));
  response.prepare_payload();
  co_await http::async_write(client, response);
  client.socket().shutdown(tcp::socket::shutdown_send);
}

asio::awaitable<std::string> fetch_body(tcp::endpoint server) {
  const auto executor = co_await asio::this_coro::executor;
  auto resolver = asio::use_awaitable_t<>::as_default_on(tcp::resolver(executor));
  auto connection = asio::use_awaitable_t<>::as_default_on(beast_stream(executor));
  const std::string host = server.address().to_string();
  const std::string port = std::to_string(server.port());
  const auto endpoints = co_await resolver.async_resolve(host, port);
  connection.expires_after(30s);
  co_await connection.async_connect(endpoints);
  const http::request<http::empty_body> request(http::verb::get, "/target", 11);
  co_await http::async_write(connection, request);
  beast::flat_buffer buffer;
  http::response<http::string_body> response;
  co_await http::async_read(connection, buffer, response);
  co_return response.body();
}

TEST_F(BeastStyles, CoroutinesWithDefaultToken) {
  const tcp::endpoint server = get_listen_endpoint();
  asio::co_spawn(context, serve_one_request(std::move(listener)), asio::detached);
  EXPECT_EQ(run(fetch_body(server)), "/target");
}

TEST_F(BeastStyles, WebSocketClientOnStrandTriesEachEndpointAndReportsConnectedOne) {
  websocket_stream<awaiting_stream> client(asio::make_strand(context));
  tcp::endpoint connected_endpoint;
  beast::get_lowest_layer(client).async_connect(
      make_resolver_results({make_server_endpoint(reserve_unused_port()), get_listen_endpoint()}),
      [&](error_code ec, const tcp::endpoint& endpoint) {
        EXPECT_THAT(ec, Is(success));
        connected_endpoint = endpoint;
      });
  websocket_stream<beast_stream> server(wait_for_result(listener.async_accept(as_pending)));
  run_until([&] { return connected_endpoint == get_listen_endpoint(); });
  EXPECT_EQ(client.next_layer().socket().get_fabric(), listener.get_fabric());

  const auto accepted = server.async_accept(as_pending);
  wait_for_result(client.async_handshake("server", "/", as_pending));
  wait_for_result(accepted);
  beast::flat_buffer buffer;
  const auto read = server.async_read(buffer, as_pending);
  wait_for_result(client.async_close(websocket::close_code::normal, as_pending));
  EXPECT_THAT(wait(read), Is(websocket::error::closed));
}

TEST_F(BeastStyles, ConnectReportsLastErrorWhenAllEndpointsFail) {
  beast_stream client(context);
  EXPECT_THAT(wait(client.async_connect(tcp::resolver::results_type(), as_pending)), Is(asio::error::not_found));
  EXPECT_THAT(
      wait(client.async_connect(make_resolver_results({make_server_endpoint(reserve_unused_port())}), as_pending)),
      Is(asio::error::connection_refused));

  const auto cancelled = client.async_connect(
      make_resolver_results({make_server_endpoint(reserve_unused_port()), get_listen_endpoint()}), as_pending);
  cancelled.cancel(asio::cancellation_type::terminal);
  EXPECT_THAT(wait(cancelled), Is(asio::error::operation_aborted));
}

template <class Argument>
constexpr bool can_receive_into = requires(channel peer, Argument argument) { peer.async_receive(argument); };
static_assert(can_receive_into<asio::mutable_buffer> && !can_receive_into<std::string> &&
              !can_receive_into<std::vector<char>>);

}  // namespace
}  // namespace weft::test
