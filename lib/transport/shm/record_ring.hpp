// A lock-free queue of records from one process to another.
//
// The peer can modify the memory at any time. Each end therefore keeps a private position, and no value read from the
// memory can cause an access outside the ring.

#pragma once

#include <weft/detail/core/status.hpp>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <optional>

#include "base/bytes.hpp"
#include "base/format.hpp"

namespace weft::detail::shm {

[[noreturn, gnu::cold, gnu::noinline]] inline void throw_record_too_long(std::size_t size, std::size_t limit) {
  throw failure(status::malformed_frame,
                format_text("shared memory is corrupt: a record of {} bytes is too long for limit {}", size, limit));
}

/// A record starts at a cache line, with a header word that holds its size and a stamp derived from its position. The
/// reader polls that word, so a small record transfers one cache line. A record never wraps: it extends into the space
/// between `capacity` and `mapped_size`.
struct ring_memory {
  static constexpr std::size_t header_size = sizeof(std::uint64_t);
  static constexpr std::size_t capacity = std::size_t{256} << 10U;
  static constexpr std::size_t max_record_size = std::size_t{33} << 10U;
  static constexpr std::size_t mapped_size = capacity + (std::size_t{64} << 10U);

  static constexpr std::uint32_t get_stamp(std::uint64_t position) noexcept {
    return static_cast<std::uint32_t>(position / cache_line_size) | 1U << 31U;
  }

  static constexpr std::uint64_t get_next_position(std::uint64_t position, std::size_t size) noexcept {
    return std::min((position + header_size + size + cache_line_size - 1) & ~(cache_line_size - 1),
                    (position | (capacity - 1)) + 1);
  }

  [[nodiscard]] std::uint64_t* get_header_address(std::uint64_t position) const noexcept {
    return reinterpret_cast<std::uint64_t*>(bytes + position % capacity);
  }
  [[nodiscard]] std::atomic_ref<std::uint64_t> get_header(std::uint64_t position) const noexcept {
    return std::atomic_ref(*get_header_address(position));
  }
  [[nodiscard]] std::byte* get_body(std::uint64_t position) const noexcept {
    return bytes + position % capacity + header_size;
  }

  std::byte* bytes;
  std::atomic<std::uint64_t>* consumed;  ///< The reader's last published position.
};

class ring_writer {
 public:
  explicit ring_writer(ring_memory memory) noexcept : memory_(memory) {}

  /// Returns space for a record of `size` bytes, at most `max_record_size`, or null if the ring is too full.
  std::byte* reserve(std::size_t size) noexcept {
    const std::uint64_t end = ring_memory::get_next_position(position_, size) + cache_line_size;
    if (end - consumed_ > ring_memory::capacity) [[unlikely]] {
      consumed_ = memory_.consumed->load(std::memory_order_acquire);
      if (end - consumed_ > ring_memory::capacity) return nullptr;
    }
    return memory_.get_body(position_);
  }

  /// Publishes the reserved record.
  void commit(std::size_t size) noexcept { publish(size, clear_next_header(size)); }

  /// Copies and publishes `record`. Returns false if the ring is too full.
  bool write(const_segment record) noexcept {
    std::byte* const destination = reserve(record.size());
    if (!destination) return false;
    // Cleared first, so that the writes to the cache line that the reader polls are consecutive.
    const std::uint64_t next = clear_next_header(record.size());
    std::memcpy(destination, record.data(), record.size());
    publish(record.size(), next);
    return true;
  }

  [[nodiscard]] std::uint64_t get_position() const noexcept { return position_; }
  [[nodiscard]] bool is_drained() const noexcept {
    return memory_.consumed->load(std::memory_order_acquire) == position_;
  }
  [[nodiscard]] segment get_bytes() const noexcept { return {memory_.bytes, ring_memory::mapped_size}; }

 private:
  // Stale data could match the next stamp. Clearing unconditionally would invalidate another of the reader's cache
  // lines.
  std::uint64_t clear_next_header(std::size_t size) noexcept {
    const std::uint64_t next = ring_memory::get_next_position(position_, size);
    if (memory_.get_header(next).load(std::memory_order_relaxed) >> 32U == ring_memory::get_stamp(next)) [[unlikely]] {
      memory_.get_header(next).store(0, std::memory_order_relaxed);
    }
    return next;
  }

  void publish(std::size_t size, std::uint64_t next) noexcept {
    memory_.get_header(position_).store(std::uint64_t{ring_memory::get_stamp(position_)} << 32U | size,
                                        std::memory_order_release);
    position_ = next;
  }

  ring_memory memory_;
  std::uint64_t position_ = 0;
  std::uint64_t consumed_ = 0;
};

class ring_reader {
 public:
  explicit ring_reader(ring_memory memory) noexcept : memory_(memory) {}

  [[nodiscard, gnu::always_inline]] bool has_record() const noexcept {
    return std::atomic_ref(*header_).load(std::memory_order_acquire) >> 32U == stamp_;
  }

  /// The next record, whose bytes the peer may modify during the read. Throws `failure`.
  [[nodiscard, gnu::always_inline]] std::optional<const_segment> peek() const {
    if (!has_record()) return std::nullopt;
    const auto size = static_cast<std::uint32_t>(std::atomic_ref(*header_).load(std::memory_order_relaxed));
    if (size > ring_memory::max_record_size) throw_record_too_long(size, ring_memory::max_record_size);
    return const_segment(memory_.get_body(position_), size);
  }

  /// Overlaps the cache misses of a burst of small records. Otherwise each header would be loaded only after the
  /// previous one, which gives its address.
  void prefetch_next_records() const noexcept {
    constexpr std::size_t line_count = 8;
    // `mapped_size` leaves room for these.
    for (std::size_t line = 1; line < line_count; ++line)
      __builtin_prefetch(memory_.get_body(position_) + line * cache_line_size);
  }

  /// Consumes a record from `peek`. The position is published in steps, because each store invalidates a cache line of
  /// the writer.
  void pop(const_segment record) noexcept {
    position_ = ring_memory::get_next_position(position_, record.size());
    header_ = memory_.get_header_address(position_);
    stamp_ = ring_memory::get_stamp(position_);
    if (position_ - published_ < ring_memory::capacity / 8) return;
    publish();
    has_freed_space_ = true;
  }

  void publish() noexcept {
    if (published_ != position_) memory_.consumed->store(published_ = position_, std::memory_order_release);
  }

  /// Whether `pop` has freed space since the last call. The writer may be asleep, waiting for space.
  bool test_and_clear_freed_space() noexcept { return has_freed_space_ && std::exchange(has_freed_space_, false); }

 private:
  ring_memory memory_;
  std::uint64_t position_ = 0;
  // Those of `position_`, since a polling reader checks them far more often than they change.
  std::uint64_t* header_ = memory_.get_header_address(0);
  std::uint64_t stamp_ = ring_memory::get_stamp(0);
  std::uint64_t published_ = 0;
  bool has_freed_space_ = false;
};

}  // namespace weft::detail::shm
