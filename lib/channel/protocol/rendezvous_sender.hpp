#pragma once

#include <weft/detail/node_allocator.hpp>

#include "base/node_allocated.hpp"
#include "channel/protocol/session_context.hpp"

namespace weft::detail::protocol {

/// The rendezvous messages that a session has announced. The peer reads each from the caller's buffers, and then sends
/// `rendezvous_done`.
///
/// A send's result must state whether its message is delivered, even if it is cancelled while the peer is silent. So
/// this side decides: the receiver claims each message, and delivers it only after this side has committed it. An early
/// claim (`is_claimed_early`) overlaps the pull, and so adds no latency. If the send is cancelled after that, it
/// succeeds, and the peer reads the rest from a private copy.
///
/// On a socket, the round trips of a read take as long as hundreds of KiB. So a message may instead be pushed, in
/// frames: as far as the window allows at once, and the rest after its claim. Its last byte commits it.
class rendezvous_sender {
 public:
  explicit rendezvous_sender(session_context& context) noexcept : context_(context) {}

  /// Whether nothing delays an eager message, `fin` or `bye`.
  [[nodiscard]] bool empty() const noexcept { return is_empty_; }
  [[nodiscard]] bool has_capacity() const noexcept { return messages_.size() < max_message_count_; }
  /// While paused, it is neither empty nor has capacity, so that no message can start.
  void set_paused(bool is_paused) noexcept {
    max_message_count_ = is_paused ? 0 : static_cast<std::uint8_t>(get_max_rendezvous(context_.parameters.kind));
    update_is_empty();
  }
  /// Whether a send has succeeded whose private copy the peer has not read.
  [[nodiscard]] bool has_unread_copies() const noexcept { return unread_copy_count_ > 0; }

  /// Appends the rails on which a cancelled message is still exposed after its reclaim time.
  void collect_overdue_rails(time_point now, std::vector<rail_id>& rails);
  /// Completes the cancelled sends that are no longer exposed on any rail.
  void finish_released();

  /// Announces the first `size` bytes of the buffers.
  void start(transfer& op, std::uint64_t size);
  /// Whether a message is best pushed, and whether a stream's write is best sent in eager parts.
  [[nodiscard]] bool should_push(const transfer& op);
  [[nodiscard]] bool should_split_write(const transfer& op);
  /// Announces `op`, which stays in its queue until it completes, so that it delays later sends. Up to `free_credit`
  /// bytes may precede the claim.
  void start_push(transfer& op, std::uint64_t free_credit);
  /// Continues the pushed message. Returns whether its send has succeeded.
  bool push_data();

  /// These complete operations as soon as their buffers are unreferenced.
  void cancel(const operation& op);
  void cancel_all(status error);
  /// Completes all sends. The peer must no longer be able to read from this side.
  void end(status error);

  // These throw `failure`.
  void on(const frame::key_request& request);
  void on(const frame::key_release& release);
  void on(const frame::rail_bytes& rail_count);
  void on(const frame::rendezvous_done& outcome);
  /// Returns whether the send has completed with success.
  bool on(const frame::rendezvous_claim& claim);
  void on_rail_lost(rail_id id);

 private:
  /// Memory that the peer may read on a rail.
  struct exposure {
    rail_id rail;
    std::optional<key_request_id> request;  // Nullopt for a whole-message or cached registration.
    registered_memory memory;
  };

  struct push_state {
    std::uint64_t size_limit;  // The message's size, once it is claimed.
    std::uint64_t written_size = 0;
  };

  struct message : node_allocated {
    message(transfer& op, rendezvous_id id, std::uint64_t size) noexcept
        : op(&op), id(id), size(size), buffers(op.buffers) {}

    [[nodiscard]] bool may_be_dropped() const noexcept {
      return cancel_status != status::ok && (!is_committed || buffers.empty());
    }

    transfer* op;  // Null once it has succeeded. Later messages still wait for `rendezvous_done`.
    rendezvous_id id;
    std::uint64_t size;
    std::span<const segment> buffers;  // Those of `op`, or `private_view`, or empty after a late commit or an abort.
    message_bytes private_copy;
    segment private_view;
    buffer_cursor cursor;
    std::optional<push_state> push;
    std::uint64_t copied_bytes = 0;
    bool is_copied_by_rail = false;
    bool is_committed = false;
    status cancel_status = status::ok;
    time_point reclaim_time = never;
    std::vector<exposure, node_allocator<exposure>> exposures;
  };

  void update_is_empty() noexcept { is_empty_ = messages_.empty() && max_message_count_ > 0; }
  /// Whether the main rail sends `op` without a copy, and has a short round trip.
  [[nodiscard]] bool has_fast_main_rail(const transfer& op);
  message& add_message(transfer& op, std::uint64_t size);
  [[nodiscard]] message* find(rendezvous_id id) const noexcept;
  [[nodiscard]] bool may_be_claimed(const message& entry) const noexcept;
  const registered_memory* expose_slice(message& entry, const rail_state& state, segment slice, segment buffer);
  void cancel(message& entry, status error);
  void begin_cancel(message& entry, status error);
  void fail_if_unreadable(message& entry);
  void fail_unreadable(message& entry);
  void complete_from_copy(message& entry);
  void complete_committed(message& entry);
  void record_stats(const message& entry);
  void finish_message(message& entry, status result);

  session_context& context_;
  std::vector<std::unique_ptr<message>> messages_;
  std::size_t unread_copy_count_ = 0;
  std::uint64_t announced_count_ = 0;
  std::uint64_t max_announced_size_ = 0;
  std::vector<frame::rail_bytes> rail_byte_counts_;  // Of the next message to be done or claimed.
  bool was_last_delivered_ = false;
  bool has_short_round_trip_ = false;
  bool is_empty_ = true;
  std::uint8_t max_message_count_ = static_cast<std::uint8_t>(get_max_rendezvous(context_.parameters.kind));
};

}  // namespace weft::detail::protocol
