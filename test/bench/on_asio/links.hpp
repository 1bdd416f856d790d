// A common interface for all transports, so that each workload is written once.

#pragma once

#include <weft/weft.hpp>

#include <boost/asio/deferred.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/read.hpp>
#include <boost/asio/write.hpp>

#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <type_traits>
#include <vector>

#include "on_asio/environment.hpp"

namespace bench::on_asio {

using asio::ip::tcp;

/// Listening and connecting, for the transports that have connections. The port is sent on the side channel.
template <class Socket, class Listener>
struct connection_factory {
  using socket = Socket;
  using listener_type = Listener;
  static constexpr bool is_tcp = std::is_same_v<Socket, tcp::socket>;

  static Listener listen(environment env) {
    const std::string host = env.config.rails.empty() ? env.run.options().host : "*";
    if constexpr (is_tcp) {
      Listener listener(env.context, {asio::ip::make_address(host), 0});
      env.run.send_value(listener.local_endpoint().port());
      return listener;
    } else {
      Listener listener = construct_with_options<Listener>(env, weft::address(host, 0));
      env.run.send_value(listener.local_address().port());
      return listener;
    }
  }

  static asio::awaitable<Socket> accept(environment env, Listener& listener) {
    Socket client = co_await listener.async_accept(asio::deferred);
    if constexpr (is_tcp) client.set_option(tcp::no_delay(!env.config.nagle));
    co_return client;
  }

  static asio::awaitable<Socket> connect(environment env, std::uint64_t received_port) {
    const auto port = static_cast<std::uint16_t>(received_port);
    const tcp::endpoint endpoint(asio::ip::make_address(env.run.options().host), port);
    Socket server = make_socket(env);
    if constexpr (std::is_same_v<Socket, weft::channel>) {
      std::vector<weft::address> rails;
      for (const std::string& host : env.config.rails) rails.emplace_back(host, port);
      if (rails.empty()) rails.emplace_back(endpoint);
      co_await server.async_connect(rails);
    } else {
      co_await server.async_connect(endpoint, asio::deferred);
    }
    if constexpr (is_tcp) server.set_option(tcp::no_delay(!env.config.nagle));
    co_return server;
  }

 private:
  static Socket make_socket(environment env) {
    if constexpr (is_tcp) {
      return Socket(env.context);
    } else {
      return construct_with_options<Socket>(env);
    }
  }

  // Under callgrind, the heartbeats of thousands of channels would use all CPU time.
  template <class Object>
  static Object construct_with_options(environment env, const auto&... address) {
    if constexpr (std::is_same_v<Socket, weft::channel>) {
      if (env.config.one_thread && env.config.idle_count > 0)
        return Object(*env.fabric, address..., {.peer_timeout = {}});
    }
    return Object(*env.fabric, address...);
  }
};

using msg_connections = connection_factory<weft::msg_endpoint, weft::msg_listener>;
using channel_connections = connection_factory<weft::channel, weft::channel_listener>;
using stream_connections = connection_factory<weft::stream, weft::stream_listener>;
using tcp_connections = connection_factory<tcp::socket, tcp::acceptor>;

/// One side of a connection, with a buffer of `session::size()` bytes. Several coroutines may share it.
template <class Connections>
struct connected_link {
  using socket_type = typename Connections::socket;
  using listener_type = typename Connections::listener_type;
  static constexpr bool is_byte_stream = Connections::is_tcp || std::is_same_v<socket_type, weft::stream>;

  static asio::awaitable<std::shared_ptr<connected_link>> open(environment env, side local_side) {
    std::vector<std::byte> data(env.run.size(), std::byte{1});
    std::optional<socket_type> socket;
    std::optional<listener_type> rail_listener;
    if (local_side == side::accepting) {
      auto listener = Connections::listen(env);
      socket.emplace(co_await Connections::accept(env, listener));
      if (env.config.rails.size() > 1) rail_listener.emplace(std::move(listener));
    } else {
      socket.emplace(co_await Connections::connect(env, env.run.receive_value()));
    }
    co_return std::make_shared<connected_link>(
        connected_link{std::move(data), std::nullopt, std::move(*socket), std::move(rail_listener)});
  }

  [[nodiscard]] std::size_t get_queue_depth(const configuration& config) const {
    const bool waits_for_reader = config.pipelined && data.size() > weft::channel_options().receive_window;
    return std::is_same_v<socket_type, weft::msg_endpoint> || waits_for_reader ? get_pipeline_depth(data.size()) : 1;
  }

  auto send() {
    if constexpr (is_byte_stream) {
      return asio::async_write(socket, asio::buffer(data), transfer_all_unlimited, asio::deferred);
    } else {
      return socket.async_send(asio::buffer(data));
    }
  }

  auto receive() {
    if constexpr (is_byte_stream) {
      return asio::async_read(socket, asio::buffer(data), transfer_all_unlimited, asio::deferred);
    } else {
      return socket.async_receive(asio::buffer(data));
    }
  }

  auto put(const weft::ticket& ticket) { return socket.async_put(asio::buffer(data), ticket, 0); }
  auto get(const weft::ticket& ticket) { return socket.async_get(asio::buffer(data), ticket, 0); }

  // Asio's completion conditions limit each call to 64 KiB.
  static constexpr auto transfer_all_unlimited = [](const boost::system::error_code& error, std::size_t /*elapsed*/) {
    return error ? 0 : std::numeric_limits<std::size_t>::max();
  };

  std::vector<std::byte> data;
  std::optional<weft::memory_region> region;
  socket_type socket;
  std::optional<listener_type> rail_listener{};  ///< The accept completes with the first rail. The others need this.
};

struct rdm_link {
  static constexpr std::uint64_t tag = 1;

  static asio::awaitable<std::shared_ptr<rdm_link>> open(environment env, side /*end*/) {
    const weft::rdm_options options{.introductions = env.config.introductions, .zero_copy = env.config.zero_copy};
    weft::rdm_endpoint endpoint(*env.fabric, weft::address(env.run.options().host, 0), options);
    // The idle peers are loopback addresses on which nothing listens.
    for (std::size_t index = 0; index < env.config.idle_count; ++index) {
      std::ignore = endpoint.add_peer({"127.0.1.1", static_cast<std::uint16_t>(index + 1)});
    }
    env.run.send_text(endpoint.local_address().to_string());
    co_await asio::post(env.context, asio::deferred);  // The other end may be on this thread.
    const weft::peer remote_peer = endpoint.add_peer(weft::address::parse(env.run.receive_text()));
    co_return std::make_shared<rdm_link>(
        rdm_link{std::vector(env.run.size(), std::byte{1}), std::nullopt, std::move(endpoint), remote_peer});
  }

  static std::size_t get_queue_depth(const configuration& /*how*/) { return 1; }

  auto send() { return socket.async_send_to(asio::buffer(data), peer, tag); }
  auto receive() { return socket.async_receive_from(asio::buffer(data), tag_match); }
  auto put(const weft::ticket& ticket) { return socket.async_put(asio::buffer(data), peer, ticket, 0); }
  auto get(const weft::ticket& ticket) { return socket.async_get(asio::buffer(data), peer, ticket, 0); }

  std::vector<std::byte> data;
  std::optional<weft::memory_region> region;
  weft::rdm_endpoint socket;
  weft::peer peer;
  weft::match tag_match = weft::match::tag(tag);
};

/// Returns `make_for_link.operator()<Link>()` for the link type of `transport_type`.
template <class Make>
implementation with_link(transport transport_type, Make make_for_link) {
  switch (transport_type) {
    case transport::msg_endpoint:
      return make_for_link.template operator()<connected_link<msg_connections>>();
    case transport::channel:
      return make_for_link.template operator()<connected_link<channel_connections>>();
    case transport::stream:
      return make_for_link.template operator()<connected_link<stream_connections>>();
    case transport::tcp_socket:
      return make_for_link.template operator()<connected_link<tcp_connections>>();
    default:
      return make_for_link.template operator()<rdm_link>();
  }
}

/// Keeps the link's queue depth of operations outstanding, with one coroutine each. `start(link)` starts one operation.
/// The client sets `controls_batches`, and calls `next_batch`.
template <class Link, class Start>
asio::awaitable<void> run_pipeline(environment env, std::shared_ptr<Link> link, Start start, bool controls_batches) {
  struct worker {
    static asio::awaitable<void> loop(environment env, std::shared_ptr<Link> link, Start start,
                                      std::shared_ptr<std::size_t> remaining) {
      const std::size_t batch = get_batch_size(env.run.size());
      for (;;) {
        co_await start(*link);
        if (!remaining || --*remaining > 0) continue;
        *remaining = batch;
        if (!env.run.next_batch(batch)) co_return;
      }
    }
  };
  const auto remaining = controls_batches ? std::make_shared<std::size_t>(1) : nullptr;
  for (std::size_t count = 1; count < link->get_queue_depth(env.config); ++count)
    env.spawn(worker::loop(env, link, start, remaining));
  return worker::loop(env, link, start, remaining);
}

}  // namespace bench::on_asio
