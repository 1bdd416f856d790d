#pragma once

#include <weft/detail/check_toolchain.hpp>

#include <cstddef>
#include <cstdint>

namespace weft {

/// One segment of a scattered put or get: a range of the local buffer, and the matching range of the peer's memory.
struct extent {
  std::uint64_t local = 0;   ///< The offset in the local buffer, in bytes.
  std::uint64_t remote = 0;  ///< The offset in the peer's memory, in bytes from the start of the ticket.
  std::uint64_t size = 0;    ///< The length of the range, in bytes.

  bool operator==(const extent&) const = default;
};

/// The maximum number of extents in one put or get.
inline constexpr std::size_t max_extents = std::size_t{1} << 24U;

}  // namespace weft
