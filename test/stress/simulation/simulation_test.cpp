// Two ends of a channel in virtual time, with random delays, cancellations, closes and faults, for many seeds.
// WEFT_SEED runs one seed, and WEFT_SEEDS sets how many are run.

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "application.hpp"
#include "support/settings.hpp"

namespace weft::simulation {
namespace {

constexpr duration peer_timeout = 10s;
constexpr duration rail_timeout = 1s;

enum class listener_state { open, unreliable, closed, firewalled };

struct scenario {
  /// Divides the number of seeds, so that no scenario dominates the run time.
  [[nodiscard]] std::uint64_t get_relative_cost() const noexcept {
    if (late_claims) return 25;
    if (pushes) return 8;
    return stall_count > 0 && listener != listener_state::open ? 4 : 1;
  }

  framing kind = framing::messages;
  std::size_t paths = 1;
  bool cancels = true;
  bool early_close = false;
  bool late_claims = false;     ///< A few messages, of which many are too long to be claimed early.
  bool large_packets = false;   ///< Growable packets, with windows and messages large enough to grow them.
  bool pushes = false;          ///< Most large messages are pushed. Requires `large_packets`.
  std::size_t fault_count = 0;  ///< Each affects one rail while another is healthy.
  bool total_outage = false;    ///< All rails fail together, permanently.
  listener_state listener = listener_state::open;
  std::size_t bulk_fault_count = 0;  ///< Each breaks only a bulk rail.
  std::size_t stall_count = 0;       ///< Stalls of 3 s on all rails.
};

class scenario_run {
 public:
  scenario_run(std::uint64_t seed, scenario config) : simulator_(seed), scenario_(config) {
    const auto make_side_parameters = [&] {
      const std::size_t window = scenario_.large_packets ? simulator_.random_below(scenario_.pushes ? 300'000 : 600'000)
                                                         : simulator_.random_log_uniform(100'000);
      return negotiated_parameters::side_parameters{min_window + window, 8U << 20U, peer_timeout, rail_timeout};
    };
    const std::size_t packet_size =
        (scenario_.large_packets ? 16U << 10U : min_packet_size) + simulator_.random_log_uniform(16'000);
    negotiated_parameters parameters{scenario_.kind,         scenario_.paths > 1,   packet_size, 30s,
                                     make_side_parameters(), make_side_parameters()};
    link_properties_ = {.pins_memory = simulator_.one_in(2),
                        .is_nic = !scenario_.large_packets && packet_size < (16U << 10U) && simulator_.one_in(2),
                        .closes_slowly = scenario_.stall_count == 0 && simulator_.one_in(4),
                        .allocation_failure_one_in = simulator_.random_below(4) * 3,
                        .is_local_socket = scenario_.pushes};
    for (const std::size_t index : {0U, 1U}) {
      parameters.is_client = index == 0;
      node& created_node = nodes_[index].emplace(simulator_, parameters);
      if (scenario_.pushes) created_node.mapped_file_one_in = 5;
      users_[index].emplace(
          simulator_, created_node,
          workload{
              .sends = simulator_.random_below(scenario_.late_claims ? 8 : 30),
              .max_message_size = scenario_.pushes ? 600'000
                                  : scenario_.late_claims
                                      ? 8U << 20U
                                      : simulator_.random_size(scenario_.large_packets ? 800'000 : 200'000),
              .concurrent_sends = 1 + simulator_.random_below(4),
              .concurrent_receives = scenario_.kind == framing::bytes ? 1 : 1 + simulator_.random_below(4),
              .accesses = simulator_.random_below(10),
              .cancels_one_in = scenario_.cancels ? simulator_.random_below(6) * 2 : 0,
              .cancels_receives = !simulator_.one_in(3),
              .max_delay = simulator_.random_duration(scenario_.large_packets && !scenario_.pushes ? 300ms : 10ms)});
      std::swap(parameters.local, parameters.peer);
    }
    nodes_[0]->on_rail_lost = [this](rail_id lost) {
      simulator_.schedule_after(50ms, [this, lost] { dial(get_path_index(lost)); });
    };
    nodes_[0]->on_bulk_requested = [this](rail_id main_rail) {
      simulator_.schedule_after(simulator_.random_duration(2ms),
                                [this, main_rail] { dial_bulk(get_path_index(main_rail)); });
      return true;
    };
    nodes_[1]->on_bulk_requested = [this](rail_id /*main_rail*/) {
      return scenario_.listener != listener_state::closed;
    };
    for (std::size_t path = 0; path < scenario_.paths; ++path) dial(path);
  }

  void run() {
    while (!nodes_[0]->has_rail() || !nodes_[1]->has_rail()) simulator_.run_next_event();
    users_[0]->start(*users_[1]);
    users_[1]->start(*users_[0]);

    std::multimap<std::uint64_t, std::function<void()>> scheduled_faults;
    const auto random_step = [&] { return simulator_.get_step_count() + simulator_.random_log_uniform(3000); };
    for (auto& user : users_) {
      if (simulator_.one_in(3)) scheduled_faults.emplace(random_step(), [&user] { user->revoke(); });
      if (scenario_.cancels && simulator_.one_in(2)) {
        // A rail that closes slowly applies writes until it has closed, which only a revocation waits for.
        scheduled_faults.emplace(random_step(),
                                 [this, &user] { link_properties_.closes_slowly ? user->revoke() : user->drop(); });
      }
      for (std::size_t count = scenario_.cancels ? simulator_.random_below(4) : 0; count > 0; --count)
        scheduled_faults.emplace(random_step(), [&user] { user->cancel_all(); });
      if (scenario_.early_close && simulator_.random_below(3) > 0)
        scheduled_faults.emplace(random_step(), [&user] { user->close(); });
    }
    for (std::size_t fault = 0; fault < scenario_.fault_count; ++fault)
      scheduled_faults.emplace(random_step(), [this] { break_main_rail(); });
    for (std::size_t fault = 0; fault < scenario_.bulk_fault_count; ++fault)
      scheduled_faults.emplace(random_step(), [this] { break_bulk_rail(); });
    for (std::size_t count = 0; count < scenario_.stall_count; ++count)
      scheduled_faults.emplace(random_step(), [this] { stall_all_rails(); });
    if (scenario_.total_outage) scheduled_faults.emplace(random_step(), [this] { start_total_outage(); });

    while (!is_finished()) {
      require(simulator_.run_next_event() && simulator_.now() < time_point(2h), "there is no deadlock");
      if (!scheduled_faults.empty() && scheduled_faults.begin()->first <= simulator_.get_step_count())
        scheduled_faults.extract(scheduled_faults.begin()).mapped()();
    }
    check_delivery(0);
    check_delivery(1);
  }

  std::size_t broken_rail_count = 0;

 private:
  void dial(std::size_t path) {
    if (outage_start_time_ || nodes_[0]->ended) return;
    const double rate = 1e7 * static_cast<double>(1 + simulator_.random_log_uniform(100));
    links_.push_back(std::make_shared<simulated_link>(simulator_, make_rail_id(++serial_, path),
                                                      std::array{&*nodes_[0], &*nodes_[1]}, rate, link_properties_));
    links_.back()->connect();
  }

  void dial_bulk(std::size_t path) {
    if (nodes_[0]->ended) return;
    if (scenario_.listener == listener_state::firewalled) {
      return simulator_.schedule_after(3s, [this, path] {
        if (!nodes_[0]->ended) nodes_[0]->protocol.on_bulk_failed(path, {status::timed_out, "injected dial timeout"});
      });
    }
    if (outage_start_time_ || (scenario_.listener == listener_state::unreliable && simulator_.one_in(2))) {
      return nodes_[0]->protocol.on_bulk_failed(
          path, {simulator_.one_in(2) ? status::timed_out : status::connection_refused, "injected dial failure"});
    }
    const double rate = 1e7 * static_cast<double>(1 + simulator_.random_log_uniform(100));
    links_.push_back(std::make_shared<simulated_link>(simulator_, make_bulk_id(++serial_, path),
                                                      std::array{&*nodes_[0], &*nodes_[1]}, rate, link_properties_));
    links_.back()->stall(stall_end_time_ - simulator_.now());
    links_.back()->connect();
  }

  void break_bulk_rail() {
    simulated_link& target_link = *links_.back();
    if (!is_bulk(target_link.id) || !target_link.is_healthy()) return;
    ++broken_rail_count;
    if (!scenario_.cancels && simulator_.one_in(2)) return target_link.stall(5h);
    simulator_.one_in(2) ? target_link.disconnect() : target_link.rails.at(simulator_.random_below(2)).report_failure();
  }

  void stall_all_rails() {
    if (simulator_.now() < stall_end_time_ + 1s) return;
    stall_end_time_ = simulator_.now() + 3s;
    for (const auto& link : links_) link->stall(3s);
    if (simulator_.one_in(2)) users_.at(simulator_.random_below(2))->cancel_all();
  }

  void break_main_rail() {
    std::vector<simulated_link*> healthy_links;
    for (const auto& link : links_) {
      if (link->is_healthy() && !is_bulk(link->id)) healthy_links.push_back(link.get());
    }
    // Either end may abandon a once-stalled rail at any later time, so it never counts as healthy again.
    std::erase_if(healthy_links, [&](simulated_link* link) { return suspect_links_.contains(link); });
    if (healthy_links.size() < 2) return;
    simulated_link& target_link = *healthy_links[simulator_.random_below(healthy_links.size())];
    suspect_links_.insert(&target_link);
    ++broken_rail_count;
    const std::array<duration, 3> stalls{simulator_.random_duration(rail_timeout),
                                         rail_timeout + simulator_.random_duration(rail_timeout), 5h};
    if (simulator_.one_in(4)) return target_link.disconnect();
    target_link.stall(stalls.at(simulator_.random_below(stalls.size())));
    if (simulator_.one_in(2)) {
      const duration wait = simulator_.random_duration(5ms);
      target_link.stall(wait + simulator_.random_duration(5ms));
      simulator_.schedule_after(
          wait, [&target_link, side = simulator_.random_below(2)] { target_link.rails.at(side).report_failure(); });
    }
  }

  void start_total_outage() {
    outage_start_time_ = simulator_.now();
    const bool reports_failure = simulator_.one_in(2);
    for (const auto& link : links_) reports_failure ? link->disconnect() : link->stall(5h);
    simulator_.schedule_after(peer_timeout + 100ms, [this] {
      require(nodes_[0]->ended && nodes_[1]->ended, "a total outage ends both sessions");
    });
  }

  [[nodiscard]] bool is_finished() const {
    return std::ranges::all_of(users_, [](const auto& user) { return user->closed && user->is_idle(); }) &&
           std::ranges::all_of(nodes_, [](const auto& simulated_node) { return simulated_node->ended.has_value(); });
  }

  void check_delivery(std::size_t sender_index) {
    const simulated_application& sender = *users_[sender_index];
    const simulated_application& receiver = *users_[1 - sender_index];
    if (!outage_start_time_ && nodes_[sender_index]->ended != status::ok)
      throw std::logic_error("the session failed: " + nodes_[sender_index]->ended_text);
    if (!outage_start_time_ && !scenario_.early_close)
      require(receiver.receive_end_status == status::eof, "the receiver gets eof");
    require(receiver.memory[0] >= sender.adds_confirmed && receiver.memory[0] <= sender.adds_started,
            "the counter is between the confirmed and the started fetch-adds");
    require(outage_start_time_ || scenario_.early_close || receiver.revoking ||
                std::ranges::includes(receiver.received_notifications, sender.notified_puts),
            "every successful put has notified");

    std::vector<std::string> sent;
    for (const auto& send : sender.sends) {
      if (send.result == status::ok) sent.push_back(send.bytes);
    }
    const bool reached_eof = receiver.receive_end_status == status::eof;
    if (scenario_.kind == framing::bytes) {
      const auto in = std::accumulate(receiver.received.begin(), receiver.received.end(), std::string());
      const auto out = std::accumulate(sent.begin(), sent.end(), std::string());
      return require(reached_eof ? in == out : out.starts_with(in) || (outage_start_time_ && in.starts_with(out)),
                     "bytes arrive once and in order");
    }
    // A rendezvous message may be delivered just before the outage, although its send fails.
    const auto [in, out] = std::ranges::mismatch(receiver.received, sent);
    auto unconfirmed = sender.sends.begin();
    for (auto extra_message = in; extra_message != receiver.received.end(); ++extra_message, ++unconfirmed) {
      unconfirmed = std::find_if(unconfirmed, sender.sends.end(), [&](const auto& send) {
        return send.result != status::ok && send.bytes == *extra_message;
      });
      require(outage_start_time_ && out == sent.end() && unconfirmed != sender.sends.end(),
              "messages arrive exactly once, complete and in order");
    }
    require(!reached_eof || out == sent.end(), "eof follows all that was sent");
  }

  simulator simulator_;
  scenario scenario_;
  link_properties link_properties_;
  std::array<std::optional<node>, 2> nodes_;
  std::array<std::optional<simulated_application>, 2> users_;
  std::vector<std::shared_ptr<simulated_link>> links_;
  std::set<simulated_link*> suspect_links_;
  std::uint32_t serial_ = 0;
  std::optional<time_point> outage_start_time_;
  time_point stall_end_time_;
};

/// Returns the number of broken rails.
std::size_t run_seeds(scenario config) {
  const std::uint64_t first = test::get_env_integer("WEFT_SEED", 1);
  const std::uint64_t count =
      std::getenv("WEFT_SEED") ? 1 : test::get_env_integer("WEFT_SEEDS", 1000) / config.get_relative_cost();
  std::size_t broken = 0;
  for (std::uint64_t seed = first; seed < first + count; ++seed) {
    scenario_run simulation(seed, config);
    try {
      simulation.run();
    } catch (const std::logic_error& violation) {
      ADD_FAILURE() << "with WEFT_SEED=" << seed << " this invariant was violated: " << violation.what();
      break;
    }
    broken += simulation.broken_rail_count;
  }
  return broken;
}

TEST(Simulation, MessagesArriveOnceAndInOrder) { run_seeds({.cancels = false}); }
TEST(Simulation, CancellationLosesNothing) { run_seeds({}); }
TEST(Simulation, CloseDeliversSentMessages) { run_seeds({.early_close = true}); }
TEST(Simulation, EarlyAndLateClaimsInterleave) {
  run_seeds({.early_close = true, .late_claims = true, .stall_count = 1});
}
TEST(Simulation, DeadLinkEndsEveryOperation) { run_seeds({.early_close = true, .total_outage = true}); }
TEST(Simulation, StreamBytesArriveInOrder) { run_seeds({.kind = framing::bytes, .early_close = true}); }
TEST(Simulation, PacketsGrowAndShrink) { run_seeds({.early_close = true, .large_packets = true}); }
TEST(Simulation, StreamPacketsGrowAndShrink) { run_seeds({.kind = framing::bytes, .large_packets = true}); }
TEST(Simulation, PushedAndReadMessagesInterleave) {
  run_seeds({.large_packets = true, .pushes = true, .bulk_fault_count = 2, .stall_count = 1});
  run_seeds({.early_close = true, .large_packets = true, .pushes = true});
  run_seeds({.large_packets = true, .pushes = true, .total_outage = true});
}
TEST(Simulation, ToleratesReorderingAcrossRails) { run_seeds({.paths = 3, .early_close = true}); }
TEST(Simulation, OneOfTwoRailsStallsOrFails) { EXPECT_GT(run_seeds({.paths = 2, .fault_count = 4}), 0U); }
TEST(Simulation, MultipleRailsFailDuringClose) {
  EXPECT_GT(run_seeds({.paths = 4, .early_close = true, .fault_count = 8}), 0U);
}
TEST(Simulation, StreamsSurviveFailover) {
  EXPECT_GT(run_seeds({.kind = framing::bytes, .paths = 3, .fault_count = 4}), 0U);
}
TEST(Simulation, DeadlinesHoldAndGrantsAreDroppedWhilePeerIsStalled) {
  run_seeds({.stall_count = 3});
  run_seeds({.kind = framing::bytes, .paths = 2, .stall_count = 3});
}

TEST(Simulation, DeadlinesHoldWithoutBulkRails) {
  for (const listener_state listener : {listener_state::closed, listener_state::firewalled})
    run_seeds({.listener = listener, .stall_count = 3});
  run_seeds({.paths = 2, .listener = listener_state::unreliable, .bulk_fault_count = 8, .stall_count = 3});
}

TEST(Simulation, FailedBulkRailsAreReopened) {
  EXPECT_GT(run_seeds({.cancels = false, .bulk_fault_count = 8}), 0U);
  EXPECT_GT(run_seeds({.early_close = true, .bulk_fault_count = 8}), 0U);
}

TEST(Simulation, CopiesThroughFramesWithoutBulkRails) {
  run_seeds({.early_close = true, .listener = listener_state::closed});
  EXPECT_GT(run_seeds({.paths = 2, .fault_count = 2, .listener = listener_state::unreliable, .bulk_fault_count = 4}),
            0U);
}

TEST(Simulation, LosingAllRailsFailsChannel) { run_seeds({.paths = 2, .fault_count = 1, .total_outage = true}); }

}  // namespace
}  // namespace weft::simulation
