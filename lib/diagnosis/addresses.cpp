#include "diagnosis/addresses.hpp"

#include <unistd.h>

#include <cstdlib>

#include "diagnosis/machine.hpp"
#include "diagnosis/messages.hpp"
#include "diagnosis/ports.hpp"
#include "diagnosis/provider_registry.hpp"

namespace weft::detail::ofi {
namespace {

std::string get_interface_name(const std::vector<nic_port>& ports) {
  return ports.empty() ? "an interface" : ports.front().interface;
}

// Selects the ports that have the address `local`. If verbs needs an RDMA port and none is, returns `non_rdma_error`
// with the interface name appended to its `problem`.
port_selection select_local_ports(std::string_view provider, const socket_address& local,
                                  const std::vector<nic_port>& ports, finding non_rdma_error) {
  auto local_ports = filter_ports_by_name(ports, local.host());
  if (local_ports.empty()) local_ports = filter_ports_by_name(ports, find_interface(local));
  if (is_verbs(provider) && filter_rdma_ports(local_ports).empty()) {
    const std::string choices = format_addresses(filter_rdma_ports(ports));
    non_rdma_error.problem += get_interface_name(local_ports) + ", which is not an RDMA port";
    non_rdma_error.cure =
        "Use the tcp provider" + (choices.empty() ? "" : ", or the network of an RDMA port: " + choices);
    return {.error = std::move(non_rdma_error)};
  }
  if (local_ports.empty()) return {};
  nic_port first = local_ports.front();
  if (!is_verbs(provider)) first.device.clear();
  return {std::move(local_ports), explain_port(first, addressing::ip)};
}

// An interface that is down has no routes, so match `peer` against each interface's subnet.
std::optional<finding> explain_down_port(const socket_address& peer, const std::vector<nic_port>& ports) {
  for (const auto& local : get_local_addresses(interface_filter::all)) {
    if (!local.address.is_same_network(peer, local.prefix)) continue;
    for (nic_port port : filter_ports_by_name(ports, local.name)) {
      port.device.clear();
      if (!port.is_up()) return explain_port(port, addressing::ip);
    }
  }
  return std::nullopt;
}

}  // namespace

port_selection select_source_ports(std::string_view provider, const socket_address& source,
                                   const std::vector<nic_port>& ports) {
  if (source.is_wildcard()) return {};
  const std::string host = source.host();
  if (!is_local(source)) {
    const std::string choices = format_addresses(is_verbs(provider) ? filter_rdma_ports(ports) : ports);
    return {.error = finding{cause::address_not_local,
                             {host},
                             host + " is not an address of this machine",
                             "Use 0.0.0.0 for every port" + (choices.empty() ? "" : ", or one of " + choices)}};
  }
  return select_local_ports(provider, source, ports,
                            {.kind = cause::address_not_local, .subjects = {host}, .problem = host + " is on "});
}

port_selection select_destination_ports(std::string_view provider, const socket_address& peer,
                                        const std::optional<socket_address>& source,
                                        const std::vector<nic_port>& ports) {
  const std::string host = peer.host();
  const bool is_bound = source && !source->is_wildcard();
  if (is_bound) {
    if (auto source_selection = select_source_ports(provider, *source, ports); source_selection.error)
      return source_selection;
  }
  const auto route_source = find_source_address(peer);
  if (!route_source) {
    if (auto down_port = explain_down_port(peer, ports)) return {.error = std::move(down_port)};
    return {.error = finding{cause::no_route,
                             {host},
                             "this machine has no route to " + host,
                             "Check the address, or add a route with `ip route add`"}};
  }
  port_selection selection = select_local_ports(
      provider, is_bound && !route_source->is_loopback() ? *source : *route_source, ports,
      {.kind = cause::no_route, .subjects = {host}, .problem = "the route to " + host + " goes through "});
  if (!selection.error && is_neighbour_unresolved(host)) {
    selection.error = {cause::no_route,
                       {host},
                       host + " did not respond to the last ARP request on " + get_interface_name(selection.ports),
                       "Check the address, and that the host is up"};
  }
  return selection;
}

finding explain_port_in_use(std::uint16_t port) {
  const std::string number = std::to_string(port);
  return {cause::address_in_use,
          {number},
          "port " + number + " is already in use",
          "Choose another port, or 0 for any; `ss -ltnp` and `rdma resource show cm_id` show its owner"};
}

finding explain_privileged_port(std::uint16_t port) {
  const std::string number = std::to_string(port);
  return {cause::no_permission,
          {number},
          "this user has no permission to bind port " + number,
          "Choose a port from 1024 up, or grant CAP_NET_BIND_SERVICE"};
}

finding explain_rejected_port(const char* service) {
  const auto port = static_cast<std::uint16_t>(std::strtoul(service, nullptr, 10));
  return port < IPPORT_RESERVED && ::geteuid() != 0 ? explain_privileged_port(port) : explain_port_in_use(port);
}

std::string format_addresses(const std::vector<nic_port>& ports) {
  constexpr std::size_t max_item_count = 8;
  std::vector<std::string> items;
  for (const auto& port : ports) {
    if (!port.is_up() || port.addresses.empty()) continue;
    items.push_back(port.addresses.front() + " (" + port.interface + (port.device.empty() ? "" : ", " + port.device) +
                    ')');
  }
  if (items.size() > max_item_count) {
    items.resize(max_item_count);
    items.emplace_back("more");
  }
  return format_list(items);
}

}  // namespace weft::detail::ofi
