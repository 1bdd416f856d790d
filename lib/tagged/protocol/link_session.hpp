#pragma once

#include <array>
#include <cstring>
#include <vector>

#include "base/ring_buffer.hpp"
#include "tagged/protocol/tag_matcher.hpp"

namespace weft::detail::tagged {

class peer_session;

/// What the links and peers of one endpoint share.
struct session_context {
  completer& owner;
  incarnation local_incarnation;
  std::size_t window;
  traffic_stats& counters;
  tag_matcher matcher{owner};
};

/// Tagged messages on one channel, which a derived class provides.
///
/// The channel's order would let an unmatched message block later ones. So this reads every message at once, and a
/// sender counts the space that its unmatched messages use at the receiver. A large message is announced, and enters
/// the channel when it has a receive.
class link_session : private tag_matcher::origin {
 public:
  explicit link_session(session_context& context) noexcept : context_(context) {}

  /// Whether both introductions have been exchanged, and the channel can still send.
  [[nodiscard]] bool is_usable() const noexcept { return state_ == state::open && write_state_ != write_state::failed; }
  [[nodiscard]] bool is_closed() const noexcept { return state_ == state::closed; }
  [[nodiscard]] bool is_introducing() const noexcept { return state_ == state::introducing; }

  /// Closes the channel, which still delivers the completed sends. Operations that have begun fail with `error`.
  void close(status error);
  /// The channel has ended with `cause`, which is `eof` if the peer has closed it.
  void on_lost(status cause);

 protected:
  ~link_session() = default;

  // The channel's operations.
  /// Sends one channel message. `on_written` follows, possibly inside this call. The arguments stay valid until then.
  virtual void write(std::span<const segment> buffers, std::size_t size, bool has_application_data) = 0;
  virtual void cancel_write() = 0;
  /// Takes the channel message of `on_frame`, unless `buffers` are inaccessible.
  virtual bool try_read(std::span<const segment> buffers, std::size_t size) = 0;
  /// Receives the next channel message. `on_payload` follows instead of `on_frame`, but not inside this call.
  virtual void read_payload(std::span<const segment> buffers, std::size_t size) = 0;
  virtual void cancel_payload() = 0;
  /// Must arrange for periodic calls of `check_payloads`.
  virtual void watch_payloads() {}
  /// Passes a put, a get or an atomic to the channel, which completes it.
  virtual void start_access(remote_transfer& op) = 0;
  /// Cancels all accesses if `op` is null.
  virtual void cancel_access(transfer* op) = 0;
  /// Cancels all of the channel's operations.
  virtual void close_channel() = 0;
  /// Whether a write has succeeded, and the peer has not acknowledged it.
  virtual bool has_undelivered_writes() = 0;
  /// The peer for a client that has introduced itself, or null to reject it. Throws `failure`.
  virtual peer_session* find_peer(incarnation client, std::string_view address) = 0;

  // The channel's events. The first two throw `failure` and `std::bad_alloc`.
  /// `header` is the start of a channel message of `size` bytes. Returns whether a receive has completed.
  bool on_frame(std::span<std::byte, message_header_size> header, std::size_t size);
  /// `is_copy_error` means that only this read has failed, and the payload is still queued.
  void on_payload(status result, std::size_t size, bool is_copy_error = false);
  /// Lets other senders' messages take the receives that wait for this link's payloads, unless it `has_progressed`
  /// since the previous call. Returns whether further calls are needed.
  bool check_payloads(bool has_progressed);
  /// Instead of `on_frame`, if `frame` is a message that fits a waiting receive. Returns that receive, which the caller
  /// completes, or null. Does not use the channel, so `send_queued` must follow if `is_report_due`.
  inline tagged_transfer* try_deliver(const_segment frame);
  [[nodiscard]] traffic_stats& get_endpoint_counters() const noexcept { return context_.counters; }
  [[nodiscard]] bool is_report_due() const noexcept { return is_report_due_; }
  /// Does not use the channel, so `send_queued` must follow. `is_copy_error` means that only this write has failed.
  void on_written(status result, bool is_copy_error = false);
  /// Writes frames until the channel or the peer's window is full.
  void send_queued();
  /// Leaves later sends for the next link.
  void stop_sending() noexcept { write_state_ = write_state::failed; }
  /// An operation that `close_channel` has cancelled fails with the error of `close`.
  [[nodiscard]] status map_result(status result) const noexcept {
    return result == status::aborted ? close_error_ : result;
  }

 private:
  friend peer_session;
  using message = tag_matcher::message;
  enum class state : std::uint8_t { introducing, open, closed };
  enum class write_state : std::uint8_t { idle, writing, failed };

  void introduce(const std::string& address);
  void cancel(transfer& op);
  void cancel_all();
  // A short message costs less to copy behind its header than to write as a buffer sequence.
  [[gnu::always_inline]] bool try_send_short(const tagged_transfer& op, auto try_write) {
    std::array<std::byte, get_eager_limit(min_window)> frame;
    const std::size_t size = op.size;
    if (op.buffers.size() != 1 || !is_nonzero_up_to(size, frame.size() - message_header_size) ||
        message_overhead + size > credit_ || !is_writable() || is_payload_due_)
      return false;
    byte_writer{frame.data()}(frame_type::message, op.tag);
    std::memcpy(&frame[message_header_size], op.buffers.front().data(), op.buffers.front().size());
    if (!try_write(const_segment(frame.data(), message_header_size + size))) return false;
    is_stalled_ = false;
    credit_ -= message_overhead + size;
    min_flush_id_ = last_id_ + 1;
    return true;
  }
  [[nodiscard]] bool is_writable() const noexcept { return state_ == state::open && write_state_ == write_state::idle; }
  bool try_start(tagged_transfer& op);
  void write_control(control_frame frame, std::string_view text = {});
  void write_data(std::span<const segment> buffers, tagged_transfer* op, std::size_t size);

  bool on_message(segment header, std::uint64_t tag, std::size_t size);
  void on_control(const control_frame& frame);
  void charge_window(std::size_t cost);
  message& take_announcement(std::uint64_t id) noexcept;
  void start_payload(bool needs_buffer = false);
  void request_data(message& announced) override;
  bool try_release_receive(message& announced) override;
  void on_space_freed(std::size_t cost) override;
  void free_space(std::size_t cost) noexcept {
    freed_space_ += cost;
    if (freed_space_ >= context_.window / 4) is_report_due_ = true;
  }

  session_context& context_;
  peer_session* peer_ = nullptr;
  incarnation remote_incarnation_ = incarnation::unknown;
  state state_ = state::introducing;
  status close_error_ = status::aborted;

  write_state write_state_ = write_state::idle;
  std::size_t peer_window_ = 0;
  std::size_t credit_ = 0;  // The free space in the peer's window.
  bool is_stalled_ = false;
  bool is_payload_due_ = false;  // The next write is the data of `current_send_`, or is empty if that is null.
  bool is_report_due_ = false;
  tagged_transfer* current_send_ = nullptr;
  std::int64_t last_id_ = 0;
  std::int64_t min_flush_id_ = 0;  // The least id of a flush that covers every successful send, or 0 once one has.
  std::map<std::uint64_t, tagged_transfer*> announced_sends_;
  list<operation> accepted_sends_;
  list<operation> flushes_;
  ring_buffer<control_frame> control_frames_;
  std::array<std::byte, control_frame::encoded_size + max_address_size> header_;
  std::vector<segment> write_buffers_;

  std::size_t used_space_ = 0;  // Of this side's window, including `freed_space_`.
  std::size_t freed_space_ = 0;
  std::uint64_t received_flush_id_ = 0;
  std::map<std::uint64_t, message*> announcements_;
  message* arriving_ = nullptr;  // The announced message that the channel is receiving.
  bool is_receive_cancelled_ = false;
  bool is_payload_stalled_ = false;  // The channel's receive has been cancelled, to continue in a buffer.
  std::size_t accepted_count_ = 0;   // Of `announcements_`.
  std::vector<segment> read_buffers_;
};

}  // namespace weft::detail::tagged
