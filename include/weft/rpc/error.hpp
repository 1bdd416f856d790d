#pragma once

#include <weft/detail/core/rpc_core.hpp>
#include <weft/error.hpp>

#include <cstdint>
#include <deque>
#include <mutex>
#include <stdexcept>
#include <string>
#include <string_view>

namespace weft::rpc {

/// The reasons why a call fails that are specific to RPC. A call can also fail with `timed_out` for the caller's own
/// deadline, `operation_aborted`, `message_size`, or a code of `failure_category()`.
enum class error {
  unavailable = 1,  ///< No server is reachable and accepts calls. The call never runs, so it is safe to repeat.
  connection_lost,  ///< The connection ended, or a shutdown ended a stream. The call may have run.
  unknown_method,   ///< The server has no handler with the method's name and kind (call or stream).
  bad_message,      ///< The request cannot be encoded or decoded as its type. The call has not run.
  overloaded,       ///< The server has too many calls in progress. The call has not run.
  handler_failed,   ///< The server's handler has thrown something other than an `rpc::failure`.
  bad_reply,        ///< The call has run, but its reply or a stream value is too long or cannot be encoded or decoded.
};

/// What a handler throws to fail its call. The caller gets an `error_code` of `failure_category()`, whose `value()` is
/// the code and whose `message()` is the first 1,024 bytes of the text.
class failure : public std::runtime_error {
 public:
  /// Constructs a failure whose `code` and `text` the caller gets as the `value()` and `message()` of its `error_code`.
  failure(int code, const std::string& text) : std::runtime_error(text), code_(code) {}

  [[nodiscard]] int code() const noexcept { return code_; }

 private:
  int code_;
};

}  // namespace weft::rpc

namespace weft::detail::calls {

inline constexpr int first_call_status = static_cast<int>(status::unavailable) - 1;

class call_category final : public boost::system::error_category {
 public:
  constexpr call_category() noexcept : boost::system::error_category(0x7765667400c0de02) {}
  [[nodiscard]] const char* name() const noexcept override { return "weft.rpc"; }
  [[nodiscard]] std::string message(int value) const override { return describe(status{first_call_status + value}); }
};

/// The category of a handler's `failure`. An `error_code` cannot store a text, so each index of `store_failure_text`
/// has its own instance of this category. All instances compare equal.
class failure_category final : public boost::system::error_category {
 public:
  explicit failure_category(std::uint32_t text_index) noexcept
      : boost::system::error_category(0x7765667400c0de03), text_index_(text_index) {}

  static const failure_category& get_instance(std::uint32_t text_index) {
    static std::mutex mutex;
    // Never destroyed, since an error code may be used at any time.
    static auto& instances = *new std::deque<failure_category>;
    const std::lock_guard lock(mutex);
    while (instances.size() <= text_index) instances.emplace_back(static_cast<std::uint32_t>(instances.size()));
    return instances[text_index];
  }

  [[nodiscard]] const char* name() const noexcept override { return "weft.rpc.failure"; }
  [[nodiscard]] bool failed(int /*value*/) const noexcept override { return true; }
  [[nodiscard]] std::string message(int value) const override {
    const std::string text = get_failure_text(value, text_index_);
    return text.empty() ? "the handler has failed with code " + std::to_string(value) : text;
  }

 private:
  std::uint32_t text_index_;
};

inline error_code make_failure_code(int code, std::string_view text) {
  return {code, failure_category::get_instance(store_failure_text(code, text))};
}

}  // namespace weft::detail::calls

namespace weft::rpc {

/// Returns the error category of `rpc::error`.
inline const boost::system::error_category& error_category() noexcept {
  static const detail::calls::call_category category;
  return category;
}

/// Returns the category of the error codes that a caller gets when a handler throws `failure`. Such a code's
/// `message()` is the failure's text, escaped by `printable`. The process caches the latest 8 MiB of texts. If a
/// code's text is not in the cache, `message()` gives only the code's value, and never another failure's text.
inline const boost::system::error_category& failure_category() {
  static const detail::calls::failure_category& category = detail::calls::failure_category::get_instance(0);
  return category;
}

/// Makes an `error_code` from an `rpc::error`, so that the two can be compared.
inline error_code make_error_code(error value) noexcept { return {static_cast<int>(value), error_category()}; }

/// Returns whether a call that has completed with `ec` may have run. If false, no handler has started or ever will, so
/// any call is safe to repeat. It is true for success, and for every code that leaves doubt.
[[nodiscard]] inline bool is_execution_possible(const error_code& ec) noexcept {
  using detail::status;
  const auto is_one_of = [&](auto... codes) { return ((ec == codes) || ...); };
  return !is_one_of(make_error_code(error::unavailable), make_error_code(error::overloaded),
                    make_error_code(error::unknown_method), make_error_code(error::bad_message),
                    weft::make_error_code(weft::error::version_mismatch), weft::make_error_code(weft::error::not_weft),
                    weft::make_error_code(weft::error::authentication_failed),
                    detail::to_error_code(status::message_size), detail::to_error_code(status::invalid_argument),
                    detail::to_error_code(status::bad_descriptor), detail::to_error_code(status::no_memory));
}

}  // namespace weft::rpc

template <>
struct boost::system::is_error_code_enum<weft::rpc::error> : std::true_type {};
