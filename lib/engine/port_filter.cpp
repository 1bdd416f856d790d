#include "engine/port_filter.hpp"

#include <net/if.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>

#include "base/descriptor.hpp"
#include "base/text.hpp"
#include "diagnosis/failures.hpp"

namespace weft::detail::ofi {
namespace {

// Every interface query needs a socket. Without a free descriptor, the interface list appears empty.
void throw_if_descriptors_exhausted() {
  const descriptor socket(::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (!socket) throw make_system_failure("cannot list the network interfaces");
}

}  // namespace

port_filter::port_filter(const std::vector<std::string>& names, const provider_candidates& connected,
                         const provider* connectionless) {
  for (const std::string& untrimmed : names) {
    const std::string name(trim(untrimmed));
    const auto previous_count = addresses_.size();
    if (::if_nametoindex(name.c_str()) != 0) {
      interfaces_.push_back(name);
      continue;
    }
    if (const auto address = socket_address::from_numeric({name, 0}); address && is_local(*address)) {
      addresses_.push_back(*address);
    }
    for (const auto& provider : connected) addresses_.append_range(provider->get_domain_addresses(name));
    if (connectionless) addresses_.append_range(connectionless->get_domain_addresses(name));
    if (addresses_.size() > previous_count) continue;
    const auto is_named = [&](const fi_info* entry) { return get_domain_name(*entry) == name; };
    if (connectionless && std::ranges::any_of(connectionless->get_domains(), is_named)) {
      domains_.push_back(name);
      continue;
    }
    throw_if_descriptors_exhausted();
    throw explain_interface(name);
  }
}

bool domain_matches_interface(const fi_info& domain, const std::string& interface) {
  const std::string name(get_domain_name(domain));
  return !interface.empty() &&
         (name == interface ||
          ::access(("/sys/class/infiniband/" + name + "/device/net/" + interface).c_str(), F_OK) == 0);
}

// Interfaces that match no domain only restrict the bootstrap connection.
std::vector<const fi_info*> port_filter::get_allowed_domains(const provider& source) const {
  std::vector<const fi_info*> named = source.get_domains();
  std::erase_if(named, [&](const fi_info* entry) {
    return !std::ranges::contains(domains_, get_domain_name(*entry)) &&
           std::ranges::none_of(interfaces_,
                                [&](const std::string& name) { return domain_matches_interface(*entry, name); });
  });
  return named.empty() ? source.get_domains() : named;
}

bool port_filter::allows(const socket_address& local) const {
  if (allows(interface_address{{}, local})) return true;
  if (interfaces_.empty()) return false;
  const std::string interface = find_interface(local);
  if (interface.empty()) throw_if_descriptors_exhausted();
  return allows(interface_address{interface, local});
}

bool port_filter::allows(const interface_address& port) const noexcept {
  return (interfaces_.empty() && addresses_.empty()) || std::ranges::contains(interfaces_, port.name) ||
         std::ranges::any_of(addresses_, [&](const auto& address) { return address.is_same_network(port.address); });
}

std::optional<socket_address> port_filter::select_source_address(const socket_address& peer) const {
  if (interfaces_.empty() && addresses_.empty()) return std::nullopt;
  if (const auto routed = find_source_address(peer); routed && allows(*routed)) return routed;

  for (const auto& port : get_local_addresses()) {
    if (!port.address.is_same_network(peer, port.prefix)) continue;
    if (allows(port)) return port.address;
    for (const auto& address : addresses_) {
      if (address.is_same_network(peer, port.prefix)) return address.with_port(0);
    }
  }
  throw_if_descriptors_exhausted();
  throw explain_excluded(status::host_unreachable, "none of the fabric's interfaces has a route to " + peer.host());
}

}  // namespace weft::detail::ofi
