// A stream with timeouts for Boost.Beast, and the customization points through which a WebSocket closes a weft stream.

#pragma once

#include <weft/detail/check_toolchain.hpp>

#ifndef WEFT_UNSUPPORTED_TOOLCHAIN
#include <weft/detail/beast_operations.hpp>
#include <weft/detail/deadline.hpp>
#include <weft/detail/default_fabric.hpp>
#include <weft/detail/rebound.hpp>
#include <weft/stream.hpp>
#include <weft/with_timeout.hpp>

#include <boost/asio/compose.hpp>
#include <boost/beast/core/role.hpp>

#include <chrono>
#include <cstddef>
#include <memory>
#include <utility>

namespace weft {

/// A `stream` with timeouts, as a replacement for `beast::tcp_stream`.
///
/// When a timeout expires, the stream is closed and the operation fails with `beast::error::timeout`. Otherwise each
/// operation behaves as it does on a `stream`. One read and one write may be pending at a time.
///
/// `<weft/weft.hpp>` does not include this class, so include `<weft/beast.hpp>`. That header also lets a WebSocket
/// close a `stream` or a `beast_stream`.
///
/// @par Thread safety
/// Distinct objects: safe. Shared objects: unsafe. If several threads run the context, a timeout needs a strand, as in
/// Beast.
class beast_stream {
 public:
  /// The type of the executor for handlers that have no associated executor.
  using executor_type = stream::executor_type;

  /// The type that `socket()` returns, named as in `beast::tcp_stream`.
  using socket_type = stream;

  /// The type of the lowest layer, which `ssl::stream` requires.
  using lowest_layer_type = stream;

  /// Lets `as_default_on` change the stream's default completion token.
  template <class Executor>
  struct rebind_executor {
    /// A `beast_stream` whose executor has the type `Executor`, which must be constructible from `any_io_executor`.
    using other = detail::rebound_stream<beast_stream, Executor>;
  };

  /// Takes ownership of `socket`, such as a stream that a listener has accepted.
  explicit beast_stream(stream socket) : socket_(std::move(socket)) {}

  /// Constructs an unconnected stream, with the fabric's executor.
  explicit beast_stream(const fabric& fabric, const channel_options& options = {}) : socket_(fabric, options) {}

  /// Constructs an unconnected stream. Handlers with no associated executor run on `executor`, such as a strand.
  beast_stream(const fabric& fabric, executor_type executor, const channel_options& options = {})
      : socket_(fabric, std::move(executor), options) {}

  /// Constructs an unconnected stream from an executor, as `beast::tcp_stream` does. All objects that are constructed
  /// in this way on one `io_context` share a fabric with the default options.
  /// @throws setup_error The fabric cannot be opened.
  explicit beast_stream(const executor_type& executor)
      : socket_(detail::default_fabric::get_or_create(executor), executor) {}

  /// Constructs an unconnected stream, with the executor of `context`. All objects that are constructed from an
  /// executor or a context share a fabric with the default options.
  /// @throws setup_error The fabric cannot be opened.
  explicit beast_stream(boost::asio::io_context& context) : beast_stream(executor_type(context.get_executor())) {}

  /// Moves the connection and the deadlines from `other`.
  // NOLINTNEXTLINE(performance-noexcept-move-constructor): allocates deadlines, so that the source stays usable
  beast_stream(beast_stream&& other) : socket_(std::move(other.socket_)) {
    read_deadline_.swap(other.read_deadline_);
    write_deadline_.swap(other.write_deadline_);
  }

  beast_stream& operator=(beast_stream&&) = delete;
  ~beast_stream() = default;

  [[nodiscard]] executor_type get_executor() const noexcept { return socket_.get_executor(); }

  /// Returns the underlying `stream`, for `shutdown`, addresses, `stats` and remote access. Operations that are started
  /// on it directly have no timeout.
  stream& socket() noexcept { return socket_; }

  /// Returns the underlying `stream`, for its addresses and `stats`.
  [[nodiscard]] const stream& socket() const noexcept { return socket_; }

  /// Returns the underlying `stream`, as the lowest layer for wrappers such as `ssl::stream`.
  stream& lowest_layer() noexcept { return socket_; }

  /// Returns the underlying `stream`, as the lowest layer for wrappers such as `ssl::stream`.
  [[nodiscard]] const stream& lowest_layer() const noexcept { return socket_; }

  /// Cancels the pending operations, and transfers ownership of the underlying `stream` to the caller.
  stream release_socket() {
    cancel();
    return std::move(socket_);
  }

  /// Sets the deadline of all later operations to `expiry`. A direction with a pending operation keeps its deadline.
  void expires_at(std::chrono::steady_clock::time_point expiry) noexcept {
    read_deadline_->set_expiry(expiry);
    write_deadline_->set_expiry(expiry);
  }

  /// Sets the deadline of all later operations to `timeout` from now. A direction with a pending operation keeps its
  /// deadline.
  void expires_after(std::chrono::steady_clock::duration timeout) noexcept {
    const auto now = std::chrono::steady_clock::now();
    expires_at(timeout < detail::deadline::never - now ? now + timeout : detail::deadline::never);
  }

  /// Disables the deadline for all later operations. A direction with a pending operation keeps its deadline.
  void expires_never() noexcept { expires_at(detail::deadline::never); }

  /// Cancels all pending operations, as `stream::cancel` does. The stream stays usable.
  void cancel() { socket_.cancel(); }

  /// Closes the stream, as `stream::close` does. Pending operations complete with `operation_aborted`.
  void close() noexcept { socket_.close(); }

  /// Connects to a `stream_listener`. `peer` is one address, or a range of up to 8 of the listener's addresses. The
  /// stream opens one connection, called a rail, to each.
  ///
  /// @par Completion signature
  /// `void(error_code)`
  /// @par Errors
  /// - `beast::error::timeout`: the deadline expired. The stream is then closed.
  /// - `connection_refused`: there is no listener, or the listener dropped the request.
  /// - `host_not_found`: the host name is unknown.
  /// - `host_unreachable` or `network_unreachable`: no NIC port has a route to the peer.
  /// - `timed_out`: no response arrived within `channel_options::peer_timeout` or ten seconds, whichever is longer.
  /// - `error::not_weft` or `error::version_mismatch`: the peer uses another protocol, or another major version.
  /// - `error::authentication_failed`: the two sides' `tls_options` do not match.
  /// - `invalid_argument`: there is no address, there are more than 8, or an option is out of range.
  /// - `already_connected` or `already_started`: the stream is connected, or is connecting.
  /// @par Cancellation
  /// All cancellation types work.
  /// @par Buffers
  /// `peer` is copied before the call returns.
  template <class Peer, class Token = boost::asio::deferred_t>
  auto async_connect(const Peer& peer, Token&& token = {}) {
    return initiate_with_deadline<void(error_code)>(
        write_deadline_, std::forward<Token>(token),
        [peer](stream& socket, auto timed_handler) { socket.async_connect(peer, std::move(timed_handler)); });
  }

  /// Tries the resolver results `endpoints` in order, until one connects to a `stream_listener`. The deadline covers
  /// all attempts.
  ///
  /// @par Completion signature
  /// `void(error_code, tcp::endpoint)`. The endpoint is the one that has connected.
  /// @par Errors
  /// - `not_found`: there are no results.
  /// - `beast::error::timeout`: the deadline expired. The stream is then closed.
  /// - Otherwise the error of the last attempt, such as `connection_refused`.
  /// @par Cancellation
  /// Terminal cancellation works.
  /// @par Buffers
  /// `endpoints` is copied before the call returns.
  template <class Token = boost::asio::deferred_t>
  auto async_connect(const boost::asio::ip::tcp::resolver::results_type& endpoints, Token&& token = {}) {
    return boost::asio::async_compose<Token, void(error_code, boost::asio::ip::tcp::endpoint)>(
        detail::range_connect_op<beast_stream>{*this, endpoints}, token, *this);
  }

  /// Reads at least one byte, unless the buffers are empty.
  ///
  /// @par Completion signature
  /// `void(error_code, std::size_t)`. The second argument is the number of bytes read.
  /// @par Errors
  /// - `beast::error::timeout`: the deadline expired. The stream is then closed.
  /// - `eof`: the peer has shut down or closed, and all its bytes have been read.
  /// - `connection_reset` or `timed_out`: the peer has died, or has been silent for `channel_options::peer_timeout`.
  /// - `error::malformed_frame` or `error::credit_overrun`: the peer violated the protocol.
  /// - `not_connected` or `bad_descriptor`: the stream has not been connected, or has been closed.
  /// @par Cancellation
  /// All cancellation types work. No byte is lost.
  /// @par Buffers
  /// The buffers must stay valid until the handler runs.
  template <detail::mutable_buffers Buffers, class Token = boost::asio::deferred_t>
  auto async_read_some(const Buffers& buffers, Token&& token = {}) {
    return initiate_with_deadline<void(error_code, std::size_t)>(
        read_deadline_, std::forward<Token>(token),
        [buffers](stream& socket, auto timed_handler) { socket.async_read_some(buffers, std::move(timed_handler)); });
  }

  /// Writes at least one byte, unless the buffers are empty.
  ///
  /// @par Completion signature
  /// `void(error_code, std::size_t)`. The second argument is the number of bytes written.
  /// @par Errors
  /// - `beast::error::timeout`: the deadline expired. The stream is then closed.
  /// - `broken_pipe`: this side has shut down sending, or the peer has closed.
  /// - `connection_reset` or `timed_out`: the peer has died, or has been silent for `channel_options::peer_timeout`.
  /// - `not_connected` or `bad_descriptor`: the stream has not been connected, or has been closed.
  /// @par Cancellation
  /// All cancellation types work. A cancelled write has written nothing.
  /// @par Buffers
  /// The buffers must stay valid until the handler runs.
  template <detail::const_buffers Buffers, class Token = boost::asio::deferred_t>
  auto async_write_some(const Buffers& buffers, Token&& token = {}) {
    return initiate_with_deadline<void(error_code, std::size_t)>(
        write_deadline_, std::forward<Token>(token),
        [buffers](stream& socket, auto timed_handler) { socket.async_write_some(buffers, std::move(timed_handler)); });
  }

 private:
  using deadline_pointer = std::shared_ptr<detail::deadline>;

  struct initiation {
    using executor_type = beast_stream::executor_type;
    [[nodiscard]] executor_type get_executor() const noexcept { return socket.get_executor(); }

    template <class Handler, class Start>
    void operator()(Handler&& handler, const Start& start) const {
      const auto timeout = deadline->start(detail::access::core(socket));
      start(socket, with_timeout(timeout, detail::deadline_handler<std::decay_t<Handler>>{
                                              std::forward<Handler>(handler), deadline}));
    }

    stream& socket;
    const deadline_pointer& deadline;
  };

  template <class Signature, class Token, class Start>
  auto initiate_with_deadline(const deadline_pointer& deadline, Token&& token, Start start) {
    return boost::asio::async_initiate<Token, Signature>(initiation{socket_, deadline}, token, std::move(start));
  }

  stream socket_;
  deadline_pointer read_deadline_ = std::make_shared<detail::deadline>();
  deadline_pointer write_deadline_ = std::make_shared<detail::deadline>();
};

/// @cond

/// Closes a `stream` for Beast, which finds this function by argument-dependent lookup.
inline void beast_close_socket(stream& socket) { socket.close(); }

/// Closes a `beast_stream` for Beast, which finds this function by argument-dependent lookup.
inline void beast_close_socket(beast_stream& timed_stream) { timed_stream.close(); }

/// Closes the `stream` under a closing WebSocket. Beast finds this function by argument-dependent lookup.
template <class Handler>
void async_teardown(boost::beast::role_type role, stream& socket, Handler&& handler) {
  boost::asio::async_compose<Handler, void(error_code)>(detail::teardown_op{socket, role}, handler, socket);
}

/// Closes the `beast_stream` under a closing WebSocket. Beast finds this function by argument-dependent lookup.
template <class Handler>
void async_teardown(boost::beast::role_type role, beast_stream& timed_stream, Handler&& handler) {
  weft::async_teardown(role, timed_stream.socket(), std::forward<Handler>(handler));
}

/// Closes the `beast_stream` under a closing WebSocket, if `as_default_on` has rebound its executor. Beast finds this
/// function by argument-dependent lookup.
template <class Executor, class Handler>
void async_teardown(boost::beast::role_type role, detail::rebound_stream<beast_stream, Executor>& timed_stream,
                    Handler&& handler) {
  weft::async_teardown(role, timed_stream.socket(), std::forward<Handler>(handler));
}
/// @endcond

}  // namespace weft
#endif
