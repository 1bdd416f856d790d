#include "diagnosis/provider_checker.hpp"

#include <weft/printable.hpp>

#include <algorithm>
#include <array>
#include <utility>

#include "base/text.hpp"
#include "diagnosis/machine.hpp"
#include "diagnosis/messages.hpp"
#include "diagnosis/ports.hpp"
#include "diagnosis/relaxation.hpp"
#include "diagnosis/warnings.hpp"

namespace weft {
namespace detail::ofi {
namespace {

using std::ranges::contains;

bool has_cause(const verdict& result, cause kind) { return contains(result.findings, kind, &finding::kind); }

bool uses_kernel_sockets(const std::string& provider) {
  const std::string_view core = get_core_name(provider);
  return core == "tcp" || core == "udp" || core == "net" || core == "sockets";
}

std::string get_requested_domain(const fi_info& hints) {
  return hints.domain_attr != nullptr && hints.domain_attr->name != nullptr ? hints.domain_attr->name : "";
}

addressing get_addressing_mode(const std::string& provider, const fi_info& hints) {
  const bool uses_datagrams =
      provider.ends_with("ofi_rxd") || (hints.ep_attr != nullptr && hints.ep_attr->type == FI_EP_DGRAM);
  const bool uses_native_address = hints.addr_format == FI_SOCKADDR_IB;
  return is_verbs(provider) && !provider.ends_with("ofi_rxm") && (uses_datagrams || uses_native_address)
             ? addressing::any
             : addressing::ip;
}

bool is_domain_on_ports(const std::string& domain, const std::vector<nic_port>& ports) {
  return !filter_ports_by_name(ports, domain).empty();
}

// Lower is preferred: verbs and tcp, each followed by its ofi_rxm layer, then all others.
int get_provider_rank(const std::string& provider) {
  constexpr std::array preferred_providers = {"verbs", "verbs;ofi_rxm", "tcp", "tcp;ofi_rxm"};
  const auto index = static_cast<int>(std::ranges::find(preferred_providers, provider) - preferred_providers.begin());
  return index + (provider.ends_with("ofi_rxd") ? 1 : 0);
}

// Lower means that the user more likely intended this provider.
int get_verdict_rank(const verdict& result) {
  if (result.matches()) return 0;
  if (has_cause(result, cause::no_device) || has_cause(result, cause::not_built_in)) return 5;
  if (has_cause(result, cause::endpoint_type)) return 4;
  if (result.provider.ends_with("ofi_rxd")) return 3;
  return has_cause(result, cause::filtered_out) ? 2 : 1;
}

}  // namespace

provider_checker::provider_checker(query_arguments arguments) : arguments_(arguments), ports_(get_nic_ports()) {
  const location node_location{arguments.node != nullptr ? arguments.node : "", 0};
  if (node_location.host.empty() || node_location.is_provider_name()) return;
  try {
    node_ = (arguments.flags & FI_NUMERICHOST) != 0 ? socket_address::from_numeric(node_location)
                                                    : resolve(node_location).front();
  } catch (const failure&) {
    // The node may still be a provider-specific name.
  }
  if (!node_) unknown_host_ = make_unknown_host_finding(node_location.host);
}

std::vector<std::string> provider_checker::get_candidates(const std::string& name) const {
  std::vector<std::string> included;
  std::vector<std::string> excluded;
  for (const auto& part : split(to_lower_case(name), ";")) {
    part.starts_with('^') ? excluded.push_back(part.substr(1)) : included.push_back(part);
  }
  std::ranges::stable_partition(included, [](const std::string& part) { return !is_utility(part); });
  if (included.size() > 1) return {join(included, ";")};

  std::vector<std::string> all_providers = providers_.get_core_providers();
  all_providers.insert(all_providers.end(), {"verbs", "verbs;ofi_rxm", "tcp", "tcp;ofi_rxm"});
  const info hints = make_wildcard_hints();
  std::string selector = join(included, ";");
  if (!selector.empty()) hints->fabric_attr->prov_name = duplicate_name(selector);
  const info list = query_info(arguments_.version, nullptr, nullptr, 0, hints.get());
  for (const fi_info* entry = list.get(); entry != nullptr; entry = entry->next) {
    all_providers.push_back(to_lower_case(entry->fabric_attr->prov_name));
  }

  std::vector<std::string> selected;
  for (const auto& provider : all_providers) {
    const auto parts = split(provider, ";");
    const bool is_excluded = std::ranges::find_first_of(parts, excluded) != parts.end();
    if (!is_excluded && (included.empty() || contains(parts, selector)) && !contains(selected, provider))
      selected.push_back(provider);
  }
  if (selected.empty() && !included.empty()) selected.push_back(selector);
  std::ranges::stable_sort(selected, {}, get_provider_rank);
  return selected;
}

verdict provider_checker::check_provider(const std::string& provider, const fi_info& hints) const {
  verdict result{.provider = printable(provider)};
  for (const auto& part : split(provider, ";")) {
    if (auto missing = providers_.explain_missing(part)) result.findings.push_back(std::move(*missing));
  }
  if (!result.matches()) return result;
  if (auto filter_finding = providers_.explain_filtered(provider))
    return {result.provider, {std::move(*filter_finding)}};

  const probe provider_probe(providers_, provider, arguments_.version);
  const info wildcard_hints = make_wildcard_hints();
  if (hints.addr_format == FI_SOCKADDR_IB && is_verbs(provider)) wildcard_hints->addr_format = FI_SOCKADDR_IB;
  const query_result all_entries = provider_probe.query_entries(*wildcard_hints);
  if (!all_entries) return {result.provider, explain_absence(provider, hints)};

  result.findings = explain_missing_ports(provider, hints, all_entries);
  if (!result.matches()) return result;

  const port_selection selection = select_ports(provider, hints, all_entries);
  if (selection.error) result.findings.push_back(*selection.error);
  const query_result matching = provider_probe.query_entries(hints);
  if (!matching) result.findings.append_range(explain_hints(provider_probe, hints, all_entries));
  if (!result.matches()) return result;

  result.domains = matching.get_domains();
  check_addresses(result, provider_probe, hints, selection);
  if (!result.matches()) result.domains.clear();
  return result;
}

// For a provider that is built in and not filtered out, but has no entry for any hints.
std::vector<finding> provider_checker::explain_absence(const std::string& provider, const fi_info& hints) const {
  const std::string core(get_core_name(provider));
  if (is_verbs(provider)) {
    const auto requested_ports = filter_rdma_ports(filter_ports_by_name(ports_, get_requested_domain(hints)));
    return explain_verbs_absence(requested_ports.empty() ? filter_rdma_ports(ports_) : requested_ports,
                                 get_addressing_mode(provider, hints));
  }
  if (is_utility(core)) {
    return {{cause::no_device, {core}, "it has no core provider to layer on", "Name one, as in \"tcp;ofi_rxm\""}};
  }
  if (core != provider && probe(providers_, core, arguments_.version).query_entries(*make_wildcard_hints())) {
    const std::string layer = provider.substr(core.size() + 1);
    return {{cause::endpoint_type,
             {layer},
             layer + " cannot be layered on " + core +
                 ": ofi_rxm needs FI_EP_MSG endpoints below it, and ofi_rxd FI_EP_DGRAM",
             "Request " + core + " without a layer"}};
  }
  if (uses_kernel_sockets(provider)) {
    if (auto faults = explain_ports(ports_, addressing::ip); !faults.empty()) return faults;
  }
  return {{cause::no_device, {}, "it finds no usable hardware or configuration", "Use another provider"}};
}

// For a provider that has entries, but none on the requested port or of the requested endpoint type.
std::vector<finding> provider_checker::explain_missing_ports(const std::string& provider, const fi_info& hints,
                                                             const query_result& all_entries) const {
  auto requested_ports = filter_ports_by_name(ports_, get_requested_domain(hints));
  if (!is_verbs(provider)) {
    if (!uses_kernel_sockets(provider) || contains(all_entries.get_domains(), get_requested_domain(hints))) return {};
    std::erase_if(requested_ports, [&](const nic_port& port) { return port.interface != get_requested_domain(hints); });
    for (auto& port : requested_ports) port.device.clear();
    return explain_ports(requested_ports, addressing::ip);
  }
  const bool is_any_type = hints.ep_attr == nullptr || hints.ep_attr->type == FI_EP_UNSPEC;
  const bool is_connected_type = provider == "verbs" && !is_any_type && hints.ep_attr->type == FI_EP_MSG;
  requested_ports = filter_rdma_ports(std::move(requested_ports));
  if (requested_ports.empty() && !is_connected_type) return {};
  if (requested_ports.empty()) requested_ports = filter_rdma_ports(ports_);
  const bool is_present = std::ranges::any_of(all_entries.entries, [&](const fi_info* entry) {
    return is_domain_on_ports(entry->domain_attr->name, requested_ports) &&
           (!is_connected_type || entry->ep_attr->type == FI_EP_MSG);
  });
  return is_present ? std::vector<finding>()
                    : explain_verbs_absence(requested_ports, get_addressing_mode(provider, hints));
}

port_selection provider_checker::select_ports(const std::string& provider, const fi_info& hints,
                                              const query_result& all_entries) const {
  if (all_entries.entries.front()->addr_format == FI_ADDR_STR) return {};
  if (unknown_host_) return {.error = unknown_host_};
  const bool is_ip_format = hints.addr_format == FI_SOCKADDR || hints.addr_format == FI_SOCKADDR_IN ||
                            hints.addr_format == FI_SOCKADDR_IN6 || hints.addr_format == FI_FORMAT_UNSPEC;
  auto source = is_ip_format ? socket_address::from_native(hints.src_addr, hints.src_addrlen) : std::nullopt;
  auto peer = is_ip_format ? socket_address::from_native(hints.dest_addr, hints.dest_addrlen) : std::nullopt;
  if (node_) ((arguments_.flags & FI_SOURCE) != 0 ? source : peer) = node_;
  if (peer) return select_destination_ports(provider, *peer, source, ports_);
  return source ? select_source_ports(provider, *source, ports_) : port_selection();
}

// For a provider that accepts `hints`, after the addresses have passed `select_ports`.
void provider_checker::check_addresses(verdict& result, const probe& provider, const fi_info& hints,
                                       const port_selection& selection) const {
  const bool is_source = (arguments_.flags & FI_SOURCE) != 0;
  const bool has_peer = hints.dest_addr != nullptr || (arguments_.node != nullptr && !is_source);
  const bool has_address =
      has_peer || hints.src_addr != nullptr || arguments_.node != nullptr || arguments_.service != nullptr;
  if (is_verbs(result.provider) && !selection.ports.empty()) {
    const std::string matching_domains = format_list(result.domains);
    std::erase_if(result.domains,
                  [&](const std::string& domain) { return !is_domain_on_ports(domain, selection.ports); });
    if (result.domains.empty() && !get_requested_domain(hints).empty()) {
      result.findings.push_back(
          {has_peer ? cause::no_route : cause::address_not_local,
           {get_requested_domain(hints)},
           "the address belongs to " + format_port_name(selection.ports.front()) + ", not to " + matching_domains,
           "Name that domain, or none"});
    } else if (result.domains.empty()) {
      result.findings = explain_verbs_absence(selection.ports, get_addressing_mode(result.provider, hints));
    }
  }
  // Given a peer address, fi_getinfo on verbs resolves it over the network and blocks for seconds.
  if (result.matches() && has_address && !(has_peer && is_verbs(result.provider))) {
    const std::string numeric = node_ ? node_->host() : "";
    const char* node = node_ ? numeric.c_str() : arguments_.node;
    if (const query_result address_entries =
            provider.query_with_addresses(hints, node, arguments_.service, arguments_.flags)) {
      if (!is_verbs(result.provider)) result.domains = address_entries.get_domains();
    } else if (is_source && arguments_.service != nullptr &&
               provider.query_with_addresses(hints, node, "0", arguments_.flags)) {
      result.findings.push_back(explain_rejected_port(arguments_.service));
    } else {
      result.findings.push_back({has_peer ? cause::no_route : cause::address_not_local,
                                 {},
                                 "it accepts the hints, but not with this address",
                                 "Check that the hints allow the address's format and port"});
    }
  }
  if (result.matches() && result.provider == "verbs;ofi_rxm") {
    if (auto queue_finding = explain_rxm_queue(result.domains)) result.findings.push_back(std::move(*queue_finding));
  }
}

diagnosis rank_verdicts(std::vector<verdict> verdicts) {
  std::ranges::stable_sort(verdicts, {}, get_verdict_rank);
  return {std::move(verdicts)};
}

}  // namespace detail::ofi

diagnosis diagnose(std::uint32_t version, const char* node, const char* service, std::uint64_t flags,
                   const fi_info* hints) {
  using namespace detail::ofi;
  if (FI_VERSION_LT(fi_version(), version)) {
    const finding version_finding{
        cause::api_version,
        {format_version(version)},
        "requested API version " + format_version(version) + " is newer than libfabric " + format_version(fi_version()),
        "Request an older API version, or load a newer libfabric"};
    return {{{.findings = {version_finding}}}};
  }
  const info wildcard_hints = make_wildcard_hints();
  if (hints == nullptr) hints = wildcard_hints.get();
  const bool has_provider_name = hints->fabric_attr != nullptr && hints->fabric_attr->prov_name != nullptr;
  const provider_checker checker({version, node, service, flags & ~std::uint64_t{FI_PROV_ATTR_ONLY}});
  std::vector<verdict> verdicts;
  for (const auto& provider : checker.get_candidates(has_provider_name ? hints->fabric_attr->prov_name : "")) {
    verdicts.push_back(checker.check_provider(provider, *hints));
  }
  return rank_verdicts(std::move(verdicts));
}

diagnosis diagnose(const fi_info* hints) { return diagnose(detail::ofi::api_version, nullptr, nullptr, 0, hints); }

}  // namespace weft
