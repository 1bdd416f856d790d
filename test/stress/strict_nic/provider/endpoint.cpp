// The endpoint life cycle: open, connect, failure and close.

#include "stress/strict_nic/provider/endpoint.hpp"

#include <rdma/fi_errno.h>

#include <stdexcept>

#include "stress/strict_nic/provider/calls.hpp"
#include "stress/strict_nic/provider/discovery.hpp"
#include "stress/strict_nic/provider/emulated_provider.hpp"
#include "stress/strict_nic/provider/rules.hpp"

namespace weft::test::strict_nic {
namespace {

void detach_peer(endpoint& self) {
  self.writes.apply_all();
  if (endpoint* peer = self.wire.get_peer()) peer->writes.apply_all();
  self.wire.disconnect();
}

/// A NIC flushes the posts and releases their memory.
void end_connection(endpoint& self) {
  detach_peer(self);
  for (post& record : self.posts) {
    record.memory = {};
    self.get_direction(record.kind).queue->count_completion(record);
  }
}

/// Waits until no read is in flight, because tcp 1.17 frees a read twice if its response is arriving.
void shut_down_when_safe(endpoint& failed) {
  if (failed.reads_in_flight == 0) failed.cm_ops.real->shutdown(failed.handle, 0);
}

int bind_endpoint(fid* object, fid* other, std::uint64_t flags) {
  const global_lock lock;
  endpoint& self = endpoint::from_fid(object);
  completion_queue* queue = completion_queue::find(other);
  // The provider must report every post, or the records would never be released.
  const int result = self.base_ops.real->bind(object, other, queue ? flags & ~FI_SELECTIVE_COMPLETION : flags);
  if (result != 0 || !queue) return result;
  for (const auto& [bit, direction] : {std::pair(FI_TRANSMIT, &self.tx), std::pair(FI_RECV, &self.rx)}) {
    if ((flags & bit) == 0) continue;
    direction->queue = queue;
    direction->is_selective = (flags & FI_SELECTIVE_COMPLETION) != 0;
  }
  return 0;
}

int connect_endpoint(fid_ep* object, const void* address, const void* data, std::size_t size) {
  const global_lock lock;
  endpoint& self = endpoint::from_fid(object);
  const int result = self.cm_ops.real->connect(object, address, data, size);
  if (result == 0) self.wire.on_connect(address, {static_cast<const char*>(data), size});
  return result;
}

int accept_endpoint(fid_ep* object, const void* data, std::size_t size) {
  const global_lock lock;
  endpoint& self = endpoint::from_fid(object);
  const int result = self.cm_ops.real->accept(object, data, size);
  if (result == 0) self.wire.on_accept({static_cast<const char*>(data), size});
  return result;
}

int shut_down_endpoint(fid_ep* object, std::uint64_t flags) {
  const global_lock lock;
  endpoint& self = endpoint::from_fid(object);
  end_connection(self);
  return self.cm_ops.real->shutdown(object, flags);
}

int close_endpoint(fid* object) {
  const global_lock lock;
  endpoint& self = endpoint::from_fid(object);
  if (has_bound_memory(*object)) report_violation("an endpoint is closed before the memory that is bound to it");
  if (get_emulated_provider()) close_emulated(self);
  end_connection(self);
  for (post& record : self.posts) record.owner = nullptr;
  self.posts.clear();
  return endpoint::close(object);
}

}  // namespace

void endpoint::complete_post(post& done, int status) {
  completion_queue& queue = *get_direction(done.kind).queue;
  const bool was_read = done.kind == verb::read;
  if (was_read) --reads_in_flight;
  if (has_failed) {
    queue.complete(done, verbs_status::flushed);
    if (was_read) shut_down_when_safe(*this);
  } else if (next_fault && next_fault->kind == done.kind) {
    fail(&done, next_fault->status);
  } else {
    queue.complete(done, status);
  }
}

void endpoint::fail(post* failed_post, int status) {
  has_failed = true;
  if (failed_post) get_direction(failed_post->kind).queue->complete(*failed_post, status);
  detach_peer(*this);
  shut_down_when_safe(*this);
}

void endpoint::collect_completions() const {
  for (completion_queue* queue : {tx.queue, rx.queue}) {
    if (!queue) continue;
    queue->collect_completions();
    queue->wake();
  }
}

int open_endpoint(fid_domain* parent, fi_info* info, fid_ep** opened, void* context) {
  const domain& owner_domain = domain::from_fid(parent);
  const int result = owner_domain.domain_ops.real->endpoint(parent, make_provider_info(*info).get(), opened, context);
  if (result != 0) return result;

  auto* self = new endpoint;
  self->handle = *opened;
  self->owner_domain = &owner_domain;
  self->inject_size = info->tx_attr->inject_size;
  self->tx = {info->tx_attr->size, info->tx_attr->op_flags};
  self->rx = {info->rx_attr->size, info->rx_attr->op_flags};
  fi_ops& base_ops = self->base_ops.apply((*opened)->fid.ops);
  base_ops.close = close_endpoint;
  intercept_posts(*self, info->caps);
  if (get_emulated_provider()) install_emulation(*self, *info);
  if (!owner_domain.is_nic) return 0;

  base_ops.bind = bind_endpoint;
  self->ep_ops.apply((*opened)->ops).cancel = [](fid* /*object*/, void* /*context*/) -> ssize_t { return -FI_ENOSYS; };
  fi_ops_cm& cm_ops = self->cm_ops.apply((*opened)->cm);
  cm_ops.connect = connect_endpoint;
  cm_ops.accept = accept_endpoint;
  cm_ops.shutdown = shut_down_endpoint;
  return 0;
}

std::vector<connection> get_connections() {
  const global_lock lock;
  std::vector<connection> result;
  for (const link& candidate : link::get_all()) {
    result.push_back({candidate.get_local_address(), candidate.get_remote_address(), candidate.counts_receives(),
                      candidate.get_owner().writes.get_pending_bytes()});
  }
  return result;
}

void fail_next(const connection& end, verb kind, int prov_errno) {
  const global_lock lock;
  for (const link& candidate : link::get_all()) {
    if (candidate.get_local_address() != end.local || candidate.get_remote_address() != end.remote) continue;
    candidate.get_owner().next_fault = {kind, prov_errno};
    return;
  }
  throw std::invalid_argument("the strict NIC has no connection from " + end.local + " to " + end.remote);
}

}  // namespace weft::test::strict_nic
