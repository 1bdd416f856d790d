#pragma once

#include "pubsub/mapped_leases.hpp"
#include "pubsub/message_link.hpp"

namespace weft::detail::pubsub {

class dispatcher;

/// A publisher's connection to one subscriber.
class subscriber_link final : public message_link, public outbound_session, public list_hook<subscriber_link> {
 public:
  /// Links the subscribers whose queues are flushed after the current handlers.
  struct flush_hook : list_hook<flush_hook> {
    subscriber_link* link = nullptr;
  };

  subscriber_link(engine& owner_engine, const protocol::negotiated_parameters& parameters,
                  std::shared_ptr<dispatcher> owner);

  /// Sends a publication straight from `buffers`, if nothing is queued and that needs no wait.
  bool try_send_directly(std::uint64_t topic, std::span<const segment> buffers, std::size_t size);
  /// Whether a publication of `size` bytes should wait for the busy channel instead of being copied into the queue. If
  /// so, `dispatcher::advance` follows when the channel has space or has stalled.
  bool should_wait_for_channel(std::size_t size);
  /// Whether the subscriber could map the pool that contains `bytes`.
  [[nodiscard]] bool can_map(const_segment bytes) const noexcept {
    return shared_pools_ && shared_pools_->find_shared(bytes);
  }
  /// Sends as much of the queue as possible.
  void flush_queue() noexcept;

  /// Delivers the queue and `end`.
  void begin_shutdown() noexcept;
  /// The same, for a connection that has been established during the shutdown.
  void begin_late_shutdown() noexcept {
    is_late_ = true;
    begin_shutdown();
  }
  [[nodiscard]] bool is_late() const noexcept { return is_late_; }
  /// Delivers the queue, and closes the connection.
  void begin_close() noexcept;
  /// Whether a shutdown has to wait for this subscriber.
  [[nodiscard]] bool delays_shutdown() const noexcept { return is_blocking() || !has_linger_expired_; }

  [[nodiscard]] subscription_stats get_subscription_stats() const;

  flush_hook pending_flush;

 private:
  enum class link_state : std::uint8_t { open, shutting_down, closing, lost };

  void on_established() override;
  bool prepare_next_message(outgoing_message& message) override { return prepare_message(message); }
  void on_message(shared_bytes owner, const_segment message) override;
  void on_lost(status cause, const std::string& reason) override;
  void on_progress() override;
  void on_timeout();
  void on_stall_check() noexcept;
  void start_linger(link_state next) noexcept;
  void update_counts() noexcept;

  bool try_admit() override;
  pool_lookup export_lease(const queue_entry& entry) override;
  void release_lease(std::uint64_t id) override;

  std::shared_ptr<dispatcher> dispatcher_;
  const pool_table* shared_pools_ = nullptr;  // Set while leases can be mapped.
  std::shared_ptr<lease_exporter> exporter_;  // Created for the first such lease.
  std::uint64_t mapped_bytes_ = 0;
  timer timer_;  // The timeout of the hello, and later `linger`.
  timer stall_timer_;
  std::uint64_t sent_cost_at_check_ = 0;
  std::optional<std::uint64_t> sent_cost_at_stall_;
  link_state state_ = link_state::open;
  bool has_linger_expired_ = false;
  bool is_late_ = false;
  // What the dispatcher and the engine have counted.
  bool is_counted_as_admitted_ = false;
  bool is_counted_as_subscribed_ = false;
  bool is_counted_as_work_ = false;
};

}  // namespace weft::detail::pubsub
