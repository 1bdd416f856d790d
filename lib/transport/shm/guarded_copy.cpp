// A seqlock read for each block: load the block into registers, check the guard, and only then store the block.
//
// The check is one load from L1. On AMD Zen 3 this loop copies 1 MiB a third faster than `memcpy`, whose `rep movsb` is
// also ten times slower from a page-aligned pool into a `std::vector` (see `copy_page_offset`). Prefetching gains
// nothing.

#include "transport/shm/guarded_copy.hpp"

#include <array>

#include "transport/shared_copy.hpp"

namespace weft::detail::shm {
namespace {

using vector128 [[gnu::vector_size(16)]] = std::uint64_t;
using vector256 [[gnu::vector_size(32)]] = std::uint64_t;

constexpr std::size_t guarded_block_size = 256;

template <class Word, std::size_t Count = guarded_block_size / sizeof(Word)>
struct guarded_copier {
  static constexpr std::size_t block_size = Count * sizeof(Word);

  /// Copies `Count` words at `offset`, unless the guard has changed by the time that they are loaded.
  [[nodiscard, gnu::always_inline]] bool copy_block(std::size_t offset) const noexcept {
    std::array<Word, Count> block;
#pragma GCC unroll 16
    for (std::size_t index = 0; index < Count; ++index) {
      Word value;
      std::memcpy(&value, source.data() + offset + index * sizeof value, sizeof value);
      block[index] = value;
    }
    std::atomic_thread_fence(std::memory_order_acquire);
    if (guard.load(std::memory_order_relaxed) != expected) return false;
#pragma GCC unroll 16
    for (std::size_t index = 0; index < Count; ++index) {
      const Word value = block[index];
      std::memcpy(destination + offset + index * sizeof value, &value, sizeof value);
    }
    return true;
  }

  /// Copies a whole block, which overlaps its neighbour.
  [[nodiscard, gnu::always_inline]] bool copy_edge(std::size_t offset, std::size_t size) const noexcept {
    return size == 0 || copy_block(std::min(offset, source.size() - block_size));
  }
  [[nodiscard, gnu::always_inline]] std::size_t copy_blocks() const noexcept {
    return copy_aligned(destination, source.size(), *this);
  }

  const_segment source;
  std::byte* destination;
  const std::atomic<rail_number>& guard;
  rail_number expected;
};

#ifdef __x86_64__
[[gnu::target("avx2")]] std::size_t copy_with_avx2(guarded_copier<vector256> copier) noexcept {
  return guarded_copier(copier).copy_blocks();
}
#endif

}  // namespace

std::size_t copy_guarded(const_segment source, std::byte* destination, const std::atomic<rail_number>& guard,
                         rail_number expected) noexcept {
  if (source.size() < guarded_block_size)
    return guarded_copier<std::byte, 1>{source, destination, guard, expected}.copy_blocks();
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return copy_with_avx2({source, destination, guard, expected});
#endif
  return guarded_copier<vector128>{source, destination, guard, expected}.copy_blocks();
}

}  // namespace weft::detail::shm
