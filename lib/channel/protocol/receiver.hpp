#pragma once

#include "base/short_copy.hpp"
#include "channel/protocol/eager_source.hpp"
#include "channel/protocol/pull.hpp"
#include "channel/protocol/session_context.hpp"
#include "memory/range_check.hpp"

namespace weft::detail::protocol {

/// The receiving half of a session. receiver.cpp handles receives and eager messages, and rendezvous_receiver.cpp
/// handles rendezvous messages.
///
/// Unread data is ordered: staged rendezvous messages, eager messages, then announced rendezvous messages. At most
/// one receive is ready at a time, and it takes its message only when its handler is about to run. That may be
/// as the message arrives, if no other handler is ready.
class receiver {
 public:
  enum class start_result : std::uint8_t { not_started, waiting, ready };

  receiver(session_context& context, result_source& owner) noexcept
      : context_(context), owner_(owner), is_stream_(context.parameters.kind == framing::bytes) {}

  /// Takes eager messages from `queues`, if the window fits them. They stay there until they are received.
  void attach_queue(std::shared_ptr<message_queues> queues) noexcept;
  /// Releases the queued messages that follow the latest packet.
  void on_sequence_received() noexcept {
    if (eager_.has_queue()) eager_.get_queue().set_received_sequence(context_.packets.get_received_sequence());
  }
  /// Returns whether a new message has been found. Throws `failure`.
  [[gnu::always_inline]] bool on_queued_message() {
    if (!eager_.has_queue() || !announced_.empty()) return false;
    if (!eager_.poll()) {
      eager_.get_queue().check_new_record();
      return false;
    }
    return waiting_.empty() || ready_receive_ || try_match_eager() || offer_queued_message();
  }

  /// `advance` must follow.
  void receive(receive_operation& op);
  /// Delivers the message to a ready receive.
  inline void take(receive_operation& op);

  /// Whether the next message is eager unless a packet announces one, receives may wait for it, and none is deferred.
  [[nodiscard]] bool is_steady() const noexcept {
    return announced_.empty() && !staged_message_ && can_receive_more() && !is_closed_ &&
           !context_.packets.is_suspended();
  }
  // The short paths of a steady receiver. Each returns false or zero if it does not apply, and otherwise needs no
  // `advance`.
  /// As `receive`, but the caller completes a receive that is `ready`.
  [[gnu::always_inline]] start_result try_start(receive_operation& op) noexcept {
    if (op.size == 0 && is_stream_) [[unlikely]] {
      return start_result::not_started;
    }
    if (!eager_.poll() || ready_receive_) {
      waiting_.append(op);
      return start_result::waiting;
    }
    if (!waiting_.empty() || !can_deliver(op, eager_.get_size())) return start_result::not_started;
    set_ready_receive(op);
    return start_result::ready;
  }
  /// As `on_queued_message` and `take`, if the next handler is that of a receive for the queue's new record. Returns
  /// that receive, which the caller completes, or null. `try_advance` must follow.
  [[gnu::always_inline]] receive_operation* try_deliver_new_record() {
    if (!has_immediate_receive() || !eager_.has_queue()) return nullptr;
    receive_operation& op = get_first_waiting();
    const std::size_t size = eager_.get_queue().try_read_new_record(op.buffers.front());
    if (size == 0) return nullptr;
    context_.packets.on_queued_message();
    return finish_immediate_receive(op, size);
  }
  /// As `take`. `try_advance` must follow.
  [[gnu::always_inline]] bool try_take(receive_operation& op) {
    if (&op != ready_receive_ || op.buffers.size() != 1) return false;
    const std::size_t size = try_deliver_contiguous(op.buffers.front());
    if (size == 0) return false;
    ready_receive_ = nullptr;
    op.source = nullptr;
    op.transferred = size;
    return true;
  }
  /// As `advance`, while no receive is ready.
  [[gnu::always_inline]] bool try_advance() { return waiting_.empty() || !eager_.poll() || try_match_eager(); }
  /// Moves the next message into `buffer` if no receive is pending, and returns its size.
  [[gnu::always_inline]] std::size_t try_receive(const segment& buffer) {
    return !ready_receive_ && waiting_.empty() && eager_.poll() ? try_deliver_contiguous(buffer) : 0;
  }

  /// The size of the next message, if it is eager and complete and no receive is pending. Not for a stream.
  [[nodiscard]] std::optional<std::size_t> get_immediate_size() noexcept {
    if (!waiting_.empty() || ready_receive_ || staged_message_) return std::nullopt;
    poll_queue();
    if (!has_eager() || eager_.is_inherited()) return std::nullopt;
    return eager_.get_size();
  }
  /// Copies the start of that message.
  void peek(segment prefix) const noexcept { eager_.peek(prefix); }
  [[nodiscard]] bool can_write(std::span<const segment> buffers, std::size_t size) const {
    return size < min_checked_size || context_.host.check_destination(buffers, size);
  }
  /// Moves the next eager message, which has `size` bytes, into `buffers`.
  [[gnu::always_inline]] void take_eager(std::span<const segment> buffers, std::size_t size) {
    eager_.read(buffers, size);
    finish_eager(size);
  }

  /// `op` is null if the operation has completed, which includes the ready receive.
  void cancel(operation_id id, const operation* op);
  void abandon(const operation& op);
  /// Cancels every pending receive as soon as its buffers are unreferenced.
  void cancel_all();
  /// Like `cancel_all`, and discards unread and later messages.
  void close();
  /// Once the unread messages are delivered, receives fail with `error`, or with `eof` if the peer has sent `fin`.
  void end(status error) noexcept;
  /// Receives no longer wait for new messages.
  void stop_waiting() noexcept { is_shut_down_ = true; }
  void trim_memory() noexcept { eager_.trim_memory(); }

  void advance() {
    if (!announced_.empty()) return advance_rendezvous();
    if (waiting_.empty() || ready_receive_) return;
    if (!eager_.poll() || !try_match_eager()) match_receives();
  }

  [[nodiscard]] bool has_rendezvous() const noexcept { return !announced_.empty(); }
  [[nodiscard]] bool has_waiting_receive() const noexcept { return !waiting_.empty(); }
  /// Whether `advance` has no work.
  [[nodiscard]] bool is_idle() const noexcept { return announced_.empty() && waiting_.empty(); }
  [[nodiscard]] std::size_t available() const noexcept { return staged_unread_.size() + eager_.count_unread_bytes(); }
  [[nodiscard]] bool has_seen_fin() const noexcept { return end_status_ == status::eof; }
  /// Whether an acknowledgement of a message, or a `rendezvous_done`, has yet to be sent.
  [[nodiscard]] bool has_pending_receipt() const noexcept {
    return context_.packets.get_reported_sequence() < last_message_packet_ ||
           context_.packets.get_posted_sequence() < last_done_packet_;
  }
  [[nodiscard]] bool is_pulling() const noexcept;
  /// Appends the rails that still reference a cancelled receive's buffers after its reclaim time.
  void collect_overdue_rails(time_point now, std::vector<rail_id>& rails);
  void process_finished_pulls();

  // For a steady receiver, and a packet that has one message and no other frame.
  /// Whether nothing is unread, and a message of `size` bytes fits the limits. The next three require it.
  [[nodiscard, gnu::always_inline]] bool can_accept_single_message(std::size_t size) const noexcept {
    return used_credit_ == context_.packets.get_returned_credit() && size <= max_single_message_size_;
  }
  /// Retains the message in its packet. `advance` must follow.
  [[gnu::always_inline]] void retain_single_message(packet& source_packet, const_segment message) noexcept {
    record_arrival(message.size());
    eager_.append_single_message(source_packet, message);
  }
  /// As `try_deliver_new_record`, for this message.
  [[gnu::always_inline]] receive_operation* try_deliver_single_message(const_segment message) {
    if (!has_immediate_receive()) return nullptr;
    receive_operation& op = get_first_waiting();
    if (message.size() > op.size) return nullptr;
    record_arrival(message.size());
    copy_short(op.buffers.front().data(), message);
    return finish_immediate_receive(op, message.size());
  }
  /// As `retain_single_message` and `advance`. Returns false if the first waiting receive does not take the message.
  [[gnu::always_inline]] bool try_match_single_message(packet& source_packet, const_segment message) {
    const bool is_awaited = !waiting_.empty();
    if (is_awaited && !can_deliver(get_first_waiting(), message.size())) return false;
    retain_single_message(source_packet, message);
    if (is_awaited) make_first_ready();
    return true;
  }
  /// Then offers the message to the host. Returns false if it is retained instead, and `advance` must follow.
  bool offer_single_message(packet& source_packet, const_segment message);

  // These throw `failure`. `source_packet` is null if the packet may not be retained.
  inline void on_bytes(packet* source_packet, const_segment bytes, bool ends_message);
  void on_pushed_bytes(packet* source_packet, const_segment bytes);
  void on(const frame::rendezvous_request& request);
  void on(const frame::rendezvous_push& announcement);
  void on(const frame::rendezvous_commit& commit);
  void on(const frame::rendezvous_cancel& cancellation);
  void on(const frame::rendezvous_abort& withdrawal);
  void on(const frame::key_reply& reply);
  void on(const frame::inline_data& response, const_segment bytes);
  void on(const frame::credit_request& request);
  void on(const frame::fin& request);

 private:
  using receive_mode = receive_operation::receive_mode;

  /// Messages are claimed in order. One that is not claimed early is claimed only when it has been read, and can be
  /// delivered or staged as soon as it is committed. A pushed one is claimed when it is next and a receive waits, and
  /// its last byte commits it.
  enum class claim_state : std::uint8_t { none, sent, committed };

  struct push_state {
    unread_queue unclaimed_bytes;
    std::uint64_t received_size = 0;
  };

  /// An announced rendezvous message. It is pulled or pushed into its receive's buffers, or else into `staging_buffer`.
  struct rendezvous : node_allocated {
    explicit rendezvous(const frame::rendezvous_request& request) noexcept : request(request) {}

    /// Whether the message is claimed, and its bytes cannot be transferred again.
    [[nodiscard]] bool has_late_claim() const noexcept {
      return claim != claim_state::none && (push || !is_claimed_early(request.size));
    }

    [[nodiscard]] bool can_be_delivered() const noexcept {
      return claim == claim_state::committed && (has_late_claim() || (!is_stopping && active_pull->is_finished()));
    }

    frame::rendezvous_request request;
    claim_state claim = claim_state::none;
    std::unique_ptr<pull> active_pull;
    std::optional<push_state> push;
    receive_operation* destination = nullptr;  // Stays in `waiting_` during the pull, to keep its position.
    message_bytes staging_buffer;
    segment staging_view;
    bool was_pulled = false;       // Whether a pull has ever started, or the push is claimed.
    bool is_stopping = false;      // Whether `active_pull` is being aborted.
    bool is_withdrawn = false;     // By the sender, or by the end of the connection.
    bool was_interrupted = false;  // A receive was cancelled during the pull, so the next pull uses `staging_buffer`.
    bool is_cancelling = false;    // Whether the cancellation of `destination` is pending.
    bool is_forced = false;        // Its send has succeeded, or will soon, so it is pulled even without a receive.
    time_point reclaim_time = never;
  };

  /// Returns null if out of memory. Pages are committed only when they are written.
  static message_bytes allocate_buffer(std::size_t size) noexcept;

  /// No queued message can follow an announced one, and `finish_eager` finds those that precede it.
  [[gnu::always_inline]] void poll_queue() noexcept {
    if (announced_.empty()) eager_.poll();
  }
  [[nodiscard, gnu::always_inline]] bool has_eager() const noexcept { return eager_.has_message(); }
  [[nodiscard]] receive_operation& get_first_waiting() const noexcept {
    return static_cast<receive_operation&>(waiting_.first());
  }
  /// Whether `op` does not fail on a message of `size` bytes.
  [[nodiscard]] bool can_hold(const receive_operation& op, std::size_t size) const noexcept {
    return size <= op.size || is_stream_ || op.mode != receive_mode::fill_buffers;
  }
  /// Whether `op` takes such a message. False for an empty message and a buffer, which is left to `match_receives`.
  [[nodiscard, gnu::always_inline]] bool can_deliver(const receive_operation& op, std::size_t size) const noexcept {
    return is_nonzero_up_to(size, op.size) || is_stream_ || op.mode == receive_mode::owned_message;
  }
  [[nodiscard]] bool can_receive_more() const noexcept { return end_status_ == status::ok && !is_shut_down_; }
  [[nodiscard]] std::size_t get_next_size() const noexcept;

  [[gnu::always_inline]] void set_ready_receive(receive_operation& op) noexcept {
    WEFT_ASSERT(!ready_receive_);
    ready_receive_ = &op;
    if (!op.needs_dispatch) op.source = &owner_;
  }
  [[gnu::always_inline]] void make_first_ready() {
    receive_operation& op = get_first_waiting();
    list<operation>::erase(op);
    set_ready_receive(op);
    context_.complete_unlinked(op, status::ok);
  }
  /// Whether a receive with one buffer waits, and nothing could cancel it between its completion and its handler.
  [[nodiscard, gnu::always_inline]] bool has_immediate_receive() const noexcept {
    if (!*context_.is_next_handler_immediate || waiting_.empty()) return false;
    const receive_operation& op = get_first_waiting();
    return op.finish && !op.needs_dispatch && op.buffers.size() == 1;
  }
  [[gnu::always_inline]] receive_operation* finish_immediate_receive(receive_operation& op, std::size_t size) {
    list<operation>::erase(op);
    op.transferred = size;
    record_consumption(size);
    return &op;
  }
  /// The common case of `match_receives`. Requires an eager message and a waiting receive, and no ready one.
  [[gnu::always_inline]] bool try_match_eager() {
    if (staged_message_ || !can_deliver(get_first_waiting(), eager_.get_size())) return false;
    make_first_ready();
    return true;
  }
  [[gnu::always_inline]] std::size_t try_deliver_contiguous(const segment& buffer) {
    static_assert(min_long_copy_size < min_checked_size);
    const std::size_t size = eager_.try_read_contiguous(buffer);
    if (size > 0) [[likely]] {
      record_delivery(size);
    }
    return size;
  }
  [[gnu::always_inline]] void finish_eager(std::size_t size) {
    if (!announced_.empty()) eager_.poll();
    record_delivery(size);
  }
  [[gnu::always_inline]] void record_arrival(std::size_t size) noexcept {
    used_credit_ += std::max<std::size_t>(size, min_cost_);
    last_message_packet_ = context_.packets.get_received_sequence();
  }

  void match_receives();
  [[gnu::noinline]] bool offer_queued_message();
  inline bool try_offer(const_segment message);
  void cancel_ready_receive();
  void take_rendezvous(receive_operation& op);
  void take_staged(receive_operation& op);
  void take_queued_bytes(receive_operation& op);
  void take_as_message(receive_operation& op, std::size_t size);
  [[gnu::always_inline]] void record_delivery(std::size_t size) {
    if (eager_.has_queue()) context_.packets.on_queued_message();
    record_consumption(size);
  }
  inline void record_consumption(std::size_t size);
  void return_credit();
  void check_eager_limits(bool ends_message) const;
  void check_not_ended() const;

  void advance_rendezvous();
  void send_claim(rendezvous& message);
  void claim_push(rendezvous& message, std::span<const segment> buffers);
  [[nodiscard]] rendezvous* find_incomplete_push() const noexcept;
  void send_early_claims();
  bool process_claimed(rendezvous& message);
  void stage_claimed(rendezvous& message);
  void stage_message(rendezvous& message);
  bool assign_pulls();
  bool start_pull(rendezvous& message, receive_operation* reader);
  void stop_pull(rendezvous& message, status error) noexcept;
  void end_pull(rendezvous& message);
  void withdraw_message(rendezvous& message, status error) noexcept;
  void cancel_destination(rendezvous& message);
  void finish_rendezvous(std::size_t index, bool is_delivered);

  session_context& context_;
  result_source& owner_;
  const bool is_stream_;
  const std::uint32_t min_cost_ = is_stream_ ? 0 : static_cast<std::uint32_t>(get_credit_cost(0));
  const std::uint64_t report_threshold_ = context_.parameters.local.window / 4;  // Of unreported credit.
  // Zero on shared memory and after `fin` or a local close, which disables the fast path.
  std::uint64_t max_single_message_size_ =
      std::min(context_.parameters.local.window, context_.parameters.local.max_message_size);
  list<operation> waiting_;
  receive_operation* ready_receive_ = nullptr;

  message_bytes staged_message_;
  segment staged_unread_;
  ring_buffer<message_bytes> staged_backlog_;  // Forced messages that follow `staged_message_`.

  eager_source eager_{is_stream_};
  std::size_t partial_message_size_ = 0;  // Bytes received of a message whose last part is outstanding.
  std::uint64_t used_credit_ = 0;
  std::uint64_t last_message_packet_ = 0;
  std::uint64_t last_done_packet_ = 0;
  bool is_credit_requested_ = false;
  bool is_shared_memory_ = false;

  std::vector<std::unique_ptr<rendezvous>> announced_;
  std::uint64_t key_request_count_ = 0;

  status end_status_ = status::ok;
  bool is_shut_down_ = false;
  bool is_closed_ = false;
  bool is_connected_ = true;
};

[[gnu::always_inline]] inline void receiver::on_bytes(packet* source_packet, const_segment bytes, bool ends_message) {
  packetiser& packets = context_.packets;
  const bool begins_message = !is_stream_ && partial_message_size_ == 0;
  used_credit_ += bytes.size();
  if (!is_stream_) {
    partial_message_size_ += bytes.size();
    if (ends_message) used_credit_ += get_credit_cost(partial_message_size_) - partial_message_size_;
  }
  const negotiated_parameters::side_parameters& limits = context_.parameters.local;
  if (end_status_ != status::ok || !announced_.empty() || eager_.has_queue() ||
      partial_message_size_ > limits.max_message_size || used_credit_ - packets.get_returned_credit() > limits.window) {
    check_eager_limits(ends_message);
  }
  const std::size_t size = ends_message ? std::exchange(partial_message_size_, 0) : 0;
  if (is_closed_) return;
  if (is_shared_memory_) packets.get_stats().bytes_copied += bytes.size();  // From the ring into the packet.
  if (!bytes.empty() || (begins_message && ends_message)) {
    if (eager_.append(source_packet, bytes, begins_message)) packets.get_stats().bytes_copied += bytes.size();
  }
  if (ends_message && !is_stream_) eager_.end_message(size);
  last_message_packet_ = packets.get_received_sequence();
  packets.report_soon();
}

[[gnu::always_inline]] inline void receiver::take(receive_operation& op) {
  if (&op != ready_receive_) return;
  ready_receive_ = nullptr;
  op.source = nullptr;
  if (staged_message_ || !has_eager()) return take_rendezvous(op);
  if (eager_.is_inherited()) return void(op.result = status::connection_reset);
  if (is_stream_ && eager_.has_queue()) return take_queued_bytes(op);
  if (op.mode == receive_mode::owned_message) return take_as_message(op, eager_.get_size());

  const std::size_t size = std::min(eager_.get_size(), op.size);
  if (!can_write(op.buffers, size)) return void(op.result = status::bad_address);
  op.transferred = size;
  take_eager(op.buffers, size);
}

[[gnu::always_inline]] inline void receiver::record_consumption(std::size_t size) {
  packetiser& packets = context_.packets;
  traffic_stats& counts = packets.get_stats();
  ++counts.messages_received;
  counts.bytes_received += size;
  counts.bytes_copied += size;
  packets.return_credit(std::max<std::size_t>(size, min_cost_));
  if (is_credit_requested_ || packets.get_unreported_credit() >= report_threshold_) [[unlikely]] {
    return_credit();
  }
}

}  // namespace weft::detail::protocol
