#pragma once

#include <algorithm>
#include <utility>

#include "engine/scheduling.hpp"

namespace weft::detail {

/// The poll loop's cached time. Reading the clock costs as much as a fast handler, so `step` reads it only every
/// `stride_` calls. The stride grows while a whole stride takes less than `tolerance`.
class coarse_clock {
 public:
  [[nodiscard]] clock::time_point now() const noexcept { return now_; }
  /// Whether `step` has not been called since the clock was read.
  [[nodiscard]] bool is_exact() const noexcept { return steps_left_ == stride_; }

  clock::time_point refresh() noexcept {
    steps_left_ = stride_;
    return now_ = clock::now();
  }

  void step() noexcept {
    if (--steps_left_ == 0) [[unlikely]] {
      end_stride();
    }
  }

 private:
  [[gnu::noinline]] void end_stride() noexcept {
    const auto previous = std::exchange(now_, clock::now());
    steps_left_ = stride_ = now_ - previous < tolerance ? std::min(2 * stride_, max_stride) : min_stride;
  }

  static constexpr clock::duration tolerance = std::chrono::microseconds(20);
  static constexpr unsigned min_stride = 2;  // One poll, and one handler for its completion.
  static constexpr unsigned max_stride = 8;

  clock::time_point now_;
  unsigned stride_ = min_stride;
  unsigned steps_left_ = min_stride;
};

}  // namespace weft::detail
