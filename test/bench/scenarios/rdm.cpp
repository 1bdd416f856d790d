// An `rdm_endpoint` with introductions: against the channel that it runs on, and with many peers.

#include "on_asio/implementations.hpp"
#include "on_asio/rdm_peers.hpp"
#include "raw/ucx.hpp"

namespace bench::rdm_scenarios {
namespace {

using on_asio::transport;

const registration local_round_trip({
    .name = "rdm/round-trip-local",
    .title = "a tagged 64-byte message and its echo, on one host",
    .reported_metric = microseconds_per_operation(),
    .entries = {{on_asio::round_trips({.transport_type = transport::rdm, .use_shared_memory = true})},
                {on_asio::round_trips(
                     {.transport_type = transport::channel, .name = "a channel", .use_shared_memory = true}),
                 at_most(1.25)},
                {ucx::round_trips(ucx::release::newest, ucx::transport::shared_memory), at_most(1.4)}},
});

const registration round_trip({
    .name = "rdm/round-trip",
    .title = "a tagged 64-byte message and its echo",
    .reported_metric = microseconds_per_operation(),
    .entries = {{on_asio::round_trips({transport::rdm})},
                {on_asio::round_trips({transport::channel, "a channel"}), at_most(1.25)},
                {on_asio::round_trips(
                     {.transport_type = transport::rdm, .name = "weft, 1,000 more peers", .idle_count = 1000}),
                 at_least(0.91)}},
});

implementation make_peers(const std::string& name, auto measure, std::size_t count, bool use_shared_memory) {
  return {name, [](session& run) { run.wait_until_finished(); },
          [=](session& run) {
            const rdm_peers::cost total =
                measure({.provider = use_shared_memory ? "" : run.options().provider}, run.options().host, count);
            run.result().operations = total.peer_count;
            run.result().seconds = total.seconds;
            run.result().heap_bytes = total.rss_bytes;
            run.finish();
          }};
}

const registration peers({
    .name = "rdm/peers",
    .title = "the time and the resident memory for each peer that connects and exchanges a message",
    .reported_metric = {metric::kind::time,
                        microseconds_per_operation().primary,
                        {{"KiB", [](const measurement& run) { return run.heap_bytes / run.operations / 1024; }}}},
    .entries = {{make_peers("4,096 on one endpoint", rdm_peers::measure_server, 4096, false)},
                {make_peers("all-to-all among 64", rdm_peers::measure_all_to_all, 64, false)},
                {make_peers("all-to-all among 64, on one host", rdm_peers::measure_all_to_all, 64, true)}},
    .comparison_mode = comparison::none,
    .max_rounds = 1,
});

}  // namespace
}  // namespace bench::rdm_scenarios
