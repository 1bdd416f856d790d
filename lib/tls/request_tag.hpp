// A tag in a connection request, by which a listener serves the clients that will probably authenticate before the
// others. It decides only the order of work: it can be replayed, and with certificates it can be forged.

#pragma once

#include <chrono>
#include <cstdint>

namespace weft::detail::tls {

class context;

/// What a tag covers. Each request has its own.
struct request_nonce {
  std::uint64_t channel = 0;
  std::uint32_t rail = 0;
};

/// Returns zero if this side's certificate is not valid at `now`, or does not chain to its own roots.
std::uint64_t make_request_tag(const context& configuration, request_nonce nonce,
                               std::chrono::system_clock::time_point now = std::chrono::system_clock::now());

/// Whether `tag` was made with the same key, or for one of this side's roots, at about the same time.
bool is_request_tag_valid(const context& configuration, request_nonce nonce, std::uint64_t tag,
                          std::chrono::system_clock::time_point now = std::chrono::system_clock::now());

}  // namespace weft::detail::tls
