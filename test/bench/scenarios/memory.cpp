#include <rdma/fabric.h>

#include "on_asio/calls.hpp"
#include "on_asio/implementations.hpp"
#include "raw/loops.hpp"

namespace bench {
namespace {

using on_asio::transport;

// A free list may still grow, and a queue allocates once when it sleeps after 32 busy polls. Neither is a per-operation
// cost, which would give 1 or more.
entry expect_no_allocations(const implementation& subject) { return {subject, under(0.1)}; }

const registration small_allocations({
    .name = "allocations/small",
    .title = "at both ends, for each 64-byte round trip or message",
    .reported_metric = allocations_per_operation(),
    .entries = {expect_no_allocations(on_asio::round_trips({transport::msg_endpoint, "msg_endpoint"})),
                expect_no_allocations(on_asio::messages({transport::msg_endpoint, "msg_endpoint, 64 outstanding"})),
                expect_no_allocations(on_asio::round_trips({transport::channel, "channel"})),
                expect_no_allocations(on_asio::round_trips(
                    {.transport_type = transport::channel, .name = "channel, into a message", .owned_messages = true})),
                expect_no_allocations(on_asio::messages({transport::channel, "channel, one direction"})),
                expect_no_allocations(on_asio::small_calls({transport::channel, "a call"})),
                expect_no_allocations(on_asio::small_calls({transport::channel, "64 calls with deadlines"},
                                                           {.depth = 64, .deadline = true})),
                // After an idle period, a send allocates for a liveness check. A starved peer would cause many.
                expect_no_allocations(on_asio::round_trips(
                    {.transport_type = transport::rdm_on_shm, .name = "rdm_endpoint on shm", .one_thread = true}))},
    .comparison_mode = comparison::none,
});

// One large transfer can cause 32 busy polls, so with sleeping enabled the count would depend on system load.
const registration large_allocations({
    .name = "allocations/large",
    .title = "at both ends, for each transfer of 1 MiB",
    .reported_metric = allocations_per_operation(),
    .entries = {expect_no_allocations(
                    on_asio::puts({.transport_type = transport::msg_endpoint, .name = "put", .never_sleeps = true})),
                expect_no_allocations(
                    on_asio::gets({.transport_type = transport::msg_endpoint, .name = "get", .never_sleeps = true})),
                // Each message has a registration of its own, for which the provider allocates.
                {on_asio::messages({.transport_type = transport::channel, .name = "channel", .never_sleeps = true}),
                 unenforced(under(0.1))}},
    .comparison_mode = comparison::none,
    .sizes = {mebibyte},
});

scenario make_msg_memory_scenario(side measured, const std::string& side_name) {
  return {
      .name = "memory/msg-" + side_name,
      .title = "heap for each msg_endpoint at the " + side_name + " end of 1,000",
      .reported_metric = heap_per_connection(),
      .entries = {{on_asio::connection_memory({.transport_type = transport::msg_endpoint, .idle_count = 1000},
                                              measured)},
                  {raw::connection_memory(1000, measured), under(2048)}},
      .comparison_mode = comparison::difference,
  };
}

const registration accepting_memory(make_msg_memory_scenario(side::accepting, "accepting"));
const registration connecting_memory(make_msg_memory_scenario(side::connecting, "connecting"));

scenario make_linear_memory_scenario(const std::string& name, transport transport_type, std::optional<target> bound) {
  return {
      .name = "memory/" + name,
      .title = "heap for each connection at the accepting end, the provider's included",
      .reported_metric = heap_per_connection(),
      .entries = {{on_asio::connection_memory({.transport_type = transport_type, .name = "1,000", .idle_count = 1000},
                                              side::accepting),
                   std::move(bound)},
                  {on_asio::connection_memory(
                       {.transport_type = transport_type, .name = "10,000", .idle_count = 10'000}, side::accepting),
                   at_most(1.1)}},
      .comparison_mode = comparison::growth,
  };
}

// From 1.18, the tcp provider allocates this many more bytes for the receive that a channel keeps posted.
const double provider_overhead = FI_VERSION_LT(fi_version(), FI_VERSION(1, 18)) ? 0 : 16 * kibibyte;

const registration msg_linear(make_linear_memory_scenario("msg-linear", transport::msg_endpoint, std::nullopt));
const registration channel_linear(make_linear_memory_scenario("channel-linear", transport::channel,
                                                              at_most(91 * kibibyte + provider_overhead)));

}  // namespace
}  // namespace bench
