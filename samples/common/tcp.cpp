#include "common/tcp.hpp"

#include <boost/asio/steady_timer.hpp>

#include <chrono>
#include <stdexcept>
#include <string>
#include <utility>

#include "common/output.hpp"

namespace sample {

tcp::acceptor listen_on_tcp(const asio::any_io_executor& executor, const weft::address& address) {
  try {
    const auto endpoints =
        tcp::resolver(executor).resolve(address.host(), std::to_string(address.port()), tcp::resolver::passive);
    return {executor, endpoints.begin()->endpoint()};
  } catch (const boost::system::system_error& failure) {
    throw std::runtime_error(format_text("cannot listen on TCP {}: {}", address.to_string(), failure.code().message()));
  }
}

asio::awaitable<tcp::socket> accept_on_tcp(tcp::acceptor& acceptor, asio::any_io_executor executor) {
  for (;;) {
    auto [ec, socket] = co_await acceptor.async_accept(executor, no_throw);
    if (!ec) {
      socket.set_option(tcp::no_delay(true), ec);  // The first read reports any error.
      co_return std::move(socket);
    }
    if (!acceptor.is_open()) throw boost::system::system_error(ec);
    print_line(stderr, "cannot accept on TCP: {}", ec.message());
    asio::steady_timer retry_timer(executor, std::chrono::milliseconds(100));
    co_await retry_timer.async_wait(asio::deferred);
  }
}

}  // namespace sample
