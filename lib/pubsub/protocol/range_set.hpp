#pragma once

#include <map>
#include <vector>

#include "pubsub/protocol/frames.hpp"

namespace weft::detail::pubsub {

/// A set of topics, as disjoint ranges that are not adjacent.
class range_set {
 public:
  /// Replaces `removed` by `added`.
  struct change {
    std::vector<topic_range> removed;
    std::vector<topic_range> added;
  };

  /// The change that adds or removes `range`. Throws `failure` if it is reversed, or if the set would exceed
  /// `max_subscription_ranges`.
  [[nodiscard]] change plan_change(topic_range range, bool is_subscribed) const;
  /// Has no effect if it throws.
  void apply_change(const change& planned);

  [[nodiscard]] std::size_t size() const noexcept { return ranges_.size(); }
  /// Pairs of a first and a last topic.
  [[nodiscard]] auto begin() const noexcept { return ranges_.begin(); }
  [[nodiscard]] auto end() const noexcept { return ranges_.end(); }

 private:
  std::map<std::uint64_t, std::uint64_t> ranges_;
};

}  // namespace weft::detail::pubsub
