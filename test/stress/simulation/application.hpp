#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "network.hpp"

namespace weft::simulation {

/// The parameters of a simulated application.
struct workload {
  std::size_t sends = 0;
  std::size_t max_message_size = 0;
  std::size_t concurrent_sends = 1;
  std::size_t concurrent_receives = 1;
  std::size_t accesses = 0;
  std::size_t cancels_one_in = 0;
  bool cancels_receives = true;  ///< Cancelling can mask a receive that would never complete.
  duration max_delay{};
};

/// An application on one end. It sends, receives and accesses the peer's memory, and records the results.
class simulated_application {
 public:
  struct send_record {
    std::string bytes;
    std::optional<status> result;
  };

  simulated_application(simulator& event_loop, node& local_node, workload config);

  void start(simulated_application& peer);
  void close();
  void cancel_all();
  void revoke();
  void drop();

  /// Whether every operation has completed.
  [[nodiscard]] bool is_idle() const noexcept { return pending_.empty(); }

  std::deque<send_record> sends;
  std::vector<std::string> received;
  std::optional<status> receive_end_status;
  std::optional<status> shutdown_result;
  std::size_t adds_started = 0;
  std::size_t adds_confirmed = 0;
  std::size_t accesses_left;
  std::set<std::uint64_t> notified_puts;  ///< The values of the successful puts that have carried a notification.
  std::set<std::uint64_t> received_notifications;
  std::vector<std::uint64_t> memory;  ///< Exposed: a counter, followed by the target of puts.
  grant_id grant;
  bool closed = false;
  bool revoking = false;

 private:
  struct pending_operation {
    std::shared_ptr<operation> op;
    std::string storage;
    std::vector<segment> slices;
    std::function<void(pending_operation&)> continuation;
    bool completed = false;
    time_point cancelled_at = never;
  };

  template <class Op>
  Op& create_operation(std::string storage, std::function<void(Op&, std::string&)> continuation);
  void on_complete(operation& op);
  void schedule_action(void (simulated_application::*action)());

  void send_next();
  void receive_next();
  void on_received(receive_operation& op, const std::string& storage);
  void access_next();
  void put_and_check();
  void on_notification(std::uint64_t value);
  void start_fetch_add();
  void set_target(remote_transfer& op, transfer::opcode kind, std::size_t offset) const;
  void scatter_at_random(remote_transfer& op);
  void fence_after(remote_transfer& put);
  [[nodiscard]] bool should_continue(status result);
  void record_cancellation();
  void close_if_done();

  simulator& simulator_;
  node& node_;
  workload workload_;
  simulated_application* peer_ = nullptr;
  std::map<operation*, pending_operation> pending_;
  std::uint64_t last_id_ = 0;
  operation_id last_received_ = operation_id::none;
  // The latest put. Its notification is its id.
  operation_id put_id_ = operation_id::none;
  std::size_t put_offset_ = 0;
  std::string put_data_;
  bool shutting_down_ = false;
};

}  // namespace weft::simulation
