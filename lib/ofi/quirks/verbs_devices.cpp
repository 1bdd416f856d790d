#include "ofi/quirks/verbs_devices.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <filesystem>
#include <map>
#include <mutex>
#include <ranges>
#include <utility>

#include "base/kernel_file.hpp"
#include "ofi/handle.hpp"
#include "ofi/library.hpp"
#include "ofi/quirks/loaded_library.hpp"

// libibverbs types, declared here so that weft does not need its headers.
struct ibv_context;
struct ibv_device;
struct ibv_device_attr;

namespace weft::detail::ofi {
namespace {

constinit std::atomic<pid_t> first_user_pid{0};

constexpr std::uint64_t rescan_flag = std::uint64_t{1} << 35U;  // FI_RESCAN, which older headers lack.

// The layout of struct ibv_device_attr, which is fixed by the ABI of libibverbs 1.
struct device_attributes {
  alignas(std::uint64_t) std::array<std::byte, 164> leading_fields;
  int atomic_cap;
  std::array<std::byte, 64> trailing_fields;
};

// Maps each device name to whether it has an active port.
std::map<std::string, bool> get_rdma_device_states() {
  namespace fs = std::filesystem;
  constexpr int active = 4;
  std::map<std::string, bool> devices;
  std::error_code ec;
  for (const auto& device : fs::directory_iterator("/sys/class/infiniband", ec)) {
    for (const auto& port : fs::directory_iterator(device.path() / "ports", ec)) {
      int state = 0;
      kernel_file(port.path() / "state").get_stream() >> state;
      devices[device.path().filename()] |= state == active;
    }
  }
  return devices;
}

info list_verbs_entries(std::uint64_t flags) {
  const info hints = make_provider_hints("verbs");
  hints->mode = ~std::uint64_t{0};
  hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
  info list;
  fi_getinfo(api_version, nullptr, nullptr, flags, hints.get(), std::out_ptr(list));
  return list;
}

bool is_listed(const fi_info* list, const std::string& device) {
  while (list && device != list->domain_attr->name) list = list->next;
  return list != nullptr;
}

}  // namespace

bool may_have_atomics(const std::string& device, const char* libibverbs) {
  const loaded_library verbs(libibverbs);
  if (!verbs) return true;
  bool lacks_atomics = false;
  auto* const list = verbs.call<ibv_device**>("ibv_get_device_list", static_cast<int*>(nullptr));
  for (ibv_device** entry = list; entry && *entry; ++entry) {
    if (device != verbs.call<const char*>("ibv_get_device_name", *entry)) continue;
    auto* const context = verbs.call<ibv_context*>("ibv_open_device", *entry);
    if (!context) break;
    device_attributes attributes{};
    auto* const result = reinterpret_cast<ibv_device_attr*>(&attributes);
    lacks_atomics = verbs.call<int>("ibv_query_device", context, result) == 0 && attributes.atomic_cap == 0;
    verbs.call<int>("ibv_close_device", context);
  }
  if (list) verbs.call<void>("ibv_free_device_list", list);
  return !lacks_atomics;
}

bool has_rdma_devices() {
  std::error_code ec;
  return !std::filesystem::is_empty("/sys/class/infiniband", ec) && !ec;
}

void record_verbs_use() noexcept {
  pid_t unset = 0;
  first_user_pid.compare_exchange_strong(unset, ::getpid());
}

bool is_verbs_inherited() noexcept {
  const pid_t user_pid = first_user_pid;
  return user_pid != 0 && user_pid != ::getpid();
}

bool rescan_ports() {
  if (!is_libfabric_at_least(2, 2)) return false;  // Earlier versions lack FI_RESCAN.
  const auto devices = get_rdma_device_states();
  if (devices.empty()) return false;
  // Rescan only after a state change: a device may be unlisted for a reason that no rescan fixes.
  static std::mutex mutex;
  static std::map<std::string, bool> previous_states;
  if (const std::lock_guard lock(mutex); devices != std::exchange(previous_states, devices)) {
    const info listed = list_verbs_entries(0);
    if (std::ranges::any_of(devices,
                            [&](const auto& entry) { return entry.second && !is_listed(listed.get(), entry.first); }))
      list_verbs_entries(rescan_flag);
  }
  return std::ranges::contains(devices | std::views::values, false);
}

}  // namespace weft::detail::ofi
