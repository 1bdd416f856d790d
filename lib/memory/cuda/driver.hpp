// The part of the CUDA driver API that weft uses. It is declared here and loaded at run time, so that weft builds
// without the CUDA toolkit and runs without a GPU.

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

namespace weft::detail::cuda {

enum class result : int {
  success = 0,
  invalid_value = 1,
  out_of_memory = 2,
  invalid_context = 201,
  already_mapped = 208,
  illegal_address = 700,
};

using context = struct context_state*;
/// Unlike a `context`, it changes when the application resets the device.
using context_id = unsigned long long;
using stream = struct stream_state*;
using code_module = struct module_state*;
using kernel = struct kernel_state*;
using device_address = std::uint64_t;

struct ipc_handle {
  auto operator<=>(const ipc_handle&) const = default;
  std::array<std::byte, 64> bytes;
};

enum class pointer_attribute : int {
  context = 1,
  memory_type = 2,
  is_managed = 8,
  device_ordinal = 9,
  range_start = 11,
  range_size = 12,
};
inline constexpr unsigned memory_type_device = 2;

enum class device_attribute : int { supports_rdma = 116, rdma_flush_options = 117, rdma_write_ordering = 118 };
inline constexpr int rdma_flush_from_host = 1;
inline constexpr int rdma_writes_ordered_for_owner = 100;

inline constexpr unsigned stream_non_blocking = 1;
inline constexpr int capture_mode_relaxed = 2;
inline constexpr unsigned host_register_portable_and_mapped = 3;
inline constexpr unsigned ipc_lazy_peer_access = 1;

// X(member, symbol, parameter types). Every function returns `result`, and exists from CUDA 12.0.
#define WEFT_CUDA_FUNCTIONS(X)                                                                                   \
  X(initialize, cuInit, unsigned)                                                                                \
  X(get_error_name, cuGetErrorName, result, const char**)                                                        \
  X(get_device_count, cuDeviceGetCount, int*)                                                                    \
  X(get_device_name, cuDeviceGetName, char*, int, int)                                                           \
  X(get_device_attribute, cuDeviceGetAttribute, int*, device_attribute, int)                                     \
  X(retain_primary_context, cuDevicePrimaryCtxRetain, context*, int)                                             \
  X(push_context, cuCtxPushCurrent_v2, context)                                                                  \
  X(pop_context, cuCtxPopCurrent_v2, context*)                                                                   \
  X(get_context_id, cuCtxGetId, context, context_id*)                                                            \
  X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, int*)                                              \
  X(get_pointer_attributes, cuPointerGetAttributes, unsigned, const pointer_attribute*, void**, device_address)  \
  X(get_address_range, cuMemGetAddressRange_v2, device_address*, std::size_t*, device_address)                   \
  X(allocate_memory, cuMemAlloc_v2, device_address*, std::size_t)                                                \
  X(free_memory, cuMemFree_v2, device_address)                                                                   \
  X(register_host_memory, cuMemHostRegister_v2, void*, std::size_t, unsigned)                                    \
  X(unregister_host_memory, cuMemHostUnregister, void*)                                                          \
  X(get_mapped_address, cuMemHostGetDevicePointer_v2, device_address*, void*, unsigned)                          \
  X(get_ipc_handle, cuIpcGetMemHandle, ipc_handle*, device_address)                                              \
  X(open_ipc_handle, cuIpcOpenMemHandle_v2, device_address*, ipc_handle, unsigned)                               \
  X(close_ipc_handle, cuIpcCloseMemHandle, device_address)                                                       \
  X(create_stream, cuStreamCreateWithPriority, stream*, unsigned, int)                                           \
  X(synchronize_stream, cuStreamSynchronize, stream)                                                             \
  X(add_stream_callback, cuStreamAddCallback, stream, void (*)(stream, result, void*), void*, unsigned)          \
  X(copy_async, cuMemcpyAsync, device_address, device_address, std::size_t, stream)                              \
  X(fill_async, cuMemsetD8Async, device_address, unsigned char, std::size_t, stream)                             \
  X(load_module, cuModuleLoadData, code_module*, const void*)                                                    \
  X(get_kernel, cuModuleGetFunction, kernel*, code_module, const char*)                                          \
  X(launch_kernel, cuLaunchKernel, kernel, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    stream, void**, void**)                                                                                      \
  X(flush_rdma_writes, cuFlushGPUDirectRDMAWrites, int, int)

struct driver_api {
#define WEFT_CUDA_MEMBER(member, symbol, ...) result (*member)(__VA_ARGS__);
  WEFT_CUDA_FUNCTIONS(WEFT_CUDA_MEMBER)
#undef WEFT_CUDA_MEMBER
};

/// The driver, if this process has loaded it. A process that has not cannot have device memory.
const driver_api* find_loaded_driver() noexcept;
/// Loads the driver if necessary, but does not initialize it. Throws `failure`.
const driver_api& get_driver();

std::string describe_result(result code);
/// Throws `failure` unless `code` is `success`. `action` completes "cannot ...".
void check_result(result code, const char* action);

/// Zero if the context has been destroyed.
context_id get_context_id(context queried);
/// Makes a context current on one of weft's own threads, for good. Returns whether it has succeeded.
bool attach_thread(context current);

inline device_address get_address(const void* pointer) noexcept { return reinterpret_cast<std::uintptr_t>(pointer); }

/// Makes a context current on this thread, for its lifetime.
class context_scope {
 public:
  /// Throws `failure`.
  explicit context_scope(context current) { check_result(get_driver().push_context(current), "use a CUDA context"); }
  context_scope(const context_scope&) = delete;
  context_scope& operator=(const context_scope&) = delete;
  ~context_scope() {
    context previous = nullptr;
    get_driver().pop_context(&previous);
  }
};

}  // namespace weft::detail::cuda
