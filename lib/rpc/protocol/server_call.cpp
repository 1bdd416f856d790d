#include "rpc/protocol/server_call.hpp"

#include "memory/ticket.hpp"
#include "rpc/protocol/metadata.hpp"
#include "rpc/protocol/server_session.hpp"

namespace weft::detail::calls {

using opcode = transfer::opcode;

offset_segment take_framed_segment(call_transfer& op) noexcept {
  offset_segment next{};
  if (op.offsets.empty()) {
    next = {take_segment(op.buffers, op.next, fragment_size), op.offset + op.posted};
  } else {
    next = take_offset_segment(op.buffers, op.offsets, op.next, fragment_size);
  }
  op.posted += next.bytes.size();
  return next;
}

bool server_call::read_request_prefix() {
  if (attachment_count > 0 && !read_attachment_table()) return false;
  if (!has_metadata) return true;
  const auto entries = take_metadata(request);
  metadata = entries.value_or("");
  return entries.has_value();
}

bool server_call::read_attachment_table() {
  byte_reader in(to_bytes(request));
  while (remote_memories_.size() < attachment_count) {
    remote_memory& added = remote_memories_.emplace_back();
    added.entry.fields(in);
    if (added.entry.is_inline()) added.inline_bytes = in.read_bytes(added.entry.size);
    const remote_access rights = added.entry.rights;
    if (!in.is_ok() || (rights != remote_access::read && rights != remote_access::write)) return false;
    attachments.push_back({nullptr, added.entry.size, rights});
  }
  request = to_text(in.get_remaining());
  if (has_grants()) session_.get_link().expect_access();
  return true;
}

void server_call::open_stream() {
  if (has_client_stream(kind) && !cancel_reason_)
    value_receiver_ = std::make_unique<value_receiver>(session_.get_host(), session_.get_large_value_budget());
  is_opened_pending_ = true;
  schedule_or_remove();
}

void server_call::read(client_op& op) {
  if (!value_receiver_) return session_.get_host().finish_operation(op, status::aborted);
  value_receiver_->read(op);
  if (value_receiver_->is_credit_due()) session_.schedule(*this);
}

bool server_call::try_read(received_message& value) {
  if (!value_receiver_ || !value_receiver_->try_read(value)) return false;
  if (value_receiver_->is_credit_due()) session_.schedule(*this);
  return true;
}

// With an empty send queue, the call has no `opened` frame, put frame or fragment that the value could overtake.
bool server_call::try_write(encoded_bytes& value) {
  if (cancel_reason_ || current_stage != stage::running || !writes_.empty() || !has_credit() ||
      value.size() > std::min(fragment_size, session_.get_max_reply_size()) || !session_.can_send_now()) {
    return false;
  }
  exception_outcome_ = outcome::handler_failed;
  credit_.consume(value.size());
  frame_header header(frame_type::value, id.slot);
  send_whole_message(session_.get_link(), header, as_segment(value));
  return true;
}

void server_call::on_stream_frame(frame_type type, frame_reader& in, message_bytes& frame) {
  if (cancel_reason_ || current_stage == stage::replied) return;  // The client does not know that yet.
  if (!value_receiver_) {
    throw_protocol_violation("frame type {} for slot {}, which has no open client stream", std::to_underlying(type),
                             id.slot);
  }
  value_receiver_->on_frame(type, in, frame);
  if (value_receiver_->is_credit_due()) session_.schedule(*this);
}

// Also discards the end of the stream, so that a cancelled handler never reads a clean one.
void server_call::close_client_stream() {
  cancel_reads();
  value_receiver_.reset();
}

void server_call::start(call_transfer& op) {
  server_session::host& owner_host = session_.get_host();
  is_truncated_ = is_truncated_ || cancel_reason_;
  if (cancel_reason_ || current_stage != stage::running) return owner_host.finish_operation(op, status::aborted);
  op.kind == opcode::send ? start_write(op) : start_access(op);
}

void server_call::start_write(call_transfer& op) {
  if (op.encode_status != status::ok) {
    exception_outcome_ = outcome::bad_reply;
    return session_.get_host().finish_operation(op, op.encode_status);
  }
  if (op.value.size() > session_.get_max_reply_size()) {
    exception_outcome_ = outcome::too_long;
    return session_.get_host().finish_operation(op, status::message_size);
  }
  exception_outcome_ = outcome::handler_failed;
  if (op.value.size() > fragment_size) method->has_long_messages = true;
  transfers_.append(op);
  writes_.append(op);
  write_bytes_ += op.size = op.value.size();
  schedule_or_remove();
}

void server_call::start_access(call_transfer& op) {
  // An empty `readable` or `writable` has no attachment.
  remote_memory empty_memory{{get_required_rights(op.kind)}};
  if (op.attachment_call_serial != 0 &&
      (op.attachment_call_serial != id.serial || op.attachment_index >= remote_memories_.size())) {
    return session_.get_host().finish_operation(op, status::invalid_argument);
  }
  remote_memory& memory = op.attachment_call_serial == 0 ? empty_memory : remote_memories_[op.attachment_index];
  op.target = {.grant = memory.entry.key.grant, .size = memory.entry.size, .rights = memory.entry.rights};
  if (op.extents) plan_extents(op, *op.extents);
  if (const status access_status = check_access(op); access_status != status::ok || op.size == 0)
    return session_.get_host().finish_operation(op, access_status);
  if (const status buffer_status = session_.get_link().check_buffers(op); buffer_status != status::ok)
    return session_.get_host().finish_operation(op, buffer_status);

  if (op.size > fragment_size) method->has_long_messages = true;
  transfers_.append(op);
  access_bytes_ += session_.get_access_cost(op.size);
  update_backlog();
  const bool is_copied = memory.entry.is_inline() || uses_frames(op, memory);
  if (const status mirror_status = is_copied ? session_.get_link().mirror_buffers(op) : status::ok;
      mirror_status != status::ok)
    return end_transfer(op, mirror_status);
  if (memory.entry.is_inline()) {
    while (op.posted < op.size) {
      const auto [bytes, offset] = take_framed_segment(op);
      std::ranges::copy(memory.inline_bytes.subspan(offset, bytes.size()), bytes.begin());
    }
    return op.source ? start_in_link(op) : end_transfer(op, status::ok);
  }
  if (!is_copied) {
    // The channel would treat such an access as one with a raw ticket.
    if (memory.entry.key.grant == grant_id::none) return end_transfer(op, status::access_denied);
    if (!std::exchange(memory.has_key, true)) session_.get_link().adopt_key(memory.entry);
    return start_in_link(op);
  }
  memory.framed_begin = std::min(memory.framed_begin, op.offset);
  memory.framed_end = std::max(memory.framed_end, op.offset + get_end_offset(op));
  if (op.source) return start_in_link(op);
  puts_.append(op);
  schedule_or_remove();
}

void server_call::start_in_link(call_transfer& op) {
  op.is_in_channel = true;
  session_.get_link().access(op);
}

// A put from device memory that frames carry has now been copied to its mirror.
void server_call::on_transferred(call_transfer& op) {
  if (!op.source || op.kind != opcode::put || op.result != status::ok) return end_transfer(op, op.result);
  if (cancel_reason_) return end_transfer(op, status::aborted);
  op.is_in_channel = false;
  puts_.append(op);
  schedule_or_remove();
}

// A short put needs no round trip as a frame. Remote access could overtake an overlapping one that has completed.
bool server_call::uses_frames(const call_transfer& op, const remote_memory& memory) noexcept {
  const bool overlaps = op.offset < memory.framed_end && op.offset + get_end_offset(op) > memory.framed_begin;
  return op.kind == opcode::put && !is_device_grant(memory.entry.key.grant) && (op.size <= max_inline_size || overlaps);
}

void server_call::end_transfer(call_transfer& op, status result) {
  op.list_hook<call_transfer>::unlink();
  op.kind == opcode::send ? write_bytes_ -= op.size : access_bytes_ -= session_.get_access_cost(op.size);
  op.transferred = result == status::ok ? op.size : 0;
  session_.get_host().finish_operation(op, result);
  schedule_or_remove();
}

void server_call::cancel(call_transfer& op) {
  if (op.is_in_channel) return session_.get_link().cancel(op);
  end_transfer(op, status::aborted);
}

void server_call::cancel(outcome reason) {
  if (std::exchange(cancel_reason_, cancel_reason_.value_or(reason))) return schedule_or_remove();
  if (current_stage == stage::receiving || current_stage == stage::deferred) return set_reply(reason);
  if (worker || stop_source.stop_possible()) session_.get_host().cancel_handler(*this);
  close_client_stream();
  session_.resume_handler(*this);
  is_released_pending_ = has_grants();
  is_truncated_ = is_stream() || !transfers_.empty();
  if (current_stage == stage::replied && (is_truncated_ || reply_.size() > fragment_size || outgoing_.size() > 0)) {
    // Replace the reply with one that reports the cancellation.
    reply_ = {};
    outcome_ = reason;
    is_reply_started_ = false;
  }
  if (current_stage == stage::replied) set_outgoing({});
  // Keeps the call from being removed while its transfers end.
  const stage previous_stage = std::exchange(current_stage, stage::running);
  for (call_transfer& op : transfers_) cancel(op);
  current_stage = previous_stage;
  schedule_or_remove();
}

void server_call::add_credit(std::uint64_t credit) {
  const bool had_credit = has_credit();
  credit_.add(credit);
  if (!had_credit && has_credit()) session_.resume_handler(*this);
  schedule_or_remove();
}

void server_call::set_reply(outcome reply_outcome, encoded_bytes&& bytes, int failure_code) {
  session_.resume_handler(*this);  // A coroutine can be destroyed while its strand is paused.
  // Fast path: a short, successful reply of a call that has nothing else to send or release.
  if (reply_outcome != outcome::ok || cancel_reason_ || is_stream() || !remote_memories_.empty() ||
      bytes.size() > std::min(fragment_size, session_.get_max_reply_size()) || !session_.can_send_now()) {
    return queue_reply(reply_outcome, std::move(bytes), failure_code);
  }
  current_stage = stage::replied;
  frame_header header(frame_type::reply, id.slot, outcome::ok, std::int32_t{0});
  send_whole_message(session_.get_link(), header, as_segment(bytes));
  session_.remove_call(*this);
}

void server_call::queue_reply(outcome reply_outcome, encoded_bytes bytes, int failure_code) {
  if (reply_outcome == outcome::ok && bytes.size() > session_.get_max_reply_size()) reply_outcome = outcome::too_long;
  if (reply_outcome == outcome::handler_failed) reply_outcome = exception_outcome_;
  // A single-frame reply costs no more than reporting the cancellation, and is more useful.
  if (cancel_reason_ && (reply_outcome != outcome::ok || is_truncated_ || bytes.size() > fragment_size))
    reply_outcome = *cancel_reason_;
  if (reply_outcome == outcome::failure) bytes.truncate(max_failure_text_size);
  if (reply_outcome == outcome::ok || reply_outcome == outcome::failure) reply_ = std::move(bytes);
  if (reply_.size() > fragment_size) method->has_long_messages = true;
  outcome_ = reply_outcome;
  failure_code_ = failure_code;
  current_stage = stage::replied;
  operation::unlink();
  close_client_stream();
  if (cancel_reason_) set_outgoing({});
  clear_timeout();
  schedule_or_remove();
}

bool server_call::has_grants() const noexcept {
  return std::ranges::any_of(remote_memories_,
                             [](const auto& memory) { return memory.entry.key.grant != grant_id::none; });
}

bool server_call::has_remote_access_in_flight() const noexcept {
  for (const call_transfer& op : transfers_) {
    if (op.is_in_channel) return true;
  }
  return false;
}

void server_call::update_backlog() noexcept {
  const std::size_t blocked_bytes = has_credit() ? 0 : write_bytes_;
  const std::size_t total_bytes = reply_.size() + outgoing_bytes_.size() + write_bytes_ + access_bytes_;
  session_.update_backlog(backlog_share, {total_bytes - blocked_bytes, blocked_bytes});
}

void server_call::schedule_or_remove() {
  update_backlog();
  if (session_.is_open()) return session_.schedule(*this);
  sender::unlink();
  if (current_stage == stage::replied && transfers_.empty()) session_.remove_call(*this);
}

sender::pending_frame server_call::get_pending_frame() const noexcept {
  if (is_opened_pending_ || (value_receiver_ && value_receiver_->is_credit_due())) return pending_frame::short_frame;
  if (current_stage == stage::replied && transfers_.empty() && outgoing_.size() == 0) {
    return reply_.size() > fragment_size ? pending_frame::fragment : pending_frame::short_frame;
  }
  if (is_released_pending_ && !has_remote_access_in_flight()) return pending_frame::short_frame;
  if (!puts_.empty())
    return static_cast<transfer&>(puts_.first()).size > max_inline_size ? pending_frame::fragment
                                                                        : pending_frame::short_frame;
  if (outgoing_.size() > 0) return pending_frame::fragment;
  // A stream may be unbounded, so its values are scheduled as fragments.
  return !writes_.empty() && has_credit() ? pending_frame::fragment : pending_frame::none;
}

void server_call::send_next() {
  link& connection_link = session_.get_link();
  if (std::exchange(is_opened_pending_, false)) {
    connection_link.send_fields(frame_type::opened, id.slot);
  } else if (value_receiver_ && value_receiver_->is_credit_due()) {
    value_receiver_->send_credit(connection_link, id.slot);
  } else if (current_stage == stage::replied && transfers_.empty() && outgoing_.size() == 0) {
    send_reply();
  } else if (is_released_pending_ && !has_remote_access_in_flight()) {
    is_released_pending_ = false;
    connection_link.send_fields(frame_type::released, id.slot);
  } else if (!puts_.empty()) {
    send_put();
  } else if (outgoing_.size() > 0) {
    outgoing_.send_next_fragment(connection_link, id.slot);
  } else {
    send_value();
  }
  if (outgoing_.size() == 0 && !outgoing_bytes_.empty()) set_outgoing({});
  if (is_reply_started_ && outgoing_.size() == 0) return session_.remove_call(*this);
  schedule_or_remove();
}

void server_call::send_put() {
  auto& op = static_cast<call_transfer&>(puts_.first());
  const auto [bytes, offset] = take_framed_segment(op);
  if (!session_.get_link().can_copy(bytes)) return end_transfer(op, status::bad_address);
  frame_header header(frame_type::put, id.slot, static_cast<std::uint16_t>(op.attachment_index), offset);
  session_.get_link().send(header, bytes);
  if (op.posted == op.size) end_transfer(op, status::ok);
}

void server_call::send_value() {
  auto& op = static_cast<call_transfer&>(writes_.first());
  credit_.consume(op.value.size());
  set_outgoing(std::move(op.value));
  frame_header header(frame_type::value, id.slot);
  outgoing_.send_first_fragment(session_.get_link(), header);
  end_transfer(op, status::ok);
}

void server_call::send_reply() {
  WEFT_ASSERT(transfers_.empty());  // The reply tells the client that its memory is released.
  is_reply_started_ = true;
  is_released_pending_ = false;
  for (remote_memory& memory : remote_memories_) {
    if (std::exchange(memory.has_key, false)) session_.get_link().remove_key(memory.entry.key.grant);
  }
  set_outgoing(std::exchange(reply_, {}));
  frame_header header(frame_type::reply, id.slot, outcome_, failure_code_);
  outgoing_.send_first_fragment(session_.get_link(), header);
}

void server_call::set_outgoing(encoded_bytes bytes) noexcept {
  outgoing_bytes_ = std::move(bytes);
  outgoing_.begin(as_segment(outgoing_bytes_));
}

}  // namespace weft::detail::calls
