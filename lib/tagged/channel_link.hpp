#pragma once

#include <ctime>

#include "channel/connection.hpp"
#include "channel/protocol/main_rails.hpp"
#include "tagged/endpoint.hpp"
#include "tagged/protocol/link_session.hpp"

namespace weft::detail::device {
class device_messages;
}

namespace weft::detail::tagged {

/// Runs a `link_session` on a channel's connection. Every member requires the fabric's lock.
///
/// The channel has no heartbeats, since a peer that is not running its event loop could not answer them.
/// channel_link_device.cpp has its writes and reads of device memory.
class channel_link final : public connection, public link_session {
 public:
  class owner {
   public:
    /// As `link_session::find_peer`.
    virtual peer_session* find_client(channel_link& link, incarnation client, std::string_view address) = 0;
    /// The link must be kept alive from the first call until the second.
    virtual void on_link_established(channel_link& link) = 0;
    virtual void on_link_closed(channel_link& link) = 0;

   protected:
    ~owner() = default;
  };

  /// `parent` owns `link_owner` and `context`.
  channel_link(std::shared_ptr<endpoint> parent, owner& link_owner, session_context& context,
               const protocol::negotiated_parameters& parameters);

  /// Stops sending if the peer has disconnected while the event loop was not running, so that no new message is lost.
  void check_connection();
  /// Sends one channel message with application data, if that needs no wait and no `check_connection`.
  [[gnu::always_inline]] bool try_write(const_segment frame) {
    if (read_tick_time() != last_check_time_ || !get_session().try_send_contiguous(frame)) return false;
    mark_application_data();
    return true;
  }

 private:
  struct device_operation;
  struct device_state {
    std::shared_ptr<device::device_messages> messages;
    // Of the `device_operation` that replaces `send_` or `receive_`, until it has finished.
    operation_id send_id = operation_id::none;
    operation_id receive_id = operation_id::none;
  };

  void write(std::span<const segment> buffers, std::size_t size, bool has_application_data) override;
  void cancel_write() override;
  bool try_read(std::span<const segment> buffers, std::size_t size) override {
    return get_session().try_receive(buffers, size);
  }
  void read_payload(std::span<const segment> buffers, std::size_t size) override;
  void cancel_payload() override;
  void start_access(remote_transfer& op) override { get_session().access(op); }
  void cancel_access(transfer* op) override {
    op ? get_session().cancel(operation_id::none, op) : get_session().cancel_accesses();
  }
  void close_channel() override;
  bool has_undelivered_writes() override { return get_session().is_delivering(); }
  peer_session* find_peer(incarnation client, std::string_view address) override {
    return owner_.find_client(*this, client, address);
  }

  void complete(operation& op, status result) override;
  bool try_consume(const_segment frame) override;
  void set_work_pending(bool is_pending) override;
  void on_established() override;
  void on_ended(status cause, const std::string& text) override;

  [[nodiscard]] bool has_device_memory() noexcept { return *get_session().get_context().has_device_memory; }
  /// Whether `result` of a write or a read is that of a device copy, and not the error that has ended the session.
  [[nodiscard]] bool is_copy_error(status result) noexcept {
    return (result == status::io_error || result == status::no_memory) && !get_session().has_ended();
  }
  /// Starts a `device_operation` instead of `op`, which is `send_` or `receive_`, unless the session can perform `op`.
  bool try_start_device_operation(const transfer& op);
  static void finish_device_operation(operation& op, operation::completion_action action);
  void on_device_result(const transfer& op);
  void cancel_device_operation(operation_id id);
  void close_device_state() noexcept;

  void process_events();
  bool receive_next();
  void finish_receive();
  void schedule_processing() noexcept;
  /// The time of the kernel's latest tick, in nanoseconds.
  [[gnu::always_inline]] static long read_tick_time() noexcept {
    timespec now;
    ::clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    return now.tv_sec * 1'000'000'000 + now.tv_nsec;
  }
  [[gnu::always_inline]] void mark_application_data() {
    last_data_packet_ = get_session().get_packets().get_written_sequence();
    hold_event_loop();
  }
  [[gnu::always_inline]] void hold_event_loop() {
    is_hold_renewed_ = true;
    if (is_work_pending_ && !is_holding_) begin_hold();
  }
  [[gnu::noinline]] void begin_hold();
  void release_event_loop() noexcept;
  void on_hold_timer();
  void on_probe_timer();
  void watch_payloads() override;
  void on_stall_timer();
  [[nodiscard]] std::uint64_t get_progress_count() noexcept;
  void fail(const failure& cause);
  [[nodiscard]] protocol::main_rails get_rails() noexcept { return protocol::main_rails(get_session()); }

  std::shared_ptr<endpoint> parent_;
  owner& owner_;
  engine& loop_;

  transfer send_;
  receive_operation receive_;             // Waits for the size of the next frame, or receives a payload.
  std::unique_ptr<device_state> device_;  // From the first use of device memory until the link closes.
  bool is_writing_ = false;               // True during `get_session().send()`.
  bool has_application_data_ = false;
  enum class receive_state : std::uint8_t { idle, pending, completed } receive_state_ = receive_state::idle;
  task process_task_{[this] { process_events(); }};
  task yield_task_{[this] { loop_.defer_after_handlers(process_task_); }};

  std::uint64_t last_data_packet_ = 0;  // The last packet that a completed operation depends on.
  bool is_work_pending_ = false;
  bool is_holding_ = false;
  bool is_hold_renewed_ = false;     // Since `hold_timer_` last expired.
  std::uint64_t held_sequence_ = 0;  // The last posted packet when `hold_timer_` last expired.
  timer hold_timer_;
  std::uint64_t progress_count_ = 0;  // When `stall_timer_` was set.
  timer stall_timer_;
  timer introduction_timer_;
  timer probe_timer_;
  clock::time_point probe_start_time_;
  long last_check_time_ = 0;
};

}  // namespace weft::detail::tagged
