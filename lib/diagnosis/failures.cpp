#include "diagnosis/failures.hpp"

#include <algorithm>
#include <utility>

#include "base/text.hpp"
#include "diagnosis/machine.hpp"
#include "diagnosis/messages.hpp"
#include "diagnosis/ports.hpp"
#include "diagnosis/provider_checker.hpp"
#include "diagnosis/warnings.hpp"

namespace weft::detail::ofi {
namespace {

bool is_hint_cause(cause kind) {
  return kind == cause::capability || kind == cause::mode || kind == cause::mr_mode || kind == cause::attribute;
}

}  // namespace

verdict check_default_hints(const provider_checker& checker, const std::string& provider, fi_ep_type type) {
  if (const auto fork_finding = is_verbs(provider) ? explain_forked_verbs() : std::nullopt)
    return {provider, {*fork_finding}};
  // The hints at index 1 are those at index 0 without atomics, which are optional.
  verdict result = checker.check_provider(provider, *provider::make_fallback_hints(provider, type).at(1));
  if (const auto shm_finding =
          provider == "shm" && type == FI_EP_RDM && !result.matches() ? explain_full_shm() : std::nullopt)
    return {provider, {*shm_finding}};
  // The other findings concern another endpoint type, which weft cannot use here.
  if (!result.matches() && result.findings.front().kind == cause::endpoint_type) result.findings.resize(1);
  for (finding& item : result.findings) {
    if (item.kind == cause::endpoint_type && item.subjects.front().starts_with("FI_EP_")) {
      item.cure = type == FI_EP_MSG ? "For connections, use a provider such as tcp or verbs"
                                    : "For connectionless endpoints, use a provider such as tcp or verbs";
    } else if (is_hint_cause(item.kind)) {
      item.cure = "weft does not support that: use another provider";
    } else if (item.kind == cause::size_limit && item.subjects.front().contains("_attr.")) {
      item.cure = "weft needs this size: raise the provider's limit (`fi_info -e` lists its variables), or use another";
    }
  }
  return result;
}

failure explain_no_provider(const std::string& name, fi_ep_type type) {
  if (const auto exhaustion_failure = explain_resource_exhaustion(status::no_provider, name))
    return *exhaustion_failure;
  const provider_checker checker;
  std::vector<verdict> verdicts;
  for (const auto& candidate : checker.get_candidates(name)) {
    const bool is_default_provider = is_verbs(candidate) || get_core_name(candidate) == "tcp";
    const bool is_redundant_layer =
        type == FI_EP_MSG && candidate.contains(';') && !name.contains(';') && !is_utility(name);
    if ((name.empty() && !is_default_provider) || is_redundant_layer) continue;
    verdict result = check_default_hints(checker, candidate, type);
    if (result.matches()) {
      result = {result.provider,
                {{cause::unexplained,
                  {},
                  "it looks usable now, but was not when the fabric was created",
                  "Create a new fabric"}}};
    }
    verdicts.push_back(std::move(result));
  }
  const diagnosis report = rank_verdicts(std::move(verdicts));
  return make_failure(status::no_provider, "cannot use provider " + report.summary(), report);
}

failure explain_iwarp() {
  return make_failure(status::not_supported, "verbs",
                      {cause::attribute,
                       {"FI_PROTO_IWARP"},
                       std::string("weft skips iWARP devices: ") + iwarp_limitations,
                       "To use one, set the provider to verbs"});
}

std::optional<std::string> explain_unused_rdma(const provider_candidates& selected_providers) {
  const bool uses_verbs =
      std::ranges::any_of(selected_providers, [](const auto& candidate) { return is_verbs(candidate->get_name()); });
  if (uses_verbs || filter_rdma_ports(get_nic_ports()).empty()) return std::nullopt;
  if (const auto verbs = provider::negotiate("verbs", FI_EP_MSG); verbs && verbs->has_only_iwarp())
    return explain_iwarp().what();
  return std::string("this machine has RDMA devices, but weft ") + explain_no_provider("verbs", FI_EP_MSG).what();
}

failure explain_interface(const std::string& name) {
  if (const auto exhaustion_failure = explain_resource_exhaustion(status::no_such_device)) return *exhaustion_failure;
  const auto ports = get_nic_ports();
  if (const auto named_ports = filter_ports_by_name(ports, name); !named_ports.empty()) {
    if (const auto faults = explain_ports(named_ports, addressing::ip); !faults.empty()) {
      return make_failure(status::no_such_device, "", faults.front());
    }
    return make_failure(status::no_such_device, "",
                        {cause::unknown_interface,
                         {name},
                         "the RDMA device " + quoted(name) + " is not one of this fabric's providers",
                         "Use the verbs provider, or name the interface " + named_ports.front().interface});
  }
  std::vector<std::string> names;
  for (const auto& port : ports) names.insert(names.end(), {port.interface, port.device});
  std::erase(names, "");
  const std::string suggestion = find_closest_match(name, names);
  const std::string choices = "Choose from " + format_addresses(ports);
  return make_failure(
      status::no_such_device, "",
      {cause::unknown_interface,
       {name},
       quoted(name) + " is not an interface, an RDMA device or an address of this machine",
       suggestion.empty() ? choices : "Write " + quoted(suggestion) + " if that is what you meant. " + choices});
}

failure explain_bind(const std::string& provider, const socket_address& bind_address, std::optional<status> reason) {
  const status code = reason.value_or(status::address_not_available);
  if (code == status::address_in_use) return make_failure(code, provider, explain_port_in_use(bind_address.port()));
  if (code == status::access_denied) return make_failure(code, provider, explain_privileged_port(bind_address.port()));
  if (const auto exhaustion_failure = explain_resource_exhaustion(code, provider)) return *exhaustion_failure;
  const port_selection selection = select_source_ports(provider, bind_address, get_nic_ports());
  if (selection.error) return make_failure(code, provider, *selection.error);
  if (is_verbs(provider) && reason == status::address_not_available && bind_address.port() != 0) {
    // The RDMA connection manager reports a port conflict with this error if either socket has the wildcard address.
    return make_failure(status::address_in_use, provider, explain_port_in_use(bind_address.port()));
  }
  if (is_verbs(provider) && !reason && !selection.ports.empty()) {
    return make_failure(code, provider, explain_verbs_absence(selection.ports, addressing::ip).front());
  }
  return make_failure(code, provider, make_unexplained_finding(describe(code)));
}

failure explain_excluded(status code, const std::string& problem) {
  return make_failure(code, "",
                      {cause::filtered_out,
                       {"WEFT_INTERFACES"},
                       problem,
                       "Add the interface to fabric_options::interfaces or WEFT_INTERFACES"});
}

failure explain_unreachable(const std::string& provider, const socket_address& peer,
                            const std::optional<socket_address>& source, status code) {
  if (const auto exhaustion_failure = explain_resource_exhaustion(code, provider)) return *exhaustion_failure;
  const auto ports = get_nic_ports();
  if (is_verbs(provider)) {
    // If no port is usable, report that instead of the route.
    const auto rdma = filter_rdma_ports(ports);
    const auto is_faulty = [](const nic_port& port) { return explain_port(port, addressing::ip).has_value(); };
    if (std::ranges::all_of(rdma, is_faulty)) {
      return make_failure(code, provider, explain_verbs_absence(rdma, addressing::ip).front());
    }
  }
  const port_selection selection = select_destination_ports(provider, peer, source, ports);
  if (selection.error) return make_failure(code, provider, *selection.error);
  const std::string port_suffix =
      selection.ports.empty() ? "" : " through " + format_port_name(selection.ports.front());
  return make_failure(code, provider,
                      {cause::no_route,
                       {peer.host()},
                       peer.host() + " does not respond" + port_suffix,
                       "Check the address, and that the host is up and on that network"});
}

info get_listen_entry(const provider& selected_provider, const socket_address& bind_address) {
  if (info entry = selected_provider.get_listen_info(bind_address)) return entry;
  throw explain_bind(selected_provider.get_name(), bind_address);
}

info get_connect_entry(const provider& selected_provider, const socket_address& peer,
                       const std::optional<socket_address>& source) {
  if (info entry = selected_provider.get_connect_info(peer, source)) return entry;
  throw explain_unreachable(selected_provider.get_name(), peer, source);
}

void check_endpoint(int result, const fi_info& entry) {
  if (result == 0) return;
  // The entry of a connection request may have no provider name.
  const std::string name = entry.fabric_attr->prov_name != nullptr ? entry.fabric_attr->prov_name : "";
  if (result == -FI_EINVAL && name == "verbs;ofi_rxm") {
    if (const auto queue_finding = explain_rxm_queue({entry.domain_attr->name})) {
      throw make_failure(status::invalid_argument, name, *queue_finding).with_context("cannot open an endpoint");
    }
  }
  throw explain_call_failure(result, "open an endpoint");
}

}  // namespace weft::detail::ofi
