#pragma once

#include <weft/basic_connection.hpp>
#include <weft/detail/core/msg_core.hpp>

#include <boost/asio/buffer.hpp>

#include <memory>
#include <utility>

namespace weft {

/// libfabric's connected endpoint (`FI_EP_MSG`). It adds nothing on the wire, so the peer may be any libfabric program.
/// It inherits remote access, closing and connection properties from `basic_connection`.
///
/// Many transfers may be outstanding. Sends and receives match in order. Transfers that are started during a connect
/// wait for it. `eof` means that the peer has disconnected, for any reason. On tcp, a dead host is detected after 60 s
/// of silence. On verbs, only a send or a remote access detects it. On tcp, a message with no matching receive blocks
/// everything behind it, including the peer's disconnect event.
///
/// @par Cancelling a transfer
/// While the transfer is still queued, all cancellation types work, and the connection stays open. Once it has been
/// posted to the provider, only a terminal cancellation works, and that closes the connection. A cancelled operation
/// completes with `operation_aborted`.
///
/// @par Remote access
/// If the target denies an access, the connection ends. Where the provider reports the cause (verbs), the access fails
/// with `access_denied`. Where it does not (tcp), the access fails with `eof`.
///
/// @par Thread safety
/// Distinct objects: safe. Shared objects: unsafe.
class msg_endpoint : public basic_connection<detail::msg_core> {
 public:
  /// The type of the underlying libfabric endpoint.
  using native_handle_type = fid_ep*;

  /// Constructs an unconnected endpoint, with the fabric's executor.
  explicit msg_endpoint(const fabric& fabric) : msg_endpoint(fabric, fabric.get_executor()) {}

  /// Constructs an unconnected endpoint. Handlers with no associated executor run on `executor`, such as a strand.
  msg_endpoint(const fabric& fabric, executor_type executor) : msg_endpoint(fabric, std::move(executor), nullptr) {}

  /// Connects to a listener. If `peer` has a host name, each of its addresses is tried in order. Transfers that are
  /// started meanwhile wait for the connect, except that on an RDMA NIC receives are posted before the peer can send.
  /// If its connection has ended, an endpoint may connect again.
  ///
  /// If the peer never responds to the request, the connect waits indefinitely. Use `with_timeout`.
  ///
  /// @par Completion signature
  /// `void(error_code)`
  /// @par Errors
  /// - `connection_refused`: there is no listener, or the listener rejected the request.
  /// - `host_not_found`: the host name is unknown.
  /// - `host_unreachable` or `network_unreachable`: no NIC port has a route to the peer.
  /// - `already_connected` or `already_started`: the endpoint is connected, or is connecting.
  /// - `no_descriptors`: the process is out of file descriptors.
  ///
  /// After a failure, `error_text()` has the details.
  /// @par Cancellation
  /// All cancellation types work. After a cancellation, the endpoint may connect again.
  /// @par Buffers
  /// The address is copied before the call returns.
  template <detail::token Token = boost::asio::deferred_t>
  auto async_connect(const address& peer, Token&& token = {}) {
    return async_connect(peer, boost::asio::const_buffer(), std::forward<Token>(token));
  }

  /// Connects to a listener, and sends it `private_data` with the request. If `peer` has a host name, each of its
  /// addresses is tried in order. Transfers that are started meanwhile wait for the connect, except that on an RDMA NIC
  /// receives are posted before the peer can send. If its connection has ended, an endpoint may connect again.
  ///
  /// If the peer never responds to the request, the connect waits indefinitely. Use `with_timeout`.
  ///
  /// @par Completion signature
  /// `void(error_code)`. When the handler runs, `private_data()` holds the data of the listener's acceptance or
  /// rejection.
  /// @par Errors
  /// - `message_size`: the data is longer than the provider's limit: 55 bytes on verbs, and 256 on tcp.
  /// - `connection_refused`: there is no listener, or the listener rejected the request.
  /// - `host_not_found`: the host name is unknown.
  /// - `host_unreachable` or `network_unreachable`: no NIC port has a route to the peer.
  /// - `already_connected` or `already_started`: the endpoint is connected, or is connecting.
  /// - `no_descriptors`: the process is out of file descriptors.
  ///
  /// After a failure, `error_text()` has the details.
  /// @par Cancellation
  /// All cancellation types work. After a cancellation, the endpoint may connect again.
  /// @par Buffers
  /// The address and the data are copied before the call returns.
  template <detail::token Token = boost::asio::deferred_t>
  auto async_connect(const address& peer, boost::asio::const_buffer private_data, Token&& token = {}) {
    return handle_.launch<detail::plain_op>(
        std::forward<Token>(token),
        [peer = detail::access::value(peer), data = detail::to_string(private_data)](
            detail::msg_core& core, detail::operation& op) { core.connect(op, peer, data); });
  }

  /// Sends `buffers` as one message.
  ///
  /// @par Completion signature
  /// `void(error_code, std::size_t)`. Success means that the buffers may be reused, not that the peer has the message.
  /// @par Errors
  /// - `message_size`: the message is longer than `limits().max_message_size`. Nothing is sent.
  /// - `eof`: the peer has disconnected, for any reason.
  /// - `broken_pipe`: an `async_shutdown` is in progress.
  /// - `no_memory`: the buffers cannot be registered.
  /// - `not_connected` or `bad_descriptor`: the endpoint has not been connected, or has been closed.
  /// @par Cancellation
  /// While the send is still queued, all cancellation types work, and the connection stays open. Once it has been
  /// posted to the provider, only a terminal cancellation works, and that closes the connection.
  /// @par Buffers
  /// The buffers must stay valid until the handler runs.
  template <detail::const_buffers Buffers, class Token = boost::asio::deferred_t>
  auto async_send(const Buffers& buffers, Token&& token = {}) {
    return handle_.launch<detail::sized_op<>>(std::forward<Token>(token), detail::send_starter(), buffers);
  }

  /// Receives one whole message into `buffers`.
  ///
  /// @par Completion signature
  /// `void(error_code, std::size_t)`. The second argument is the size of the message.
  /// @par Errors
  /// - `message_size`: the message is longer than the buffers. The connection closes.
  /// - `eof`: the peer has disconnected, for any reason.
  /// - `no_memory`: the buffers cannot be registered.
  /// - `not_connected` or `bad_descriptor`: the endpoint has not been connected, or has been closed.
  /// @par Cancellation
  /// While the receive is still queued, all cancellation types work, and the connection stays open. Once it has been
  /// posted to the provider, only a terminal cancellation works, and that closes the connection.
  /// @par Buffers
  /// The buffers must stay valid until the handler runs.
  template <detail::mutable_buffers Buffers, class Token = boost::asio::deferred_t>
  auto async_receive(const Buffers& buffers, Token&& token = {}) {
    return handle_.launch<detail::sized_op<>>(
        std::forward<Token>(token), [](detail::msg_core& core, detail::transfer& op) { core.receive(op); }, buffers);
  }

  /// Lets pending sends and remote accesses finish, and then closes the endpoint, which aborts pending receives. On
  /// tcp, weft then discards the peer's data until the peer has closed too, for up to ten seconds, so that no reset
  /// destroys the messages that the peer has yet to receive. The `io_context` keeps running meanwhile.
  ///
  /// @par Completion signature
  /// `void(error_code)`. Success does not prove that the peer has the messages.
  /// @par Errors
  /// - `eof`: the peer disconnected before the sends had completed.
  /// - `already_started`: another `async_shutdown` is in progress.
  /// - `not_connected` or `bad_descriptor`: the endpoint has not been connected, or has been closed.
  /// @par Cancellation
  /// Only a terminal cancellation works. It closes the connection immediately.
  template <class Token = boost::asio::deferred_t>
  auto async_shutdown(Token&& token = {}) {
    return handle_.launch<detail::plain_op>(std::forward<Token>(token), detail::shutdown_starter());
  }

  /// Returns the data that the peer sent with its request, acceptance or rejection. The buffer is valid until the next
  /// connect.
  [[nodiscard]] boost::asio::const_buffer private_data() const {
    const auto data = handle_.query(&detail::msg_core::private_data);
    return {data.data(), data.size()};
  }

  /// Returns libfabric's endpoint, to be used for options and queries only. If the endpoint is not connected, the
  /// result is null.
  [[nodiscard]] native_handle_type native_handle() const { return handle_.query(&detail::msg_core::native_handle); }

 private:
  friend detail::access;

  msg_endpoint(const fabric& fabric, executor_type executor, std::shared_ptr<detail::msg_core> core)
      : basic_connection(fabric, std::move(executor),
                         core ? std::move(core) : detail::make_msg_core(detail::access::core(fabric))) {}
};

}  // namespace weft
