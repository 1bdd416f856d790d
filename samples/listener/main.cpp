// An echo server that accepts connections on every NIC port through one listener.

#include <weft/weft.hpp>

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/detached.hpp>

#include <cstddef>
#include <memory>
#include <string>
#include <utility>

#include "common/output.hpp"
#include "common/program.hpp"

namespace asio = boost::asio;

namespace {

struct settings {
  std::string address = "0.0.0.0:12345";
  // On verbs each connection pins this many bytes. 100 connections must fit the default RLIMIT_MEMLOCK of 8 MiB.
  std::size_t max_message_size = 64 << 10;
};

asio::awaitable<void> echo(weft::msg_endpoint peer, std::size_t max_message_size) {
  const std::string name = peer.remote_address().to_string();
  const auto data = std::make_unique_for_overwrite<std::byte[]>(max_message_size);
  try {
    for (;;) {
      const std::size_t size = co_await peer.async_receive(asio::buffer(data.get(), max_message_size));
      co_await peer.async_send(asio::buffer(data.get(), size));
    }
  } catch (const boost::system::system_error& failure) {
    if (failure.code() == asio::error::message_size) {
      sample::print_line(stderr, "dropped {}: its message is longer than --max-message-size ({} bytes)", name,
                         max_message_size);
    } else if (failure.code() != asio::error::eof) {
      sample::print_line(stderr, "lost {}: {}", name, peer.error_text());
    }
  }
}

asio::awaitable<void> serve(weft::fabric fabric, settings options) {
  weft::msg_listener listener(fabric, weft::address::parse(options.address));
  sample::print_line(stdout, "listening on {}", listener.local_address().to_string());
  for (;;) {
    weft::msg_endpoint peer = co_await listener.async_accept();
    sample::print_line(stdout, "accepted {} on {} (provider {}, domain {})", peer.remote_address().to_string(),
                       peer.local_address().to_string(), peer.provider(), peer.domain());
    auto executor = peer.get_executor();
    asio::co_spawn(executor, echo(std::move(peer), options.max_message_size), asio::detached);
  }
}

}  // namespace

int main(int argc, char** argv) {
  settings options;
  sample::program program(sample::program::kind::server, "weft-listener",
                          "Accepts libfabric connections, prints a line for each, and echoes their messages.");
  sample::command& command_line = program.get_command_line();
  command_line
      .add_option("ADDRESS", &options.address,
                  "HOST:PORT; 0.0.0.0 listens on every NIC port, port 0 selects a free port")
      .show_default();
  command_line
      .add_option("--max-message-size", &options.max_message_size,
                  "Maximum message size in bytes; a longer message closes its connection")
      .parse_as_size(1, 1U << 30U)
      .show_default();
  return program.run(argc, argv, [&](weft::fabric fabric) { return serve(std::move(fabric), options); });
}
