#pragma once

#include <weft/detail/core/rpc_core.hpp>

#include <algorithm>
#include <utility>

namespace weft::detail::calls {

/// A moving average of a server's latency. A server that loses every comparison would get no call that could correct
/// its estimate, so it gets a probe call at growing intervals, whose latency replaces the estimate.
class latency_estimate {
 public:
  [[nodiscard]] duration get_value() const noexcept { return value_; }
  /// Smaller differences are noise. An unknown latency is neither higher nor lower than any other.
  [[nodiscard]] bool is_much_higher_than(const latency_estimate& other) const noexcept {
    return other.value_ != duration::zero() && value_ > 2 * other.value_;
  }

  void add_sample(duration sample, time_point now) noexcept {
    sample = std::clamp(sample, duration(1), max_value);
    if (std::exchange(is_probing_, false) || value_ == duration::zero()) {
      if (2 * sample < value_) probe_interval_ = min_probe_interval;
      value_ = sample;
    } else {
      // With this cap, a single outlier cannot double the estimate.
      value_ += (std::min(sample, sample_weight * value_) - value_) / sample_weight;
    }
    update_time_ = now;
  }

  /// A refusal is quick, and must not attract more calls.
  void add_refusal(duration sample) noexcept {
    value_ = std::min(2 * std::max(value_, sample), max_value);
    is_probing_ = false;
  }

  /// Counts a comparison that the server has lost for its latency. Returns whether it gets the call nevertheless.
  bool try_start_probe(time_point now) noexcept {
    ++loss_count_;
    if (loss_count_ < (now - update_time_ > max_age ? min_probe_interval : probe_interval_)) return false;
    loss_count_ = 0;
    probe_interval_ = std::min(4 * probe_interval_, max_probe_interval);
    update_time_ = now;
    return is_probing_ = true;
  }

 private:
  static constexpr int sample_weight = 8;
  static constexpr unsigned min_probe_interval = 8;
  static constexpr unsigned max_probe_interval = 512;
  static constexpr duration max_age = std::chrono::seconds(2);
  // Keeps repeated refusals from overflowing the estimate.
  static constexpr duration max_value = std::chrono::hours(1);

  duration value_{};  // Zero until the first sample.
  time_point update_time_;
  unsigned loss_count_ = 0;
  unsigned probe_interval_ = min_probe_interval;
  bool is_probing_ = false;
};

}  // namespace weft::detail::calls
