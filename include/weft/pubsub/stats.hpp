#pragma once

#include <weft/stats.hpp>

#include <cstdint>
#include <string>
#include <vector>

namespace weft {

/// A publisher's counters for one connected subscriber.
struct subscription_stats {
  std::string remote_address;       ///< The subscriber's address.
  std::string peer_identity;        ///< The identity in the subscriber's TLS certificate, if it has one.
  std::uint64_t range_count = 0;    ///< The number of topic ranges that it subscribes to.
  std::uint64_t backlog_bytes = 0;  ///< The bytes that the publisher has queued for it now.
  std::uint64_t dropped_count = 0;  ///< The publications that were dropped from its queue.
  std::uint64_t mapped_count = 0;   ///< The leases that it has mapped and not released yet.
  traffic_stats traffic;            ///< The traffic of its connection, in which a batch counts as one message.
};

/// The counters of a `publisher`.
struct publisher_stats {
  std::vector<subscription_stats> subscribers;  ///< The subscribers that are connected now.
  std::uint64_t published_count = 0;            ///< The publications, including those that had no subscriber.
  std::uint64_t dropped_count = 0;  ///< The publications dropped from queues, summed over past and present subscribers.
  /// The subscribers whose connection ended without an orderly close, as after a crash or `peer_timeout`.
  std::uint64_t lost_subscriber_count = 0;
  std::uint64_t refused_subscriber_count = 0;  ///< The subscribers that the publisher's options refused.
};

/// The counters of a `subscriber`.
struct subscriber_stats {
  std::uint64_t received_count = 0;   ///< The publications that the application has received.
  std::uint64_t dropped_count = 0;    ///< The sum of their `dropped_count`.
  std::uint64_t backlog_bytes = 0;    ///< The bytes that have arrived, and wait for the application now.
  std::uint64_t reconnect_count = 0;  ///< How often the subscriber has subscribed again after a lost connection.
  traffic_stats traffic;              ///< The traffic of all its connections, in which a batch counts as one message.
};

}  // namespace weft
