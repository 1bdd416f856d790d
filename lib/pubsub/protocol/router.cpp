#include "pubsub/protocol/router.hpp"

#include <bit>

namespace weft::detail::pubsub {

segment recipient_group::pack_record(block_cache& blocks, std::uint64_t topic, std::span<const segment> buffers,
                                     std::size_t size) {
  const std::size_t padded_size = record_header::get_padded_size(size);
  if (free_space_.size() < padded_size) [[unlikely]] {
    // Chunks start small, because a group may get only a few publications.
    const std::size_t next_size = std::clamp(2 * chunk_size_, padded_size, batch_size);
    chunk_ = blocks.allocate(next_size);
    chunk_size_ = next_size;
    free_space_ = {chunk_.get(), next_size};
  }
  const segment record = std::exchange(free_space_, free_space_.subspan(padded_size)).first(padded_size);
  std::ranges::fill(record.last<8>(), std::byte{0});
  byte_writer out(record.data());
  record_header{static_cast<std::uint32_t>(size), topic}.write(out);
  position start;
  gather(buffers, start, record.subspan(record_header::encoded_size, size));
  return record;
}

void router::add_range(topic_range range, outbound_session& session) {
  clear_groups();
  try {
    level& ranges = levels_[std::bit_width(range.first ^ range.last)];
    ranges.first_topics.insert({range.first, &session});
    ranges.last_topics.insert({range.last, &session});
  } catch (const std::bad_alloc&) {
    remove_range(range, session);
    throw;
  }
}

void router::remove_range(topic_range range, outbound_session& session) noexcept {
  clear_groups();
  const auto found = levels_.find(std::bit_width(range.first ^ range.last));
  if (found == levels_.end()) return;
  found->second.first_topics.erase({range.first, &session});
  found->second.last_topics.erase({range.last, &session});
  if (found->second.first_topics.empty()) levels_.erase(found);
}

void router::level::narrow_bounds(std::uint64_t topic, topic_range& bounds) const noexcept {
  const auto next_first = topic == UINT64_MAX ? first_topics.end() : first_topics.lower_bound({topic + 1, nullptr});
  if (next_first != first_topics.end()) bounds.last = std::min(bounds.last, next_first->topic - 1);
  if (next_first != first_topics.begin()) bounds.first = std::max(bounds.first, std::prev(next_first)->topic);
  const auto next_last = last_topics.lower_bound({topic, nullptr});
  if (next_last != last_topics.end()) bounds.last = std::min(bounds.last, next_last->topic);
  if (next_last != last_topics.begin()) bounds.first = std::max(bounds.first, std::prev(next_last)->topic + 1);
}

recipient_group& router::search_recipients(std::uint64_t topic) {
  topic_range bounds{0, UINT64_MAX};
  matches_.clear();
  for (const auto& [bit_count, ranges] : levels_) {
    ranges.narrow_bounds(topic, bounds);
    const std::uint64_t mask = bit_count == 0 ? 0 : UINT64_MAX >> (64 - bit_count);
    const bool is_below_middle = (topic & mask) <= mask / 2;
    const std::set<endpoint>& endpoints = is_below_middle ? ranges.first_topics : ranges.last_topics;
    const topic_range window = is_below_middle ? topic_range{topic & ~mask, topic} : topic_range{topic, topic | mask};
    for (auto next = endpoints.lower_bound({window.first, nullptr});
         next != endpoints.end() && next->topic <= window.last; ++next)
      matches_.push_back(next->session);
  }
  std::ranges::sort(matches_);
  if (groups_.size() > max_group_count) clear_groups();
  auto& [sessions, group] = *groups_.try_emplace(matches_).first;
  group.sessions = sessions;
  get_cache_entry(topic) = {topic, &group};
  latest_group_ = &group;
  latest_range_ = bounds;
  return group;
}

void router::clear_groups() noexcept {
  if (groups_.empty()) return;
  groups_.clear();
  latest_group_ = nullptr;
  cache_.fill({});
}

}  // namespace weft::detail::pubsub
