// A libcuda.so.1 for machines without a GPU. It is stricter than a real one:
// - A device pointer faults when the CPU touches it.
// - A copy runs late, on its stream's thread, so code that does not wait for it sees stale data.
// - A copy that leaves its allocation, or a kernel that touches pageable memory, fails.
// An allocation is a memfd, which another process opens through /proc for IPC.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "memory/cuda/copy_kernel.hpp"
#include "stress/cuda/driver/controls.hpp"

namespace weft::detail::cuda {

struct context_state {};

struct stream_state {
  explicit stream_state(context_id owner_id = 0) : owner_id(owner_id) {
    std::thread([this] { run_tasks(); }).detach();
  }

  void enqueue(std::function<result()> task) {
    const std::lock_guard lock(mutex);
    tasks.push_back(std::move(task));
    changed.notify_all();
  }

  [[noreturn]] void run_tasks() {
    std::unique_lock lock(mutex);
    for (;;) {
      changed.wait(lock, [&] { return !tasks.empty(); });
      changed.wait_for(lock, std::chrono::microseconds(100), [] { return false; });
      while (!tasks.empty()) {
        const auto& task = tasks.front();
        lock.unlock();
        const result code = task();
        lock.lock();
        if (code != result::success) error = code;
        tasks.pop_front();
      }
      changed.notify_all();
    }
  }

  const context_id owner_id;  // Zero for the default stream.
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::function<result()>> tasks;
  std::atomic<result> error = result::success;
};

namespace {

constexpr std::size_t allocation_alignment = std::size_t{2} << 20U;

struct exported_file {
  pid_t process;
  int fd;
  std::size_t size;
  std::uint64_t serial;
};

struct allocation {
  /// Pinned host memory.
  allocation(void* host, std::size_t size) : file{0, -1, size, 0}, address(get_address(host)), data(host) {}
  explicit allocation(const exported_file& opened)
      : file(opened),
        reservation(::mmap(nullptr, file.size + allocation_alignment, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)),
        address((get_address(reservation) / allocation_alignment + 1) * allocation_alignment),
        data(::mmap(nullptr, file.size, PROT_READ | PROT_WRITE, MAP_SHARED, file.fd, 0)) {}
  allocation(const allocation&) = delete;
  allocation& operator=(const allocation&) = delete;
  ~allocation() {
    if (!reservation) return;
    ::munmap(reservation, file.size + allocation_alignment);
    ::munmap(data, file.size);
    ::close(file.fd);
  }

  exported_file file;
  void* reservation = nullptr;
  device_address address;
  void* data;
};

// Never destroyed, since streams run until the process ends.
struct driver_state {
  std::mutex mutex;
  std::map<device_address, std::shared_ptr<allocation>, std::greater<>> allocations;
  std::atomic<std::uint64_t> last_serial = 0;
  std::atomic<bool> is_closing = false;
  context_id reported_context_id = 1;
  context_state primary_context;
  test::cuda_controls controls;
};

driver_state& get_state() {
  static driver_state& state = *new driver_state;
  return state;
}

constexpr result not_permitted{800};
constexpr result not_supported{801};
constexpr result capture_unsupported{900};

thread_local unsigned context_depth = 0;
thread_local int capture_mode = 0;
thread_local bool is_in_callback = false;

stream_state& select_stream(stream handle) {
  if (handle) return *handle;
  static stream_state& default_stream = *new stream_state;
  return default_stream;
}

std::shared_ptr<allocation> find_allocation(device_address address) {
  const std::lock_guard lock(get_state().mutex);
  const auto found = get_state().allocations.lower_bound(address);
  const bool is_inside = found != get_state().allocations.end() && address - found->first < found->second->file.size;
  return is_inside ? found->second : nullptr;
}

result add_allocation(std::shared_ptr<allocation> added, device_address* address) {
  if (context_depth == 0) return result::invalid_context;
  const std::lock_guard lock(get_state().mutex);
  *address = added->address;
  get_state().allocations[*address] = std::move(added);
  return result::success;
}

result remove_allocation(device_address address) {
  if (context_depth == 0) return result::invalid_context;
  const std::lock_guard lock(get_state().mutex);
  return get_state().allocations.erase(address) > 0 ? result::success : result::invalid_value;
}

/// The CPU's view of a range. `data` is null if the range is invalid.
struct mapped_range {
  mapped_range(device_address address, std::size_t size, bool allows_pageable) : owner(find_allocation(address)) {
    if (!owner && allows_pageable) data = reinterpret_cast<std::byte*>(address);
    if (owner && size <= owner->file.size - (address - owner->address))
      data = static_cast<std::byte*>(owner->data) + (address - owner->address);
  }

  std::shared_ptr<allocation> owner;
  std::byte* data = nullptr;
};

result copy_range(const kernel_entry& entry, bool allows_pageable) {
  const mapped_range source(entry.source, entry.size, allows_pageable);
  const mapped_range destination(entry.destination, entry.size, allows_pageable);
  if (!source.data || !destination.data) return result::illegal_address;
  std::memmove(destination.data, source.data, entry.size);
  return result::success;
}

result enqueue_copy(stream handle, std::function<result()> copy) {
  if (context_depth == 0 || (handle && handle->owner_id != get_state().controls.context_id))
    return result::invalid_context;
  select_stream(handle).enqueue([copy = std::move(copy)] {
    test::cuda_controls& controls = get_state().controls;
    ++controls.started_copy_count;
    controls.is_paused.wait(true);
    if (!controls.fails_next_copy.exchange(false)) return copy();
    return controls.rejects_allocation ? result::out_of_memory : result::illegal_address;
  });
  return result::success;
}

template <class T>
result set_output(T* output, T value) {
  *output = value;
  return result::success;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
#pragma GCC visibility push(default)
extern "C" {

#define WEFT_CUDA_DECLARE(member, symbol, ...) result symbol(__VA_ARGS__);
WEFT_CUDA_FUNCTIONS(WEFT_CUDA_DECLARE)

test::cuda_controls* weft_get_cuda_controls() { return &get_state().controls; }

void* weft_map_device_range(const void* address, std::size_t size) {
  const mapped_range range(get_address(address), size, false);
  return range.owner && range.owner->reservation ? range.data : nullptr;
}

result cuInit(unsigned /*flags*/) { return result::success; }

result cuGetErrorName(result code, const char** name) {
  if (is_in_callback) return not_permitted;
  return set_output<const char*>(name, code == result::illegal_address ? "CUDA_ERROR_ILLEGAL_ADDRESS" : nullptr);
}

result cuDeviceGetCount(int* count) { return set_output(count, 1); }

result cuDeviceGetName(char* name, int size, int /*device*/) {
  std::snprintf(name, static_cast<std::size_t>(size), "weft test device");
  return result::success;
}

// Writes of a NIC are not ordered, so they need a flush.
result cuDeviceGetAttribute(int* value, device_attribute attribute, int /*device*/) {
  if (attribute == device_attribute::rdma_flush_options)
    return set_output(value, get_state().controls.rejects_flush ? 0 : rdma_flush_from_host);
  return set_output(value, attribute == device_attribute::supports_rdma ? 1 : 0);
}

result cuFlushGPUDirectRDMAWrites(int /*target*/, int /*scope*/) {
  if (get_state().controls.rejects_flush) return not_supported;
  ++get_state().controls.flush_count;
  return context_depth > 0 ? result::success : result::invalid_context;
}

result cuDevicePrimaryCtxRetain(context* primary, int /*device*/) {
  return set_output(primary, &get_state().primary_context);
}

result cuCtxPushCurrent_v2(context current) {
  if (!current) return result::invalid_context;
  ++context_depth;
  return result::success;
}

result cuCtxPopCurrent_v2(context* previous) {
  --context_depth;
  return set_output(previous, &get_state().primary_context);
}

result cuCtxGetId(context /*queried*/, context_id* id) {
  driver_state& state = get_state();
  const std::lock_guard lock(state.mutex);
  *id = state.controls.context_id;
  if (std::exchange(state.reported_context_id, *id) != *id) {  // A reset unpins all host memory.
    std::erase_if(state.allocations, [](const auto& entry) { return !entry.second->reservation; });
    state.controls.pinned_size = 0;
  }
  return result::success;
}

result cuThreadExchangeStreamCaptureMode(int* mode) {
  return context_depth > 0 ? set_output(mode, std::exchange(capture_mode, *mode)) : result::invalid_context;
}

result cuPointerGetAttributes(unsigned count, const pointer_attribute* attributes, void** values,
                              device_address address) {
  const auto owner = find_allocation(address);
  for (unsigned index = 0; index < count && owner; ++index) {
    const auto set_value = [&](pointer_attribute attribute, auto value) {
      if (attributes[index] == attribute) std::memcpy(values[index], &value, sizeof value);
    };
    set_value(pointer_attribute::context, get_address(&get_state().primary_context));
    set_value(pointer_attribute::memory_type, owner->reservation ? memory_type_device : 1U);
    set_value(pointer_attribute::range_start, owner->address);
    set_value(pointer_attribute::range_size, owner->file.size);
    if (!get_state().controls.uses_reservation) continue;
    set_value(pointer_attribute::context, device_address{0});
    set_value(pointer_attribute::range_size, std::size_t{1} << 48U);
  }
  return result::success;
}

result cuMemGetAddressRange_v2(device_address* base, std::size_t* size, device_address address) {
  const auto owner = find_allocation(address);
  if (!owner || context_depth == 0) return result::invalid_value;
  *size = owner->file.size;
  return set_output(base, owner->address);
}

result cuMemAlloc_v2(device_address* address, std::size_t size) {
  if (get_state().controls.rejects_allocation) return result::out_of_memory;
  const int fd = ::memfd_create("weft-test-device", MFD_CLOEXEC);
  if (fd < 0 || ::ftruncate(fd, static_cast<off_t>(size)) != 0) return result::out_of_memory;
  return add_allocation(std::make_shared<allocation>(exported_file{::getpid(), fd, size, ++get_state().last_serial}),
                        address);
}

result cuMemFree_v2(device_address address) {
  if (const auto freed = find_allocation(address)) {
    const std::lock_guard lock(get_state().mutex);
    for (const auto& [start, other] : get_state().allocations) {
      if (other != freed && other->file.process == freed->file.process && other->file.serial == freed->file.serial)
        ++get_state().controls.early_free_count;
    }
  }
  ++get_state().controls.free_count;
  return remove_allocation(address);
}

result cuMemHostRegister_v2(void* host, std::size_t size, unsigned /*flags*/) {
  if (get_state().controls.rejects_pinning) return not_permitted;
  device_address address = 0;
  get_state().controls.pinned_size += size;
  return add_allocation(std::make_shared<allocation>(host, size), &address);
}

result cuMemHostUnregister(void* host) {
  if (const auto pinned = find_allocation(get_address(host))) get_state().controls.pinned_size -= pinned->file.size;
  return remove_allocation(get_address(host));
}

result cuMemHostGetDevicePointer_v2(device_address* address, void* host, unsigned /*flags*/) {
  return set_output(address, get_address(host));
}

result cuIpcGetMemHandle(ipc_handle* handle, device_address address) {
  const auto owner = find_allocation(address);
  if (!owner || owner->address != address || context_depth == 0 || get_state().controls.uses_reservation)
    return result::invalid_value;
  *handle = {};
  std::memcpy(handle->bytes.data(), &owner->file, sizeof owner->file);
  return result::success;
}

result cuIpcOpenMemHandle_v2(device_address* address, ipc_handle handle, unsigned /*flags*/) {
  exported_file file{};
  std::memcpy(&file, handle.bytes.data(), sizeof file);
  if ((file.process == ::getpid() && !get_state().controls.opens_own_handles) || get_state().controls.rejects_ipc)
    return result::invalid_context;
  if (get_state().is_closing.exchange(false)) {
    get_state().is_closing.notify_all();
    return result::already_mapped;
  }
  const std::string path = "/proc/" + std::to_string(file.process) + "/fd/" + std::to_string(file.fd);
  file.fd = ::open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (file.fd < 0) return result::invalid_value;
  ++get_state().controls.open_handle_count;
  return add_allocation(std::make_shared<allocation>(file), address);
}

result cuIpcCloseMemHandle(device_address address) {
  if (get_state().controls.delays_next_close.exchange(false)) get_state().is_closing = true;
  --get_state().controls.open_handle_count;
  get_state().is_closing.wait(true);
  return remove_allocation(address);
}

result cuStreamCreateWithPriority(stream* created, unsigned /*flags*/, int /*priority*/) {
  return context_depth > 0 ? set_output(created, new stream_state(get_state().controls.context_id))
                           : result::invalid_context;
}

result cuStreamSynchronize(stream handle) {
  if (get_state().controls.is_capturing && capture_mode != capture_mode_relaxed) return capture_unsupported;
  stream_state& state = select_stream(handle);
  std::unique_lock lock(state.mutex);
  state.changed.wait(lock, [&] { return state.tasks.empty(); });
  return state.error.exchange(result::success);
}

result cuStreamAddCallback(stream handle, void (*callback)(stream, result, void*), void* argument, unsigned /*flags*/) {
  if (!handle && context_depth == 0) return result::invalid_context;
  select_stream(handle).enqueue([=] {
    is_in_callback = true;
    callback(handle, select_stream(handle).error, argument);
    is_in_callback = false;
    return result::success;
  });
  return result::success;
}

result cuMemcpyAsync(device_address destination, device_address source, std::size_t size, stream handle) {
  return enqueue_copy(handle, [=] { return copy_range({source, destination, size}, true); });
}

result cuMemsetD8Async(device_address destination, unsigned char value, std::size_t size, stream handle) {
  return enqueue_copy(handle, [=] {
    const mapped_range range(destination, size, false);
    if (range.data) std::memset(range.data, value, size);
    return range.data ? result::success : result::illegal_address;
  });
}

result cuModuleLoadData(code_module* loaded, const void* /*image*/) {
  if (context_depth == 0) return result::invalid_context;
  return get_state().controls.rejects_module ? not_supported : set_output<code_module>(loaded, nullptr);
}

result cuModuleGetFunction(kernel* found, code_module /*owner*/, const char* name) {
  *found = reinterpret_cast<kernel>(&get_state());
  return std::strcmp(name, copy_kernel_name) == 0 ? result::success : result::invalid_value;
}

result cuLaunchKernel(kernel /*function*/, unsigned block_count, unsigned /*grid_y*/, unsigned /*grid_z*/,
                      unsigned /*block_x*/, unsigned /*block_y*/, unsigned /*block_z*/, unsigned /*shared_size*/,
                      stream handle, void** parameters, void** /*extra*/) {
  ++get_state().controls.launch_count;
  return enqueue_copy(handle, [block_count, address = *static_cast<device_address*>(parameters[0])] {
    const mapped_range table(address, block_count * sizeof(kernel_entry), false);
    if (!table.data) return result::illegal_address;
    // In reverse, since blocks run in any order.
    for (unsigned index = block_count; index-- > 0;) {
      const result code = copy_range(reinterpret_cast<const kernel_entry*>(table.data)[index], false);
      if (code != result::success) return code;
    }
    return result::success;
  });
}

// For samples and benchmarks.

result cuDeviceGet(int* device, int ordinal) { return set_output(device, ordinal); }

result cuCtxSetCurrent(context current) { return set_output(&context_depth, current ? 1U : 0U); }

result cuCtxSynchronize() { return cuStreamSynchronize(nullptr); }

result cuStreamCreate(stream* created, unsigned flags) { return cuStreamCreateWithPriority(created, flags, 0); }

result cuStreamDestroy_v2(stream handle) { return cuStreamSynchronize(handle); }

result cuMemcpyHtoD_v2(device_address destination, const void* source, std::size_t size) {
  return copy_range({get_address(source), destination, size}, true);
}

result cuMemcpyDtoH_v2(void* destination, device_address source, std::size_t size) {
  return copy_range({source, get_address(destination), size}, true);
}

}  // extern "C"
#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming)

}  // namespace weft::detail::cuda
