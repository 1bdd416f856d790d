#pragma once

#include <weft/detail/core/nodes.hpp>

#include <cstddef>

namespace weft::detail {

/// Makes `new` and `delete` of a class use the thread's free lists.
struct node_allocated {
  static void* operator new(std::size_t size) { return allocate_node(size); }
  static void operator delete(void* node, std::size_t size) noexcept { free_node(node, size); }
};

}  // namespace weft::detail
