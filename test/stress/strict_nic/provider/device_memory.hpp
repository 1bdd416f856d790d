// FI_HMEM: the NIC reaches the memory of the test CUDA driver through a second mapping, which the CPU may access.

#pragma once

#include <rdma/fabric.h>

#include <cstddef>

namespace weft::test::strict_nic {

/// Whether `entry`, which may be hints, has both FI_HMEM and FI_MR_HMEM.
bool has_hmem(const fi_info& entry);
void set_hmem(fi_info& entry, bool is_enabled);

// These need a `global_lock`.
/// A connection request has FI_HMEM if its listener was opened with it.
void set_listener_hmem(const fid* listener, bool is_enabled);
bool has_listener_hmem(const fid* listener);

/// Looks for the test driver, if the process has loaded it. It is too slow to do for each post.
void find_test_driver();
/// The NIC's mapping of the range, or null if that is not device memory of the test driver.
void* map_device_range(const void* start, std::size_t size);
/// Whether the test driver is missing or emulates a host without nvidia-peermem.
bool rejects_device_registration();

}  // namespace weft::test::strict_nic
