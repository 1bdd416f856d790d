#include "ofi/discovery.hpp"

#include <algorithm>

#include "ofi/legacy.hpp"
#include "ofi/library.hpp"
#include "ofi/nvidia_driver.hpp"
#include "ofi/quirks/address_resolution.hpp"
#include "ofi/quirks/close_on_exec.hpp"
#include "ofi/quirks/verbs_devices.hpp"
#include "ofi/rdm_traits.hpp"
#include "ofi/resources.hpp"

namespace weft::detail::ofi {
namespace {

// FI_MR_RMA_EVENT needs no support, because weft binds no counters.
constexpr int supported_mr_modes = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT |
                                   FI_MR_MMU_NOTIFY | FI_MR_RMA_EVENT;
constexpr std::uint64_t supported_modes = FI_CONTEXT | FI_CONTEXT2 | FI_RX_CQ_DATA | FI_ASYNC_IOV;

info query_providers(const fi_info& hints, const char* node = nullptr, const char* service = nullptr,
                     std::uint64_t flags = 0) {
  info list;
  const char* const name = hints.fabric_attr->prov_name;
  const int result = fi_getinfo(get_api_version(name ? name : ""), node, service, flags, &hints, std::out_ptr(list));
  constexpr std::string_view action = "query libfabric for providers";
  if (result != -FI_ENODATA) check_result(result, action);
  // verbs reports descriptor exhaustion as a missing provider.
  if (result == -FI_ENODATA && are_descriptors_exhausted()) check_result(-FI_EMFILE, action);
  return list;
}

info make_hints(const std::string& name, fi_ep_type type, std::uint64_t extra_caps, int mr_mode) {
  info hints = make_provider_hints(name);
  hints->caps = FI_MSG | FI_RMA | extra_caps;
  hints->mode = supported_modes | (mr_mode == supported_mr_modes ? 0 : legacy::local_mr);
  hints->ep_attr->type = type;
  hints->domain_attr->mr_mode = mr_mode;
  hints->domain_attr->threading = FI_THREAD_DOMAIN;
  hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
  hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
  if (type == FI_EP_MSG) hints->tx_attr->size = hints->rx_attr->size = queue_depth;
  return hints;
}

bool is_inherited_from_parent(const std::string& name) {
  return get_known_traits(name).is_fork_unsafe && is_verbs_inherited();
}

std::shared_ptr<const provider> find_exact_connectionless_provider(const std::string& name) {
  if (is_inherited_from_parent(name)) return nullptr;
  for (info& hints : provider::make_fallback_hints(name, FI_EP_RDM)) {
    hints->caps |= FI_TAGGED | FI_SOURCE | FI_DIRECTED_RECV;
    // Local peers then use the NIC's loopback.
    if (get_rdm_traits(name).limits_local_peers) hints->caps |= FI_REMOTE_COMM;
    info entries;
    if (fi_getinfo(get_api_version(name), nullptr, nullptr, 0, hints.get(), std::out_ptr(entries)) != 0) continue;
    // For hints beyond the provider's capabilities, libfabric adds a utility provider, which has another protocol.
    if (name == entries->fabric_attr->prov_name)
      return std::make_shared<provider>(std::move(hints), std::move(entries));
  }
  return nullptr;
}

}  // namespace

std::vector<info> provider::make_fallback_hints(const std::string& name, fi_ep_type type) {
  std::vector<info> fallback_hints;
  if (type == FI_EP_MSG && has_nvidia_driver()) {
    for (const std::uint64_t atomics : {std::uint64_t{FI_ATOMIC}, std::uint64_t{0}}) {
      const info& hints = fallback_hints.emplace_back(make_hints(name, type, atomics | FI_HMEM, supported_mr_modes));
      hints->domain_attr->mr_mode |= FI_MR_HMEM;
    }
  }
  // GPU builds of opx require FI_MR_HMEM, which concerns only device memory, and other builds refuse it.
  for (const int mr_mode :
       {supported_mr_modes, legacy::mr_basic, legacy::mr_scalable, legacy::mr_scalable | FI_MR_HMEM}) {
    fallback_hints.push_back(make_hints(name, type, FI_ATOMIC, mr_mode));
    fallback_hints.push_back(make_hints(name, type, 0, mr_mode));
  }
  if (type == FI_EP_MSG) return fallback_hints;
  // weft can reorder connectionless sends itself, so FI_ORDER_SAS is optional.
  for (std::size_t index = 0, ordered_count = fallback_hints.size(); index < ordered_count; ++index) {
    const info& unordered = fallback_hints.emplace_back(duplicate_info(fallback_hints[index].get()));
    unordered->tx_attr->msg_order = unordered->rx_attr->msg_order = 0;
  }
  return fallback_hints;
}

std::shared_ptr<const provider> provider::negotiate(const std::string& name, fi_ep_type type) {
  if (is_inherited_from_parent(name) || (type == FI_EP_MSG && get_known_traits(name).ignores_endpoint_type))
    return nullptr;
  for (info& hints : make_fallback_hints(name, type)) {
    if (info entries = query_providers(*hints)) return std::make_shared<provider>(std::move(hints), std::move(entries));
  }
  return nullptr;
}

provider::provider(info hints, info entries)
    : hints_(std::move(hints)),
      entries_(std::move(entries)),
      name_(entries_->fabric_attr->prov_name),
      traits_(get_entry_traits(*entries_)) {
  if (traits_.is_fork_unsafe) record_verbs_use();
  wrap_descriptor_creation();
}

bool provider::has_only_iwarp() const noexcept {
  const fi_info* entry = entries_.get();
  while (entry && is_iwarp(*entry)) entry = entry->next;
  return entry == nullptr;
}

std::vector<const fi_info*> provider::get_domains() const {
  std::vector<const fi_info*> domains;
  for (const fi_info* entry = entries_.get(); entry; entry = entry->next) {
    const auto is_same = [&](const fi_info* known) { return get_domain_name(*known) == get_domain_name(*entry); };
    if (name_ == entry->fabric_attr->prov_name && std::ranges::none_of(domains, is_same)) domains.push_back(entry);
  }
  return domains;
}

std::vector<socket_address> provider::get_domain_addresses(const std::string& domain) const {
  std::vector<socket_address> addresses;
  for (const fi_info* entry = entries_.get(); entry; entry = entry->next) {
    const auto address = socket_address::from_native(entry->src_addr, entry->src_addrlen);
    if (address && domain == entry->domain_attr->name) addresses.push_back(*address);
  }
  return addresses;
}

info provider::get_listen_info(const socket_address& address) const {
  if (traits_.lists_ports_once) rescan_ports();
  // verbs binds the address inside fi_getinfo, so query port 0: a port in use would look like a missing provider.
  const info list =
      address.is_loopback() && !traits_.supports_loopback
          ? nullptr
          : query_providers(*hints_, address.is_wildcard() ? nullptr : address.host().c_str(), "0", FI_SOURCE);
  if (!list) return nullptr;
  info entry = duplicate_info(list.get());
  set_source(*entry, address);
  return entry;
}

info provider::get_connect_info(const socket_address& peer, const std::optional<socket_address>& source) const {
  if (!traits_.supports_loopback && (peer.is_loopback() || peer.is_wildcard())) return nullptr;
  info entry;
  if (traits_.domain_per_port) {
    const info hints = duplicate_info(hints_.get());
    set_source(*hints, source);
    set_destination(*hints, peer);
    if (traits_.route_lookup_locks && is_host_unresponsive(peer, source)) return nullptr;
    if (traits_.lists_ports_once) rescan_ports();
    const info list = query_providers(*hints);
    if (!list) return nullptr;
    entry = duplicate_info(list.get());
  } else {
    // By default the provider binds to its first interface instead of the interface of the route.
    entry = duplicate_info(entries_.get());
    set_source(*entry, source);
  }
  set_destination(*entry, peer);
  return entry;
}

info provider::get_domain_info(const fi_info& entry) const {
  if (!traits_.domain_per_port) return duplicate_info(entries_.get());
  const info hints = duplicate_info(hints_.get());
  hints->domain_attr->name = duplicate_name(entry.domain_attr->name);
  const info list = query_providers(*hints);
  info domain_info = duplicate_info(list ? list.get() : &entry);
  domain_info->handle = nullptr;
  // The provider lists only the addresses that existed when it was initialized.
  if (const auto local = socket_address::from_native(entry.src_addr, entry.src_addrlen);
      local && traits_.needs_anchor_endpoint) {
    set_source(*domain_info, local->with_port(0));
  }
  return domain_info;
}

provider_candidates find_connected_providers(const std::string& name) {
  if (name.empty() || get_known_traits(name).lists_ports_once) rescan_ports();
  provider_candidates providers;
  for (const std::string& candidate : name.empty() ? std::vector<std::string>{"verbs", "tcp"} : std::vector{name}) {
    auto negotiated = provider::negotiate(candidate, FI_EP_MSG);
    if (negotiated && !(name.empty() && negotiated->has_only_iwarp())) providers.push_back(std::move(negotiated));
  }
  return providers;
}

std::shared_ptr<const provider> find_connectionless_provider(const std::string& name) {
  if (get_known_traits(name).lists_ports_once) rescan_ports();
  auto native_provider = find_exact_connectionless_provider(name);
  return native_provider || name.contains(';') ? native_provider
                                               : find_exact_connectionless_provider(name + ";ofi_rxm");
}

bool provider_exists(const std::string& name) {
  const info hints = make_provider_hints(name);
  hints->mode = ~std::uint64_t{0};
  hints->domain_attr->mr_mode = ~(legacy::mr_basic | legacy::mr_scalable);
  return !is_inherited_from_parent(name) && query_providers(*hints) != nullptr;
}

}  // namespace weft::detail::ofi
