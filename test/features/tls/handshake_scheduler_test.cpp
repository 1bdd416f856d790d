// The order of the steps of TLS handshakes.

#include "transport/handshake_scheduler.hpp"

#include "support/fixture.hpp"

namespace weft::test {
namespace {

class HandshakeScheduler : public testing::Test, public fabric_loop {
 protected:
  static constexpr int other_step_limit = 100;

  /// Queues `count` steps, each when the previous one runs. Requires the fabric's lock.
  void schedule_chain(const std::string& host, int count, const std::function<void()>& on_step,
                      detail::handshake_priority priority = detail::handshake_priority::high) {
    if (count == 0) return;
    io_engine->use_service<detail::handshake_scheduler>().schedule_request(
        host, priority, [=, this](bool /*is_evicted*/) {
          on_step();
          schedule_chain(host, count - 1, on_step, priority);
        });
  }

  void run_all_steps(const std::function<void()>& schedule_steps) {
    io_engine->post(schedule_steps);
    run_until([&] { return other_step_count == other_step_limit && client_step_count == 3; });
  }

  const std::shared_ptr<detail::engine> io_engine = detail::engine::from(detail::access::core(fabric));
  int other_step_count = 0;
  int client_step_count = 0;
  int overtaking_step_count = 0;  // The other steps before the client's last one.
  const std::function<void()> on_other_step = [this] { ++other_step_count; };
  const std::function<void()> on_client_step = [this] {
    ++client_step_count;
    overtaking_step_count = other_step_count;
  };
};

TEST_F(HandshakeScheduler, NoStepOfAClientWaitsForEarlierHosts) {
  run_all_steps([&] {
    for (int index = 0; index < other_step_limit; ++index) schedule_chain(std::to_string(index), 1, on_other_step);
    schedule_chain("client", 3, on_client_step);
  });
  EXPECT_EQ(overtaking_step_count, 0);
}

TEST_F(HandshakeScheduler, LaterArrivalsStarveNoStep) {
  for (const char* other_host : {"client", "other"}) {
    other_step_count = client_step_count = 0;
    run_all_steps([&] {
      for (int count = 0; count < 3; ++count) schedule_chain("client", 1, on_client_step);
      schedule_chain(other_host, other_step_limit, on_other_step);
    });
    EXPECT_LT(overtaking_step_count, 3 * 8) << other_host;
  }
}

TEST_F(HandshakeScheduler, LowPriorityGetsEveryFourthStep) {
  run_all_steps([&] {
    schedule_chain("client", 3, on_client_step, detail::handshake_priority::low);
    schedule_chain("client", other_step_limit, on_other_step);
  });
  EXPECT_EQ(overtaking_step_count, 3 * 3);
}

}  // namespace
}  // namespace weft::test
