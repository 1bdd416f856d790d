#pragma once

#include <list>

#include "rpc/protocol/balancer.hpp"

namespace weft::detail::calls {

/// The client's state machine: calls, deadlines, and the choice of a server for each call. It does no I/O and reads no
/// clock. Each operation is completed exactly once, through `host::finish_operation`.
///
/// One session for each server accepts new calls. A session whose server is shutting down remains until its calls have
/// ended. A new call that its session cannot send at once waits here, for whichever session has capacity first.
class caller {
 public:
  using host = replica_set::host;

  caller(host& owner_host, const rpc::client_options& options, std::uint32_t seed) noexcept
      : host_(owner_host), options_(options), replicas_(owner_host), balancer_(seed) {}
  caller(caller&&) = delete;

  // User operations.
  void add_address(const location& name, bool is_host_name);
  /// Starts the lookups and dials that are due. Calls do so by themselves.
  void connect();
  void start(call_op& op, outgoing_request&& request, duration timeout);
  void read(client_call& stream, client_op& op);
  bool try_read(client_call& stream, received_message& value);
  void write(client_call& stream, stream_write& op);
  void release(client_call& stream);
  void cancel(client_op& op);
  void cancel_all();
  /// Aborts every call, closes the links, and rejects later calls.
  void close();

  // Events.
  void on_resolved(server_address& target, std::span<const location> addresses);
  void on_resolve_failed(server_address& target, status cause, const std::string& reason);
  /// Of several links to one server, the first with the lowest `transport_rank` is kept.
  client_session& attach(replica& target, link& connection_link, std::size_t transport_rank = 0);
  void on_dial_failed(replica& target, status cause, const std::string& reason);
  /// The session's link has ended or is closing, with `cause`. Destroys `session`.
  void detach(client_session& session, status cause, const std::string& reason);
  void on_timer();
  /// Call after a change to a call that may have scheduled a frame.
  void process_send_queue();

  [[nodiscard]] const std::string& get_error_text() const noexcept { return error_text_; }

  // Interface for `client_session` and `client_call`.
  [[nodiscard]] host& get_host() const noexcept { return host_; }
  [[nodiscard]] const rpc::client_options& get_options() const noexcept { return options_; }
  [[nodiscard]] balancer& get_balancer() noexcept { return balancer_; }
  [[nodiscard]] list<client_call, client_call>& get_short_calls() noexcept { return waiting_[0]; }
  [[nodiscard]] list<client_call, client_call>& get_long_calls() noexcept { return waiting_[1]; }
  /// Whether a server that has not refused `call` is connected.
  [[nodiscard]] bool can_route(const client_call& call) const noexcept;
  /// Whether a call that no server has at its deadline fails with its refusal, instead of `timed_out` (may have run).
  [[nodiscard]] bool reports_unsent_calls() const noexcept { return has_replicas_ || !options_.wait_for_ready; }
  void set_timeout(client_call& call, time_point expiry);
  void set_error_text(std::string text) noexcept { error_text_ = std::move(text); }
  void on_welcome(client_session& session);
  void on_stall_ended();
  /// `session` accepts no more calls.
  void withdraw_session(client_session& session, status cause, const std::string& reason);
  /// Gives a refused call to another server, keeps it until one is connected, or fails it with its refusal.
  void move_call(client_call& call);
  /// Selects another server for each call in `calls`, later.
  void reclaim_calls(list<client_call, client_call>& calls);

 private:
  [[nodiscard]] bool is_reachable() const noexcept { return !balancer_.get_sessions().empty(); }
  [[nodiscard]] bool has_new_calls() const noexcept { return !waiting_[0].empty() || !waiting_[1].empty(); }
  [[gnu::noinline]] void route_new_call(client_call& call, time_point now);
  void route_refused_call(client_call& call);
  /// The time until which a refused `call` waits for a server that is connecting or stalled.
  [[nodiscard]] time_point get_response_deadline(const client_call& call) const;
  void schedule_update(time_point due_time) { host_.schedule_timer(update_time_ = std::min(update_time_, due_time)); }
  void start_connect_timeout(client_call& call, time_point now);
  void abort_new_calls(status reason);
  void on_attempt_failed();
  void update_routes();
  void update_sole_session() noexcept;
  template <class Visit>
  void for_each_call(Visit visit);

  host& host_;
  rpc::client_options options_;
  std::array<list<client_call, client_call>, 2> waiting_;
  list<client_call, client_call> refused_calls_;
  deadline_queue<client_call> deadlines_;
  std::list<client_session> sessions_;
  client_session* sole_session_ = nullptr;  // Set while a call needs neither a selection nor `connect`.

  replica_set replicas_;
  balancer balancer_;
  time_point update_time_ = never;  // When `update_routes` is due.
  bool needs_connect_ = true;       // An idle client leaves `connect` to its next call.
  bool has_replicas_ = false;       // It has several addresses, or has been connected to several servers at once.
  bool is_closed_ = false;
  std::string error_text_;
};

}  // namespace weft::detail::calls
