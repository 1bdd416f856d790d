// The exchange on one msg_endpoint, channel or stream connection:
//
//   client                          server
//   exchange_header            ->
//   messages                   ->   echoes each message
//                              <-   ticket
//   put, get, "done"           ->
//                              <-   "okay", if its memory contains the put data
//   close                      ->

#pragma once

#include <weft/weft.hpp>

#include <boost/asio.hpp>

#include <array>
#include <format>
#include <type_traits>
#include <vector>

#include "stress/soak/traffic_generator.hpp"

namespace weft::test::soak {

namespace asio = boost::asio;
using asio::awaitable;

struct exchange_header {
  std::uint64_t seed = 0;
  std::uint64_t must_succeed = 0;  ///< Neither end is killed and the client does not cancel, so no error is allowed.
};

struct exchange_data {
  static constexpr std::size_t ticket_size = 256;

  explicit exchange_data(std::uint64_t seed) {
    traffic_generator generator(seed);
    memory = generator.make_message();
    for (auto remaining = generator.next_below(8); remaining > 0; --remaining)
      messages.push_back(generator.make_message());
  }

  std::string memory;
  std::vector<std::string> messages;
};

template <class Socket>
awaitable<void> send_text(Socket& peer, std::string_view text) {
  if constexpr (std::is_same_v<Socket, stream>) {
    co_await asio::async_write(peer, asio::buffer(text), asio::deferred);
  } else {
    co_await peer.async_send(asio::buffer(text));
  }
}

template <class Socket>
awaitable<std::string> receive_text(Socket& peer, std::size_t size) {
  std::string text(size, '\0');
  if constexpr (std::is_same_v<Socket, stream>) {
    co_await asio::async_read(peer, asio::buffer(text), asio::deferred);
  } else {
    text.resize(co_await peer.async_receive(asio::buffer(text)));
  }
  co_return text;
}

template <class Socket>
awaitable<void> expect_text(Socket& peer, std::string_view text, const char* description) {
  expect_same(co_await receive_text(peer, text.size()), text, description);
}

template <class Socket>
awaitable<void> run_client(fabric owner_fabric, address server_address, exchange_header header) {
  const exchange_data expected(header.seed);
  Socket peer(owner_fabric);
  co_await peer.async_connect(server_address);
  co_await send_text(peer, std::string_view(reinterpret_cast<const char*>(&header), sizeof header));
  for (const std::string& message : expected.messages) {
    co_await send_text(peer, message);
    co_await expect_text(peer, message, "echo");
  }

  const std::string padded = co_await receive_text(peer, exchange_data::ticket_size);
  const ticket remote = ticket::parse(padded);
  std::string copy(expected.memory.size(), '\0');
  co_await peer.async_put(asio::buffer(expected.memory), remote, 0);
  co_await peer.async_get(asio::buffer(copy), remote, 0);
  expect_same(copy, expected.memory, "get data");
  co_await send_text(peer, "done");
  co_await expect_text(peer, "okay", "acknowledgement");
}

/// Sets `header` as soon as it is received.
template <class Socket>
awaitable<void> run_server(Socket peer, exchange_header& header) {
  const std::string first = co_await receive_text(peer, sizeof header);
  if (first.size() != sizeof header)
    throw corruption_error(std::format("header size {} does not match expected {}", first.size(), sizeof header));
  std::memcpy(&header, first.data(), sizeof header);
  const exchange_data expected(header.seed);
  for (const std::string& message : expected.messages) {
    co_await expect_text(peer, message, "message");
    co_await send_text(peer, message);
  }

  std::string memory(expected.memory.size(), '\0');
  const grant exposed = peer.expose(asio::buffer(memory), remote_access::read_write);
  std::string padded = exposed.ticket().to_string();
  padded.resize(exchange_data::ticket_size, ' ');
  co_await send_text(peer, padded);
  co_await expect_text(peer, "done", "final message");
  expect_same(memory, expected.memory, "put data");
  co_await send_text(peer, "okay");
  try {
    co_await receive_text(peer, 1);
  } catch (const boost::system::system_error& error) {
    if (error.code() == asio::error::eof) co_return;
    throw;
  }
  throw corruption_error("received data after the final message");
}

}  // namespace weft::test::soak
