#pragma once

#include <algorithm>
#include <bit>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <vector>

namespace perf {

/// A fixed-size histogram of durations with 1% precision.
class histogram {
 public:
  void add(std::chrono::nanoseconds time) {
    const auto value = static_cast<std::uint64_t>(time.count());
    const auto shift = static_cast<std::uint64_t>(std::bit_width(value / (2 * buckets_per_doubling)));
    ++counts_[shift * buckets_per_doubling + (value >> shift)];
    ++sample_count_;
    sum_ += value;
  }

  histogram& operator+=(const histogram& other_histogram) {
    std::ranges::transform(counts_, other_histogram.counts_, counts_.begin(), std::plus());
    sample_count_ += other_histogram.sample_count_;
    sum_ += other_histogram.sum_;
    return *this;
  }

  /// The smallest duration, in microseconds, that `fraction` of the samples do not exceed.
  [[nodiscard]] double get_quantile(double fraction) const {
    const double rank = std::max(1.0, std::ceil(fraction * static_cast<double>(sample_count_)));
    std::uint64_t bucket = 0;
    for (std::uint64_t cumulative_count = counts_[0];
         static_cast<double>(cumulative_count) < rank && cumulative_count < sample_count_;)
      cumulative_count += counts_[++bucket];
    const std::uint64_t shift = std::max<std::uint64_t>(bucket / buckets_per_doubling, 1) - 1;
    return static_cast<double>((bucket - shift * buckets_per_doubling) << shift) / 1000;
  }

  [[nodiscard]] double get_mean() const {
    return static_cast<double>(sum_) / static_cast<double>(sample_count_) / 1000;
  }

 private:
  static constexpr std::uint64_t buckets_per_doubling = 128;

  std::vector<std::uint64_t> counts_ = std::vector<std::uint64_t>(64 * buckets_per_doubling);
  std::uint64_t sample_count_ = 0;
  std::uint64_t sum_ = 0;
};

}  // namespace perf
