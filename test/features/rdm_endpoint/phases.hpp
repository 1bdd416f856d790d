#pragma once

#include <array>
#include <chrono>
#include <string>

#include "features/rdm_endpoint/rdm_fixture.hpp"

namespace weft::test {

/// Two endpoints each send for several phases while the other is not running its event loop, and then receive.
inline void run_phases(const fabric_options& options) {
  struct rank : rdm_loop {
    explicit rank(const fabric_options& rank_options) : rdm_loop(rank_options) {}
    rdm_endpoint endpoint = open();
    peer destination;
    std::uint64_t sent_count = 0;
    std::uint64_t received_count = 0;
  };
  std::array<rank, 2> ranks{rank(options), rank(options)};
  // Unlike a real NIC, the strict NIC serves reads only while its process polls.
  const auto wait_in_both = [&](const auto& pending) {
    const auto deadline = std::chrono::steady_clock::now() + process::default_timeout;
    while (!pending.is_done() && std::chrono::steady_clock::now() < deadline) {
      for (rank& self : ranks) {
        const auto work = asio::make_work_guard(self.context);
        self.context.restart();
        self.context.poll_one();
      }
    }
    return pending.value();
  };
  ranks[0].destination = ranks[0].endpoint.add_peer(ranks[1].endpoint.local_address());
  ranks[1].destination = ranks[1].endpoint.add_peer(ranks[0].endpoint.local_address());
  for (rank& self : ranks) wait_in_both(rdm_loop::start_send(self.endpoint, self.destination, "", self.sent_count++));

  const std::string text = make_pattern(20'000);
  std::string buffer = text;
  for (const int messages_per_phase : {1, 20, 2}) {
    for (rank& self : ranks) {
      for (int phase = 0; phase < 3; ++phase) {
        for (int count = 0; count < messages_per_phase; ++count)
          self.send(self.endpoint, self.destination, text, self.sent_count++);
        self.run_to_completion();
      }
    }
    for (rank& self : ranks) {
      for (; self.received_count < self.sent_count; ++self.received_count) {
        ASSERT_EQ(wait_in_both(self.endpoint.async_receive_from(asio::buffer(buffer), match::any(), as_pending)).tag,
                  self.received_count);
        ASSERT_TRUE(buffer == text);
      }
    }
  }
  for (rank& self : ranks) EXPECT_EQ(self.endpoint.stats().errors, 0U);
}

}  // namespace weft::test
