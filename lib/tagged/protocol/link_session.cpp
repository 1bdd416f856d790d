#include "tagged/protocol/link_session.hpp"

#include <ranges>

#include "base/format.hpp"
#include "tagged/protocol/peer_session.hpp"

namespace weft::detail::tagged {
namespace {

std::span<const segment> prepend_header(std::vector<segment>& storage, segment header, std::span<const segment> data) {
  storage.resize(data.size() + 1);
  storage.front() = header;
  data.size() == 1 ? void(storage.back() = data.front()) : void(std::ranges::copy(data, storage.begin() + 1));
  return storage;
}

[[noreturn]] void throw_invalid_frame(const control_frame& frame) {
  throw failure(status::malformed_frame,
                format_text("a frame of type {} with id {} and size {} is invalid or unexpected",
                            std::to_underlying(frame.type), frame.id, frame.size));
}

}  // namespace

void link_session::introduce(const std::string& address) {
  write_control({frame_type::introduction, std::to_underlying(context_.local_incarnation), 0, context_.window},
                address);
}

void link_session::write_control(control_frame frame, std::string_view text) {
  byte_writer out(header_.data());
  frame.fields(out);
  out.append(to_bytes(text.substr(0, max_address_size)));
  write_data(prepend_header(write_buffers_, out.get_written(), {}), nullptr, out.get_written().size());
}

void link_session::write_data(std::span<const segment> buffers, tagged_transfer* op, std::size_t size) {
  write_state_ = write_state::writing;
  if (op) current_send_ = op;
  write(buffers, size, op != nullptr);
}

void link_session::send_queued() {
  while (is_writable()) {
    if (std::exchange(is_payload_due_, false)) {
      current_send_ ? write_data(current_send_->buffers, current_send_, current_send_->size)
                    : write_data({}, nullptr, 0);
    } else if (!control_frames_.empty()) {
      write_control(control_frames_.pop_front());
    } else if (std::exchange(is_report_due_, false)) {
      used_space_ -= freed_space_;
      write_control({frame_type::report, received_flush_id_, 0, std::exchange(freed_space_, 0)});
    } else if (operation* accepted = accepted_sends_.pop_front()) {
      current_send_ = static_cast<tagged_transfer*>(accepted);
      const auto id = static_cast<std::uint64_t>(current_send_->sequence);
      announced_sends_.erase(id);
      is_payload_due_ = true;
      write_control({frame_type::payload, id});
    } else if (peer_->sends_.empty() || !try_start(static_cast<tagged_transfer&>(peer_->sends_.first()))) {
      return;
    }
  }
}

bool link_session::try_start(tagged_transfer& op) {
  if (op.kind == transfer::opcode::fence && std::exchange(peer_->has_lost_sends_, false)) {
    context_.owner.complete(op, status::connection_reset);
    return true;
  }
  if (op.kind == transfer::opcode::fence) {
    flushes_.push_back(op);
    write_control({frame_type::flush, static_cast<std::uint64_t>(op.sequence = ++last_id_)});
    return true;
  }
  const bool is_eager = op.size <= get_eager_limit(peer_window_);
  const std::size_t cost = message_overhead + (is_eager ? op.size : 0);
  if (cost > credit_) {
    if (!std::exchange(is_stalled_, true)) ++context_.counters.credit_stalls;
    return false;
  }
  is_stalled_ = false;
  credit_ -= cost;
  list<operation>::erase(op);
  op.is_in_progress = true;
  if (is_eager) {
    byte_writer out(header_.data());
    out(frame_type::message, op.tag);
    write_data(prepend_header(write_buffers_, out.get_written(), op.buffers), &op, message_header_size + op.size);
  } else {
    const auto id = static_cast<std::uint64_t>(op.sequence = ++last_id_);
    announced_sends_.emplace(id, &op);
    write_control({frame_type::announcement, id, op.tag, op.size});
  }
  return true;
}

void link_session::on_written(status result, bool is_copy_error) {
  const bool is_open =
      result == status::ok || result == status::aborted || result == status::bad_address || is_copy_error;
  if (write_state_ == write_state::writing) write_state_ = is_open ? write_state::idle : write_state::failed;
  if (!current_send_ || is_payload_due_) return;
  tagged_transfer& op = *std::exchange(current_send_, nullptr);
  op.transferred = op.size;
  if (result == status::ok) {
    min_flush_id_ = last_id_ + 1;
  } else if (op.sequence != 0) {
    is_payload_due_ = true;
  } else {
    credit_ += message_overhead + op.size;
    op.is_in_progress = false;
    // None of it arrives, so it can wait for the next link.
    if (!is_open && peer_) return peer_->sends_.push_front(op);
  }
  context_.owner.complete(op, is_open ? map_result(result) : status::connection_reset);
}

void link_session::cancel(transfer& op) {
  if (op.kind != transfer::opcode::send) return cancel_access(&op);
  const auto id = static_cast<std::uint64_t>(static_cast<tagged_transfer&>(op).sequence);
  if (&op == current_send_) {
    if (!is_payload_due_) return cancel_write();
    current_send_ = nullptr;
  } else {
    const auto announced = announced_sends_.find(id);
    if (announced == announced_sends_.end() || announced->second != &op) return;  // It is on an earlier link.
    control_frames_.push_back({frame_type::withdrawal, id});
    announced_sends_.erase(announced);
  }
  context_.owner.complete(op, status::aborted);
}

void link_session::cancel_all() {
  while (!announced_sends_.empty()) cancel(*announced_sends_.begin()->second);
  if (current_send_) cancel(*current_send_);
  cancel_access(nullptr);
}

bool link_session::on_frame(std::span<std::byte, message_header_size> header, std::size_t size) {
  control_frame frame;
  byte_reader{header}(frame.type, frame.tag);
  if (frame.type == frame_type::message && state_ == state::open && size >= message_header_size)
    return on_message(header, frame.tag, size - message_header_size);

  std::array<std::byte, control_frame::encoded_size + max_address_size> storage;
  const segment bytes = std::span(storage).first(std::min(size, storage.size()));
  const bool is_introduction = frame.type == frame_type::introduction;
  if (size < control_frame::encoded_size || size > (is_introduction ? storage.size() : control_frame::encoded_size) ||
      is_introduction != is_introducing()) {
    throw failure(status::malformed_frame,
                  format_text("a frame of type {} and {} bytes is unexpected; the peer must be an rdm_endpoint",
                              std::to_underlying(frame.type), size));
  }
  try_read({&bytes, 1}, size);
  byte_reader in(bytes);
  frame.fields(in);
  if (is_introduction) {
    if (frame.id == 0 || frame.size < min_window || frame.size > max_window) throw_invalid_frame(frame);
    credit_ = peer_window_ = frame.size;
    remote_incarnation_ = incarnation{frame.id};
    peer_session* const peer = peer_ ? peer_ : find_peer(remote_incarnation_, to_text(in.get_remaining()));
    peer ? peer->on_introduction(*this) : close(status::aborted);
  } else {
    on_control(frame);
    send_queued();
  }
  return false;
}

void link_session::charge_window(std::size_t cost) {
  used_space_ += cost;
  if (used_space_ <= context_.window) return;
  throw failure(status::credit_overrun,
                format_text("{} bytes of messages exceed receive_window {}", used_space_, context_.window));
}

bool link_session::on_message(segment header, std::uint64_t tag, std::size_t size) {
  const std::size_t cost = message_overhead + size;
  charge_window(cost);
  const peer_handle& sender = peer_->get_handle();
  tagged_transfer* const op = context_.matcher.find_receive(sender, tag);
  if (op && size <= op->size && !op->is_allocating &&
      try_read(prepend_header(read_buffers_, header, op->buffers), message_header_size + size)) {
    context_.matcher.complete(*op, sender, tag, size, status::ok);
    on_space_freed(cost);
    return true;
  }
  auto incoming = std::make_unique<message>(static_cast<origin&>(*this), sender, tag, size);
  incoming->cost = cost;
  incoming->bytes = allocate_message(size);
  if (!try_read(std::array{header, segment(incoming->bytes.get(), size)}, message_header_size + size))
    throw std::bad_alloc();
  context_.matcher.add(std::move(incoming));
  return op != nullptr;
}

void link_session::on_control(const control_frame& frame) {
  const auto announced = announcements_.find(frame.id);
  const bool is_announced = announced != announcements_.end();
  switch (frame.type) {
    case frame_type::announcement: {
      if (is_announced || frame.id == 0 || frame.size == 0) break;
      charge_window(message_overhead);
      auto incoming =
          std::make_unique<message>(static_cast<origin&>(*this), peer_->get_handle(), frame.tag, frame.size);
      incoming->announcement_id = frame.id;
      announcements_.emplace(frame.id, incoming.get());
      return context_.matcher.add(std::move(incoming));
    }
    case frame_type::acceptance:
      // It may have crossed a withdrawal.
      if (const auto found = announced_sends_.find(frame.id); found != announced_sends_.end())
        accepted_sends_.push_back(*found->second);
      return;
    case frame_type::payload:
      if (!is_announced || !announced->second->is_accepted) break;
      arriving_ = &take_announcement(frame.id);
      return start_payload();
    case frame_type::withdrawal:
      if (!is_announced) break;
      return context_.matcher.discard(take_announcement(frame.id));
    case frame_type::flush:
      received_flush_id_ = frame.id;
      is_report_due_ = true;
      return;
    case frame_type::report:
      if (frame.size > peer_window_ - credit_ || frame.id > static_cast<std::uint64_t>(last_id_)) break;
      credit_ += frame.size;
      if (static_cast<std::int64_t>(frame.id) >= min_flush_id_) min_flush_id_ = 0;
      for (operation& op : flushes_) {
        if (static_cast<tagged_transfer&>(op).sequence > static_cast<std::int64_t>(frame.id)) return;
        context_.owner.complete(static_cast<transfer&>(op), status::ok);
      }
      return;
    default:
      break;
  }
  throw_invalid_frame(frame);
}

void link_session::request_data(message& announced) {
  if (std::exchange(announced.is_accepted, true)) return;
  ++accepted_count_;
  watch_payloads();
  control_frames_.push_back({frame_type::acceptance, announced.announcement_id});
  send_queued();
}

link_session::message& link_session::take_announcement(std::uint64_t id) noexcept {
  message& entry = *announcements_.extract(id).mapped();
  if (entry.is_accepted) --accepted_count_;
  return entry;
}

bool link_session::check_payloads(bool has_progressed) {
  const bool is_waiting = accepted_count_ > 0 || arriving_;
  const bool is_stalled = is_waiting && !has_progressed;
  if (is_stalled && arriving_ && !arriving_->bytes && !arriving_->receive->peer) {
    if (!is_receive_cancelled_ && !std::exchange(is_payload_stalled_, true)) cancel_payload();
  } else {
    context_.matcher.set_stalled(*this, is_stalled);
  }
  return is_waiting;
}

// A message whose receive has been cancelled is buffered, since it would block the channel.
void link_session::start_payload(bool needs_buffer) {
  message& entry = *arriving_;
  if (!entry.bytes && entry.receive && !needs_buffer) {
    context_.matcher.set_stalled(*this, false);
    return read_payload(entry.receive->buffers, entry.receive->size);
  }
  try {
    if (!entry.bytes) entry.bytes = allocate_message(entry.size);
  } catch (const std::bad_alloc&) {
    context_.matcher.discard(*std::exchange(arriving_, nullptr));
    throw;
  }
  read_payload(prepend_header(read_buffers_, {entry.bytes.get(), entry.size}, {}), entry.size);
}

bool link_session::try_release_receive(message& announced) {
  if (&announced != arriving_ || announced.bytes) return true;
  if (!std::exchange(is_receive_cancelled_, true)) cancel_payload();
  return false;
}

void link_session::on_payload(status result, std::size_t size, bool is_copy_error) {
  message& entry = *arriving_;
  const bool is_cancelled = std::exchange(is_receive_cancelled_, false);
  if (std::exchange(is_payload_stalled_, false) && result == status::aborted && !is_cancelled && !is_closed()) {
    start_payload(true);
    return context_.matcher.set_stalled(*this, true);
  }
  const bool has_arrived = result == status::ok && size == entry.size;
  const bool is_buffer_error = result == status::bad_address || is_copy_error;
  const bool has_receive_failed = !has_arrived && !entry.bytes && (is_cancelled || is_buffer_error);
  if (has_receive_failed) context_.matcher.fail_receive(entry, is_cancelled ? status::aborted : result);
  if (has_receive_failed && result != status::ok && !is_closed()) return start_payload();
  arriving_ = nullptr;
  const control_frame frame{frame_type::payload, entry.announcement_id, 0, size};
  has_arrived ? context_.matcher.on_arrived(entry) : context_.matcher.discard(entry);
  if (is_closed()) return context_.matcher.orphan_messages(*this);
  if (result != status::ok) return on_lost(result);
  if (!has_arrived && size > 0) throw_invalid_frame(frame);
}

void link_session::on_space_freed(std::size_t cost) {
  free_space(cost);
  if (is_report_due_) send_queued();
}

void link_session::close(status error) {
  if (std::exchange(state_, state::closed) == state::closed) return;
  close_error_ = error;
  context_.matcher.set_stalled(*this, false);
  if (peer_session* const peer = std::exchange(peer_, nullptr))
    (peer->link_ == this ? peer->link_ : peer->fallback_link_) = nullptr;
  if (current_send_ && is_payload_due_) context_.owner.complete(*std::exchange(current_send_, nullptr), error);
  for (const auto& [id, op] : std::exchange(announced_sends_, {})) context_.owner.complete(*op, error);
  for (operation& op : flushes_) context_.owner.complete(static_cast<transfer&>(op), error);
  // Newest first, because each receive returns to the front of its queue.
  for (const auto announced = std::exchange(announcements_, {});
       const auto& [id, entry] : std::views::reverse(announced))
    context_.matcher.discard(*entry);
  context_.matcher.orphan_messages(*this);
  close_channel();
}

void link_session::on_lost(status cause) {
  peer_session* const peer = peer_;
  const bool was_open = state_ == state::open;
  // A later flush reports the loss, unless one that is about to fail does.
  bool is_loss_possible = min_flush_id_ != 0 && has_undelivered_writes();
  for (operation& op : flushes_) is_loss_possible &= static_cast<tagged_transfer&>(op).sequence < min_flush_id_;
  if (peer && is_loss_possible) peer->has_lost_sends_ = true;
  close(status::connection_reset);
  if (peer) peer->on_lost(cause, was_open);
}

}  // namespace weft::detail::tagged
