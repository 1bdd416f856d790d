#pragma once

#include <random>

#include "rpc/protocol/client_session.hpp"

namespace weft::detail::calls {

/// Selects the session for each call: the better of two at random, by outstanding calls and recent latency.
class balancer {
 public:
  explicit balancer(std::uint32_t seed) noexcept : random_(seed) {}

  /// The sessions that accept calls. Each leads to a different server.
  [[nodiscard]] std::span<client_session* const> get_sessions() const noexcept { return sessions_; }
  [[nodiscard]] bool has_responsive_session() const noexcept { return responsive_count_ > 0; }
  void add_session(client_session& session);
  void remove_session(client_session& session) noexcept;
  /// Call when `session.is_stalled()` has changed.
  void update_order() noexcept;

  /// Returns null if every session is stalled or leads to a server in `excluded`.
  client_session* select_session(std::span<const server_id> excluded, time_point now);
  /// Returns the previous selection for a short run of further calls, while it has no call outstanding, and otherwise
  /// null. Switching servers for each call would cost a fast caller its warm caches, and two clock reads.
  client_session* try_repeat_selection() noexcept {
    ++call_count_;
    if (remaining_repeat_count_ == 0 || previous_selection_->get_call_count() != 0) return nullptr;
    --remaining_repeat_count_;
    return previous_selection_;
  }

 private:
  client_session* start_run(client_session& selected) noexcept;
  /// Returns null if it has found a newly stalled session.
  client_session* try_select_session(std::span<client_session* const> candidates, time_point now);
  std::span<client_session* const> get_candidates(std::span<const server_id> excluded);
  std::size_t get_random_index(std::size_t count) noexcept { return (random_() * count) >> 31U; }

  std::vector<client_session*> sessions_;  // The stalled ones are last.
  std::size_t responsive_count_ = 0;
  std::vector<client_session*> filtered_sessions_;
  client_session* previous_selection_ = nullptr;
  std::int64_t remaining_repeat_count_ = 0;
  std::int64_t call_count_ = 0;
  std::minstd_rand random_;  // Yields 31 bits.
};

}  // namespace weft::detail::calls
