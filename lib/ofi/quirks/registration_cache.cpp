#include "ofi/quirks/registration_cache.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <string_view>
#include <utility>

#include "base/format.hpp"
#include "base/mapped_pages.hpp"
#include "ofi/errors.hpp"
#include "ofi/library.hpp"
#include "ofi/quirks/private_state.hpp"
#include "ofi/registration.hpp"

namespace weft::detail::ofi {
namespace {

void disable_key_cache(fid_domain& domain) {
  constexpr int set_key_cache = -(0xccc << 16) + 7;  // FI_OPT_CXI_SET_PROV_KEY_CACHE in <rdma/fi_cxi_ext.h>.
  bool is_enabled = false;
  check_result(fi_control(&domain.fid, set_key_cache, &is_enabled), "disable the provider's key cache");
}

// The first members of `struct vrb_mem_desc` and `struct rxm_mr`.
struct verbs_region {
  fid_mr base;
  void* device_region;
  fid_domain* domain;
};
struct rxm_region {
  fid_mr base;
  fid_mr* core_region;
};

// The provider's own structure for `region`, or null. FI_HOOK wraps a region, but keeps its descriptor, which in verbs
// and ofi_rxm is the address of that structure.
template <class Region>
const Region* unwrap_region(const fid_mr* region) noexcept {
  const auto* const inner = region ? static_cast<const fid_mr*>(region->mem_desc) : nullptr;
  const bool is_same_region =
      inner && inner->fid.fclass == FI_CLASS_MR && inner->mem_desc == inner && inner->key == region->key;
  return is_same_region ? reinterpret_cast<const Region*>(inner) : nullptr;
}

// The domain of verbs itself, beneath ofi_rxm and any hooks, or null.
fid_domain* find_verbs_domain(fid_domain& domain, bool has_rxm) {
  // OFI_MR_NOCACHE. The cache must stay empty, because evicting an entry uses the monitor.
  constexpr std::uint64_t uncached = std::uint64_t{1} << 60U;
  const mapped_pages page(4096);
  const segment bytes = page.get_bytes();
  fid_mr* region = nullptr;
  const int result = fi_mr_reg(&domain, bytes.data(), bytes.size(), FI_SEND, 0, 0, uncached, &region, nullptr);
  if (result != 0) throw explain_registration_failure(result, bytes.size());
  const handle<fid_mr> owner(region);
  if (has_rxm) {
    const auto* const layered = unwrap_region<rxm_region>(region);
    region = layered ? layered->core_region : nullptr;
  }
  const auto* const core = unwrap_region<verbs_region>(region);
  return core && core->domain && core->domain->fid.fclass == FI_CLASS_DOMAIN ? core->domain : nullptr;
}

// verbs uses its cache if `monitors[FI_HMEM_SYSTEM]` is not null. An enabled `struct ofi_mr_cache` begins with a
// pointer to the domain that contains it, then from 1.20 a pointer to the provider, and then `monitors`. Every monitor
// is a static object. Returns null if the cache is disabled or the layout differs.
std::uintptr_t* find_monitor_field(fid_domain& domain, std::string_view provider) {
  if (!has_known_private_layout() || (provider != "verbs" && provider != "verbs;ofi_rxm")) return nullptr;
  fid_domain* const verbs_domain = find_verbs_domain(domain, provider != "verbs");
  if (!verbs_domain) return nullptr;
  const std::span words = get_private_words(verbs_domain->fid);
  const auto cache = std::ranges::find(words, reinterpret_cast<std::uintptr_t>(verbs_domain));
  const std::ptrdiff_t offset = is_libfabric_at_least(1, 20) ? 2 : 1;
  if (words.end() - cache <= offset) return nullptr;
  Dl_info library{};
  return ::dladdr(reinterpret_cast<void*>(cache[offset]), &library) != 0 ? &cache[offset] : nullptr;
}

}  // namespace

registration_cache_bypass::registration_cache_bypass(fid_domain& domain, const fi_info& entry, const traits& provider) {
  if (provider.caches_provider_keys && provider.provider_keys) disable_key_cache(domain);
  if (!provider.may_cache_registrations) return;
  const std::string_view name = entry.fabric_attr->prov_name;
  monitor_field_ = find_monitor_field(domain, name);
  if (monitor_field_) saved_monitor_ = std::exchange(*monitor_field_, 0);
  try {
    // Neither a missing field nor a cleared one proves that the cache is unused.
    if (!caches_registrations({&domain, nullptr, provider, entry.domain_attr->mr_key_size})) return;
    throw failure(status::not_supported,
                  format_text("the registration cache of provider {} lets peers write to read-only and revoked memory, "
                              "and weft cannot bypass it in libfabric {}.{}; export FI_MR_CACHE_MAX_COUNT=0",
                              name, FI_MAJOR(fi_version()), FI_MINOR(fi_version())));
  } catch (...) {
    if (monitor_field_) *monitor_field_ = saved_monitor_;  // The destructor will not run.
    throw;
  }
}

// Closing the domain unlinks its cache from the monitor.
registration_cache_bypass::~registration_cache_bypass() {
  if (monitor_field_) *monitor_field_ = saved_monitor_;
}

}  // namespace weft::detail::ofi
