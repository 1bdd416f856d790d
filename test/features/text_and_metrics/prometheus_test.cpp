#include <weft/prometheus.hpp>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cstdint>
#include <numeric>

#include "support/provider.hpp"
#include "support/tools.hpp"

namespace weft::test {
namespace {

using testing::HasSubstr;

const port_stats busy_port{.provider = "verbs",
                           .domain = "mlx5_0",
                           .traffic = {.bytes_sent = UINT64_MAX, .credit_stalls = 3},
                           .connections = 2,
                           .registered_bytes = 4096};

TEST(Prometheus, LabelsEachPortAndKeepsEveryDigit) {
  const std::string text = to_prometheus(fabric_stats{.ports = {busy_port}, .traffic = {}, .wakeups = 7});
  EXPECT_THAT(text, HasSubstr("# TYPE weft_port_sent_bytes_total counter\n"
                              "weft_port_sent_bytes_total{provider=\"verbs\",port=\"mlx5_0\"} 18446744073709551615\n"));
  EXPECT_THAT(text, HasSubstr("# TYPE weft_port_registered_bytes gauge\n"
                              "weft_port_registered_bytes{provider=\"verbs\",port=\"mlx5_0\"} 4096\n"));
  EXPECT_THAT(text, HasSubstr("\nweft_fabric_wakeups_total 7\n"));
  EXPECT_EQ(to_prometheus(prometheus_metrics{}), "");
}

TEST(Prometheus, ExportsEveryCounter) {
  std::array<std::uint64_t, sizeof(traffic_stats) / sizeof(std::uint64_t)> counts{};
  std::iota(counts.begin(), counts.end(), 1000);
  const std::string text =
      to_prometheus(prometheus_metrics{.connections = {{"a", std::bit_cast<traffic_stats>(counts)}}});
  for (const std::uint64_t count : counts) {
    EXPECT_THAT(text, HasSubstr("{connection=\"a\"} " + std::to_string(count) + "\n"));
  }
}

TEST(Prometheus, SumsDomainsOfOnePort) {
  EXPECT_THAT(to_prometheus(fabric_stats{.ports = {busy_port, busy_port}, .traffic = {}}),
              HasSubstr(" counter\nweft_port_credit_stalls_total{provider=\"verbs\",port=\"mlx5_0\"} 6\n#"));
}

TEST(Prometheus, PromtoolAcceptsSeveralObjectsWithSpecialCharacters) {
  const fabric_stats one{.ports = {busy_port}, .traffic = {}};
  const rpc::server_stats calls{.methods = {{"\"\n", {.calls = 3, .errors = 1, .latency = {.buckets = {1, 2}}}}}};
  const std::string text = to_prometheus(prometheus_metrics{.fabrics = {{"0", one}, {"1", one}},
                                                            .listeners = {{"a\"b\\c\n\xff", {.accepted = 5}}},
                                                            .connections = {{"} 1\nforged 1", {}}},
                                                            .servers = {{"a", calls}, {"b", calls}}});
  EXPECT_THAT(text, HasSubstr(R"(weft_listener_accepted_total{listener="a\"b\\\\c\\x0a\\xff"} 5)"));
  if (uses_verbs())
    return;  // The output is independent of the provider, and promtool is slow to start under emulation.
  const process_result result = check_metrics(text);
  if (result.status == command_not_found) GTEST_SKIP() << "promtool is not in PATH; ./dev test provides it";
  EXPECT_EQ(result.status, 0) << result;
  EXPECT_NE(check_metrics(text + "unfinished{\n").status, 0);
}

}  // namespace
}  // namespace weft::test
