#pragma once

#include <format>
#include <string>
#include <string_view>

namespace weft::detail {

std::string vformat_text(std::string_view pattern, std::format_args arguments);

/// `std::format`, with its implementation compiled once instead of in every translation unit.
template <class... Arguments>
std::string format_text(std::format_string<const Arguments&...> pattern, const Arguments&... arguments) {
  return vformat_text(pattern.get(), std::make_format_args(arguments...));
}

}  // namespace weft::detail
