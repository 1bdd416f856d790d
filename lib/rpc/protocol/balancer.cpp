#include "rpc/protocol/balancer.hpp"

#include <algorithm>
#include <functional>

namespace weft::detail::calls {
namespace {

// A run of calls to one server is limited in time, in length, and to a share of all calls so far.
constexpr duration max_run_time = std::chrono::microseconds(400);
constexpr std::int64_t max_repeat_count = 15;
constexpr std::int64_t run_share_divisor = 256;

}  // namespace

void balancer::add_session(client_session& session) {
  filtered_sessions_.reserve(sessions_.size() + 1);  // Keeps `select_session` from allocating.
  sessions_.push_back(&session);
  update_order();
}

void balancer::remove_session(client_session& session) noexcept {
  std::erase(sessions_, &session);
  update_order();
}

void balancer::update_order() noexcept {
  remaining_repeat_count_ = 0;
  responsive_count_ =
      sessions_.size() - std::ranges::partition(sessions_, std::not_fn(&client_session::is_stalled)).size();
}

client_session* balancer::select_session(std::span<const server_id> excluded, time_point now) {
  remaining_repeat_count_ = 0;
  for (;;) {
    const auto candidates = get_candidates(excluded);
    if (candidates.size() <= 1) return candidates.empty() ? nullptr : candidates.front();
    if (client_session* const selected = try_select_session(candidates, now)) return selected;
  }
}

std::span<client_session* const> balancer::get_candidates(std::span<const server_id> excluded) {
  const auto responsive_sessions = get_sessions().first(responsive_count_);
  if (excluded.empty()) return responsive_sessions;
  filtered_sessions_.clear();
  for (client_session* const session : responsive_sessions) {
    if (!std::ranges::contains(excluded, session->get_server_id())) filtered_sessions_.push_back(session);
  }
  return filtered_sessions_;
}

client_session* balancer::try_select_session(std::span<client_session* const> candidates, time_point now) {
  const std::size_t first_index = get_random_index(candidates.size());
  const std::size_t second_index = get_random_index(candidates.size() - 1);
  client_session* faster = candidates[first_index];
  client_session* slower = candidates[second_index + (second_index >= first_index ? 1 : 0)];
  if (faster->detect_stall(now) || slower->detect_stall(now)) return nullptr;

  if (faster->get_latency().is_much_higher_than(slower->get_latency())) std::swap(faster, slower);
  latency_estimate& low = faster->get_latency();
  latency_estimate& high = slower->get_latency();
  const std::size_t faster_load = faster->get_call_count() + 1;
  const std::size_t slower_load = slower->get_call_count() + 1;
  if (!high.is_much_higher_than(low)) return start_run(slower_load < faster_load ? *slower : *faster);
  // The ratio is squared, because a server that runs its calls concurrently is no slower for having more of them.
  const double ratio = std::chrono::duration<double>(high.get_value()) / low.get_value();
  const bool is_slower_better = static_cast<double>(slower_load) * ratio * ratio < static_cast<double>(faster_load);
  return is_slower_better || high.try_start_probe(now) ? slower : start_run(*faster);
}

client_session* balancer::start_run(client_session& selected) noexcept {
  if (const duration latency = selected.get_latency().get_value(); latency != duration::zero())
    remaining_repeat_count_ = std::min({max_run_time / latency, max_repeat_count, call_count_ / run_share_divisor});
  return previous_selection_ = &selected;
}

}  // namespace weft::detail::calls
