// A channel on psm3 over sockets, between two network namespaces.

#include <cstdlib>
#include <optional>

#include "on_asio/implementations.hpp"
#include "raw/rdm.hpp"
#include "support/network.hpp"

namespace bench {
namespace {

struct psm3_network {
  psm3_network() { server.add_veth_link(client, "psm", "192.168.1.17/24", "192.168.1.18/24"); }

  weft::test::network_namespace server;
  weft::test::network_namespace client;
};

std::optional<psm3_network> psm3_hosts;

std::string create_psm3_network(const settings& /*options*/) {
  if (std::getenv("WEFT_ON_PSM3_HOST") == nullptr) return "needs a libfabric with psm3: ./dev bench --psm3";
  psm3_hosts.emplace();
  return {};
}

implementation on_psm3(const implementation& base) {
  const auto on_host = [](const weft::test::network_namespace psm3_network::* host,
                          const std::function<void(session&)>& body) {
    return [host, body](session& run) {
      const auto namespace_guard = ((*psm3_hosts).*host).enter();
      weft::test::mount_private_sysfs();
      // weft sets this too, so the hand-written loop gets the same benefit.
      ::setenv("PSM3_TCP_SKIPPOLL_COUNT", "0:0", 0);
      body(run);
    };
  };
  return {base.name, on_host(&psm3_network::server, base.server), on_host(&psm3_network::client, base.client),
          create_psm3_network};
}

on_asio::configuration psm3_channel(on_asio::configuration config = {}) {
  config.transport_type = on_asio::transport::channel;
  config.provider = "psm3";
  config.rails = {"192.168.1.17"};
  return config;
}

const registration psm3_round_trip({
    .name = "psm3/round-trip",
    .title = "a 64-byte message and its echo",
    .reported_metric = microseconds_per_operation(),
    .entries = {{on_psm3(on_asio::round_trips(psm3_channel()))},
                {on_psm3(raw::rdm_round_trips(raw::rdm_provider::psm3)), at_most(1.2)}},
});

const registration psm3_bandwidth({
    .name = "psm3/bandwidth",
    .title = "1 MiB messages",
    .reported_metric = mebibytes_per_second(),
    .entries = {{on_psm3(on_asio::messages(psm3_channel({.pipelined = true})))},
                {on_psm3(raw::rdm_messages(raw::rdm_provider::psm3)), at_least(0.9)}},
    .sizes = {mebibyte},
});

const registration psm3_idle({
    .name = "psm3/idle",
    .title = "an idle channel",
    .reported_metric = cpu_percent(),
    .entries = {{on_psm3(on_asio::idle_connections(psm3_channel({.idle_count = 1}))), under(2)}},
    .comparison_mode = comparison::none,
    .duration_factor = 38,  // By default, the time between two heartbeats.
    .max_rounds = 3,
});

}  // namespace
}  // namespace bench
