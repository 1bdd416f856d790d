#include "base/text.hpp"

#include <weft/printable.hpp>

#include <algorithm>
#include <charconv>
#include <ranges>

#include "base/format.hpp"

namespace weft {

std::string printable(std::string_view text) {
  std::string escaped;
  for (const char character : text) {
    const auto code = static_cast<unsigned char>(character);
    if (character == '\\') {
      escaped += "\\\\";
    } else if (code >= ' ' && code <= '~') {
      escaped += character;
    } else {
      escaped += "\\x" + detail::to_hex({&character, 1});
    }
  }
  return escaped;
}

namespace detail {

std::string_view trim(std::string_view text) noexcept {
  constexpr std::string_view space = " \t\r\n\v\f";
  const auto first = text.find_first_not_of(space);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(space) - first + 1);
}

std::string to_lower_case(std::string_view text) {
  std::string lower(text);
  for (char& character : lower) {
    if (character >= 'A' && character <= 'Z') character = static_cast<char>(character - 'A' + 'a');
  }
  return lower;
}

std::vector<std::string> split(std::string_view text, std::string_view separators) {
  std::vector<std::string> parts;
  while (!text.empty()) {
    const auto end = std::min(text.find_first_of(separators), text.size());
    if (const auto part = trim(text.substr(0, end)); !part.empty()) parts.emplace_back(part);
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return parts;
}

std::string join(const std::vector<std::string>& parts, std::string_view separator) {
  return std::ranges::to<std::string>(parts | std::views::join_with(separator));
}

std::string quoter::operator()(std::string_view text) const {
  constexpr std::size_t max_length = 80;
  return '"' + printable(text.substr(0, max_length)) + (text.size() > max_length ? "...\"" : "\"");
}

std::string_view parse_version(std::string_view prefix, std::string_view text, std::string_view suffix) noexcept {
  if (!text.starts_with(prefix)) return {};
  text.remove_prefix(prefix.size());
  const auto digits = std::min(text.find_first_not_of("0123456789"), text.size());
  return text.substr(digits).starts_with(suffix) ? text.substr(0, digits) : std::string_view();
}

std::string describe_unsupported_version(std::string_view version) {
  return format_text("format version {} is not supported; this weft reads version 1", quoted(version));
}

std::string to_hex(std::string_view bytes) {
  constexpr std::string_view hex_digits = "0123456789abcdef";
  std::string text;
  for (const char byte : bytes) {
    const auto value = static_cast<unsigned char>(byte);
    text += {hex_digits[value / 16], hex_digits[value % 16]};
  }
  return text;
}

std::optional<std::string> from_hex(std::string_view digits) {
  std::string bytes;
  for (; digits.size() >= 2; digits.remove_prefix(2)) {
    unsigned char value = 0;
    const char* const end = digits.data() + 2;
    if (std::from_chars(&digits.front(), end, value, 16).ptr != end) break;
    bytes += static_cast<char>(value);
  }
  return digits.empty() ? std::optional(bytes) : std::nullopt;
}

std::string format_byte_count(std::uint64_t bytes) {
  constexpr std::uint64_t kib = 1024;
  if (bytes >= kib * kib && bytes % (kib * kib) == 0) return std::to_string(bytes / (kib * kib)) + " MiB";
  if (bytes >= kib && bytes % kib == 0) return std::to_string(bytes / kib) + " KiB";
  return std::to_string(bytes) + " bytes";
}

}  // namespace detail
}  // namespace weft
