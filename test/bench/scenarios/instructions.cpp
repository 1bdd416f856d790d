// Counts by callgrind, of round trips with both ends in one thread.

#include <rdma/fabric.h>

#include <boost/version.hpp>

#include <cstdlib>

#include "harness/callgrind.hpp"
#include "on_asio/implementations.hpp"

namespace bench {
namespace {

using on_asio::transport;

constexpr double operations_per_round_trip = 4;

implementation counted_round_trips(on_asio::configuration config) {
  config.one_thread = true;
  // Some providers visit every connection in each poll, which takes long under callgrind.
  implementation counted =
      callgrind::with_instruction_count(on_asio::round_trips(config), config.idle_count > 0 ? 4 : 32);
  if (config.idle_count > 1000 && FI_VERSION_LT(fi_version(), FI_VERSION(1, 22))) {
    counted.prepare = [](const settings& /*options*/) { return "would take many minutes before libfabric 1.22"; };
  }
  return counted;
}

// Another compiler or Boost inlines differently.
target on_reference_toolchain(target bound) {
#if __GNUC__ == 16 && BOOST_VERSION / 100 == 1081
  return bound;
#else
  return unenforced(std::move(bound));
#endif
}

const registration own_instructions({
    .name = "instructions/own",
    .title = "for each send or receive of 64 bytes",
    .reported_metric = instructions_per_operation(operations_per_round_trip),
    .entries = {{counted_round_trips({transport::msg_endpoint, "msg_endpoint"}), on_reference_toolchain(at_most(435))},
                {counted_round_trips({transport::channel, "channel"}), on_reference_toolchain(at_most(574))},
                {counted_round_trips({.transport_type = transport::channel,
                                      .name = "channel on shared memory",
                                      .use_shared_memory = true})},
                {counted_round_trips({transport::rdm_on_shm, "rdm_endpoint on shm"}),
                 on_reference_toolchain(at_most(668))},
                {counted_round_trips({transport::rdm_on_rxm, "rdm_endpoint on ofi_rxm"})}},
    .comparison_mode = comparison::none,
});

implementation on_strict_nic(on_asio::configuration config) {
  implementation counted = counted_round_trips(std::move(config));
  counted.client = [count = counted.client](session& run) {
    ::setenv("LD_PRELOAD", WEFT_STRICT_NIC, 1);  // For callgrind's process, which has both ends.
    count(run);
  };
  return counted;
}

const registration nic_instructions({
    .name = "instructions/nic",
    .title = "for each send or receive of 64 bytes, where memory is registered and receives are credited",
    .reported_metric = instructions_per_operation(operations_per_round_trip),
    .entries = {{on_strict_nic({transport::msg_endpoint, "msg_endpoint on a NIC"}),
                 on_reference_toolchain(at_most(479))},
                {on_strict_nic({transport::channel, "channel on a NIC"}), on_reference_toolchain(at_most(550))}},
    .comparison_mode = comparison::none,
});

implementation on_shared_memory(implementation (*workload)(const on_asio::configuration&), const std::string& name,
                                std::size_t batch_count) {
  return callgrind::with_instruction_count(
      workload({.transport_type = transport::channel, .name = name, .use_shared_memory = true, .one_thread = true}),
      batch_count);
}

// The warm-up outlasts the millisecond for which the queue of the bootstrap connection is still polled.
const registration round_trip_instructions({
    .name = "instructions/local-round-trip",
    .title = "for each send or receive of 64 bytes on shared memory, with those of Asio and libc",
    .reported_metric = instructions_excluding_provider(4),
    .entries = {{on_shared_memory(on_asio::round_trips, "co_await", 512), on_reference_toolchain(at_most(510))}},
    .comparison_mode = comparison::none,
});

// The sender's lead, of up to a window, differs between the start and the end of the count. Over 64 windows or more,
// that changes the result by less than 2.
const registration streaming_instructions({
    .name = "instructions/local-streaming",
    .title = "the same, for messages in one direction",
    .reported_metric = instructions_excluding_provider(2),
    .entries = {{on_shared_memory(on_asio::messages, "co_await", 8192), on_reference_toolchain(at_most(438))},
                {on_shared_memory(on_asio::immediate_messages, "try_send and try_receive", 4096),
                 on_reference_toolchain(at_most(157))}},
    .comparison_mode = comparison::none,
});

scenario make_idle_scenario(const std::string& layer, transport transport_type) {
  const auto with_idle = [&](std::size_t idle_count, const std::string& name) {
    return counted_round_trips(
        {.transport_type = transport_type, .name = layer + " among " + name, .idle_count = idle_count});
  };
  return {
      .name = "instructions/idle-" + layer,
      .title = "for each send or receive of 64 bytes, on one connection among idle ones",
      .reported_metric = instructions_per_operation(operations_per_round_trip),
      .entries = {{with_idle(0, "none")},
                  {with_idle(1000, "1,000"), at_most(1.1)},
                  {with_idle(10'000, "10,000"), at_most(1.1)}},
      .comparison_mode = comparison::growth,
  };
}

const registration idle_msg_instructions(make_idle_scenario("msg", transport::msg_endpoint));
const registration idle_channel_instructions(make_idle_scenario("channel", transport::channel));

}  // namespace
}  // namespace bench
