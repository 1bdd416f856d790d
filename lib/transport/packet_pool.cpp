#include "transport/packet_pool.hpp"

#include <algorithm>
#include <list>

namespace weft::detail {
namespace {

constexpr std::size_t slab_size = packet_pool::max_slot_size;
constexpr std::uint64_t max_packet_quota = std::uint64_t{64} << 20U;

/// A domain's per-endpoint pools. Unread messages keep a pool here after its endpoint has closed.
struct endpoint_pools {
  explicit endpoint_pools(domain& /*parent_domain*/) {}
  std::list<packet_pool> pools;
};

}  // namespace

packet_pool::packet_pool(domain& parent_domain, fid_ep* endpoint)
    : registrar_(parent_domain, endpoint), is_registered_(parent_domain.get_traits().needs_local_registration) {
  for (slot_class& slots : classes_)
    slots.packet_quota = std::min(registrar_.get_pin_limit() / 8, max_packet_quota) / slots.size;
  if (is_registered_) grow(classes_.back());
}

packet_pool& packet_pool::get_for_endpoint(domain& parent_domain, fid_ep& endpoint) {
  if (!parent_domain.get_traits().registers_per_endpoint) return parent_domain.use_service<packet_pool>();
  auto& pools = parent_domain.use_service<endpoint_pools>().pools;
  pools.remove_if([](const packet_pool& pool) { return pool.is_destroyable(); });
  return pools.emplace_back(parent_domain, &endpoint);
}

void packet_pool::detach() noexcept {
  if (!registrar_.get_traits().registers_per_endpoint) return;
  registrar_.close_all();
  is_detached_ = true;
}

bool packet_pool::is_destroyable() const noexcept {
  return is_detached_ &&
         std::ranges::all_of(classes_, [](const auto& slots) { return slots.in_use == decltype(slots.in_use){}; });
}

packet_ptr packet_pool::acquire_slow_path(slot_class& slots, slot_usage usage) {
  slot_class& largest = classes_.back();
  const bool reserves_one_slot = &slots == &largest && usage != slot_usage::transient;
  try {
    while (!slots.first_free || (reserves_one_slot && !slots.first_free->get_next_free())) grow(slots);
  } catch (const failure&) {
    if (usage != slot_usage::transient || !largest.first_free) throw;
    return packet_ptr::adopt(largest.take_slot(usage));
  }
  return packet_ptr::adopt(slots.take_slot(usage));
}

packet_ptr packet_pool::try_acquire(std::size_t size) {
  slot_class& slots = get_slot_class(size);
  if (!slots.is_below_quota()) return {};
  if (slots.first_free && &slots != &classes_.back()) return packet_ptr::adopt(slots.take_slot(slot_usage::packet));
  // A failed registration costs a system call and a diagnosis, which is too slow to repeat for each packet.
  if (!registrar_.can_pin(slab_size) || clock::now() < next_growth_time_) return {};
  try {
    return acquire_slow_path(slots, slot_usage::packet);
  } catch (const failure&) {
    next_growth_time_ = clock::now() + std::chrono::seconds(1);
    return {};
  }
}

bool packet_pool::is_receive_quota_exhausted() const noexcept {
  std::size_t receive_bytes = 0;
  for (const slot_class& slots : classes_)
    receive_bytes += slots.in_use[std::to_underlying(slot_usage::posted_receive)] * slots.size;
  return receive_bytes >= registrar_.get_pin_limit() / 8;
}

void packet_pool::grow(slot_class& slots) {
  auto new_slab = std::make_unique<slab>(slab{mapped_pages(slab_size), nullptr});
  std::byte* const first = new_slab->memory.get_bytes().data();
  new_slab->registration = registrar_.register_memory(new_slab->memory.get_bytes(), ofi::access_flags::local);
  for (std::size_t offset = 0; offset < slab_size; offset += slots.size) {
    new_slab->slots.emplace_back(first + offset, slots.size, new_slab->registration->get_descriptor(), &slots);
  }
  for (packet& slot : slabs_.emplace_back(std::move(new_slab))->slots) slots.add_free_slot(slot);
}

}  // namespace weft::detail
