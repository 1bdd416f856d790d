#pragma once

#include <atomic>
#include <cstdint>

namespace bench {

#ifdef WEFT_SANITIZED
inline constexpr bool can_count_allocations = false;  // The sanitizer replaces malloc itself.
#else
inline constexpr bool can_count_allocations = true;
#endif

/// Increments `counter` for every later call to malloc or a related function in this process. Throws if a test
/// allocation is not counted.
void count_allocations_in(std::atomic<std::uint64_t>& counter);

}  // namespace bench
