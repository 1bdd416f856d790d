#include "shared_memory_check.hpp"

#include <weft/weft.hpp>

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/detached.hpp>
#include <boost/asio/io_context.hpp>

#include <chrono>
#include <exception>
#include <vector>

#include "common/output.hpp"

namespace asio = boost::asio;
using namespace std::chrono_literals;

namespace doctor {
namespace {

asio::awaitable<void> send_large_message(weft::fabric fabric, const std::vector<char>& message) {
  weft::channel_listener listener(fabric, weft::address("127.0.0.1", 0));
  weft::channel client(fabric);
  co_await client.async_connect(listener.local_address(), weft::with_timeout(10s));
  weft::channel server = co_await listener.async_accept(weft::with_timeout(10s));
  client.async_send(asio::buffer(message), asio::detached);
  co_await server.async_receive(weft::with_timeout(10s));
}

}  // namespace

shared_memory_check check_shared_memory() try {
  const std::vector<char> message(weft::channel_options().receive_window + 1);
  asio::io_context context(1);
  const weft::fabric fabric(context.get_executor(), {.provider = "shm", .interfaces = {"127.0.0.1"}});
  asio::co_spawn(context, send_large_message(fabric, message), [](std::exception_ptr error) {
    if (error) std::rethrow_exception(error);
  });
  context.run();
  return {.works = true, .reason = {}};
} catch (const std::exception& failure) {
  return {.reason = sample::get_error_message(failure)};
}

}  // namespace doctor
