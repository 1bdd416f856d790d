// Calls itself over the tcp provider, and prints the reply.

#include <weft/rpc.hpp>

#include <boost/asio/detached.hpp>
#include <boost/asio/io_context.hpp>

#include <iostream>
#include <string>

namespace {

struct words {
  std::string text;
};

constexpr weft::rpc::method<words(words)> sign{"sign"};

}  // namespace

int main() {
  boost::asio::io_context context;
  const weft::fabric fabric(context.get_executor(), {.provider = "tcp"});
  weft::rpc::server server(fabric, weft::address("127.0.0.1", 0));
  server.handle(sign, [](weft::rpc::call& /*call*/, const words& in) { return words{in.text + " by weft"}; });
  server.async_run(boost::asio::detached);

  weft::rpc::client client(fabric, server.local_address());
  const words request{"carried"};
  client.async_call(sign, request, [&](weft::error_code ec, const words& reply) {
    std::cout << (ec ? ec.message() : reply.text) << '\n';
    server.close();
  });
  context.run();
}
