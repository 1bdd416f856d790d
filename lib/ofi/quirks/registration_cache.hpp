// The registration caches of verbs and cxi give peers read and write access to all registered memory, even after its
// registration is closed. FI_MR_CACHE_MAX_COUNT=0 prevents that, but only if it is set before libfabric is initialized.
//
// cxi has an option for one domain. verbs has none, so its private state is changed. That was checked from 1.17 to 2.8.

#pragma once

#include <rdma/fi_domain.h>

#include <cstdint>

#include "ofi/traits.hpp"

namespace weft::detail::ofi {

/// Makes the registrations of one domain uncached. Other domains, such as those of an MPI, keep their caches.
/// Construct it before the domain's first registration, and destroy it before the domain is closed.
class registration_cache_bypass {
 public:
  /// Throws `failure` if the domain has a cache that cannot be bypassed.
  registration_cache_bypass(fid_domain& domain, const fi_info& entry, const traits& provider);
  registration_cache_bypass(const registration_cache_bypass&) = delete;
  registration_cache_bypass& operator=(const registration_cache_bypass&) = delete;
  ~registration_cache_bypass();

 private:
  std::uintptr_t* monitor_field_ = nullptr;
  std::uintptr_t saved_monitor_ = 0;
};

}  // namespace weft::detail::ofi
