#pragma once

#include <weft/detail/core/operation.hpp>

#include <utility>

#include "base/bytes.hpp"
#include "base/list.hpp"
#include "engine/completion.hpp"

namespace weft::detail {

struct packet;

/// The free slots of one size in a `packet_pool`, and the number in use.
struct slot_class {
  /// How long a slot may stay in use, which determines the quota that applies.
  enum class slot_usage : std::uint8_t {
    transient,       ///< Until a send, put or get completes.
    posted_receive,  ///< An application's posted receive, which may never complete.
    packet,          ///< A rail's packet. Beyond a rail's minimum receives, it is optional or can use the heap.
  };

  /// A slot must be free. The caller owns its one reference.
  inline packet& take_slot(slot_usage usage) noexcept;
  /// As `take_slot`, for a rail's packet. Returns null if no slot is free, or if packets have used their quota.
  [[gnu::always_inline]] packet* try_take_packet() noexcept {
    if (!first_free || !is_below_quota()) [[unlikely]] {
      return nullptr;
    }
    return &take_slot(slot_usage::packet);
  }
  [[nodiscard]] bool is_below_quota() const noexcept {
    return in_use[std::to_underlying(slot_usage::packet)] < packet_quota;
  }
  inline void add_free_slot(packet& slot) noexcept;

  std::size_t size = 0;
  packet* first_free = nullptr;         ///< A stack, linked through `packet::get_next_free`.
  std::array<std::size_t, 3> in_use{};  ///< Indexed by `slot_usage`.
  std::size_t packet_quota = 0;
};

/// A buffer that is its own completion context: a registered slot of a `packet_pool`, or a heap block. It is
/// reference-counted through `packet_ptr`, under the fabric's lock.
struct packet : completion_context, list_hook<packet> {
  /// The header size of a heap packet. A capacity of a power of two minus this value fills its size class exactly.
  static constexpr std::size_t overhead = 128;
  /// The header size above 64 KiB, where allocations start just after a page boundary.
  static constexpr std::size_t large_overhead = copy_page_offset;

  /// The capacity of most heap packets. Their size class is computed at compile time.
  static constexpr std::size_t default_capacity = (std::size_t{32} << 10U) - overhead;

  static constexpr std::size_t get_overhead(std::size_t capacity) noexcept {
    return capacity > (std::size_t{64} << 10U) ? large_overhead : overhead;
  }

  packet(std::byte* data, std::size_t capacity, void* descriptor = nullptr, slot_class* owner_class = nullptr) noexcept
      : data(data), descriptor(descriptor), owner_class(owner_class), capacity(static_cast<std::uint32_t>(capacity)) {}

  [[nodiscard]] segment get_bytes() const noexcept { return {data, size}; }
  /// A free slot is not posted, so the link to the next one is stored in its provider context.
  [[nodiscard]] packet* get_next_free() const noexcept { return static_cast<packet*>(provider_context.front()); }

  std::byte* data;
  void* descriptor;
  slot_class* owner_class;  ///< Null for a heap packet.
  std::uint32_t capacity;
  std::uint32_t size = 0;
  std::uint32_t reference_count = 1;
  slot_class::slot_usage usage = slot_class::slot_usage::transient;
};

static_assert(sizeof(packet) <= packet::overhead);

inline packet& slot_class::take_slot(slot_usage usage) noexcept {
  packet& slot = *std::exchange(first_free, first_free->get_next_free());
  ++in_use[std::to_underlying(usage)];
  slot.usage = usage;
  slot.reference_count = 1;
  return slot;
}

inline void slot_class::add_free_slot(packet& slot) noexcept {
  slot.provider_context.front() = std::exchange(first_free, &slot);
}

/// A counted reference to a packet.
class packet_ptr {
 public:
  packet_ptr() = default;
  packet_ptr(packet_ptr&& other) noexcept : packet_(other.release()) {}
  [[gnu::always_inline]] packet_ptr& operator=(packet_ptr&& other) noexcept {
    release_reference(std::exchange(packet_, other.release()));
    return *this;
  }
  [[gnu::always_inline]] ~packet_ptr() { release_reference(packet_); }

  /// Throws `std::bad_alloc`.
  [[gnu::always_inline]] static packet_ptr allocate_on_heap(std::size_t capacity) {
    return adopt(capacity == packet::default_capacity ? allocate(packet::default_capacity)
                                                      : allocate_custom_size(capacity));
  }

  static packet_ptr share(packet& target) noexcept {
    WEFT_ASSERT(target.reference_count > 0);
    ++target.reference_count;
    return adopt(target);
  }

  /// A released reference, such as one that a list holds, must be passed to `adopt` later.
  packet* release() noexcept { return std::exchange(packet_, nullptr); }
  static packet_ptr adopt(packet& target) noexcept {
    packet_ptr result;
    result.packet_ = &target;
    return result;
  }

  explicit operator bool() const noexcept { return packet_ != nullptr; }
  packet& operator*() const noexcept { return *packet_; }
  packet* operator->() const noexcept { return packet_; }
  [[nodiscard]] packet* get() const noexcept { return packet_; }

 private:
  [[gnu::always_inline]] static packet& allocate(std::size_t capacity) {
    auto* memory = static_cast<std::byte*>(allocate_node(packet::get_overhead(capacity) + capacity));
    return *new (memory) packet(memory + packet::get_overhead(capacity), capacity);
  }
  [[gnu::noinline]] static packet& allocate_custom_size(std::size_t capacity) { return allocate(capacity); }

  [[gnu::always_inline]] static void release_reference(packet* target) noexcept {
    if (target && --target->reference_count == 0) recycle(*target);
  }

  [[gnu::always_inline]] static void recycle(packet& unused) noexcept {
    WEFT_ASSERT(!unused.is_linked());
    if (unused.owner_class) {
      --unused.owner_class->in_use[std::to_underlying(unused.usage)];
      unused.owner_class->add_free_slot(unused);
    } else if (unused.capacity == packet::default_capacity) {
      free_node(&unused, packet::overhead + packet::default_capacity);
    } else {
      free_custom_size(unused);
    }
  }
  [[gnu::noinline]] static void free_custom_size(packet& unused) noexcept {
    free_node(&unused, packet::get_overhead(unused.capacity) + unused.capacity);
  }

  packet* packet_ = nullptr;
};

/// An intrusive FIFO list that holds a reference to each packet. A packet can be in only one list.
class packet_list {
 public:
  ~packet_list() { clear(); }

  [[nodiscard]] bool empty() const noexcept { return packets_.empty(); }
  [[nodiscard]] packet& front() const noexcept { return packets_.first(); }

  [[nodiscard]] bool any_of(auto predicate) const {
    for (const packet& element : packets_) {
      if (predicate(element)) return true;
    }
    return false;
  }

  void for_each(auto function) const {
    for (const packet& element : packets_) function(element);
  }

  /// The index of `target`, which must be in the list.
  [[nodiscard]] std::size_t get_index(const packet& target) const noexcept {
    std::size_t index = 0;
    for (const packet& element : packets_) {
      if (&element == &target) break;
      ++index;
    }
    return index;
  }

  void push_back(packet_ptr target) noexcept { packets_.append(*target.release()); }
  void push_front(packet_ptr target) noexcept { packets_.push_front(*target.release()); }
  packet_ptr pop_front() noexcept { return remove(front()); }
  void clear() noexcept {
    while (!empty()) pop_front();
  }

  /// Unlinks `target` from its list, and returns that list's reference.
  static packet_ptr remove(packet& target) noexcept {
    list<packet, packet>::erase(target);
    return packet_ptr::adopt(target);
  }

 private:
  list<packet, packet> packets_;
};

}  // namespace weft::detail
