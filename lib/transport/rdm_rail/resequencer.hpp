#pragma once

#include <weft/detail/node_allocator.hpp>

#include <map>
#include <optional>

#include "transport/rdm_rail/wire.hpp"

namespace weft::detail::rdm {

/// Restores the send order of a peer's messages.
class resequencer {
 public:
  struct message {
    packet_ptr bytes;
    trailer::type kind;
  };

  static constexpr std::uint32_t max_buffered = 4096;

  /// Returns true, and counts the message as delivered, if it is the next in sequence.
  bool try_accept(const trailer& message_trailer) noexcept {
    if (message_trailer.sequence != static_cast<std::uint32_t>(delivered_)) return false;
    ++delivered_;
    return true;
  }

  /// Whether the message has been delivered or buffered.
  [[nodiscard]] bool is_duplicate(const trailer& message_trailer) const noexcept {
    const auto distance = static_cast<std::int32_t>(message_trailer.sequence - static_cast<std::uint32_t>(delivered_));
    return distance < 0 || buffered_.contains(delivered_ + static_cast<std::uint32_t>(distance));
  }

  /// Buffers a copy, because receive slots are scarce and may be much larger than the message. Throws `failure` and
  /// `std::bad_alloc`.
  void buffer_message(const packet& incoming, const trailer& message_trailer) {
    const std::uint32_t distance = message_trailer.sequence - static_cast<std::uint32_t>(delivered_);
    if (distance >= max_buffered)
      throw_rail_protocol_error(format_text("message sequence {} is not within {} of expected {}",
                                            message_trailer.sequence, max_buffered,
                                            static_cast<std::uint32_t>(delivered_)));
    packet_ptr copy = packet_ptr::allocate_on_heap(incoming.size);
    std::ranges::copy(incoming.get_bytes(), copy->data);
    copy->size = incoming.size;
    if (!buffered_.try_emplace(delivered_ + distance, message{std::move(copy), message_trailer.kind}).second)
      throw_rail_protocol_error(format_text("message sequence {} is a duplicate", message_trailer.sequence));
  }

  /// Removes the next message in sequence, if it is buffered, and counts it as delivered.
  std::optional<message> pop_next() noexcept {
    if (buffered_.empty() || buffered_.begin()->first != delivered_) return std::nullopt;
    ++delivered_;
    return std::move(buffered_.extract(buffered_.begin()).mapped());
  }

  [[nodiscard]] bool has_buffered() const noexcept { return !buffered_.empty(); }
  void clear() noexcept { buffered_.clear(); }

 private:
  std::uint64_t delivered_ = 0;
  // Keyed by the sequence number, extended to 64 bits so that it does not wrap.
  std::map<std::uint64_t, message, std::less<>, node_allocator<std::pair<const std::uint64_t, message>>> buffered_;
};

}  // namespace weft::detail::rdm
