#include "ofi/quirks/speculative_poller.hpp"

#include <gtest/gtest.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <chrono>
#include <cstddef>
#include <cstdint>

#include "base/descriptor.hpp"
#include "ofi/quirks/provider_imports.hpp"
#include "support/channels.hpp"

namespace weft::test {
namespace {

using detail::descriptor;
using detail::ofi::speculative_poller;

/// Emulates the provider's calls, with two eventfds for its sockets.
class SpeculativePoller : public testing::Test {
 protected:
  static constexpr int no_event = -1;

  SpeculativePoller() {
    modify_epoll_set(EPOLL_CTL_ADD, busy);
    modify_epoll_set(EPOLL_CTL_ADD, other);
  }

  void modify_epoll_set(int operation, const descriptor& source) const {
    epoll_event event{.events = EPOLLIN, .data = {.u64 = static_cast<std::uint64_t>(source.get())}};
    EXPECT_EQ(speculative_poller::modify_epoll_set(epoll.get(), operation, source.get(), &event), 0);
  }

  /// Reads the reported descriptor and returns it. Its data gives `completion_count` completions.
  int poll_once(long completion_count = 1) {
    int fd = no_event;
    poller.poll([&] {
      epoll_event event{};
      if (speculative_poller::wait_for_events(epoll.get(), &event, 1, 0) != 1) return 0L;
      fd = static_cast<int>(event.data.u64);
      eventfd_t value = 0;
      return ::eventfd_read(fd, &value) == 0 ? completion_count : 0L;
    });
    return fd;
  }

  void receive_messages(unsigned count, long completion_count = 1) {
    for (; count > 0; --count) {
      ::eventfd_write(busy.get(), 1);
      EXPECT_EQ(poll_once(completion_count), busy.get());
    }
  }

  descriptor epoll{::epoll_create1(EPOLL_CLOEXEC)};
  descriptor busy{::eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)};
  descriptor other{::eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)};
  speculative_poller poller;
};

TEST_F(SpeculativePoller, ReportsBusySocketAndBoundsDelayOfOthers) {
  receive_messages(speculative_poller::min_hit_count - 1);
  EXPECT_EQ(poll_once(), no_event);
  receive_messages(1);
  ::eventfd_write(other.get(), 1);
  for (unsigned count = 0; count < speculative_poller::max_consecutive_speculations; ++count)
    EXPECT_EQ(poll_once(), busy.get());
  EXPECT_EQ(poll_once(), other.get());
  EXPECT_EQ(poll_once(), no_event);
}

TEST_F(SpeculativePoller, NeverReportsRemovedSocket) {
  receive_messages(speculative_poller::min_hit_count);
  modify_epoll_set(EPOLL_CTL_DEL, busy);
  EXPECT_EQ(poll_once(), no_event);
}

TEST_F(SpeculativePoller, IgnoresEventsWithoutCompletions) {
  receive_messages(speculative_poller::min_hit_count, 0);
  EXPECT_EQ(poll_once(), no_event);
}

TEST_F(SpeculativePoller, AffectsNoCallOutsidePoll) {
  receive_messages(speculative_poller::min_hit_count);
  epoll_event event{};
  EXPECT_EQ(speculative_poller::wait_for_events(epoll.get(), &event, 1, 0), 0);
}

thread_local std::size_t provider_recv_count = 0;

ssize_t count_provider_recv(int fd, void* buffer, std::size_t size, int flags) {
  ++provider_recv_count;
  return ::recv(fd, buffer, size, flags);
}

/// Two connections that share a completion queue on each side. Neither fabric sleeps.
class SpeculativePollerOnTcp : public testing::Test {
 protected:
  static fabric_options make_spinning_options() {
    fabric_options options = make_test_options();
    options.busy_poll = std::chrono::hours(1);
    return options;
  }

  void SetUp() override {
    if (get_channel_provider() != "tcp") GTEST_SKIP() << "the main rail of this transport is not a socket";
    for (connected_pair<channel>* pair : {&busy, &other}) {
      const auto accepted = listener.async_accept(as_pending);
      const auto connected = pair->client.async_connect(listener.local_address(), as_pending);
      poll_until_done(accepted, connected);
      pair->server = server_loop.wait_for_result(accepted);
    }
    ASSERT_TRUE(detail::ofi::wrap_provider_import("recv", &count_provider_recv));
  }

  static void run_one_handler(channel_loop& side) {
    side.context.restart();
    const auto work = asio::make_work_guard(side.context);
    side.context.poll_one();
  }

  void poll_until_done(const auto& server_result, const auto& client_result) {
    const auto deadline = std::chrono::steady_clock::now() + process::default_timeout;
    while (!server_result.is_done() || !client_result.is_done()) {
      ASSERT_LT(std::chrono::steady_clock::now(), deadline);
      run_one_handler(server_loop);
      run_one_handler(client_loop);
    }
  }

  /// Sends one byte, and returns the server's number of `recv` calls while it waits with empty sockets.
  std::size_t count_idle_recv_calls(connected_pair<channel>& pair) {
    char byte = '?';
    const auto received = pair.server.async_receive(asio::buffer(&byte, 1), as_pending);
    provider_recv_count = 0;
    for (int count = 0; count < 16; ++count) run_one_handler(server_loop);
    const std::size_t recv_count = provider_recv_count;
    poll_until_done(received, pair.client.async_send(asio::buffer("x", 1), as_pending));
    EXPECT_EQ(byte, 'x');
    return recv_count;
  }

  void send_until_speculating(connected_pair<channel>& pair) {
    constexpr int max_message_count = 1000;
    int message_count = 0;
    while (count_idle_recv_calls(pair) < speculative_poller::max_consecutive_speculations)
      ASSERT_LT(++message_count, max_message_count);
  }

  channel_loop client_loop{make_spinning_options()};
  channel_loop server_loop{make_spinning_options()};
  channel_listener listener{server_loop.fabric, channel_loop::get_ephemeral_address()};
  connected_pair<channel> busy{.client = channel(client_loop.fabric), .server = channel(server_loop.fabric)};
  connected_pair<channel> other{.client = channel(client_loop.fabric), .server = channel(server_loop.fabric)};
};

TEST_F(SpeculativePollerOnTcp, ReadsBusySocketAndServesSecondConnection) {
  EXPECT_LT(count_idle_recv_calls(busy), speculative_poller::max_consecutive_speculations);
  ASSERT_NO_FATAL_FAILURE(send_until_speculating(busy));
  count_idle_recv_calls(other);
}

TEST_F(SpeculativePollerOnTcp, MovesToSecondConnectionWhenPredictedOneCloses) {
  ASSERT_NO_FATAL_FAILURE(send_until_speculating(busy));
  busy.server.close();
  busy.client.close();
  count_idle_recv_calls(other);
  send_until_speculating(other);
}

}  // namespace
}  // namespace weft::test
