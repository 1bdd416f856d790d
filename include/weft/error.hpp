#pragma once

#include <weft/detail/core/status.hpp>
#include <weft/diagnosis.hpp>

#include <boost/asio/error.hpp>
#include <boost/system/error_code.hpp>
#include <boost/system/system_error.hpp>

#include <string>
#include <type_traits>

namespace weft {

/// The type in which every weft operation reports its result.
using error_code = boost::system::error_code;

/// The errors of weft that have no Asio equivalent. Each can be compared with an `error_code`.
enum class error {
  no_provider = 1,   ///< No libfabric provider can serve the request.
  not_weft,          ///< The peer does not use weft's channel protocol.
  version_mismatch,  ///< The peer uses another major version of weft's channel protocol.
  malformed_frame,   ///< The peer sent data that weft's protocol does not allow.
  credit_overrun,    ///< The peer sent more data than its flow-control credit allows.
  /// One side has not accepted the other's TLS credentials, or only one side has any.
  authentication_failed,
};

namespace detail {

inline constexpr int weft_status_base = static_cast<int>(status::no_provider) - 1;

class error_category final : public boost::system::error_category {
 public:
  constexpr error_category() noexcept : boost::system::error_category(0x7765667400c0de01) {}
  [[nodiscard]] const char* name() const noexcept override { return "weft"; }
  [[nodiscard]] std::string message(int value) const override { return describe(status{weft_status_base + value}); }
};

}  // namespace detail

/// Returns the error category of `weft::error`.
inline const boost::system::error_category& error_category() noexcept {
  static const detail::error_category category;
  return category;
}

/// Converts a `weft::error` to an `error_code`, so that the two can be compared.
inline error_code make_error_code(error value) noexcept { return {static_cast<int>(value), error_category()}; }

/// The exception that weft throws when a set-up step fails, such as a constructor or `expose`. `what()` gives the cause
/// and how to fix it.
class setup_error : public boost::system::system_error {
 public:
  setup_error(error_code code, const std::string& text, const weft::diagnosis& diagnosis = {})
      : system_error(code), cause_(detail::status{}, text, diagnosis) {}
  [[nodiscard]] const char* what() const noexcept override { return cause_.what(); }

  /// Returns the cause as data, with a verdict for each provider that was considered. The diagnosis is empty if an
  /// invalid argument alone caused the error.
  [[nodiscard]] const weft::diagnosis& diagnosis() const noexcept { return cause_.get_report(); }

 private:
  detail::failure cause_;  // Nothrow-copyable.
};

namespace detail {

inline error_code to_error_code(status code) noexcept {
  if (code == status::ok) return {};
  if (code == status::eof) return boost::asio::error::eof;
  if (code == status::host_not_found) return boost::asio::error::host_not_found;
  const int value = static_cast<int>(code);
  if (value > weft_status_base) return {value - weft_status_base, weft::error_category()};
  return {value, boost::system::system_category()};
}

/// Invokes `function`, and rethrows the compiled library's `failure` as a `setup_error`.
template <class Function>
decltype(auto) invoke_or_throw(Function&& function) {
  try {
    return function();
  } catch (const failure& cause) {
    throw setup_error(to_error_code(cause.get_code()), cause.what(), cause.get_report());
  }
}

/// Invokes `function`. If that throws `failure`, sets `ec` and returns a value-initialized result.
template <class Function>
std::invoke_result_t<Function> invoke_or_set_error(error_code& ec, Function&& function) {
  ec.clear();
  try {
    return function();
  } catch (const failure& cause) {
    ec = to_error_code(cause.get_code());
    return std::invoke_result_t<Function>();
  }
}

}  // namespace detail
}  // namespace weft

template <>
struct boost::system::is_error_code_enum<weft::error> : std::true_type {};
