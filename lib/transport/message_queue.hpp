// A lock-free queue of messages from one process to another, as specified in docs/protocol.md.
//
// It is large enough for the reader's whole receive window, so a message stays in it until the application receives it.
// It is a chain of blocks rather than a ring, so that only as many pages are in use as the backlog needs.
//
// The peer can modify the memory at any time. No value that is read from it can cause an access outside the blocks.

#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>

#include "base/assert.hpp"
#include "base/bytes.hpp"
#include "base/process_stamp.hpp"
#include "base/short_copy.hpp"
#include "transport/shared_copy.hpp"

namespace weft::detail {

/// A record is a header word and the payload, padded to a whole word. It may continue in the next block, whose index is
/// the last word of each block. A zero word follows the last record.
///
/// The header's lower half is the payload's size plus one. Its upper half is the sequence number, modulo 2^32, of the
/// latest packet that had been written. A message thus never overtakes a frame, such as that of a cancelled atomic.
struct queue_memory {
  static constexpr std::size_t word_size = sizeof(std::uint64_t);
  static constexpr std::size_t block_size = std::size_t{64} << 10U;
  static constexpr std::size_t data_size = block_size - word_size;
  /// Messages to a side with a larger receive window travel in packets instead.
  static constexpr std::size_t max_window = std::size_t{512} << 10U;
  /// The default window of an `rdm_endpoint`. The records of `max_window` take at most 8/3 of that window.
  static constexpr std::size_t capacity = std::size_t{2} << 20U;
  static_assert(capacity >= 8 * max_window / 3);
  /// The first and the last block may be almost unused.
  static constexpr std::size_t block_count = capacity / data_size + 3;
  static constexpr std::size_t size = block_count * block_size;

  static constexpr std::size_t get_record_size(std::size_t payload_size) noexcept {
    return (payload_size + 2 * word_size - 1) & ~(word_size - 1);
  }
  static constexpr std::uint64_t make_header(std::size_t payload_size, std::uint64_t sequence) noexcept {
    return sequence << 32U | (payload_size + 1);
  }
  static std::atomic_ref<std::uint64_t> get_word(std::byte* address) noexcept {
    return std::atomic_ref(*reinterpret_cast<std::uint64_t*>(address));
  }

  std::byte* blocks;
  std::atomic<std::uint64_t>* consumed;  ///< The reader's last published position.
};

/// A location in a queue. Its position counts `block_size` for each earlier block of the chain.
struct queue_cursor {
  explicit queue_cursor(std::byte* first_block) noexcept : next(first_block), limit(next + queue_memory::data_size) {}

  [[nodiscard]] std::size_t get_contiguous_size() const noexcept { return static_cast<std::size_t>(limit - next); }
  [[nodiscard]] std::uint64_t get_position() const noexcept {
    return block_sequence * queue_memory::block_size + queue_memory::data_size - get_contiguous_size();
  }

  std::byte* next;
  std::byte* limit;  ///< The block's last word, which is always after `next`.
  std::uint64_t block_sequence = 0;
};

class message_writer {
 public:
  explicit message_writer(queue_memory memory) noexcept;

  /// Writes the first `size` bytes of `buffers`, after packet `sequence`. Returns false if too few blocks are free.
  bool try_write(std::span<const segment> buffers, std::size_t size, std::uint64_t sequence) noexcept;
  /// Whether a message of `size` bytes is short, but not empty, and fits the current block.
  [[nodiscard, gnu::always_inline]] bool can_write_contiguous(std::size_t size) const noexcept {
    return is_nonzero_up_to(size, min_long_copy_size) &&
           queue_memory::get_record_size(size) < cursor_.get_contiguous_size();
  }
  /// As `try_write`, if `can_write_contiguous`. Returns `!is_group_open()`.
  [[gnu::always_inline]] bool write_contiguous(const_segment message, std::uint64_t sequence) noexcept {
    const std::uint64_t value = queue_memory::make_header(message.size(), sequence);
    std::byte* const header = reserve(queue_memory::get_record_size(message.size()));
    copy_short(header + queue_memory::word_size, message);
    return commit(header, value);
  }

  /// In a batch, short records are published in groups. Otherwise a reader that keeps up would take each cache line
  /// from the writer while it is being filled.
  void begin_batch() noexcept { is_batch_open_ = true; }
  [[nodiscard]] bool is_batch_open() const noexcept { return is_batch_open_; }
  void end_batch() noexcept {
    is_batch_open_ = false;
    publish_group();
  }
  /// For a forked child, which must not write to the memory.
  void abandon_batch() noexcept {
    is_batch_open_ = false;
    group_start_ = nullptr;
  }
  /// Whether the latest record is still hidden from the reader.
  [[nodiscard]] bool is_group_open() const noexcept { return group_start_ != nullptr; }

  [[nodiscard]] std::uint64_t get_position() const noexcept { return cursor_.get_position(); }
  [[nodiscard]] bool is_drained() const noexcept {
    return memory_.consumed->load(std::memory_order_acquire) == get_position();
  }
  [[nodiscard]] segment get_bytes() const noexcept { return {memory_.blocks, queue_memory::size}; }

 private:
  static constexpr std::ptrdiff_t max_group_size = 16384;
  static constexpr std::size_t prefetch_distance = 1024;

  [[gnu::always_inline]] static void prefetch_for_write(const std::byte* address) noexcept {
#ifdef __x86_64__
    asm volatile("prefetchw %0" : : "m"(*address));  // The built-in would need -mprfchw.
#else
    __builtin_prefetch(address, 1);
#endif
  }
  [[gnu::always_inline]] static void prefetch_line_pair(const std::byte* address) noexcept {
    prefetch_for_write(address);
    prefetch_for_write(address + cache_line_size);
  }

  [[gnu::always_inline]] std::byte* reserve(std::size_t record_size) noexcept {
    std::byte* const header = std::exchange(cursor_.next, cursor_.next + record_size);
    queue_memory::get_word(header + record_size).store(0, std::memory_order_relaxed);
    if (record_size > queue_memory::get_record_size(min_long_copy_size)) {
      prefetch_for_write(cursor_.next + record_size);  // Probably the next record's end.
      return header;
    }
    // The reader's cache still shares the lines ahead. Stores retire in order, so each would wait for its line in turn.
    prefetch_line_pair(header + prefetch_distance);
    for (std::size_t offset = 2 * cache_line_size; offset < record_size; offset += 2 * cache_line_size)
      prefetch_line_pair(header + prefetch_distance + offset);
    return header;
  }
  [[gnu::always_inline]] bool commit(std::byte* header, std::uint64_t value) noexcept {
    if (!is_batch_open_) {
      queue_memory::get_word(header).store(value, std::memory_order_release);
      return true;
    }
    if (group_start_) [[likely]] {
      queue_memory::get_word(header).store(value, std::memory_order_relaxed);
    } else {
      group_start_ = header;
      group_header_ = value;
    }
    if (cursor_.next - group_start_ < max_group_size) [[likely]] {
      return false;
    }
    publish_group();
    return true;
  }
  void publish_group() noexcept {
    if (!group_start_) return;
    copier_.fence();
    queue_memory::get_word(std::exchange(group_start_, nullptr)).store(group_header_, std::memory_order_release);
  }
  void reclaim_blocks() noexcept;
  void append_block() noexcept;

  queue_cursor cursor_;
  std::byte* group_start_ = nullptr;  // A header in this block that is still zero, and hides the records after it.
  std::uint64_t group_header_ = 0;
  bool is_batch_open_ = false;
  queue_memory memory_;
  using block_indices = std::array<std::uint8_t, queue_memory::block_count>;
  block_indices chain_{};        // The blocks in use, by their sequence modulo `block_count`.
  block_indices free_blocks_{};  // A stack, so that the next block is the likeliest to be cached.
  std::size_t free_count_ = 0;
  std::uint64_t oldest_sequence_ = 0;
  shared_memory_writer copier_;
};

class message_reader {
 public:
  explicit message_reader(queue_memory memory) noexcept : cursor_(memory.blocks), memory_(memory) {}

  /// Records that follow a later packet than `sequence` are not found yet.
  void set_received_sequence(std::uint64_t sequence) noexcept {
    const std::uint32_t previous = std::exchange(received_sequence_, static_cast<std::uint32_t>(sequence));
    if ((previous ^ received_sequence_) >= packets_per_release) [[unlikely]] {
      release_unread();
    }
  }
  /// A longer record is an error.
  void set_max_size(std::size_t max_size) noexcept { max_size_ = max_size; }
  /// Enables `try_read_new_record`, for a queue whose records are whole messages. Call it after `set_max_size`.
  void enable_short_reads() noexcept {
    max_short_size_ = static_cast<std::uint32_t>(std::min(max_size_, min_long_copy_size));
  }

  /// Whether `poll` has found a record, which has not been read completely.
  [[nodiscard]] bool has_record() const noexcept { return header_ != 0; }
  /// The unread size of that record.
  [[nodiscard]] std::size_t get_size() const noexcept { return header_ - 1; }

  /// Looks for the next record, and returns `has_record()`. It keeps the size, which the peer could change.
  [[gnu::always_inline]] bool poll() noexcept {
    if (has_record()) return true;
    std::byte* const first = cursor_.next;
    const std::uint64_t header = queue_memory::get_word(first).load(std::memory_order_acquire);
    if (header == 0) return false;
    const std::uint64_t size_field = static_cast<std::uint32_t>(header);
    if (size_field - 1 > max_size_ || (follows_later_packet(header) && !is_released())) return false;
    header_ = size_field;
    cursor_.next = first + queue_memory::word_size;
    return true;
  }

  /// As `poll` and `read_contiguous`, if `has_record` is false and the next record fits `buffer`. Returns the record's
  /// size, or zero if it has done nothing.
  [[gnu::always_inline]] std::size_t try_read_new_record(const segment& buffer) noexcept {
    WEFT_ASSERT(!has_record());
    std::byte* const first = cursor_.next;
    const std::uint64_t header = queue_memory::get_word(first).load(std::memory_order_acquire);
    const std::uint32_t size = static_cast<std::uint32_t>(header) - 1;
    if (size - 1 >= max_short_size_ || size > buffer.size() || follows_later_packet(header)) return 0;
    std::byte* const end = first + queue_memory::get_record_size(size);
    if (end >= cursor_.limit) return 0;
    cursor_.next = end;
    copy_short(buffer.data(), {first + queue_memory::word_size, size});
    return size;
  }

  /// Whether the peer has written a record that `poll` has not found yet. It may be invalid.
  [[nodiscard, gnu::always_inline]] bool has_new_record() const noexcept {
    // Fetches both cache lines of a short record concurrently.
    __builtin_prefetch(cursor_.next + cache_line_size);
    return !has_record() && load_header() != 0;
  }
  /// Throws `failure` if the record that `has_new_record` has seen is invalid.
  void check_new_record() const;

  /// Moves the whole record into `buffers`.
  void read(std::span<const segment> buffers) noexcept;
  /// Whether the current record is short, but not empty, and ends within its block.
  [[nodiscard, gnu::always_inline]] bool is_contiguous() const noexcept {
    return is_nonzero_up_to(get_size(), min_long_copy_size) &&
           get_size() + queue_memory::word_size <= cursor_.get_contiguous_size();
  }
  /// As `read`, if `is_contiguous`.
  [[gnu::always_inline]] void read_contiguous(std::byte* destination) noexcept {
    WEFT_ASSERT(has_record() && is_contiguous());
    const std::size_t size = get_size();
    const std::byte* const source = std::exchange(cursor_.next, cursor_.next + get_padded_size());
    header_ = 0;
    // In a backlog, the next headers are known only one at a time, so their cache misses would not overlap.
    __builtin_prefetch(source + prefetch_distance);
    copy_short(destination, {source, size});
  }
  /// The payload, if `is_contiguous`. The peer can still modify it.
  [[nodiscard, gnu::always_inline]] const_segment get_contiguous() const noexcept { return {cursor_.next, get_size()}; }
  /// Discards the record, if `is_contiguous`.
  [[gnu::always_inline]] void skip_contiguous() noexcept {
    __builtin_prefetch(cursor_.next + prefetch_distance);
    cursor_.next += get_padded_size();
    header_ = 0;
  }
  /// Copies the start of the record, which is at least as long as `prefix`.
  void peek(segment prefix) const noexcept {
    if (prefix.size() > cursor_.get_contiguous_size()) [[unlikely]] {
      return peek_scattered(prefix);
    }
    std::memcpy(prefix.data(), cursor_.next, prefix.size());
  }
  /// Moves up to `size` bytes of consecutive records into `buffers`, and returns their number.
  std::size_t read_bytes(std::span<const segment> buffers, std::size_t size) noexcept;

  /// The unread size of all records.
  [[nodiscard]] std::size_t count_unread_bytes() const noexcept { return message_reader(*this).skip_all(); }
  /// Consumes all records, and returns their unread size.
  std::size_t skip_all() noexcept;

  void publish() const noexcept { memory_.consumed->store(cursor_.get_position(), std::memory_order_release); }

 private:
  static constexpr std::size_t prefetch_distance = 512;
  static constexpr std::uint32_t packets_per_release = 1U << 30U;

  // After 2^31 further packets, the sequence number of an unread record would compare as a later one. So before that,
  // the records that `poll` can find are marked by their position.
  [[gnu::cold]] void release_unread() noexcept;
  [[nodiscard]] bool is_released() const noexcept { return cursor_.get_position() < released_position_; }

  [[nodiscard, gnu::always_inline]] bool follows_later_packet(std::uint64_t header) const noexcept {
    return static_cast<std::int32_t>(static_cast<std::uint32_t>(header >> 32U) - received_sequence_) > 0;
  }
  [[nodiscard]] std::size_t get_padded_size() const noexcept {
    return queue_memory::get_record_size(get_size()) - queue_memory::word_size;
  }
  [[nodiscard]] std::uint64_t load_header() const noexcept {
    return queue_memory::get_word(cursor_.next).load(std::memory_order_acquire);
  }
  [[gnu::noinline]] void read_part(std::span<const segment> buffers, position& destination, std::size_t size) noexcept;
  void consume(std::size_t size, auto visit) noexcept;
  void peek_scattered(segment prefix) const noexcept;

  queue_cursor cursor_;       // At a header word, or else in the payload of `header_`, where it may be at its limit.
  std::uint64_t header_ = 0;  // Zero, or one more than the unread size of the current record.
  std::size_t max_size_ = 0;
  std::uint32_t received_sequence_ = 0;
  std::uint32_t max_short_size_ = 0;
  std::uint64_t released_position_ = 0;  // Records before it need no comparison of sequence numbers.
  queue_memory memory_;
};

/// A rail's two queues. They keep their memory mapped, since unread messages outlive the rail.
struct message_queues {
  message_writer outgoing;
  message_reader incoming;
  std::shared_ptr<const void> mapping;
  /// A forked child must consume and write nothing, because the parent still uses the queues.
  process_stamp stamp;
};

}  // namespace weft::detail
