// A third party on the network, on TCP over loopback whatever provider is under test.

#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "support/network.hpp"
#include "tls_fixture.hpp"

namespace weft::test {

/// Forwards TCP connections, and records each read from a client.
class recording_relay {
 public:
  /// With a `server_namespace`, both sides see the addresses of a direct connection, as through a router.
  recording_relay(asio::io_context& context, const address& server, const network_namespace* server_namespace = nullptr)
      : acceptor_(context, {asio::ip::address_v4::loopback(), server_namespace ? server.port() : std::uint16_t{0}}),
        server_port_(server.port()),
        server_namespace_(server_namespace) {
    asio::co_spawn(context, accept_clients(), asio::detached);
  }

  [[nodiscard]] address get_address() const { return {"127.0.0.1", acceptor_.local_endpoint().port()}; }

  std::deque<std::vector<std::string>> recordings;  ///< One for each connection.
  std::function<void(std::string&)> modify_bytes = [](std::string& /*bytes*/) {};
  bool forwards_disconnection = true;
  std::vector<std::shared_ptr<asio::ip::tcp::socket>> server_sockets;

 private:
  using socket_ptr = std::shared_ptr<asio::ip::tcp::socket>;

  awaitable<void> accept_clients() {
    for (;;) {
      const auto client = std::make_shared<asio::ip::tcp::socket>(co_await acceptor_.async_accept(asio::deferred));
      const auto server = std::make_shared<asio::ip::tcp::socket>(acceptor_.get_executor());
      if (server_namespace_) {
        const auto guard = server_namespace_->enter();
        server->open(asio::ip::tcp::v4());
        server->bind(client->remote_endpoint());
      }
      server_sockets.push_back(server);
      server->connect({asio::ip::address_v4::loopback(), server_port_});
      for (const socket_ptr& socket : {client, server}) socket->set_option(asio::ip::tcp::no_delay(true));
      asio::co_spawn(acceptor_.get_executor(), forward_bytes(client, server, &recordings.emplace_back()),
                     asio::detached);
      asio::co_spawn(acceptor_.get_executor(), forward_bytes(server, client, nullptr), asio::detached);
    }
  }

  awaitable<void> forward_bytes(socket_ptr source, socket_ptr destination, std::vector<std::string>* recording) {
    for (;;) {
      std::string bytes(65'536, '\0');
      const auto [error, size] = co_await source->async_read_some(asio::buffer(bytes), as_tuple_awaitable);
      if (error) break;
      bytes.resize(size);
      if (recording) modify_bytes(recording->emplace_back(bytes));
      co_await asio::async_write(*destination, asio::buffer(recording ? recording->back() : bytes), asio::deferred);
    }
    if (forwards_disconnection) destination->close();
  }

  asio::ip::tcp::acceptor acceptor_;
  std::uint16_t server_port_;
  const network_namespace* server_namespace_;
};

class TlsWire : public testing::Test, public tls_loop {
 protected:
  TlsWire() { provider = "tcp"; }

  /// The request and the first TLS packet of a client with `credentials`.
  std::vector<std::string> record_handshake(const tls_options& credentials) {
    relay.emplace(context, listener->local_address());
    channel client(make_fabric(credentials));
    wait(client.async_connect(relay->get_address(), as_pending));
    return relay->recordings.front();
  }

  /// Connects from `source_host` to the listener, and sends `bytes`.
  asio::ip::tcp::socket send_from(const char* source_host, const std::string& bytes) {
    asio::ip::tcp::socket socket(context, {asio::ip::make_address(source_host), 0});
    socket.connect({asio::ip::address_v4::loopback(), listener->local_address().port()});
    asio::write(socket, asio::buffer(bytes));
    return socket;
  }

  std::optional<recording_relay> relay;
};

}  // namespace weft::test
