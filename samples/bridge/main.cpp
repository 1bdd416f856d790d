// Forwards TCP connections to a weft stream, or weft streams to a TCP server.

#include <weft/weft.hpp>

#include <boost/algorithm/string/predicate.hpp>
#include <boost/asio/co_spawn.hpp>
#include <boost/asio/connect.hpp>
#include <boost/asio/detached.hpp>
#include <boost/asio/write.hpp>

#include <chrono>
#include <cstddef>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "common/output.hpp"
#include "common/program.hpp"
#include "common/tcp.hpp"

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;
using sample::no_throw;

namespace {

constexpr std::size_t buffer_size = 128 << 10;

struct settings {
  std::string listen_address;
  std::string server_address;
  unsigned timeout_seconds = 10;
};

struct destination {
  weft::address server;
  std::chrono::seconds timeout;
};

/// The TCP socket and the weft stream of one forwarded connection.
struct connection_pair {
  /// Resets both, so that neither peer mistakes truncated data for a complete transfer.
  void abort() {
    error_code ignored;
    socket.set_option(tcp::socket::linger(true, 0), ignored);
    socket.close(ignored);
    stream.abort();
  }

  tcp::socket socket;
  weft::stream stream;
};

/// Copies one direction. Each read waits for the previous write, so a slow reader applies backpressure to the writer.
template <class From, class To>
asio::awaitable<void> copy_stream(std::shared_ptr<connection_pair> pair, From& source, To& sink) {
  const auto data = std::make_unique_for_overwrite<std::byte[]>(buffer_size);
  for (;;) {
    auto [ec, size] = co_await source.async_read_some(asio::buffer(data.get(), buffer_size), no_throw);
    if (ec == asio::error::eof) {
      sink.shutdown(To::shutdown_send, ec);  // An error is reported by the opposite direction.
      co_return;
    }
    if (!ec) std::tie(ec, size) = co_await asio::async_write(sink, asio::buffer(data.get(), size), no_throw);
    // The reader closed gracefully. The opposite direction may still have data to deliver.
    if (ec == asio::error::broken_pipe) co_return;
    if (ec) co_return pair->abort();
  }
}

void start_forwarding(const std::shared_ptr<connection_pair>& pair) {
  asio::co_spawn(pair->socket.get_executor(), copy_stream(pair, pair->socket, pair->stream), asio::detached);
  asio::co_spawn(pair->socket.get_executor(), copy_stream(pair, pair->stream, pair->socket), asio::detached);
}

void abort_unreachable(connection_pair& pair, const destination& target, std::string_view reason) {
  sample::print_line(stderr, "cannot reach {}: {}", target.server.to_string(), reason);
  pair.abort();
}

asio::awaitable<void> connect_over_fabric(std::shared_ptr<connection_pair> pair, destination target) {
  const auto [ec] = co_await pair->stream.async_connect(target.server, weft::with_timeout(target.timeout, no_throw));
  const std::string detail = pair->stream.error_text();
  ec ? abort_unreachable(*pair, target, detail.empty() ? ec.message() : detail) : start_forwarding(pair);
}

asio::awaitable<void> connect_over_tcp(std::shared_ptr<connection_pair> pair, destination target) {
  try {
    tcp::resolver resolver(pair->socket.get_executor());
    const std::string port = std::to_string(target.server.port());
    const auto endpoints = co_await resolver.async_resolve(target.server.host(), port, asio::deferred);
    co_await asio::async_connect(pair->socket, endpoints, weft::with_timeout(target.timeout, asio::use_awaitable));
    pair->socket.set_option(tcp::no_delay(true));
    start_forwarding(pair);
  } catch (const boost::system::system_error& failure) {
    abort_unreachable(*pair, target, failure.code().message());
  }
}

asio::awaitable<void> forward_tcp_to_fabric(weft::fabric fabric, weft::address listen_address, destination target) {
  tcp::acceptor acceptor = sample::listen_on_tcp(fabric.get_executor(), listen_address);
  sample::print_line(stdout, "listening on tcp:{}", weft::address(acceptor.local_endpoint()).to_string());
  for (;;) {
    tcp::socket client = co_await sample::accept_on_tcp(acceptor, fabric.get_executor());
    auto pair = std::make_shared<connection_pair>(connection_pair{std::move(client), weft::stream(fabric)});
    asio::co_spawn(fabric.get_executor(), connect_over_fabric(std::move(pair), target), asio::detached);
  }
}

asio::awaitable<void> forward_fabric_to_tcp(weft::fabric fabric, weft::address listen_address, destination target) {
  weft::stream_listener listener(fabric, listen_address);
  sample::print_line(stdout, "listening on weft:{}", listener.local_address().to_string());
  for (;;) {
    weft::stream client = co_await listener.async_accept();
    auto pair =
        std::make_shared<connection_pair>(connection_pair{tcp::socket(fabric.get_executor()), std::move(client)});
    asio::co_spawn(fabric.get_executor(), connect_over_tcp(std::move(pair), target), asio::detached);
  }
}

asio::awaitable<void> run_bridge(weft::fabric fabric, const settings& options) {
  using boost::algorithm::istarts_with;
  const bool from_tcp = istarts_with(options.listen_address, "tcp:") && istarts_with(options.server_address, "weft:");
  if (!from_tcp && !(istarts_with(options.listen_address, "weft:") && istarts_with(options.server_address, "tcp:"))) {
    throw sample::usage_error("one of FROM and TO must be tcp:HOST:PORT, and the other weft:HOST:PORT");
  }
  const auto parse_address = [](std::string_view text) {
    text.remove_prefix(text.find(':') + 1);
    return weft::address::parse(text.starts_with("//") ? text.substr(2) : text);
  };
  const destination target{parse_address(options.server_address), std::chrono::seconds(options.timeout_seconds)};
  return (from_tcp ? forward_tcp_to_fabric : forward_fabric_to_tcp)(std::move(fabric),
                                                                    parse_address(options.listen_address), target);
}

}  // namespace

int main(int argc, char** argv) {
  settings options;
  sample::program program(sample::program::kind::server, "weft-bridge",
                          "Forwards TCP connections to a weft stream, or weft streams to a TCP server.");
  sample::command& command_line = program.get_command_line();
  command_line.add_option("FROM", &options.listen_address, "Address to listen on: tcp:HOST:PORT or weft:HOST:PORT")
      .require();
  command_line.add_option("TO", &options.server_address, "Server address, with the other prefix").require();
  command_line.add_option("--timeout", &options.timeout_seconds, "Connect timeout in seconds")
      .check_range(1, 86400)
      .show_default();
  program.get_fabric_options().log = sample::log_to_stderr;
  return program.run(argc, argv, [&](weft::fabric fabric) { return run_bridge(std::move(fabric), options); });
}
