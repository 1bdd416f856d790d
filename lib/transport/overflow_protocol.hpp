#pragma once

#include <string>
#include <vector>

#include "base/ring_buffer.hpp"
#include "transport/packet.hpp"

namespace weft::detail {

/// One end of an overflow connection, as specified in docs/protocol.md. It does no I/O. A *direct* packet uses the
/// rail, and a *diverted* one uses the connection.
class overflow_protocol {
 public:
  enum class message_type : std::uint8_t { fragment, last_fragment, acknowledgement };

  explicit overflow_protocol(std::size_t max_packet_size) noexcept : max_packet_size_(max_packet_size) {}

  /// While this is true, a direct packet could overtake a diverted one, and so must not be sent.
  [[nodiscard]] bool has_unacknowledged_packets() const noexcept { return acknowledged_cost_ != diverted_cost_; }
  [[nodiscard]] bool can_divert_packet(std::size_t size) const noexcept;
  /// Returns the messages that carry `bytes`. Requires `can_divert_packet`.
  std::vector<packet_ptr> divert_packet(const_segment bytes);
  void count_sent_packet() noexcept { ++sent_count_; }
  void count_received_packet() noexcept { ++received_count_; }

  /// Throws `failure`.
  void on_message(const_segment message);
  /// Returns null unless the next diverted packet has arrived, and so has every direct packet that precedes it.
  packet_ptr pop_next_packet() noexcept;
  /// Returns the message that acknowledges the packets popped since the previous one, or null if there are none.
  packet_ptr take_acknowledgement();

 private:
  struct diverted_packet {
    packet_ptr bytes;
    std::uint64_t position = 0;  // The number of direct packets that precede it.
  };

  void on_fragment(std::uint64_t position, const_segment bytes, bool is_last);
  void on_acknowledgement(std::uint64_t cost);

  const std::size_t max_packet_size_;

  std::uint64_t sent_count_ = 0;  // Direct packets.
  std::uint64_t diverted_cost_ = 0;
  std::uint64_t acknowledged_cost_ = 0;

  std::uint64_t received_count_ = 0;  // Direct packets.
  std::uint64_t received_cost_ = 0;
  std::uint64_t delivered_cost_ = 0;
  std::uint64_t reported_cost_ = 0;
  std::string fragments_;
  ring_buffer<diverted_packet> undelivered_;
};

}  // namespace weft::detail
