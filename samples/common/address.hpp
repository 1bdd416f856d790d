#pragma once

#include <weft/address.hpp>

#include <algorithm>
#include <string>

namespace sample {

/// Whether `text` is HOST:PORT rather than a bare host, which may be an IPv6 address or a provider-specific name.
inline bool has_port(const std::string& text) {
  if (text.contains("://")) return false;
  return std::ranges::count(text, ':') == 1 || text.contains("]:");
}

/// Parses HOST:PORT, or a bare host with port 0.
inline weft::address parse_with_optional_port(const std::string& text) {
  return has_port(text) ? weft::address::parse(text) : weft::address(text, 0);
}

}  // namespace sample
