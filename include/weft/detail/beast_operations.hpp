// The composed operations of <weft/beast.hpp>.

#pragma once

#include <weft/address.hpp>
#include <weft/stream.hpp>

#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/beast/core/error.hpp>
#include <boost/beast/core/role.hpp>

#include <array>
#include <cstddef>
#include <memory>
#include <utility>

namespace weft::detail {

/// Connects to each of `endpoints` in order, until one attempt succeeds.
template <class Stream>
struct range_connect_op {
  using tcp = boost::asio::ip::tcp;

  void operator()(auto& self) {
    if (next != endpoints.end()) return connect_next(self);
    if (std::exchange(has_posted, true)) return self.complete(boost::asio::error::not_found, tcp::endpoint());
    boost::asio::post(stream.get_executor(), std::move(self));
  }

  void operator()(auto& self, error_code ec) {
    if (!ec) return self.complete(ec, next->endpoint());
    if (self.cancelled() != boost::asio::cancellation_type::none) ec = boost::asio::error::operation_aborted;
    const bool is_final = ec == boost::asio::error::operation_aborted || ec == boost::beast::error::timeout;
    if (is_final || ++next == endpoints.end()) return self.complete(ec, tcp::endpoint());
    connect_next(self);
  }

  void connect_next(auto& self) {
    const address peer(next->endpoint());
    stream.async_connect(peer, std::move(self));
  }

  Stream& stream;
  tcp::resolver::results_type endpoints;
  // Iterators share ownership of the list, so this one survives a move.
  tcp::resolver::results_type::const_iterator next = endpoints.begin();
  bool has_posted = false;
};

/// Closes a WebSocket's transport in the order that the protocol requires: the server first, then the client.
struct teardown_op {
  void operator()(auto& self) {
    error_code ignored;  // The following read reports any error.
    if (role == boost::beast::role_type::server) socket.shutdown(stream::shutdown_send, ignored);
    (*this)(self, {}, 0);
  }

  void operator()(auto& self, error_code ec, std::size_t /*size*/) {
    if (!ec) return socket.async_read_some(asio::buffer(*discard_buffer), std::move(self));
    socket.close();
    self.complete(ec == asio::error::eof ? error_code() : ec);
  }

  stream& socket;
  boost::beast::role_type role;
  std::unique_ptr<std::array<char, 2048>> discard_buffer = std::make_unique<std::array<char, 2048>>();
};

}  // namespace weft::detail
