// Two endpoints with introductions under random schedules: simultaneous connects, cancellations and lost channels.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>
#include <set>

#include "stress/simulation/tagged_test_hosts.hpp"

namespace weft::detail::tagged {
namespace {

using test_link = test_endpoint::test_link;

class tagged_simulation {
 public:
  enum class fault_mode { none, cancellations, resets };

  tagged_simulation(unsigned seed, fault_mode mode) : random_(seed), mode_(mode) {}

  void run() {
    for (int step = 0; step < 300; ++step) run_step();
    // Every message that is still in flight gets a receive, and a last one proves that the peers can still talk.
    run_until_idle();
    for (test_endpoint& side : sides_) send(side, 100);
    for (std::size_t count = 0; count < message_count_; ++count) {
      for (test_endpoint& side : sides_) side.receive(max_size);
    }
    run_until_idle();
    check_direction(sides_[0], sides_[1]);
    check_direction(sides_[1], sides_[0]);
  }

 private:
  static constexpr std::size_t max_size = 3 * min_window;

  std::size_t random_below(std::size_t limit) { return random_() % limit; }

  void send(test_endpoint& side, std::size_t size) {
    std::string text = std::to_string(++message_count_);
    text.resize(size, static_cast<char>('a' + message_count_ % 26));
    side.send(text, mode_ == fault_mode::none ? 0 : random_below(3));
  }

  void run_step() {
    const std::size_t index = random_below(2);
    test_endpoint& side = sides_[index];
    constexpr std::array sizes{std::size_t{8}, get_eager_limit(min_window), get_eager_limit(min_window) + 1, max_size};
    const std::size_t action = random_below(20);
    if (action < 2) send(side, sizes[random_below(sizes.size())]);
    if (action == 2) side.receive(max_size, std::nullopt, random_below(2) == 0);
    if (action == 3) side.receive(sizes[random_below(sizes.size())], mode_ == fault_mode::none ? 0 : random_below(3));
    if (action == 4) side.flush();
    if (action == 5) advance_dial(index);
    if (action == 6 && mode_ != fault_mode::none && !side.operations.empty())
      side.cancel(side.operations[side.operations.size() - 1 - random_below(std::min(side.operations.size(), 6UZ))]);
    if (action == 7 && mode_ != fault_mode::none && random_below(10) == 0) {
      side.context.matcher.cancel_all(nullptr);
      side.peer.cancel_all();
    }
    if (side.links.empty()) return;
    test_link& link =
        *std::prev(side.links.end(), static_cast<long>(1 + random_below(std::min(side.links.size(), 2UZ))));
    if (action == 8 && mode_ == fault_mode::resets && random_below(4) == 0) {
      for (test_link* end : {&link, link.remote}) {
        end->inbox.resize(random_below(end->inbox.size() + 1));
        end->end_status = status::io_error;  // As from a provider. Unlike a CUDA error, it fails no receive.
      }
    }
    if (action == 9) link.delays_writes = !link.delays_writes;
    if (action >= 10) action < 13 ? link.finish_write() : void(link.deliver());
  }

  // A dial takes two steps, so the peer's link can arrive in between.
  bool advance_dial(std::size_t index) {
    if (!std::exchange(is_dialling_[index], false)) return is_dialling_[index] = sides_[index].peer.needs_link();
    test_link& client = sides_[index].links.emplace_back(sides_[index]);
    test_link& server = sides_[1 - index].links.emplace_back(sides_[1 - index]);
    client.remote = &server;
    server.remote = &client;
    sides_[index].peer.on_connected(client, "127.0.0.1:7000");
    return true;
  }

  void run_until_idle() {
    for (int round = 0;; ++round) {
      ASSERT_LT(round, 10'000) << "the exchange does not terminate";
      bool has_progress = false;
      for (const std::size_t index : {0U, 1U}) {
        has_progress |= advance_dial(index);
        for (test_link& link : sides_[index].links) {
          has_progress |= link.has_pending_write();
          link.finish_write();
          has_progress |=
              link.deliver() || link.has_pending_write() || (!link.remote->is_closed() && !link.remote->inbox.empty());
        }
      }
      if (!has_progress) return;
    }
  }

  void check_direction(const test_endpoint& sender, const test_endpoint& receiver) {
    std::vector<std::string> sent;
    std::vector<std::string> received;
    for (const test_operation& op : sender.operations) {
      if (op.kind == transfer::opcode::receive) continue;
      ASSERT_TRUE(op.is_done);
      EXPECT_TRUE(op.result == status::ok || mode_ != fault_mode::none);
      if (op.kind == transfer::opcode::send && op.result == status::ok) sent.push_back(op.text);
    }
    for (const test_operation& op : receiver.operations) {
      EXPECT_NE(op.result, status::io_error);
      if (op.kind == transfer::opcode::receive && op.is_done && op.result == status::ok) received.push_back(op.text);
    }
    EXPECT_TRUE(std::ranges::contains(received, sent.back()));
    if (mode_ != fault_mode::none) {
      std::ranges::sort(sent);
      std::ranges::sort(received);
    }
    EXPECT_TRUE(mode_ == fault_mode::resets ? std::ranges::includes(sent, received) : sent == received);
    EXPECT_EQ(std::ranges::count(sender.links, false, &test_link::is_closed), 1);
    for (const test_link& link : sender.links) EXPECT_EQ(link.error, status::ok);
    EXPECT_THAT(sender.peer.events, testing::ElementsAre(peer_change::joined));
  }

  std::mt19937 random_;
  fault_mode mode_;
  std::array<test_endpoint, 2> sides_{test_endpoint(1), test_endpoint(2)};
  std::array<bool, 2> is_dialling_{};
  std::size_t message_count_ = 0;
};

void simulate_seeds(tagged_simulation::fault_mode mode) {
  for (unsigned seed = 0; seed < 300 && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    tagged_simulation(seed, mode).run();
  }
}

TEST(TaggedSimulation, MessagesArriveOnceAndInOrderOnOneLink) { simulate_seeds(tagged_simulation::fault_mode::none); }

TEST(TaggedSimulation, MessageArrivesIfAndOnlyIfItsSendSucceeds) {
  simulate_seeds(tagged_simulation::fault_mode::cancellations);
}

TEST(TaggedSimulation, PeersRecoverFromResetsWithoutDuplicates) {
  simulate_seeds(tagged_simulation::fault_mode::resets);
}

TEST(TaggedSimulation, SendInFlightFailsWithConnectionResetWhenPeerCloses) {
  test_endpoint client(1);
  test_endpoint server(2);
  test_link& client_link = client.links.emplace_back(client);
  test_link& server_link = server.links.emplace_back(server);
  client_link.remote = &server_link;
  server_link.remote = &client_link;
  client.peer.on_connected(client_link, "127.0.0.1:7000");
  server_link.deliver();
  client_link.deliver();
  client_link.delays_writes = true;
  const test_operation& sent = client.send("text");
  server.close();
  client_link.deliver();
  EXPECT_EQ(sent.result, status::connection_reset);
}

TEST(TaggedSimulation, PeerThatExceedsWindowIsDisconnected) {
  test_endpoint endpoint(1);
  test_link& link = endpoint.links.emplace_back(endpoint);
  std::string introduction(control_frame::encoded_size, '\0');
  control_frame{frame_type::introduction, 2, 0, min_window}.fields(
      byte_writer(std::as_writable_bytes(std::span(introduction)).data()));
  link.inbox.assign(100, '\x01' + std::string(8, '\0'));
  link.inbox.push_front(introduction);
  while (link.deliver()) {
  }
  EXPECT_EQ(link.error, status::credit_overrun);
  EXPECT_EQ(endpoint.context.matcher.get_orphaned_cost(), min_window);
}

}  // namespace
}  // namespace weft::detail::tagged
