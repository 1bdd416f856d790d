// While it closes a connection, ofi_rxm on verbs reposts receives to the endpoint that it has just freed, unless it
// uses a shared receive queue. Without FI_OFI_RXM_USE_SRX, it uses one only if the provider list mentions tcp
// (`rxm_use_srx`, 1.17 to 2.8). Excluding tcp mentions it, and selects the same providers.

#pragma once

#include <cstdlib>
#include <string>
#include <utility>

#include "ofi/handle.hpp"

namespace weft::detail::ofi {

/// A copy of `entry` for `fi_endpoint`, with which ofi_rxm defaults to a shared receive queue.
inline info make_shared_receive_entry(const fi_info& entry) {
  info result = duplicate_info(&entry);
  char*& providers = result->fabric_attr->prov_name;
  std::free(std::exchange(providers, duplicate_name(std::string(providers) + ";^tcp")));
  return result;
}

}  // namespace weft::detail::ofi
