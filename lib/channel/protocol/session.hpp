#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "channel/protocol/hello.hpp"
#include "channel/protocol/initiator.hpp"
#include "channel/protocol/notification_receiver.hpp"
#include "channel/protocol/receiver.hpp"
#include "channel/protocol/sender.hpp"
#include "channel/protocol/session_context.hpp"
#include "channel/protocol/target.hpp"

namespace weft::detail::protocol {

/// Derives the session's parameters from the two hellos.
negotiated_parameters negotiate(const hello& local, const hello& peer, std::size_t packet_size, bool is_multi_rail,
                                duration linger);

/// One end of a channel, from its first rail until it ends. It does no I/O and reads no clock: all events and effects
/// pass through its `session_host`. Every operation is completed exactly once, through `session_host::complete`.
class session final : private rail::observer, private result_source {
 public:
  session(session_host& host, const negotiated_parameters& parameters) : context_(host, parameters) {}

  // Application operations.
  void send(transfer& op);
  /// Sends a message if that needs no wait. Otherwise returns false.
  bool try_send(std::span<const segment> buffers, std::size_t size);
  /// The size of the next message, if a receive could take it at once.
  [[nodiscard]] std::optional<std::size_t> get_immediate_size() noexcept { return receiver_.get_immediate_size(); }
  /// Copies the start of that message, which must be at least as long as `prefix`.
  void peek(segment prefix) const noexcept { receiver_.peek(prefix); }
  /// Takes that message, unless `buffers` cannot be written.
  bool try_receive(std::span<const segment> buffers, std::size_t size);
  [[gnu::always_inline]] void receive(receive_operation& op) {
    const receiver::start_result result = try_start_receive(op);
    if (result == receiver::start_result::ready) context_.complete_unlinked(op, status::ok);
    if (result == receiver::start_result::not_started) start_receive(op);
  }
  /// The common case of `receive`. The caller completes a receive that is `ready`.
  [[gnu::always_inline]] receiver::start_result try_start_receive(receive_operation& op) noexcept {
    return is_receiver_steady() ? receiver_.try_start(op) : receiver::start_result::not_started;
  }
  void take_result(operation& op) override;
  /// The common cases of `try_send` and `try_receive`, for one buffer that needs no range check. They return false or
  /// zero if they do not apply.
  [[gnu::always_inline]] bool try_send_contiguous(const_segment message) noexcept {
    // Only a rail that already has the message can throw.
    try {
      return is_steady() && sender_.try_send_steady(message);
    } catch (const std::bad_alloc&) {
      fail_out_of_memory();
      return true;
    }
  }
  [[gnu::always_inline]] std::size_t try_receive_contiguous(const segment& buffer) {
    const std::size_t size = is_receiver_steady() ? receiver_.try_receive(buffer) : 0;
    if (size > 0 && context_.packets.is_report_due()) advance_guarded();
    return size;
  }
  void abandon(operation& op) noexcept override;
  void access(remote_transfer& op);
  void revoke(grant_id grant);
  /// Withdraws a grant immediately, even during its revocation. `session_host::on_revoked` is not called.
  void drop(grant_id grant);
  /// See `session_host::request_notification_space`.
  void on_notification_space(grant_id grant);
  /// `op` may be null.
  void shutdown(operation* op);
  void shutdown_receiving();
  /// `op` is null if the operation has completed.
  void cancel(operation_id id, operation* op);
  void cancel_all();
  void cancel_accesses();
  /// Aborts pending operations, and ends the session when the peer has acknowledged all data or `linger` expires.
  void close();
  /// Ends the session immediately with `cause`.
  void fail(status cause, const std::string& text) { end(cause, text); }
  /// Sends another local address to the peer.
  void advertise_address(std::string_view address);
  /// Lets eager messages exceed the window by `size` bytes in total, and gives later rails an overflow queue. Both ends
  /// must call it with the same value.
  void extend_window(std::uint64_t size) noexcept { context_.window_extension = size; }
  /// Lets the queued packets reach a peer that has stopped posting receives, even if this event loop stops first.
  void post_to_overflow() {
    run_and_advance([&] { context_.packets.post_to_overflow(); });
  }

  // For a higher protocol that carries keys itself, which saves the lookup and the revocation.
  /// Returns the grant's key on the bulk rail, if that is open, and records that the peer holds it.
  std::optional<frame::key> export_key(grant_id grant) { return target_.issue_key(grant); }
  /// The peer has released the grant.
  void release_exported_key(grant_id grant) noexcept { target_.on(frame::grant_release{grant}); }
  void adopt_key(const frame::key& key) { initiator_.adopt_key(key); }
  void adopt_unregistered_grant(grant_id grant) { initiator_.adopt_unregistered_grant(grant); }
  void forget_key(grant_id grant) noexcept { initiator_.forget_key(grant); }
  void exclude_from_priority(std::size_t size) noexcept { context_.chunks.exclude_from_priority(size); }

  // For the `device_transport`.
  [[nodiscard]] session_context& get_context() noexcept { return context_; }
  /// Calls `action`, which may write frames and finish jobs, and then makes progress.
  void run_device_action(auto action) { run_and_advance(action); }
  /// While the peer's copy for a cancelled put may still write, later puts and messages wait.
  void set_device_fence(bool is_set) noexcept {
    context_.chunks.set_device_fence(is_set);
    sender_.get_rendezvous().set_paused(is_set);
    is_steady_ = false;
  }
  void on_device_copies_ended();

  /// The host time from which the peer may have timed out this side, unless the timer has run by then.
  [[nodiscard]] time_point get_heartbeat_deadline() const noexcept {
    const duration timeout = context_.parameters.peer.peer_timeout;
    return timeout == duration::zero() ? never : context_.time.get_overdue_time(timeout / 2);
  }

  /// Each path has at most one main rail and one bulk rail. `transport` must stay valid until
  /// `session_host::on_rail_closed`. `peer_receive_count` is from the peer's hello on this rail.
  void attach(rail_id id, rail& transport, std::uint8_t peer_receive_count);
  /// Closes rail `id`, if it is attached.
  void drop_rail(rail_id id, status cause);
  void on_bulk_failed(std::size_t path, const failure& cause);

  void on_timer();

  [[nodiscard]] const negotiated_parameters& get_parameters() const noexcept { return context_.parameters; }
  [[nodiscard]] const packetiser& get_packets() const noexcept { return context_.packets; }
  /// Whether a completed send, or the notification of a completed put, is still unacknowledged.
  [[nodiscard]] bool is_delivering() const noexcept {
    return sender_.is_delivering() || initiator_.get_notifications().is_delivering();
  }
  /// Whether the peer has yet to read a message whose send has succeeded.
  [[nodiscard]] bool has_unread_copies() const noexcept { return sender_.get_rendezvous().has_unread_copies(); }
  [[nodiscard]] bool has_ended() const noexcept { return state_ >= state::ending; }
  /// The result of operations after the session has ended.
  [[nodiscard]] status get_end_status() const noexcept { return end_status_; }
  /// Whether either side has closed, so that the loss of a rail is expected.
  [[nodiscard]] bool is_ending() const noexcept { return closing_ || has_received_bye(); }
  [[nodiscard]] std::size_t available() const noexcept { return receiver_.available(); }
  [[nodiscard]] const traffic_stats& get_unassigned_stats() const noexcept {
    return context_.packets.get_unassigned_stats();
  }

 private:
  /// States only advance, and `peer_closed` may be skipped. A local close is independent of them: see `closing_`.
  enum class state : std::uint8_t {
    open,
    peer_closed,  ///< `bye` has arrived. Sends fail, but the rails stay open to acknowledge it.
    ending,       ///< All rails are closed or closing. Completions wait for those that are closing.
    ended,        ///< `session_host::on_ended` has been called.
  };

  struct end_reason {
    status cause = status::ok;
    bool follows_bye = false;
    std::string text;
  };

  struct close_state {
    time_point linger_deadline;
    // Until then, the event loop is kept running for `bye` even if all messages are acknowledged.
    time_point grace_deadline;
    std::optional<std::uint64_t> bye_packet{};
  };

  /// Keeps bulk rail events off the message path.
  class bulk_observer final : public rail::observer {
   public:
    explicit bulk_observer(session& owner) noexcept : owner_(owner) {}

   private:
    void on_packet(rail& source, packet& incoming, bool may_retain) override;
    void on_ready(rail& /*source*/) override {}
    void on_transferred(rail& target_rail, transfer& op) override { owner_.on_transferred(target_rail, op); }
    void on_lost(rail& target_rail, status cause) override;
    void on_closed(rail& target_rail) override { owner_.on_closed(target_rail); }

    session& owner_;
  };

  [[nodiscard]] bool has_received_bye() const noexcept {
    return state_ == state::peer_closed || end_reason_.follows_bye;
  }

  /// A steady session only exchanges eager messages on its one rail, so a message leaves `advance` nothing to do. The
  /// entry points for messages then take a short path, which falls back to the general one before it has any effect.
  [[nodiscard]] bool compute_is_steady() const noexcept {
    if (state_ != state::open || !sender_.is_steady() || !receiver_.is_steady()) return false;
    if (sender_.has_queue()) return !context_.packets.is_suspended();
    return is_work_pending_ && context_.packets.is_steady() && initiator_.is_idle();
  }
  [[nodiscard, gnu::always_inline]] bool is_steady() const noexcept {
    WEFT_ASSERT(!is_steady_ || compute_is_steady());
    return is_steady_;
  }
  [[nodiscard, gnu::always_inline]] bool is_receiver_steady() const noexcept {
    WEFT_ASSERT(!is_receiver_steady_ || receiver_.is_steady());
    return is_receiver_steady_;
  }

  // Wraps every general path, which leaves the steady state until its `flush`.
  [[gnu::always_inline]] void run_guarded(auto action) {
    is_steady_ = is_receiver_steady_ = false;
    catch_bad_alloc(action);
  }
  // A failed packet allocation ends only this channel.
  [[gnu::always_inline]] void catch_bad_alloc(auto action) {
    try {
      action();
    } catch (const std::bad_alloc&) {
      fail_out_of_memory();
    }
  }
  void run_and_advance(auto action) {
    run_guarded([&] {
      action();
      advance();
    });
  }
  [[gnu::cold]] void fail_out_of_memory();
  [[gnu::noinline]] void advance();
  [[gnu::noinline]] void enqueue_send(transfer& op);
  [[gnu::noinline]] void advance_guarded();
  [[gnu::noinline]] void start_receive(receive_operation& op);
  [[gnu::noinline]] void complete_and_advance(receive_operation& op);
  [[gnu::noinline]] void take_slow_path(receive_operation& op);
  void check_deadlines();
  inline void flush();
  /// Also completes `op`, if it is not null and the message is sent.
  inline bool send_immediately(std::span<const segment> buffers, std::size_t size, transfer* op);
  [[nodiscard]] inline bool has_pending_work() const noexcept;
  void advance_slow_path();
  void advance_closing();
  void end(status cause, const std::string& text, bool is_counted = false);
  void report_end();
  void resume_if_closed();

  void on_packet(rail& source, packet& incoming, bool may_retain) override;
  bool on_queued_message() override;
  [[gnu::noinline]] bool process_queued_message();
  void on_ready(rail& target_rail) override;
  void on_transferred(rail& target_rail, transfer& op) override;
  void on_lost(rail& target_rail, status cause) override;
  void on_closed(rail& target_rail) override;

  [[gnu::noinline]] void match_single_message(packet& incoming);
  [[gnu::noinline]] void process_packet(rail& source, packet& incoming, bool may_retain);
  /// `source` is null if the packet may not be retained.
  void on_frames(packet* source, const_segment frames);
  void dispatch_frame(packet* source, frame::type type, byte_reader& in);
  template <class... Frames, class Handler>
  static bool try_dispatch(Handler& handler, frame::type type, byte_reader& in);
  void on(const frame::close_rail& request);
  void on(const frame::bulk_rail& event);
  void on(const frame::rail_closed& response);
  void on(const frame::bye& notification);
  void on_closed_by_peer(rail_id id, bulk_rails::close_reason close_cause);
  void abandon_rail(rail_state& lost, status cause);
  void end_on_last_rail(const rail_state& lost, status cause);
  void abandon_bulk_rail(rail_state& target_rail, status cause);
  void close_path(rail_state& main, status cause);
  void close_rail(rail_state& target_rail, status cause);
  void finish_released();
  void reclaim_rails(const std::vector<rail_id>& rails);
  void reclaim_overdue(time_point now);
  void abandon_silent_bulk_rails(time_point now);

  session_context context_;
  sender sender_{context_};
  receiver receiver_{context_, *this};
  packed_access packed_{context_};
  target target_{context_};
  notification_receiver notifications_{context_};
  framed_access framed_{context_, target_};
  initiator initiator_{context_, packed_, framed_};
  bulk_observer bulk_observer_{*this};
  std::size_t unconfirmed_close_count_ = 0;  // Locally closed rails for which `rail_closed` has not arrived.
  state state_ = state::open;
  std::optional<close_state> closing_;  // Set by `close`.
  status end_status_ = status::ok;
  end_reason end_reason_;  // Set from `state::ending` on.
  bool is_work_pending_ = false;
  // The results of `compute_is_steady` and `receiver::is_steady` at the latest `flush`, or false.
  bool is_steady_ = false;
  bool is_receiver_steady_ = false;
};

}  // namespace weft::detail::protocol
