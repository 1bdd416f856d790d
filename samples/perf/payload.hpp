// The payload format. Byte 0 marks the final message of a send_bw test. With --check, the other bytes follow a pattern.

#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>

namespace perf {

inline constexpr std::byte intermediate_message_flag{0};
inline constexpr std::byte final_message_flag{1};

inline std::byte get_pattern_byte(std::uint64_t sequence, std::size_t index) {
  return static_cast<std::byte>(((sequence << 32U) + index) * 0x9e37'79b9'7f4a'7c15 >> 56U);
}

inline void fill_pattern(std::span<std::byte> data, std::uint64_t sequence) {
  for (std::size_t index = 1; index < data.size(); ++index) data[index] = get_pattern_byte(sequence, index);
}

inline void verify_pattern(std::span<const std::byte> data, std::uint64_t sequence) {
  for (std::size_t index = 1; index < data.size(); ++index) {
    if (data[index] == get_pattern_byte(sequence, index)) continue;
    throw std::runtime_error("byte " + std::to_string(index) + " of transfer " + std::to_string(sequence) +
                             " does not match the pattern");
  }
}

}  // namespace perf
