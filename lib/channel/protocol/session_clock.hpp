#pragma once

#include <algorithm>

#include "channel/protocol/session_host.hpp"

namespace weft::detail::protocol {

/// A session's clock and timer. The clock pauses while this process is stalled, so that a local stall cannot time out
/// the peer.
class session_clock {
 public:
  explicit session_clock(session_host& host) noexcept : host_(host) {}

  time_point now() { return host_.now() - stall_time_; }

  /// Makes the timer expire by `wakeup_time`. Each expiry clears all requests.
  void schedule_wakeup(time_point wakeup_time) {
    if (wakeup_time >= wakeup_time_) return;
    wakeup_time_ = wakeup_time;
    host_.set_session_timer(wakeup_time + stall_time_);
  }

  /// The host time at which the timer will be `delay` late.
  [[nodiscard]] time_point get_overdue_time(duration delay) const noexcept {
    return wakeup_time_ == never ? never : wakeup_time_ + stall_time_ + delay;
  }

  /// Schedules a wakeup after `delay`, and returns its time.
  time_point schedule_after(duration delay) {
    const time_point wakeup_time = now() + delay;
    schedule_wakeup(wakeup_time);
    return wakeup_time;
  }

  /// Schedules a wakeup at the next multiple of `period` in host time, so that idle sessions share wakeups.
  void schedule_periodic_wakeup(time_point now, duration period) {
    schedule_wakeup(now + period - (now + stall_time_).time_since_epoch() % period);
  }

  /// Returns whether `deadline` has passed, and otherwise schedules a wakeup for it.
  bool has_passed(time_point deadline, time_point now) {
    if (now >= deadline) return true;
    schedule_wakeup(deadline);
    return false;
  }

  time_point on_timer() {
    constexpr duration timer_slack = std::chrono::milliseconds(2);
    if (wakeup_time_ != never) stall_time_ += std::max(now() - wakeup_time_ - timer_slack, duration::zero());
    wakeup_time_ = never;
    return now();
  }

 private:
  session_host& host_;
  duration stall_time_{};
  time_point wakeup_time_ = never;
};

}  // namespace weft::detail::protocol
