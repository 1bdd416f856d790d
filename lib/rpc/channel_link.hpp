#pragma once

#include "channel/protocol_link.hpp"
#include "rpc/protocol/frame_batch.hpp"
#include "rpc/protocol/link.hpp"

namespace weft::detail::calls {

/// Implements `link` on a channel's connection. Every member requires the fabric's lock.
class channel_link : public protocol_link, public link {
 public:
  /// Throws `failure` if `peer_timeout` is out of range.
  static channel_options make_channel_options(std::chrono::milliseconds peer_timeout);

  using protocol_link::protocol_link;

  using link::send;
  void send(std::span<const segment> parts, std::size_t size) override;
  void close() override;
  grant_key expose(segment memory, remote_access rights) override;
  void drop_grant(grant_id grant, bool is_released) noexcept override;
  void defer_for_grant(grant_id grant, operation& op) noexcept override {
    attachment_grants_.at(grant)->defer_for_copies(op);
  }
  void expect_access() noexcept override { get_session().exclude_from_priority(frame_size_); }
  void adopt_key(const attachment_entry& entry) override;
  void remove_key(grant_id grant) noexcept override { get_session().forget_key(grant); }
  void access(remote_transfer& op) override { op.source ? copy_mirror(op) : get_session().access(op); }
  status mirror_buffers(remote_transfer& op) override;
  status check_buffers(const transfer& op) override;
  bool can_copy(segment bytes) override { return !is_truncated({&bytes, 1}, {}, bytes.size()); }
  void cancel(remote_transfer& op) override;

 protected:
  // These callbacks run from the event loop, never inside a call to the link.
  /// May throw `failure`, which closes the link.
  virtual void on_frame(message_bytes&& frame) = 0;
  virtual void on_transferred(remote_transfer& /*op*/) {}
  /// Called before each run of `on_frame` calls.
  virtual void on_frames_begin() noexcept {}
  /// Called after the other callbacks, after a batch, and when the link becomes writable. The link may have ended.
  virtual void on_progress() = 0;

 private:
  friend protocol_link;

  void complete(operation& op, status result) override;
  void copy_mirror(remote_transfer& op);
  void process_events() final;
  void report_loss(status cause, const std::string& reason) final {
    is_writable_ = false;
    protocol_link::report_loss(cause, reason);
  }

  // For `receive_messages`. `receive_` only waits for the first message after a pause.
  static bool can_receive() noexcept { return true; }
  void take_message(std::size_t size);
  void wait_for_message() { start_receive(receive_operation::receive_mode::owned_message); }
  void on_receive_completed() { deliver_message(message_bytes(std::move(receive_.bytes))); }

  /// Throws `failure` or `std::bad_alloc`.
  void deliver_message(message_bytes&& message);
  /// Returns whether the frame may wait in `batch_` until the ready handlers have run.
  bool try_defer_frame(std::span<const segment> parts, std::size_t size) noexcept;
  void flush_batch();
  void send_message(std::span<const segment> parts, std::size_t size);
  [[gnu::noinline]] void send_when_possible(std::span<const segment> parts, std::size_t size);

  // These come first, to use the tail padding of `link`.
  bool has_handshake_ = false;
  bool is_sending_ = false;  // True during `get_session().send()`.
  bool is_closing_ = false;
  std::uint8_t unbatched_value_count_ = 0;  // The stream values since `flush_task_` has run.

  std::size_t frame_size_ = 0;  // Size of the most recently received frame.
  transfer send_;
  message_bytes blocked_frame_;  // Copy of a frame whose send waits for window credit.
  segment blocked_segment_;
  list<operation> transferred_;
  std::unordered_map<grant_id, std::shared_ptr<grant_record>> attachment_grants_;
  frame_batch batch_;  // Frames that wait for the ready handlers.
  task flush_task_{[this] {
    unbatched_value_count_ = 0;
    if (batch_.empty() && is_writable_) return;
    flush_batch();
    on_progress();
  }};
};

}  // namespace weft::detail::calls
