#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "base/mapped_pages.hpp"
#include "memory/registrar.hpp"
#include "transport/packet.hpp"

namespace weft::detail {

/// Registered slots of a few sizes, for packets and bounce buffers. It grows on demand, and never shrinks. If the
/// provider needs no registration, packets come from the heap.
class packet_pool {
 public:
  using slot_usage = slot_class::slot_usage;

  static constexpr std::size_t min_slot_size = 1024;
  static constexpr std::size_t max_slot_size = std::size_t{64} << 10U;

  /// The pool of a domain, or of `endpoint` if the provider binds memory to endpoints. Throws `failure`.
  explicit packet_pool(domain& parent_domain, fid_ep* endpoint = nullptr);

  /// The pool for an endpoint that has been enabled. Throws `failure`.
  static packet_pool& get_for_endpoint(domain& parent_domain, fid_ep& endpoint);
  /// Call before closing that endpoint. Slots that are in use stay readable.
  void detach() noexcept;

  [[nodiscard]] registrar& get_registrar() noexcept { return registrar_; }
  [[nodiscard]] bool is_registered() const noexcept { return is_registered_; }

  /// Returns a packet that can be posted. Throws `failure` if the pool cannot grow, and `std::bad_alloc` for a heap
  /// packet. One slot of `max_slot_size` is reserved for transient uses of any size, so that they continue when memory
  /// is exhausted.
  packet_ptr acquire(std::size_t size, slot_usage usage) {
    if (!is_registered_) return packet_ptr::allocate_on_heap(size);
    slot_class& slots = get_slot_class(size);
    return !slots.first_free || &slots == &classes_.back() ? acquire_slow_path(slots, usage)
                                                           : packet_ptr::adopt(slots.take_slot(usage));
  }

  /// Whether a transfer that could register its own buffer should copy through a slot instead.
  [[nodiscard]] bool has_slot_capacity(std::size_t size, slot_usage usage) noexcept {
    if (size > max_slot_size) return false;
    // A small receive would pin a whole page of the caller's memory instead, so denying it a slot saves nothing.
    const slot_class& slots = get_slot_class(size);
    if (usage == slot_usage::posted_receive && &slots != &classes_.back()) return true;
    return slots.in_use[std::to_underlying(usage)] * slots.size < max_bytes_in_use_per_class;
  }

  /// A slot for a packet. Null if packets have used their quota of the locked-memory limit.
  packet_ptr try_acquire(std::size_t size);
  /// The class from which a rail may take packets of `size` bytes itself, or null if it must call `try_acquire`.
  [[nodiscard]] slot_class* find_packet_slots(std::size_t size) noexcept {
    slot_class& slots = get_slot_class(size);
    return is_registered_ && &slots != &classes_.back() ? &slots : nullptr;
  }

  /// Adjusts that quota by a rail's minimum receives.
  void increase_packet_quota(std::size_t size, std::size_t count) noexcept {
    get_slot_class(size).packet_quota += count;
  }
  void decrease_packet_quota(std::size_t size, std::size_t count) noexcept {
    get_slot_class(size).packet_quota -= count;
  }

  /// Whether posted receives have used their quota of the locked-memory limit. Optional receives should then wait.
  [[nodiscard]] bool is_receive_quota_exhausted() const noexcept;

 private:
  static constexpr std::array<std::size_t, 4> slot_sizes{min_slot_size, 8192, 16384, max_slot_size};
  static constexpr std::size_t max_bytes_in_use_per_class = std::size_t{512} << 10U;

  struct slab {
    mapped_pages memory;
    shared_registration registration;
    std::deque<packet> slots{};
  };

  slot_class& get_slot_class(std::size_t size) noexcept {
    static_assert(slot_sizes.size() == 4);
    return classes_[size <= slot_sizes[0] ? 0 : size <= slot_sizes[1] ? 1 : size <= slot_sizes[2] ? 2 : 3];
  }

  packet_ptr acquire_slow_path(slot_class& slots, slot_usage usage);
  void grow(slot_class& slots);
  [[nodiscard]] bool is_destroyable() const noexcept;

  registrar registrar_;
  bool is_registered_;
  bool is_detached_ = false;

  clock::time_point next_growth_time_;
  std::array<slot_class, 4> classes_{{{slot_sizes[0]}, {slot_sizes[1]}, {slot_sizes[2]}, {slot_sizes[3]}}};
  std::vector<std::unique_ptr<slab>> slabs_;
};

}  // namespace weft::detail
