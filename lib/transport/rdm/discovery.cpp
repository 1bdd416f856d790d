#include "transport/rdm/discovery.hpp"

#include <algorithm>

#include "base/format.hpp"
#include "diagnosis/failures.hpp"
#include "diagnosis/warnings.hpp"
#include "ofi/library.hpp"

namespace weft::detail::ofi {
namespace {

using provider_ptr = std::shared_ptr<const provider>;

socket_address choose_address(const provider& source, const std::optional<location>& local_address,
                              const port_filter& allowed, const std::vector<std::string>& interfaces) {
  const std::string& name = source.get_name();
  if (!local_address) {
    const auto usable = get_usable_addresses(source, allowed, interfaces);
    if (usable.empty()) throw failure(status::address_not_available, "provider " + name + " has no usable NIC port");
    return usable.front();
  }
  if (local_address->is_provider_name()) {
    throw failure(status::invalid_argument,
                  format_text("provider {} takes HOST:PORT; a name such as {} is for shm", name, local_address->host));
  }
  const socket_address address = resolve(*local_address).front();
  if (address.is_wildcard()) {
    if (!source.get_traits().domain_per_port && interfaces.empty()) return address;
    const std::string reason =
        interfaces.empty() ? "provider " + name + " binds it to one NIC port" : "the fabric is limited to some of them";
    throw failure(status::not_supported, "a connectionless endpoint cannot serve every interface, as " + reason +
                                             "; open one endpoint for each port's address");
  }
  const auto is_same = [&](const socket_address& candidate) { return candidate.is_same_network(address); };
  if (!is_local(address) ||
      (source.get_traits().domain_per_port && std::ranges::none_of(get_usable_addresses(source, {}, {}), is_same))) {
    throw explain_bind(name, address).with_context("cannot open an endpoint at " + local_address->to_string());
  }
  if (!allowed.allows(address)) {
    throw explain_excluded(status::address_not_available, address.host() + " is not on one of the fabric's interfaces");
  }
  return address;
}

rdm_candidate make_candidate(const provider_ptr& source, const std::optional<location>& local_address,
                             const port_filter& allowed, const std::vector<std::string>& interfaces) {
  const rdm_traits traits = get_rdm_traits(source->get_name());
  if (const auto memlock_error = explain_rdm_memlock(source->get_name())) throw failure(*memlock_error);
  if (traits.maps_peers && local_address && (local_address->is_provider_name() || local_address->port != 0)) {
    throw failure(status::not_supported,
                  format_text("provider {} can crash or hang when a peer restarts under a fixed name, in libfabric "
                              "1.17 and 2.6; use introductions, or an endpoint without an address",
                              source->get_name()));
  }
  if (traits.maps_peers) return {source, source->get_domain_info(source->get_hints()), traits};
  if (source->get_traits().has_opaque_addresses) {
    if (!local_address) return {source, duplicate_info(allowed.get_allowed_domains(*source).front()), traits};
    throw failure(
        status::not_supported,
        format_text("provider {} chooses an endpoint's address itself: open the endpoint without one, and pass its "
                    "local_address() to the peers, for example in a contact file. A channel can listen on HOST:PORT",
                    source->get_name()));
  }
  // rxm replaces the wildcard with one address, unless it is set in the entry afterwards, as here.
  return {source, get_listen_entry(*source, choose_address(*source, local_address, allowed, interfaces)), traits};
}

// Peers without an explicit address would select verbs, and could not reach a wildcard that silently fell back to tcp.
rdm_candidate select_best_candidate(const fabric_options& options, const std::optional<location>& local_address,
                                    const port_filter& allowed) {
  std::optional<failure> verbs_error;
  if (const provider_ptr verbs = find_connectionless_provider("verbs;ofi_rxm")) {
    try {
      return make_candidate(verbs, local_address, allowed, options.interfaces);
    } catch (const failure& cause) {
      if (!options.allow_fallback) throw;
      if (cause.get_code() == status::not_supported && !get_usable_addresses(*verbs, allowed, {}).empty()) {
        throw failure(cause.get_code(), cause.what() + std::string(", or name provider tcp;ofi_rxm on all sides"));
      }
      verbs_error = cause;
    }
  }
  const provider_ptr tcp = find_connectionless_provider("tcp;ofi_rxm");
  if (!tcp) throw verbs_error ? failure(*verbs_error) : explain_no_provider({}, FI_EP_RDM);
  rdm_candidate found = make_candidate(tcp, local_address, allowed, options.interfaces);
  if (verbs_error) found.fallback_reason = verbs_error->what();
  return found;
}

}  // namespace

std::vector<socket_address> get_usable_addresses(const provider& source, const port_filter& allowed,
                                                 const std::vector<std::string>& interfaces) {
  std::vector<socket_address> found;
  fi_info* list = nullptr;
  fi_getinfo(api_version, nullptr, nullptr, 0, &source.get_hints(), &list);
  const info owner(list);
  for (const fi_info* entry = list; entry; entry = entry->next) {
    const auto address = socket_address::from_native(entry->src_addr, entry->src_addrlen);
    if (address && !address->is_wildcard() && allowed.allows(*address)) found.push_back(address->with_port(0));
  }
  for (const std::string& name : interfaces) {
    const auto address = socket_address::from_numeric({name, 0});
    if (address && !source.get_traits().domain_per_port) found.push_back(*address);
  }
  sort_by_reachability(found);
  return found;
}

rdm_candidate select_rdm_candidate(const fabric_options& options, const std::optional<location>& local_address,
                                   const port_filter& allowed) {
  if (options.provider.empty() && !(local_address && local_address->is_provider_name()))
    return select_best_candidate(options, local_address, allowed);
  const std::string name = options.provider.empty() ? "shm" : options.provider;
  const provider_ptr source = find_connectionless_provider(name);
  if (!source) throw explain_no_provider(name, FI_EP_RDM);
  return make_candidate(source, local_address, allowed, options.interfaces);
}

std::optional<location> find_routed_address(const location& local_address, const location& peer,
                                            const port_filter& allowed) {
  const auto current = socket_address::from_numeric(local_address);
  if (!current || peer.port == 0) return std::nullopt;
  std::vector<socket_address> addresses = resolve(peer);
  std::ranges::stable_partition(addresses,
                                [&](const auto& candidate) { return candidate.is_ipv6() == current->is_ipv6(); });
  for (const socket_address& candidate : addresses) {
    // Any address reaches this host, and a loopback address would reach no later peer.
    if (candidate.is_ipv6() == current->is_ipv6() && is_local(candidate)) break;
    try {
      auto source = allowed.select_source_address(candidate);
      if (!source) source = find_source_address(candidate);
      if (!source) continue;
      if (source->host() == current->host()) break;
      return location{source->host(), 0};
    } catch (const failure&) {  // NOLINT(bugprone-empty-catch): the route uses an unavailable port
    }
  }
  return std::nullopt;
}

rdm_candidate select_rail_candidate(const provider_ptr& source, const socket_address& bootstrap_address,
                                    std::size_t path_index, const port_filter& allowed) {
  const rdm_traits traits = get_rdm_traits(source->get_name());
  if (const auto memlock_error = explain_rdm_memlock(source->get_name())) throw failure(*memlock_error);
  if (!source->get_traits().has_opaque_addresses)
    return {source, get_listen_entry(*source, bootstrap_address.with_port(0)), traits};
  const std::vector<const fi_info*> domains = allowed.get_allowed_domains(*source);
  const std::string interface = find_interface(bootstrap_address);
  const auto matching =
      std::ranges::find_if(domains, [&](const fi_info* entry) { return domain_matches_interface(*entry, interface); });
  return {source, duplicate_info(matching != domains.end() ? *matching : domains[path_index % domains.size()]), traits};
}

}  // namespace weft::detail::ofi
