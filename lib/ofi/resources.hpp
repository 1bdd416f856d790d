// The process's limits on locked memory and descriptors. No value is cached.

#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

namespace weft::detail::ofi {

/// RLIMIT_MEMLOCK in bytes, or nullopt if it is unlimited.
std::optional<std::uint64_t> get_memlock_limit();
bool is_exempt_from_memlock();
std::uint64_t get_pinned_bytes();

/// Whether fewer than `required_count` descriptors are free. The default is above 1 because the functions above need
/// some, and a failed call may have opened and closed several.
bool are_descriptors_exhausted(std::size_t required_count = 4);

/// Estimates whether less than half of RLIMIT_NOFILE is in use.
bool has_spare_descriptors() noexcept;

}  // namespace weft::detail::ofi
