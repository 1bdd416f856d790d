#include <weft/weft.hpp>

#include <boost/asio.hpp>

#include <iostream>

namespace asio = boost::asio;

asio::awaitable<void> echo(weft::channel peer) {
  for (;;) {
    weft::message request = co_await peer.async_receive();  // Throws when the peer disconnects.
    co_await peer.async_send(request.buffer());
  }
}

asio::awaitable<void> serve(weft::fabric fabric, weft::address address) {
  weft::channel_listener listener(fabric, address);
  std::cout << "listening on " << listener.local_address().to_string() << '\n' << std::flush;
  for (;;) {
    weft::channel peer = co_await listener.async_accept();
    asio::co_spawn(fabric.get_executor(), echo(std::move(peer)), asio::detached);
  }
}

asio::awaitable<void> send_request(weft::fabric fabric, weft::address server, std::string text) {
  weft::channel peer(fabric);
  co_await peer.async_connect(server);
  co_await peer.async_send(asio::buffer(text));
  const weft::message reply = co_await peer.async_receive();
  std::cout << weft::printable(reply.text()) << '\n';
}

int main(int argc, char** argv) try {
  if (argc < 2 || argc > 3 || argv[1][0] == '-') {
    std::cerr << "usage: weft-echo HOST:PORT (server), or weft-echo HOST:PORT TEXT (client)\n";
    return 1;
  }
  asio::io_context context;
  const weft::fabric fabric(context.get_executor());  // Shared memory, RDMA or TCP: the best available.
  const auto address = weft::address::parse(argv[1]);
  asio::co_spawn(context, argc == 2 ? serve(fabric, address) : send_request(fabric, address, argv[2]),
                 [](auto failure) {
                   if (failure) std::rethrow_exception(failure);
                 });
  context.run();
} catch (const weft::setup_error& failure) {
  std::cerr << failure.what() << '\n';  // The cause and the suggested fix.
  return 1;
} catch (const boost::system::system_error& failure) {
  std::cerr << failure.code().message() << '\n';
  return 1;
}
