#include "rpc/protocol/client_call.hpp"

#include <weft/printable.hpp>

#include "base/text.hpp"
#include "memory/ticket.hpp"
#include "rpc/protocol/caller.hpp"

namespace weft::detail::calls {
namespace {

// Time for the server to release a cancelled call's memory. Forced revocation restarts the other calls' transfers.
constexpr duration release_timeout = std::chrono::milliseconds(30);

attachment_entry make_attachment_entry(const attachment& memory) noexcept {
  // Until it is exposed, device memory has a grant that does not exist.
  return {memory.rights, memory.size, {grant_id{memory.is_on_device ? device_grant_bit : 0}}};
}

received_message copy_message(std::string_view text) {
  message_bytes storage(static_cast<std::byte*>(allocate_node(text.size())), node_deleter{text.size()});
  const segment destination(storage.get(), text.size());
  std::ranges::copy(to_bytes(text), destination.begin());
  return {std::move(storage), to_text(destination)};
}

std::string_view describe_method_kind(method_kind kind) noexcept {
  if (has_client_stream(kind)) return has_server_stream(kind) ? "a bidirectional stream" : "a client stream";
  return has_server_stream(kind) ? "a server stream" : "a unary call";
}

std::size_t get_wire_size(const outgoing_request& request) noexcept {
  std::size_t size = request.bytes.size() - request.name_size;
  for (const attachment& memory : request.attachments) {
    size += attachment_entry::wire_size + (make_attachment_entry(memory).is_inline() ? memory.size : 0);
  }
  return size;
}

}  // namespace

client_call::client_call(caller& owner, call_op& op, outgoing_request&& request, time_point deadline) noexcept
    : owner_(owner), op_(&op), request_(std::move(request)), size_(get_wire_size(request_)), deadline_(deadline) {
  op.call = this;
}

void client_call::send_first_frame(client_session& session, std::uint32_t slot, time_point now, bool has_new_clock) {
  WEFT_ASSERT(!session_ && !result_);
  session_ = &session;
  slot_ = slot;
  if (!request_.attachments.empty()) write_attachment_table();

  const bool has_deadline = deadline_ != never;
  const auto flags = static_cast<std::uint8_t>(
      std::to_underlying(request_.kind) | (has_deadline ? call_flag::deadline : 0) |
      (has_new_clock ? call_flag::new_clock : 0) | (request_.has_metadata ? call_flag::metadata : 0));
  frame_header header(frame_type::call, slot, flags);
  if (has_deadline) header.out(now.time_since_epoch().count(), (deadline_ - now).count());
  header.out(static_cast<std::uint8_t>(request_.name_size));
  header.out.append(to_bytes(get_method_name()));
  header.out(static_cast<std::uint16_t>(request_.attachments.size()));
  const segment body = as_segment(request_.bytes).subspan(request_.name_size);
  if (request_.attachments.empty() && !is_long()) {
    is_request_complete_ = true;
    return send_whole_message(session.get_link(), header, body);
  }
  outgoing_.begin(as_segment(attachment_table_), body);
  outgoing_.send_first_fragment(session.get_link(), header);
  is_request_complete_ = outgoing_.size() == 0;
  if (!is_request_complete_) session.schedule(*this);
}

void client_call::write_attachment_table() {
  attachment_table_.extend(size_ - (request_.bytes.size() - request_.name_size));
  grants_.reserve(request_.attachments.size());
  byte_writer out(as_segment(attachment_table_).data());
  for (const attachment& memory : request_.attachments) {
    attachment_entry entry = make_attachment_entry(memory);
    const grant_key key = memory.size > max_inline_size || memory.is_on_device
                              ? session_->get_link().expose({memory.data, memory.size}, memory.rights)
                              : grant_key();
    if (key.grant != grant_id::none) grants_.push_back((entry.key = key).grant);
    entry.fields(out);
    if (entry.is_inline()) out.append({memory.data, memory.size});
  }
}

sender::pending_frame client_call::get_pending_frame() const noexcept {
  if (is_cancel_pending_ || values_.is_credit_due()) return pending_frame::short_frame;
  // A stream may be unbounded, so its values are scheduled as fragments.
  const bool has_fragment = outgoing_.size() > 0 || (value_sender_ && value_sender_->has_frame());
  return has_fragment ? pending_frame::fragment : pending_frame::none;
}

void client_call::send_next() {
  link& connection_link = session_->get_link();
  if (std::exchange(is_cancel_pending_, false)) {
    const bool has_expired = result_.value_or(cancel_reason_) == status::timed_out;
    connection_link.send_fields(has_expired ? frame_type::expire : frame_type::cancel, slot_);
  } else if (outgoing_.size() > 0) {
    outgoing_.send_next_fragment(connection_link, slot_);
    is_request_complete_ = outgoing_.size() == 0;
  } else if (values_.is_credit_due()) {
    values_.send_credit(connection_link, slot_);
  } else if (value_sender_ && value_sender_->has_frame()) {
    value_sender_->send_frame();
  }
  session_->schedule(*this);
}

void client_call::reschedule() noexcept {
  if (session_ && !outcome_ && !result_ && !sender::is_linked()) session_->schedule(*this);
}

void client_call::cancel(status reason) {
  if (result_ || cancel_reason_ != status::ok) return;
  if (grants_.empty() || !is_request_complete_) return abort(reason);
  cancel_reason_ = reason;
  is_cancel_pending_ = true;
  session_->schedule(*this);
  owner_.set_timeout(*this, owner_.get_host().now() + release_timeout);
}

void client_call::abort(status reason) {
  if (session_ && !result_) {
    // Without the complete request, the server cannot have started any remote access.
    drop_grants(!is_request_complete_);
    outgoing_.discard();
    if (cancel_reason_ == status::ok) is_cancel_pending_ = true;
    session_->schedule(*this);
  }
  set_result(cancel_reason_ == status::ok ? reason : cancel_reason_);
  delete_if_done();
}

void client_call::abort_truncated() {
  owner_.set_error_text(
      format_text("the memory of a call of {} maps a file that has been truncated", quoted(get_method_name())));
  abort(status::bad_address);
}

void client_call::on_timeout() {
  if (cancel_reason_ != status::ok) return abort(cancel_reason_);
  if (!session_ && (deadline_ == never ? !owner_.can_route(*this) : owner_.reports_unsent_calls()))
    return abort(refusal_);
  if (deadline_ != never) cancel(status::timed_out);
}

void client_call::on_lost(status reason) {
  drop_grants(false);
  finish_attempt(cancel_reason_ != status::ok ? cancel_reason_ : is_request_complete_ ? reason : status::unavailable);
}

void client_call::finish_attempt(status result) {
  if (op_ && (result == status::unavailable || result == status::overloaded) && try_move(result)) return;
  set_result(result);
  detach_from_session();
}

bool client_call::try_move(status refusal) {
  WEFT_ASSERT(grants_.empty() && cancel_reason_ == status::ok);  // The refusing server has no access to the memory.
  try {
    refusing_servers_.push_back(session_->get_server_id());
  } catch (const std::bad_alloc&) {
    return false;
  }
  refusal_ = refusal;
  sender::unlink();
  std::exchange(session_, nullptr)->free_slot(slot_);
  attachment_table_ = {};
  outgoing_.discard();
  incoming_.take();
  outcome_.reset();
  is_request_complete_ = false;
  owner_.move_call(*this);
  return true;
}

void client_call::on_frame(frame_type type, frame_reader& in, message_bytes& frame) {
  if (type == frame_type::more) {
    if (bytes_to_skip_ == 0) {
      incoming_.append_fragment(in.rest());
    } else if (in.rest().size() <= bytes_to_skip_) {
      bytes_to_skip_ -= in.rest().size();
    } else {
      throw_protocol_violation("fragment has {} bytes, but its message lacks {}", in.rest().size(), bytes_to_skip_);
    }
    return process_complete_message();
  }
  if (outcome_ || (!is_request_complete_ && !result_)) {
    throw_protocol_violation("frame type {} for slot {}, whose call is not running", std::to_underlying(type), slot_);
  }
  switch (type) {
    case frame_type::opened:
      return open_stream();
    case frame_type::value:
      return on_value(in, frame);
    case frame_type::credit:
      if (!value_sender_) throw_protocol_violation("credit for slot {}, which has no open client stream", slot_);
      if (value_sender_->add_credit(in.read<std::uint64_t>())) session_->on_budget_freed();
      return reschedule();
    case frame_type::put:
      return on_put(in);
    case frame_type::released:
      drop_grants(true);
      if (cancel_reason_ != status::ok) set_result(cancel_reason_);
      return;
    default:
      throw_protocol_violation("unexpected frame type {}", std::to_underlying(type));
  }
}

void client_call::on_put(frame_reader& in) {
  const std::size_t index = in.read<std::uint16_t>();
  const auto offset = in.read<std::uint64_t>();
  if (index >= request_.attachments.size()) {
    throw_protocol_violation("attachment index {} is not below the count {}", index, request_.attachments.size());
  }
  const attachment& memory = request_.attachments[index];
  if (memory.rights != remote_access::write || memory.is_on_device ||
      !is_in_bounds(offset, in.rest().size(), memory.size)) {
    throw_protocol_violation("put of {} bytes at offset {} exceeds the size or rights of attachment {}",
                             in.rest().size(), offset, index);
  }
  if (result_) return;
  const segment destination(memory.data + offset, in.rest().size());
  if (!session_->get_link().can_copy(destination)) return abort_truncated();
  std::ranges::copy(in.rest(), destination.begin());
}

void client_call::on_reply(frame_reader& in, message_bytes& frame) {
  outcome reply_outcome{};
  std::uint32_t size = 0;
  in(reply_outcome, failure_code_, size);
  // Fast path: a whole, successful reply to a pending call that has no grant to drop.
  if (reply_outcome == outcome::ok && op_ && !request_.opens_stream() && grants_.empty() && size == in.rest().size() &&
      size <= owner_.get_options().max_message_size) {
    op_->reply.storage = std::move(frame);
    op_->reply.bytes = to_text(in.rest());
    owner_.get_host().finish_operation(*op_, status::ok);
    session_->free_slot(slot_);
    delete this;
    return;
  }
  // The reply of a cancelled call may interrupt a fragmented message.
  outcome_ = reply_outcome;
  outgoing_.discard();
  if (value_sender_) value_sender_->stop();
  drop_grants(true);
  receive(size, in, frame);
}

void client_call::on_value(frame_reader& in, message_bytes& frame) {
  const bool is_active = !result_ && cancel_reason_ == status::ok;
  if (!has_server_stream(request_.kind) || (is_active && !has_reader_) || bytes_to_skip_ > 0 ||
      incoming_.is_incomplete()) {
    throw_protocol_violation("value for slot {}, which has no open stream or an incomplete value", slot_);
  }
  receive(in.read<std::uint32_t>(), in, frame);
}

void client_call::receive(std::size_t size, frame_reader& in, message_bytes& frame) {
  const std::size_t max_size =
      outcome_.value_or(outcome::ok) == outcome::ok ? owner_.get_options().max_message_size : max_failure_text_size;
  if (size > max_size || in.rest().size() > size) {
    throw_protocol_violation("message size {} exceeds limit {} or is below fragment size {}", size, max_size,
                             in.rest().size());
  }
  if (!outcome_) values_.consume_credit(size);
  incoming_.take();
  bytes_to_skip_ = 0;
  // A reply that races with a cancellation is delivered only if this frame contains all of it.
  if (cancel_reason_ != status::ok && outcome_ && in.rest().size() < size) set_result(cancel_reason_);
  if (result_) {
    bytes_to_skip_ = size - in.rest().size();
  } else {
    incoming_.begin(size, in.rest(), frame);
  }
  process_complete_message();
}

void client_call::process_complete_message() {
  if (bytes_to_skip_ > 0 || incoming_.is_incomplete()) return;
  // `async_finish` reads the reply as if it were the stream's only value.
  if (outcome_ == outcome::ok && request_.kind == method_kind::client_stream && has_reader_ && !result_)
    values_.add_value(incoming_.take());
  if (outcome_) return finish_attempt(convert_outcome(*outcome_));
  received_message value = incoming_.take();
  if (result_ || !has_reader_) return;
  values_.add_value(std::move(value));
  complete_stream_operations();
}

status client_call::convert_outcome(outcome reply_outcome) {
  if (reply_outcome == outcome::ok && !request_.opens_stream()) return status::ok;
  if (cancel_reason_ != status::ok) return cancel_reason_;
  switch (reply_outcome) {
    case outcome::ok:
      return op_ ? status::bad_reply : status::eof;
    case outcome::failure:
      owner_.set_error_text(format_text("the handler of {} has failed with code {}: {}", quoted(get_method_name()),
                                        failure_code_, printable(incoming_.bytes())));
      return status::call_failure;
    case outcome::unknown_method:
      owner_.set_error_text(describe_unknown_method());
      return status::unknown_method;
    case outcome::bad_message:
      owner_.set_error_text("the server cannot decode the request of " + quoted(get_method_name()));
      return status::bad_message;
    case outcome::overloaded:
      return status::overloaded;
    case outcome::too_long:
      owner_.set_error_text(format_text("the reply of {} exceeds the client's max_message_size of {}",
                                        quoted(get_method_name()),
                                        format_byte_count(owner_.get_options().max_message_size)));
      return status::bad_reply;
    case outcome::bad_reply:
      owner_.set_error_text("the server cannot encode the reply of " + quoted(get_method_name()));
      return status::bad_reply;
    case outcome::handler_failed:
      return status::handler_failed;
    case outcome::late:
      if (owner_.get_host().now() >= deadline_) return status::timed_out;
      session_->request_clock_reset();
      [[fallthrough]];
    case outcome::unavailable:
      return status::unavailable;
    case outcome::expired:
      return deadline_ == never ? status::connection_lost : status::timed_out;
    case outcome::cancelled:  // The client has not cancelled the call, so the server has closed.
    case outcome::interrupted:
      owner_.set_error_text("the server has shut down");
      return status::connection_lost;
    default:
      owner_.set_error_text(format_text("the reply has unknown outcome {}", std::to_underlying(reply_outcome)));
      return status::connection_lost;
  }
}

std::string client_call::describe_unknown_method() const {
  if (failure_code_ <= 0) return "the server has no method " + quoted(get_method_name());
  const auto kind = static_cast<method_kind>((failure_code_ - 1) & call_flag::kind_mask);
  return format_text("the server's method {} is {}, but the client has declared it as {}", quoted(get_method_name()),
                     describe_method_kind(kind), describe_method_kind(request_.kind));
}

void client_call::open_stream() {
  if (result_ || cancel_reason_ != status::ok) return;
  if (!request_.opens_stream() || !op_) throw_protocol_violation("slot {} is not an unopened stream", slot_);
  if (has_client_stream(request_.kind)) {
    value_sender_ = std::make_unique<value_sender>(owner_.get_host(), session_->get_link(),
                                                   session_->get_large_value_budget(), slot_);
  }
  clear_timeout();
  deadline_ = never;
  has_reader_ = true;
  op_->stream.reset(this);
  owner_.get_host().finish_operation(*std::exchange(op_, nullptr), status::ok);
}

void client_call::read(client_op& op) {
  op.call = nullptr;
  values_.add_read(op);
  complete_stream_operations();
}

void client_call::write(stream_write& op) {
  if (op.kind == stream_write::opcode::value) {
    if (result_) return report_result(op, status::broken_pipe);
    op.write_target = this;
    value_sender_->write(op, session_->can_bypass_queue());
    return reschedule();
  }
  if (value_sender_) value_sender_->finish();
  if (op.kind == stream_write::opcode::finish) return read(op);
  result_ ? report_result(op, status::ok) : owner_.get_host().finish_operation(op, status::ok);
  reschedule();
}

bool client_call::try_read(received_message& value) {
  if (!values_.has_values()) return false;
  value = values_.take_value();
  if (values_.is_credit_due()) reschedule();
  return true;
}

bool client_call::try_write(encoded_bytes& value) {
  return !result_ && session_->can_bypass_queue() && value_sender_->try_write(value);
}

void client_call::complete_stream_operations() {
  values_.deliver_values(owner_.get_host());
  if (!result_) return reschedule();
  while (client_op* op = values_.get_first_read()) report_result(*op, status::eof);
  if (!value_sender_) return;
  value_sender_->stop();
  while (stream_write* op = value_sender_->get_first_write()) report_result(*op, status::broken_pipe);
}

// `eof_result` replaces the result of a stream whose handler has returned.
void client_call::report_result(client_op& op, status eof_result) {
  op.failure_code = failure_code_;
  if (result_ == status::call_failure) op.reply = copy_message(incoming_.bytes());
  owner_.get_host().finish_operation(op, result_ == status::eof ? eof_result : *result_);
}

void client_call::cancel_stream_operations() {
  values_.fail_reads(owner_.get_host(), status::aborted);
  if (!value_sender_) return;
  while (stream_write* op = value_sender_->get_first_write()) owner_.get_host().finish_operation(*op, status::aborted);
  reschedule();
}

void client_call::release_reader() {
  cancel_stream_operations();
  has_reader_ = false;
  values_.discard_values();
  abort(status::aborted);
}

void client_call::drop_grants(bool is_released) noexcept {
  for (const grant_id grant : grants_) {
    if (is_device_grant(grant) && op_) session_->get_link().defer_for_grant(grant, *op_);
    session_->get_link().drop_grant(grant, is_released);
  }
  grants_.clear();
}

void client_call::set_result(status result) {
  if (result_) return;
  result_ = result;
  clear_timeout();
  list_hook<client_call>::unlink();
  WEFT_ASSERT(grants_.empty());  // No peer may access the memory of a completed call.
  if (!op_) return complete_stream_operations();
  if (!incoming_.is_incomplete()) op_->reply = incoming_.take();
  op_->failure_code = failure_code_;
  owner_.get_host().finish_operation(*std::exchange(op_, nullptr), result);
}

void client_call::detach_from_session() {
  WEFT_ASSERT(result_ && grants_.empty());
  sender::unlink();
  const bool frees_budget = value_sender_ && value_sender_->has_reservation();
  value_sender_.reset();
  if (frees_budget) session_->on_budget_freed();
  std::exchange(session_, nullptr)->free_slot(slot_);
  delete_if_done();
}

void client_call::delete_if_done() noexcept {
  if (result_ && !session_ && !has_reader_) delete this;
}

}  // namespace weft::detail::calls
