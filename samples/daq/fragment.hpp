// The protocol between weft-daq-send and weft-daq-collect. Each sender has its own channel.
//
//   sender                        collector
//                            <-   "start"
//   a header and its payload ->                } for each fragment
//                            <-   a half close, to end the run early
//   a half close             ->
//
// Nothing is sent before "start", so a collector that stops accepting loses nothing.
//
// weft-daq-readout publishes the same fragments to weft-daq-consume. Each topic has its own sequence numbers.

#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>

#include "common/output.hpp"

namespace daq {

inline constexpr std::string_view start_message = "start";
inline constexpr std::size_t max_fragment_size = 8 << 20;

/// In host byte order.
struct header {
  std::uint64_t sequence = 0;
  std::uint64_t checksum = 0;  ///< Of the payload.
};

/// Fletcher's checksum on 64-bit words.
inline std::uint64_t compute_checksum(std::span<const std::byte> bytes) {
  std::uint64_t sum = bytes.size();
  std::uint64_t sum_of_sums = 0;
  for (std::uint64_t word = 0; bytes.size() >= sizeof word; bytes = bytes.subspan(sizeof word)) {
    std::memcpy(&word, bytes.data(), sizeof word);
    sum_of_sums += sum += word;
  }
  for (const std::byte byte : bytes) sum_of_sums += sum += std::to_integer<std::uint64_t>(byte);
  return sum ^ sum_of_sums;
}

/// Both programs print this on exit, so that a run can be verified.
struct totals {
  totals& operator+=(const totals& other) {
    fragment_count += other.fragment_count;
    byte_count += other.byte_count;
    checksum += other.checksum;
    return *this;
  }

  [[nodiscard]] std::string to_string() const {
    return sample::format_text("{} fragments, {} bytes, checksum {:016x}", fragment_count, byte_count, checksum);
  }

  std::uint64_t fragment_count = 0;
  std::uint64_t byte_count = 0;
  std::uint64_t checksum = 0;
};

}  // namespace daq
