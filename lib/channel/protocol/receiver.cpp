#include "channel/protocol/receiver.hpp"

#include "base/text.hpp"

namespace weft::detail::protocol {

message_bytes receiver::allocate_buffer(std::size_t size) noexcept {
  try {
    return {static_cast<std::byte*>(allocate_node(size)), node_deleter{size}};
  } catch (const std::bad_alloc&) {
    return nullptr;
  }
}

void receiver::attach_queue(std::shared_ptr<message_queues> queues) noexcept {
  is_shared_memory_ = true;
  const std::uint64_t max_message_size = std::exchange(max_single_message_size_, 0);
  if (context_.parameters.local.window > queue_memory::max_window) return;
  queues->incoming.set_max_size(is_stream_ ? context_.parameters.local.window : max_message_size);
  if (!is_stream_) queues->incoming.enable_short_reads();
  eager_.attach_queue(std::move(queues));
}

void receiver::receive(receive_operation& op) {
  if (is_stream_ && op.size == 0) return context_.complete(op, status::ok);
  waiting_.push_back(op);
}

std::size_t receiver::get_next_size() const noexcept {
  if (staged_message_) return staged_unread_.size();
  if (has_eager()) return eager_.get_size();
  return announced_.front()->request.size;
}

void receiver::match_receives() {
  while (!waiting_.empty() && !ready_receive_) {
    poll_queue();
    receive_operation& op = get_first_waiting();
    const bool is_buffered = staged_message_ || has_eager();
    const rendezvous* message = is_buffered || announced_.empty() ? nullptr : announced_.front().get();
    if (op.is_in_progress) {
      const bool is_filled = message && message->destination == &op && message->can_be_delivered();
      if (!is_filled) return;
      make_first_ready();
    } else if (!is_buffered && (!message || message->is_withdrawn)) {
      if (message || can_receive_more()) return;
      // A peer that has timed out may resume, and no message may follow the error.
      if (end_status_ != status::ok) eager_.detach_queue();
      context_.complete(op, end_status_ == status::ok ? status::eof : end_status_);
    } else if (!can_hold(op, get_next_size())) {
      context_.host.set_error_text(format_text("a message of {} exceeds the receive's buffer size of {}",
                                               format_byte_count(get_next_size()), format_byte_count(op.size)));
      context_.complete(op, status::message_size);
    } else if (op.mode == receive_mode::next_size) {
      op.transferred = get_next_size();
      context_.complete(op, status::ok);
    } else if (is_buffered) {
      make_first_ready();
    } else {
      return;
    }
  }
}

[[gnu::always_inline]] inline bool receiver::try_offer(const_segment message) {
  if (get_first_waiting().mode != receive_mode::next_size || !context_.host.try_consume(message)) return false;
  record_delivery(message.size());
  return true;
}

bool receiver::offer_queued_message() {
  message_reader& queue = eager_.get_queue();
  if (!staged_message_ && eager_.is_queue_contiguous() && try_offer(queue.get_contiguous())) {
    queue.skip_contiguous();
    return true;
  }
  match_receives();
  return has_eager();
}

bool receiver::offer_single_message(packet& source_packet, const_segment message) {
  record_arrival(message.size());
  if (try_offer(message)) return true;
  eager_.append_single_message(source_packet, message);
  return false;
}

void receiver::take_rendezvous(receive_operation& op) {
  if (staged_message_) return take_staged(op);
  ++context_.packets.get_stats().messages_received;
  op.transferred = announced_.front()->request.size;
  finish_rendezvous(0, true);
}

void receiver::take_staged(receive_operation& op) {
  if (op.mode == receive_mode::owned_message) {
    op.transferred = staged_unread_.size();
    op.bytes = std::move(staged_message_);
  } else {
    const std::size_t size = std::min(staged_unread_.size(), op.size);
    if (!can_write(op.buffers, size)) return void(op.result = status::bad_address);
    op.transferred = size;
    position start;
    scatter(staged_unread_.first(op.transferred), op.buffers, start);
    context_.packets.get_stats().bytes_copied += op.transferred;
  }
  ++context_.packets.get_stats().messages_received;
  staged_unread_ = staged_unread_.subspan(op.transferred);
  if (!staged_unread_.empty()) return;
  staged_message_ = staged_backlog_.empty() ? nullptr : staged_backlog_.pop_front();
  if (staged_message_) staged_unread_ = {staged_message_.get(), staged_message_.get_deleter().size};
}

void receiver::take_queued_bytes(receive_operation& op) {
  message_reader& queue = eager_.get_queue();
  // Only the part of long buffers that is written needs a check.
  const std::size_t max_size =
      op.size < min_checked_size ? op.size : std::clamp<std::size_t>(queue.count_unread_bytes(), 1, op.size);
  if (!can_write(op.buffers, max_size)) return void(op.result = status::bad_address);
  op.transferred = queue.read_bytes(op.buffers, max_size);
  finish_eager(op.transferred);
}

void receiver::take_as_message(receive_operation& op, std::size_t size) {
  op.bytes = allocate_buffer(size);
  if (!op.bytes) return void(op.result = status::no_memory);
  const segment storage(op.bytes.get(), size);
  op.transferred = size;
  take_eager({&storage, 1}, size);
}

void receiver::return_credit() {
  packetiser& packets = context_.packets;
  const std::uint64_t credit = packets.get_unreported_credit();
  if (credit == 0 || !is_connected_) return;
  // A report on a socket costs both sides a system call, and a stream's long writes need only half a window each.
  const bool is_socket_stream = is_stream_ && packets.supports_long_payloads({});
  if (credit >= (is_socket_stream ? 2 : 1) * report_threshold_ || (is_credit_requested_ && !has_eager())) {
    packets.report_now();
    is_credit_requested_ = false;
  } else if (is_credit_requested_) {
    // Delayed, or a sender that is ahead would get one credit update for each message.
    packets.report_soon();
  }
}

void receiver::cancel_ready_receive() {
  receive_operation& op = *std::exchange(ready_receive_, nullptr);
  op.result = status::aborted;
  op.source = nullptr;
  if (announced_.empty() || announced_.front()->destination != &op) return;
  rendezvous& message = *announced_.front();
  if (message.has_late_claim()) return stage_claimed(message);
  // The sender still has the message, so it can be pulled again.
  message.destination = nullptr;
  message.active_pull.reset();
  message.was_interrupted = true;
}

void receiver::cancel(operation_id id, const operation* op) {
  if (ready_receive_ && ready_receive_->id == id) return cancel_ready_receive();
  const auto found =
      std::ranges::find(announced_, op, [](const auto& entry) -> const operation* { return entry->destination; });
  if (op && found != announced_.end()) cancel_destination(**found);
}

void receiver::abandon(const operation& op) {
  if (&op == ready_receive_) cancel_ready_receive();
}

void receiver::cancel_all() {
  if (ready_receive_) cancel_ready_receive();
  for (const auto& entry : announced_) {
    if (entry->destination) cancel_destination(*entry);
  }
  for (operation& op : waiting_) {
    if (!op.is_in_progress) context_.complete(op, status::aborted);
  }
}

void receiver::close() {
  is_closed_ = true;
  cancel_all();
  max_single_message_size_ = 0;
  for (const auto& entry : announced_) stop_pull(*entry, status::aborted);
  staged_message_.reset();
  staged_unread_ = {};
  staged_backlog_.clear();
  eager_.clear();
}

void receiver::end(status error) noexcept {
  is_connected_ = false;
  max_single_message_size_ = 0;
  if (end_status_ == status::ok) end_status_ = error;
  for (const auto& entry : announced_) withdraw_message(*entry, error);
  poll_queue();
  if (!has_eager() && announced_.empty()) eager_.detach_queue();
}

void receiver::check_not_ended() const {
  if (end_status_ != status::ok) throw_malformed("a message follows fin");
}

void receiver::check_eager_limits(bool ends_message) const {
  check_not_ended();
  if (eager_.has_queue()) throw_malformed("a message arrives in a packet, instead of in the shared-memory queue");
  if (!announced_.empty()) throw_malformed("an eager message overtakes a rendezvous message");
  if (partial_message_size_ > context_.parameters.local.max_message_size)
    throw_malformed("message size {} exceeds max_message_size {}", partial_message_size_,
                    context_.parameters.local.max_message_size);
  const std::uint64_t window = context_.parameters.local.window;
  const std::uint64_t consumed = context_.packets.get_returned_credit();
  if (partial_message_size_ <= window && used_credit_ - consumed <= window + context_.window_extension) return;
  const bool is_valid_overdraft = consumed > 0 && partial_message_size_ <= window &&
                                  used_credit_ - consumed <= window + partial_message_size_ &&
                                  (!ends_message || partial_message_size_ > get_overdraft_threshold(window));
  if (!is_valid_overdraft)
    throw failure(status::credit_overrun,
                  format_text("{}: {} unread bytes exceed receive_window {}", describe(status::credit_overrun),
                              used_credit_ - consumed, window));
}

void receiver::on(const frame::credit_request& /*frame*/) {
  is_credit_requested_ = true;
  return_credit();
}

void receiver::on(const frame::fin& /*frame*/) {
  if (end_status_ != status::ok || partial_message_size_ > 0 || !announced_.empty())
    throw_malformed("fin is repeated, or interrupts a message");
  end_status_ = status::eof;
  max_single_message_size_ = 0;
  context_.packets.report_now();
}

}  // namespace weft::detail::protocol
