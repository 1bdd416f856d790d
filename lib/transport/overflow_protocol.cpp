#include "transport/overflow_protocol.hpp"

#include <weft/detail/core/status.hpp>

#include <algorithm>

#include "base/format.hpp"
#include "base/text.hpp"

namespace weft::detail {
namespace {

// The receives that were posted for the TLS handshake have this size.
constexpr std::size_t max_overflow_message_size = 512;
constexpr std::size_t overflow_header_size = sizeof(overflow_protocol::message_type) + sizeof(std::uint64_t);
constexpr std::uint64_t max_unacknowledged_cost = std::uint64_t{4} << 20U;

// The minimum bounds the number of packets too.
std::uint64_t get_overflow_cost(std::size_t packet_size) noexcept { return std::max<std::size_t>(packet_size, 256); }

packet_ptr make_overflow_message(overflow_protocol::message_type type, std::uint64_t count, const_segment bytes = {}) {
  packet_ptr message = packet_ptr::allocate_on_heap(max_overflow_message_size);
  byte_writer out(message->data);
  out(type, count);
  out.append(bytes);
  message->size = static_cast<std::uint32_t>(out.get_written().size());
  return message;
}

}  // namespace

bool overflow_protocol::can_divert_packet(std::size_t size) const noexcept {
  return diverted_cost_ - acknowledged_cost_ + get_overflow_cost(size) <= max_unacknowledged_cost;
}

std::vector<packet_ptr> overflow_protocol::divert_packet(const_segment bytes) {
  constexpr std::size_t max_fragment_size = max_overflow_message_size - overflow_header_size;
  std::vector<packet_ptr> messages;
  const_segment unsent = bytes;
  for (; unsent.size() > max_fragment_size; unsent = unsent.subspan(max_fragment_size))
    messages.push_back(make_overflow_message(message_type::fragment, sent_count_, unsent.first(max_fragment_size)));
  messages.push_back(make_overflow_message(message_type::last_fragment, sent_count_, unsent));
  diverted_cost_ += get_overflow_cost(bytes.size());
  return messages;
}

void overflow_protocol::on_message(const_segment message) {
  byte_reader in(message);
  message_type type{};
  std::uint64_t count = 0;
  in(type, count);
  if (!in.is_ok() || type > message_type::acknowledgement) {
    throw failure(status::malformed_frame,
                  format_text("an overflow message of {} bytes is truncated, or has the unknown type {}",
                              message.size(), std::to_underlying(type)));
  }
  if (type == message_type::acknowledgement) return on_acknowledgement(count);
  on_fragment(count, in.get_remaining(), type == message_type::last_fragment);
}

void overflow_protocol::on_fragment(std::uint64_t position, const_segment bytes, bool is_last) {
  const std::size_t size = fragments_.size() + bytes.size();
  if (size > max_packet_size_) {
    throw failure(status::malformed_frame,
                  format_text("overflow fragments of {} bytes exceed the packet size {}", size, max_packet_size_));
  }
  fragments_ += to_text(bytes);
  if (!is_last) return;
  received_cost_ += get_overflow_cost(size);
  if (received_cost_ - delivered_cost_ > max_unacknowledged_cost) {
    throw failure(status::malformed_frame, format_text("undelivered overflow packets of {} bytes exceed limit {}",
                                                       received_cost_ - delivered_cost_, max_unacknowledged_cost));
  }
  packet_ptr complete = packet_ptr::allocate_on_heap(size);
  std::ranges::copy(to_bytes(fragments_), complete->data);
  complete->size = static_cast<std::uint32_t>(size);
  std::string().swap(fragments_);
  undelivered_.push_back({std::move(complete), position});
}

void overflow_protocol::on_acknowledgement(std::uint64_t cost) {
  if (cost <= acknowledged_cost_ || cost > diverted_cost_) {
    throw failure(status::malformed_frame, format_text("overflow acknowledgement {} is outside the range {} to {}",
                                                       cost, acknowledged_cost_ + 1, diverted_cost_));
  }
  acknowledged_cost_ = cost;
}

packet_ptr overflow_protocol::pop_next_packet() noexcept {
  if (undelivered_.empty() || undelivered_.front().position > received_count_) return {};
  packet_ptr next = undelivered_.pop_front().bytes;
  delivered_cost_ += get_overflow_cost(next->size);
  return next;
}

packet_ptr overflow_protocol::take_acknowledgement() {
  if (std::exchange(reported_cost_, delivered_cost_) == delivered_cost_) return {};
  return make_overflow_message(message_type::acknowledgement, delivered_cost_);
}

}  // namespace weft::detail
