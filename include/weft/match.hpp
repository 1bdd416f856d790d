#pragma once

#include <weft/detail/access.hpp>
#include <weft/peer.hpp>

#include <cstddef>
#include <cstdint>

namespace weft {

/// A filter that selects the messages for `rdm_endpoint::async_receive_from`.
class match {
 public:
  /// Matches a message with any tag, from any peer.
  static match any() noexcept { return {0, ~std::uint64_t{0}}; }

  /// Matches a message whose tag equals `value`. The bits that are set in `ignore_mask` are not compared.
  static match tag(std::uint64_t value, std::uint64_t ignore_mask = 0) noexcept { return {value, ignore_mask}; }

  /// Returns a copy of this filter that matches only messages from `sender`.
  [[nodiscard]] match from(const peer& sender) const noexcept {
    match result = *this;
    result.value_.sender = detail::access::value(sender);
    return result;
  }

 private:
  friend detail::access;
  match(std::uint64_t tag, std::uint64_t ignored_bits) noexcept : value_{tag, ignored_bits, nullptr} {}

  struct {
    std::uint64_t tag;
    std::uint64_t ignored_bits;
    detail::peer_handle sender;
  } value_;
};

/// The size, tag and sender of a message that an `rdm_endpoint` has received.
struct envelope {
  std::size_t size = 0;   ///< The length of the message, in bytes.
  std::uint64_t tag = 0;  ///< The tag that the sender gave the message.
  /// The peer that sent the message. If `rdm_options::introductions` is false, the peer is empty unless `add_peer` had
  /// added the sender.
  peer sender;
};

}  // namespace weft
