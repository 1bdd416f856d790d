#pragma once

#include <algorithm>

#include "engine/scheduling.hpp"

namespace weft::detail {

/// Decides whether to keep busy-polling. A window opens after activity, unless recent windows found no completions:
/// then traffic is light or the peer needs this core, and polling only wastes time.
class poll_window {
 public:
  explicit poll_window(clock::duration length) noexcept : length_(length) {}

  [[nodiscard]] clock::duration get_length() const noexcept { return length_; }

  void on_activity() noexcept { had_activity_ = true; }

  /// Called after an empty poll.
  bool keep_polling(clock::time_point now) noexcept {
    if (std::exchange(had_activity_, false)) {
      reopen(now);
    } else if (is_open_ && now >= deadline_) {
      is_open_ = false;
      skips_left_ = next_skip_count_;
      next_skip_count_ = std::min(2 * next_skip_count_ + 1, max_skips);
    }
    return is_open_;
  }

 private:
  static constexpr unsigned max_skips = 127;

  void reopen(clock::time_point now) noexcept {
    if (is_open_) {
      next_skip_count_ = 0;
    } else if (skips_left_ > 0) {
      --skips_left_;
      return;
    }
    is_open_ = length_ > clock::duration::zero();
    deadline_ = now + length_;
  }

  clock::duration length_;
  clock::time_point deadline_;
  unsigned next_skip_count_ = 0;
  unsigned skips_left_ = 0;
  bool is_open_ = false;
  bool had_activity_ = false;  // Since the last empty poll.
};

}  // namespace weft::detail
