#pragma once

#include <cstdint>

#include "support/child_process_entry.hpp"

namespace weft::test::soak {

/// A process that serves exchanges and RDM messages, and sends its own to the other two nodes.
///
/// Arguments: a directory for contact files, a seed and a name. `left` and `right` are persistent, and `target` is
/// killed repeatedly. The process prints "ready". Each cycle of three SIGUSR1 makes it stop and print "stopped", print
/// its `node_counters`, and resume. It exits with an error as soon as a check fails.
extern const child_process_entry node;

/// Totals since the process started, sampled while it is idle.
struct node_counters {
  std::uint64_t connections = 0;  ///< Accepted, from any node.
  std::uint64_t calls = 0;        ///< These five count only operations that must succeed.
  std::uint64_t calls_served = 0;
  std::uint64_t subscriptions = 0;
  std::uint64_t rdm_messages_sent = 0;
  std::uint64_t rdm_messages_received = 0;
  std::uint64_t interruptions = 0;  ///< Exchanges ended by a kill or a cancellation.
  std::uint64_t descriptors = 0;
  std::uint64_t heap_bytes = 0;
  std::uint64_t rss_bytes = 0;
  std::uint64_t trimmed_bytes = 0;  ///< Resident set size after `malloc_trim`.

  void for_each(auto visit) {
    for (auto* count : {&connections, &calls, &calls_served, &subscriptions, &rdm_messages_sent, &rdm_messages_received,
                        &interruptions, &descriptors, &heap_bytes, &rss_bytes, &trimmed_bytes}) {
      visit(*count);
    }
  }
};

}  // namespace weft::test::soak
