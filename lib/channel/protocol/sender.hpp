#pragma once

#include "channel/protocol/rendezvous_sender.hpp"
#include "transport/message_queue.hpp"

namespace weft::detail::protocol {

/// The sending half of a session.
///
/// An eager message, which fits the peer's window, is copied into packets or a shared-memory queue when credit is
/// available. A larger message uses rendezvous. Several rendezvous messages may be in flight, but an eager message
/// waits for all earlier ones; otherwise it could be delivered although they failed.
class sender {
 public:
  explicit sender(session_context& context) noexcept;

  /// Writes eager messages to the queue of `transport`, if the peer's window fits it.
  void attach_queue(rail& transport, message_queues& queues) noexcept;

  /// Sends a message if no other is pending and the peer's window has space. Otherwise returns false.
  [[gnu::always_inline]] bool try_send(std::span<const segment> buffers, std::size_t size) {
    const std::uint64_t cost = std::max(size, min_cost_);
    return has_credit(cost) && waiting_.empty() && rendezvous_.empty() && write_eager(buffers, size, cost);
  }
  void enqueue_send(transfer& op);

  /// Sends `fin` after the pending sends. `op`, if not null, completes when the peer has acknowledged it.
  void shutdown(operation* op);

  /// Cancels every pending operation as soon as its buffers are unreferenced.
  void cancel_all(status error);
  /// Like `cancel_all`, and rejects later sends. `fin` is still sent.
  void stop(status error);
  /// Completes all operations. The peer must no longer be able to receive or read from this side.
  void end(status error);

  [[nodiscard]] bool is_idle() const noexcept { return waiting_.empty() && !is_shutting_down_; }
  void advance();

  [[nodiscard]] bool has_queue() const noexcept { return queues_ != nullptr; }
  /// Whether no send or shutdown is pending, and on shared memory every short message may use the queue.
  [[nodiscard]] bool is_steady() const noexcept {
    return is_idle() && rendezvous_.empty() && (queues_ ? max_immediate_size_ >= min_long_copy_size : !queue_rail_);
  }
  /// As `try_send` in a steady session, if one copy into the queue or into a packet sends the message.
  [[gnu::always_inline]] bool try_send_steady(const_segment message) {
    if (!queues_) return try_write_packet(message);
    message_writer& queue = queues_->outgoing;
    if (is_queue_inherited() || !queue.can_write_contiguous(message.size())) return false;
    const std::uint64_t cost = std::max(message.size(), min_cost_);
    if (!fits_window(cost)) return false;
    record_send(message.size(), cost);
    if (queue.write_contiguous(message, context_.packets.get_written_sequence())) queue_rail_->notify_queued_message();
    return true;
  }
  [[nodiscard]] std::uint64_t get_used_credit() const noexcept { return used_credit_; }

  /// Whether a completed send is still unacknowledged.
  [[nodiscard]] bool is_delivering() const noexcept {
    return context_.packets.get_acknowledged_sequence() < last_message_packet_ || rendezvous_.has_unread_copies() ||
           has_undelivered_queue_;
  }
  [[nodiscard]] rendezvous_sender& get_rendezvous() noexcept { return rendezvous_; }
  [[nodiscard]] const rendezvous_sender& get_rendezvous() const noexcept { return rendezvous_; }

  /// These throw `failure`.
  void on(const frame::rendezvous_claim& claim) {
    if (rendezvous_.on(claim)) last_message_packet_ = context_.packets.get_written_sequence();
  }
  void check_credit() const {
    if (context_.packets.get_peer_returned_credit() > used_credit_)
      throw_malformed("returned credit {} exceeds used credit {}", context_.packets.get_peer_returned_credit(),
                      used_credit_);
  }

 private:
  [[nodiscard, gnu::always_inline]] bool is_queue_inherited() const noexcept { return queues_->stamp.is_inherited(); }
  /// Returns false without credit, or if the message needs a new packet that cannot be sent at once.
  [[gnu::always_inline]] bool try_write_packet(const_segment message) {
    const std::uint64_t cost = std::max(message.size(), min_cost_);
    if (!has_credit(cost)) return false;
    packetiser& packets = context_.packets;
    packet* const reserved = packets.has_open_packet() ? nullptr : packets.try_reserve_message(message.size());
    if (!reserved && !packets.try_append_message(message)) return false;
    last_message_packet_ = packets.get_written_sequence();
    record_send(message.size(), cost);
    if (reserved) packets.commit_message(*reserved, message);
    return true;
  }
  [[gnu::always_inline]] void record_send(std::size_t size, std::uint64_t cost) noexcept {
    used_credit_ += cost;
    traffic_stats& counts = context_.packets.get_stats();
    ++counts.messages_sent;
    counts.bytes_sent += size;
    counts.bytes_copied += size;
  }
  /// Returns false if too much is queued.
  [[gnu::always_inline]] bool write_eager(std::span<const segment> buffers, std::size_t size, std::uint64_t cost) {
    packetiser& packets = context_.packets;
    if (queues_) {
      if (is_queue_inherited() || !queues_->outgoing.try_write(buffers, size, packets.get_written_sequence()))
        return false;
      if (!queues_->outgoing.is_group_open()) queue_rail_->notify_queued_message();
    } else {
      if (packets.is_congested()) return false;
      packets.write_message(buffers, size);
      if (queue_rail_) packets.get_stats().bytes_copied += size;  // From the packet into the ring.
      last_message_packet_ = packets.get_written_sequence();
    }
    record_send(size, cost);
    return true;
  }

  [[nodiscard, gnu::always_inline]] bool has_credit(std::uint64_t cost) const noexcept {
    return is_nonzero_up_to(cost, max_immediate_size_) && fits_window(cost);
  }
  [[nodiscard, gnu::always_inline]] bool fits_window(std::uint64_t cost) const noexcept {
    return used_credit_ + cost - context_.packets.get_peer_returned_credit() <= context_.parameters.peer.window;
  }

  bool try_rendezvous(transfer& op);
  bool try_finish_push();
  bool try_eager(transfer& op);
  /// Sends up to `max_size` bytes if at least `min_credit` is available.
  bool try_eager(transfer& op, std::uint64_t min_credit, std::size_t max_size);
  void wait_for_credit(const transfer& op, std::uint64_t min_credit);
  void reject_new_sends(status error) noexcept;

  session_context& context_;
  list<operation> waiting_;
  list<operation> shutdowns_;
  rendezvous_sender rendezvous_{context_};
  message_queues* queues_ = nullptr;
  rail* queue_rail_ = nullptr;

  std::size_t max_immediate_size_;  // Zero once sends are rejected, which disables the fast path.
  const std::size_t min_cost_;
  std::uint64_t used_credit_ = 0;
  std::uint64_t last_message_packet_ = 0;
  std::optional<std::uint64_t> fin_packet_;
  std::optional<std::uint64_t> credit_at_stall_;  // The peer's returned credit at the last stall.
  time_point credit_request_time_ = never;
  const operation* stalled_send_ = nullptr;
  status rejection_ = status::ok;
  bool is_shutting_down_ = false;
  bool has_undelivered_queue_ = false;  // Whether sending ended with messages left in the shared-memory queue.
};

}  // namespace weft::detail::protocol
