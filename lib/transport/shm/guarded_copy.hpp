#pragma once

#include <atomic>

#include "base/bytes.hpp"
#include "transport/link_rails.hpp"

namespace weft::detail::shm {

/// Copies `source`, which another process may overwrite once it has changed `guard` from `expected`. No byte that it
/// writes afterwards reaches `destination`, even if this thread is suspended at any instruction. Returns the number of
/// bytes copied, which is less than `source.size()` if `guard` has changed.
std::size_t copy_guarded(const_segment source, std::byte* destination, const std::atomic<rail_number>& guard,
                         rail_number expected) noexcept;

}  // namespace weft::detail::shm
