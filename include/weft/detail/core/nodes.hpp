#pragma once

// Thread-local free lists for operations and packets. Asio's recycling allocator caches only two blocks.

#include <bit>
#include <cstddef>
#include <new>

namespace weft::detail {

struct free_list {
  struct node {
    node* next;
  };

  // Every idle connection holds a few small nodes, so small size classes are `small_size_step` apart. Larger classes
  // are powers of two, up to 2 MiB: `malloc` returns large blocks to the kernel, and faulting one in again costs more
  // than the copy that fills it.
  static constexpr std::size_t small_size_step = 32;
  static constexpr std::size_t small_class_count = 16;
  static constexpr std::size_t max_small_size = small_size_step * small_class_count;
  static constexpr std::size_t class_count = small_class_count + 12;

  static constexpr std::size_t get_size_class(std::size_t size) noexcept {
    const std::size_t last_byte = size - (size != 0 ? 1 : 0);
    if (last_byte < max_small_size) return last_byte / small_size_step;
    return small_class_count - 1 + static_cast<std::size_t>(std::bit_width(last_byte / max_small_size));
  }

  node* head;
  std::size_t free_capacity;  ///< How many more nodes the list may cache.
};

/// One list per size class. Only this pointer uses static thread-local storage, which is scarce under `dlopen`.
[[gnu::tls_model("initial-exec")]] extern constinit thread_local free_list* free_lists;

void* allocate_node_from_heap(std::size_t size);
void free_node_to_heap(void* memory, std::size_t size) noexcept;

[[gnu::always_inline]] inline void* allocate_node(std::size_t size) {
  const std::size_t index = free_list::get_size_class(size);
  if (index >= free_list::class_count || !free_lists[index].head) [[unlikely]] {
    return allocate_node_from_heap(size);
  }
  free_list& cache = free_lists[index];
  free_list::node* head = cache.head;
  cache = {head->next, cache.free_capacity + 1};
  return head;
}

[[gnu::always_inline]] inline void free_node(void* memory, std::size_t size) noexcept {
  const std::size_t index = free_list::get_size_class(size);
  if (index >= free_list::class_count || free_lists[index].free_capacity == 0) [[unlikely]] {
    return free_node_to_heap(memory, size);
  }
  free_list& cache = free_lists[index];
  cache = {new (memory) free_list::node{cache.head}, cache.free_capacity - 1};
}

}  // namespace weft::detail
