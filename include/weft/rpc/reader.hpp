#pragma once

#include <weft/detail/rpc/stream_handle.hpp>

#include <optional>
#include <utility>

namespace weft::rpc {

/// The receiving end of a stream of values. A client gets it from `client::async_open`, and destroying it then cancels
/// the server's handler. A handler gets it as an argument, for the values of its client.
///
/// As with a socket, a reader that has been moved from is closed, and keeps its executor.
///
/// @par Thread safety
/// Distinct objects: safe. Shared objects: unsafe.
template <class T>
class reader {
 public:
  using executor_type = boost::asio::any_io_executor;

  /// Constructs a reader that has no stream and no executor, as the target of a later assignment.
  reader() = default;

  [[nodiscard]] executor_type get_executor() const noexcept { return handle_.get_executor(); }

  /// Reads the next value of the stream.
  ///
  /// @par Completion signature
  /// `void(error_code, T)`
  /// @par Errors
  /// - `eof`: the sender has ended the stream, and all its values have been read.
  /// - `bad_descriptor`: the reader has been closed, or its handler has ended.
  ///
  /// In a client:
  /// - A code of `failure_category()`, or `error::handler_failed`: the server's handler threw. The values that had
  ///   arrived are read first.
  /// - `error::connection_lost`: the connection ended, or the server's shutdown ended the stream. The values that had
  ///   arrived are read first.
  /// - `error::bad_reply`: this one value cannot be decoded, and the stream continues. Or the server's handler has
  ///   exited because a value was too long or could not be encoded, and every later read fails in the same way.
  ///
  /// In a handler:
  /// - `operation_aborted`: the call has been cancelled, because its client has died or dropped the stream, or the
  ///   server is stopping. Unread values are discarded, and no later read gives `eof`.
  /// - `error::bad_message`: this one value cannot be decoded, and the stream continues.
  /// @par Cancellation
  /// All cancellation types work. The stream continues, and no value is lost.
  /// @throws setup_error If the reader is default-constructed, and so has no executor, the code is `bad_descriptor`.
  template <class Token = boost::asio::deferred_t>
  auto async_read(Token&& token = {}) {
    return handle_.async_read<T>(std::forward<Token>(token));
  }

  /// Returns the next value without suspending, if `async_read` would succeed at once. Otherwise it returns nothing,
  /// and `async_read` then waits or reports the error. It also returns nothing while a read is pending, and once the
  /// caller has kept the event loop for a time slice, so that timers and other handlers run.
  [[nodiscard]] std::optional<T> try_read() { return handle_.try_read<T>(); }

  /// Aborts the pending reads. Later reads fail with `bad_descriptor`. In a client it also cancels the server's
  /// handler, which then has no access to the memory of the request's `readable` and `writable` fields.
  void close() noexcept { handle_.close(); }

 private:
  friend detail::access;
  explicit reader(detail::calls::stream_handle handle) noexcept : handle_(std::move(handle)) {}
  explicit reader(const detail::calls::served_call& served_call) : handle_(served_call) {}

  detail::calls::stream_handle handle_;
};

}  // namespace weft::rpc
