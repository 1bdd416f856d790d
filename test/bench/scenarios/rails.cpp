// Two network namespaces joined by veth links, which the tbf qdisc limits to a rate that two cores can saturate.

#include <optional>

#include "on_asio/implementations.hpp"
#include "support/network.hpp"

namespace bench {
namespace {

constexpr const char* first_gigabit = "192.168.1.17";
constexpr const char* second_gigabit = "192.168.2.17";
constexpr const char* quarter_gigabit = "192.168.3.17";

constexpr int rail_rounds = 3;  // The qdisc and the timeout determine the results, so rounds vary little.

struct rail_network {
  rail_network() {
    server.add_veth_link(client, "rail1", "192.168.1.17/24", "192.168.1.18/24");
    server.add_veth_link(client, "rail2", "192.168.2.17/24", "192.168.2.18/24");
    server.add_veth_link(client, "rail3", "192.168.3.17/24", "192.168.3.18/24");
    set_qdisc("rail1", "tbf rate 1gbit burst 128kb latency 50ms");
    set_qdisc("rail2", "tbf rate 1gbit burst 128kb latency 50ms");
    set_qdisc("rail3", "tbf rate 250mbit burst 128kb latency 50ms");
  }

  void set_qdisc(const std::string& interface, const std::string& qdisc) const {
    const std::string command = "tc qdisc replace dev " + interface + " root " + qdisc;
    server.run(command);
    client.run(command);
  }

  weft::test::network_namespace server;
  weft::test::network_namespace client;
};

std::optional<rail_network> network;

// Recreated before each run, since the failover run disables a link. The run's two processes inherit it.
std::string create_rail_network(const settings& /*options*/) {
  std::string skip_reason = weft::test::network_namespace::get_skip_reason();
  if (skip_reason.empty()) network.emplace();
  return skip_reason;
}

implementation across_network(const implementation& base) {
  const auto on_host = [](const weft::test::network_namespace rail_network::* host,
                          const std::function<void(session&)>& body) {
    return [host, body](session& run) {
      const auto namespace_guard = ((*network).*host).enter();
      body(run);
    };
  };
  return {base.name, on_host(&rail_network::server, base.server), on_host(&rail_network::client, base.client),
          create_rail_network};
}

implementation over_rails(std::string title, std::vector<std::string> hosts) {
  return across_network(on_asio::messages(
      {.transport_type = on_asio::transport::channel, .name = std::move(title), .rails = std::move(hosts)}));
}

const registration equal_rails({
    .name = "rails/equal",
    .title = "4 MiB messages over two rails of 1 Gbit/s",
    .reported_metric = mebibytes_per_second(),
    .entries = {{over_rails("both", {first_gigabit, second_gigabit})},
                {over_rails("one", {first_gigabit}), at_least(1.8)}},
    .sizes = {4 * mebibyte},
    .max_rounds = rail_rounds,
});

const registration unequal_rails({
    .name = "rails/unequal",
    .title = "4 MiB messages over rails of 1 and 0.25 Gbit/s, where 0.9 of their sum is 1.125 times the faster",
    .reported_metric = mebibytes_per_second(),
    .entries = {{over_rails("both", {first_gigabit, quarter_gigabit})},
                {over_rails("faster", {first_gigabit}), at_least(1.125)},
                {over_rails("slower", {quarter_gigabit})}},
    .sizes = {4 * mebibyte},
    .max_rounds = rail_rounds,
});

const registration rail_failover({
    .name = "rails/failover",
    .title = "the longest pause when one of two rails silently begins to drop everything",
    .reported_metric = max_stall_time(),
    .entries = {{across_network(on_asio::failover({.transport_type = on_asio::transport::channel,
                                                   .rails = {first_gigabit, second_gigabit}},
                                                  [] { network->set_qdisc("rail1", "pfifo limit 0"); })),
                 at_most(2000)}},
    .sizes = {mebibyte},
    .max_rounds = rail_rounds,
});

}  // namespace
}  // namespace bench
