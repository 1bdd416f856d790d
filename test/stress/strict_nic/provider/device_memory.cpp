#include "stress/strict_nic/provider/device_memory.hpp"

#include <dlfcn.h>

#include <unordered_map>

#include "stress/cuda/driver/controls.hpp"
#include "stress/strict_nic/provider/interposer.hpp"

namespace weft::test::strict_nic {
namespace {

struct device_state {
  map_device_range_function map_range = nullptr;
  const cuda_controls* controls = nullptr;
  std::unordered_map<const fid*, bool> listeners;
};

device_state& get_device_state() { return get_singleton<device_state>(); }

}  // namespace

bool has_hmem(const fi_info& entry) {
  return (entry.caps & FI_HMEM) != 0 && entry.domain_attr != nullptr && (entry.domain_attr->mr_mode & FI_MR_HMEM) != 0;
}

void set_hmem(fi_info& entry, bool is_enabled) {
  const auto set_capability = [is_enabled](std::uint64_t& caps) {
    caps = is_enabled ? caps | FI_HMEM : caps & ~FI_HMEM;
  };
  set_capability(entry.caps);
  if (entry.tx_attr != nullptr) set_capability(entry.tx_attr->caps);
  if (entry.rx_attr != nullptr) set_capability(entry.rx_attr->caps);
  int& mr_mode = entry.domain_attr->mr_mode;
  mr_mode = is_enabled ? mr_mode | FI_MR_HMEM : mr_mode & ~FI_MR_HMEM;
}

void set_listener_hmem(const fid* listener, bool is_enabled) { get_device_state().listeners[listener] = is_enabled; }

bool has_listener_hmem(const fid* listener) { return get_device_state().listeners[listener]; }

void find_test_driver() {
  device_state& state = get_device_state();
  void* const driver = state.map_range ? nullptr : ::dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  if (!driver) return;
  state.map_range = reinterpret_cast<map_device_range_function>(::dlsym(driver, "weft_map_device_range"));
  if (state.map_range)
    state.controls = reinterpret_cast<get_cuda_controls_function>(::dlsym(driver, "weft_get_cuda_controls"))();
}

void* map_device_range(const void* start, std::size_t size) {
  const auto map_range = get_device_state().map_range;
  return map_range ? map_range(start, size) : nullptr;
}

bool rejects_device_registration() {
  const cuda_controls* controls = get_device_state().controls;
  return !controls || controls->rejects_registration;
}

}  // namespace weft::test::strict_nic
