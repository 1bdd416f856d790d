// Round trips, with a core for each end.

#include "on_asio/implementations.hpp"
#include "raw/loops.hpp"
#include "raw/rdm.hpp"
#include "raw/ucx.hpp"

namespace bench {
namespace {

using on_asio::transport;

const registration msg_round_trip({
    .name = "msg/round-trip",
    .title = "a 64-byte message and its echo",
    .reported_metric = microseconds_per_operation(),
    .entries = {{on_asio::round_trips({transport::msg_endpoint})},
                {raw::round_trips(), at_most(1.1)},
                {ucx::round_trips(ucx::release::newest), at_most(1)},
                {ucx::round_trips(ucx::release::system), at_most(1)},
                {on_asio::round_trips(on_asio::asio_tcp())},
                {on_asio::round_trips(on_asio::asio_tcp_polled())}},
});

const registration channel_round_trip({
    .name = "channel/round-trip",
    .title = "a 64-byte message and its echo",
    .reported_metric = microseconds_per_operation(),
    .entries = {{on_asio::round_trips({transport::channel})},
                {raw::round_trips(), at_most(1.08)},
                {ucx::round_trips(ucx::release::newest)},
                {ucx::round_trips(ucx::release::system)},
                {on_asio::round_trips(on_asio::asio_tcp())},
                {on_asio::round_trips(on_asio::asio_tcp_polled())}},
});

scenario make_sleeping_scenario(const std::string& layer, transport transport_type) {
  return {
      .name = layer + "/sleeping",
      .title = "a 64-byte round trip with busy_poll at 0",
      .reported_metric = microseconds_per_operation(),
      .entries = {{on_asio::round_trips({.transport_type = transport_type, .sleeping = true})},
                  {raw::sleeping_round_trips(raw::wait_object::any), at_most(1.1)},
                  {raw::sleeping_round_trips(raw::wait_object::descriptor), at_most(1.1)},
                  {on_asio::round_trips(on_asio::asio_tcp())}},
  };
}

const registration msg_sleeping(make_sleeping_scenario("msg", transport::msg_endpoint));
const registration channel_sleeping(make_sleeping_scenario("channel", transport::channel));

const registration rxm_round_trip({
    .name = "rdm/round-trip-rxm",
    .title = "a tagged 64-byte message and its echo without introductions, on ofi_rxm",
    .reported_metric = microseconds_per_operation(),
    .entries = {{on_asio::round_trips({.transport_type = transport::rdm_on_rxm, .introductions = false})},
                {raw::rdm_round_trips(raw::rdm_provider::rxm), at_most(1.15)},
                {raw::rdm_round_trips_with_descriptor()},
                {on_asio::round_trips({transport::rdm_on_rxm, "weft, with introductions"})}},
});

const registration shm_round_trip({
    .name = "rdm/round-trip-shm",
    .title = "a tagged 64-byte message and its echo, with provider shm named",
    .reported_metric = microseconds_per_operation(),
    .entries = {{on_asio::round_trips({transport::rdm_on_shm})},
                {raw::rdm_round_trips(raw::rdm_provider::shm), at_most(1.3)},
                {on_asio::round_trips({.transport_type = transport::rdm_on_shm,
                                       .name = "weft, no introductions",
                                       .introductions = false})}},
});

}  // namespace
}  // namespace bench
