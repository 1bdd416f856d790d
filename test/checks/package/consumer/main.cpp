// Sends a message to itself over the tcp provider, and prints what arrived.

#include <weft/weft.hpp>

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/io_context.hpp>

#include <exception>
#include <iostream>
#include <string>
#include <string_view>
#include <utility>

namespace asio = boost::asio;

namespace {

asio::awaitable<void> receive(weft::msg_listener listener) {
  weft::msg_endpoint peer = co_await listener.async_accept();
  std::string text(64, '\0');
  text.resize(co_await peer.async_receive(asio::buffer(text)));
  std::cout << text << '\n';
}

asio::awaitable<void> send(weft::fabric fabric, weft::address server) {
  weft::msg_endpoint connection(fabric);
  co_await connection.async_connect(server);
  co_await connection.async_send(asio::buffer(std::string_view("carried by weft")));
  co_await connection.async_shutdown();
}

void rethrow(std::exception_ptr failure) {
  if (failure) std::rethrow_exception(std::move(failure));
}

}  // namespace

int main() {
  asio::io_context context;
  weft::fabric_options options;
  options.provider = "tcp";
  const weft::fabric fabric(context.get_executor(), options);
  weft::msg_listener listener(fabric, weft::address("127.0.0.1", 0));
  asio::co_spawn(context, send(fabric, listener.local_address()), rethrow);
  asio::co_spawn(context, receive(std::move(listener)), rethrow);
  context.run();
}
