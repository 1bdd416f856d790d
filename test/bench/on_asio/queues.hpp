// Workloads that grow a queue, to measure how its cost scales. Both sides run on one thread.

#pragma once

#include <cstddef>
#include <string>

#include "harness/scenario.hpp"
#include "on_asio/implementations.hpp"

namespace bench::on_asio {

enum class queue_work {
  cancel_receives,   ///< Newest first, while as many sends are queued.
  cancel_sends,      ///< Newest first, to a peer that never receives.
  match_in_reverse,  ///< Tags match in reverse order, with receives posted first and then with messages sent first.
  gather,            ///< One message of `length` segments.
  add_peers,         ///< Each has a receive that names it, and is then removed.
};

/// Each batch is `length` operations.
implementation queue_workload(const configuration& config, queue_work work, std::size_t length);

}  // namespace bench::on_asio
