#include "channel/protocol/unread_queue.hpp"

namespace weft::detail::protocol {

void unread_queue::append_copy(const_segment bytes, bool begins_message) {
  do {
    parts_.reserve_one();
    const storage_block* last = blocks_.empty() ? nullptr : &blocks_.back();
    const bool has_capacity = last && last->is_copy && last->memory->size < block_size;
    if (!has_capacity) {
      blocks_.push_back({packet_ptr::allocate_on_heap(block_size), 0, true});
      retained_bytes_ += block_size;
    }
    packet& block = *blocks_.back().memory;
    if (std::exchange(begins_message, false) || !has_capacity) {
      parts_.push_back({block.data + block.size});
      ++blocks_.back().part_count;
    }
    const auto size = static_cast<std::uint32_t>(std::min(bytes.size(), block_size - block.size));
    std::ranges::copy(bytes.first(size), block.data + block.size);
    block.size += size;
    parts_.back().size += size;
    bytes = bytes.subspan(size);
  } while (!bytes.empty());
}

void unread_queue::take_scattered(std::size_t size, std::span<const segment> buffers) noexcept {
  position cursor;
  if (single_packet_) {
    const std::size_t step_size = std::min(size, single_message_.size());
    scatter(single_message_.first(step_size), buffers, cursor);
    single_message_ = single_message_.subspan(step_size);
    if (single_message_.empty()) single_packet_ = {};
    if (size -= step_size; size == 0) return;
  }
  do {
    part& first = parts_.front();
    const auto step_size = static_cast<std::uint32_t>(std::min<std::size_t>(size, first.size));
    scatter({first.data, step_size}, buffers, cursor);
    first.data += step_size;
    first.size -= step_size;
    size -= step_size;
    if (first.size == 0) pop_part();
  } while (size > 0);
}

}  // namespace weft::detail::protocol
