#pragma once

#include <array>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "channel/protocol/session.hpp"
#include "simulator.hpp"

namespace weft::simulation {

class node;

class simulated_link;

/// The transport behaviour of a simulated link.
struct link_properties {
  bool pins_memory = false;
  /// A packet requires a posted receive, and a write is applied after its completion.
  bool is_nic = false;
  bool closes_slowly = false;
  std::size_t allocation_failure_one_in = 0;  ///< A registration or an extra receive fails with probability 1 in this.
  bool is_local_socket = false;               ///< Main rails carry long payloads, and report a short round trip.
};

/// One end of a `simulated_link`.
class simulated_rail final : public access_rail {
 public:
  simulated_rail(simulated_link& link, std::size_t side);

  void start(observer& rail_observer) override { observer_ = &rail_observer; }
  packet_ptr allocate(std::size_t size) override { return packet_ptr::allocate_on_heap(size); }
  void send(packet_ptr outgoing) override;
  std::size_t send_with_payload(packet_ptr outgoing, const_segment payload) override;
  bool defers_packets() override { return sends_in_flight_ > 0; }
  void configure_receives(std::size_t size, std::size_t count) override;
  void start_access(rma_transfer& op) override;
  std::optional<registered_memory> register_memory(segment slice, segment buffer,
                                                   registration_purpose purpose) override;
  rma_address expose(const persistent_memory& /*grant*/) override {
    throw std::logic_error("the node opens its own grants");
  }
  void close() noexcept override;
  [[nodiscard]] bool is_closed() const noexcept override { return state_ == state::closed; }
  [[nodiscard]] std::optional<std::chrono::milliseconds> get_idle_time() const noexcept override;
  [[nodiscard]] std::optional<std::chrono::microseconds> get_min_round_trip() const noexcept override {
    return capabilities_.sends_payloads_directly ? std::optional(10us) : std::nullopt;
  }
  [[nodiscard]] const connection_info& get_connection_info() const noexcept override { return info_; }
  [[nodiscard]] traffic_stats& get_counters() noexcept override { return counters_; }

  /// Delivers a packet to this end.
  void receive(const_segment bytes);
  /// Reports a rail failure to this end. Packets that it has sent may still arrive.
  void report_failure();
  /// Emulates an RDM rail, whose attempt to open a bulk rail ends when it closes.
  void enable_bulk_rail_opening() noexcept { capabilities_.opens_bulk_rail = true; }
  /// Whether a transfer of this end overlaps `memory`.
  [[nodiscard]] bool references_memory(segment memory) const noexcept;

  [[nodiscard]] std::size_t get_receive_size() const noexcept { return receive_size_; }
  [[nodiscard]] std::size_t get_receive_count() const noexcept { return receives_.size(); }

 private:
  friend simulated_link;
  enum class state { unconnected, open, closing, closed };

  [[nodiscard]] simulated_rail& get_peer() const noexcept;
  void post_receives();
  void complete_transfer(transfer& op);
  void apply_delayed_writes();

  simulated_link& link_;
  std::size_t side_;
  node& node_;
  observer* observer_ = nullptr;
  state state_ = state::unconnected;
  connection_info info_;
  traffic_stats counters_;
  std::map<transfer*, std::vector<segment>> accesses_;
  std::deque<std::size_t> receives_;  // Sizes of the posted receives.
  std::size_t receive_size_;
  std::size_t planned_receives_ = 0;
  std::uint16_t sent_ = 0;
  std::vector<std::function<void()>> delayed_writes_;
};

/// Two ordered pipes with a delay and a rate. A stalled link delivers its queued data when the stall ends.
class simulated_link {
 public:
  simulated_link(simulator& event_loop, rail_id id, std::array<node*, 2> nodes, double bytes_per_second,
                 link_properties properties = {});

  /// Attaches each end after its own random delay.
  void connect();
  void connect(std::size_t side);
  /// Requires that nothing is in flight with a longer delay.
  void set_delay(duration delay) noexcept { delay_ = delay; }
  void stall(duration length) { stalled_until_ = simulator_.now() + length; }
  /// Stops all delivery, and reports a failure to each end after its own random delay.
  void disconnect();
  [[nodiscard]] bool is_healthy() const noexcept;

  const rail_id id;

 private:
  friend simulated_rail;

  struct pipe {
    std::deque<std::function<void()>> items;
    time_point busy_until;
  };

  void transmit(std::size_t destination_side, std::size_t size, std::function<void()> on_arrival);
  void deliver(std::size_t destination_side);

  simulator& simulator_;
  std::array<node*, 2> nodes_;
  link_properties properties_;
  double rate_;
  duration delay_;
  std::array<pipe, 2> pipes_;
  time_point stalled_until_;
  time_point last_delivery_;
  bool is_disconnected_ = false;

 public:
  std::array<simulated_rail, 2> rails{{{*this, 0}, {*this, 1}}};
};

/// A session and its host, which checks the session's memory accesses.
class node final : public session_host {
 public:
  static constexpr std::uint64_t raw_base_address = 0x10000;

  node(simulator& event_loop, const negotiated_parameters& parameters)
      : protocol(*this, parameters), simulator_(event_loop) {}

  void attach(rail_id id, simulated_rail& end);

  [[nodiscard]] bool has_rail() const noexcept { return !rails_.empty(); }

  grant_id expose(segment memory);
  void revoke(grant_id grant);
  void drop(grant_id grant);
  /// Discards the unread notifications of `grant`.
  void read_notifications(grant_id grant);

  /// Lets the peer read `memory` on `rail` for the lifetime of the result.
  registered_memory open_for_reading(rail_id rail, segment memory);
  /// Validates an incoming remote access, and returns its target memory.
  segment resolve(rail_id rail, rma_address remote_address, std::size_t size, bool writes);

  /// Whether this side's rails or its peer can still access any of `memory`.
  [[nodiscard]] bool references_memory(segment memory) const noexcept;

  session protocol;
  std::function<void(operation&)> on_complete;
  std::function<void(std::uint64_t)> on_notification;
  std::function<void(rail_id)> on_rail_lost;
  std::function<void(const_segment)> on_send;
  std::function<bool(rail_id main_rail)> on_bulk_requested;  ///< If unset, no bulk rail opens.
  bool has_pending_work = false;
  bool is_memory_inaccessible = false;  ///< As after the truncation of a file that every buffer maps.
  std::size_t mapped_file_one_in = 0;
  std::optional<status> ended;
  std::string ended_text;
  std::set<grant_id> revoked;
  std::size_t notification_limit = 1024;
  std::map<grant_id, std::vector<std::uint64_t>> unread_notifications;
  // Maintained by the application, which has one put pending at a time.
  std::size_t puts_completed = 0;
  std::set<std::size_t> puts_succeeded;
  std::size_t latest_applied_put = 0;

 private:
  struct memory_window {
    segment memory;
    rail_id rail;
    std::weak_ptr<const void> registration;
    grant_id grant = grant_id::none;
  };

  time_point now() override { return simulator_.now(); }
  void set_session_timer(time_point expiry_time) override;
  void complete(operation& op, status result) override;
  void set_work_pending(bool is_needed) override { has_pending_work = is_needed; }
  void set_error_text(const std::string& /*text*/) override {}
  bool has_memory_fault(std::span<const segment> /*buffers*/, bool /*is_write*/) override {
    return is_memory_inaccessible;
  }
  bool may_map_file(std::span<const segment> /*buffers*/) override { return simulator_.one_in(mapped_file_one_in); }
  void on_rail_closed(rail_id rail, status cause) override;
  std::optional<std::uint16_t> admit_bulk_rail(rail_id main_rail) override {
    return dial_bulk_rail(main_rail, 0) ? std::optional<std::uint16_t>(0) : std::nullopt;
  }
  bool dial_bulk_rail(rail_id main_rail, std::uint16_t /*port*/) override {
    return on_bulk_requested && on_bulk_requested(main_rail);
  }
  std::optional<grant_view> find_grant(grant_id grant) override;
  std::optional<grant_view> find_raw_grant(rma_address start, std::size_t size, remote_access required) override;
  std::optional<rma_address> open_grant(grant_id grant, rail_id rail) override;
  void on_revoked(grant_id grant) override { revoked.insert(grant); }
  std::size_t request_notification_space(grant_id grant, std::size_t credit) override;
  void push_notification(grant_id grant, std::uint64_t value) override;
  void on_port(std::string_view /*address*/) override {}
  void on_ended(status cause, const std::string& text) override;

  simulator& simulator_;
  std::map<rail_id, simulated_rail*> rails_;
  std::array<rail_id, 2 * max_paths> latest_{};
  std::map<grant_id, segment> grants_;
  std::vector<memory_window> windows_;  // By key.
  std::uint64_t timer_generation_ = 0;
  std::uint64_t grant_count_ = 0;
};

}  // namespace weft::simulation
