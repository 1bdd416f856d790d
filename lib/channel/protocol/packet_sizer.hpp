#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "channel/protocol/session_host.hpp"
#include "transport/packet.hpp"

namespace weft::detail::protocol {

/// The size to which packets for a receiver with this `window` may grow on demand. On a socket each packet costs a
/// system call, but an idle channel should hold little memory.
///
/// Packets do not grow if a small size was negotiated, which means that receives pin memory, or with several rails,
/// each of which must accept every packet.
inline std::size_t get_max_packet_size(const negotiated_parameters& parameters, std::uint64_t window) noexcept {
  constexpr std::size_t min_growable_size = std::size_t{16} << 10U;
  constexpr std::uint64_t max_grown_size = std::size_t{512} << 10U;
  // The peer decrypts one packet while the next is encrypted. The size leaves space for the records' overhead.
  constexpr std::uint64_t max_encrypted_size = std::size_t{127} << 10U;
  if (parameters.is_multi_rail || parameters.packet_size < min_growable_size) return parameters.packet_size;
  const std::uint64_t allocation_size =
      std::min(std::bit_ceil(window), parameters.is_encrypted ? max_encrypted_size : max_grown_size);
  return std::max(parameters.packet_size,
                  allocation_size - std::min<std::uint64_t>(allocation_size, packet::large_overhead));
}

/// Tracks the size limit of outgoing packets.
class packet_sizer {
 public:
  explicit packet_sizer(const negotiated_parameters& parameters) noexcept
      : base_size_(parameters.packet_size),
        large_size_(get_max_packet_size(parameters, parameters.peer.window)),
        large_fill_target_(std::max<std::size_t>(std::min(large_size_, parameters.peer.window) / 4, base_size_)) {}

  [[nodiscard]] std::size_t get_large_size() const noexcept { return large_size_; }
  [[nodiscard]] bool is_enlarged() const noexcept { return first_large_sequence_ != no_sequence; }
  [[nodiscard]] bool should_enlarge() const noexcept {
    return has_demand_ && !is_enlarged() && large_size_ > base_size_;
  }

  [[nodiscard]] std::size_t get_size_limit(std::uint64_t sequence) const noexcept {
    return sequence >= first_large_sequence_ ? large_size_ : base_size_;
  }
  /// A packet of this size takes no further message, so that several packets fit the window.
  [[nodiscard]] std::size_t get_fill_target() const noexcept { return is_enlarged() ? large_fill_target_ : base_size_; }

  /// Records that `bytes` were available for one packet.
  void on_demand(std::size_t bytes) noexcept { has_demand_ = has_demand_ || bytes > base_size_; }
  /// Returns whether demand exceeded the base size since the last call.
  bool consume_demand() noexcept { return std::exchange(has_demand_, false); }

  /// Packet `sequence` announces the change. The peer has already posted receives for the next `resize_delay` packets.
  void enlarge(std::uint64_t sequence) noexcept { first_large_sequence_ = sequence + resize_delay; }
  void shrink() noexcept { first_large_sequence_ = no_sequence; }

 private:
  static constexpr std::uint64_t no_sequence = ~std::uint64_t{0};

  std::size_t base_size_;
  std::size_t large_size_;
  std::size_t large_fill_target_;
  std::uint64_t first_large_sequence_ = no_sequence;
  bool has_demand_ = false;
};

}  // namespace weft::detail::protocol
