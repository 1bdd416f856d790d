// How a rail on a NIC writes its overflow queue, and reads that of its peer.

#include <rdma/fi_rma.h>

#include "transport/msg/msg_rail.hpp"

namespace weft::detail {
namespace {

// The peer reports its progress with a remote write, which causes no event here.
constexpr clock::duration min_overflow_poll_interval = std::chrono::milliseconds(1);
constexpr clock::duration max_overflow_poll_interval = std::chrono::milliseconds(100);

}  // namespace

void msg_rail::enable_overflow() {
  if (overflow_ || is_broken_ || !get_traits().needs_posted_receives || !get_traits().virtual_addresses) return;
  overflow_ = std::make_unique<overflow_state>(*this);
  // The doorbell takes one of the existing receives, so that an idle rail pins no more memory.
  target_receives_ = --min_receives_;
}

bool msg_rail::reserve_overflow(std::size_t size) {
  // Earlier packets must have arrived, since a read could overtake them.
  if (!overflow_ || is_broken_ || (sends_in_flight_ > 0 && !overflow_->is_occupied)) return false;
  if (!overflow_->writer) overflow_->writer.emplace(get_registrar());
  return overflow_->is_reserved = overflow_->writer->reserve(size);
}

void msg_rail::append_to_overflow(const packet& outgoing) {
  overflow_state& state = *overflow_;
  state.is_reserved = false;
  if (!std::exchange(state.is_occupied, true)) {
    ++sends_in_flight_;
    capabilities_.max_sends = 0;
  }
  state.poll_timer.expire_after(state.poll_interval = min_overflow_poll_interval);
  meter_.bytes_copied += outgoing.size;
  if (!state.writer->append(outgoing.get_bytes())) return;
  packet_ptr doorbell = allocate(overflow_layout::address_size);
  const rma_address control = state.writer->get_control_address();
  byte_writer{doorbell->data}(control.address, control.key);
  doorbell->size = overflow_layout::address_size;
  send(std::move(doorbell));
}

void msg_rail::poll_overflow() {
  overflow_state& state = *overflow_;
  if (!state.writer->try_release()) {
    state.poll_interval = std::min(2 * state.poll_interval, max_overflow_poll_interval);
    return state.poll_timer.expire_after(state.poll_interval);
  }
  state.is_occupied = false;
  --sends_in_flight_;
  capabilities_.max_sends = max_packets_in_flight;
  report_ready();
}

bool msg_rail::has_sends_in_flight() const noexcept {
  return sends_in_flight_ > (overflow_ && overflow_->is_occupied ? 1U : 0U);
}

void msg_rail::on_doorbell(packet_ptr doorbell) {
  const bool was_idle = overflow_->reader.is_idle();
  overflow_->reader.on_doorbell(doorbell->get_bytes());
  post_doorbell_receive(std::move(doorbell));
  if (was_idle) post_overflow_access();
}

void msg_rail::post_overflow_access() {
  if (is_broken_ || overflow_->reader.is_idle()) return;
  packet_ptr slot;
  try {
    slot = get_packet_pool().acquire(receive_size_, packet_pool::slot_usage::transient);
  } catch (const std::exception&) {
    // Other transfers hold their slots only briefly.
    return overflow_->retry_timer.expire_after(min_overflow_poll_interval);
  }
  const auto [remote, size, is_write] = overflow_->reader.prepare_access(slot->data);
  if (size > receive_size_) return disconnect(status::message_size);
  slot->size = static_cast<std::uint32_t>(size);
  slot->handler = &overflow_->access_handler;
  auto* const context = static_cast<completion_context*>(slot.get());
  const long result = is_write ? fi_write(handle_.get(), slot->data, size, slot->descriptor, FI_ADDR_UNSPEC,
                                          remote.address, remote.key, context)
                               : fi_read(handle_.get(), slot->data, size, slot->descriptor, FI_ADDR_UNSPEC,
                                         remote.address, remote.key, context);
  // Packets use only half of the send queue, so it cannot be full.
  if (result != 0) return on_post_failed(transfer::opcode::get, -FI_EIO, 0);
  posted_.push_back(std::move(slot));
  completions_->wake();
}

void msg_rail::on_overflow_accessed(packet& slot, const completion& entry) {
  packet_ptr data = packet_list::remove(slot);
  if (entry.result != status::ok) return on_error(transfer::opcode::send, entry);
  if (overflow_->reader.on_completed(data->get_bytes()) && receive_state_ == receive_state::delivering)
    observer_->on_packet(*this, *data, false);
  data = {};
  post_overflow_access();
}

}  // namespace weft::detail
