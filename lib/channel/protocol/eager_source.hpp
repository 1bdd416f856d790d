#pragma once

#include <memory>

#include "channel/protocol/unread_queue.hpp"
#include "transport/message_queue.hpp"

namespace weft::detail::protocol {

/// The source of a receiver's next eager message, or stream bytes: a shared-memory queue if one is attached, and
/// otherwise the data that has arrived in packets.
class eager_source {
 public:
  explicit eager_source(bool is_stream) noexcept : is_stream_(is_stream) {}

  void attach_queue(std::shared_ptr<message_queues> queues) noexcept { queues_ = std::move(queues); }
  /// Discards the queued messages.
  void detach_queue() noexcept {
    if (queues_ && !is_inherited()) {
      // The position tells the peer's shutdown which messages have arrived.
      get_queue().skip_all();
      get_queue().publish();
    }
    queues_.reset();
  }
  [[nodiscard]] bool has_queue() const noexcept { return queues_ != nullptr; }
  [[nodiscard]] message_reader& get_queue() const noexcept { return queues_->incoming; }
  /// Whether the messages belong to the parent of this process, and must not be read.
  [[nodiscard, gnu::always_inline]] bool is_inherited() const noexcept {
    return queues_ && queues_->stamp.is_inherited();
  }

  /// See `unread_queue`.
  bool append(packet* source, const_segment bytes, bool begins_message) {
    return unread_.append(source, bytes, begins_message);
  }
  void end_message(std::size_t size) noexcept {
    unread_.end_message(size);
    ++complete_message_count_;
  }
  [[gnu::always_inline]] void append_single_message(packet& source, const_segment message) noexcept {
    unread_.append_single_message(source, message);
    ++complete_message_count_;
  }

  /// Returns `has_message`. A queued message is found only here, so that result is stable between calls.
  [[gnu::always_inline]] bool poll() noexcept { return queues_ ? get_queue().poll() : has_message(); }
  [[nodiscard, gnu::always_inline]] bool has_message() const noexcept {
    if (queues_) return get_queue().has_record();
    return is_stream_ ? unread_.get_byte_count() > 0 : complete_message_count_ > 0;
  }
  /// The size of the next message. A stream's queue may hold more bytes.
  [[nodiscard, gnu::always_inline]] std::size_t get_size() const noexcept {
    if (queues_) return get_queue().get_size();
    return is_stream_ ? unread_.get_byte_count() : unread_.get_next_size();
  }
  [[nodiscard]] std::size_t count_unread_bytes() const noexcept {
    return queues_ ? get_queue().count_unread_bytes() : unread_.get_byte_count();
  }

  /// Copies the start of the next message.
  void peek(segment prefix) const noexcept { queues_ ? get_queue().peek(prefix) : unread_.peek(prefix); }
  /// Moves the next message, which has `size` bytes, into `buffers`. Not for a stream's queue.
  [[gnu::always_inline]] void read(std::span<const segment> buffers, std::size_t size) noexcept {
    if (queues_) return get_queue().read(buffers);
    --complete_message_count_;
    unread_.take(size, buffers);
  }
  /// Whether the queue's next message is not empty, is contiguous, and is too short for a range check.
  [[nodiscard, gnu::always_inline]] bool is_queue_contiguous() const noexcept {
    return get_queue().is_contiguous() && !is_stream_ && !is_inherited();
  }
  /// As `read`, for such a message or one from `append_single_message`, if it fits `buffer`. Returns its size, or zero.
  [[gnu::always_inline]] std::size_t try_read_contiguous(const segment& buffer) noexcept {
    if (queues_) {
      const std::size_t size = get_queue().get_size();
      if (size > buffer.size() || !is_queue_contiguous()) return 0;
      get_queue().read_contiguous(buffer.data());
      return size;
    }
    const std::size_t size = unread_.get_single_message_size();
    if (!is_nonzero_up_to(size, buffer.size()) || size != unread_.get_byte_count()) return 0;
    --complete_message_count_;
    unread_.take_single_message(buffer.data());
    return size;
  }

  void trim_memory() noexcept { unread_.trim(); }
  /// Discards all messages.
  void clear() noexcept {
    detach_queue();
    unread_.clear();
    complete_message_count_ = 0;
  }

 private:
  std::shared_ptr<message_queues> queues_;
  unread_queue unread_;
  std::size_t complete_message_count_ = 0;  // In `unread_`. Unused on a stream.
  const bool is_stream_;
};

}  // namespace weft::detail::protocol
