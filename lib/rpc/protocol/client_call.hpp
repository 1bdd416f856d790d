#pragma once

#include "base/node_allocated.hpp"
#include "rpc/protocol/fragments.hpp"
#include "rpc/protocol/replica_set.hpp"
#include "rpc/protocol/send_queue.hpp"
#include "rpc/protocol/value_sender.hpp"

namespace weft::detail::calls {

class caller;
class client_session;

/// One call or stream. It deletes itself when both the user and the server have finished with it.
class client_call final : public sender, public list_hook<client_call>, public deadline_hook, public node_allocated {
 public:
  client_call(caller& owner, call_op& op, outgoing_request&& request, time_point deadline) noexcept;

  [[nodiscard]] std::string_view get_method_name() const noexcept {
    return request_.bytes.get_view().substr(0, request_.name_size);
  }
  /// The size of the request on the wire.
  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  [[nodiscard]] bool is_long() const noexcept { return size_ > fragment_size; }
  [[nodiscard]] time_point get_deadline() const noexcept { return deadline_; }
  [[nodiscard]] bool is_sent() const noexcept { return session_ != nullptr; }
  [[nodiscard]] bool has_reader() const noexcept { return has_reader_; }
  /// The servers that this call was sent to, and that will never run it.
  [[nodiscard]] std::span<const server_id> get_refusing_servers() const noexcept { return refusing_servers_; }
  /// The result if no further server takes the call.
  [[nodiscard]] status get_refusal() const noexcept { return refusal_; }

  /// `now` is used only if the call has a deadline.
  [[gnu::flatten]] void send_first_frame(client_session& session, std::uint32_t slot, time_point now,
                                         bool has_new_clock);

  // Each of these may delete the call.
  /// Completes the call with `reason` when the server has released its memory, or after `release_timeout`.
  void cancel(status reason);
  /// Completes the call with `reason` immediately.
  void abort(status reason);
  /// As `abort`, for an attachment that can no longer be copied.
  void abort_truncated();
  void on_timeout();
  /// The session has ended. `reason` is the result if the server may have received the whole request.
  void on_lost(status reason);
  /// These process a frame for this call's slot. They throw `failure`.
  void on_reply(frame_reader& in, message_bytes& frame);
  void on_frame(frame_type type, frame_reader& in, message_bytes& frame);

  // For an open stream.
  void read(client_op& op);
  void write(stream_write& op);
  /// These return false, with no effect, unless `read` or `write` would succeed at once.
  bool try_read(received_message& value);
  bool try_write(encoded_bytes& value);
  void release_reader();
  void cancel_stream_operations();
  /// Schedules the frames that have become pending.
  void reschedule() noexcept;

 private:
  [[nodiscard]] pending_frame get_pending_frame() const noexcept override;
  void send_next() override;

  [[gnu::noinline]] void write_attachment_table();
  void on_put(frame_reader& in);
  void on_value(frame_reader& in, message_bytes& frame);
  void receive(std::size_t size, frame_reader& in, message_bytes& frame);
  void process_complete_message();
  void open_stream();
  void complete_stream_operations();
  void report_result(client_op& op, status eof_result);
  [[nodiscard]] std::string describe_unknown_method() const;
  [[nodiscard]] status convert_outcome(outcome reply_outcome);

  void drop_grants(bool is_released) noexcept;
  /// The server has finished with the call. Completes it with `result`, or moves it to another server.
  void finish_attempt(status result);
  [[gnu::cold]] bool try_move(status refusal);
  void set_result(status result);
  void detach_from_session();
  void delete_if_done() noexcept;

  caller& owner_;
  call_op* op_;  // Null once the call has completed or the stream has opened.
  outgoing_request request_;
  std::size_t size_;
  time_point deadline_;

  client_session* session_ = nullptr;  // Set from the first frame sent until the server's last frame.
  std::uint32_t slot_ = 0;
  encoded_bytes attachment_table_;
  node_vector<grant_id> grants_;
  outgoing_message outgoing_;
  incoming_message incoming_;
  std::size_t bytes_to_skip_ = 0;  // Remaining bytes of a message that is being discarded.
  std::optional<outcome> outcome_;
  int failure_code_ = 0;

  node_vector<server_id> refusing_servers_;
  status refusal_ = status::unavailable;

  status cancel_reason_ = status::ok;
  std::optional<status> result_;  // Once this is set, the user's memory is no longer accessed.
  bool is_cancel_pending_ = false;
  bool is_request_complete_ = false;

  bool has_reader_ = false;
  value_queue values_;
  std::unique_ptr<value_sender> value_sender_;  // For a client's stream, from its opening until `session_` is reset.
};

}  // namespace weft::detail::calls
