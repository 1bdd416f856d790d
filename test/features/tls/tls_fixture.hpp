#pragma once

#include <optional>
#include <utility>

#include "support/channels.hpp"
#include "support/credentials.hpp"

namespace weft::test {

/// A listener and its clients, each on a fabric with its own credentials.
class tls_loop : public test_credentials, public log_capture, public channel_loop {
 public:
  weft::fabric make_fabric(tls_options credentials) {
    fabric_options options = make_options();
    if (provider) options.provider = *provider;
    options.tls = std::move(credentials);
    return weft::fabric(context.get_executor(), options);
  }

  /// Replaces `listener`.
  void listen(tls_options credentials) {
    listener.emplace(make_fabric(std::move(credentials)), provider ? address("127.0.0.1", 0) : get_ephemeral_address());
  }

  connected_pair<channel> connect_client(tls_options credentials, const std::optional<address>& server = {}) {
    channel client(make_fabric(std::move(credentials)));
    const error_code error = wait(client.async_connect(server.value_or(listener->local_address()), as_pending));
    if (error) throw std::runtime_error(client.error_text() + '\n' + log_text);
    return {std::move(client), wait_for_result(listener->async_accept(as_pending))};
  }

  /// Sends `bytes` as a message, puts them and gets them.
  void expect_transfers(connected_pair<channel>& pair, const std::string& bytes) {
    EXPECT_TRUE(send_and_receive(pair.client, pair.server, bytes) == bytes);
    std::string memory(bytes.size(), '\0');
    std::string read_back(bytes.size(), '\0');
    const grant exposed = pair.server.expose(asio::buffer(memory), remote_access::read_write);
    wait_for_result(pair.client.async_put(asio::buffer(bytes), exposed.ticket(), 0, as_pending));
    wait_for_result(pair.client.async_get(asio::buffer(read_back), exposed.ticket(), 0, as_pending));
    EXPECT_TRUE(memory == bytes && read_back == bytes);
  }

  std::optional<std::string> provider;  ///< Replaces the one under test. The listener is then on loopback.
  std::optional<channel_listener> listener;
};

}  // namespace weft::test
