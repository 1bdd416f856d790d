#include "stress/strict_nic/provider/event_queue.hpp"

#include <rdma/fi_errno.h>

#include <utility>

#include "stress/strict_nic/provider/device_memory.hpp"
#include "stress/strict_nic/provider/discovery.hpp"
#include "stress/strict_nic/provider/interposer.hpp"
#include "stress/strict_nic/provider/rules.hpp"

namespace weft::test::strict_nic {
namespace {

// From enum ib_cm_rej_reason.
constexpr int no_such_service = 8;
constexpr int rejected_by_consumer = 28;

struct event_queue : interposer<event_queue> {
  table_patch<fi_ops_eq> eq_ops;
};

template <auto Entry, class... Rest>
ssize_t read_event(fid_eq* queue, std::uint32_t* type, void* entry, std::size_t size, Rest... rest) {
  const ssize_t result = (event_queue::from_fid(queue).eq_ops.real->*Entry)(queue, type, entry, size, rest...);
  // The provider also reads its errors through this function, with a null `type`.
  if (std::cmp_less(result, sizeof(fi_eq_cm_entry)) || type == nullptr || *type != FI_CONNREQ) return result;
  const global_lock lock;
  const auto& connection_request = *static_cast<fi_eq_cm_entry*>(entry);
  apply_advertised_attributes(*connection_request.info);
  set_hmem(*connection_request.info, has_listener_hmem(connection_request.fid));
  return result;
}

ssize_t read_failed_event(fid_eq* queue, fi_eq_err_entry* entry, std::uint64_t flags) {
  const std::size_t capacity = entry->err_data_size;
  const ssize_t result = event_queue::from_fid(queue).eq_ops.real->readerr(queue, entry, flags);
  if (result <= 0 || entry->err != FI_ECONNREFUSED) return result;
  // On tcp only private data identifies a rejection. Without data, `err_data_size` may be unchanged.
  const bool is_rejection = entry->err_data_size != 0 && entry->err_data_size != capacity;
  const global_lock lock;
  if (get_rules().nic && get_rules().nic->iwarp) {
    entry->prov_errno = FI_ECONNREFUSED;
  } else {
    entry->prov_errno = is_rejection ? -rejected_by_consumer : -no_such_service;
  }
  return result;
}

}  // namespace

void intercept_events(fid_eq& queue) {
  auto* self = new event_queue;
  self->base_ops.apply(queue.fid.ops).close = event_queue::close;
  fi_ops_eq& eq_ops = self->eq_ops.apply(queue.ops);
  eq_ops.read = read_event<&fi_ops_eq::read, std::uint64_t>;
  eq_ops.sread = read_event<&fi_ops_eq::sread, int, std::uint64_t>;
  eq_ops.readerr = read_failed_event;
}

}  // namespace weft::test::strict_nic
