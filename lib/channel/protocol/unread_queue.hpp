#pragma once

#include <memory>

#include "base/assert.hpp"
#include "base/ring_buffer.hpp"
#include "transport/packet.hpp"

namespace weft::detail::protocol {

/// Received messages, or stream bytes, that are still unread.
///
/// Data stays in its packets until those would occupy more than twice the unread size. Further data is copied.
class unread_queue {
 public:
  [[nodiscard]] std::size_t get_byte_count() const noexcept { return byte_count_; }
  /// The size of the first message, which must be complete.
  [[nodiscard]] std::size_t get_next_size() const noexcept {
    return single_packet_ ? single_message_.size() : parts_.front().message_size;
  }

  /// Appends a complete, non-empty message to an empty queue. This is the only path while the reader keeps up.
  [[gnu::always_inline]] void append_single_message(packet& source, const_segment bytes) noexcept {
    WEFT_ASSERT(byte_count_ == 0 && !single_packet_);
    // `single_packet_` is null, which an assignment would check again.
    std::construct_at(&single_packet_, packet_ptr::share(source));
    single_message_ = bytes;
    byte_count_ = bytes.size();
  }

  /// Appends `bytes`, which lie in `source`; that is null if the packet may not be retained. Returns whether they were
  /// copied.
  bool append(packet* source, const_segment bytes, bool begins_message) {
    if (begins_message) last_message_index_ = removed_part_count_ + parts_.size();
    const bool is_small_fragment =
        !begins_message && bytes.size() < min_view_size && parts_.size() >= coalesce_threshold;
    const bool is_copied = !source || is_small_fragment || !try_retain(*source);
    if (is_copied) {
      append_copy(bytes, begins_message);
    } else {
      parts_.push_back({bytes.data(), static_cast<std::uint32_t>(bytes.size())});
      ++blocks_.back().part_count;
    }
    byte_count_ += bytes.size();  // Updated last, since the code above may throw `std::bad_alloc`.
    return is_copied;
  }

  /// Marks the last message as complete.
  void end_message(std::size_t size) noexcept {
    parts_[last_message_index_ - removed_part_count_].message_size = static_cast<std::uint32_t>(size);
  }

  /// Moves the first `size` bytes into `buffers`: a whole message, or any prefix of a stream.
  void take(std::size_t size, std::span<const segment> buffers) noexcept {
    WEFT_ASSERT(size <= byte_count_);
    if (single_packet_ && size == single_message_.size() && buffers.size() == 1)
      return take_single_message(buffers.front().data());
    byte_count_ -= size;
    if (single_packet_) return take_scattered(size, buffers);
    if (const part& first = parts_.front(); first.size == size && buffers.size() == 1 && size > 0) {
      std::memcpy(buffers.front().data(), first.data, size);
      return pop_part();
    }
    take_scattered(size, buffers);
  }

  /// Copies the start of the first message, which is at least as long as `prefix`.
  void peek(segment prefix) const noexcept {
    position cursor;
    if (single_packet_) return scatter(single_message_.first(prefix.size()), {&prefix, 1}, cursor);
    for (std::size_t index = 0; cursor.offset < prefix.size(); ++index) {
      const std::size_t size = std::min<std::size_t>(parts_[index].size, prefix.size() - cursor.offset);
      scatter({parts_[index].data, size}, {&prefix, 1}, cursor);
    }
  }

  /// The size of the message from `append_single_message`, or zero.
  [[nodiscard]] std::size_t get_single_message_size() const noexcept { return single_message_.size(); }
  [[gnu::always_inline]] void take_single_message(std::byte* destination) noexcept {
    const const_segment bytes = std::exchange(single_message_, single_message_.first(0));
    byte_count_ -= bytes.size();
    std::memcpy(destination, bytes.data(), bytes.size());
    packet_ptr::adopt(*single_packet_.release());
  }

  /// Frees the queue's storage if it is empty.
  void trim() noexcept {
    if (parts_.empty() && !single_packet_) clear();
  }

  void clear() noexcept { *this = unread_queue(); }

 private:
  static constexpr std::size_t block_size = 4096 - packet::overhead;
  // Each part costs memory, so a queue with `coalesce_threshold` parts copies and merges shorter fragments.
  static constexpr std::size_t min_view_size = 256;
  static constexpr std::size_t coalesce_threshold = 64;

  struct part {
    const std::byte* data = nullptr;
    std::uint32_t size = 0;
    std::uint32_t message_size = 0;  // Set in the first part of a message.
  };

  /// A retained packet or a block of copied data, and the number of consecutive parts in it.
  struct storage_block {
    packet_ptr memory;
    std::uint32_t part_count = 0;
    bool is_copy = false;
  };

  bool try_retain(packet& source) {
    if (!blocks_.empty() && blocks_.back().memory.get() == &source) return true;
    if (retained_bytes_ + (single_packet_ ? single_packet_->capacity : 0) > 2 * byte_count_ + source.capacity)
      return false;
    blocks_.reserve_one();
    blocks_.push_back({packet_ptr::share(source)});
    retained_bytes_ += source.capacity;
    return true;
  }

  void pop_part() noexcept {
    parts_.pop_front();
    ++removed_part_count_;
    if (--blocks_.front().part_count == 0) retained_bytes_ -= blocks_.pop_front().memory->capacity;
  }

  void append_copy(const_segment bytes, bool begins_message);
  void take_scattered(std::size_t size, std::span<const segment> buffers) noexcept;

  packet_ptr single_packet_;  // Precedes all of `parts_`.
  const_segment single_message_;
  ring_buffer<part> parts_;
  ring_buffer<storage_block> blocks_;
  std::size_t byte_count_ = 0;
  std::size_t retained_bytes_ = 0;
  std::size_t removed_part_count_ = 0;
  std::size_t last_message_index_ = 0;  // Index of the last message's first part, counting removed parts.
};

}  // namespace weft::detail::protocol
