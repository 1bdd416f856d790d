// Messages between two channels of one process: sizes, credits, cancellation, and the cost of each.

#include <sys/mman.h>

#include <boost/asio/experimental/awaitable_operators.hpp>

#include <deque>
#include <fstream>

#include "bench/harness/heap.hpp"
#include "support/channels.hpp"
#include "support/resources.hpp"

namespace weft::test {
namespace {

using asio::error::message_size;
using asio::error::operation_aborted;
using testing::HasSubstr;

constexpr std::size_t window = channel_options().receive_window;

class ChannelMessages : public testing::Test, public channel_loop {
 protected:
  void reconnect(const channel_options& options) { connection = make_channel_pair(options); }

  connected_pair<channel> connection = make_channel_pair();
  channel& client = connection.client;
  channel& server = connection.server;
};

TEST_F(ChannelMessages, DeliversEverySizeInOrder) {
  const std::string bytes = make_long_pattern(large_message_size + 100);
  std::vector<std::string_view> messages;
  // Around the packet sizes of both kinds of provider, and the window.
  for (const std::size_t size :
       std::initializer_list<std::size_t>{0, 1, 255, 8101, 8192, 32'677, 32'768, 100'000, window, window + 1, 0,
                                          large_message_size, large_message_size, 7}) {
    messages.push_back(std::string_view(bytes).substr(messages.size(), size));
    client.async_send(asio::buffer(messages.back()), as_pending);
  }
  std::size_t total = 0;
  for (const std::string_view expected : messages) {
    EXPECT_TRUE(receive(server) == expected) << expected.size() << " bytes";
    total += expected.size();
  }
  wait_for_result(client.async_shutdown(as_pending));
  EXPECT_EQ(client.stats().messages_sent, messages.size());
  EXPECT_EQ(client.stats().bytes_sent, total);
  EXPECT_EQ(server.stats().messages_received, messages.size());
  EXPECT_EQ(server.stats().bytes_received, total);
}

// On tcp, the packet size grows during a burst and shrinks during the pause.
// Covers each size class of `copy_short`, and more than one block of a shared-memory queue.
TEST_F(ChannelMessages, WaitingReceiveWritesOnlyItsMessage) {
  const std::string bytes = make_long_pattern(1100);
  for (std::size_t size = 0; size < 520; size += size < 130 ? 1 : 2) {
    std::string buffer(size + 2, '.');
    const std::string message = bytes.substr(size, size);
    const auto received = server.async_receive(asio::buffer(buffer.data() + 1, size + size % 2), as_pending);
    wait_for_result(client.async_send(asio::buffer(message), as_pending));
    ASSERT_EQ(wait_for_result(received), size);
    ASSERT_EQ(buffer, '.' + message + '.');
  }
}

TEST_F(ChannelMessages, DeliversBurstsUpToWindowSize) {
  for (int burst = 0; burst < (uses_verbs() ? 1 : 3); ++burst) {
    std::vector<std::string> texts;
    for (const std::size_t size : {window / 4, 10UL, window, window / 2 + 1, 40'000UL})
      texts.push_back(make_long_pattern(size));
    for (const std::string& text : texts) client.async_send(asio::buffer(text), asio::detached);
    for (const std::string& text : texts) EXPECT_TRUE(receive(server) == text) << text.size();
    run_for(250ms * burst);
  }
}

TEST_F(ChannelMessages, BufferSequencesAreGatheredAndScattered) {
  for (const std::size_t size : {std::size_t{3000}, large_message_size}) {
    const std::string bytes = make_long_pattern(size);
    std::string receive_buffer(size, '\0');
    const auto split_buffer = [&](auto buffer, std::size_t step) {
      std::vector<decltype(buffer)> segments{asio::buffer(buffer, 0)};
      for (; buffer.size() > 0; buffer += step, step *= 3) segments.push_back(asio::buffer(buffer, step));
      return segments;
    };
    const auto sent = client.async_send(split_buffer(asio::const_buffer(bytes.data(), size), 1), as_pending);
    EXPECT_EQ(wait_for_result(
                  server.async_receive(split_buffer(asio::mutable_buffer(receive_buffer.data(), size), 7), as_pending)),
              size);
    EXPECT_EQ(wait_for_result(sent), size);
    EXPECT_TRUE(receive_buffer == bytes);
  }
}

TEST_F(ChannelMessages, LargeMessageIsZeroCopy) {
  SKIP_WITHOUT_ZERO_COPY();
  const std::string bytes = make_long_pattern(std::size_t{9} << 20U);  // Exceeds the maximum transfer size of verbs.
  EXPECT_TRUE(send_and_receive(client, server, bytes) == bytes);
  EXPECT_EQ(client.stats().bytes_copied, 0);
  EXPECT_EQ(server.stats().bytes_copied, 0);
  EXPECT_EQ(server.stats().bytes_zero_copy, bytes.size());
}

TEST_F(ChannelMessages, GibibyteMessageUsesNoMemoryUntilReceived) {
  constexpr std::size_t size = std::size_t{1} << 30U;
  void* zeroes = ::mmap(nullptr, size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  ASSERT_NE(zeroes, MAP_FAILED);
  const std::size_t before = get_rss_bytes();
  const auto sent = client.async_send(asio::const_buffer(zeroes, size), as_pending);
  EXPECT_EQ(wait_for_result(server.async_next_size(as_pending)), size);
  run_for(50ms);
  EXPECT_LT(get_rss_bytes(), before + size / 16);
  if (uses_verbs()) {  // Emulation would take minutes.
    sent.cancel();
    EXPECT_THAT(wait(sent), Is(operation_aborted));
  } else {
    EXPECT_EQ(wait_for_result(server.async_receive(as_pending)).size(), size);
    EXPECT_EQ(wait_for_result(sent), size);
  }
  ::munmap(zeroes, size);
}

TEST_F(ChannelMessages, MessageAbovePeerLimitIsRejectedBeforeSending) {
  channel_listener limited_listener(fabric, get_ephemeral_address(), {.max_message_size = 100});
  client = channel(fabric);
  server = connect(client, limited_listener);
  EXPECT_EQ(client.limits().max_message_size, 100);
  const std::string bytes = make_pattern(101);
  EXPECT_THAT(wait(client.async_send(asio::buffer(bytes), as_pending)), Is(message_size));
  EXPECT_THAT(client.error_text(), HasSubstr("max_message_size"));
  EXPECT_EQ(send_and_receive(client, server, bytes.substr(1)), bytes.substr(1));
  EXPECT_EQ(send_and_receive(server, client, bytes), bytes);
}

TEST_F(ChannelMessages, MessageLargerThanBufferStaysQueued) {
  for (const std::size_t size : {std::size_t{10}, large_message_size}) {
    const std::string bytes = make_long_pattern(size);
    std::string receive_buffer(size, '\0');
    const auto sent = client.async_send(asio::buffer(bytes), as_pending);
    EXPECT_THAT(wait(server.async_receive(asio::buffer(receive_buffer, size - 1), as_pending)), Is(message_size));
    EXPECT_EQ(wait_for_result(server.async_next_size(as_pending)), size);
    EXPECT_EQ(wait_for_result(server.async_receive(asio::buffer(receive_buffer), as_pending)), size);
    EXPECT_TRUE(receive_buffer == bytes);
    wait_for_result(sent);
  }
}

TEST_F(ChannelMessages, SlowReceiverAppliesBackpressure) {
  reconnect({.receive_window = 1000});
  const std::string bytes = make_pattern(150);
  std::deque<pending<error_code, std::size_t>> sends;
  for (std::size_t i = 0; i < 50; ++i) sends.push_back(client.async_send(asio::buffer(&bytes[i], 100), as_pending));
  wait_for_result(sends[9]);
  run_for(100ms);
  EXPECT_FALSE(sends[10].is_done());
  EXPECT_GT(client.stats().credit_stalls, 0);

  EXPECT_EQ(receive(server), bytes.substr(0, 100));
  wait_for_result(sends[10]);
  for (std::size_t i = 1; i < 50; ++i) EXPECT_EQ(receive(server), bytes.substr(i, 100));
  wait_for_result(sends.back());
}

TEST_F(ChannelMessages, BothSidesMaySendConcurrently) {
  reconnect({.receive_window = 4096});
  const std::string bytes = make_pattern(40'000);
  const auto get_message = [&](std::size_t i) {
    return std::string_view(bytes).substr(i, i % 10 == 9 ? 30'000 : i * 40);
  };
  for (channel* side : {&client, &server}) {
    for (std::size_t i = 0; i < 100; ++i) side->async_send(asio::buffer(get_message(i)), as_pending);
  }
  for (std::size_t i = 0; i < 100; ++i) {
    const auto client_receive = client.async_receive(as_pending);
    const auto server_receive = server.async_receive(as_pending);
    ASSERT_TRUE(wait_for_result(client_receive).text() == get_message(i) &&
                wait_for_result(server_receive).text() == get_message(i))
        << "message " << i;
  }
}

TEST_F(ChannelMessages, CancelledReceiveLosesNoMessageAtAnyStage) {
  for (const std::size_t size : {std::size_t{10}, window + 1}) {
    const std::string bytes = make_long_pattern(size);
    std::string receive_buffer(size, '\0');
    bool done = false;
    for (int steps = 0; !done; steps += 1 + steps / 4) {
      const auto sent = client.async_send(asio::buffer(bytes), as_pending);
      const auto received = server.async_receive(asio::buffer(receive_buffer), as_pending);
      done = run_steps(steps, received);
      received.cancel(asio::cancellation_type::total);
      if (const error_code ec = wait(received)) {
        ASSERT_THAT(ec, Is(operation_aborted));
        std::ranges::fill(receive_buffer, 'x');
        ASSERT_TRUE(receive(server) == bytes) << steps;
        EXPECT_EQ(receive_buffer.find_first_not_of('x'), std::string::npos)
            << "the buffer was written after the handler ran";
      } else {
        ASSERT_TRUE(receive_buffer == bytes) << steps;
      }
      wait_for_result(sent);
    }
  }
  EXPECT_EQ(send_and_receive(client, server, "no duplicates sent"), "no duplicates sent");
}

// One poll finds both messages, and only the first handler's may be taken before that handler runs.
TEST_F(ChannelMessages, HandlerCanCancelReceiveThatCompletedInSamePoll) {
  connected_pair<channel> other = make_channel_pair();
  const std::array senders{&client, &other.client};
  const std::array receivers{&server, &other.server};
  for (int round = 0; round < 10; ++round) {
    std::array<char, 2> buffers{};
    std::vector<std::pair<std::size_t, error_code>> results;
    for (const std::size_t index : {0UL, 1UL}) {
      receivers[index]->async_receive(asio::buffer(&buffers[index], 1), [&, index](error_code ec, std::size_t) {
        results.emplace_back(index, ec);
        receivers[1 - index]->cancel();
      });
      ASSERT_TRUE(senders[index]->try_send(asio::buffer("x", 1)));
    }
    run_until([&] { return results.size() == 2; });
    ASSERT_FALSE(results[0].second);
    ASSERT_THAT(results[1].second, Is(operation_aborted));
    ASSERT_EQ(receive(*receivers[results[1].first]), "x");
  }
}

TEST_F(ChannelMessages, CancelledSendIsAtomic) {
  const std::string bytes = make_long_pattern(window + 1);
  int cancelled_count = 0;
  bool done = false;
  for (int steps = 0; !done; steps += 1 + steps / 4) {
    std::string send_buffer = bytes;
    const auto received = server.async_receive(as_pending);
    const auto sent = client.async_send(asio::buffer(send_buffer), as_pending);
    done = run_steps(steps, sent);
    sent.cancel(asio::cancellation_type::total);
    const error_code ec = wait(sent);
    std::ranges::fill(send_buffer, 'x');
    send(client, "next");
    if (ec) {
      ++cancelled_count;
      ASSERT_THAT(ec, Is(operation_aborted));
      ASSERT_TRUE(wait_for_result(received).text() == "next") << steps;
    } else {
      ASSERT_TRUE(wait_for_result(received).text() == bytes) << steps;
      ASSERT_EQ(receive(server), "next");
    }
  }
  EXPECT_GT(cancelled_count, 0);
}

TEST_F(ChannelMessages, CancelAbortsPendingOperationsAndLeavesChannelUsable) {
  reconnect({.receive_window = 64});
  const std::string bytes = make_pattern(64);
  send(client, bytes);
  const auto stalled = client.async_send(asio::buffer(bytes, 10), as_pending);
  const auto received = client.async_receive(as_pending);
  client.cancel();
  EXPECT_THAT(wait(stalled), Is(operation_aborted));
  EXPECT_THAT(wait(received), Is(operation_aborted));
  EXPECT_THAT(wait(client.async_next_size(with_timeout(1ms, as_pending))), Is(asio::error::timed_out));
  EXPECT_EQ(receive(server), bytes);
  EXPECT_EQ(send_and_receive(client, server, "there"), "there");
  EXPECT_EQ(send_and_receive(server, client, "back"), "back");
}

// Returns the number of races that the timer won.
awaitable<int> race_with_timer(channel& from, channel& to, std::size_t size, int messages) {
  using asio::experimental::awaitable_operators::operator||;
  asio::steady_timer timer(to.get_executor());
  asio::steady_timer send_timer(to.get_executor());
  int timeouts = 0;
  std::chrono::microseconds delay{0};
  for (int i = 0; i < messages; ++i) {
    const std::string bytes = std::to_string(i) + std::string(size, '.');
    // Starts the send after the race has started, or the receive would always win.
    bool sent = false;
    const auto start = std::chrono::steady_clock::now();
    send_timer.expires_at(start);
    send_timer.async_wait(
        [&](error_code) { from.async_send(asio::buffer(bytes), [&](error_code, std::size_t) { sent = true; }); });
    for (timer.expires_at(start + delay);; timer.expires_after(delay)) {
      auto winner = co_await (to.async_receive(asio::use_awaitable) || timer.async_wait(asio::use_awaitable));
      // Converges on the delay at which both complete together.
      delay = winner.index() == 0 ? delay / 2 : delay * 5 / 4 + 1us;
      if (winner.index() == 0) {
        EXPECT_TRUE(std::get<0>(winner).text() == bytes) << "message " << i;
        break;
      }
      ++timeouts;
    }
    while (!sent) co_await asio::post(to.get_executor(), asio::use_awaitable);
  }
  co_return timeouts;
}

TEST_F(ChannelMessages, ReceiveCancelledByTimerLosesNoMessage) {
  reconnect({.receive_window = 1000});
  EXPECT_GT(run(race_with_timer(client, server, 10, uses_verbs() ? 100 : 1000)), 0);
  EXPECT_GT(run(race_with_timer(client, server, 20'000, uses_verbs() ? 20 : 200)), 0);
}

// Counts the allocations of `bursts` bursts of 20 messages, each burst with one reply.
awaitable<std::uint64_t> count_allocations(channel& from, channel& to, int bursts) {
  static std::atomic<std::uint64_t> allocations;
  bench::count_allocations_in(allocations);
  const std::uint64_t before = allocations;
  std::array<char, 64> bytes{};
  while (bursts-- > 0) {
    for (int i = 0; i < 20; ++i) co_await from.async_send(asio::buffer(bytes));
    for (int i = 0; i < 20; ++i) co_await to.async_receive();
    co_await to.async_send(asio::buffer(bytes));
    co_await from.async_receive(asio::buffer(bytes));
  }
  co_return allocations - before;
}

TEST_F(ChannelMessages, SmallMessageDoesNotAllocate) {
  if (!bench::can_count_allocations) GTEST_SKIP() << "the sanitizer interposes malloc";
  if (uses_verbs() && uses_rdm_rails())
    GTEST_SKIP() << "librdmacm allocates each time that ofi_rxm polls for connections";
  if (get_rail_provider() == "opx") GTEST_SKIP() << "the emulated provider allocates for each delayed send";
  run(count_allocations(client, server, 20));
  // Waiting on the descriptor may allocate, and on a loaded machine any burst may wait.
  const int bursts = uses_verbs() ? 40 : 200;
  EXPECT_LT(run(count_allocations(client, server, bursts)), bursts);
}

TEST_F(ChannelMessages, ErrorNamesOutOfRangeOption) {
  for (const auto& [options, name] : {std::pair<channel_options, const char*>{{.peer_timeout = 1ms}, "peer_timeout"},
                                      {{.receive_window = 1}, "receive_window"},
                                      {{.linger = -1ms}, "linger"},
                                      {{.rail_timeout = 0ms}, "rail_timeout"}}) {
    error_code ec;
    const channel_listener listener(fabric, get_ephemeral_address(), options, ec);
    EXPECT_THAT(ec, Is(asio::error::invalid_argument));
    channel other(fabric, options);
    EXPECT_THAT(wait(other.async_connect(server.local_address(), as_pending)), Is(asio::error::invalid_argument));
    EXPECT_THAT(other.error_text(), HasSubstr(name));
  }
}

TEST_F(ChannelMessages, MaxDurationsDisableTimeouts) {
  constexpr auto max_duration = std::chrono::milliseconds::max();
  reconnect({.peer_timeout = max_duration, .linger = max_duration, .rail_timeout = max_duration});
  const std::string bytes = make_long_pattern(window / 16);
  for (int i = 0; i < 16; ++i) client.async_send(asio::buffer(bytes), as_pending);
  client.close();
  for (int i = 0; i < 16; ++i) ASSERT_TRUE(receive(server) == bytes);
  EXPECT_THAT(get_receive_error(server), Is(asio::error::eof));
}

class ChannelAccess : public ChannelMessages {
 protected:
  grant expose(remote_access rights = remote_access::read_write) { return server.expose(asio::buffer(memory), rights); }
  error_code get_put_error(const ticket& target) {
    return wait(client.async_put(asio::buffer("x", 1), target, 0, as_pending));
  }

  std::string memory = std::string(large_message_size, '\0');
};

TEST_F(ChannelAccess, PutsAndGetsBypassUnreadMessages) {
  const grant exported = expose();
  const ticket target = ticket::parse(exported.ticket().to_string());
  const std::string bytes = make_long_pattern(large_message_size - 5);
  for (channel* side : {&client, &server}) {
    send(*side, std::string_view(bytes).substr(0, window));
    side->async_send(asio::buffer(bytes), as_pending);
  }
  EXPECT_EQ(wait_for_result(client.async_put(asio::buffer(bytes), target, 5, as_pending)), bytes.size());
  EXPECT_TRUE(memory.substr(5) == bytes);
  std::string read_data(large_message_size - 10, '\0');
  wait_for_result(client.async_get(asio::buffer(read_data), target.slice(4, large_message_size - 4), 6, as_pending));
  EXPECT_TRUE(read_data == bytes.substr(5));
  EXPECT_EQ(client.stats().bytes_put, bytes.size());
  EXPECT_EQ(client.stats().bytes_got, read_data.size());
}

TEST_F(ChannelAccess, AtomicsWorkOnEveryProvider) {
  EXPECT_TRUE(client.limits().atomics);
  const grant exported = expose();
  std::vector<pending<error_code, std::uint64_t>> additions;
  additions.reserve(200);
  for (int i = 0; i < 200; ++i) additions.push_back(client.async_fetch_add(exported.ticket(), 8, 5, as_pending));
  for (std::size_t i = 0; i < additions.size(); ++i) ASSERT_EQ(wait_for_result(additions[i]), 5 * i);
  EXPECT_EQ(wait_for_result(client.async_compare_swap(exported.ticket(), 8, 999, 1, as_pending)), 1000);
  EXPECT_EQ(wait_for_result(client.async_compare_swap(exported.ticket(), 8, 1000, 7, as_pending)), 1000);
  EXPECT_EQ(wait_for_result(client.async_fetch_add(exported.ticket(), 8, 0, as_pending)), 7);
  EXPECT_THAT(wait(client.async_fetch_add(exported.ticket(), 4, 1, as_pending)), Is(asio::error::invalid_argument));
}

TEST_F(ChannelAccess, DeniedAccessLeavesChannelOpen) {
  const grant readable = expose(remote_access::read);
  char byte = 0;
  EXPECT_THAT(get_put_error(readable.ticket()), Is(asio::error::access_denied));
  EXPECT_THAT(wait(client.async_get(asio::buffer(&byte, 1), readable.ticket(), large_message_size, as_pending)),
              Is(asio::error::access_denied));

  channel_loop other_loop;
  auto other_connection = other_loop.make_channel_pair();
  const grant foreign = other_connection.server.expose(asio::buffer(&byte, 1), remote_access::write);
  EXPECT_THAT(get_put_error(foreign.ticket()), Is(asio::error::access_denied));
  EXPECT_THAT(client.error_text(), HasSubstr("another fabric"));
  EXPECT_EQ(send_and_receive(client, server, "open"), "open");
}

TEST_F(ChannelAccess, NoWriteAfterRevokeAtAnyStageOfPut) {
  const std::string bytes(large_message_size, 'p');
  bool done = false;
  for (int steps = 0; !done; steps += 1 + steps) {
    grant exported = expose();
    const auto put = client.async_put(asio::buffer(bytes), exported.ticket(), 0, as_pending);
    done = run_steps(steps, put);
    wait_for_result(exported.async_revoke(as_pending));
    std::ranges::fill(memory, '\0');
    EXPECT_THAT(wait(put), testing::AnyOf(Is(success), Is(asio::error::access_denied)));
    EXPECT_THAT(get_put_error(exported.ticket()), Is(asio::error::access_denied));
    EXPECT_THAT(wait(client.async_fetch_add(exported.ticket(), 0, 1, as_pending)), Is(asio::error::access_denied));
    ASSERT_EQ(send_and_receive(client, server, "open"), "open");
    ASSERT_EQ(memory.find('p'), std::string::npos) << steps;
  }
}

TEST_F(ChannelAccess, TicketIsValidOnEveryChannelToFabricUntilRevoked) {
  grant exported = expose();
  auto other = make_channel_pair();
  wait_for_result(other.client.async_put(asio::buffer("abc", 3), exported.ticket(), 0, as_pending));
  EXPECT_EQ(memory.substr(0, 3), "abc");
  wait_for_result(exported.async_revoke(as_pending));
  EXPECT_THAT(wait(other.client.async_put(asio::buffer("x", 1), exported.ticket(), 0, as_pending)),
              Is(asio::error::access_denied));
  EXPECT_EQ(send_and_receive(other.client, other.server, "open"), "open");
}

TEST_F(ChannelAccess, DroppedGrantIsDeniedAndChannelStaysOpen) {
  grant dropped = expose();
  const ticket stale = dropped.ticket();
  dropped = {};
  EXPECT_THAT(get_put_error(stale), Is(asio::error::access_denied));
  EXPECT_EQ(memory[0], '\0');
  EXPECT_EQ(send_and_receive(client, server, "open"), "open");
}

}  // namespace
}  // namespace weft::test
