#include "transport/msg/overflow_queue.hpp"

#include <atomic>

namespace weft::detail {
namespace {

// Sequentially consistent, because each end first writes its position and then reads what the other has written.
std::atomic_ref<std::uint64_t> get_control_word(const mapped_pages& page, std::size_t offset) noexcept {
  return std::atomic_ref(*reinterpret_cast<std::uint64_t*>(page.get_bytes().data() + offset));
}

std::uint64_t swap_if_big_endian(std::uint64_t value) noexcept {
  return std::endian::native == std::endian::big ? std::byteswap(value) : value;
}

}  // namespace

std::uint64_t overflow_writer::load_word(std::size_t offset) const noexcept {
  return swap_if_big_endian(get_control_word(control_->pages, offset).load());
}

void overflow_writer::set_entry(std::uint64_t position, rma_address chunk) noexcept {
  byte_writer{control_->pages.get_bytes().data() + overflow_layout::get_entry_offset(position)}(chunk.address,
                                                                                                chunk.key);
}

bool overflow_writer::reserve(std::size_t size) noexcept {
  constexpr std::size_t chunk_size = overflow_layout::chunk_size;
  // A record is followed by the zero header that ends its chunk.
  const std::size_t required_size = size + 2 * overflow_layout::record_header_size;
  const std::uint64_t limit = first_position_ + chunks_.size() * chunk_size;
  if (next_position_ + required_size <= limit) return true;
  // The peer may still read the entry before the first chunk.
  if (required_size > chunk_size || chunks_.size() + 1 == overflow_layout::chunk_count ||
      !registrar_.can_pin(chunk_size) || clock::now() < retry_time_)
    return false;
  try {
    using enum ofi::access_flags;
    if (!control_) control_.emplace(registrar_, overflow_layout::control_size, local | remote_read | remote_write);
    set_entry(limit, chunks_.emplace_back(registrar_, chunk_size, remote_read).get_address());
  } catch (const std::exception&) {
    retry_time_ = clock::now() + std::chrono::seconds(1);  // A failed registration is slow to diagnose.
    return false;
  }
  next_position_ = limit;
  return true;
}

bool overflow_writer::append(const_segment bytes) noexcept {
  byte_writer out(chunks_.back().pages.get_bytes().data() + next_position_ % overflow_layout::chunk_size);
  out(static_cast<std::uint32_t>(bytes.size()));
  out.append(bytes);
  end_position_ = next_position_ += out.get_written().size();
  get_control_word(control_->pages, overflow_layout::end_position).store(swap_if_big_endian(end_position_));
  // The peer reads the end position after it has counted a doorbell. So one doorbell at a time suffices.
  if (load_word(overflow_layout::doorbell_count) != doorbell_count_) return false;
  ++doorbell_count_;
  return true;
}

bool overflow_writer::try_release() noexcept {
  if (load_word(overflow_layout::read_position) != end_position_) return false;
  for (; !chunks_.empty(); first_position_ += overflow_layout::chunk_size) {
    set_entry(first_position_, {});
    chunks_.pop_front();
  }
  next_position_ = first_position_;
  return true;
}

void overflow_reader::on_doorbell(const_segment doorbell) noexcept {
  byte_reader{doorbell}(control_.address, control_.key);
  ++doorbell_count_;
  is_progress_due_ = true;
  if (is_idle()) step_ = step::read_end;
}

overflow_reader::access overflow_reader::prepare_access(std::byte* buffer) noexcept {
  const auto add_offset = [](rma_address base, std::size_t offset) {
    return rma_address{base.address + offset, base.key};
  };
  const std::size_t record_offset = position_ % overflow_layout::chunk_size;
  switch (step_) {
    case step::read_entry:
      return {add_offset(control_, overflow_layout::get_entry_offset(position_)), overflow_layout::address_size};
    case step::read_size:
      return {add_offset(chunk_, record_offset), overflow_layout::record_header_size};
    case step::read_packet:
      return {add_offset(chunk_, record_offset + overflow_layout::record_header_size), packet_size_};
    case step::write_progress:
      is_progress_due_ = false;
      byte_writer{buffer}(position_, doorbell_count_);
      return {add_offset(control_, overflow_layout::read_position), sizeof position_ + sizeof doorbell_count_, true};
    default:
      return {add_offset(control_, overflow_layout::end_position), sizeof end_position_};
  }
}

void overflow_reader::skip_chunk() noexcept {
  position_ = overflow_layout::get_next_chunk(position_);
  step_ = position_ < end_position_ ? step::read_entry : step::read_end;
}

bool overflow_reader::on_completed(const_segment data) noexcept {
  byte_reader in(data);
  switch (step_) {
    case step::read_end:
      in(end_position_);
      step_ = position_ < end_position_ ? step::read_entry : is_progress_due_ ? step::write_progress : step::idle;
      return false;
    case step::read_entry:
      in(chunk_.address, chunk_.key);
      chunk_.address == 0 ? skip_chunk() : void(step_ = step::read_size);
      return false;
    case step::read_size:
      in(packet_size_);
      packet_size_ == 0 ? skip_chunk() : void(step_ = step::read_packet);
      return false;
    case step::read_packet:
      position_ += overflow_layout::record_header_size + packet_size_;
      is_progress_due_ = true;
      step_ = position_ < end_position_ ? step::read_size : step::write_progress;
      return true;
    default:
      step_ = step::read_end;
      return false;
  }
}

}  // namespace weft::detail
