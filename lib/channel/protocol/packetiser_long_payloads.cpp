// Payloads that a single rail sends from the caller's buffer.

#include <algorithm>

#include "channel/protocol/packetiser.hpp"

namespace weft::detail::protocol {
namespace {

// A shorter payload is copied, and may share its packet with later frames.
constexpr std::size_t min_direct_payload_size = std::size_t{32} << 10U;
constexpr std::size_t max_long_payload_buffers = 16;
// Splitting at whole pages keeps the receiver's copies `copy_page_offset` apart.
constexpr std::size_t long_payload_step = 2 * copy_page_offset;

}  // namespace

bool packetiser::supports_long_payloads(std::span<const segment> buffers) const noexcept {
  return primary_->transport.get_capabilities().sends_payloads_directly &&
         sizer_.get_large_size() > parameters_.packet_size && buffers.size() <= max_long_payload_buffers;
}

bool packetiser::is_ready_for_long_payload() {
  post_sealed();
  return unposted_count_ == 0 && !is_suspended_ && primary_->may_send() &&
         !(was_payload_copied_ && primary_->transport.defers_packets());
}

std::size_t packetiser::reserve_long_payload(std::size_t size) {
  sizer_.on_demand(size);
  if (sizer_.should_enlarge()) enlarge_packets();
  reserve_bytes(frame::max_size + std::min(size, long_payload_step));
  post_sealed();
  const std::size_t free_bytes = static_cast<std::size_t>(limit_ - cursor_) - frame::max_size;
  return size <= free_bytes ? size : free_bytes - free_bytes % long_payload_step;
}

void packetiser::write_long_parts(std::span<const segment> buffers, std::size_t size) {
  position cursor;
  for_each_segment(buffers, cursor, size, [&](const_segment buffer) {
    while (!buffer.empty()) {
      const const_segment part = buffer.first(reserve_long_payload(buffer.size()));
      buffer = buffer.subspan(part.size());
      size -= part.size();
      const std::size_t direct_size = write_long_payload(
          frame::long_part{static_cast<std::uint32_t>(part.size()), static_cast<std::uint8_t>(size == 0)}, part);
      stats_->bytes_zero_copy += direct_size;
      stats_->bytes_copied -= direct_size;  // The sender adds the whole message.
    }
  });
}

std::size_t packetiser::fill_long_payload(segment storage, const_segment payload) {
  WEFT_ASSERT(!parameters_.is_multi_rail);
  if (payload.size() < min_direct_payload_size || unposted_count_ > 0 || is_suspended_ || !primary_->may_send()) {
    std::ranges::copy(payload, storage.begin());
    if (cursor_ >= fill_target_) seal_packet();
    return 0;
  }
  in_flight_response_count_ += std::exchange(queued_response_count_, 0);
  open_response_count_ = 0;
  posted_sequence_ = written_sequence_;
  packet_ptr outgoing = take_open_packet();
  encode_header(outgoing->data, *primary_, posted_sequence_, 0);
  record_report();
  const std::size_t direct_size = primary_->transport.send_with_payload(std::move(outgoing), payload);
  was_payload_copied_ = direct_size < payload.size();
  return direct_size;
}

}  // namespace weft::detail::protocol
