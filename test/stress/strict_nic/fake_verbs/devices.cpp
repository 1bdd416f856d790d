// A fake libibverbs with two devices: "with" has atomics and "without" has none. It uses the real header, so it also
// checks weft's offset of `atomic_cap`.

#include <infiniband/verbs.h>

#include <array>
#include <cstring>

namespace {

ibv_device device_with_atomics{.name = "with"};
ibv_device device_without_atomics{.name = "without"};
std::array<ibv_device*, 3> devices{&device_with_atomics, &device_without_atomics, nullptr};

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
ibv_device** ibv_get_device_list(int* /*count*/) { return devices.data(); }
void ibv_free_device_list(ibv_device** /*list*/) {}
const char* ibv_get_device_name(ibv_device* device) { return device->name; }
ibv_context* ibv_open_device(ibv_device* device) { return new ibv_context{.device = device}; }

int ibv_close_device(ibv_context* context) {
  delete context;
  return 0;
}

int ibv_query_device(ibv_context* context, ibv_device_attr* attributes) {
  const bool has_atomics = context->device == &device_with_atomics;
  std::memset(attributes, has_atomics ? 0 : 1, sizeof *attributes);
  attributes->atomic_cap = has_atomics ? IBV_ATOMIC_HCA : IBV_ATOMIC_NONE;
  return 0;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
