#pragma once

#include <weft/detail/check_toolchain.hpp>

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>

namespace weft::rpc {

/// How long calls took, from their arrival until their reply had been sent.
struct latency_histogram {
  /// The number of buckets in the histogram.
  static constexpr std::size_t size = 14;

  /// Returns the longest latency that a bucket counts: 1 µs for bucket 0, and four times as much for each further one.
  /// The last bucket has no upper bound, so the result does not apply to it.
  static constexpr std::chrono::microseconds bound(std::size_t bucket) noexcept {
    return std::chrono::microseconds(std::int64_t{1} << (2 * bucket));
  }

  /// The number of calls in each range of latency, whose upper end `bound` gives. Each call counts in one bucket only.
  std::array<std::uint64_t, size> buckets{};
  /// The sum of the latencies of all the calls that were counted.
  std::chrono::nanoseconds sum{};
};

/// Counts for the calls or streams of one method that have ended.
struct method_stats {
  std::uint64_t calls = 0;    ///< The number of the method's calls or streams that have ended.
  std::uint64_t errors = 0;   ///< The number of calls or streams that failed, were cancelled or were rejected.
  latency_histogram latency;  ///< How long the calls took, from their arrival until their reply had been sent.
};

/// Counts for a `server`, over all its fabrics.
struct server_stats {
  std::map<std::string, method_stats> methods;  ///< The counts of each method, by its name.
  std::uint64_t connections = 0;                ///< The number of connections that are open now.
  std::uint64_t calls_under_way = 0;            ///< The number of calls and streams in progress.
  std::uint64_t unknown_methods = 0;            ///< The number of calls to methods that have no handler.
};

}  // namespace weft::rpc
