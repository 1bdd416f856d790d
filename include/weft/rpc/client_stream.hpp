#pragma once

#include <weft/detail/rpc/stream_handle.hpp>

#include <optional>
#include <utility>

namespace weft::rpc {

/// What `client_stream` and `bidirectional_stream` have in common: a client's end of a stream to which it writes values
/// of type `In`. Destroying it cancels the server's handler, unless that has ended.
///
/// As with a socket, an object that has been moved from is closed, and keeps its executor. On a default-constructed
/// one, which has no executor, each operation throws `setup_error` with the code `bad_descriptor`.
///
/// @par Thread safety
/// Distinct objects: safe. Shared objects: unsafe. Reads and writes may be pending together.
template <class In>
class basic_client_stream {
 public:
  using executor_type = boost::asio::any_io_executor;

  [[nodiscard]] executor_type get_executor() const noexcept { return handle_.get_executor(); }

  /// Sends a value to the handler's `reader`. The write waits while 256 KiB of earlier values are unread. Its success
  /// does not mean that the handler has read the value.
  ///
  /// @par Completion signature
  /// `void(error_code)`
  /// @par Errors
  /// - `message_size`: the encoded value is longer than the server's `max_message_size`. The stream continues.
  /// - `error::bad_message`: the value cannot be encoded. The stream continues.
  /// - `broken_pipe`: the client has ended its values, or the handler has returned without reading all of them.
  /// - A code of `failure_category()`, `error::handler_failed`, `error::bad_reply` or `error::connection_lost`: the
  ///   call has ended with that error.
  /// - `bad_descriptor`: the stream has been closed.
  /// @par Cancellation
  /// All cancellation types work. A cancelled write does not send its value, and the stream continues.
  /// @par Buffers
  /// The value is encoded before this function returns.
  template <class Token = boost::asio::deferred_t>
  auto async_write(const In& value, Token&& token = {}) {
    return handle_.async_write(value, std::forward<Token>(token));
  }

  /// As `writer::try_write`: `if (!stream.try_write(value)) co_await stream.async_write(value);`.
  [[nodiscard]] bool try_write(const In& value) { return handle_.try_write(value); }

  /// Cancels the server's handler, and aborts the pending operations. Later ones fail with `bad_descriptor`. Afterwards
  /// the server has no access to the memory of the request's `readable` and `writable` fields.
  void close() noexcept { handle_.close(); }

 protected:
  basic_client_stream() = default;
  explicit basic_client_stream(detail::calls::stream_handle handle) noexcept : handle_(std::move(handle)) {}

  detail::calls::stream_handle handle_;
};

/// The result of `client::async_open` for a `method<Reply(Request, stream<In>)>`.
template <class Reply, class In>
class client_stream : public basic_client_stream<In> {
 public:
  client_stream() = default;

  /// Ends the values after the pending writes, so that the handler reads `eof`, and waits for the reply.
  ///
  /// @par Completion signature
  /// `void(error_code, Reply)`, or `void(error_code)` if `Reply` is `void`.
  /// @par Errors
  /// - A code of `failure_category()`, or `error::handler_failed`: the server's handler threw.
  /// - `error::connection_lost`: the connection ended, or the server's shutdown ended the stream.
  /// - `error::bad_reply`: the reply cannot be encoded or decoded, or is longer than the client's `max_message_size`.
  /// - `eof`: an earlier `async_finish` has taken the reply.
  /// - `bad_descriptor`: the stream has been closed.
  /// @par Cancellation
  /// All cancellation types work, and end only the wait. Call it again for the reply, or `close` to cancel the handler.
  template <class Token = boost::asio::deferred_t>
  auto async_finish(Token&& token = {}) {
    return this->handle_.template async_end_values<Reply>(detail::calls::stream_write::opcode::finish,
                                                          std::forward<Token>(token));
  }

 private:
  friend detail::access;
  explicit client_stream(detail::calls::stream_handle handle) noexcept : basic_client_stream<In>(std::move(handle)) {}
};

/// The result of `client::async_open` for a `method<stream<Out>(Request, stream<In>)>`. Each direction has a window of
/// its own.
template <class Out, class In>
class bidirectional_stream : public basic_client_stream<In> {
 public:
  bidirectional_stream() = default;

  /// Reads the handler's next value.
  ///
  /// @par Completion signature
  /// `void(error_code, Out)`
  /// @par Errors
  /// As for `reader::async_read` in a client. `eof` means that the handler has returned.
  /// @par Cancellation
  /// All cancellation types work. The stream continues, and no value is lost.
  template <class Token = boost::asio::deferred_t>
  auto async_read(Token&& token = {}) {
    return this->handle_.template async_read<Out>(std::forward<Token>(token));
  }

  /// As `reader::try_read`.
  [[nodiscard]] std::optional<Out> try_read() { return this->handle_.template try_read<Out>(); }

  /// Ends the client's values after the pending writes, so that the handler reads `eof`. Reading continues.
  ///
  /// @par Completion signature
  /// `void(error_code)`. The operation does not wait for the server.
  /// @par Errors
  /// - The error with which the call has ended, if any.
  /// - `bad_descriptor`: the stream has been closed.
  /// @par Cancellation
  /// None, since it never waits.
  template <class Token = boost::asio::deferred_t>
  auto async_shutdown(Token&& token = {}) {
    return this->handle_.template async_end_values<void>(detail::calls::stream_write::opcode::shutdown,
                                                         std::forward<Token>(token));
  }

 private:
  friend detail::access;
  explicit bidirectional_stream(detail::calls::stream_handle handle) noexcept
      : basic_client_stream<In>(std::move(handle)) {}
};

}  // namespace weft::rpc
