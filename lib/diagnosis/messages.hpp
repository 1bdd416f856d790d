#pragma once

#include <rdma/fabric.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace weft::detail::ofi {

/// Returns libfabric's name for `value`. `Value` must be the type that `fi_tostr` takes for `type`.
template <class Value>
std::string format_fabric_value(Value value, fi_type type) {
  std::string text(1024, '\0');
  fi_tostr_r(text.data(), text.size(), &value, type);
  text.resize(text.find('\0'));
  return text;
}

/// Such as "1.17".
std::string format_version(std::uint32_t version);

/// Returns "a", "a and b" or "a, b and c", with `conjunction` in place of "and".
std::string format_list(std::vector<std::string> items, std::string_view conjunction = "and");

/// Returns the element of `choices` of which `word` is most likely a misspelling, or an empty string if none is close.
std::string find_closest_match(std::string_view word, const std::vector<std::string>& choices);

}  // namespace weft::detail::ofi
