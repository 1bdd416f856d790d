// TCP helpers for the samples that serve both TCP and the fabric.

#pragma once

#include <weft/address.hpp>

#include <boost/asio/as_tuple.hpp>
#include <boost/asio/awaitable.hpp>
#include <boost/asio/deferred.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/use_awaitable.hpp>

namespace sample {

namespace asio = boost::asio;
using asio::ip::tcp;

/// A completion token that returns the error instead of throwing it.
inline constexpr auto no_throw = asio::as_tuple(asio::deferred);

tcp::acceptor listen_on_tcp(const asio::any_io_executor& executor, const weft::address& address);

/// Like weft's listeners, retries after a failed connection or descriptor exhaustion. Throws only when `acceptor` is
/// closed.
asio::awaitable<tcp::socket> accept_on_tcp(tcp::acceptor& acceptor, asio::any_io_executor executor);

}  // namespace sample
