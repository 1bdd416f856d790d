#include "transport/rdm_rail/bootstrap_overflow.hpp"

namespace weft::detail::rdm {
namespace {

constexpr clock::duration stall_period = std::chrono::milliseconds(5);
constexpr std::size_t max_fragment_size = control_message::max_size - sizeof(control_message::type);

}  // namespace

bootstrap_overflow::bootstrap_overflow(peer_path& path, rail& bootstrap, peer_path::owner& owner)
    : path_(path),
      bootstrap_(&bootstrap),
      owner_(owner),
      stall_timer_(path.get_ep().get_engine(), [this] { on_stall_timer(); }) {
  path_.enable_diversion();
}

void bootstrap_overflow::on_queued() {
  if (state_ == state::diverting) return on_writable();
  if (stall_timer_.is_set() || !bootstrap_) return;
  has_progressed_ = true;  // The first period may pass without a poll by this process.
  stall_timer_.expire_after(stall_period);
}

void bootstrap_overflow::on_writable() noexcept {
  if (bootstrap_ && (state_ != state::idle || is_sync_reply_due_)) path_.get_ep().get_engine().defer(write_task_);
}

void bootstrap_overflow::on_stall_timer() {
  if (!path_.has_incomplete_sends()) return;
  if (std::exchange(has_progressed_, false)) return stall_timer_.expire_after(stall_period);
  is_sync_due_ |= std::exchange(state_, state::diverting) == state::idle;
  write_pending();
}

// One message at a time, so that the others stay in the path's backlog, whose size is limited.
void bootstrap_overflow::write_pending() {
  using enum control_message::type;
  try {
    if (state_ == state::diverting) path_.begin_diversion();
    while (bootstrap_ && !bootstrap_->has_sends_in_flight()) {
      if (std::exchange(is_sync_reply_due_, false)) write(sync_reply);
      if (std::exchange(is_sync_due_, false)) write(sync);
      const packet_ptr next = state_ == state::diverting ? path_.take_diverted() : packet_ptr();
      if (!next) return;
      const_segment bytes(next->data, next->size + trailer::size);
      for (; bytes.size() > max_fragment_size; bytes = bytes.subspan(max_fragment_size))
        write(fragment, bytes.first(max_fragment_size));
      write(last_fragment, bytes);
      owner_.on_sent(trailer::read_after(*next).kind);
    }
  } catch (const std::bad_alloc&) {
    owner_.on_failure({status::no_memory, "cannot allocate a packet"});
  }
}

void bootstrap_overflow::write(control_message::type kind, const_segment bytes) {
  packet_ptr outgoing = packet_ptr::allocate_on_heap(control_message::max_size);
  byte_writer out(outgoing->data);
  out(kind);
  out.append(bytes);
  outgoing->size = static_cast<std::uint32_t>(out.get_written().size());
  bootstrap_->send(std::move(outgoing));
}

bool bootstrap_overflow::is_overflow_message(const_segment message) noexcept {
  using enum control_message::type;
  const auto kind = message.empty() ? doorbell : static_cast<control_message::type>(message.front());
  return kind >= fragment && kind <= sync_reply;
}

void bootstrap_overflow::on_message(const_segment message) {
  using enum control_message::type;
  const auto kind = static_cast<control_message::type>(message.front());
  if (kind == sync_reply) return on_sync_reply();
  if (kind != sync) return on_fragment(message.subspan(1), kind == last_fragment);
  is_sync_reply_due_ = true;
  on_writable();
}

void bootstrap_overflow::on_fragment(const_segment bytes, bool is_last) {
  const std::size_t max_size = path_.get_max_message_size() + trailer::size;
  if (!incoming_) incoming_ = packet_ptr::allocate_on_heap(max_size);
  const std::size_t size = incoming_->size + bytes.size();
  if (size > max_size || (is_last && size < trailer::size)) {
    throw_rail_protocol_error(
        format_text("fragments of {} bytes are outside the range {} to {}", size, trailer::size, max_size));
  }
  std::ranges::copy(bytes, incoming_->data + incoming_->size);
  incoming_->size = static_cast<std::uint32_t>(is_last ? size - trailer::size : size);
  if (!is_last) return;
  const packet_ptr complete = std::move(incoming_);
  path_.on_message(*complete, trailer::read_after(*complete), false);
}

void bootstrap_overflow::on_sync_reply() {
  if (!bootstrap_) return;
  if (state_ == state::idle) throw_rail_protocol_error("a sync reply has no request");
  if (state_ == state::draining) {
    state_ = state::idle;
    path_.end_diversion();
  } else {
    state_ = state::draining;
    is_sync_due_ = true;
    on_writable();
  }
  stall_timer_.cancel();
  on_queued();
}

void bootstrap_overflow::stop_sending() noexcept {
  bootstrap_ = nullptr;
  state_ = state::idle;
  stall_timer_.cancel();
  write_task_.cancel();
}

}  // namespace weft::detail::rdm
