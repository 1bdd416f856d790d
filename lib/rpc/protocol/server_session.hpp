#pragma once

#include "rpc/protocol/server_call.hpp"

namespace weft::detail::calls {

/// The server's side of one connection. It does no I/O, reads no clock and runs no handler. Each operation is completed
/// exactly once, through `host::finish_operation`.
class server_session final : private sender {
 public:
  class host : public calls::host {
   public:
    /// Like `now`, but may return the same time for frames that are processed without a pause.
    virtual time_point get_batch_time() { return now(); }
    /// Returns null if the method has no handler.
    virtual method_record* find_method(std::string_view name) = 0;
    /// Called for every call, just before it is destroyed. The host may take `call`, which is in no list.
    virtual void on_call_ended(std::unique_ptr<server_call>& /*call*/) noexcept {}
    /// Counts a call against the server's limit. Returns false if a connection with `connection_call_count` calls may
    /// have no more.
    virtual bool try_admit_call(std::size_t connection_call_count) = 0;
    virtual void release_call() noexcept = 0;

    /// The sum of the backlogs of the server's connections, in bytes. The addition is modular, so it can subtract.
    virtual void add_server_backlog(std::size_t delta) noexcept = 0;
    [[nodiscard]] virtual std::size_t get_server_backlog() const noexcept = 0;

    /// Schedules `begin_call`, and the handler if that returns true.
    virtual void dispatch(server_call& call) = 0;
    /// Schedules the `resumption` that was given to `try_pause_handler`.
    virtual void resume_handler(operation& resumption) = 0;
    /// Schedules the cancellation of the call's `worker` and `stop_source`.
    virtual void cancel_handler(server_call& call) = 0;

   protected:
    ~host() = default;
  };

  server_session(host& owner_host, link& connection_link, const rpc::server_options& options) noexcept;
  server_session(server_session&&) = delete;

  // Server operations. Call `process_send_queue` after each of these, and after each event below.
  /// Allows the client to start calls.
  void send_welcome(server_id server);
  void shut_down();
  /// Returns whether to run the handler of the dispatched `call`. If false, `call` may have been destroyed.
  bool begin_call(server_call& call);
  /// As `begin_call` once more, for a call that has since waited for the executor of its blocking handler.
  bool begin_blocking_call(server_call& call);
  /// Returns whether the handler of the running `call` must wait for `host::resume_handler`.
  bool try_pause_handler(server_call& call, operation& resumption);
  /// If false, `try_pause_handler` has no effect for any call.
  [[nodiscard]] bool may_pause_handlers() const noexcept { return may_pause_handlers_; }
  /// Returns null if the call has ended.
  [[nodiscard]] server_call* find_call(call_id id) const noexcept;

  // Events.
  /// Throws `failure`.
  void on_frame(message_bytes&& frame);
  void on_transferred(call_transfer& op);
  void on_timer();
  /// Cancels every call, and closes the link.
  void end();

  void process_send_queue();
  [[nodiscard]] bool is_open() const noexcept { return is_open_; }
  [[nodiscard]] bool has_calls() const noexcept { return call_count_ > 0; }

  // Interface for `server_call`.
  [[nodiscard]] host& get_host() const noexcept { return host_; }
  [[nodiscard]] link& get_link() const noexcept { return link_; }
  [[nodiscard]] std::size_t get_max_reply_size() const noexcept { return max_reply_size_; }
  [[nodiscard]] large_value_budget& get_large_value_budget() noexcept { return large_value_budget_; }
  [[nodiscard]] bool can_send_now() const noexcept { return is_open_ && send_queue_.can_bypass(); }
  void schedule(sender& frame_sender) noexcept { send_queue_.schedule(frame_sender); }
  /// The number of bytes that a put or get of `size` bytes adds to the backlog. The cap keeps a few long transfers from
  /// pausing the connection's other handlers.
  [[nodiscard]] std::size_t get_access_cost(std::size_t size) const noexcept {
    return std::min(size, options_.max_message_size / min_concurrent_access_count);
  }
  /// Replaces a call's share of the backlog.
  void update_backlog(backlog_size& share, backlog_size new_share) noexcept {
    sendable_.bytes += new_share.sendable_bytes - share.sendable_bytes;
    blocked_.bytes += new_share.blocked_bytes - share.blocked_bytes;
    share = new_share;
  }
  /// Resumes the handler of `call` if it is paused.
  void resume_handler(server_call& call) {
    if (call.resumption) resume_paused_handler(call);
  }
  void remove_call(server_call& call) noexcept;

 private:
  // One part of the backlog, and the calls that wait for it to shrink.
  struct backlog {
    std::size_t bytes = 0;
    list<operation> waiting_calls;
  };

  // Ended calls of one method that arrived together. Their replies leave in one batch, so they share one clock read.
  struct call_group {
    method_record* method = nullptr;
    time_point arrival_time;
    std::uint32_t call_count = 0;
    std::uint32_t error_count = 0;
  };

  static constexpr std::size_t min_concurrent_access_count = 16;

  // As a `sender`, it sends the connection-level frames.
  [[nodiscard]] pending_frame get_pending_frame() const noexcept override;
  void send_next() override;

  [[gnu::noinline]] void resume_paused_handler(server_call& call);
  void on_hello(frame_reader& in);
  void on_call(frame_reader& in, message_bytes& frame);
  void on_call_frame(frame_type type, frame_reader& in, message_bytes& frame);
  [[gnu::cold]] void reject_call(server_call& call, std::string_view name);
  void read_deadline(server_call& call, frame_reader& in, bool has_new_clock);
  void on_request(server_call& call);
  void dispatch(server_call& call);
  [[nodiscard]] bool is_full(const backlog& part) const noexcept;
  bool try_wait(server_call& call, backlog& part);
  [[gnu::noinline]] void process_backlog();
  [[gnu::noinline]] void record_ended_calls() noexcept;
  template <class Visit>
  void for_each_call(Visit visit);

  host& host_;
  link& link_;
  const rpc::server_options options_;
  send_queue send_queue_{link_};

  large_value_budget large_value_budget_;
  std::vector<std::unique_ptr<server_call>> slots_;
  std::size_t call_count_ = 0;
  std::size_t admitted_call_count_ = 0;
  std::uint64_t serial_;
  std::size_t fragmented_request_bytes_ = 0;  // Total size of the fragmented requests in progress.
  backlog sendable_;
  backlog blocked_;
  std::size_t reported_backlog_bytes_ = 0;  // This session's share of `host::get_server_backlog`.
  deadline_queue<server_call> deadlines_;
  time_point stream_deadline_ = never;
  call_group ended_calls_;  // Not yet in the statistics of their method.

  std::size_t max_reply_size_ = 0;  // Zero until the client's hello.
  // The minimum observed offset of the local clock from the client's, and the time of that observation.
  duration clock_offset_{};
  time_point clock_offset_time_;

  bool is_open_ = true;
  bool may_pause_handlers_ = false;
  bool is_accepting_calls_ = false;
  bool is_closing_ = false;
  bool is_welcome_pending_ = false;
  bool is_closing_pending_ = false;
  bool is_pong_pending_ = false;
  server_id server_id_ = server_id::unknown;
};

}  // namespace weft::detail::calls
