// Reads the tags and values of protobuf's wire format, and accepts the same bytes as libprotobuf. protozero's reader
// does not: it rejects groups and the field numbers 19000 to 19999, and truncates an overlong tag or length.

#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <string_view>

namespace weft::detail::calls {

class decode_error : public std::exception {};

inline void require_valid(bool condition) {
  if (!condition) throw decode_error();
}

enum class wire_type : std::uint8_t { varint, fixed64, length_delimited, start_group, end_group, fixed32 };

struct field_tag {
  std::uint32_t number;
  wire_type type;
};

/// Each `read_` function throws `decode_error` if the input is truncated or malformed.
class wire_reader {
 public:
  explicit wire_reader(std::string_view bytes) noexcept : bytes_(bytes) {}

  [[nodiscard]] bool empty() const noexcept { return bytes_.empty(); }

  field_tag read_tag() {
    const auto tag = static_cast<std::uint32_t>(read_varint(max_varint32_size));
    require_valid(tag >> 3U != 0);
    return {tag >> 3U, static_cast<wire_type>(tag & 7U)};
  }

  /// Discards the bits above the 64th.
  [[gnu::always_inline]] std::uint64_t read_varint(unsigned max_size = max_varint64_size) {
    if (bytes_.empty() || static_cast<std::uint8_t>(bytes_.front()) >= 0x80U) return read_long_varint(max_size);
    return static_cast<std::uint8_t>(read_bytes(1).front());
  }

  template <class T>
  T read_fixed() {
    std::array<char, sizeof(T)> bytes{};
    read_bytes(sizeof(T)).copy(bytes.data(), bytes.size());
    if constexpr (std::endian::native == std::endian::big) std::reverse(bytes.begin(), bytes.end());
    return std::bit_cast<T>(bytes);
  }

  std::string_view read_length_delimited() { return read_bytes(read_varint(max_varint32_size)); }

  /// Skips the value that follows `tag`. `max_depth` limits the nesting of groups.
  void skip_value(field_tag tag, int max_depth) {
    switch (tag.type) {
      case wire_type::varint:
        return void(read_varint());
      case wire_type::fixed64:
        return void(read_bytes(8));
      case wire_type::length_delimited:
        return void(read_length_delimited());
      case wire_type::start_group:
        return skip_group(tag.number, max_depth);
      case wire_type::fixed32:
        return void(read_bytes(4));
      default:
        throw decode_error();
    }
  }

 private:
  static constexpr unsigned max_varint32_size = 5;
  static constexpr unsigned max_varint64_size = 10;

  std::string_view read_bytes(std::uint64_t size) {
    require_valid(size <= bytes_.size());
    const std::string_view bytes = bytes_.substr(0, size);
    bytes_.remove_prefix(size);
    return bytes;
  }

  std::uint64_t read_long_varint(unsigned max_size) {
    std::uint64_t value = 0;
    for (unsigned index = 0; index < max_size; ++index) {
      const auto byte = static_cast<std::uint8_t>(read_bytes(1).front());
      value |= std::uint64_t{byte & 0x7fU} << (7 * index);
      if (byte < 0x80U) return value;
    }
    throw decode_error();
  }

  void skip_group(std::uint32_t number, int max_depth) {
    require_valid(max_depth > 0);
    field_tag tag = read_tag();
    for (; tag.type != wire_type::end_group; tag = read_tag()) skip_value(tag, max_depth - 1);
    require_valid(tag.number == number);
  }

  std::string_view bytes_;
};

}  // namespace weft::detail::calls
