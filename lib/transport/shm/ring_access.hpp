#pragma once

#include "transport/copy_access.hpp"
#include "transport/shared_copy.hpp"
#include "transport/shm/guarded_copy.hpp"
#include "transport/shm/layout.hpp"

namespace weft::detail::shm {

/// The pools that the two sides of a link have mapped.
class pool_directory {
 public:
  /// Offers the pool that contains `bytes`, if any, to the peer.
  virtual pool_lookup export_range(const_segment bytes) = 0;
  /// Empty if `slot`, which may have any value, holds no pool.
  [[nodiscard]] virtual const_segment get_peer_pool(std::size_t slot) const noexcept = 0;

 protected:
  ~pool_directory() = default;
};

/// Puts and gets through a link's request and reply rings. For data in a pool, the rings carry only a reference.
class ring_access final : public copy_access {
 public:
  static constexpr std::size_t max_data_size = std::size_t{32} << 10U;
  static constexpr std::size_t max_grouped_extents = 64;
  static_assert(max_header_size + max_grouped_extents * entry_size + max_data_size <= ring_memory::max_record_size);

  ring_access(layout memory, side local_side, owner& link, pool_directory& pools, traffic_stats& stats) noexcept
      : copy_access({.max_data_size = max_data_size,
                     .max_segments = max_grouped_extents,
                     // Bounds this side's memory if the peer consumes requests without replying.
                     .max_pending = 2 * ring_memory::capacity / cache_line_size,
                     // Amortises a request's cache misses, and still takes only about 10 µs to copy.
                     .max_referenced_size = std::size_t{256} << 10U},
                    link, stats),
        requests_out(memory.get_ring(local_side, ring_kind::requests)),
        replies_out(memory.get_ring(local_side, ring_kind::replies)),
        requests_in(memory.get_ring(get_opposite_side(local_side), ring_kind::requests)),
        replies_in(memory.get_ring(get_opposite_side(local_side), ring_kind::replies)),
        pools_(pools),
        peer_bulk_(memory.get_state(get_opposite_side(local_side)).bulk) {}

  [[nodiscard, gnu::always_inline]] bool has_work() const noexcept {
    return requests_in.has_record() || has_unsent() || replies_in.has_record();
  }

  // Each processes one bounded batch, and returns whether it made progress. They throw `failure`.
  bool serve_requests() {
    return run_batch([this]() -> std::size_t {
      const auto record = requests_in.peek();
      if (!record) return 0;
      requests_in.prefetch_next_records();
      const std::size_t size = serve(*record);
      if (size > 0 && !is_request_incomplete()) requests_in.pop(*record);
      return size;
    });
  }
  bool receive_replies() {
    return run_batch([this]() -> std::size_t {
      const auto record = replies_in.peek();
      if (!record) return 0;
      replies_in.prefetch_next_records();
      const std::size_t size = on_reply(*record);
      replies_in.pop(*record);
      return reply_header_size + size;
    });
  }
  bool send_requests() {
    return run_batch([this] { return send_next(); });
  }

  ring_writer requests_out;
  ring_writer replies_out;
  ring_reader requests_in;
  ring_reader replies_in;

 private:
  /// Calls `step`, which returns the bytes that it has processed, until it returns zero or the batch is full.
  static bool run_batch(auto step) {
    constexpr std::size_t max_batch_cost = std::size_t{128} << 10U;
    constexpr std::size_t record_cost = 1024;  // A record's fixed cost, in bytes of copying.
    std::size_t cost = 0;
    while (cost < max_batch_cost) {
      const std::size_t size = step();
      if (size == 0) break;
      cost += size + record_cost;
    }
    return cost > 0;
  }

  std::byte* reserve(bool is_reply, std::size_t size) override {
    return (is_reply ? replies_out : requests_out).reserve(size);
  }
  void commit(bool is_reply, std::size_t size) override { (is_reply ? replies_out : requests_out).commit(size); }
  void write_data(std::byte* destination, const_segment data) noexcept override {
    copier_.calibrate({destination, data.size()});
    copier_.copy(destination, data);
  }

  pool_lookup export_range(const_segment bytes) override { return pools_.export_range(bytes); }

  // A side closes its bulk rail before it takes back memory that its peer may be reading, as it must for a NIC. So the
  // number of that rail guards the copy.
  std::size_t copy_from_pool(rail_number rail, pool_reference source, segment destination) override {
    // The pool of a closed rail's reference may have been released.
    if (peer_bulk_.load(std::memory_order_acquire) != rail) return 0;
    const const_segment pool = pools_.get_peer_pool(source.slot);
    if (!is_in_bounds(source.offset, destination.size(), pool.size())) {
      throw failure(status::malformed_frame,
                    format_text("{} bytes at offset {} are outside the peer's pool of {} bytes in slot {}",
                                destination.size(), source.offset, pool.size(), source.slot));
    }
    return copy_guarded(pool.subspan(source.offset, destination.size()), destination.data(), peer_bulk_, rail);
  }

  shared_memory_writer copier_;
  pool_directory& pools_;
  const std::atomic<rail_number>& peer_bulk_;
};

}  // namespace weft::detail::shm
