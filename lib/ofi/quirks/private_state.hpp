#pragma once

#include <malloc.h>
#include <rdma/fabric.h>

#include <cstdint>
#include <span>

#include "ofi/library.hpp"

namespace weft::detail::ofi {

/// Whether the loaded libfabric is one of 1.17 to 2.8, whose private structures were checked in its source.
inline bool has_known_private_layout() noexcept { return !is_libfabric_at_least(2, 9); }

/// The provider's whole structure for `object`, which must be the first member of a heap allocation.
inline std::span<std::uintptr_t> get_private_words(fid& object) noexcept {
  return {reinterpret_cast<std::uintptr_t*>(&object), ::malloc_usable_size(&object) / sizeof(std::uintptr_t)};
}

}  // namespace weft::detail::ofi
