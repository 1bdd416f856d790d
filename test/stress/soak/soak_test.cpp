// Two persistent processes and a third that is killed repeatedly, all exchanging traffic. WEFT_SEED and
// WEFT_SOAK_SECONDS configure the run.

#include <gtest/gtest.h>

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <sstream>
#include <thread>

#include "stress/soak/node.hpp"
#include "stress/soak/traffic_generator.hpp"
#include "support/settings.hpp"
#include "support/tools.hpp"

namespace weft::test::soak {
namespace {

using namespace std::chrono_literals;
using std::chrono::steady_clock;

class Soak : public testing::Test {
 protected:
  process start(const char* name) {
    return node.start({directory.path(""), std::to_string(generator.next_value()), name});
  }

  // The sleeps only generate load; no ordering depends on them.
  void kill_targets_for(steady_clock::duration duration) {
    for (const auto end = steady_clock::now() + duration; steady_clock::now() < end; ++kill_count) {
      ::alarm(240);
      process target_process = start("target");
      target_process.read_line();
      std::this_thread::sleep_for(1ms * generator.next_below(2000));
      if (generator.next_below(4) == 0) {
        target_process.suspend();
        std::this_thread::sleep_for(1ms * generator.next_below(500));
      }
      const process_result ended = target_process.kill();
      ASSERT_EQ(ended.status, -SIGKILL) << ended;
    }
  }

  std::array<std::string, 2> signal_both_nodes() {
    for (const process& persistent_node : persistent_nodes) persistent_node.signal(SIGUSR1);
    return {persistent_nodes[0].read_line(), persistent_nodes[1].read_line()};
  }

  std::array<node_counters, 2> collect_counters() {
    signal_both_nodes();
    const auto lines = signal_both_nodes();
    std::array<node_counters, 2> counters;
    for (const std::size_t side : {0U, 1U}) {
      std::istringstream numbers(lines[side]);
      counters[side].for_each([&](std::uint64_t& count) { numbers >> count; });
      EXPECT_TRUE(numbers) << lines[side];
    }
    return counters;
  }

  temporary_directory directory;
  traffic_generator generator{get_env_integer("WEFT_SEED", 1)};
  std::array<process, 2> persistent_nodes{start("left"), start("right")};
  std::uint64_t kill_count = 0;
};

TEST_F(Soak, NoLossDuplicationOrResourceGrowth) {
  const std::chrono::milliseconds length = 1s * get_env_integer("WEFT_SOAK_SECONDS", uses_verbs() ? 20 : 4);
  const auto rounds = std::clamp<std::int64_t>(length / 1min, 2, 20);
  // In the first minutes, weft's free lists and the provider's pools are still growing to their steady size.
  const std::uint64_t heap_tolerance = (length < 10min ? 32U : 2U) << 20U;
  std::array<node_counters, 2> latest;
  std::array<node_counters, 2> early_peak;
  for (process& persistent_node : persistent_nodes) persistent_node.read_line();

  for (std::int64_t round = 0; round < rounds; ++round) {
    if (round > 0) signal_both_nodes();
    ASSERT_NO_FATAL_FAILURE(kill_targets_for(length / rounds));
    latest = collect_counters();
    std::cout << "round " << round + 1 << " of " << rounds << ": " << latest[0].connections + latest[1].connections
              << " connections, " << latest[0].interruptions + latest[1].interruptions << " interruptions, "
              << latest[0].rdm_messages_sent + latest[1].rdm_messages_sent << " RDM messages, "
              << latest[0].subscriptions + latest[1].subscriptions << " subscriptions, " << kill_count << " kills";
    for (const std::size_t side : {0U, 1U}) {
      const node_counters& current = latest[side];
      node_counters& peak = early_peak[side];
      std::cout << "; " << current.descriptors << " descriptors, " << current.heap_bytes / 1024 << " KiB of heap, "
                << current.rss_bytes / 1024 << " KiB resident, " << current.trimmed_bytes / 1024 << " KiB after a trim";
      EXPECT_EQ(current.calls, latest[1 - side].calls_served);
      EXPECT_EQ(current.rdm_messages_sent, latest[1 - side].rdm_messages_received);
      if (round < rounds / 2) {
        peak.descriptors = std::max(peak.descriptors, current.descriptors);
        peak.heap_bytes = std::max(peak.heap_bytes, current.heap_bytes);
      }
      // A second completion queue opens when the number of concurrent connections first exceeds a small limit.
      EXPECT_LE(current.descriptors, peak.descriptors + (length < 10min ? 8 : 0));
      EXPECT_LE(current.heap_bytes, peak.heap_bytes + heap_tolerance);
    }
    std::cout << '\n' << std::flush;
  }
  EXPECT_GT(latest[0].calls, 0U);
  EXPECT_GT(latest[0].rdm_messages_sent, 0U);
  EXPECT_GT(latest[0].interruptions + latest[1].interruptions, 0U);
}

}  // namespace
}  // namespace weft::test::soak
