#pragma once

#include <weft/detail/core/nodes.hpp>

#include <cstddef>
#include <memory>

namespace weft::detail {

/// The free-list allocator for handlers with no associated allocator.
template <class T = void>
struct node_allocator {
  using value_type = T;

  node_allocator() = default;
  template <class U>
  node_allocator(const node_allocator<U>& /*other*/) noexcept {}  // NOLINT(google-explicit-constructor)

  [[gnu::always_inline]] T* allocate(std::size_t count) {
    if constexpr (alignof(T) > alignof(std::max_align_t)) return std::allocator<T>().allocate(count);
    return static_cast<T*>(allocate_node(count * sizeof(T)));
  }

  [[gnu::always_inline]] void deallocate(T* memory, std::size_t count) noexcept {
    if constexpr (alignof(T) > alignof(std::max_align_t)) return std::allocator<T>().deallocate(memory, count);
    free_node(memory, count * sizeof(T));
  }

  template <class U>
  bool operator==(const node_allocator<U>& /*other*/) const noexcept {
    return true;
  }
};

/// Associates `node_allocator` with an internal function object.
template <class Function>
struct with_node_allocator : Function {
  using allocator_type = node_allocator<>;
  [[nodiscard]] allocator_type get_allocator() const noexcept { return {}; }
};

}  // namespace weft::detail
