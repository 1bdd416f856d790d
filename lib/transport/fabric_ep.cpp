#include "transport/fabric_ep.hpp"

#include <rdma/fi_atomic.h>

#include "base/format.hpp"

namespace weft::detail {

void fabric_ep::on_enabled(const fi_info& entry) {
  packet_pool_ = &packet_pool::get_for_endpoint(domain_, *handle_);
  const auto clamp_to_uint32 = [](std::size_t limit) {
    return static_cast<std::uint32_t>(std::min<std::size_t>(limit, UINT32_MAX));
  };
  limits_ = {clamp_to_uint32(std::min(entry.tx_attr->iov_limit, entry.rx_attr->iov_limit)),
             clamp_to_uint32(entry.tx_attr->rma_iov_limit), entry.tx_attr->inject_size, entry.ep_attr->max_msg_size};
}

bool fabric_ep::has_atomics() const noexcept {
  std::size_t count = 0;
  return get_traits().atomics && fi_fetch_atomicvalid(handle_.get(), FI_UINT64, FI_SUM, &count) == 0 &&
         fi_compare_atomicvalid(handle_.get(), FI_UINT64, FI_CSWAP, &count) == 0;
}

void fabric_ep::make_postable(packet_ptr& outgoing, std::size_t trailing_size) {
  if (outgoing->owner_class || !packet_pool_->is_registered()) return;
  packet_ptr slot = packet_pool_->acquire(outgoing->size + trailing_size, packet_pool::slot_usage::transient);
  std::copy_n(outgoing->data, outgoing->size + trailing_size, slot->data);
  slot->size = outgoing->size;
  meter_.bytes_copied += slot->size;
  outgoing = std::move(slot);
}

fabric_ep::orphaned_posts& fabric_ep::get_orphans() noexcept {
  if (!orphans_) orphans_ = std::make_unique<orphaned_posts>();
  return *orphans_;
}

void fabric_ep::orphan(work_request& request) noexcept {
  request.handler = this;
  request.op = nullptr;
  get_orphans().requests.push_back(request);
}

void fabric_ep::orphan(packet_ptr posted) noexcept {
  posted->handler = &get_orphans();
  orphans_->packets.push_back(std::move(posted));
}

void fabric_ep::on_completion(completion_context& context, const completion& /*entry*/) {
  delete &static_cast<work_request&>(context);
  ++get_registrar().release_count;
}

std::shared_ptr<fabric_ep::orphaned_posts> fabric_ep::close_handle() noexcept {
  // Registrations bound to the endpoint must close before it. All others must outlive it.
  if (packet_pool_) packet_pool_->detach();
  handle_.reset();
  if (!orphans_) return nullptr;
  for (work_request& request : orphans_->requests) {
    request.handler = nullptr;
    request.bounce_buffer = {};
    request.region.reset();
    request.staged.reset();
  }
  return std::move(orphans_);
}

fabric_ep::orphaned_posts::~orphaned_posts() {
  while (work_request* request = requests.pop_front()) delete request;
}

void fabric_ep::orphaned_posts::on_completion(completion_context& context, const completion& /*entry*/) {
  packet_list::remove(static_cast<packet&>(context));
}

std::string describe_missing_atomics(const std::string& provider) {
  return format_text(
      "provider {} has no correct atomics in this libfabric or on this device; a channel always supports atomics, as "
      "does an rdm_endpoint with introductions for a ticket from expose",
      provider);
}

}  // namespace weft::detail
