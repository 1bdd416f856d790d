#pragma once

#include <weft/diagnosis.hpp>

#include <cerrno>
#include <memory>
#include <stdexcept>
#include <string>

namespace weft::detail {

/// The compiled library's error code: an `errno` value, or one of the codes that have no `errno` equivalent.
enum class status : int {
  ok = 0,
  aborted = ECANCELED,
  access_denied = EACCES,
  address_in_use = EADDRINUSE,
  address_not_available = EADDRNOTAVAIL,
  already_connected = EISCONN,
  already_started = EALREADY,
  bad_address = EFAULT,
  bad_descriptor = EBADF,
  broken_pipe = EPIPE,
  connection_aborted = ECONNABORTED,
  connection_refused = ECONNREFUSED,
  connection_reset = ECONNRESET,
  host_unreachable = EHOSTUNREACH,
  invalid_argument = EINVAL,
  io_error = EIO,
  message_size = EMSGSIZE,
  no_memory = ENOMEM,
  no_such_device = ENODEV,
  not_connected = ENOTCONN,
  not_supported = EOPNOTSUPP,
  timed_out = ETIMEDOUT,

  eof = 0x10000,
  host_not_found,

  // These map to weft::error, in the same order.
  no_provider = 0x20001,
  not_weft,
  version_mismatch,
  malformed_frame,
  credit_overrun,
  authentication_failed,

  // These map to weft::rpc::error, in the same order.
  unavailable = 0x30001,
  connection_lost,
  unknown_method,
  bad_message,
  overloaded,
  handler_failed,
  bad_reply,

  call_failure = 0x40000,  ///< A handler's `rpc::failure`.
};

/// A short description of `code`, for use inside a longer message.
std::string describe(status code);

/// The compiled library's exception type. The headers convert it to `setup_error`.
class failure : public std::runtime_error {
 public:
  failure(status code, const std::string& text, const diagnosis& report = {})
      : std::runtime_error(text), code_(code), report_(std::make_shared<const diagnosis>(report)) {}
  // No move operations, so that `report_` is never null.
  failure(const failure&) = default;
  failure& operator=(const failure&) = default;
  ~failure() override = default;

  [[nodiscard]] status get_code() const noexcept { return code_; }
  [[nodiscard]] const diagnosis& get_report() const noexcept { return *report_; }

  /// A copy whose message is prefixed with `context`, such as "cannot listen on 0.0.0.0:80".
  [[nodiscard]] failure with_context(const std::string& context) const {
    return {code_, context + ": " + what(), *report_};
  }

 private:
  status code_;
  std::shared_ptr<const diagnosis> report_;  // Shared, so that copying cannot throw.
};

}  // namespace weft::detail
