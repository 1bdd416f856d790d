// RMA transfers to and from the memory of a request's ticket. This is the only code in which TCP and the fabric differ.

#pragma once

#include <weft/beast.hpp>
#include <weft/weft.hpp>

#include <boost/asio/awaitable.hpp>
#include <boost/beast/core/tcp_stream.hpp>

#include <chrono>
#include <span>
#include <string>
#include <string_view>

#include "common/tcp.hpp"
#include "object-server/reply.hpp"
#include "object-server/ticket_owners.hpp"

namespace sample::objects {

inline weft::ticket parse_ticket(std::string_view text) {
  try {
    weft::ticket ticket = weft::ticket::parse(text);
    // A raw ticket cannot be validated in advance, and an invalid one would close the connection.
    if (ticket.owner() == weft::address())
      throw request_error(http::status::bad_request, "bad ticket: it has no owner");
    return ticket;
  } catch (const weft::setup_error& failure) {
    throw request_error(http::status::bad_request, std::string("bad ticket: ") + failure.what());
  }
}

/// Returns the weft stream of the connection, or null for TCP.
inline weft::stream* get_fabric_stream(weft::beast_stream& connection) { return &connection.socket(); }
inline weft::stream* get_fabric_stream(boost::beast::tcp_stream& /*connection*/) { return nullptr; }

inline asio::awaitable<void> transfer_by_rma(weft::stream* client, ticket_owners* owners, direction transfer_direction,
                                             std::span<char> bytes, weft::ticket ticket, std::chrono::seconds timeout) {
  if (!client && !owners)
    throw request_error(http::status::bad_request, "bad ticket: this connection is not on the fabric");
  const asio::mutable_buffer memory(bytes.data(), bytes.size());
  if (!client) co_return co_await owners->transfer(transfer_direction, memory, ticket, timeout);
  weft::error_code ec;
  if (transfer_direction == direction::from_client) {
    std::tie(ec, std::ignore) = co_await client->async_get(memory, ticket, 0, weft::with_timeout(timeout, no_throw));
  } else {
    std::tie(ec, std::ignore) = co_await client->async_put(memory, ticket, 0, weft::with_timeout(timeout, no_throw));
  }
  if (ec == asio::error::access_denied)
    throw request_error(http::status::bad_request, "bad ticket: " + client->error_text());
  if (ec) throw request_error(http::status::bad_gateway, "cannot reach the client's memory: " + ec.message());
}

}  // namespace sample::objects
