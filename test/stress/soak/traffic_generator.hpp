// Traffic generated from a seed, so that the receiver can verify every byte and the order.

#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <format>
#include <random>
#include <stdexcept>
#include <string>
#include <string_view>

#include "support/provider.hpp"

namespace weft::test::soak {

/// Received data differs from the data sent. This is an error under every fault.
struct corruption_error : std::logic_error {
  using logic_error::logic_error;
};

class traffic_generator {
 public:
  /// Exceeds every window and copy limit.
  static std::size_t get_max_message_size() { return uses_verbs() ? 70'000 : 1'500'000; }

  explicit traffic_generator(std::uint64_t seed) : random_(seed) {}

  std::uint64_t next_value() { return random_(); }
  std::uint64_t next_below(std::uint64_t limit) { return next_value() % limit; }

  /// Never empty. Sizes are log-uniform, and 15 of 16 messages have at most 40,000 bytes.
  std::string make_message() {
    const std::uint64_t limit = next_below(16) == 0 ? get_max_message_size() : 40'000;
    std::string bytes(1 + next_below(limit >> next_below(static_cast<std::uint64_t>(std::bit_width(limit)))), '\0');
    std::uint64_t word = next_value();
    for (std::size_t offset = 0; offset < bytes.size(); offset += sizeof word) {
      word = word * 6364136223846793005 + 1442695040888963407;
      std::memcpy(&bytes[offset], &word, std::min(sizeof word, bytes.size() - offset));
    }
    return bytes;
  }

 private:
  std::mt19937_64 random_;
};

inline void expect_same(std::string_view received, std::string_view sent, const char* description) {
  if (received == sent) return;
  throw corruption_error(
      std::format("{}: {} received bytes do not match {} sent bytes", description, received.size(), sent.size()));
}

}  // namespace weft::test::soak
