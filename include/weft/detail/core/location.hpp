#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <string_view>

namespace weft::detail {

/// The representation of an `address`.
struct location {
  std::string host;
  std::uint16_t port = 0;

  /// Both validate and canonicalize their input, and throw `failure` if it is invalid.
  static location make(std::string_view host, std::uint16_t port);
  static location parse(std::string_view text);

  [[nodiscard]] std::string to_string() const;

  /// Whether `host` is a provider-specific name, such as `fi_ns://node`, which has no port.
  [[nodiscard]] bool is_provider_name() const noexcept { return host.contains("://"); }

  auto operator<=>(const location&) const = default;
};

}  // namespace weft::detail
