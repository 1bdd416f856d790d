#include "memory/range_check.hpp"

#include <vector>

#include "base/format.hpp"
#include "base/text.hpp"
#include "engine/engine.hpp"
#include "memory/registrar.hpp"

namespace weft::detail {

namespace {

std::optional<failure> find_bad_host_range(memory_table& table, std::span<const segment> buffers,
                                           remote_access access) {
  const bool is_write = (access & remote_access::write) != remote_access::none;
  const auto is_checked = [&](segment buffer) {
    const persistent_memory* region = table.find_region(buffer, ofi::access_flags::local);
    return buffer.empty() || (region && (is_write ? region->is_writable : region->is_readable));
  };
  address_space& addresses = table.get_address_space();
  const auto fault = std::ranges::all_of(buffers, is_checked) ? addresses.find_truncation(buffers)
                                                              : addresses.find_fault(buffers, is_write);
  if (!fault) return std::nullopt;
  const bool is_on_device = device_memory::identify({reinterpret_cast<std::byte*>(fault->address), 1}) != nullptr;
  return failure(status::bad_address,
                 format_text("cannot {} the buffer: address {:#x} {}", is_write ? "write" : "read", fault->address,
                             is_on_device ? "is CUDA memory, but no memory_region of this fabric contains the buffer"
                                          : fault->reason));
}

}  // namespace

std::optional<failure> find_bad_range(engine& owner, std::span<const segment> buffers, remote_access access) {
  memory_table& table = owner.use_service<memory_table>();
  const device_table& devices = table.get_devices();
  if (!devices.is_enabled()) return find_bad_host_range(table, buffers, access);
  const device_usage usage = devices.find_usage(buffers);
  if (!usage) return find_bad_host_range(table, buffers, access);
  if (usage.is_uniform) return std::nullopt;
  std::vector<segment> host_buffers(buffers.begin(), buffers.end());
  std::erase_if(host_buffers, [&](segment buffer) { return devices.find_memory(buffer) != nullptr; });
  return find_bad_host_range(table, host_buffers, access);
}

void check_exposed_range(engine& owner, segment memory, remote_access rights) {
  const auto error = find_bad_range(owner, {&memory, 1}, rights);
  if (!error) return;
  if (!device_memory::identify(memory)) throw error->with_context("cannot expose " + format_byte_count(memory.size()));
  owner.use_service<memory_table>().get_devices().enable();
}

}  // namespace weft::detail
