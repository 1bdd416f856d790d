#pragma once

#include <weft/detail/check_toolchain.hpp>

#include <cstdint>

namespace weft {

/// What a peer may do to memory: `read` allows gets, and `write` allows puts. Atomics need both.
enum class remote_access : std::uint8_t { none = 0, read = 1, write = 2, read_write = 3 };

/// Returns the rights that are in `a`, in `b` or in both.
constexpr remote_access operator|(remote_access a, remote_access b) noexcept {
  return static_cast<remote_access>(static_cast<std::uint8_t>(a) | static_cast<std::uint8_t>(b));
}

/// Returns the rights that are in both `a` and `b`.
constexpr remote_access operator&(remote_access a, remote_access b) noexcept {
  return static_cast<remote_access>(static_cast<std::uint8_t>(a) & static_cast<std::uint8_t>(b));
}

}  // namespace weft
