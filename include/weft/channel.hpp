#pragma once

#include <weft/basic_channel.hpp>
#include <weft/message.hpp>

#include <memory>
#include <optional>
#include <tuple>
#include <utility>

namespace weft {

/// A connection that carries messages of any size between two weft programs. Each message arrives exactly once, whole
/// and in order. The channel has flow control, and detects a dead peer. It inherits connecting, remote access and
/// closing from `basic_channel`.
///
/// When the peer shuts down or closes, a receive fails with `eof` after the peer's last message. If the peer dies,
/// operations fail with `connection_reset`; if it stops responding, with `timed_out`. Either error follows the messages
/// that had arrived. Closing or destroying the channel still delivers the completed sends, for up to
/// `channel_options::linger`.
///
/// @par Cancelling a transfer
/// All cancellation types work, and the channel stays usable. A cancelled receive loses nothing. A cancelled send
/// arrives whole if it reports success, and otherwise not at all.
///
/// @par Thread safety
/// Distinct objects: safe. Shared objects: unsafe.
class channel : public basic_channel {
 public:
  /// Constructs an unconnected channel, with the fabric's executor.
  explicit channel(const fabric& fabric, const channel_options& options = {})
      : channel(fabric, fabric.get_executor(), options) {}

  /// Constructs an unconnected channel. Handlers with no associated executor run on `executor`, such as a strand.
  channel(const fabric& fabric, executor_type executor, const channel_options& options = {})
      : basic_channel(fabric, std::move(executor), detail::framing::messages, options) {}

  /// Sends `buffers` as one message. If the message fits the peer's `channel_options::receive_window`, it is copied,
  /// and the send waits only while that window is full of unread messages. If the message is larger, the send waits for
  /// the peer's receive. The peer then reads the buffers by RMA, or on tcp this side pushes up to 4 MiB to the socket.
  ///
  /// @par Completion signature
  /// `void(error_code, std::size_t)`. Success means that the buffers may be reused, and that the message will arrive
  /// unless the channel fails.
  /// @par Errors
  /// - `message_size`: the message is longer than `limits().max_message_size`. Nothing is sent.
  /// - `fault`: the buffers hold 64 KiB or more, and cannot all be read. Nothing is sent.
  /// - `broken_pipe`: this side has shut down sending, or the peer has closed.
  /// - `connection_reset` or `timed_out`: the peer has died, or has been silent for `channel_options::peer_timeout`.
  /// - `not_connected` or `bad_descriptor`: the channel has not been connected, or has been closed.
  /// @par Cancellation
  /// All cancellation types work, and the channel stays usable. If the send reports success, the message arrives whole.
  /// Otherwise none of it arrives. A cancelled transfer ends within 100 ms.
  /// @par Buffers
  /// The buffers must stay valid until the handler runs.
  template <detail::const_buffers Buffers, class Token = boost::asio::deferred_t>
  auto async_send(const Buffers& buffers, Token&& token = {}) {
    return handle_.launch<detail::sized_op<>>(std::forward<Token>(token), detail::send_starter(), buffers);
  }

  /// Sends `buffers` as one message if that needs no wait, without suspending. Use it as
  /// `if (!peer.try_send(buffer)) co_await peer.async_send(buffer);`.
  ///
  /// @returns True, as if `async_send` had succeeded: the buffers may be reused, and the message arrives with no
  /// further call once the `io_context` runs. False, with nothing sent, if the send would wait, would overtake a
  /// pending send or would fail; `async_send` then waits or reports the error. It also returns false once the caller
  /// has kept the event loop for a time slice, so that timers and other handlers run.
  template <detail::const_buffers Buffers>
  [[nodiscard]] bool try_send(const Buffers& buffers) {
    detail::channel_core* const core = handle_.core().get();
    return core && detail::call_with_segments(
                       buffers, [core](auto segments, std::size_t size) { return core->try_send(segments, size); });
  }

  /// Receives the next message into `buffers` if it has arrived, without suspending.
  ///
  /// @returns The size of the message, as if `async_receive` had succeeded. `std::nullopt`, with nothing consumed, if
  /// the receive would wait, would overtake a pending receive or would fail; `async_receive` then waits or reports the
  /// error. A message that is larger than `channel_options::receive_window` always needs `async_receive`. As `try_send`
  /// does, it also declines once the caller has kept the event loop for a time slice.
  template <detail::mutable_buffers Buffers>
  [[nodiscard]] std::optional<std::size_t> try_receive(const Buffers& buffers) {
    detail::channel_core* const core = handle_.core().get();
    if (!core) return std::nullopt;
    const std::size_t size = detail::call_with_segments(
        buffers, [core](auto segments, std::size_t capacity) { return core->try_receive(segments, capacity); });
    if (size == detail::channel_core::no_message) return std::nullopt;
    return size;
  }

  /// Receives the next message, into memory that weft allocates.
  ///
  /// @par Completion signature
  /// `void(error_code, message)`
  /// @par Errors
  /// - `eof`: the peer has shut down or closed, and all its messages have been received.
  /// - `connection_reset` or `timed_out`: the peer has died, or has been silent for `channel_options::peer_timeout`.
  /// - `error::malformed_frame` or `error::credit_overrun`: the peer violated the protocol.
  /// - `no_memory`: the message cannot be allocated. It stays queued.
  /// - `not_connected` or `bad_descriptor`: the channel has not been connected, or has been closed.
  /// @par Cancellation
  /// All cancellation types work, and the channel stays usable. The message stays queued.
  template <detail::token Token = boost::asio::deferred_t>
    requires(!detail::mutable_buffers<std::remove_cvref_t<Token>> && !detail::range<Token>)
  auto async_receive(Token&& token = {}) {
    return detail::launch_receive<detail::receive_mode::owned_message, message_op>(handle_, std::forward<Token>(token));
  }

  /// Receives the next message into `buffers`. A message that is larger than `channel_options::receive_window` is read
  /// directly into them, unless it is pushed or copied (see docs/channel.md).
  ///
  /// @par Completion signature
  /// `void(error_code, std::size_t)`. The second argument is the size of the message.
  /// @par Errors
  /// - `message_size`: the message is longer than the buffers. It stays queued.
  /// - `fault`: the message has 64 KiB or more, and the buffers cannot be written. It stays queued.
  /// - `eof`: the peer has shut down or closed, and all its messages have been received.
  /// - `connection_reset` or `timed_out`: the peer has died, or has been silent for `channel_options::peer_timeout`.
  /// - `error::malformed_frame` or `error::credit_overrun`: the peer violated the protocol.
  /// - `no_memory`: there is no memory for the message. It stays queued.
  /// - `not_connected` or `bad_descriptor`: the channel has not been connected, or has been closed.
  /// @par Cancellation
  /// All cancellation types work, and the channel stays usable. The message stays queued. A cancelled transfer ends
  /// within 100 ms.
  /// @par Buffers
  /// The buffers must stay valid until the handler runs. After an error their contents are unspecified.
  template <detail::mutable_buffers Buffers, class Token = boost::asio::deferred_t>
  auto async_receive(const Buffers& buffers, Token&& token = {}) {
    return detail::launch_receive<detail::receive_mode::fill_buffers>(handle_, std::forward<Token>(token), buffers);
  }

  /// @cond
  /// Deleted, because a container is not a buffer. Pass `asio::buffer(container)`, or no buffer to get a `message`.
  template <detail::range Container>
    requires(!detail::mutable_buffers<std::remove_cvref_t<Container>>)
  void async_receive(Container&&, auto&&...) = delete;  // Pass asio::buffer(container), or nothing to get a message.
  /// @endcond

  /// Waits for the next message and reports its size. The message stays queued. If the message is larger than the
  /// receive window, its sender can still cancel it, and the next receive then gets the message after it.
  ///
  /// @par Completion signature
  /// `void(error_code, std::size_t)`. The second argument is the size of the message.
  /// @par Errors
  /// - `eof`: the peer has shut down or closed, and all its messages have been received.
  /// - `connection_reset` or `timed_out`: the peer has died, or has been silent for `channel_options::peer_timeout`.
  /// - `error::malformed_frame` or `error::credit_overrun`: the peer violated the protocol.
  /// - `not_connected` or `bad_descriptor`: the channel has not been connected, or has been closed.
  /// @par Cancellation
  /// All cancellation types work, and the channel stays usable.
  template <class Token = boost::asio::deferred_t>
  auto async_next_size(Token&& token = {}) {
    return detail::launch_receive<detail::receive_mode::next_size>(handle_, std::forward<Token>(token));
  }

 private:
  friend detail::access;

  struct message_op : detail::receive_op {
    using signature = void(error_code, message);

    std::tuple<error_code, message> make_arguments() {
      const error_code ec = std::get<0>(receive_op::make_arguments());
      return {ec, detail::access::make<message>(std::move(bytes))};
    }
  };

  channel(const fabric& fabric, executor_type executor, std::shared_ptr<detail::channel_core> core)
      : basic_channel(fabric, std::move(executor), detail::framing::messages, {}, std::move(core)) {}
};

}  // namespace weft

// Included last, because the listener requires the complete class above.
#include <weft/channel_listener.hpp>
