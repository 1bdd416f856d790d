#pragma once

#include <weft/address.hpp>
#include <weft/detail/rpc/call_operations.hpp>
#include <weft/extent.hpp>

#include <algorithm>
#include <chrono>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <string_view>

namespace weft::rpc {

/// The server's view of one call, which is passed to the interceptors and to the method's handler. It gives the call's
/// deadline and metadata, and access to the client's `readable` and `writable` memory. The object is valid until the
/// interceptor or handler has ended.
///
/// If the client cancels the call or dies, or the deadline passes, a handler that is a coroutine gets a terminal
/// cancellation.
///
/// @par Thread safety
/// Distinct objects: safe. Shared objects: safe.
class call {
  using clock = std::chrono::steady_clock;
  using opcode = detail::transfer::opcode;

 public:
  call(const call&) = delete;
  call& operator=(const call&) = delete;
  ~call() = default;

  /// Returns the time at which the client stops waiting for the reply. The result is empty if the client has set no
  /// timeout, or if the call is a stream.
  [[nodiscard]] std::optional<clock::time_point> deadline() const noexcept { return served_call_.deadline; }

  /// Returns the time until the call's deadline, or zero if that has passed. Without a deadline, it returns
  /// `duration::max()`. To give another operation the same deadline, pass it `with_timeout(call.time_left())`.
  [[nodiscard]] clock::duration time_left() const noexcept {
    return deadline() ? std::max(*deadline() - clock::now(), clock::duration::zero()) : clock::duration::max();
  }

  /// Returns the address of the client that made the call.
  [[nodiscard]] address remote_address() const {
    return detail::access::make<address>(served_call_.host->remote_address());
  }

  /// Returns the identity in the client's certificate: its first subject alternative name, or else its subject. It is
  /// empty with a pre-shared key or without credentials.
  [[nodiscard]] std::string get_peer_identity() const { return served_call_.host->get_peer_identity(); }

  /// Returns the name of the method. The view is valid as long as this object.
  [[nodiscard]] std::string_view get_method_name() const noexcept { return served_call_.method_name; }

  /// Returns the value of the entry `key` in the client's `call_options::metadata`, if there is one. The view is valid
  /// as long as this object.
  [[nodiscard]] std::optional<std::string_view> get_metadata(std::string_view key) const noexcept {
    return detail::calls::find_metadata(served_call_.metadata, key);
  }

  /// Returns a token that is stopped when the call is cancelled, for any of the reasons that cancel a coroutine. The
  /// event loop requests the stop and runs the token's callbacks, so a handler that blocks that loop never sees it.
  [[nodiscard]] std::stop_token get_stop_token() const { return served_call_.host->get_stop_token(served_call_.id); }

  /// Closes the client's connection, and cancels all of its calls, this one included. They fail with
  /// `error::connection_lost`. After an interceptor has called this, the call's handler does not start.
  void close_connection() { served_call_.host->close_connection(); }

  /// Fills `buffers` from the client's memory `source`, beginning at `offset` in that memory.
  ///
  /// @par Completion signature
  /// `void(error_code, std::size_t)`. The second argument is the number of bytes read.
  /// @par Errors
  /// - `access_denied`: the range lies outside `source`.
  /// - `invalid_argument`: `source` belongs to another call.
  /// - `operation_aborted`, or the connection's error: the call has been cancelled, or its client has disconnected.
  /// @par Cancellation
  /// All cancellation types work. Any part of the buffers may have been filled.
  /// @par Buffers
  /// The buffers must stay valid until the completion handler runs. The call's reply waits for this operation to end.
  template <detail::mutable_buffers Buffers, class Token = boost::asio::deferred_t>
  auto async_get(const Buffers& buffers, const readable& source, std::uint64_t offset, Token&& token = {}) {
    return launch({opcode::get, served_call_.id, detail::access::value(source), offset}, buffers,
                  std::forward<Token>(token));
  }

  /// Fills ranges of `buffer` from the client's memory `source`, as one operation. Each extent is read at its `remote`
  /// offset in `source`, and stored at its `local` offset in `buffer`.
  ///
  /// @par Completion signature
  /// `void(error_code, std::size_t)`. The second argument is the total size of the extents.
  /// @par Errors
  /// - `access_denied`: an extent lies outside `source`. Nothing is sent.
  /// - `invalid_argument`: an extent lies outside `buffer`, or `source` belongs to another call. Nothing is sent.
  /// - `operation_aborted`, or the connection's error: the call has been cancelled, or its client has disconnected.
  /// @par Cancellation
  /// All cancellation types work. Any of the extents may have been filled.
  /// @par Buffers
  /// The buffer and the extents must stay valid until the completion handler runs.
  template <class Token = boost::asio::deferred_t>
  auto async_get(boost::asio::mutable_buffer buffer, const readable& source, std::span<const extent> extents,
                 Token&& token = {}) {
    return launch({opcode::get, served_call_.id, detail::access::value(source), 0, extents}, buffer,
                  std::forward<Token>(token));
  }

  /// Writes `buffers` into the client's memory `target`, beginning at `offset` in that memory. The bytes are visible to
  /// the client when its call succeeds.
  ///
  /// @par Completion signature
  /// `void(error_code, std::size_t)`. The second argument is the number of bytes written.
  /// @par Errors
  /// - `access_denied`: the range lies outside `target`.
  /// - `invalid_argument`: `target` belongs to another call.
  /// - `operation_aborted`, or the connection's error: the call has been cancelled, or its client has disconnected.
  /// @par Cancellation
  /// All cancellation types work. Any part of the data may have been written.
  /// @par Buffers
  /// The buffers must stay valid until the completion handler runs. The call's reply waits for this operation to end.
  template <detail::const_buffers Buffers, class Token = boost::asio::deferred_t>
  auto async_put(const Buffers& buffers, const writable& target, std::uint64_t offset, Token&& token = {}) {
    return launch({opcode::put, served_call_.id, detail::access::value(target), offset}, buffers,
                  std::forward<Token>(token));
  }

  /// Writes ranges of `buffer` into the client's memory `target`, as one operation. Each extent is read at its `local`
  /// offset in `buffer`, and stored at its `remote` offset in `target`.
  ///
  /// @par Completion signature
  /// `void(error_code, std::size_t)`. The second argument is the total size of the extents.
  /// @par Errors
  /// - `access_denied`: an extent lies outside `target`. Nothing is sent.
  /// - `invalid_argument`: an extent lies outside `buffer`, or `target` belongs to another call. Nothing is sent.
  /// - `operation_aborted`, or the connection's error: the call has been cancelled, or its client has disconnected.
  /// @par Cancellation
  /// All cancellation types work. Any of the extents may have been written.
  /// @par Buffers
  /// The buffer and the extents must stay valid until the completion handler runs.
  template <class Token = boost::asio::deferred_t>
  auto async_put(boost::asio::const_buffer buffer, const writable& target, std::span<const extent> extents,
                 Token&& token = {}) {
    return launch({opcode::put, served_call_.id, detail::access::value(target), 0, extents}, buffer,
                  std::forward<Token>(token));
  }

 private:
  friend detail::access;
  explicit call(const detail::calls::served_call& served_call) noexcept : served_call_(served_call) {}

  template <class Buffers, class Token>
  auto launch(const detail::calls::call_access_starter& start, const Buffers& buffers, Token&& token) {
    return detail::calls::launch_transfer<detail::sized_op<detail::calls::call_transfer>>(
        served_call_.host->get_shared_ptr(), std::forward<Token>(token), start, buffers);
  }

  const detail::calls::served_call& served_call_;
};

}  // namespace weft::rpc
