// Copies of long data to and from memory that another core reads or writes.

#pragma once

#include <cstdint>

#include "base/bytes.hpp"

namespace weft::detail {

/// Shorter copies are left to `memcpy`.
inline constexpr std::size_t min_long_copy_size = 512;

/// Unlike `memcpy` it prefetches, and never uses `rep movsb`. On AMD Zen 3 that instruction is several times slower
/// unless both addresses have the same alignment.
void copy_shared(std::byte* destination, const_segment source) noexcept;

/// Copies `size` bytes in blocks whose stores are aligned in `destination`. Calls `copier.copy_block(offset)` for each,
/// and `copier.copy_edge(offset, size)` for the ranges before and after them. Stops when one returns false, and returns
/// the number of bytes copied until then. A nonzero `size` must be at least `Copier::block_size`.
template <class Copier>
[[gnu::always_inline]] inline std::size_t copy_aligned(const std::byte* destination, std::size_t size,
                                                       const Copier& copier) noexcept {
  std::size_t offset = -reinterpret_cast<std::uintptr_t>(destination) % std::min(cache_line_size, Copier::block_size);
  if (!copier.copy_edge(0, offset)) return 0;
  for (; offset + Copier::block_size <= size; offset += Copier::block_size) {
    if (!copier.copy_block(offset)) return offset;
  }
  return copier.copy_edge(offset, size - offset) ? size : offset;
}

/// Chooses between ordinary and non-temporal stores, by timing both now and then.
///
/// Ordinary stores are faster if the reader shares a cache with the writer. If it does not, as on two chiplets or
/// sockets, each line must be taken from the reader's cache and then fetched back, and a detour through DRAM is more
/// than twice as fast. The topology cannot decide it: threads migrate, and a virtual machine hides it.
class shared_memory_writer {
 public:
  enum class store_kind : std::uint8_t { cached, non_temporal };

  shared_memory_writer() noexcept = default;
  explicit shared_memory_writer(store_kind initial_kind) noexcept : kind_(initial_kind) {}

  /// A later release store publishes the bytes.
  void copy(std::byte* destination, const_segment source) noexcept;
  /// As `copy`, but the release store must follow a call of `fence`, which several copies can share.
  void copy_unfenced(std::byte* destination, const_segment source) noexcept;
  void fence() const noexcept;

  /// Times stores to `unused`, the memory that will be written next, if that is due and there is enough of it.
  void calibrate(segment unused) noexcept;

 private:
  std::size_t bytes_since_trial_ = 0;
  store_kind kind_ = store_kind::cached;
  store_kind previous_winner_ = store_kind::cached;
};

}  // namespace weft::detail
