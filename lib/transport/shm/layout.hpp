// The layout of a link's shared memory, as specified in docs/protocol.md.

#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "transport/link_rails.hpp"
#include "transport/message_queue.hpp"
#include "transport/shm/record_ring.hpp"

namespace weft::detail::shm {

enum class side : std::uint8_t { client, server };

constexpr side get_opposite_side(side local_side) noexcept {
  return local_side == side::client ? side::server : side::client;
}

/// Each side writes one ring of each kind. Replies have a separate ring, so that serving requests cannot deadlock.
enum class ring_kind : std::uint8_t { packets, requests, replies };
inline constexpr std::size_t ring_kinds = 3;

struct side_state {
  // Processors fetch cache lines in pairs.
  struct alignas(128) position {
    std::atomic<std::uint64_t> value;
  };

  /// Set by the owning side. The peer clears it, and then writes a byte to the socket.
  alignas(128) std::atomic<std::uint32_t> is_asleep;
  /// The bulk rail that this side has open, or `main` for none.
  alignas(128) std::atomic<rail_number> bulk;
  /// The read positions in the rings that this side reads.
  std::array<position, ring_kinds> consumed;
  position consumed_messages;
};

/// A non-owning view of the shared memory.
class layout {
  // Aligned for any page size, so that the rings' pages can be released.
  static constexpr std::size_t first_ring_offset = std::size_t{64} << 10U;
  static constexpr std::size_t first_queue_offset = first_ring_offset + 2 * ring_kinds * ring_memory::mapped_size;

 public:
  static constexpr std::size_t size = first_queue_offset + 2 * queue_memory::size;

  explicit layout(std::byte* memory) noexcept : memory_(memory) {}

  [[nodiscard]] side_state& get_state(side owner) const noexcept {
    return reinterpret_cast<side_state*>(memory_)[static_cast<std::size_t>(owner)];
  }

  [[nodiscard]] ring_memory get_ring(side writer, ring_kind kind) const noexcept {
    const auto index = static_cast<std::size_t>(kind);
    return {memory_ + first_ring_offset +
                (static_cast<std::size_t>(writer) * ring_kinds + index) * ring_memory::mapped_size,
            &get_state(get_opposite_side(writer)).consumed[index].value};
  }

  [[nodiscard]] queue_memory get_queue(side writer) const noexcept {
    return {memory_ + first_queue_offset + static_cast<std::size_t>(writer) * queue_memory::size,
            &get_state(get_opposite_side(writer)).consumed_messages.value};
  }

 private:
  std::byte* memory_;
};

}  // namespace weft::detail::shm
