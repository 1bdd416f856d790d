#pragma once

#include <weft/detail/core/operation.hpp>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/bytes.hpp"
#include "base/text.hpp"

namespace weft::fuzz {

using namespace detail;

/// Aborts if `condition` is false. libFuzzer then saves the input.
inline void require(bool condition, const char* invariant) {
  if (condition) return;
  std::fprintf(stderr, "invariant violated: %s\n", invariant);
  std::abort();
}

/// Reads a fuzzer's input as a series of choices. Returns zeros past the end.
class script {
 public:
  explicit script(const_segment input) noexcept : in_(input) {}

  [[nodiscard]] bool is_exhausted() const noexcept { return in_.get_remaining().empty(); }

  std::size_t next_below(std::size_t limit) noexcept { return next<std::uint8_t>() % limit; }
  bool next_flag() noexcept { return next_below(2) == 1; }

  /// Biased towards small values and those near a power of two, so that ids often match and limits are often reached.
  std::uint64_t next_number() noexcept {
    const std::uint64_t encoding = next<std::uint8_t>();
    if (encoding < 144) return encoding % 16;
    if (encoding < 176) return next<std::uint8_t>();
    if (encoding < 208) return next<std::uint16_t>();
    if (encoding < 240) return (std::uint64_t{1} << next_below(64)) + encoding - 224;
    return encoding < 248 ? 247 - encoding : next<std::uint64_t>();
  }

  /// Fills the fields of a frame.
  template <wire_scalar... Fields>
  void operator()(Fields&... fields) noexcept {
    ((fields = static_cast<Fields>(next_number())), ...);
  }

  /// A variable-length run of raw input.
  const_segment next_bytes() noexcept {
    const std::size_t size = next_number();
    return in_.read_bytes(std::min(size, in_.get_remaining().size()));
  }

 private:
  template <class T>
  T next() noexcept {
    T value{};
    in_(value);
    return value;
  }

  byte_reader in_;
};

/// Replaces ranges of valid bytes, since a fuzzer cannot build a TLS message by itself.
inline std::string mutate_bytes(std::string bytes, script& input) {
  while (input.next_below(4) == 1) {
    const std::size_t offset = input.next_number() % (bytes.size() + 1);
    const std::size_t size = input.next_number();
    bytes.replace(offset, size, to_text(input.next_bytes()));
  }
  return bytes;
}

/// A transfer's buffers as two heap blocks, so that AddressSanitizer checks the bounds and lifetime of each.
class guarded_buffers {
 public:
  void attach_to(transfer& op, std::size_t size, script& input) {
    first_.resize(size - input.next_number() % (size + 1));
    second_.resize(size - first_.size());
    views_ = {first_, second_};
    op.buffers = views_;
    op.size = size;
  }

 private:
  std::vector<std::byte> first_;
  std::vector<std::byte> second_;
  std::array<segment, 2> views_;
};

/// Reads the first and last byte, as a provider might, so that AddressSanitizer checks that `memory` is still valid.
inline void touch_memory(const_segment memory) {
  if (memory.empty()) return;
  [[maybe_unused]] const volatile std::byte boundary_bytes = memory.front() | memory.back();
}

/// Whether `text` has only printable ASCII characters.
inline bool is_printable(std::string_view text) {
  return std::ranges::all_of(text, [](char character) { return character >= ' ' && character <= '~'; });
}

}  // namespace weft::fuzz
