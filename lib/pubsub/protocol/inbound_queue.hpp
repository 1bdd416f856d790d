#pragma once

#include <optional>

#include "base/ring_buffer.hpp"
#include "pubsub/protocol/frames.hpp"

namespace weft::detail::pubsub {

/// The publisher's pools, as one connection has mapped them.
class lease_source {
 public:
  struct mapped_pool {
    std::shared_ptr<const void> mapping;
    const_segment bytes;
  };

  /// Empty if `slot`, which may have any value, holds no pool.
  virtual mapped_pool find_pool(std::uint64_t slot) noexcept = 0;
  /// Claims the connection's next lease, and returns its id. Nullopt if the publisher has taken it back.
  virtual std::optional<std::uint64_t> claim_lease() noexcept = 0;
  /// Returns an object whose destructor releases the lease and `mapping`. Throws `std::bad_alloc`.
  virtual std::shared_ptr<const void> make_lease_owner(std::uint64_t id,
                                                       const std::shared_ptr<const void>& mapping) = 0;

 protected:
  ~lease_source() = default;
};

/// A subscriber's publications that have arrived and have not been received, from this connection and earlier ones.
class inbound_queue {
 public:
  /// A publisher that shuts down sends its queue beyond the window. This much of it is accepted.
  static constexpr std::size_t max_overdraft = std::size_t{64} << 20U;

  explicit inbound_queue(std::size_t window) noexcept : window_(window) {}

  /// Queues the publications of `message`, which `owner` holds. Returns the header of any other frame. `leases` may be
  /// null. Throws `failure`.
  std::optional<frame_header> on_message(shared_bytes owner, const_segment message,
                                         const std::shared_ptr<lease_source>& leases);
  /// The next publication to arrive follows a gap, if `was_subscribed`.
  void on_connection_lost(bool was_subscribed) noexcept;

  /// Whether the channel must not be read, because the queue exceeds its limit.
  [[nodiscard]] bool is_full() const noexcept {
    return !entries_.empty() && queued_cost_ - entries_.back().cost > window_ + max_overdraft;
  }
  /// Returns whether `take_next` can follow.
  bool prepare_next() noexcept { return !entries_.empty() && (!entries_.front().leases || claim_next()); }
  /// Has no effect if it throws `std::bad_alloc`.
  void take_next(delivery& result);

  /// Whether the publisher should get `take_credit`.
  [[nodiscard]] bool is_credit_due() const noexcept { return consumed_cost_ - reported_cost_ >= window_ / 4; }
  std::uint64_t take_credit() noexcept { return reported_cost_ = consumed_cost_; }
  /// Returns whether no publication follows the latest gap, which then counts as reported.
  bool take_trailing_gap() noexcept { return std::exchange(has_trailing_gap_, false); }

  [[nodiscard]] std::size_t get_queued_bytes() const noexcept { return queued_cost_; }
  void clear() noexcept { *this = inbound_queue(window_); }

 private:
  struct entry {
    std::shared_ptr<const void> owner{};
    const_segment bytes{};                 // The unread records, or one payload.
    std::optional<std::uint64_t> topic{};  // Set for one payload.
    std::size_t cost = 0;
    std::uint64_t dropped_count = 0;
    std::shared_ptr<lease_source> leases{};  // Set for a mapped lease.
    std::optional<std::uint64_t> lease_id{};
    bool follows_gap = false;
  };

  struct long_record {
    record_header header;
    std::uint64_t dropped_count;
  };

  void push_entry(entry added, std::size_t frame_size);
  void pop_entry() noexcept;
  bool claim_next() noexcept;

  std::size_t window_;
  ring_buffer<entry> entries_;
  std::optional<long_record> expected_payload_;
  std::size_t stale_entry_count_ = 0;  // The entries of earlier connections, which return no credit.
  std::size_t queued_cost_ = 0;
  std::uint64_t consumed_cost_ = 0;
  std::uint64_t reported_cost_ = 0;
  bool has_trailing_gap_ = false;
};

}  // namespace weft::detail::pubsub
