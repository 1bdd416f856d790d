#pragma once

#include <weft/address.hpp>
#include <weft/detail/listener_operations.hpp>
#include <weft/fabric.hpp>
#include <weft/stats.hpp>

#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace weft {

/// The base class of `channel_listener`, `stream_listener` and `msg_listener`.
///
/// Listeners are movable, and the port and pending operations move with them. A moved-from listener keeps its executor,
/// but its operations fail with `bad_descriptor`. Destruction and move assignment close the listener, as `close()`
/// does.
/// @tparam Connection The type that `async_accept` yields: `channel`, `stream` or `msg_endpoint`.
template <class Connection>
class basic_listener {
 public:
  /// The type of the executor for handlers that have no associated executor.
  using executor_type = boost::asio::any_io_executor;

  /// Returns the executor for handlers that have no associated executor.
  [[nodiscard]] executor_type get_executor() const noexcept { return handle_.get_executor(); }

  /// Returns the fabric that the listener belongs to.
  [[nodiscard]] const fabric& get_fabric() const noexcept { return handle_.get_fabric(); }

  /// Waits for a connection, from any NIC port that the listener serves.
  ///
  /// @par Completion signature
  /// `void(error_code, Connection)`, where `Connection` is `channel`, `stream` or `msg_endpoint`. If `spread_over`
  /// assigned the connection to another fabric, it has that fabric's executor. Otherwise it has the listener's.
  /// @par Errors
  /// - `operation_aborted`: the operation was cancelled, or the listener was closed meanwhile.
  /// - `bad_descriptor`: the listener was already closed.
  /// - `no_such_device`: the listener has lost its device.
  ///
  /// A failed handshake or descriptor exhaustion is counted in `stats()`, and the wait continues.
  /// @par Cancellation
  /// All cancellation types work. No connection is lost.
  template <detail::token Token = boost::asio::deferred_t>
  auto async_accept(Token&& token = {}) {
    return async_accept(executor_type(), std::forward<Token>(token));
  }

  /// Waits for a connection, from any NIC port that the listener serves, and gives it `executor`, such as a strand.
  ///
  /// @par Completion signature
  /// `void(error_code, Connection)`, where `Connection` is `channel`, `stream` or `msg_endpoint`.
  /// @par Errors
  /// - `operation_aborted`: the operation was cancelled, or the listener was closed meanwhile.
  /// - `bad_descriptor`: the listener was already closed.
  /// - `no_such_device`: the listener has lost its device.
  ///
  /// A failed handshake or descriptor exhaustion is counted in `stats()`, and the wait continues.
  /// @par Cancellation
  /// All cancellation types work. No connection is lost.
  template <detail::token Token = boost::asio::deferred_t>
  auto async_accept(executor_type executor, Token&& token = {}) {
    return detail::launch_accept<Connection>(handle_, std::move(executor), std::forward<Token>(token));
  }

  /// Assigns new connections to `fabrics`, round-robin. A connection is established only while its fabric's
  /// `io_context` runs. A fabric whose context has been destroyed is skipped. If none remains, the listener's own
  /// fabric takes the connections again. Throws `setup_error` unless all have the `tls_options` of that fabric.
  void spread_over(const std::vector<fabric>& fabrics) {
    detail::invoke_or_throw([&] { detail::spread_over(handle_, fabrics); });
  }

  /// Returns whether the listener is listening: it has neither been closed nor lost its device.
  [[nodiscard]] bool is_open() const { return handle_.query(&detail::listener_core::is_open); }

  /// Completes all pending operations with `operation_aborted`. The listener stays open, and no connection is lost.
  void cancel() { handle_.cancel(); }

  /// Completes all pending operations with `operation_aborted`. The listener stays open, and no connection is lost.
  /// @param[out] ec Always cleared. This overload exists for compatibility with sockets.
  void cancel(error_code& ec) { handle_.cancel(ec); }

  /// Stops listening, and frees the port immediately. Pending operations complete with `operation_aborted`, and later
  /// ones fail with `bad_descriptor`. Pending requests are rejected. Accepted connections stay open.
  void close() noexcept { handle_.close(); }

  /// Stops listening, and frees the port immediately. Pending operations complete with `operation_aborted`, and later
  /// ones fail with `bad_descriptor`. Pending requests are rejected. Accepted connections stay open.
  /// @param[out] ec Always cleared. This overload exists for compatibility with sockets.
  void close(error_code& ec) noexcept { handle_.close(ec); }

  /// Returns the bound address, with the actual port. It is empty if the listener has never listened.
  [[nodiscard]] address local_address() const { return handle_.local_address(); }

  /// Returns the names of the providers that the listener serves, best first.
  [[nodiscard]] std::vector<std::string> providers() const { return handle_.query(&detail::listener_core::providers); }

  /// Returns the counters of requests, accepted connections and failed handshakes since construction.
  [[nodiscard]] listener_stats stats() const { return handle_.query(&detail::listener_core::stats); }

 protected:
  basic_listener(const fabric& fabric, executor_type executor, std::shared_ptr<detail::listener_core> core)
      : handle_(fabric, std::move(executor), std::move(core)) {}
  basic_listener(basic_listener&&) noexcept = default;
  basic_listener& operator=(basic_listener&&) noexcept = default;
  ~basic_listener() = default;

  detail::io_handle<detail::listener_core> handle_;
};

}  // namespace weft
