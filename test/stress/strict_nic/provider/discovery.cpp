#include "stress/strict_nic/provider/discovery.hpp"

#include <rdma/fi_errno.h>

#include <new>
#include <string_view>
#include <utility>

#include "stress/strict_nic/provider/device_memory.hpp"
#include "stress/strict_nic/provider/emulated_provider.hpp"
#include "stress/strict_nic/provider/interposer.hpp"
#include "stress/strict_nic/provider/rules.hpp"

namespace weft::test::strict_nic {
namespace {

bool has_nic_protocol(const fi_info& entry) {
  return entry.ep_attr != nullptr &&
         (entry.ep_attr->protocol == FI_PROTO_RDMA_CM_IB_RC || entry.ep_attr->protocol == FI_PROTO_IWARP);
}

std::uint32_t get_nic_protocol() { return get_rules().nic->iwarp ? FI_PROTO_IWARP : FI_PROTO_RDMA_CM_IB_RC; }

bool is_intercepted(const fi_info& entry) {
  return !get_rules().nic ||
         (entry.ep_attr->type == FI_EP_MSG && entry.fabric_attr->prov_name == std::string_view("tcp"));
}

bool is_compatible_with_nic(const fi_info& hints) {
  if (hints.tx_attr != nullptr && (hints.tx_attr->op_flags & FI_DELIVERY_COMPLETE) != 0) return false;
  const std::uint32_t protocol = hints.ep_attr != nullptr ? hints.ep_attr->protocol : std::uint32_t{FI_PROTO_UNSPEC};
  return protocol == FI_PROTO_UNSPEC || protocol == get_nic_protocol();
}

bool meets_requirements(const fi_info* hints) {
  if (hints == nullptr || hints->domain_attr == nullptr) return get_rules().nic.has_value();
  const memory_requirements& required = get_rules().memory;
  const int offered = hints->domain_attr->mr_mode;
  if (get_rules().nic && !is_compatible_with_nic(*hints)) return false;
  if (required.legacy_local && (hints->mode & local_mr) == 0) return false;
  if (required.async_iov && (hints->mode & FI_ASYNC_IOV) == 0) return false;
  const bool is_old_style = ((offered | required.mr_mode) & (mr_basic | mr_scalable)) != 0;
  return is_old_style ? offered == required.mr_mode : (required.mr_mode & ~offered) == 0;
}

owned_info duplicate_info(const fi_info& entry) {
  static auto* const real = get_real_function<decltype(::fi_dupinfo)>("fi_dupinfo");
  owned_info copy(real(&entry));
  if (!copy) throw std::bad_alloc();
  copy->handle = entry.handle;
  return copy;
}

/// Makes the provider use offsets and requested keys.
void clear_requirements(fi_info& entry) {
  if (entry.domain_attr != nullptr) entry.domain_attr->mr_mode = 0;
  entry.mode &= ~local_mr;
}

owned_info make_provider_hints(const fi_info* hints) {
  if (hints == nullptr) return nullptr;
  const global_lock lock;
  owned_info provider_info = duplicate_info(*hints);
  if (!get_rules().nic) clear_requirements(*provider_info);
  if (get_rules().nic && has_hmem(*hints)) set_hmem(*provider_info, false);
  if (has_nic_protocol(*provider_info)) provider_info->ep_attr->protocol = FI_PROTO_SOCK_TCP;
  return provider_info;
}

}  // namespace

void info_deleter::operator()(fi_info* list) const {
  static auto* const real = get_real_function<decltype(::fi_freeinfo)>("fi_freeinfo");
  real(list);
}

void apply_advertised_attributes(fi_info& entry) {
  const memory_requirements& required = get_rules().memory;
  entry.mode |= required.legacy_local ? local_mr : 0;
  entry.mode |= required.async_iov ? FI_ASYNC_IOV : 0;
  entry.domain_attr->mr_mode = required.mr_mode;
  entry.domain_attr->mr_key_size = required.key_size;
  entry.ep_attr->max_msg_size = required.max_message_size;
  entry.tx_attr->iov_limit = entry.rx_attr->iov_limit = required.iov_limit;
  entry.tx_attr->rma_iov_limit = 1;
  if (!get_rules().nic) return;
  entry.ep_attr->protocol = get_nic_protocol();
  entry.tx_attr->op_flags &= FI_COMPLETION;  // Without hints, tcp lists all flags that it supports.
}

bool is_advertised(const fi_info& entry) {
  const global_lock lock;
  return !get_rules().nic || has_nic_protocol(entry);
}

owned_info make_provider_info(const fi_info& entry) {
  if (get_emulated_provider()) return get_underlying_info(&entry);
  owned_info provider_info = duplicate_info(entry);
  clear_requirements(*provider_info);
  if (has_nic_protocol(entry)) {
    provider_info->ep_attr->protocol = FI_PROTO_SOCK_TCP;
    set_hmem(*provider_info, false);
    // Use virtual addresses, because only the target's process could convert an offset to an address.
    provider_info->domain_attr->mr_mode = FI_MR_VIRT_ADDR;
  }
  return provider_info;
}

bool is_in_libfabric(const void* caller) {
  Dl_info symbol_info{};
  return ::dladdr(caller, &symbol_info) != 0 && std::string_view(symbol_info.dli_fname).contains("/libfabric.so");
}

extern "C" [[gnu::visibility("default")]] int fi_getinfo(std::uint32_t version, const char* node, const char* service,
                                                         std::uint64_t flags, const fi_info* hints, fi_info** info) {
  static auto* const real = get_real_function<decltype(::fi_getinfo)>("fi_getinfo");
  if (is_in_libfabric(__builtin_return_address(0))) return real(version, node, service, flags, hints, info);
  if (get_emulated_provider()) {
    const bool is_named = hints != nullptr && is_emulated_provider(hints->fabric_attr->prov_name);
    return is_named ? get_emulated_info(version, *hints, info) : real(version, node, service, flags, hints, info);
  }
  const int result = real(version, node, service, flags, make_provider_hints(hints).get(), info);
  if (result != 0) return result;

  const global_lock lock;
  const bool is_offered = meets_requirements(hints);
  const bool needs_hmem = get_rules().nic && hints != nullptr && has_hmem(*hints);
  for (fi_info** link = info; *link != nullptr;) {
    fi_info& entry = **link;
    if (is_intercepted(entry) ? !is_offered : needs_hmem) {
      *link = std::exchange(entry.next, nullptr);
      info_deleter{}(&entry);
      continue;
    }
    if (is_intercepted(entry)) {
      apply_advertised_attributes(entry);
      if (needs_hmem) set_hmem(entry, true);
    } else if (get_rules().nic->verbs_is_iwarp && has_nic_protocol(entry)) {
      entry.ep_attr->protocol = FI_PROTO_IWARP;
    }
    link = &entry.next;
  }
  return *info != nullptr ? 0 : -FI_ENODATA;
}

}  // namespace weft::test::strict_nic
