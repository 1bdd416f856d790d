// verbs, 1.17 to 2.6: device state that the provider does not report.
//
// - fi_query_atomic ignores the device's atomic_cap. No upstream report is known.
// - Only ports that were active at the first fi_getinfo are listed. Upstream added FI_RESCAN for this in 2.2.
// - A forked child inherits the devices that its parent opened, and its sends on them hang.

#pragma once

#include <string>

namespace weft::detail::ofi {

/// Reads sysfs and does not call libfabric.
bool has_rdma_devices();

/// False only if libibverbs reports that `device` has no atomics. Uses the library that the provider loaded; weft does
/// not link to it.
bool may_have_atomics(const std::string& device, const char* libibverbs = "libibverbs.so.1");

/// Records that the provider has opened its devices in this process.
void record_verbs_use() noexcept;
/// Whether the provider opened its devices in a process from which this one was forked.
bool is_verbs_inherited() noexcept;

/// Makes the provider rescan if a device has an active port but is not listed. Blocks. Thread-safe. Returns true if a
/// device has no active port, so that a later call may find more.
bool rescan_ports();

}  // namespace weft::detail::ofi
