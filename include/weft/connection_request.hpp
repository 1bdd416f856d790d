#pragma once

#include <weft/address.hpp>
#include <weft/detail/core/msg_core.hpp>
#include <weft/detail/launch.hpp>
#include <weft/msg_endpoint.hpp>

#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <utility>

namespace weft {

/// A client's request to connect to a `msg_listener`, which the server can inspect and then accept or reject. If the
/// request is destroyed while pending, or its listener is closed, the client is rejected.
class connection_request {
 public:
  using executor_type = boost::asio::any_io_executor;

  connection_request(const connection_request&) = delete;
  connection_request& operator=(const connection_request&) = delete;
  // NOLINTNEXTLINE(performance-move-constructor-init): as with a socket, the source keeps its executor
  connection_request(connection_request&& other) noexcept
      : fabric_(other.fabric_), executor_(other.executor_), core_(std::move(other.core_)) {}
  connection_request& operator=(connection_request&& other) noexcept {
    fabric_ = other.fabric_;
    executor_ = other.executor_;
    core_ = std::move(other.core_);
    return *this;
  }
  ~connection_request() = default;

  /// Returns the executor of the listener that received the request.
  [[nodiscard]] executor_type get_executor() const noexcept { return executor_; }

  /// Returns the data that the client sent with its request. The buffer is valid as long as this object.
  [[nodiscard]] boost::asio::const_buffer private_data() const noexcept {
    return core_ ? boost::asio::const_buffer(core_->private_data.data(), core_->private_data.size())
                 : boost::asio::const_buffer();
  }

  /// Returns the client's address.
  [[nodiscard]] address remote_address() const {
    return core_ ? detail::access::make<address>(core_->remote) : address();
  }

  /// Returns the local address at which the request arrived. On tcp, this is the address that the listener is bound to;
  /// to learn the address that the client connected to, call `local_address()` on the accepted endpoint.
  [[nodiscard]] address local_address() const {
    return core_ ? detail::access::make<address>(core_->local) : address();
  }

  /// Rejects the client, whose `private_data()` then holds `reply`. The call does nothing if the request has already
  /// been accepted or rejected.
  /// @throws setup_error `message_size`: `reply` is too long. The request stays pending.
  void reject(boost::asio::const_buffer reply = {}) {
    if (core_) detail::invoke_or_throw([&] { core_->reject(detail::to_string(reply)); });
  }

  /// Rejects the client, whose `private_data()` then holds `reply`. The call does nothing if the request has already
  /// been accepted or rejected.
  /// @param[out] ec `message_size` if `reply` is too long. The request then stays pending.
  void reject(boost::asio::const_buffer reply, error_code& ec) {
    detail::invoke_or_set_error(ec, [&] {
      if (core_) core_->reject(detail::to_string(reply));
    });
  }

  /// Accepts the client. Once this function has been called, the request may be destroyed.
  ///
  /// @par Completion signature
  /// `void(error_code, msg_endpoint)`. If `msg_listener::spread_over` assigned the connection to another fabric, the
  /// endpoint has that fabric's executor. Otherwise it has the listener's.
  /// @par Errors
  /// - `connection_aborted`: the client has disconnected.
  /// - `bad_descriptor`: the request has already been accepted or rejected, or the listener is closed.
  /// - `no_descriptors`: the process is out of file descriptors.
  /// @par Cancellation
  /// All cancellation types work. After a cancellation, the client is rejected or disconnected.
  template <detail::token Token = boost::asio::deferred_t>
    requires(!std::same_as<Token, msg_endpoint&>)
  auto async_accept(Token&& token = {}) {
    return async_accept(boost::asio::const_buffer(), std::forward<Token>(token));
  }

  /// Accepts the client, and sends it `reply` as private data. Once this function has been called, the request may be
  /// destroyed.
  ///
  /// @par Completion signature
  /// `void(error_code, msg_endpoint)`. If `msg_listener::spread_over` assigned the connection to another fabric, the
  /// endpoint has that fabric's executor. Otherwise it has the listener's.
  /// @par Errors
  /// - `message_size`: the reply is too long. The request stays pending.
  /// - `connection_aborted`: the client has disconnected.
  /// - `bad_descriptor`: the request has already been accepted or rejected, or the listener is closed.
  /// - `no_descriptors`: the process is out of file descriptors.
  /// @par Cancellation
  /// All cancellation types work. After a cancellation, the client is rejected or disconnected.
  /// @par Buffers
  /// The reply is copied before the call returns.
  template <detail::token Token = boost::asio::deferred_t>
  auto async_accept(boost::asio::const_buffer reply, Token&& token = {}) {
    return boost::asio::async_initiate<Token, accept_op::signature>(initiation{fabric_, executor_, core_}, token,
                                                                    detail::to_string(reply));
  }

  /// Accepts the client into `peer`, which is not connected, and sends the client `reply` as private data.
  ///
  /// If one thread runs the `io_context`, the acceptance is sent only after the current handler has returned. Receives
  /// that the handler starts on `peer` meanwhile are posted before the client can send. On an RDMA NIC that matters if
  /// the client sends first: a first message that finds no receive posted can stall for 655 ms. Once this function has
  /// been called, the request may be destroyed.
  ///
  /// @par Completion signature
  /// `void(error_code)`. The accept counts as an operation of `peer`, and `peer` keeps its own fabric and executor.
  /// @par Errors
  /// - `message_size`: the reply is too long. The request stays pending.
  /// - `connection_aborted`: the client has disconnected.
  /// - `bad_descriptor`: the request has already been accepted or rejected, or the listener is closed.
  /// - `already_connected`, `already_started`: `peer` is in use.
  /// - `no_descriptors`: the process is out of file descriptors.
  /// @par Cancellation
  /// All cancellation types work. After a cancellation, the client is disconnected, or the request is still pending.
  /// @par Buffers
  /// The reply is copied before the call returns.
  template <detail::token Token = boost::asio::deferred_t>
  auto async_accept(msg_endpoint& peer, boost::asio::const_buffer reply, Token&& token = {}) {
    return detail::access::handle(peer).launch<detail::plain_op>(
        std::forward<Token>(token),
        [request = core_, data = detail::to_string(reply)](detail::msg_core& core, detail::operation& op) {
          core.accept_deferred(op, request, data);
        });
  }

  /// Accepts the client into `peer`, which is not connected, with no private data.
  ///
  /// If one thread runs the `io_context`, the acceptance is sent only after the current handler has returned, so
  /// receives that the handler starts on `peer` meanwhile are posted before the client can send.
  ///
  /// @par Completion signature
  /// `void(error_code)`. The accept counts as an operation of `peer`, and `peer` keeps its own fabric and executor.
  /// @par Errors
  /// - `connection_aborted`: the client has disconnected.
  /// - `bad_descriptor`: the request has already been accepted or rejected, or the listener is closed.
  /// - `already_connected`, `already_started`: `peer` is in use.
  /// - `no_descriptors`: the process is out of file descriptors.
  /// @par Cancellation
  /// All cancellation types work. After a cancellation, the client is disconnected, or the request is still pending.
  template <detail::token Token = boost::asio::deferred_t>
  auto async_accept(msg_endpoint& peer, Token&& token = {}) {
    return async_accept(peer, boost::asio::const_buffer(), std::forward<Token>(token));
  }

 private:
  friend detail::access;

  struct accept_op : detail::operation {
    using signature = void(error_code, msg_endpoint);
    std::tuple<error_code, msg_endpoint> make_arguments() {
      return {detail::to_error_code(result), std::move(*endpoint)};
    }
    std::optional<msg_endpoint> endpoint;
  };

  struct initiation {
    using executor_type = boost::asio::any_io_executor;
    [[nodiscard]] executor_type get_executor() const noexcept { return executor; }

    template <class Handler>
    void operator()(Handler&& handler, const std::string& reply) const {
      const auto destination = request ? detail::access::make<fabric>(request->destination) : listener_fabric;
      msg_endpoint endpoint(destination, destination == listener_fabric ? executor : destination.get_executor());
      const auto core = detail::access::core(endpoint);
      auto start = [&](detail::msg_core& endpoint_core, accept_op& op) {
        op.endpoint.emplace(std::move(endpoint));
        endpoint_core.accept(op, request, reply);
      };
      detail::start_operation<accept_op>(std::forward<Handler>(handler), detail::access::core(destination), executor,
                                         core, detail::no_buffers(), start);
    }

    fabric listener_fabric;
    executor_type executor;
    std::shared_ptr<detail::request_core> request;
  };

  connection_request(const fabric& fabric, executor_type executor, std::shared_ptr<detail::request_core> core)
      : fabric_(fabric), executor_(std::move(executor)), core_(std::move(core)) {}

  fabric fabric_;
  executor_type executor_;
  std::shared_ptr<detail::request_core> core_;
};

}  // namespace weft
