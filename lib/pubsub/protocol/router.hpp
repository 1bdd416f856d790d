#pragma once

#include <array>
#include <map>
#include <set>
#include <vector>

#include "pubsub/protocol/block_cache.hpp"

namespace weft::detail::pubsub {

class outbound_session;

/// The subscribers that want a topic, and the chunk into which their small publications are packed. All of them want
/// every record of the chunk, so a queue retains little memory beyond its own publications.
class recipient_group {
 public:
  /// Appends a record to the chunk, and returns it with its padding. Throws `std::bad_alloc`.
  segment pack_record(block_cache& blocks, std::uint64_t topic, std::span<const segment> buffers, std::size_t size);
  /// The chunk of the latest record.
  [[nodiscard]] const shared_bytes& get_chunk() const noexcept { return chunk_; }

  std::span<outbound_session* const> sessions;

 private:
  shared_bytes chunk_;
  std::size_t chunk_size_ = 0;
  segment free_space_;
};

/// Finds the subscribers of a topic. Memory is linear in the number of ranges, and a lookup visits only ranges that
/// contain the topic.
///
/// A range's *level* is the number of low bits in which its ends differ, so it contains the middle of an aligned block
/// of that many bits. On each level, a topic below the middle of its block is therefore in exactly those ranges that
/// begin between the block's start and the topic. Above the middle, the same holds for their ends.
class router {
 public:
  /// Has no effect if it throws.
  void add_range(topic_range range, outbound_session& session);
  /// Ignores a range that has not been added.
  void remove_range(topic_range range, outbound_session& session) noexcept;

  /// The result is valid until the next call of any member. Throws `std::bad_alloc`.
  recipient_group& find_recipients(std::uint64_t topic) {
    if (latest_group_ && topic >= latest_range_.first && topic <= latest_range_.last) return *latest_group_;
    const cache_entry& cached = get_cache_entry(topic);
    return cached.group && cached.topic == topic ? *cached.group : search_recipients(topic);
  }

 private:
  static constexpr unsigned cache_bits = 12;
  static constexpr std::size_t max_group_count = 1024;

  struct endpoint {
    std::uint64_t topic;
    outbound_session* session;
    auto operator<=>(const endpoint&) const = default;
  };

  struct level {
    /// Narrows `bounds` to the topics around `topic` among which no range begins or ends.
    void narrow_bounds(std::uint64_t topic, topic_range& bounds) const noexcept;

    std::set<endpoint> first_topics;
    std::set<endpoint> last_topics;
  };

  struct cache_entry {
    std::uint64_t topic = 0;
    recipient_group* group = nullptr;
  };

  cache_entry& get_cache_entry(std::uint64_t topic) noexcept {
    return cache_[(topic * 0x9e3779b97f4a7c15) >> (64 - cache_bits)];
  }
  recipient_group& search_recipients(std::uint64_t topic);
  void clear_groups() noexcept;

  std::map<int, level> levels_;
  std::map<std::vector<outbound_session*>, recipient_group> groups_;
  std::vector<outbound_session*> matches_;
  // The result of the latest search, and the surrounding topics that have the same result.
  recipient_group* latest_group_ = nullptr;
  topic_range latest_range_;
  std::array<cache_entry, std::size_t{1} << cache_bits> cache_;
};

}  // namespace weft::detail::pubsub
