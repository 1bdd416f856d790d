// A client for weft-listener: connects, sends one message and prints the echo.

#include <weft/printable.hpp>
#include <weft/weft.hpp>

#include <chrono>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "common/address.hpp"
#include "common/output.hpp"
#include "common/program.hpp"

namespace asio = boost::asio;

namespace {

// The prefix of a channel's handshake, and therefore of its rejection. See docs/protocol.md.
constexpr std::string_view channel_magic = "weft";

struct settings {
  std::string host;
  std::string port;
  std::string source;
  std::string message = "hello";
  double timeout_seconds = 10;
  bool verbose = false;
};

weft::address get_server_address(const settings& options) {
  if (options.port.empty()) return weft::address::parse(options.host);
  const std::string host = weft::address(options.host, 0).host();
  return weft::address::parse((host.contains(':') ? '[' + host + ']' : host) + ':' + options.port);
}

std::string describe_error(boost::system::error_code error, const weft::msg_endpoint& connection,
                           const settings& options) {
  if (error == asio::error::timed_out) {
    return sample::format_text(
        "no response within {} s; check that the listener is running and reachable, or raise --timeout",
        options.timeout_seconds);
  }
  if (error == asio::error::eof || error == asio::error::connection_reset) {
    return "it closed the connection; the message may be longer than its --max-message-size";
  }
  const asio::const_buffer rejection = connection.private_data();
  if (std::string_view(static_cast<const char*>(rejection.data()), rejection.size()).starts_with(channel_magic)) {
    return "it listens for channels, streams or calls; weft-connect needs a msg_listener, such as weft-listener";
  }
  return connection.error_text().empty() ? error.message() : connection.error_text();
}

asio::awaitable<void> send_and_print_echo(weft::fabric fabric, settings options) {
  const weft::address server = get_server_address(options);
  const auto timeout =
      std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(options.timeout_seconds));
  weft::msg_endpoint connection(fabric);
  if (!options.source.empty()) connection.bind(sample::parse_with_optional_port(options.source));

  std::string reply(options.message.size(), '\0');
  std::string_view error_prefix = "cannot connect to";
  try {
    if (options.verbose) sample::print_line(stderr, "connecting to {}", server.to_string());
    co_await connection.async_connect(server, weft::with_timeout(timeout));
    if (options.verbose) {
      sample::print_line(stderr, "connected from {} (provider {}, domain {})", connection.local_address().to_string(),
                         connection.provider(), connection.domain());
    }
    error_prefix = "no echo from";
    co_await connection.async_send(asio::buffer(options.message), weft::with_timeout(timeout));
    reply.resize(co_await connection.async_receive(asio::buffer(reply), weft::with_timeout(timeout)));
  } catch (const boost::system::system_error& failure) {
    throw std::runtime_error(sample::format_text("{} {}: {}", error_prefix, server.to_string(),
                                                 describe_error(failure.code(), connection, options)));
  }
  // The reply is untrusted, so escape terminal control characters.
  sample::print_line(stdout, "{}", weft::printable(reply));
}

}  // namespace

int main(int argc, char** argv) {
  settings options;
  sample::program program(sample::program::kind::client, "weft-connect",
                          "Connects to weft-listener, sends a message and prints the echo.");
  sample::command& command_line = program.get_command_line();
  command_line.add_option("HOST", &options.host, "The listener's host, or HOST:PORT").require();
  command_line.add_option("PORT", &options.port, "The listener's port");
  command_line.add_option("-m,--message", &options.message, "Message to send").show_default();
  command_line.add_option("--from", &options.source, "Local IP address to connect from; selects the NIC port");
  command_line
      .add_option("--timeout", &options.timeout_seconds, "Timeout in seconds for each of connect, send and receive")
      .check_real_range(0.001, 86400.0)
      .show_default();
  command_line.add_flag("-v,--verbose", &options.verbose, "Print the connection's addresses and provider on stderr");
  return program.run(argc, argv, [&](weft::fabric fabric) { return send_and_print_echo(std::move(fabric), options); });
}
