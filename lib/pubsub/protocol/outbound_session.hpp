#pragma once

#include "base/ring_buffer.hpp"
#include "pubsub/protocol/range_set.hpp"
#include "pubsub/protocol/router.hpp"
#include "transport/copy_access.hpp"

namespace weft::detail::pubsub {

/// A channel message, and the memory that it references. It is reused for each message.
struct outgoing_message {
  /// Starts a frame, with an optional record header.
  void begin_frame(const frame_header& frame, std::optional<record_header> record = std::nullopt);
  void append(segment part) {
    parts.push_back(part);
    size += part.size();
  }
  void clear() noexcept {
    parts.clear();
    owners.clear();
    size = 0;
  }

  std::array<std::byte, single_header_size> header{};
  std::vector<segment> parts;
  std::vector<shared_bytes> owners;
  std::size_t size = 0;
};

/// A publisher's state for one subscriber: its subscriptions, its queue and its credit.
///
/// Publications are sent only within the subscriber's window. So the subscriber can always empty the channel, and an
/// acknowledgement never waits behind publications that its application has not read.
class outbound_session {
 public:
  enum class entry_kind : std::uint8_t {
    records,  ///< Consecutive packed records.
    payload,  ///< One publication's payload.
    lease,    ///< Likewise, in a block of a pool.
  };

  struct queue_entry {
    shared_bytes owner;
    segment bytes;
    std::uint64_t topic = 0;  ///< Not for `records`.
    std::uint32_t count = 1;
    entry_kind kind = entry_kind::records;
  };

  outbound_session(router& routes, const publisher_options& options) noexcept : routes_(routes), options_(options) {}
  outbound_session(const outbound_session&) = delete;
  outbound_session& operator=(const outbound_session&) = delete;

  /// Throws `failure`.
  void on_frame(const_segment frame);

  /// Queues a record of `chunk`.
  void push_record(const shared_bytes& chunk, segment record) {
    queue_entry* const last = queue_.empty() ? nullptr : &queue_.back();
    // An entry is dropped as a whole, so it is limited to a fraction of the capacity.
    if (!last || last->bytes.data() + last->bytes.size() != record.data() || last->owner != chunk ||
        last->bytes.size() > options_.max_queued_bytes / 16)
      return push_entry({.owner = chunk, .bytes = record});
    last->bytes = {last->bytes.data(), last->bytes.size() + record.size()};
    ++last->count;
    add_queued_bytes(record.size());
  }
  void push_entry(queue_entry entry);

  /// Fills the empty `message` with the next one to send. Returns false if there is none.
  bool prepare_message(outgoing_message& message);
  /// Whether a publication of `size` bytes may bypass the queue, as a batch of one. Call `record_frame` if it does.
  [[nodiscard]] bool can_bypass_queue(std::size_t size) const noexcept {
    return size <= max_inline_size && !has_unsent() && has_credit();
  }
  void record_frame(std::size_t size) noexcept { sent_cost_ += get_entry_cost(size); }

  /// Sends the rest of the queue regardless of the window, and then `end` if `sends_end`.
  void begin_drain(bool sends_end) noexcept;
  /// Removes the subscriptions and discards the queue. Required before destruction.
  void stop() noexcept;

  [[nodiscard]] bool is_admitted() const noexcept { return state_ == session_state::admitted; }
  [[nodiscard]] bool is_refused() const noexcept { return refusal_ != refusal::none; }
  [[nodiscard]] bool is_blocking() const noexcept { return is_blocking_; }
  /// Whether a publication for this subscriber must wait.
  [[nodiscard]] bool is_full() const noexcept { return is_blocking_ && queued_bytes_ >= options_.max_queued_bytes; }
  [[nodiscard]] bool has_unsent() const noexcept {
    return !queue_.empty() || long_payload_.owner || acknowledged_count_ != request_count_;
  }
  [[nodiscard]] std::size_t get_queued_bytes() const noexcept { return queued_bytes_; }
  [[nodiscard]] std::uint64_t get_sent_cost() const noexcept { return sent_cost_; }
  [[nodiscard]] std::size_t get_range_count() const noexcept { return ranges_.size(); }
  [[nodiscard]] std::uint64_t get_dropped_count() const noexcept { return dropped_count_; }

 protected:
  ~outbound_session() = default;

  /// Counts the subscriber. Returns false if there are `max_subscribers` already.
  virtual bool try_admit() = 0;
  /// If the result has a reference, the subscriber holds the lease until `release_lease`.
  virtual pool_lookup export_lease(const queue_entry& entry) = 0;
  /// Throws `failure` if the subscriber holds no lease with `id`.
  virtual void release_lease(std::uint64_t id) = 0;

 private:
  enum class session_state : std::uint8_t { awaiting_hello, refusing, admitted, stopped };
  enum class drain_state : std::uint8_t { none, end_pending, draining };

  [[nodiscard]] bool has_credit() const noexcept {
    return sent_cost_ - consumed_cost_ < window_ || drain_ != drain_state::none;
  }
  void add_queued_bytes(std::size_t size) noexcept {
    queued_bytes_ += size;
    if (!is_blocking_ && queued_bytes_ > options_.max_queued_bytes) drop_oldest();
  }
  void drop_oldest() noexcept;
  queue_entry pop_entry() noexcept;
  void on_hello(const frame_header& hello, byte_reader& in);
  void change_subscription(topic_range range, bool is_subscribed);
  bool prepare_publications(outgoing_message& message);

  router& routes_;
  const publisher_options& options_;
  range_set ranges_;
  ring_buffer<queue_entry> queue_;
  queue_entry long_payload_;  // Follows the `long_record` frame that was sent last.
  std::size_t queued_bytes_ = 0;
  std::uint64_t window_ = 0;
  std::uint64_t sent_cost_ = 0;
  std::uint64_t consumed_cost_ = 0;
  std::uint64_t request_count_ = 0;
  std::uint64_t acknowledged_count_ = 0;
  std::uint64_t dropped_count_ = 0;
  std::uint64_t reported_dropped_count_ = 0;
  session_state state_ = session_state::awaiting_hello;
  drain_state drain_ = drain_state::none;
  refusal refusal_ = refusal::none;
  bool is_blocking_ = false;
};

}  // namespace weft::detail::pubsub
