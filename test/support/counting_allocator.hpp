#pragma once

#include <cstddef>
#include <memory>

namespace weft::test {

struct allocation_counts {
  int total = 0;
  int live = 0;
};

/// An allocator to bind to a handler.
template <class T = void>
struct counting_allocator {
  using value_type = T;

  explicit counting_allocator(allocation_counts& counters) noexcept : counts(&counters) {}
  template <class U>
  counting_allocator(const counting_allocator<U>& other) noexcept : counts(other.counts) {}

  T* allocate(std::size_t count) {
    ++counts->total;
    ++counts->live;
    return std::allocator<T>().allocate(count);
  }

  void deallocate(T* memory, std::size_t count) noexcept {
    --counts->live;
    std::allocator<T>().deallocate(memory, count);
  }

  template <class U>
  bool operator==(const counting_allocator<U>& other) const noexcept {
    return counts == other.counts;
  }

  allocation_counts* counts;
};

}  // namespace weft::test
