// A common interface for all connection types, so that each test is written once.

#pragma once

#include <weft/pubsub.hpp>
#include <weft/weft.hpp>

#include <boost/asio/read.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/write.hpp>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <limits>
#include <optional>
#include <random>
#include <span>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "common/output.hpp"
#include "perf/control.hpp"
#include "perf/plan.hpp"

namespace perf {

using bytes = std::span<std::byte>;

inline asio::mutable_buffer to_buffer(bytes memory) { return {memory.data(), memory.size()}; }

/// async_connect completes with the first rail, and a result on fewer than `expected_count` rails would be misleading.
template <class Socket>
asio::awaitable<void> wait_for_rails(const Socket& socket, std::size_t expected_count) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(10);
  asio::steady_timer timer(socket.get_executor());
  while (std::cmp_less(std::ranges::count_if(socket.rails(), &weft::rail_stats::up), expected_count)) {
    if (std::chrono::steady_clock::now() > deadline) {
      throw std::runtime_error(
          sample::format_text("fewer than {} rails connected within 10 s; check each HOST", expected_count));
    }
    timer.expires_after(std::chrono::milliseconds(1));
    co_await timer.async_wait(asio::deferred);
  }
}

template <class Socket, class Listener>
struct connected_link {
  static asio::awaitable<connected_link> accept(weft::fabric fabric, control_connection& client, std::string host) {
    Listener new_listener(fabric, weft::address(host, 0));
    co_await client.send_line(new_listener.local_address().to_string());
    Socket accepted = co_await new_listener.async_accept(make_timeout_token());
    co_return connected_link{std::move(accepted), std::move(new_listener)};
  }

  static asio::awaitable<connected_link> connect(weft::fabric fabric, control_connection& server,
                                                 const std::vector<std::string>& hosts) {
    const std::uint16_t port = weft::address::parse(co_await server.receive_line()).port();
    std::vector<weft::address> rails;
    for (const std::string& host : hosts) rails.emplace_back(host, port);
    Socket new_socket(fabric);
    if constexpr (std::is_same_v<Socket, weft::msg_endpoint>) {
      co_await new_socket.async_connect(rails.front(), make_timeout_token());
    } else {
      try {
        co_await new_socket.async_connect(rails, make_timeout_token());
      } catch (const boost::system::system_error&) {
        if (new_socket.error_text().empty()) throw;
        throw std::runtime_error(new_socket.error_text());
      }
      co_await wait_for_rails(new_socket, rails.size());
    }
    co_return connected_link{std::move(new_socket)};
  }

  auto send(bytes data) {
    if constexpr (std::is_same_v<Socket, weft::stream>) {
      return asio::async_write(socket, to_buffer(data), transfer_all_unlimited, asio::deferred);
    } else {
      return socket.async_send(to_buffer(data));
    }
  }

  auto receive(bytes buffer) {
    if constexpr (std::is_same_v<Socket, weft::stream>) {
      return asio::async_read(socket, to_buffer(buffer), transfer_all_unlimited, asio::deferred);
    } else {
      return socket.async_receive(to_buffer(buffer));
    }
  }

  auto put(bytes data, const weft::ticket& ticket, auto offset_or_extents) {
    return socket.async_put(to_buffer(data), ticket, offset_or_extents);
  }
  auto get(bytes buffer, const weft::ticket& ticket, auto offset_or_extents) {
    return socket.async_get(to_buffer(buffer), ticket, offset_or_extents);
  }

  // Asio's completion conditions limit each call to 64 KiB.
  static constexpr auto transfer_all_unlimited = [](weft::error_code ec, std::size_t /*elapsed*/) {
    return ec ? 0 : std::numeric_limits<std::size_t>::max();
  };

  Socket socket;
  std::optional<Listener> listener{};  ///< Stays open for the other rails to join.
};

struct rdm_link {
  // An endpoint would wait for a compatible peer to start. A channel fails at once if the providers differ.
  using provider_probe = connected_link<weft::channel, weft::channel_listener>;

  static asio::awaitable<rdm_link> accept(weft::fabric fabric, control_connection& client, std::string /*host*/) {
    const provider_probe probe = co_await provider_probe::accept(fabric, client, client.get_local_host());
    weft::rdm_endpoint endpoint(fabric, weft::address(client.get_local_host(), 0));
    co_await client.send_line(endpoint.local_address().to_string());
    const weft::peer_event joined = co_await endpoint.async_next_event(make_timeout_token());
    co_return rdm_link{std::move(endpoint), joined.peer};
  }

  static asio::awaitable<rdm_link> connect(weft::fabric fabric, control_connection& server,
                                           const std::vector<std::string>& hosts) {
    const provider_probe probe = co_await provider_probe::connect(fabric, server, {hosts.front()});
    weft::rdm_endpoint endpoint(fabric, weft::address(server.get_local_host(), 0));
    const weft::address remote_address = weft::address::parse(co_await server.receive_line());
    const weft::peer server_peer = endpoint.add_peer(remote_address);
    co_await endpoint.async_flush(server_peer, make_timeout_token());
    co_return rdm_link{std::move(endpoint), server_peer};
  }

  auto send(bytes data) { return socket.async_send_to(to_buffer(data), peer, 0); }
  auto receive(bytes buffer) { return socket.async_receive_from(to_buffer(buffer), weft::match::tag(0)); }

  auto put(bytes data, const weft::ticket& ticket, auto offset_or_extents) {
    return socket.async_put(to_buffer(data), peer, ticket, offset_or_extents);
  }
  auto get(bytes buffer, const weft::ticket& ticket, auto offset_or_extents) {
    return socket.async_get(to_buffer(buffer), peer, ticket, offset_or_extents);
  }

  weft::rdm_endpoint socket;
  weft::peer peer;
};

/// Each side publishes to the other's subscriber.
struct pubsub_link {
  static asio::awaitable<pubsub_link> accept(weft::fabric fabric, control_connection& peer, std::string /*host*/) {
    weft::publisher source(fabric, weft::address(peer.get_local_host(), 0));
    co_await peer.send_line(source.local_address().to_string());
    const weft::address remote_address = weft::address::parse(co_await peer.receive_line());
    weft::subscriber sink(fabric, remote_address);
    const auto [ec] =
        co_await sink.async_subscribe(0, 0, weft::with_timeout(setup_timeout, asio::as_tuple(asio::deferred)));
    if (ec) throw std::runtime_error(sample::format_text("cannot subscribe: {}: {}", ec.message(), sink.error_text()));
    co_await source.async_wait_for_subscribers(1, make_timeout_token());
    co_return pubsub_link{std::move(source), std::move(sink)};
  }

  static asio::awaitable<pubsub_link> connect(weft::fabric fabric, control_connection& server,
                                              const std::vector<std::string>& /*hosts*/) {
    return accept(std::move(fabric), server, {});
  }

  auto send(bytes data) { return source.async_publish(0, to_buffer(data)); }

  asio::awaitable<void> receive(bytes buffer) {
    const weft::publication received = co_await socket.async_receive();
    if (received.is_first_after_reconnect) throw std::runtime_error("the connection was lost: " + socket.error_text());
    asio::buffer_copy(to_buffer(buffer), received.payload);
  }

  weft::publisher source;
  weft::subscriber socket;
};

template <class Link>
inline constexpr bool has_remote_access = !std::is_same_v<Link, pubsub_link>;

/// Calls `function` with the `std::type_identity` of the type's link.
auto with_link(transport type, auto function) {
  switch (type) {
    case transport::channel:
      return function(std::type_identity<connected_link<weft::channel, weft::channel_listener>>());
    case transport::msg:
      return function(std::type_identity<connected_link<weft::msg_endpoint, weft::msg_listener>>());
    case transport::stream:
      return function(std::type_identity<connected_link<weft::stream, weft::stream_listener>>());
    case transport::pubsub:
      return function(std::type_identity<pubsub_link>());
    default:
      return function(std::type_identity<rdm_link>());
  }
}

/// Each page has the same local and remote offset, so that the data can be verified. Only the order is shuffled.
inline std::vector<weft::extent> make_shuffled_pages(const plan& test_plan) {
  std::vector<weft::extent> pages;
  for (std::size_t offset = 0; test_plan.page_size > 0 && offset < test_plan.size; offset += test_plan.page_size) {
    pages.push_back({offset, offset, std::min(test_plan.page_size, test_plan.size - offset)});
  }
  std::ranges::shuffle(pages, std::mt19937_64(test_plan.size));
  return pages;
}

/// A link with one registered buffer per outstanding operation.
template <class Link>
struct buffered_link {
  buffered_link(const weft::fabric& fabric, Link connected, const plan& test_plan)
      : size(test_plan.size),
        memory(size * test_plan.get_queue_depth()),
        region(fabric, to_buffer(memory), weft::remote_access::read),
        link(std::move(connected)),
        pages(make_shuffled_pages(test_plan)) {}

  [[nodiscard]] bytes get_slot(std::size_t index) { return bytes(memory).subspan(index * size, size); }

  std::size_t size;
  std::vector<std::byte> memory;
  weft::memory_region region;
  Link link;
  std::vector<weft::extent> pages;
  weft::grant grant;           ///< At the server.
  weft::ticket ticket;         ///< At the client.
  std::uint64_t sequence = 0;  ///< Of the next message.
};

}  // namespace perf
