#include "channel/protocol/sender.hpp"

#include "base/text.hpp"
#include "memory/range_check.hpp"

namespace weft::detail::protocol {
namespace {

constexpr duration credit_request_delay = std::chrono::milliseconds(1);
// A reader with a smaller buffer must stage a stream's whole rendezvous.
constexpr std::uint64_t max_stream_rendezvous_size = std::uint64_t{4} << 20U;

}  // namespace

sender::sender(session_context& context) noexcept
    : context_(context),
      max_immediate_size_(std::min(context.parameters.peer.window, context.parameters.peer.max_message_size)),
      min_cost_(context.parameters.kind == framing::messages ? get_credit_cost(0) : 0) {}

void sender::attach_queue(rail& transport, message_queues& queues) noexcept {
  queue_rail_ = &transport;
  if (context_.parameters.peer.window <= queue_memory::max_window) queues_ = &queues;
}

void sender::enqueue_send(transfer& op) {
  const negotiated_parameters& parameters = context_.parameters;
  if (parameters.kind == framing::bytes && op.size == 0) return context_.complete(op, status::ok);
  if (rejection_ != status::ok) return context_.complete(op, rejection_);
  if (parameters.kind == framing::messages && op.size > parameters.peer.max_message_size) {
    context_.host.set_error_text(format_text("a message of {} exceeds the peer's max_message_size of {}",
                                             format_byte_count(op.size),
                                             format_byte_count(parameters.peer.max_message_size)));
    return context_.complete(op, status::message_size);
  }
  waiting_.push_back(op);
  advance();
}

void sender::reject_new_sends(status error) noexcept {
  rejection_ = error;
  max_immediate_size_ = 0;
}

void sender::shutdown(operation* op) {
  if (rejection_ == status::ok) reject_new_sends(status::broken_pipe);
  is_shutting_down_ = true;
  if (op) shutdowns_.push_back(*op);
}

void sender::advance() {
  while (!waiting_.empty()) {
    auto& op = static_cast<transfer&>(*waiting_.front());
    if (!(op.size <= context_.parameters.peer.window ? try_eager(op) : try_rendezvous(op))) return;
  }
  if (!is_shutting_down_ || !rendezvous_.empty()) return;
  if (!fin_packet_) {
    context_.packets.write(frame::fin{});
    fin_packet_ = context_.packets.get_written_sequence();
  }
  if (context_.packets.get_acknowledged_sequence() < *fin_packet_) return;
  context_.complete_all(shutdowns_, status::ok);
  is_shutting_down_ = false;
}

bool sender::try_rendezvous(transfer& op) {
  if (op.is_in_progress) return try_finish_push();
  if (!rendezvous_.has_capacity()) return false;
  const negotiated_parameters::side_parameters& peer = context_.parameters.peer;
  if (context_.parameters.kind == framing::messages && rendezvous_.should_push(op)) {
    stalled_send_ = nullptr;
    const std::uint64_t unread = used_credit_ - context_.packets.get_peer_returned_credit();
    rendezvous_.start_push(op, peer.window - std::min(unread, peer.window));
    return try_finish_push();
  }
  std::uint64_t size = op.size;
  if (context_.parameters.kind == framing::bytes) {
    // The peer reads one half of the window while the other is written.
    if (rendezvous_.should_split_write(op)) return try_eager(op, peer.window / 8, peer.window / 2);
    size = std::min({size, peer.max_message_size, max_stream_rendezvous_size});
    if (size <= peer.window) return try_eager(op);
    // As on a socket, a write progresses without a reader while nothing is unread.
    if (used_credit_ == context_.packets.get_peer_returned_credit())
      return try_eager(op, 1, context_.packets.get_max_payload());
  }
  stalled_send_ = nullptr;
  // The peer decides when the buffers are read, so even a short message needs a check.
  if (op.size < min_checked_size && context_.host.has_memory_fault(op.buffers, false)) {
    context_.complete(op, status::bad_address);
  } else {
    rendezvous_.start(op, size);
  }
  return true;
}

bool sender::try_finish_push() {
  if (!rendezvous_.push_data()) return false;
  last_message_packet_ = context_.packets.get_written_sequence();
  return true;
}

bool sender::try_eager(transfer& op) {
  const bool is_message = context_.parameters.kind == framing::messages;
  return try_eager(
      op, is_message ? get_credit_cost(op.size) : std::min<std::size_t>(op.size, context_.parameters.peer.window / 8),
      op.size);
}

// The peer returns credit in large steps unless it gets a `credit_request`. That frame costs a packet, so it is delayed
// if a regular credit report may suffice.
void sender::wait_for_credit(const transfer& op, std::uint64_t min_credit) {
  packetiser& packets = context_.packets;
  if (std::exchange(stalled_send_, &op) != &op) ++packets.get_stats().credit_stalls;
  if (std::exchange(credit_at_stall_, packets.get_peer_returned_credit()) != packets.get_peer_returned_credit()) {
    const bool is_report_expected = min_credit <= context_.parameters.peer.window / 4 * 3;
    credit_request_time_ = context_.time.now() + (is_report_expected ? credit_request_delay : duration::zero());
  }
  if (credit_request_time_ == never || !context_.time.has_passed(credit_request_time_, context_.time.now())) return;
  credit_request_time_ = never;
  packets.write(frame::credit_request{});
}

bool sender::try_eager(transfer& op, std::uint64_t min_credit, std::size_t max_size) {
  if (!rendezvous_.empty()) return false;
  const packetiser& packets = context_.packets;
  const bool is_message = context_.parameters.kind == framing::messages;
  const std::uint64_t window = context_.parameters.peer.window;
  const std::uint64_t unread = used_credit_ - packets.get_peer_returned_credit();
  if (unread + min_credit > window + context_.window_extension) {
    const bool may_overdraw =
        is_message && min_credit > get_overdraft_threshold(window) && packets.get_peer_returned_credit() > 0;
    if (!may_overdraw || unread > window) {
      wait_for_credit(op, may_overdraw ? 0 : min_credit);
      return false;
    }
  }

  const std::size_t size = is_message ? op.size : std::min<std::uint64_t>({max_size, op.size, window - unread});
  if (op.size >= min_checked_size && context_.host.is_truncated(op.buffers, {}, size)) {
    stalled_send_ = nullptr;
    context_.complete(op, status::bad_address);
    return true;
  }
  if (!write_eager(op.buffers, size, std::max(size, min_cost_))) {
    // A stream's short writes can fill the queue before the window. The peer's next credit report shows its progress.
    if (queues_) wait_for_credit(op, min_credit);
    return false;
  }
  stalled_send_ = nullptr;
  op.transferred = size;
  context_.complete(op, status::ok);
  return true;
}

void sender::cancel_all(status error) {
  rendezvous_.cancel_all(error);
  context_.complete_all(waiting_, error);
  context_.complete_all(shutdowns_, error);
}

void sender::stop(status error) {
  cancel_all(error);
  reject_new_sends(error);
  is_shutting_down_ = true;
}

void sender::end(status error) {
  // A peer empties its queue when it closes, so any message that is left has come too late.
  if (const message_queues* queues = std::exchange(queues_, nullptr); queues && !queues->outgoing.is_drained())
    has_undelivered_queue_ = true;
  // A shutdown succeeds if the peer acknowledged every message before it closed.
  const bool is_all_delivered =
      error == status::broken_pipe && rendezvous_.empty() && waiting_.empty() && !is_delivering();
  if (is_all_delivered) context_.complete_all(shutdowns_, status::ok);
  rendezvous_.end(error);
  cancel_all(error);
  reject_new_sends(error);
  is_shutting_down_ = false;
}

}  // namespace weft::detail::protocol
