#include "kv/metrics.hpp"

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/detached.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/core/tcp_stream.hpp>
#include <boost/beast/http.hpp>

#include <chrono>
#include <set>
#include <utility>

#include "common/tcp.hpp"

namespace kv {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::ip::tcp;

struct metrics_server::shared_state {
  static asio::awaitable<void> accept_clients(std::shared_ptr<shared_state> self) {
    const auto executor = self->acceptor.get_executor();
    for (;;) {
      tcp::socket socket = co_await sample::accept_on_tcp(self->acceptor, executor);
      const auto client = std::make_shared<boost::beast::tcp_stream>(std::move(socket));
      self->clients.insert(client);
      asio::co_spawn(executor, serve_request(self, *client),
                     [self, client](auto /*failure*/) { self->clients.erase(client); });
    }
  }

  static asio::awaitable<void> serve_request(std::shared_ptr<shared_state> self, boost::beast::tcp_stream& client) {
    client.expires_after(std::chrono::seconds(10));
    boost::beast::flat_buffer buffer;
    http::request<http::empty_body> request;
    co_await http::async_read(client, buffer, request, asio::deferred);
    if (!self->acceptor.is_open()) co_return;

    const bool is_found = request.method() == http::verb::get && request.target() == "/metrics";
    http::response<http::string_body> response(is_found ? http::status::ok : http::status::not_found, 11);
    response.set(http::field::content_type, std::string(weft::prometheus_content_type));
    response.keep_alive(false);
    response.body() = is_found ? weft::to_prometheus(self->collect_metrics()) : "only GET /metrics is supported\n";
    response.prepare_payload();
    co_await http::async_write(client, response, asio::deferred);
  }

  tcp::acceptor acceptor;
  std::function<weft::prometheus_metrics()> collect_metrics;
  std::set<std::shared_ptr<boost::beast::tcp_stream>> clients{};
};

metrics_server::metrics_server(const asio::any_io_executor& executor, const weft::address& address,
                               std::function<weft::prometheus_metrics()> collect_metrics)
    : state_(std::make_shared<shared_state>(
          shared_state{sample::listen_on_tcp(executor, address), std::move(collect_metrics)})) {
  asio::co_spawn(executor, shared_state::accept_clients(state_), asio::detached);
}

metrics_server::~metrics_server() {
  weft::error_code ignored;
  state_->acceptor.close(ignored);
  for (const auto& client : state_->clients) client->close();
}

weft::address metrics_server::local_address() const { return state_->acceptor.local_endpoint(); }

}  // namespace kv
