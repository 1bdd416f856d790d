#pragma once

#include <weft/address.hpp>
#include <weft/detail/access.hpp>
#include <weft/detail/core/rdm_core.hpp>
#include <weft/peer_change.hpp>

#include <compare>
#include <cstddef>
#include <functional>
#include <ostream>
#include <utility>

namespace weft {

/// A remote endpoint, as seen by one `rdm_endpoint`. A peer represents an address, so it stays valid when the program
/// at that address restarts. Peers are cheap to copy, comparable and hashable.
class peer {
 public:
  /// Constructs an empty peer, which refers to no endpoint.
  peer() = default;

  /// Returns whether the peer refers to an endpoint.
  explicit operator bool() const noexcept { return value_ != nullptr; }

  /// Returns the peer's address. The address is numeric, even if the peer was added by a host name.
  [[nodiscard]] weft::address address() const { return detail::access::make<weft::address>(get_location()); }

  friend bool operator==(const peer& a, const peer& b) noexcept { return a.get_location() == b.get_location(); }
  friend std::strong_ordering operator<=>(const peer& a, const peer& b) noexcept {
    return a.get_location() <=> b.get_location();
  }
  friend std::ostream& operator<<(std::ostream& out, const peer& value) { return out << value.address(); }

 private:
  friend detail::access;
  friend std::hash<peer>;
  explicit peer(detail::peer_handle value) noexcept : value_(std::move(value)) {}

  [[nodiscard]] const detail::location& get_location() const noexcept {
    static const detail::location empty_location;
    return value_ ? value_->address : empty_location;
  }

  detail::peer_handle value_;
};

/// The result of `rdm_endpoint::async_next_event`: a peer has joined, restarted or left. The enumerators of
/// `peer_change` are also available as `peer_event::joined`, `peer_event::restarted` and `peer_event::left`.
struct peer_event {
  using enum peer_change;

  weft::peer peer;            ///< The peer that the event is about.
  peer_change kind = joined;  ///< Whether the peer has joined, restarted or left.
};

}  // namespace weft

template <>
struct std::hash<weft::peer> {
  std::size_t operator()(const weft::peer& value) const noexcept {
    return std::hash<std::string>()(value.get_location().host) * 65537 + value.get_location().port;
  }
};
