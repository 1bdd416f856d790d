#pragma once

#include "base/node_allocated.hpp"
#include "rpc/protocol/fragments.hpp"
#include "rpc/protocol/host.hpp"
#include "rpc/protocol/send_queue.hpp"
#include "rpc/protocol/value_receiver.hpp"

namespace weft::detail::calls {

class server_session;

/// A method and its statistics on one fabric.
struct method_record {
  method_core* method = nullptr;
  method_kind kind = method_kind::unary;
  rpc::method_stats stats;
  /// Whether it has produced a reply, stream value, put or get above `fragment_size`. Only such methods are paused.
  bool has_long_messages = false;
  std::vector<std::shared_ptr<handler_worker>> idle_workers{};
};

/// The memory that waits for a client, in bytes.
struct backlog_size {
  /// Replies, stream values, puts and gets that need only the client's event loop.
  std::size_t sendable_bytes = 0;
  /// Stream values that wait for the client's program to read earlier ones. That program may be waiting for another
  /// call, so these pause only streams that have no credit.
  std::size_t blocked_bytes = 0;
};

/// One call or stream, from its first frame until its handler has ended and its reply has been sent.
class server_call final : public served_call, public sender, public deadline_hook, public node_allocated {
 public:
  enum class stage : std::uint8_t {
    receiving,
    deferred,    ///< Waits in its session until the backlog shrinks.
    dispatched,  ///< Waits in the host for `server_session::begin_call`.
    running,
    replied,
  };

  server_call(server_session& session, call_id identifier) noexcept : session_(session) { id = identifier; }
  server_call(server_call&&) = delete;

  /// Parses the attachment table and the metadata at the start of `request`, and removes them from there. Returns false
  /// if either is invalid.
  bool read_request_prefix();

  /// Each of these may make the session remove the call.
  void cancel(outcome reason);
  [[gnu::flatten]] void set_reply(outcome reply_outcome, encoded_bytes&& bytes = {}, int failure_code = 0);
  void cancel(call_transfer& op);
  void on_transferred(call_transfer& op);
  void end_transfer(call_transfer& op, status result);
  /// Schedules the pending frames. On a closed session, removes the call once it has finished.
  void schedule_or_remove();

  void open_stream();
  void read(client_op& op);
  /// These return false, with no effect, unless a read or a write would succeed at once.
  bool try_read(received_message& value);
  bool try_write(encoded_bytes& value);
  void cancel_reads() const {
    if (value_receiver_) value_receiver_->cancel_reads();
  }
  /// Processes a `value`, `more` or `finish` frame that follows the request. Throws `failure`.
  void on_stream_frame(frame_type type, frame_reader& in, message_bytes& frame);
  void start(call_transfer& op);
  void add_credit(std::uint64_t credit);

  [[nodiscard]] bool is_cancelled() const noexcept { return cancel_reason_.has_value(); }
  [[nodiscard]] bool has_transfers() const noexcept { return !transfers_.empty(); }
  [[nodiscard]] bool has_credit() const noexcept { return credit_.is_available(); }
  [[nodiscard]] bool has_failed() const noexcept { return outcome_ != outcome::ok; }
  [[nodiscard]] bool is_stream() const noexcept { return kind != method_kind::unary; }
  /// The outcome for the server's own records. Unlike the reply, it reports every cancellation.
  [[nodiscard]] outcome get_final_outcome() const noexcept { return cancel_reason_.value_or(outcome_); }

  stage current_stage = stage::receiving;
  method_record* method = nullptr;
  std::shared_ptr<handler_worker> worker;          ///< Set while a coroutine handler runs.
  std::stop_source stop_source{std::nostopstate};  ///< Has a state once the handler has asked for the token.
  encoded_bytes unknown_name;                      ///< The name in the call frame, if `method` is null.
  incoming_message incoming;
  std::size_t attachment_count = 0;
  std::size_t fragmented_size = 0;  ///< The request's size if it spans several frames, otherwise 0.
  time_point arrival_time;
  duration call_duration{};  ///< Set for the completion observers.
  time_point start_deadline = never;
  std::optional<outcome> rejection;  ///< The reply to send once the whole request has arrived.
  std::uint8_t rejection_code = 0;
  std::uint32_t failure_text_index = 0;  ///< For the completion observers.
  std::uint32_t notified_observer_count = 0;
  backlog_size backlog_share;
  operation* resumption = nullptr;  ///< Set while the handler is paused.
  bool was_first_waiter = false;    ///< Whether it keeps its position if it must wait for the backlog again.
  method_kind kind = method_kind::unary;
  bool has_metadata = false;
  bool is_blocking = false;  ///< Whether it is on a blocking handler's executor, and so counts as outstanding work.
  bool is_counted = false;   ///< Whether it counts against `server_options::max_calls`.

 private:
  struct remote_memory {
    attachment_entry entry;
    const_segment inline_bytes;
    bool has_key = false;  // Whether the channel has adopted the key.
    // The range written by put frames, which may not have arrived yet.
    std::uint64_t framed_begin = ~std::uint64_t{0};
    std::uint64_t framed_end = 0;
  };

  [[nodiscard]] pending_frame get_pending_frame() const noexcept override;
  void send_next() override;

  bool read_attachment_table();
  void close_client_stream();
  void start_write(call_transfer& op);
  void start_access(call_transfer& op);
  void start_in_link(call_transfer& op);
  [[nodiscard]] static bool uses_frames(const call_transfer& op, const remote_memory& memory) noexcept;
  [[gnu::noinline]] void queue_reply(outcome reply_outcome, encoded_bytes bytes, int failure_code);
  void send_put();
  void send_value();
  void send_reply();
  void set_outgoing(encoded_bytes bytes) noexcept;
  void update_backlog() noexcept;
  [[nodiscard]] bool has_grants() const noexcept;
  [[nodiscard]] bool has_remote_access_in_flight() const noexcept;

  server_session& session_;
  node_vector<remote_memory> remote_memories_;
  list<call_transfer, call_transfer> transfers_;
  list<operation> puts_;  // Puts that are sent in frames.
  list<operation> writes_;
  std::size_t write_bytes_ = 0;   // The total size of `writes_`.
  std::size_t access_bytes_ = 0;  // The total cost of the other `transfers_`.

  encoded_bytes outgoing_bytes_;
  outgoing_message outgoing_;
  encoded_bytes reply_;
  outcome outcome_ = outcome::ok;
  int failure_code_ = 0;
  stream_credit credit_;
  std::unique_ptr<value_receiver> value_receiver_;  // For a client's stream, until the call is cancelled or replied.

  // What an exception from the handler is reported as. After a rejected stream write, that write is taken as its cause.
  outcome exception_outcome_ = outcome::handler_failed;
  std::optional<outcome> cancel_reason_;
  bool is_truncated_ = false;  // A cancellation has interrupted a transfer, so the call cannot succeed.
  bool is_opened_pending_ = false;
  bool is_released_pending_ = false;
  bool is_reply_started_ = false;
};

/// Returns the next segment of a put or get that is copied, and its offset in the attachment.
offset_segment take_framed_segment(call_transfer& op) noexcept;

}  // namespace weft::detail::calls
