// The line-based TCP control connection between a client thread and the server. There is one per size:
//
//   client                    server
//   a plan               ->
//                        <-   an address, for each connection
//                        <-   a ticket, for each connection, if the test is of puts or gets
//   "start"              ->   (after the warm-up)
//   "stop"               ->
//                        <-   the server's CPU usage, in percent of one core
//
// Instead of any line, the server may send "error: TEXT" and close the connection.

#pragma once

#include <weft/printable.hpp>
#include <weft/with_timeout.hpp>

#include <boost/asio/as_tuple.hpp>
#include <boost/asio/awaitable.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/read_until.hpp>
#include <boost/asio/write.hpp>

#include <netinet/tcp.h>

#include <chrono>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "common/output.hpp"

namespace perf {

namespace asio = boost::asio;

inline constexpr std::chrono::seconds setup_timeout(30);

/// The completion token for a setup operation.
inline auto make_timeout_token() { return weft::with_timeout(setup_timeout); }

class control_connection {
 public:
  static constexpr std::string_view error_prefix = "error: ";

  struct peer_closed : std::runtime_error {
    peer_closed() : std::runtime_error("the peer closed the control connection") {}
  };

  explicit control_connection(asio::ip::tcp::socket socket) : socket_(std::move(socket)) {}

  /// The connection is idle during a run, so TCP keepalive must detect a dead host.
  void set_socket_options() {
    socket_.set_option(asio::ip::tcp::no_delay(true));
    socket_.set_option(asio::socket_base::keep_alive(true));
    const int seconds = 10;
    for (const int option : {TCP_KEEPIDLE, TCP_KEEPINTVL}) {
      ::setsockopt(socket_.native_handle(), IPPROTO_TCP, option, &seconds, sizeof seconds);
    }
  }

  [[nodiscard]] std::string get_local_host() const { return socket_.local_endpoint().address().to_string(); }

  asio::awaitable<void> send_line(std::string line) {
    line += '\n';
    co_await asio::async_write(socket_, asio::buffer(line), asio::deferred);
  }

  asio::awaitable<std::string> receive_line(std::chrono::seconds timeout = setup_timeout) {
    const auto [ec, size] =
        co_await asio::async_read_until(socket_, asio::dynamic_buffer(receive_buffer_, max_line_size), '\n',
                                        weft::with_timeout(timeout, asio::as_tuple(asio::deferred)));
    if (ec == asio::error::timed_out) {
      throw std::runtime_error(sample::format_text("no response from the peer within {} s", timeout.count()));
    }
    if (ec == asio::error::eof || ec == asio::error::connection_reset) throw peer_closed();
    if (ec == asio::error::not_found) {
      throw std::runtime_error(
          sample::format_text("the peer is not weft-perf: its line exceeds {} bytes", max_line_size));
    }
    if (ec) throw boost::system::system_error(ec);
    std::string line = receive_buffer_.substr(0, size - 1);
    receive_buffer_.erase(0, size);
    if (line.starts_with(error_prefix)) {
      throw std::runtime_error("server error: " + weft::printable(line.substr(error_prefix.size())));
    }
    co_return line;
  }

  /// Throws unless the next line is `expected`. Has no timeout, since a run may take any time.
  asio::awaitable<void> expect_line(std::string_view expected) {
    const std::string line = co_await receive_line(std::chrono::seconds::max());
    if (line != expected) throw std::runtime_error("the peer is not weft-perf: " + weft::printable(line));
  }

 private:
  static constexpr std::size_t max_line_size = 4096;

  asio::ip::tcp::socket socket_;
  std::string receive_buffer_;
};

}  // namespace perf
