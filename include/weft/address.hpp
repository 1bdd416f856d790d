#pragma once

#include <weft/detail/access.hpp>
#include <weft/detail/core/location.hpp>
#include <weft/error.hpp>

#include <boost/asio/ip/tcp.hpp>

#include <cstdint>
#include <functional>
#include <ostream>
#include <string>
#include <string_view>
#include <utility>

namespace weft {

/// An address to listen on or connect to: an IPv4 address, an IPv6 address or a host name, with a port. A host name is
/// resolved when the address is used. Addresses are comparable and hashable.
class address {
 public:
  /// Constructs an empty address, such as an unconnected object reports.
  address() = default;

  /// Constructs an address from `host` and `port`. An empty `host` or `*` is the wildcard for every NIC port.
  /// @throws setup_error `invalid_argument`: `host` is malformed, or is a provider-specific name and `port` is not 0.
  /// `what()` gives the reason.
  address(std::string_view host, std::uint16_t port)
      : value_(detail::invoke_or_throw([&] { return detail::location::make(host, port); })) {}

  /// Constructs an address from `host` and `port`. An empty `host` or `*` is the wildcard for every NIC port.
  /// @param[out] ec `invalid_argument` if `host` is malformed, or is a provider-specific name and `port` is not 0. The
  /// address is then empty.
  address(std::string_view host, std::uint16_t port, error_code& ec)
      : value_(detail::invoke_or_set_error(ec, [&] { return detail::location::make(host, port); })) {}

  /// Constructs an address from the IP address and the port of a TCP endpoint.
  // NOLINTNEXTLINE(google-explicit-constructor): a lossless conversion
  address(const boost::asio::ip::tcp::endpoint& endpoint) : address(endpoint.address().to_string(), endpoint.port()) {}

  /// Parses `host:port`, `[::1]:80`, `*:80`, `:80`, or a provider-specific name such as `fi_ns://node`. Surrounding
  /// whitespace is ignored, and the host is case-insensitive.
  /// @throws setup_error `invalid_argument`: `text` is malformed. `what()` gives the reason.
  static address parse(std::string_view text) {
    return address(detail::invoke_or_throw([&] { return detail::location::parse(text); }));
  }

  /// Parses `host:port`, `[::1]:80`, `*:80`, `:80`, or a provider-specific name such as `fi_ns://node`. Surrounding
  /// whitespace is ignored, and the host is case-insensitive.
  /// @param[out] ec `invalid_argument` if `text` is malformed. The result is then empty.
  static address parse(std::string_view text, error_code& ec) {
    return address(detail::invoke_or_set_error(ec, [&] { return detail::location::parse(text); }));
  }

  /// Returns the host: an IP address or a host name, as text.
  [[nodiscard]] const std::string& host() const noexcept { return value_.host; }
  [[nodiscard]] std::uint16_t port() const noexcept { return value_.port; }

  /// Returns the address in the format that `parse` accepts.
  [[nodiscard]] std::string to_string() const { return value_.to_string(); }

  auto operator<=>(const address&) const = default;

  friend std::ostream& operator<<(std::ostream& out, const address& value) { return out << value.to_string(); }

 private:
  friend detail::access;
  explicit address(detail::location value) : value_(std::move(value)) {}

  detail::location value_;
};

}  // namespace weft

template <>
struct std::hash<weft::address> {
  std::size_t operator()(const weft::address& value) const noexcept {
    return std::hash<std::string>()(value.host()) * 65537 + value.port();
  }
};
