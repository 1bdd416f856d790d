#pragma once

#include <weft/detail/check_toolchain.hpp>

#include <chrono>
#include <cstddef>
#include <cstdint>

namespace weft {

/// The maximum size of a publication, in bytes.
inline constexpr std::size_t max_publication_size = std::size_t{1} << 30U;

/// The maximum number of topic ranges of one subscriber. Ranges that overlap or are adjacent count as one.
inline constexpr std::size_t max_subscription_ranges = 16'384;

/// What a publisher does when its queue for a subscriber is full.
enum class overflow_policy : std::uint8_t {
  block_publisher,  ///< `async_publish` waits, so the subscriber misses nothing.
  drop_oldest,      ///< The oldest queued publications are dropped, and counted in `publication::dropped_count`.
};

/// The options of a `publisher`.
struct publisher_options {
  /// The capacity of the queue for each subscriber, in bytes. A queue may exceed it by one publication.
  std::size_t max_queued_bytes = std::size_t{8} << 20U;

  /// Further subscribers are refused with `connection_refused`.
  std::size_t max_subscribers = 1024;

  /// If false, a subscriber with `overflow_policy::block_publisher` is refused with `access_denied`.
  bool allow_blocking_subscribers = true;

  /// A subscriber is disconnected if nothing arrives from it for this long. The minimum is 20 ms, and zero disables
  /// the timeout. A subscriber sends heartbeats whenever its `io_context` runs, even if it receives nothing.
  std::chrono::milliseconds peer_timeout{10'000};

  /// How long a closed publisher continues to deliver its queues, and how long `async_shutdown` waits for a subscriber
  /// that has `overflow_policy::drop_oldest`, or whose connection has been lost.
  std::chrono::milliseconds linger{2000};

  /// As `channel_options::rail_timeout`, for subscribers that have several addresses.
  std::chrono::milliseconds rail_timeout{1000};
};

/// The options of a `subscriber`.
struct subscriber_options {
  /// What the publisher does when this subscriber is too slow.
  overflow_policy queue_overflow_policy = overflow_policy::block_publisher;

  /// How many bytes the publisher may send ahead of `async_receive`, from 1 KiB to 1 GiB. It may exceed this by one
  /// publication, or by one batch of small ones.
  std::size_t receive_window = std::size_t{8} << 20U;

  /// The subscriber connects again if nothing arrives from the publisher for this long. The minimum is 20 ms, and zero
  /// disables the timeout.
  std::chrono::milliseconds peer_timeout{10'000};

  /// As `channel_options::rail_timeout`, if the subscriber has several addresses.
  std::chrono::milliseconds rail_timeout{1000};
};

}  // namespace weft
