#pragma once

#include <weft/detail/core/listener_core.hpp>

#include "memory/device_table.hpp"
#include "pubsub/subscriber_link.hpp"

namespace weft::detail::pubsub {

/// Distributes a publisher's publications to its subscribers, and holds its pending operations. The links share it, so
/// it outlives a publisher that lingers. Members require the fabric's lock, and operations must have been started.
class dispatcher final : public closable, public std::enable_shared_from_this<dispatcher> {
 public:
  dispatcher(engine& owner_engine, const publisher_options& options);

  void publish(publish_operation& op);
  bool try_publish(std::uint64_t topic, std::span<const segment> buffers, std::size_t size);
  void wait_for_subscribers(count_operation& op);
  /// Closes `listener` before it completes `op`.
  void shutdown(operation& op, std::weak_ptr<listener_core> listener);
  void cancel(operation& op);
  void cancel_all() noexcept;
  void force_close() noexcept override;
  [[nodiscard]] publisher_stats get_stats() const;

  // For the links.
  void add_link(subscriber_link& link) noexcept;
  /// Counts the loss. Unless `link` is late, a shutdown waits for `linger`, so that its subscriber can reconnect.
  void on_subscriber_lost(const subscriber_link& link);
  /// Completes the operations that no longer have to wait.
  void advance();

  const publisher_options options;
  router routes;
  publisher_stats totals;  ///< Without the connected subscribers.
  std::size_t admitted_count = 0;
  std::size_t subscribed_count = 0;
  std::string error_text;

 private:
  /// States only advance. A shutdown begins to drain the queues when no publication waits any more.
  enum class dispatch_state : std::uint8_t {
    open,
    shutdown_requested,
    draining,
    closing_listener,
    listener_closed,
    closed
  };

  [[nodiscard]] status get_state_error() const noexcept;
  [[nodiscard]] std::optional<failure> find_argument_error(const publish_operation& op) const;
  [[nodiscard]] bool is_on_device(std::span<const segment> buffers) const noexcept {
    return devices_.is_enabled() && devices_.find_usage(buffers);
  }
  /// Returns false if `op` has to wait.
  bool try_complete(publish_operation& op);
  /// Returns false if it has to wait for a recipient. Takes `block`, if it is not null and a recipient needs it. Throws
  /// `std::bad_alloc` only before any effect.
  bool try_distribute(std::uint64_t topic, std::span<const segment> buffers, std::size_t size, pool_block* block);
  shared_bytes share_block(pool_block& block);
  void advance_shutdown();
  void close_listener();
  void schedule_batch_end() noexcept;
  void end_batch() noexcept;

  engine& engine_;
  const device_table& devices_;
  list<subscriber_link, subscriber_link> links_;
  list<subscriber_link::flush_hook, subscriber_link::flush_hook> unflushed_links_;
  list<operation> publishes_;
  list<operation> subscriber_waits_;
  list<operation> shutdowns_;
  std::weak_ptr<listener_core> listener_;                  // Set by a shutdown.
  timer reconnect_timer_{engine_, [this] { advance(); }};  // Set while a lost subscriber may be about to return.
  task batch_end_task_{[this] { end_batch(); }};
  std::size_t batch_count_ = 0;  // The publications since `end_batch`.
  bool is_streaming_ = false;    // Whether the previous batch had several.
  dispatch_state state_ = dispatch_state::open;
};

}  // namespace weft::detail::pubsub
