#include "transport/message_queue.hpp"

#include "base/format.hpp"

namespace weft::detail {
namespace {

void enter_block(queue_cursor& cursor, const queue_memory& memory, std::uint64_t index) noexcept {
  const std::uint64_t sequence = cursor.block_sequence + 1;
  cursor = queue_cursor(memory.blocks + index % queue_memory::block_count * queue_memory::block_size);
  cursor.block_sequence = sequence;
}

void align_to_word(queue_cursor& cursor) noexcept {
  cursor.next += cursor.get_contiguous_size() % queue_memory::word_size;
}

}  // namespace

message_writer::message_writer(queue_memory memory) noexcept : cursor_(memory.blocks), memory_(memory) {
  for (std::size_t index = queue_memory::block_count - 1; index > 0; --index)
    free_blocks_[free_count_++] = static_cast<std::uint8_t>(index);
}

void message_writer::reclaim_blocks() noexcept {
  const std::uint64_t reader_sequence = memory_.consumed->load(std::memory_order_acquire) / queue_memory::block_size;
  for (; oldest_sequence_ < std::min(reader_sequence, cursor_.block_sequence); ++oldest_sequence_)
    free_blocks_[free_count_++] = chain_[oldest_sequence_ % chain_.size()];
}

void message_writer::append_block() noexcept {
  WEFT_ASSERT(free_count_ > 0);
  const std::uint8_t index = free_blocks_[--free_count_];
  queue_memory::get_word(cursor_.limit).store(index, std::memory_order_relaxed);
  enter_block(cursor_, memory_, index);
  chain_[cursor_.block_sequence % chain_.size()] = index;
}

bool message_writer::try_write(std::span<const segment> buffers, std::size_t size, std::uint64_t sequence) noexcept {
  const std::size_t record_size = queue_memory::get_record_size(size);
  // The reader polls the first word.
  if (size >= min_long_copy_size)
    copier_.calibrate(segment(cursor_.next, cursor_.limit).subspan(queue_memory::word_size));
  const auto copy = [this](std::byte* destination, const_segment part) { copier_.copy(destination, part); };
  const auto copy_in_group = [this](std::byte* destination, const_segment part) {
    copier_.copy_unfenced(destination, part);
  };
  position source;
  if (record_size < cursor_.get_contiguous_size()) {
    std::byte* const header = reserve(record_size);
    const segment payload(header + queue_memory::word_size, size);
    is_batch_open_ ? gather(buffers, source, payload, copy_in_group) : gather(buffers, source, payload, copy);
    commit(header, queue_memory::make_header(size, sequence));
    return true;
  }
  reclaim_blocks();
  if (record_size >= cursor_.get_contiguous_size() + free_count_ * queue_memory::data_size) return false;
  publish_group();
  std::byte* const header = std::exchange(cursor_.next, cursor_.next + queue_memory::word_size);
  for (std::size_t remaining = size; remaining > 0;) {
    if (cursor_.next == cursor_.limit) append_block();
    const std::size_t part_size = std::min(remaining, cursor_.get_contiguous_size());
    gather(buffers, source, {std::exchange(cursor_.next, cursor_.next + part_size), part_size}, copy);
    remaining -= part_size;
  }
  align_to_word(cursor_);
  if (cursor_.next == cursor_.limit) append_block();
  queue_memory::get_word(cursor_.next).store(0, std::memory_order_relaxed);
  queue_memory::get_word(header).store(queue_memory::make_header(size, sequence), std::memory_order_release);
  return true;
}

void message_reader::release_unread() noexcept {
  message_reader scan(*this);
  scan.skip_all();
  released_position_ = scan.cursor_.get_position();
}

void message_reader::check_new_record() const {
  if (const std::uint64_t size_field = static_cast<std::uint32_t>(load_header()); size_field > max_size_ + 1) {
    throw failure(status::malformed_frame,
                  format_text("shared memory is corrupt: a message of {} bytes is too long for limit {}",
                              size_field - 1, max_size_));
  }
}

// Passes the next `size` bytes of the current record to `visit`, in contiguous parts.
void message_reader::consume(std::size_t size, auto visit) noexcept {
  const auto leave_full_block = [this] {
    if (cursor_.next != cursor_.limit) return;
    enter_block(cursor_, memory_, queue_memory::get_word(cursor_.limit).load(std::memory_order_relaxed));
  };
  for (header_ -= size; size > 0;) {
    leave_full_block();
    const std::size_t part_size = std::min(size, cursor_.get_contiguous_size());
    visit(const_segment(std::exchange(cursor_.next, cursor_.next + part_size), part_size));
    size -= part_size;
  }
  if (get_size() > 0) return;
  header_ = 0;
  align_to_word(cursor_);
  leave_full_block();
}

void message_reader::read_part(std::span<const segment> buffers, position& destination, std::size_t size) noexcept {
  const std::uint64_t first_sequence = cursor_.block_sequence;
  consume(size, [&](const_segment part) { scatter(part, buffers, destination, copy_shared); });
  if (cursor_.block_sequence != first_sequence) publish();
}

void message_reader::read(std::span<const segment> buffers) noexcept {
  WEFT_ASSERT(has_record());
  if (buffers.size() == 1 && is_contiguous()) return read_contiguous(buffers.front().data());
  if (const std::size_t size = get_size(); buffers.size() == 1 && get_padded_size() < cursor_.get_contiguous_size()) {
    const std::byte* const source = std::exchange(cursor_.next, cursor_.next + get_padded_size());
    header_ = 0;
    return copy_shared(buffers.front().data(), {source, size});
  }
  position start;
  read_part(buffers, start, get_size());
}

void message_reader::peek_scattered(segment prefix) const noexcept {
  position destination;
  message_reader(*this).consume(prefix.size(), [&](const_segment part) { scatter(part, {&prefix, 1}, destination); });
}

std::size_t message_reader::read_bytes(std::span<const segment> buffers, std::size_t size) noexcept {
  position destination;
  std::size_t total_size = 0;
  // An empty record ends the read. Otherwise a peer could write them without end.
  for (std::size_t part_size = 1; part_size > 0 && total_size < size && poll(); total_size += part_size) {
    part_size = std::min(size - total_size, get_size());
    read_part(buffers, destination, part_size);
  }
  return total_size;
}

std::size_t message_reader::skip_all() noexcept {
  std::size_t total_size = 0;
  // A peer could make the chain circular.
  for (const std::uint64_t end = cursor_.get_position() + queue_memory::size; cursor_.get_position() < end && poll();) {
    total_size += get_size();
    consume(get_size(), [](const_segment /*part*/) {});
  }
  return total_size;
}

}  // namespace weft::detail
