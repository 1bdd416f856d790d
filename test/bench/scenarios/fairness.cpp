// The effect of polling on other handlers and other processes.

#include "on_asio/implementations.hpp"

namespace bench {
namespace {

using on_asio::transport;

scenario make_contention_scenario(const std::string& name, const std::string& description, transport transport_type,
                                  placement core_placement) {
  return {
      .name = name,
      .title = "a 64-byte round trip, " + description,
      .reported_metric = microseconds_per_operation(),
      .entries = {{on_asio::round_trips({transport_type})},
                  {on_asio::round_trips(
                       {.transport_type = transport_type, .name = "weft, busy_poll at 0", .sleeping = true}),
                   at_most(1.5)}},
      .core_placement = core_placement,
  };
}

scenario make_one_core_scenario(const std::string& layer, transport transport_type) {
  return make_contention_scenario(layer + "/one-core", "with both ends on one core", transport_type,
                                  placement::one_core);
}

scenario make_oversubscribed_scenario(const std::string& layer, transport transport_type) {
  const std::string description = "with " + std::to_string(2 * oversubscribed_pair_count) + " processes on two cores";
  return make_contention_scenario(layer + "/oversubscribed", description, transport_type, placement::oversubscribed);
}

const registration msg_one_core(make_one_core_scenario("msg", transport::msg_endpoint));
const registration channel_one_core(make_one_core_scenario("channel", transport::channel));
const registration shm_one_core(make_one_core_scenario("rdm/shm", transport::rdm_on_shm));
const registration msg_oversubscribed(make_oversubscribed_scenario("msg", transport::msg_endpoint));
const registration channel_oversubscribed(make_oversubscribed_scenario("channel", transport::channel));

scenario make_timer_scenario(const std::string& name, const std::string& messages, std::size_t size) {
  const auto make_entry = [](transport transport_type, const char* title) {
    return entry{on_asio::messages({.transport_type = transport_type, .name = title, .has_timer = true}), under(200)};
  };
  return {
      .name = name,
      .title = "the median lateness of a 1 ms timer, while the server floods the client with " + messages,
      .reported_metric = timer_lateness(),
      .entries = {make_entry(transport::channel, "channel"),
                  make_entry(transport::msg_endpoint, "msg_endpoint"),
                  {on_asio::messages(
                      {.transport_type = transport::tcp_socket, .name = "Asio TCP", .has_timer = true})}},
      .comparison_mode = comparison::none,
      .sizes = {size},
  };
}

const registration timer_small(make_timer_scenario("timer/small", "64-byte messages", small_size));
const registration timer_large(make_timer_scenario("timer/large", "1 MiB messages", mebibyte));

const registration light_traffic({
    .name = "cpu/light-traffic",
    .title = "100 round trips of 64 bytes a second",
    .reported_metric = cpu_percent(),
    .entries = {{on_asio::light_traffic({transport::channel, "channel"}), under(5)},
                {on_asio::light_traffic({transport::msg_endpoint, "msg_endpoint"}), under(5)},
                {on_asio::light_traffic({transport::rdm_on_rxm, "rdm_endpoint on ofi_rxm"}), under(5)},
                {on_asio::light_traffic({transport::rdm_on_shm, "rdm_endpoint on shm"}), under(5)},
                {on_asio::light_traffic(on_asio::asio_tcp())}},
    .comparison_mode = comparison::none,
    .duration_factor = 5,
});

const registration idle_cpu({
    .name = "cpu/idle",
    .title = "1,000 idle channels",
    .reported_metric = cpu_percent(),
    .entries = {{on_asio::idle_connections({.transport_type = transport::channel, .idle_count = 1000}), under(2)},
                {on_asio::idle_connections({.transport_type = transport::channel,
                                            .name = "weft, shared memory",
                                            .use_shared_memory = true,
                                            .idle_count = 1000}),
                 under(2)}},
    .comparison_mode = comparison::none,
    .duration_factor = 38,  // By default, the time between two heartbeats.
    .max_rounds = 3,
});

}  // namespace
}  // namespace bench
