// What the test driver offers beyond the CUDA API. Find the functions with `dlsym`: a real driver lacks them.

#pragma once

#include <atomic>
#include <cstddef>

namespace weft::test {

struct cuda_controls {
  /// While it is set, copies start but do not finish. Notify it after clearing it.
  std::atomic<bool> is_paused = false;
  std::atomic<bool> fails_next_copy = false;  ///< With `out_of_memory` if `rejects_allocation` is set.
  std::atomic<bool> rejects_ipc = false;
  std::atomic<bool> rejects_allocation = false;  ///< As on a device whose memory is full.
  std::atomic<bool> rejects_pinning = false;
  std::atomic<bool> rejects_module = false;  ///< As when the PTX compiler is not installed.
  /// As after `cuMemMap`: device memory has no context and no IPC handle, and its range is a larger reservation.
  std::atomic<bool> uses_reservation = false;
  std::atomic<bool> opens_own_handles = false;  ///< Unlike a real driver, so that one process can be both sides of IPC.
  std::atomic<bool> rejects_registration = false;  ///< By the strict NIC, as on verbs without nvidia-peermem.
  std::atomic<bool> rejects_flush = false;         ///< As on a device without `cuFlushGPUDirectRDMAWrites`.
  /// The next `cuIpcCloseMemHandle` lasts until it has made a `cuIpcOpenMemHandle` fail with `already_mapped`.
  std::atomic<bool> delays_next_close = false;
  /// As while a thread captures a graph in global mode: a thread must be in relaxed mode to synchronize a stream.
  std::atomic<bool> is_capturing = false;
  /// Increment it to invalidate all created streams, as `cudaDeviceReset` does.
  std::atomic<unsigned> context_id = 1;

  std::atomic<int> started_copy_count = 0;
  std::atomic<int> launch_count = 0;
  std::atomic<int> flush_count = 0;
  std::atomic<int> open_handle_count = 0;
  std::atomic<int> early_free_count = 0;  ///< Allocations freed while this process had their handle open.
  std::atomic<int> free_count = 0;
  std::atomic<std::size_t> pinned_size = 0;
};

/// `weft_get_cuda_controls`
using get_cuda_controls_function = cuda_controls* (*)();
/// `weft_map_device_range`: where an emulated NIC can access a range of device memory, or null for any other range.
using map_device_range_function = void* (*)(const void* address, std::size_t size);

}  // namespace weft::test
