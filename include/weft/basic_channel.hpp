#pragma once

#include <weft/basic_connection.hpp>
#include <weft/channel_options.hpp>
#include <weft/detail/channel_operations.hpp>

#include <array>
#include <memory>
#include <utility>
#include <vector>

namespace weft {

/// The base class of `channel` and `stream`: connecting, fences and shutdown, in addition to the operations of
/// `basic_connection`. A function that takes a `basic_channel&` accepts either type.
///
/// @par Cancelling a transfer
/// All cancellation types work, and the connection stays usable. A cancelled operation completes with
/// `operation_aborted`. A transfer in progress ends within 100 ms, even if the peer has stopped responding, because
/// weft can close the separate connection that carries it, called the bulk rail. Without one, and for a pushed message,
/// the provider never holds the buffers, so the same limit holds. `cancel()` and `close()` end transfers in the same
/// way. A send that the peer has already started to receive may succeed instead.
///
/// @par Remote access
/// A `ticket` from `expose` works on any channel or stream to the fabric that issued it. An access with a revoked
/// ticket fails with `access_denied`, and has no effect. Concurrent puts, gets and atomics may take effect in any
/// order.
class basic_channel : public basic_connection<detail::channel_core> {
 public:
  /// Connects a `channel` to a `channel_listener`, or a `stream` to a `stream_listener`. If `peer` has a host name,
  /// each of its addresses is tried in order. Transfers that are started meanwhile wait for the connect. If its
  /// connection has ended, the object may connect again.
  ///
  /// @par Completion signature
  /// `void(error_code)`
  /// @par Errors
  /// - `connection_refused`: there is no listener, or the listener dropped the request.
  /// - `host_not_found`: the host name is unknown.
  /// - `host_unreachable` or `network_unreachable`: no NIC port has a route to the peer.
  /// - `timed_out`: no response arrived within `channel_options::peer_timeout` or ten seconds, whichever is longer.
  /// - `error::not_weft` or `error::version_mismatch`: the peer uses another protocol, or another major version.
  /// - `error::authentication_failed`: the two sides' `tls_options` do not match. `error_text()` says how.
  /// - `invalid_argument`: an option is out of range.
  /// - `already_connected` or `already_started`: the object is connected, or is connecting.
  ///
  /// After a failure, `error_text()` has the details.
  /// @par Cancellation
  /// All cancellation types work. After a cancellation, the object may connect again.
  /// @par Buffers
  /// `peer` is copied before the call returns.
  template <class Token = boost::asio::deferred_t>
  auto async_connect(const address& peer, Token&& token = {}) {
    return detail::launch_connect(handle_, std::array{peer}, std::forward<Token>(token));
  }

  /// Connects to up to 8 addresses of one listener, with one connection, called a rail, to each. The connect succeeds
  /// as soon as any rail is up, and fails only when every rail has failed. The other rails connect in the background,
  /// and a rail that is lost later reconnects. Transfers that are started meanwhile wait for the connect.
  ///
  /// @par Completion signature
  /// `void(error_code)`
  /// @par Errors
  /// - `connection_refused`: there is no listener, or the listener dropped the request.
  /// - `host_not_found`: the host name is unknown.
  /// - `host_unreachable` or `network_unreachable`: no NIC port has a route to the peer.
  /// - `timed_out`: no response arrived within `channel_options::peer_timeout` or ten seconds, whichever is longer.
  /// - `error::not_weft` or `error::version_mismatch`: the peer uses another protocol, or another major version.
  /// - `error::authentication_failed`: the two sides' `tls_options` do not match. `error_text()` says how.
  /// - `invalid_argument`: `peers` is empty or has more than 8 addresses, or an option is out of range.
  /// - `already_connected` or `already_started`: the object is connected, or is connecting.
  ///
  /// After a failure, `error_text()` has the details.
  /// @par Cancellation
  /// All cancellation types work. After a cancellation, the object may connect again.
  /// @par Buffers
  /// `peers` is copied before the call returns.
  template <detail::address_range Addresses, class Token = boost::asio::deferred_t>
  auto async_connect(const Addresses& peers, Token&& token = {}) {
    return detail::launch_connect(handle_, peers, std::forward<Token>(token));
  }

  /// Waits until every earlier put, get and atomic has completed, and no cancelled put can still take effect. Without a
  /// fence, pending accesses may take effect in any order, and a send or write can overtake them. When anything that is
  /// sent after the fence arrives, the data of the successful puts is visible.
  ///
  /// @par Completion signature
  /// `void(error_code)`. The fence does not report a failed put, get or atomic: each reports its own result.
  /// @par Errors
  /// - `broken_pipe`: the peer has closed.
  /// - `connection_reset` or `timed_out`: the peer has died, or has been silent for `channel_options::peer_timeout`.
  /// - `not_connected` or `bad_descriptor`: the object has not been connected, or has been closed.
  /// @par Cancellation
  /// All cancellation types work. A cancellation ends only the wait.
  template <class Token = boost::asio::deferred_t>
  auto async_fence(Token&& token = {}) {
    return handle_.launch<detail::status_op<detail::remote_transfer>>(std::forward<Token>(token), detail::make_fence());
  }

  /// Shuts down sending, after the pending sends or writes. The peer receives `eof` after their data, and may continue
  /// to send.
  ///
  /// @par Completion signature
  /// `void(error_code)`. Success means that all sent data has reached weft in the peer's process, though the peer's
  /// program may not have read it.
  /// @par Errors
  /// - `broken_pipe`: the peer closed before it had all the data.
  /// - `connection_reset` or `timed_out`: the peer has died, or has been silent for `channel_options::peer_timeout`.
  /// - `not_connected` or `bad_descriptor`: the object has not been connected, or has been closed.
  /// @par Cancellation
  /// All cancellation types work. A cancellation ends only the wait: sending stays shut down.
  template <class Token = boost::asio::deferred_t>
  auto async_shutdown(Token&& token = {}) {
    return handle_.launch<detail::plain_op>(std::forward<Token>(token), detail::shutdown_starter());
  }

  /// Returns the state and counters of every rail that has ever been up. A rail is one of the underlying connections,
  /// over one NIC port or shared memory.
  [[nodiscard]] std::vector<rail_stats> rails() const { return handle_.query(&detail::channel_core::get_rail_stats); }

  /// Returns the first subject alternative name of the peer's certificate, or else its subject, such as `CN=node7`. It
  /// is empty with a pre-shared key or without credentials, and stays readable after the connection has ended.
  [[nodiscard]] std::string get_peer_identity() const {
    return handle_.query(&detail::channel_core::get_connection_info).peer_identity;
  }

 protected:
  // Creates an unconnected core if `core` is null.
  basic_channel(const fabric& fabric, executor_type executor, detail::framing framing, const channel_options& options,
                std::shared_ptr<detail::channel_core> core = nullptr)
      : basic_connection(
            fabric, std::move(executor),
            core ? std::move(core) : detail::make_channel_core(detail::access::core(fabric), framing, options)) {}
  basic_channel(basic_channel&&) noexcept = default;
  basic_channel& operator=(basic_channel&&) noexcept = default;
  ~basic_channel() = default;
};

}  // namespace weft
