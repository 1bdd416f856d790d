// An `rpc::client` with several servers.

#include "on_asio/replicas.hpp"

namespace bench::replicas {
namespace {

implementation make_subject(std::string name, bool use_shared_memory, on_asio::replica_style style) {
  return on_asio::replicated_calls(
      {.transport_type = on_asio::transport::channel, .name = std::move(name), .use_shared_memory = use_shared_memory},
      style);
}

scenario make_overhead_scenario(std::string name, bool use_shared_memory) {
  return {.name = std::move(name),
          .title = "a 64-byte call to one of three replicas",
          .reported_metric = microseconds_per_operation(),
          .entries = {{make_subject("three replicas", use_shared_memory, {})},
                      {make_subject("one server", use_shared_memory, {.server_count = 1}), at_most(1.1)},
                      {make_subject("round robin over three clients", use_shared_memory, {.uses_round_robin = true})}}};
}

scenario make_slow_replica_scenario(std::string name, std::size_t depth) {
  const on_asio::replica_style round_robin{.depth = depth, .has_slow_server = true, .uses_round_robin = true};
  return {
      .name = std::move(name),
      .title = "calls to three replicas, of which one is ten times slower, " + std::to_string(depth) + " outstanding",
      .reported_metric = {metric::kind::time,
                          {"µs at the 99th percentile", [](const measurement& run) { return run.p99_seconds * 1e6; }}},
      .entries = {{make_subject("weft", false, {.depth = depth, .has_slow_server = true})},
                  {make_subject("round robin", false, round_robin), at_most(0.5)}},
      .duration_factor = 4};
}

const registration tcp_overhead(make_overhead_scenario("rpc/replicas", false));
const registration shared_memory_overhead(make_overhead_scenario("rpc/local-replicas", true));
const registration slow_replica(make_slow_replica_scenario("rpc/slow-replica", 1));
const registration slow_replica_under_load(make_slow_replica_scenario("rpc/slow-replica-many", 32));

}  // namespace
}  // namespace bench::replicas
