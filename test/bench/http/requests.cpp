#include "http/requests.hpp"

#include <weft/beast.hpp>

#include <boost/asio/as_tuple.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/core/tcp_stream.hpp>
#include <boost/beast/http.hpp>

#include <chrono>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "on_asio/links.hpp"

namespace bench::on_asio {
namespace {

namespace beast = boost::beast;
namespace http = beast::http;

constexpr std::string_view request_text = "GET / HTTP/1.1\r\nHost: bench\r\n\r\n";
constexpr std::size_t requests_per_batch = get_batch_size(small_size);

template <class Stream>
asio::awaitable<void> serve_connection(Stream stream, std::size_t body_size) {
  const std::string body(body_size, 'x');
  beast::flat_buffer buffer;
  for (;;) {
    http::request<http::empty_body> request;
    stream.expires_after(std::chrono::seconds(30));
    co_await http::async_read(stream, buffer, request, asio::deferred);
    http::response<http::span_body<const char>> response(http::status::ok, request.version());
    response.body() = {body.data(), body.size()};
    response.prepare_payload();
    co_await http::async_write(stream, response, asio::deferred);
  }
}

template <class Connections, class Stream>
asio::awaitable<void> accept_connections(environment env) {
  auto listener = Connections::listen(env);
  for (;;) env.spawn(serve_connection(Stream(co_await Connections::accept(env, listener)), env.run.size()));
}

template <class Socket>
asio::awaitable<void> send_requests(Socket& server, std::size_t body_size, std::size_t& running_count,
                                    asio::steady_timer& completion_timer) {
  const std::string header = "HTTP/1.1 200 OK\r\nContent-Length: " + std::to_string(body_size) + "\r\n\r\n";
  std::string response(header.size() + body_size, '\0');
  for (std::size_t count = 0; count < requests_per_batch; ++count) {
    co_await asio::async_write(server, asio::buffer(request_text), asio::deferred);
    co_await asio::async_read(server, asio::buffer(response), asio::deferred);
    if (!response.starts_with(header) || !response.ends_with('x')) throw std::runtime_error("wrong response");
  }
  if (--running_count == 0) completion_timer.cancel();
}

template <class Connections>
asio::awaitable<void> generate_load(environment env, std::size_t connections) {
  const std::uint64_t port = env.run.receive_value();
  std::vector<typename Connections::socket> sockets;
  while (sockets.size() < connections) sockets.push_back(co_await Connections::connect(env, port));
  asio::steady_timer completion_timer(env.context, asio::steady_timer::time_point::max());
  while (env.run.next_batch(connections * requests_per_batch)) {
    std::size_t running_count = connections;
    for (auto& server : sockets) env.spawn(send_requests(server, env.run.size(), running_count, completion_timer));
    co_await completion_timer.async_wait(asio::as_tuple(asio::deferred));
  }
}

template <class Connections, class Stream>
implementation make_http_implementation(const configuration& config, std::size_t connections) {
  return make_implementation(config, accept_connections<Connections, Stream>,
                             [=](environment env) { return generate_load<Connections>(env, connections); });
}

}  // namespace

implementation http_requests(const configuration& config, std::size_t connections) {
  if (config.transport_type == transport::stream)
    return make_http_implementation<stream_connections, weft::beast_stream>(config, connections);
  return make_http_implementation<tcp_connections, beast::tcp_stream>(config, connections);
}

}  // namespace bench::on_asio
