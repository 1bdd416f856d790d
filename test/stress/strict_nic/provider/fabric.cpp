// Interposes on fabrics and on the objects opened from them.

#include <rdma/fi_endpoint.h>

#include <span>
#include <string_view>

#include "stress/strict_nic/provider/completion_queue.hpp"
#include "stress/strict_nic/provider/device_memory.hpp"
#include "stress/strict_nic/provider/discovery.hpp"
#include "stress/strict_nic/provider/domain.hpp"
#include "stress/strict_nic/provider/emulated_provider.hpp"
#include "stress/strict_nic/provider/endpoint.hpp"
#include "stress/strict_nic/provider/event_queue.hpp"
#include "stress/strict_nic/provider/memory.hpp"
#include "stress/strict_nic/provider/rules.hpp"

namespace weft::test::strict_nic {
namespace {

struct fabric : interposer<fabric> {
  table_patch<fi_ops_fabric> fabric_ops;
  bool is_nic = false;
};

int open_domain(fid_fabric* parent, fi_info* info, fid_domain** opened, void* context) {
  const fabric& owner_fabric = fabric::from_fid(parent);
  if (!is_advertised(*info)) return owner_fabric.fabric_ops.real->domain(parent, info, opened, context);
  const int result = owner_fabric.fabric_ops.real->domain(parent, make_provider_info(*info).get(), opened, context);
  if (result != 0) return result;
  auto* self = new domain;
  self->is_nic = owner_fabric.is_nic;
  self->base_ops.apply((*opened)->fid.ops).close = domain::close;
  self->mr_ops.apply((*opened)->mr).reg = register_memory;
  if (self->is_nic) {
    const global_lock lock;
    find_test_driver();
    self->has_hmem = has_hmem(*info);
    self->mr_ops.copy.regattr = register_with_attributes;
  }
  fi_ops_domain& domain_ops = self->domain_ops.apply((*opened)->ops);
  domain_ops.endpoint = open_endpoint;
  if (get_emulated_provider()) install_emulation(*self, *info);
  if (self->is_nic) domain_ops.cq_open = completion_queue::open;
  return 0;
}

int open_listener(fid_fabric* parent, fi_info* info, fid_pep** opened, void* context) {
  const auto real = fabric::from_fid(parent).fabric_ops.real->passive_ep;
  const int result = real(parent, is_advertised(*info) ? make_provider_info(*info).get() : info, opened, context);
  const global_lock lock;
  if (result == 0) set_listener_hmem(&(*opened)->fid, has_hmem(*info));
  return result;
}

int open_event_queue(fid_fabric* parent, fi_eq_attr* attributes, fid_eq** opened, void* context) {
  const int result = fabric::from_fid(parent).fabric_ops.real->eq_open(parent, attributes, opened, context);
  if (result == 0) intercept_events(**opened);
  return result;
}

int try_wait(fid_fabric* parent, fid** queues, int count) {
  const global_lock lock;
  for (const fid* object : std::span(queues, static_cast<std::size_t>(count))) {
    if (const completion_queue* queue = completion_queue::find(object); queue && queue->has_entries())
      return -FI_EAGAIN;
  }
  return fabric::from_fid(parent).fabric_ops.real->trywait(parent, queues, count);
}

}  // namespace

extern "C" [[gnu::visibility("default")]] int fi_fabric(fi_fabric_attr* attr, fid_fabric** fabric, void* context) {
  static auto* const real = get_real_function<decltype(::fi_fabric)>("fi_fabric");
  if (get_emulated_provider() && !is_emulated_provider(attr->prov_name)) return real(attr, fabric, context);
  const int result = real(get_emulated_provider() ? get_underlying_info(nullptr)->fabric_attr : attr, fabric, context);
  if (result != 0 || is_in_libfabric(__builtin_return_address(0))) return result;
  const global_lock lock;
  if (get_rules().nic && attr->prov_name != std::string_view("tcp")) return 0;
  auto* self = new strict_nic::fabric;
  self->is_nic = get_rules().nic.has_value();
  self->base_ops.apply((*fabric)->fid.ops).close = strict_nic::fabric::close;
  fi_ops_fabric& fabric_ops = self->fabric_ops.apply((*fabric)->ops);
  fabric_ops.domain = open_domain;
  if (!self->is_nic) return 0;
  fabric_ops.passive_ep = open_listener;
  fabric_ops.eq_open = open_event_queue;
  fabric_ops.trywait = try_wait;
  return 0;
}

}  // namespace weft::test::strict_nic
