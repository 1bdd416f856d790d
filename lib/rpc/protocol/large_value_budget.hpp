#pragma once

#include <memory>

#include "rpc/protocol/frames.hpp"

namespace weft::detail::calls {

/// Limits the total size of one connection's unread client values that are larger than a stream's window. Such a value
/// uses up its stream's credit, so a stream has at most one, which is its latest. Both sides count them: the server
/// until the value is read, and the client until its credit returns.
class large_value_budget {
  struct releaser {
    void operator()(large_value_budget* budget) const noexcept { budget->reserved_bytes_ -= size; }
    std::size_t size;
  };

 public:
  using reservation = std::unique_ptr<large_value_budget, releaser>;

  [[nodiscard]] static bool is_large(std::size_t size) noexcept { return size > stream_window; }

  /// The limit is the server's `max_message_size`.
  void set_limit(std::size_t limit) noexcept { limit_ = limit; }
  [[nodiscard]] std::size_t get_limit() const noexcept { return limit_; }

  [[nodiscard]] bool can_reserve(std::size_t size) const noexcept {
    return !is_large(size) || reserved_bytes_ + size <= limit_;
  }
  reservation reserve(std::size_t size) noexcept {
    reserved_bytes_ += size;
    return reservation(this, releaser{size});
  }

 private:
  std::size_t limit_ = 0;
  std::size_t reserved_bytes_ = 0;
};

}  // namespace weft::detail::calls
