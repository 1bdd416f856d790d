#pragma once

#include <memory>

#include "channel/connection.hpp"
#include "memory/device_staging.hpp"
#include "memory/handler_deferral.hpp"

namespace weft::detail::device {

/// The sends, receives and shutdowns of a channel or stream whose fabric has device memory. They pass through to the
/// session, unless they have device buffers or must wait behind an operation that has.
///
/// A receive into device memory takes its message into host memory, and is complete when that has been copied, unless
/// the session can pull it to the device. As in the session, the message is consumed only immediately before the
/// handler runs, so a cancellation loses nothing.
class device_messages final : public std::enable_shared_from_this<device_messages>,
                              private device_send_queue::consumer,
                              private result_source,
                              private closable {
 public:
  device_messages(engine& io_engine, std::shared_ptr<connection> connected);

  [[nodiscard]] bool can_pass_send(std::span<const segment> buffers) const noexcept {
    return sends_.empty() && !devices_.find_usage(buffers);
  }
  [[nodiscard]] bool can_pass_receive(std::span<const segment> buffers) const noexcept {
    return waiting_.empty() && !session_receive_ && !recovery_ && !ready_receive_ && !held_message_ &&
           !devices_.find_usage(buffers);
  }
  [[nodiscard]] std::size_t get_held_size() const noexcept { return unread_.size(); }

  void send(transfer& op);
  void receive(receive_operation& op);
  /// `op` may be null.
  void shutdown(operation* op);

  /// These return false if the operation is not theirs. For `cancel`, `op` is null if it has completed.
  bool try_take_result(operation& op);
  bool try_abandon(operation& op) noexcept;
  bool try_cancel(operation_id id, operation* op);
  void cancel_all();
  /// Call it before the session closes.
  void close() noexcept;

 private:
  struct session_receive : protocol::internal_receive {
    std::shared_ptr<device_messages> owner;
    segment host_buffer;  // On a stream.
    bool is_orphaned =
        false;  // Its receive has been cancelled, and its result decides whether `recovery_` is a message.
  };

  /// Copies a message back from a cancelled receive, whose buffers hold its only copy.
  struct recovery {
    message_bytes bytes;
    handler_deferral deferral{};
    std::unique_ptr<device_copy> copy{};
  };

  void submit_send(transfer& op) override;
  void fail_send(transfer& op, const failure& cause) override;
  void cancel_send(transfer& op) override;
  void on_sends_submitted() override;

  void count_staged(std::size_t size);
  void match_receives();
  void start_session_receive(receive_operation& op);
  static void finish_session_receive(operation& op, operation::completion_action action);
  void on_session_receive(session_receive& finished);
  void serve_receive(receive_operation& op);
  void on_copied();
  void make_ready(receive_operation& op);
  void cancel_first_receive();
  void cancel_ready_receive() noexcept;
  void start_recovery(receive_operation& op, std::size_t size) noexcept;
  void on_recovered();
  void try_finish_recovery() noexcept;
  void discard_recovery() noexcept;
  void fail_recovery(const failure& cause) noexcept;

  void take_result(operation& op) override { try_take_result(op); }
  void abandon(operation& op) noexcept override { try_abandon(op); }
  void force_close() noexcept override { close(); }

  const std::shared_ptr<engine> engine_;
  const std::shared_ptr<connection> connection_;
  protocol::session& session_;
  device_table& devices_;
  const bool is_stream_;
  device_send_queue sends_;
  list<operation> shutdowns_;
  bool is_shutdown_pending_ = false;

  list<operation> waiting_;
  // The first waiting receive may wait for one of these two.
  session_receive* session_receive_ = nullptr;
  std::unique_ptr<device_copy> copy_;
  bool is_first_cancelled_ = false;
  std::shared_ptr<recovery> recovery_;
  receive_operation* ready_receive_ = nullptr;
  message_bytes held_message_;  // Taken from the session, but not yet consumed.
  segment unread_;
  bool has_logged_staging_ = false;
  bool is_closed_ = false;
};

}  // namespace weft::detail::device
