#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace weft::detail {

/// Removes leading and trailing white space.
std::string_view trim(std::string_view text) noexcept;

std::string to_lower_case(std::string_view text);

/// Splits `text` at any of `separators`, trims each part and drops the empty ones.
std::vector<std::string> split(std::string_view text, std::string_view separators);

std::string join(const std::vector<std::string>& parts, std::string_view separator);

/// Formats untrusted text for a message: escaped, truncated to 80 characters and quoted. A function object, so that
/// argument-dependent lookup never selects `std::quoted`.
inline constexpr struct quoter {
  std::string operator()(std::string_view text) const;
} quoted;

/// The version digits between `prefix` and `suffix` at the start of `text`. Empty if `text` does not match.
std::string_view parse_version(std::string_view prefix, std::string_view text, std::string_view suffix) noexcept;

/// The error text for input in an unsupported format version.
std::string describe_unsupported_version(std::string_view version);

/// Two lower-case digits for each byte.
std::string to_hex(std::string_view bytes);
/// Accepts either case. Returns `std::nullopt` unless `digits` consists of pairs of hexadecimal digits.
std::optional<std::string> from_hex(std::string_view digits);

/// Such as "8 MiB" or "1500 bytes".
std::string format_byte_count(std::uint64_t bytes);

}  // namespace weft::detail
