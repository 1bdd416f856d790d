#pragma once

#include <weft/detail/core/operation.hpp>

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstring>
#include <span>
#include <string_view>
#include <type_traits>
#include <utility>

namespace weft::detail {

using const_segment = std::span<const std::byte>;

inline constexpr std::size_t cache_line_size = 64;

/// Half a page. AMD Zen 3 copies twelve times slower when the destination's page offset is 1 to 31 bytes above the
/// source's. Socket buffers and large allocations both start within a few headers of a page boundary, so the buffers of
/// long copies between them are offset by this amount.
inline constexpr std::size_t copy_page_offset = 2048;

inline const_segment to_bytes(std::string_view text) noexcept { return std::as_bytes(std::span(text)); }

inline std::string_view to_text(const_segment bytes) noexcept {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

/// Whether `size` is in [1, `limit`], in one comparison.
constexpr bool is_nonzero_up_to(std::size_t size, std::size_t limit) noexcept { return size - 1 < limit; }

/// Whether `inner` lies wholly within `outer`.
inline bool contains(const_segment outer, const_segment inner) noexcept {
  const auto offset = reinterpret_cast<std::uintptr_t>(inner.data()) - reinterpret_cast<std::uintptr_t>(outer.data());
  return offset <= outer.size() && inner.size() <= outer.size() - offset;
}

/// Returns the next contiguous range of at most `limit` bytes, and advances `cursor`. Empty only at the end of
/// `buffers`, or if `limit` is 0.
inline segment take_segment(std::span<const segment> buffers, position& cursor, std::size_t limit) noexcept {
  while (cursor.index < buffers.size() && cursor.offset == buffers[cursor.index].size()) cursor = {cursor.index + 1, 0};
  if (cursor.index == buffers.size()) return {};
  const segment remaining = buffers[cursor.index].subspan(cursor.offset);
  const segment chunk = remaining.first(std::min(limit, remaining.size()));
  cursor.offset += chunk.size();
  return chunk;
}

/// Returns the next `size` bytes and advances `cursor`, if they are contiguous. Otherwise returns an empty range.
inline segment take_contiguous(std::span<const segment> buffers, position& cursor, std::size_t size) noexcept {
  if (cursor.index == buffers.size() || buffers[cursor.index].size() - cursor.offset < size) return {};
  return buffers[cursor.index].subspan(std::exchange(cursor.offset, cursor.offset + size), size);
}

/// Calls `visit` on each contiguous range in the next `size` bytes of `buffers`.
template <class Visit>
void for_each_segment(std::span<const segment> buffers, position& cursor, std::size_t size, Visit visit) {
  while (size > 0) {
    const segment chunk = take_segment(buffers, cursor, size);
    if (chunk.empty()) return;
    visit(chunk);
    size -= chunk.size();
  }
}

/// A contiguous range of a scattered put or get, with its remote offset.
struct offset_segment {
  segment bytes;
  std::uint64_t offset;
};

/// As `take_segment`, for `buffers` with one remote offset each. `cursor` must not be at the end.
inline offset_segment take_offset_segment(std::span<const segment> buffers, std::span<const std::uint64_t> offsets,
                                          position& cursor, std::size_t limit) noexcept {
  const segment bytes = take_segment(buffers, cursor, limit);
  return {bytes, offsets[cursor.index] + cursor.offset - bytes.size()};
}

inline void skip_bytes(std::span<const segment> buffers, position& cursor, std::size_t size) noexcept {
  for_each_segment(buffers, cursor, size, [](segment /*skipped*/) {});
}

/// Converts offsets to positions in one buffer sequence. Each search starts at the previous result, since the sequence
/// may be very long.
class buffer_cursor {
 public:
  position seek(std::span<const segment> buffers, std::size_t offset) noexcept {
    while (offset < start_) start_ -= buffers[--index_].size();
    while (index_ < buffers.size() && offset - start_ > buffers[index_].size()) start_ += buffers[index_++].size();
    return {index_, offset - start_};
  }

 private:
  std::size_t index_ = 0;
  std::size_t start_ = 0;  // The offset of the buffer at `index_`.
};

struct copy_with_memcpy {
  void operator()(std::byte* destination, const_segment source) const noexcept {
    std::memcpy(destination, source.data(), source.size());
  }
};

/// These two call `copy(destination, source)` for each contiguous range.
template <class Copy = copy_with_memcpy>
void gather(std::span<const segment> source, position& cursor, segment destination, Copy copy = {}) noexcept {
  if (destination.empty()) return;
  if (const segment contiguous = take_contiguous(source, cursor, destination.size()); !contiguous.empty()) {
    return copy(destination.data(), contiguous);
  }
  for_each_segment(source, cursor, destination.size(), [&](segment chunk) {
    copy(destination.data(), chunk);
    destination = destination.subspan(chunk.size());
  });
}

template <class Copy = copy_with_memcpy>
void scatter(const_segment source, std::span<const segment> destination, position& cursor, Copy copy = {}) noexcept {
  if (source.empty()) return;
  if (const segment contiguous = take_contiguous(destination, cursor, source.size()); !contiguous.empty()) {
    return copy(contiguous.data(), source);
  }
  for_each_segment(destination, cursor, source.size(), [&](segment chunk) {
    copy(chunk.data(), source.first(chunk.size()));
    source = source.subspan(chunk.size());
  });
}

template <class T>
concept wire_scalar = std::is_integral_v<T> || std::is_enum_v<T>;

/// Copies a number to or from its little-endian form.
inline void copy_little_endian(void* destination, const void* source, std::size_t size) noexcept {
  std::memcpy(destination, source, size);
  if constexpr (std::endian::native == std::endian::big) {
    std::reverse(static_cast<std::byte*>(destination), static_cast<std::byte*>(destination) + size);
  }
}

/// Writes little-endian numbers. The caller ensures that the destination is large enough.
class byte_writer {
 public:
  explicit byte_writer(std::byte* destination) noexcept : first_(destination), next_(destination) {}

  template <wire_scalar... Values>
  void operator()(const Values&... values) noexcept {
    ((copy_little_endian(next_, &values, sizeof values), next_ += sizeof values), ...);
  }

  void append(const_segment bytes) noexcept { next_ = std::ranges::copy(bytes, next_).out; }

  [[nodiscard]] segment get_written() const noexcept { return {first_, next_}; }

 private:
  std::byte* first_;
  std::byte* next_;
};

/// Reads little-endian numbers. A read past the end yields zeros and makes `is_ok` return false.
class byte_reader {
 public:
  explicit byte_reader(const_segment source) noexcept : remaining_(source) {}

  template <wire_scalar... Values>
  void operator()(Values&... values) noexcept {
    (read(values), ...);
  }

  const_segment read_bytes(std::size_t size) noexcept {
    if (size > remaining_.size()) {
      ok_ = false;
      return remaining_ = {};
    }
    const const_segment bytes = remaining_.first(size);
    remaining_ = remaining_.subspan(size);
    return bytes;
  }

  [[nodiscard]] const_segment get_remaining() const noexcept { return remaining_; }
  [[nodiscard]] bool is_ok() const noexcept { return ok_; }

 private:
  template <class T>
  void read(T& value) noexcept {
    value = T{};
    if (const auto bytes = read_bytes(sizeof value); !bytes.empty())
      copy_little_endian(&value, bytes.data(), sizeof value);
  }

  const_segment remaining_;
  bool ok_ = true;
};

}  // namespace weft::detail
