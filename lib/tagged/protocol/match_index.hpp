#pragma once

#include <weft/detail/core/rdm_core.hpp>

#include <array>
#include <limits>
#include <map>

namespace weft::detail::tagged {

/// The sender and the tag that a receive names exactly. Either may be absent.
struct match_key {
  static match_key from_receive(const tagged_transfer& op) noexcept {
    return {op.peer ? &op.peer->address : nullptr, op.ignored_bits == 0 ? std::optional(op.tag) : std::nullopt};
  }

  /// The keys of all receives that could take a message.
  static std::array<match_key, 4> from_message(const peer_handle& sender, std::uint64_t tag) noexcept {
    return {{{&sender->address, tag}, {&sender->address, {}}, {nullptr, tag}, {}}};
  }

  friend std::strong_ordering operator<=>(const match_key& a, const match_key& b) noexcept {
    const auto by_sender =
        a.sender && b.sender ? *a.sender <=> *b.sender : (a.sender != nullptr) <=> (b.sender != nullptr);
    return std::is_neq(by_sender) ? by_sender : a.tag <=> b.tag;
  }

  const location* sender = nullptr;  ///< Belongs to the indexed object.
  std::optional<std::uint64_t> tag;
};

/// Receives or messages, ordered by key and then by sequence number.
template <class T>
struct match_index : std::map<std::pair<match_key, std::int64_t>, T*> {
  [[nodiscard]] auto find_start(const match_key& key) const {
    return this->lower_bound({key, std::numeric_limits<std::int64_t>::min()});
  }

  /// The oldest element with `key` that satisfies `predicate`, or null.
  [[nodiscard]] T* find_oldest(const match_key& key, auto predicate) const {
    for (auto next = find_start(key); next != this->end() && std::is_eq(next->first.first <=> key); ++next) {
      if (predicate(*next->second)) return next->second;
    }
    return nullptr;
  }
};

}  // namespace weft::detail::tagged
