#include "pubsub/protocol/range_set.hpp"

namespace weft::detail::pubsub {

range_set::change range_set::plan_change(topic_range range, bool is_subscribed) const {
  if (range.first > range.last)
    throw failure(status::invalid_argument,
                  format_text("first_topic {} exceeds last_topic {}", range.first, range.last));
  // A subscription also merges with adjacent ranges.
  const std::uint64_t low = range.first - (is_subscribed && range.first > 0 ? 1 : 0);
  const std::uint64_t high = range.last + (is_subscribed && range.last < UINT64_MAX ? 1 : 0);
  auto next = ranges_.lower_bound(low);
  if (next != ranges_.begin() && std::prev(next)->second >= low) --next;

  change planned;
  for (; next != ranges_.end() && next->first <= high; ++next) planned.removed.emplace_back(next->first, next->second);
  const topic_range hull = planned.removed.empty() ? range
                                                   : topic_range{std::min(range.first, planned.removed.front().first),
                                                                 std::max(range.last, planned.removed.back().last)};
  if (is_subscribed) {
    planned.added.push_back(hull);
  } else {
    if (hull.first < range.first) planned.added.emplace_back(hull.first, range.first - 1);
    if (hull.last > range.last) planned.added.emplace_back(range.last + 1, hull.last);
  }
  if (const std::size_t count = size() - planned.removed.size() + planned.added.size(); count > max_subscription_ranges)
    throw failure(status{ENOBUFS},
                  format_text("range count {} exceeds max_subscription_ranges {}", count, max_subscription_ranges));
  return planned;
}

void range_set::apply_change(const change& planned) {
  std::map<std::uint64_t, std::uint64_t> added;
  for (const topic_range range : planned.added) added.emplace(range.first, range.last);
  for (const topic_range range : planned.removed) ranges_.erase(range.first);
  ranges_.merge(added);
}

}  // namespace weft::detail::pubsub
