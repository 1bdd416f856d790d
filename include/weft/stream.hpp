#pragma once

#include <weft/basic_channel.hpp>

#include <boost/asio/socket_base.hpp>

#include <cstddef>
#include <memory>
#include <utility>

namespace weft {

/// A byte stream between two weft programs, as a replacement for a TCP socket in Asio's algorithms, `ssl::stream` and
/// Beast. It uses the protocol of `channel`, and inherits connecting, remote access and closing from `basic_channel`.
///
/// When the peer shuts down or closes, a read fails with `eof` after the peer's last byte. If the peer dies, operations
/// fail with `connection_reset`; if it stops responding, with `timed_out`. Either error follows the bytes that had
/// arrived. Closing or destroying the stream still delivers the completed writes, for up to `channel_options::linger`.
///
/// @par Cancelling a transfer
/// All cancellation types work, and the stream stays usable. A cancelled read loses nothing, and a cancelled write has
/// written nothing.
///
/// @par Thread safety
/// Distinct objects: safe. Shared objects: unsafe.
class stream : public basic_channel {
 public:
  /// The type of the lowest layer, which `ssl::stream` requires.
  using lowest_layer_type = stream;

  /// The type that selects the direction for `shutdown`.
  using shutdown_type = boost::asio::socket_base::shutdown_type;

  /// Makes `shutdown` disable receiving.
  static constexpr shutdown_type shutdown_receive = boost::asio::socket_base::shutdown_receive;

  /// Makes `shutdown` disable sending.
  static constexpr shutdown_type shutdown_send = boost::asio::socket_base::shutdown_send;

  /// Makes `shutdown` disable both sending and receiving.
  static constexpr shutdown_type shutdown_both = boost::asio::socket_base::shutdown_both;

  /// Constructs an unconnected stream, with the fabric's executor.
  explicit stream(const fabric& fabric, const channel_options& options = {})
      : stream(fabric, fabric.get_executor(), options) {}

  /// Constructs an unconnected stream. Handlers with no associated executor run on `executor`, such as a strand.
  stream(const fabric& fabric, executor_type executor, const channel_options& options = {})
      : basic_channel(fabric, std::move(executor), detail::framing::bytes, options) {}

  /// Returns the stream itself, which has no lower layer.
  lowest_layer_type& lowest_layer() noexcept { return *this; }

  /// Returns the stream itself, which has no lower layer.
  [[nodiscard]] const lowest_layer_type& lowest_layer() const noexcept { return *this; }

  /// Writes at least one byte, unless `buffers` is empty. If the buffers are larger than the peer's
  /// `channel_options::receive_window`, the peer reads them in place, by RMA.
  ///
  /// @par Completion signature
  /// `void(error_code, std::size_t)`. The second argument is the number of bytes written.
  /// @par Errors
  /// - `broken_pipe`: this side has shut down sending, or the peer has closed.
  /// - `connection_reset` or `timed_out`: the peer has died, or has been silent for `channel_options::peer_timeout`.
  /// - `not_connected` or `bad_descriptor`: the stream has not been connected, or has been closed.
  /// @par Cancellation
  /// All cancellation types work, and the stream stays usable. A cancelled write has written nothing. A cancelled
  /// transfer ends within 100 ms.
  /// @par Buffers
  /// The buffers must stay valid until the handler runs.
  template <detail::const_buffers Buffers, class Token = boost::asio::deferred_t>
  auto async_write_some(const Buffers& buffers, Token&& token = {}) {
    return handle_.launch<detail::sized_op<>>(std::forward<Token>(token), detail::send_starter(), buffers);
  }

  /// Reads at least one byte, unless `buffers` is empty.
  ///
  /// @par Completion signature
  /// `void(error_code, std::size_t)`. The second argument is the number of bytes read.
  /// @par Errors
  /// - `eof`: the peer has shut down or closed, and all its bytes have been read.
  /// - `connection_reset` or `timed_out`: the peer has died, or has been silent for `channel_options::peer_timeout`.
  /// - `error::malformed_frame` or `error::credit_overrun`: the peer violated the protocol.
  /// - `not_connected` or `bad_descriptor`: the stream has not been connected, or has been closed.
  /// @par Cancellation
  /// All cancellation types work, and the stream stays usable. No byte is lost. A cancelled transfer ends within
  /// 100 ms.
  /// @par Buffers
  /// The buffers must stay valid until the handler runs.
  template <detail::mutable_buffers Buffers, class Token = boost::asio::deferred_t>
  auto async_read_some(const Buffers& buffers, Token&& token = {}) {
    return detail::launch_receive<detail::receive_mode::fill_buffers>(handle_, std::forward<Token>(token), buffers);
  }

  /// Returns the number of bytes that have arrived and are unread.
  [[nodiscard]] std::size_t available() const { return handle_.query(&detail::channel_core::available); }

  /// Shuts down sending, receiving or both, without waiting, as a socket's `shutdown` does. To wait until the peer has
  /// all sent data, use `async_shutdown`.
  /// @throws boost::system::system_error The code is one of these:
  /// - `not_connected`: the stream is not connected.
  /// - `bad_descriptor`: the stream has been closed.
  void shutdown(shutdown_type what) {
    error_code ec;
    shutdown(what, ec);
    if (ec) throw boost::system::system_error(ec, "shutdown");
  }

  /// Shuts down sending, receiving or both, without waiting, as a socket's `shutdown` does. To wait until the peer has
  /// all sent data, use `async_shutdown`.
  /// @param[out] ec On a failure, nothing changes, and `ec` is one of these:
  /// - `not_connected`: the stream is not connected.
  /// - `bad_descriptor`: the stream has been closed.
  void shutdown(shutdown_type what, error_code& ec) {
    const auto& core = handle_.core();
    ec = detail::to_error_code(core ? core->shutdown_now(what != shutdown_receive, what != shutdown_send)
                                    : detail::status::bad_descriptor);
  }

  /// Closes the stream immediately, as a socket with a linger time of zero does. Undelivered bytes are lost. The peer
  /// gets `connection_reset`, so it cannot mistake a truncated stream for a complete one.
  void abort() noexcept {
    if (handle_.core()) handle_.core()->abort();
  }

 private:
  friend detail::access;

  stream(const fabric& fabric, executor_type executor, std::shared_ptr<detail::channel_core> core)
      : basic_channel(fabric, std::move(executor), detail::framing::bytes, {}, std::move(core)) {}
};

}  // namespace weft

// Included last, because the listener requires the complete class above.
#include <weft/stream_listener.hpp>
