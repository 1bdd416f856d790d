#include <weft/detail/core/nodes.hpp>
#include <weft/detail/core/operation.hpp>

#include <algorithm>
#include <array>
#include <atomic>
#include <memory>

namespace weft::detail {
namespace {

#if __has_feature(address_sanitizer)
constexpr bool use_free_lists = false;  // Recycling would hide a use after free.
#else
constexpr bool use_free_lists = true;
#endif

constexpr std::size_t max_cached_bytes_per_class = std::size_t{1} << 20U;
constexpr std::size_t min_cached_nodes = 16;

using free_list_table = std::array<free_list, free_list::class_count>;

constexpr std::size_t get_class_size(std::size_t index) noexcept {
  if (index < free_list::small_class_count) return (index + 1) * free_list::small_size_step;
  return free_list::max_small_size << (index + 1 - free_list::small_class_count);
}

// Both tables are empty and have no capacity, so they are never written. A thread uses the first until it first frees a
// node, and the second once its thread-local objects are being destroyed.
constinit free_list_table uninitialized_lists{};
constinit free_list_table destroyed_lists{};

class thread_free_lists {
 public:
  thread_free_lists() noexcept {
    for (std::size_t index = 0; index < free_list::class_count; ++index) {
      lists_[index].free_capacity = std::max(max_cached_bytes_per_class / get_class_size(index), min_cached_nodes);
    }
    free_lists = lists_.data();
  }

  ~thread_free_lists() {
    free_lists = destroyed_lists.data();
    for (free_list& cache : lists_) {
      while (free_list::node* node = cache.head) {
        cache.head = node->next;
        ::operator delete(node);
      }
    }
  }

 private:
  free_list_table lists_{};
};

}  // namespace

constinit thread_local free_list* free_lists = uninitialized_lists.data();
constinit thread_local std::uint64_t last_operation_id = 0;
constinit thread_local bool operation_started = false;

void* allocate_node_from_heap(std::size_t size) {
  const std::size_t index = free_list::get_size_class(size);
  return ::operator new(use_free_lists && index < free_list::class_count ? get_class_size(index) : size);
}

void free_node_to_heap(void* memory, std::size_t /*size*/) noexcept {
  if (use_free_lists && free_lists == uninitialized_lists.data()) {
    thread_local const std::unique_ptr<thread_free_lists> lists(new (std::nothrow) thread_free_lists);
  }
  ::operator delete(memory);
}

std::uint64_t reserve_operation_ids() noexcept {
  static constinit std::atomic<std::uint64_t> reserved{0};
  return reserved.fetch_add(operation_ids_per_block, std::memory_order_relaxed);
}

}  // namespace weft::detail
