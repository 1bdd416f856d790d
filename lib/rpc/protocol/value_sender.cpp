#include "rpc/protocol/value_sender.hpp"

namespace weft::detail::calls {

void value_sender::write(stream_write& op, bool may_send) {
  if (op.encode_status != status::ok) return host_.finish_operation(op, op.encode_status);
  if (op.value.size() > budget_.get_limit()) return host_.finish_operation(op, status::message_size);
  if (state_ == state::finishing || state_ == state::finished) return host_.finish_operation(op, status::broken_pipe);
  if (may_send && can_send_now(op.value.size())) return complete_write(op);
  writes_.append(op);
}

bool value_sender::try_write(encoded_bytes& value) {
  if (value.size() > std::min(fragment_size, budget_.get_limit()) || !can_send_now(value.size())) return false;
  send_value(value);
  return true;
}

bool value_sender::can_send_now(std::size_t size) const noexcept {
  return state_ == state::open && writes_.empty() && outgoing_.size() == 0 && credit_.is_available() &&
         budget_.can_reserve(size);
}

void value_sender::stop() noexcept {
  state_ = state::stopped;
  outgoing_.discard();
  outgoing_bytes_ = {};
}

bool value_sender::add_credit(std::uint64_t credit) {
  credit_.add(credit);
  return credit_.is_available() && std::exchange(large_value_, nullptr) != nullptr;
}

bool value_sender::has_frame() const noexcept {
  if (outgoing_.size() > 0) return true;
  const stream_write* const next = get_first_write();
  if (!next || state_ == state::stopped) return state_ == state::finishing;
  return credit_.is_available() && budget_.can_reserve(next->value.size());
}

void value_sender::send_frame() {
  if (outgoing_.size() > 0) {
    outgoing_.send_next_fragment(link_, slot_);
    if (outgoing_.size() == 0) outgoing_bytes_ = {};
  } else if (stream_write* const next = get_first_write()) {
    complete_write(*next);
  } else {
    state_ = state::finished;
    link_.send_fields(frame_type::finish, slot_);
  }
}

void value_sender::complete_write(stream_write& op) {
  send_value(op.value);
  host_.finish_operation(op, status::ok);
}

void value_sender::send_value(encoded_bytes& value) {
  const std::size_t size = value.size();
  credit_.consume(size);
  frame_header header(frame_type::value, slot_);
  if (size <= fragment_size) {
    send_whole_message(link_, header, as_segment(value));
  } else {
    if (large_value_budget::is_large(size)) large_value_ = budget_.reserve(size);
    outgoing_bytes_ = std::move(value);
    outgoing_.begin(as_segment(outgoing_bytes_));
    outgoing_.send_first_fragment(link_, header);
  }
}

}  // namespace weft::detail::calls
