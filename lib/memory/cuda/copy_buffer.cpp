#include "memory/cuda/copy_buffer.hpp"

#include <utility>

#include "base/text.hpp"
#include "memory/cuda/background_thread.hpp"

namespace weft::detail::cuda {
namespace {

constinit std::atomic<unsigned> pending_close_count = 0;
constinit std::atomic<std::size_t> reserved_pinned_size = 0;
constinit std::atomic<std::size_t> reserved_exported_size = 0;

// Adds `size` to `total` for the lifetime of the result. Returns null if that would exceed `limit`.
std::shared_ptr<void> reserve_share(std::atomic<std::size_t>& total, std::size_t limit, std::size_t size) {
  std::size_t reserved = total;
  do {
    if (size > limit - reserved) return nullptr;
  } while (!total.compare_exchange_weak(reserved, reserved + size));
  return {&total, [size](std::atomic<std::size_t>* counter) { *counter -= size; }};
}

/// Counts in `pending_close_count` for its lifetime.
struct pending_close {
  pending_close() noexcept { ++pending_close_count; }
  pending_close(const pending_close& /*other*/) noexcept : pending_close() {}
  pending_close& operator=(const pending_close&) = delete;
  ~pending_close() {
    if (--pending_close_count == 0) pending_close_count.notify_all();
  }
};

// Releasing memory waits for the application's kernels, which must not delay the event loop or any copy.
void release_in_background(context owner, context_id owner_id, auto release) noexcept {
  try {
    start_background_thread([owner, owner_id, release = std::move(release)] {
      // After a reset of the device, the address may belong to the application.
      if (attach_thread(owner) && get_context_id(owner) == owner_id) release();
    });
  } catch (const std::exception&) {
    // The driver releases the memory when the process exits.
  }
}

}  // namespace

copy_buffer::mapping copy_buffer::get_mapping(context current, stream queue) {
  const std::lock_guard lock(mutex_);
  if (const context_id id = get_context_id(current); !owner_ || (owner_ == current && owner_id_ != id)) {
    mapping_ = create_mapping(queue);
    owner_ = current;
    owner_id_ = id;
  }
  mapping usable = mapping_;
  if (current != owner_) usable.kernel_address = 0;
  return usable;
}

pinned_buffer::pinned_buffer(std::size_t size)
    : pages_(size), reservation_(reserve_share(reserved_pinned_size, max_pinned_size, size)) {}

copy_buffer::mapping pinned_buffer::create_mapping(stream /*queue*/) {
  const segment bytes = get_bytes();
  mapping created{get_address(bytes.data()), 0, bytes.size(), false};
  if (!may_pin()) return created;
  created.pin_result = get_driver().register_host_memory(bytes.data(), bytes.size(), host_register_portable_and_mapped);
  if (created.pin_result == result::success) get_driver().get_mapped_address(&created.kernel_address, bytes.data(), 0);
  return created;
}

pinned_buffer::~pinned_buffer() {
  if (!owner_ || !may_pin()) return;
  release_in_background(owner_, owner_id_, [reservation = std::move(reservation_), pages = std::move(pages_)] {
    get_driver().unregister_host_memory(pages.get_bytes().data());
  });
}

std::shared_ptr<void> reserve_exported_memory(std::size_t size) {
  return reserve_share(reserved_exported_size, max_exported_size, size);
}

copy_buffer::mapping exported_buffer::create_mapping(stream queue) {
  if (!reservation_) reservation_ = reserve_exported_memory(size_);
  if (!reservation_) {
    throw failure(status::not_supported, "the process has reached its limit of " +
                                             format_byte_count(max_exported_size) + " of device buffers");
  }
  const driver_api& api = get_driver();
  device_address address = 0;
  result code = api.allocate_memory(&address, size_);
  if (code == result::success) code = api.get_ipc_handle(&handle_, address);
  if (code == result::success) code = api.fill_async(address, 0, size_, queue);
  if (code == result::success) code = api.synchronize_stream(queue);
  has_handle_ = code == result::success;
  if (has_handle_) return {address, address, size_, true};
  if (address != 0) api.free_memory(address);
  reservation_.reset();
  throw failure(status::not_supported, "cannot create a device buffer for CUDA IPC: " + describe_result(code));
}

exported_buffer::~exported_buffer() {
  if (!owner_) return;
  release_in_background(owner_, owner_id_, [address = mapping_.copy_address, reservation = std::move(reservation_)] {
    get_driver().free_memory(address);
  });
}

copy_buffer::mapping imported_buffer::create_mapping(stream /*queue*/) {
  const driver_api& api = get_driver();
  device_address address = 0;
  result code = api.open_ipc_handle(&address, handle_, ipc_lazy_peer_access);
  if (code == result::already_mapped) {
    // The peer has reused the address of an allocation whose handle a background thread is still closing.
    while (const unsigned count = pending_close_count) pending_close_count.wait(count);
    code = api.open_ipc_handle(&address, handle_, ipc_lazy_peer_access);
  }
  if (code != result::success)
    throw failure(status::not_supported, "cannot open a CUDA IPC handle: " + describe_result(code));
  device_address base = 0;
  std::size_t size = 0;
  const bool has_range = api.get_address_range(&base, &size, address) == result::success;
  return {address, address, has_range ? size - (address - base) : 0, true};
}

imported_buffer::~imported_buffer() {
  if (!owner_) return;
  release_in_background(owner_, owner_id_,
                        [address = mapping_.copy_address, pending = pending_close(), guard = std::move(close_guard_)] {
                          get_driver().close_ipc_handle(address);
                        });
}

}  // namespace weft::detail::cuda
