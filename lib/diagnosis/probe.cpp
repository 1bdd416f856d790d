#include "diagnosis/probe.hpp"

#include <sys/socket.h>

#include <algorithm>
#include <utility>

#include "base/text.hpp"
#include "diagnosis/requirements.hpp"

namespace weft::detail::ofi {
namespace {

template <class Attributes>
void copy_into(Attributes& storage, Attributes*& pointer) {
  if (pointer == nullptr) return;
  storage = *pointer;
  pointer = &storage;
}

// verbs lists a port without an IP address under its native InfiniBand address, regardless of the requested format.
bool has_only_native_address(const fi_info& entry) {
  if (entry.addr_format == FI_SOCKADDR_IB) return true;
  const bool is_socket_address =
      entry.addr_format == FI_SOCKADDR || entry.addr_format == FI_SOCKADDR_IN || entry.addr_format == FI_SOCKADDR_IN6;
  return is_socket_address && entry.src_addr != nullptr && static_cast<sockaddr*>(entry.src_addr)->sa_family == AF_IB;
}

template <class Value>
void append_unique(std::vector<Value>& values, const Value& value) {
  if (!std::ranges::contains(values, value)) values.push_back(value);
}

}  // namespace

trial_hints::trial_hints(const fi_info& original) : info_(original) {
  copy_into(tx_, info_.tx_attr);
  copy_into(rx_, info_.rx_attr);
  copy_into(ep_, info_.ep_attr);
  copy_into(domain_, info_.domain_attr);
  copy_into(fabric_, info_.fabric_attr);
  info_.fabric_attr = &fabric_;
  info_.next = nullptr;
}

std::vector<std::string> query_result::get_domains() const {
  std::vector<std::string> names;
  for (const fi_info* entry : entries) {
    if (entry->domain_attr->name != nullptr) append_unique<std::string>(names, entry->domain_attr->name);
  }
  return names;
}

std::vector<fi_ep_type> query_result::get_endpoint_types() const {
  std::vector<fi_ep_type> types;
  for (const fi_info* entry : entries) append_unique(types, entry->ep_attr->type);
  return types;
}

probe::probe(const provider_registry& providers, std::string provider, std::uint32_t version)
    : provider_(std::move(provider)), selector_(provider_), version_(version) {
  // Exclude the utility providers, because each would query the core provider several times.
  if (provider_.contains(';')) return;
  for (const auto& layer : providers.get_utility_providers()) selector_ += ";^" + layer;
}

query_result probe::query_entries(const fi_info& hints) const {
  fi_info unaddressed = hints;
  unaddressed.src_addr = unaddressed.dest_addr = nullptr;
  unaddressed.src_addrlen = unaddressed.dest_addrlen = 0;
  query_result found = query_with_addresses(unaddressed, nullptr, nullptr, 0);
  // Some providers ignore the domain's name.
  if (hints.domain_attr == nullptr || hints.domain_attr->name == nullptr) return found;
  std::erase_if(found.entries, [&](const fi_info* entry) {
    return entry->domain_attr->name != nullptr &&
           to_lower_case(entry->domain_attr->name) != to_lower_case(hints.domain_attr->name);
  });
  return found;
}

query_result probe::query_with_addresses(const fi_info& hints, const char* node, const char* service,
                                         std::uint64_t flags) const {
  trial_hints trial(hints);
  std::string selector = selector_;
  trial->fabric_attr->prov_name = selector.data();
  query_result found{.list = query_info(version_, node, service, flags, &*trial)};
  for (const fi_info* entry = found.list.get(); entry != nullptr; entry = entry->next) {
    if (to_lower_case(entry->fabric_attr->prov_name) != provider_) continue;
    if (hints.addr_format == FI_SOCKADDR_IB || !has_only_native_address(*entry)) found.entries.push_back(entry);
  }
  return found;
}

info query_info(std::uint32_t version, const char* node, const char* service, std::uint64_t flags,
                const fi_info* hints) {
  // libfabric must allocate the hints, because its structs grow between versions.
  const info native = hints != nullptr ? duplicate_info(hints) : nullptr;
  fi_info* list = nullptr;
  return info(fi_getinfo(version, node, service, flags, native.get(), &list) == 0 ? list : nullptr);
}

info make_wildcard_hints() {
  info hints = duplicate_info(nullptr);
  hints->mode = hints->domain_attr->mode = ~std::uint64_t{0};
  hints->domain_attr->mr_mode = all_mr_modes;
  return hints;
}

}  // namespace weft::detail::ofi
