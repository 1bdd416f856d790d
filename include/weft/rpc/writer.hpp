#pragma once

#include <weft/detail/check_toolchain.hpp>
#include <weft/detail/rpc/call_operations.hpp>
#include <weft/detail/rpc/encoder.hpp>

#include <memory>
#include <utility>

namespace weft::rpc {

/// The server's end of a stream of values, which is passed to the method's handler. The stream ends when that handler
/// ends.
///
/// @par Thread safety
/// Distinct objects: safe. Shared objects: safe.
template <class T>
class writer {
 public:
  /// Sends a value to the client's `reader`. The write waits while 256 KiB of earlier values are unread.
  ///
  /// @par Completion signature
  /// `void(error_code)`
  /// @par Errors
  /// - `message_size`: the encoded value is longer than the client's `max_message_size`. The stream continues.
  /// - `error::bad_message`: the value cannot be encoded. The stream continues.
  /// - `operation_aborted`: the write or the whole stream has been cancelled.
  /// - `bad_descriptor`: the stream has ended.
  ///
  /// If the handler exits with one of the first two errors as an exception, the reader gets `error::bad_reply`.
  /// @par Cancellation
  /// All cancellation types work. A cancelled write does not send its value.
  /// @par Buffers
  /// The value is encoded before this function returns.
  template <class Token = boost::asio::deferred_t>
  auto async_write(const T& value, Token&& token = {}) {
    auto bytes = detail::calls::encoded_bytes::make_preallocated();
    detail::status encode_status = detail::status::ok;
    if constexpr (detail::calls::supported<T>) encode_status = detail::calls::encoder(bytes).encode(value);
    auto start = [id = id_, encode_status, bytes = std::move(bytes)](auto& host,
                                                                     detail::calls::call_transfer& op) mutable {
      op.encode_status = encode_status;
      op.call = id;
      op.value = std::move(bytes);
      host.start(op);
    };
    return detail::calls::launch_transfer<detail::calls::write_op>(host_, std::forward<Token>(token), std::move(start),
                                                                   detail::no_buffers());
  }

  /// Sends a value without suspending, and returns true, if `async_write` would succeed at once:
  /// `if (!out.try_write(value)) co_await out.async_write(value);`.
  ///
  /// It returns false, with no effect, if the write would wait, overtake a pending one or fail, or if the encoded value
  /// is longer than 16 KiB. It also does so once the caller has kept the event loop for a time slice, so that timers
  /// and other handlers run.
  [[nodiscard]] bool try_write(const T& value) {
    auto bytes = detail::calls::encoded_bytes::make_preallocated();
    if constexpr (detail::calls::supported<T>) {
      if (detail::calls::encoder(bytes).encode(value) != detail::status::ok) return false;
    }
    return host_ && host_->try_write(id_, bytes);
  }

 private:
  friend detail::access;
  explicit writer(const detail::calls::served_call& served_call)
      : host_(served_call.host->get_shared_ptr()), id_(served_call.id) {}

  std::shared_ptr<detail::calls::call_host> host_;
  detail::calls::call_id id_;
};

}  // namespace weft::rpc
