#pragma once

#include "rpc/protocol/client_call.hpp"
#include "rpc/protocol/latency_estimate.hpp"

namespace weft::detail::calls {

/// The client's side of one connection. It sends its `caller`'s waiting calls within the server's limits.
class client_session final : private sender {
 public:
  client_session(caller& owner, link& connection_link, replica& target, std::size_t transport_rank);
  client_session(client_session&&) = delete;

  // Link events.
  /// Throws `failure`.
  void on_frame(message_bytes&& frame);
  void process_send_queue();
  /// Completes its calls with `reason`, or with `unavailable` if they cannot have run.
  void end(status reason);
  /// Stops accepting calls, and ends when its current calls have ended.
  void retire(const std::string& reason);

  /// Whether it accepts new calls, which may have to wait for a free slot.
  [[nodiscard]] bool is_ready() const noexcept { return state_ == state::ready; }
  [[nodiscard]] bool is_handshaking() const noexcept { return state_ == state::handshaking; }
  [[nodiscard]] bool has_ended() const noexcept { return state_ == state::ended; }
  /// Whether a new call may bypass the queues. A long one also needs `has_capacity_for`.
  [[nodiscard]] bool can_send_now() const noexcept { return has_free_slot() && send_queue_.can_bypass(); }
  [[nodiscard]] bool has_capacity_for(const client_call& call) const noexcept;
  /// Sends the call's first frame, or aborts the call. If the call has no deadline, `now` may be `never`,
  /// and its latency is then not measured.
  void send_call(client_call& call, time_point now);
  /// Queues a call that another server has refused.
  void add_call(client_call& call);
  /// Visits the calls that have a slot or are queued here. `visit` may end them.
  template <class Visit>
  void for_each_call(Visit visit) {
    for (auto& calls : moved_calls_) {
      for (client_call& call : calls) visit(call);
    }
    for (const call_slot& slot : slots_) {
      if (slot.call) visit(*slot.call);
    }
  }

  // Interface for `caller` and `balancer`.
  /// Valid until `stop_accepting_calls`, which returns it too.
  [[nodiscard]] replica& get_replica() const noexcept { return *replica_; }
  replica& stop_accepting_calls();
  [[nodiscard]] server_id get_server_id() const noexcept { return server_id_; }
  [[nodiscard]] std::size_t get_transport_rank() const noexcept { return transport_rank_; }
  /// Includes the cancelled calls that the server has not answered yet.
  [[nodiscard]] std::size_t get_call_count() const noexcept { return slots_.size() - free_slots_.size(); }
  [[nodiscard]] latency_estimate& get_latency() noexcept { return latency_; }
  /// Whether the server has sent nothing since a call long ago, not even a `pong`. It may be stopped or dead.
  [[nodiscard]] bool is_stalled() const noexcept { return stall_time_ != never; }
  /// When the stall was detected, and the `ping` scheduled.
  [[nodiscard]] time_point get_stall_time() const noexcept { return stall_time_; }
  /// Returns true if the session has just become stalled.
  bool detect_stall(time_point now);

  // Interface for `client_call`.
  [[nodiscard]] link& get_link() const noexcept { return link_; }
  void schedule(sender& frame_sender) noexcept { send_queue_.schedule(frame_sender); }
  [[nodiscard]] bool can_bypass_queue() const noexcept { return send_queue_.can_bypass(); }
  [[nodiscard]] large_value_budget& get_large_value_budget() noexcept { return large_value_budget_; }
  /// Schedules the streams that may have waited for that budget.
  void on_budget_freed() noexcept;
  void free_slot(std::uint32_t slot) noexcept;
  void request_clock_reset() noexcept { has_new_clock_ = true; }

 private:
  enum class state : std::uint8_t { handshaking, ready, closing, ended };
  struct call_slot {
    client_call* call = nullptr;
    time_point send_time = never;  // `never` unless the call's latency is being measured.
  };

  // As a `sender`, it sends the first frame of each new call.
  [[nodiscard]] pending_frame get_pending_frame() const noexcept override {
    return is_ping_pending_ || get_next_call() ? pending_frame::short_frame : pending_frame::none;
  }
  void send_next() override;
  [[nodiscard]] client_call* get_next_call() const noexcept;
  [[nodiscard]] bool has_free_slot() const noexcept {
    return state_ == state::ready && get_call_count() < max_call_count_;
  }
  [[gnu::noinline]] bool try_add_slot() noexcept;
  [[gnu::cold]] void reject_long_request(client_call& call);

  [[nodiscard]] client_call* get_next_call(const list<client_call, client_call>& short_calls,
                                           const list<client_call, client_call>& long_calls) const noexcept;
  void release_moved_calls();

  void on_welcome(frame_reader& in);
  [[gnu::noinline]] void on_responsive();
  [[gnu::noinline]] void record_latency(call_slot& slot, frame_type type, frame_reader in);

  caller& owner_;
  link& link_;
  send_queue send_queue_{link_};
  state state_ = state::handshaking;
  bool has_new_clock_ = false;

  std::size_t max_call_count_ = 0;
  std::size_t max_message_size_ = 0;
  large_value_budget large_value_budget_;
  std::vector<call_slot> slots_;
  std::vector<std::uint32_t> free_slots_;
  std::size_t fragmented_request_bytes_ = 0;  // Total size of the fragmented requests that have a slot.

  replica* replica_;
  std::size_t transport_rank_;
  server_id server_id_ = server_id::unknown;
  std::array<list<client_call, client_call>, 2> moved_calls_;  // Short and long ones.
  latency_estimate latency_;
  time_point silence_start_ = never;  // When the first measured call since the server's latest frame was sent.
  time_point stall_time_ = never;
  bool is_ping_pending_ = false;
};

}  // namespace weft::detail::calls
