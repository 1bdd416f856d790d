#include "memory/device_table.hpp"

#include <algorithm>
#include <array>

#include "base/bytes.hpp"

namespace weft::detail {
namespace {

struct pointer_info {
  cuda::context context = nullptr;
  unsigned memory_type = 0;
  unsigned is_managed = 0;
  int ordinal = 0;
  cuda::device_address range_start = 0;
  std::size_t range_size = 0;
};

// The CPU can access managed memory, so it counts as host memory.
std::optional<pointer_info> query_device_pointer(const cuda::driver_api& api, cuda::device_address address) {
  using enum cuda::pointer_attribute;
  constexpr std::array attributes{context, memory_type, is_managed, device_ordinal, range_start, range_size};
  pointer_info info;
  std::array<void*, attributes.size()> values{&info.context, &info.memory_type, &info.is_managed,
                                              &info.ordinal, &info.range_start, &info.range_size};
  const cuda::result code = api.get_pointer_attributes(attributes.size(), attributes.data(), values.data(), address);
  const bool is_device = code == cuda::result::success && info.memory_type == cuda::memory_type_device;
  return is_device && info.is_managed == 0 && info.range_size > 0 ? std::optional(info) : std::nullopt;
}

// The range of a pointer from `cuMemAddressReserve` is the whole reservation. A kernel that touched an unmapped part of
// that would make the context unusable.
bool is_mapped(const cuda::driver_api& api, cuda::context owner, segment bytes) {
  const cuda::context_scope scope(owner);
  cuda::device_address base = cuda::get_address(bytes.data());
  const cuda::device_address end = base + bytes.size();
  for (std::size_t size = 0; base < end; base += size) {
    if (api.get_address_range(&base, &size, base) != cuda::result::success) return false;
  }
  return true;
}

}  // namespace

std::shared_ptr<device_memory> device_memory::identify(segment bytes) {
  const cuda::driver_api* api = bytes.empty() ? nullptr : cuda::find_loaded_driver();
  const cuda::device_address last_byte = cuda::get_address(bytes.data()) + bytes.size() - 1;
  auto first = api ? query_device_pointer(*api, cuda::get_address(bytes.data())) : std::nullopt;
  if (!first || last_byte < first->range_start || !query_device_pointer(*api, last_byte)) return nullptr;
  for (auto part = first; part->range_start + part->range_size <= last_byte;) {
    part = query_device_pointer(*api, part->range_start + part->range_size);
    if (!part || part->ordinal != first->ordinal || part->context != first->context) return nullptr;
  }
  // Memory from `cuMemCreate` or from a pool belongs to no context.
  if (!first->context) {
    cuda::check_result(api->retain_primary_context(&first->context, first->ordinal), "retain the primary CUDA context");
    if (!is_mapped(*api, first->context, bytes)) return nullptr;
  }
  return std::make_shared<device_memory>(bytes, first->context, first->ordinal);
}

void device_memory::try_export(remote_access rights) {
  if (rights != remote_access::read_write) return;
  // The driver carves other sizes out of blocks that allocations share, and a handle opens the whole block.
  constexpr std::size_t block_size = std::size_t{2} << 20U;
  const cuda::driver_api& api = cuda::get_driver();
  const cuda::context_scope scope(context);
  const cuda::device_address start = cuda::get_address(bytes.data());
  cuda::device_address base = 0;
  std::size_t size = 0;
  if (api.get_address_range(&base, &size, start) != cuda::result::success || base != start || size != bytes.size()) {
    export_error = "its memory_region is not exactly one allocation";
  } else if (base % block_size != 0 || size % block_size != 0) {
    export_error = "the size of its allocation is not a multiple of 2 MiB";
  } else if (api.get_ipc_handle(&handle.emplace(), start) != cuda::result::success) {
    handle.reset();
    export_error = "it has no IPC handle, because it is not from cudaMalloc or cuMemAlloc";
  }
}

void device_table::enable() noexcept {
  is_enabled_ = true;
  while (observer* next = observers_.pop_front()) next->on_device_memory();
}

void device_table::add_memory(std::shared_ptr<const device_memory> memory) {
  const segment bytes = memory->bytes;
  ranges_.emplace(bytes.data(), std::move(memory));
  max_range_size_ = std::max(max_range_size_, bytes.size());
  enable();
}

void device_table::remove_memory(const device_memory& memory) noexcept {
  const auto [first, last] = ranges_.equal_range(memory.bytes.data());
  const auto found = std::find_if(first, last, [&](const auto& entry) { return entry.second.get() == &memory; });
  if (found == last) return;
  if (memory.handle) {
    for (device_memory::observer& next : export_observers_) next.on_export_ended(*memory.handle);
  }
  ranges_.erase(found);
}

std::shared_ptr<const device_memory> device_table::find_memory(segment buffer) const noexcept {
  std::shared_ptr<const device_memory> found;
  // Ranges may overlap, so the one with the nearest start address may not contain `buffer`.
  for (auto next = ranges_.upper_bound(buffer.data()); next != ranges_.begin() && !buffer.empty();) {
    const auto& [start, memory] = *--next;
    if (cuda::get_address(buffer.data()) - cuda::get_address(start) >= max_range_size_) break;
    if (!contains(memory->bytes, buffer)) continue;
    if (memory->handle) return memory;
    if (!found || memory->bytes.size() > found->bytes.size()) found = memory;
  }
  return found;
}

device_usage device_table::find_usage(std::span<const segment> buffers) const noexcept {
  bool has_host_prefix = false;
  for (std::size_t index = 0; index < buffers.size() && !ranges_.empty(); ++index) {
    if (auto memory = find_memory(buffers[index])) {
      const auto is_inside = [bytes = memory->bytes](segment buffer) {
        return contains(bytes, buffer) || buffer.empty();
      };
      return {std::move(memory), !has_host_prefix && std::ranges::all_of(buffers.subspan(index), is_inside)};
    }
    has_host_prefix |= !buffers[index].empty();
  }
  return {};
}

}  // namespace weft::detail
