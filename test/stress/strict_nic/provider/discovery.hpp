// Translates `fi_info` entries between the application and the real provider.

#pragma once

#include <rdma/fabric.h>

#include <memory>

namespace weft::test::strict_nic {

struct info_deleter {
  void operator()(fi_info* list) const;
};
using owned_info = std::unique_ptr<fi_info, info_deleter>;

/// Sets the attributes of a provider's entry from the current `rule_set`.
void apply_advertised_attributes(fi_info& entry);

/// Whether objects opened from `entry` are checked.
bool is_advertised(const fi_info& entry);

/// A copy of `entry` with the real provider's attributes.
owned_info make_provider_info(const fi_info& entry);

/// Identifies calls from ofi_rxm, which opens its core provider through the same functions as the application.
bool is_in_libfabric(const void* caller);

}  // namespace weft::test::strict_nic
