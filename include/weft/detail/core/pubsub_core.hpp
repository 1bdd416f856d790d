#pragma once

#include <weft/detail/core/connection_core.hpp>
#include <weft/pubsub/options.hpp>
#include <weft/pubsub/stats.hpp>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace weft::detail::pubsub {

/// Publishes `buffers`, or the first `size` bytes of `block`.
struct publish_operation : transfer {
  std::uint64_t topic = 0;
  pool_block block;
  bool is_lease = false;
};

/// Waits until a counter has reached `count`.
struct count_operation : operation {
  std::uint64_t count = 0;
};

/// The compiled implementation of a `publisher`.
class publisher_core : public cancellable {
 public:
  virtual void publish(publish_operation& op) = 0;
  virtual bool try_publish(std::uint64_t topic, std::span<const segment> buffers, std::size_t size) = 0;
  virtual void wait_for_subscribers(count_operation& op) = 0;
  virtual void shutdown(operation& op) = 0;
  virtual void cancel_all() = 0;
  virtual void close() noexcept = 0;
  virtual location local_address() = 0;
  virtual std::string get_error_text() = 0;
  virtual publisher_stats stats() = 0;
};

/// The members of a `publication`. The destructor of `owner` may acquire the fabric's lock.
struct delivery {
  std::uint64_t topic = 0;
  std::span<const std::byte> payload;
  std::uint64_t dropped_count = 0;
  bool follows_gap = false;
  std::shared_ptr<const void> owner;
};

struct topic_range {
  std::uint64_t first = 0;
  std::uint64_t last = 0;
};

/// The compiled implementation of a `subscriber`.
///
/// A receive becomes ready when a publication is available, but dequeues it only immediately before its handler runs,
/// so a cancellation in between loses nothing.
class subscriber_core : public cancellable {
 public:
  virtual void change_subscription(count_operation& op, topic_range range, bool is_subscribed) = 0;
  virtual void receive(operation& op) = 0;
  /// Fills `result`, or sets the error in `op.result`.
  virtual void take_result(operation& op, delivery& result) noexcept = 0;
  /// Releases a receive that is destroyed before `take_result`.
  virtual void abandon(operation& op) noexcept = 0;
  virtual bool try_receive(delivery& result) = 0;
  virtual void cancel_all() = 0;
  virtual void close() noexcept = 0;
  virtual connection_info get_connection_info() = 0;
  virtual std::vector<rail_stats> get_rail_stats() = 0;
  virtual subscriber_stats stats() = 0;
};

// Both throw `failure`.
std::shared_ptr<publisher_core> make_publisher_core(const std::shared_ptr<fabric_core>& fabric,
                                                    const location& bind_address, const publisher_options& options);
std::shared_ptr<subscriber_core> make_subscriber_core(const std::shared_ptr<fabric_core>& fabric,
                                                      std::vector<location> addresses,
                                                      const subscriber_options& options);

}  // namespace weft::detail::pubsub
