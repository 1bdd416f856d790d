#include "stress/faults/trial.hpp"

#include <unistd.h>

#include <iostream>
#include <thread>

#include "stress/faults/fault_injector.hpp"
#include "stress/faults/heap.hpp"
#include "support/provider.hpp"
#include "support/resources.hpp"

namespace weft::test::faults {

// Runs on a new thread, because weft's free lists are freed at thread exit.
void trial::run(remote_peer& peer, const parameters& config, const std::function<void(trial&)>& body) {
  // librdmacm opens each device when it is first used, and keeps it.
  static bool is_warm = !uses_verbs();
  if (!std::exchange(is_warm, true)) trial(peer, {}).verify_and_close();

  ::alarm(240);  // A test has many trials, so each restarts the watchdog.
  const std::size_t descriptors = count_open_descriptors();
  const std::size_t objects = fault_injector::get_open_object_count();
  const std::ptrdiff_t blocks = heap::get_live_block_count();
  std::exception_ptr thrown;
  std::thread([&] {
    try {
      trial current_trial(peer, config);
      body(current_trial);
      current_trial.verify_and_close();
    } catch (...) {
      heap::disarm();
      thrown = std::current_exception();
    }
  }).join();
  if (thrown) std::rethrow_exception(thrown);
  const std::ptrdiff_t leaked_blocks = heap::get_live_block_count() - blocks;
  // A failure message stays allocated.
  if (!testing::Test::HasFailure()) {
    EXPECT_EQ(leaked_blocks, 0);
  }
  EXPECT_EQ(fault_injector::get_open_object_count(), objects) << "libfabric objects or registrations have leaked";
  EXPECT_EQ(count_open_descriptors(), descriptors);
}

trial::trial(remote_peer& peer_process, const parameters& config)
    : peer(peer_process), fabric_(events_->context.get_executor(), peer_process.get_local_options()) {
  // The provider of RDM rails has no `msg_endpoint`.
  fabric_options msg_options = peer.get_local_options();
  msg_options.provider = get_test_provider();
  const fabric msg_fabric = uses_rdm_rails() ? fabric(fabric_.get_executor(), msg_options) : fabric_;
  for (auto& endpoint : unrelated_endpoints_)
    endpoint = object_adapter::create(object_type::msg_endpoint, msg_fabric, peer.get_local_host(), {});
  unrelated_endpoints_[0]->set_peer_address(unrelated_endpoints_[1]->listen());
  int connected = 0;
  const completion count{std::make_shared<std::function<void(error_code)>>([&](error_code ec) { connected += !ec; })};
  unrelated_endpoints_[0]->start(operation_type::connect, {}, count);
  unrelated_endpoints_[1]->start(operation_type::accept, {}, count);
  events_->run_until([&] { return connected == 2; });
  const auto on_complete = [this](error_code ec) { unrelated_result_ = ec; };
  unrelated_endpoints_[1]->start(operation_type::receive, asio::buffer(received_),
                                 {std::make_shared<std::function<void(error_code)>>(on_complete)});

  for (const matrix_row& row : config.rows) {
    const bool is_cold = config.cold_handshakes && row.is_handshake();
    const fabric probe_fabric = is_cold ? fabric(fabric_.get_executor(), peer.get_local_options()) : fabric_;
    probes.emplace_back(row, probe::environment{peer, *events_, probe_fabric, config.peer_timeout});
  }
}

bool trial::run_until_or_timeout(std::chrono::milliseconds timeout,
                                 const std::function<bool(const probe&)>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  events_->context.restart();
  const auto work = asio::make_work_guard(events_->context);
  while (!std::ranges::all_of(probes, std::cref(condition))) {
    const auto start = std::chrono::steady_clock::now();
    if (start > deadline) return false;
    events_->context.run_one_for(5ms);
    max_handler_duration = std::max(max_handler_duration, std::chrono::steady_clock::now() - start);
  }
  return true;
}

void trial::wait_for_all(const std::function<bool(const probe&)>& condition, const char* description) {
  if (run_until_or_timeout(process::default_timeout / 2, condition)) return;
  heap::disarm();
  for (const probe& current_probe : probes)
    EXPECT_TRUE(condition(current_probe)) << current_probe.row.name << " did not " << description;
  throw std::runtime_error(std::string("timed out waiting for the probes to ") + description);
}

void trial::poll() {
  events_->context.restart();
  for (int iteration = 0; iteration < 16 && events_->context.poll_one() > 0; ++iteration) {
  }
}

void trial::destroy_context() {
  events_.reset();
  EXPECT_FALSE(unrelated_result_);
  for (probe& current_probe : probes) current_probe.expect_abandoned();
}

void trial::check_unrelated_connection() {
  EXPECT_FALSE(unrelated_result_) << "the unrelated connection's receive completed: " << unrelated_result_->message();
  std::string sent = "!";
  bool is_sent = false;
  const auto on_complete = [&](error_code /*ec*/) { is_sent = true; };
  unrelated_endpoints_[0]->start(operation_type::send, asio::buffer(sent),
                                 {std::make_shared<std::function<void(error_code)>>(on_complete)});
  events_->run_until([&] { return is_sent && unrelated_result_; });
  EXPECT_THAT(*unrelated_result_, Is(success)) << "on the unrelated connection";
  EXPECT_EQ(received_, sent);
}

void trial::verify_and_close() {
  peer.restore_link();
  peer.thaw();
  for (probe& current_probe : probes) current_probe.trigger_peer();
  for (int round = 0; round < 3; ++round) {
    for (const probe& current_probe : probes) current_probe.sync_with_peer();
    if (events_) poll();
  }
  if (events_) check_unrelated_connection();

  for (probe& current_probe : probes) {
    current_probe.destroy_object();
    current_probe.release_peer();
  }
  unrelated_endpoints_ = {};
  if (events_) {
    // The endpoint that RDM rails share stays open with its fabric.
    events_->run_until([] { return fault_injector::get_open_endpoint_count() <= (uses_rdm_rails() ? 1U : 0U); });
    events_->run_to_completion();
  }
  for (const probe& current_probe : probes) {
    EXPECT_TRUE(current_probe.get_memory().is_untouched())
        << current_probe.row.name << " had its buffer written after completion";
    EXPECT_FALSE(fault_injector::is_used_by_provider(current_probe.get_memory().get_bytes())) << current_probe.row.name;
  }
}

result_counters::result_counters() { counts_.reserve(64); }

result_counters::~result_counters() {
  for (const auto& [result, count] : counts_) std::cout << "  " << count << " x " << result.message() << '\n';
}

void result_counters::record(const probe& completed, const allowed_results& allowed) {
  const error_code result = completed.get_result();
  EXPECT_TRUE(std::ranges::count(allowed, result) > 0)
      << completed.row.name << " completed with unexpected result: " << result.message();
  const auto counter = std::ranges::find(counts_, result, [](const auto& entry) { return entry.first; });
  ++(counter == counts_.end() ? counts_.emplace_back(result, 0) : *counter).second;
}

int result_counters::get_failure_count() const {
  int total = 0;
  for (const auto& [result, count] : counts_) total += result ? count : 0;
  return total;
}

}  // namespace weft::test::faults
