#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "base/bytes.hpp"

namespace weft::detail {

/// In a branch that it predicts to be rare, GCC would expand a longer `memcpy` to `rep movs`.
template <std::size_t Size>
[[gnu::always_inline]] inline void copy_fixed_size(std::byte* destination, const std::byte* source) noexcept {
  constexpr std::size_t part_size = std::min<std::size_t>(Size, 16);
  std::memcpy(destination, source, part_size);
  if constexpr (Size > part_size) copy_fixed_size<Size - part_size>(destination + part_size, source + part_size);
}

/// Copies `source` as two blocks, which may overlap. Returns false if it is shorter than one, or longer than both.
template <std::size_t BlockSize>
[[gnu::always_inline]] inline bool try_copy_two_blocks(std::byte* destination, const_segment source) noexcept {
  const std::size_t offset = source.size() - BlockSize;
  if (offset > BlockSize) return false;
  copy_fixed_size<BlockSize>(destination, source.data());
  copy_fixed_size<BlockSize>(destination + offset, source.data() + offset);
  return true;
}

/// As `memcpy`, but inline from 8 to 128 bytes, for which the call and the registers that it saves double the cost.
[[gnu::always_inline]] inline void copy_short(std::byte* destination, const_segment source) noexcept {
  if (try_copy_two_blocks<32>(destination, source) || try_copy_two_blocks<16>(destination, source) ||
      try_copy_two_blocks<8>(destination, source) || try_copy_two_blocks<64>(destination, source)) [[likely]] {
    return;
  }
  std::memcpy(destination, source.data(), source.size());
}

}  // namespace weft::detail
