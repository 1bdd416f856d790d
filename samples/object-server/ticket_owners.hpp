// RMA to the memory of a TCP client, whose ticket names an rdm_endpoint.

#pragma once

#include <weft/weft.hpp>

#include <boost/asio/awaitable.hpp>
#include <boost/asio/co_spawn.hpp>
#include <boost/asio/ip/address.hpp>
#include <boost/asio/strand.hpp>
#include <boost/asio/use_awaitable.hpp>

#include <algorithm>
#include <chrono>
#include <map>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "common/tcp.hpp"
#include "object-server/reply.hpp"

namespace sample::objects {

enum class direction { from_client, to_client };

/// Thread-safe. A ticket determines where the server connects, so its owner must be in an allowlist.
class ticket_owners {
 public:
  /// The hosts are IP addresses.
  ticket_owners(const weft::fabric& fabric, const weft::address& address, const std::vector<std::string>& hosts)
      : endpoint_(fabric, asio::make_strand(fabric.get_executor()), address,
                  {.receive_window = 4096}) {  // It receives nothing.
    for (const std::string& host : hosts) {
      weft::error_code ec;
      std::ignore = asio::ip::make_address(host, ec);
      if (ec) throw std::runtime_error("--allow-rma: '" + weft::printable(host) + "' is not an IP address");
      allowed_hosts_.push_back(weft::address(host, 0).host());
    }
  }

  asio::awaitable<void> transfer(direction transfer_direction, asio::mutable_buffer memory, const weft::ticket& ticket,
                                 std::chrono::seconds timeout) {
    if (std::ranges::count(allowed_hosts_, ticket.owner().host()) == 0) {
      throw request_error(http::status::forbidden, "the host of the ticket's owner is not listed in --allow-rma");
    }
    return asio::co_spawn(endpoint_.get_executor(), transfer_on_strand(transfer_direction, memory, ticket, timeout),
                          asio::use_awaitable);
  }

 private:
  asio::awaitable<void> transfer_on_strand(direction transfer_direction, asio::mutable_buffer memory,
                                           weft::ticket ticket, std::chrono::seconds timeout) {
    weft::error_code ec;
    const weft::peer owner = endpoint_.add_peer(ticket.owner(), ec);
    if (ec)
      throw request_error(http::status::bad_request,
                          "bad ticket: this server's endpoint does not support the owner's address format");
    ++transfer_counts_[owner];
    const auto token = weft::with_timeout(timeout, no_throw);
    if (transfer_direction == direction::from_client) {
      std::tie(ec, std::ignore) = co_await endpoint_.async_get(memory, owner, ticket, 0, token);
    } else {
      std::tie(ec, std::ignore) = co_await endpoint_.async_put(memory, owner, ticket, 0, token);
    }
    if (--transfer_counts_[owner] == 0) {
      transfer_counts_.erase(owner);
      endpoint_.remove_peer(owner);
    }
    if (ec == asio::error::access_denied) {
      throw request_error(http::status::bad_request, "bad ticket: it is stale, too small, or lacks the right");
    }
    if (ec) throw request_error(http::status::bad_gateway, "cannot reach the client's memory: " + ec.message());
  }

  weft::rdm_endpoint endpoint_;
  std::vector<std::string> allowed_hosts_;
  std::map<weft::peer, unsigned> transfer_counts_;  // In-flight transfers per peer.
};

}  // namespace sample::objects
