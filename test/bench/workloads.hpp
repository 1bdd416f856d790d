// Workload parameters shared by all implementations of a scenario, so that all do the same work.

#pragma once

#include <algorithm>
#include <cstddef>

namespace bench {

inline constexpr std::size_t kibibyte = 1024;
inline constexpr std::size_t mebibyte = 1024 * kibibyte;
inline constexpr std::size_t small_size = 64;

/// Messages or round trips between two clock reads.
constexpr std::size_t get_batch_size(std::size_t size) { return std::clamp<std::size_t>(mebibyte / size, 1, 32); }

/// Outstanding operations on each side of a one-way transfer. All use one buffer, which can stay in the cache.
constexpr std::size_t get_pipeline_depth(std::size_t size) {
  return std::clamp<std::size_t>(4 * mebibyte / size, 2, 64);
}

/// These connections allocate the domain and its queues, and are excluded from the per-connection memory.
inline constexpr std::size_t warm_up_connections = 10;

enum class side { connecting, accepting };

}  // namespace bench
