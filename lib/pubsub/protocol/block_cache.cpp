#include "pubsub/protocol/block_cache.hpp"

#include <weft/detail/node_allocator.hpp>

#include <bit>

namespace weft::detail::pubsub {

shared_bytes block_cache::allocate(std::size_t size) {
  constexpr std::size_t max_node_size = 4000;
  if (size <= max_node_size)
    return std::allocate_shared_for_overwrite<std::byte[]>(node_allocator<std::byte>(), std::max<std::size_t>(size, 1));

  // Eight size classes for each power of two.
  const std::size_t step = std::bit_floor(size) / 8;
  const std::size_t capacity = (size + step - 1) / step * step;
  std::unique_ptr<std::byte[]> block;
  {
    const std::scoped_lock lock(free_->mutex);
    // The most recently freed block is the most likely to be in the CPU's cache.
    if (const auto next = free_->by_size.upper_bound(capacity);
        next != free_->by_size.begin() && std::prev(next)->first == capacity) {
      block = std::move(free_->by_size.extract(std::prev(next)).mapped());
      free_->total_size -= capacity;
    }
  }
  if (!block) block = std::make_unique_for_overwrite<std::byte[]>(capacity);

  const auto recycle = [cache = std::weak_ptr(free_), capacity](std::byte* memory) noexcept {
    std::unique_ptr<std::byte[]> freed(memory);
    const auto blocks = cache.lock();
    if (!blocks || capacity > max_cached_bytes) return;
    const std::scoped_lock lock(blocks->mutex);
    while (blocks->total_size + capacity > max_cached_bytes)
      blocks->total_size -= blocks->by_size.extract(blocks->by_size.begin()).key();
    try {
      blocks->by_size.emplace(capacity, std::move(freed));
      blocks->total_size += capacity;
    } catch (const std::bad_alloc&) {
      // The block is freed instead.
    }
  };
  return {block.release(), recycle, node_allocator<std::byte>()};
}

}  // namespace weft::detail::pubsub
