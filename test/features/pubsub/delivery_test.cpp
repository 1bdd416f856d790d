// A publisher and its subscribers in one process.

#include <fcntl.h>
#include <sys/socket.h>

#include <array>
#include <filesystem>
#include <functional>
#include <optional>
#include <random>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "base/memory_file.hpp"
#include "features/pubsub/pubsub_fixture.hpp"
#include "transport/shm/descriptor_passing.hpp"
#include "transport/shm/pool_exchange.hpp"

namespace weft::test {
namespace {

using testing::HasSubstr;

TEST_F(PubSub, EverySizeArrivesOnceInOrderAndThenEof) {
  publisher source(fabric, get_ephemeral_address());
  std::array sinks{make_subscriber(source.local_address()), make_subscriber(source.local_address(), dropping_options)};
  buffer_pool pool(fabric, 16, large_message_size, remote_access::read);
  constexpr std::array<std::size_t, 10> sizes{0, 1, 100, 8192, 8193, 70'000, 262'144, 262'145, large_message_size, 5};
  for (const std::size_t size : sizes) {
    const std::string bytes = make_long_pattern(size);
    const std::array<asio::const_buffer, 2> halves{asio::buffer(bytes, size / 2), asio::buffer(bytes) + size / 2};
    wait_for_result(source.async_publish(size, halves, as_pending));
    publish_lease(source, pool, size, bytes);
  }
  wait_for_result(source.async_shutdown(as_pending));
  for (subscriber& sink : sinks) {
    for (std::size_t index = 0; index < 2 * sizes.size(); ++index) {
      const publication received = receive_publication(sink);
      ASSERT_EQ(received.topic, sizes[index / 2]);
      EXPECT_TRUE(to_text(received.payload) == make_long_pattern(received.topic)) << received.topic;
      EXPECT_EQ(reinterpret_cast<std::uintptr_t>(received.payload.data()) % 8, 0U);
      EXPECT_FALSE(received.dropped_count > 0 || received.is_first_after_reconnect);
    }
    EXPECT_THAT(get_publication_error(sink), Is(asio::error::eof));
  }
  run_until([&] { return pool.available() == 16; });
  EXPECT_THAT(wait(source.async_publish(0, asio::buffer("x", 1), as_pending)), Is(asio::error::broken_pipe));
}

TEST_F(PubSub, RandomSubscriptionsMatchModel) {
  publisher source(fabric, get_ephemeral_address());
  std::array sinks{subscriber(fabric, source.local_address()), subscriber(fabric, source.local_address())};
  std::array<std::set<std::uint64_t>, 2> topics;
  // NOLINTNEXTLINE(bugprone-random-generator-seed): reproducible test data
  std::minstd_rand random(1);
  for (std::size_t round = 0; round < 40; ++round) {
    // The topics are at both ends of the range, and around its middle.
    const std::uint64_t base = std::array{std::uint64_t{0}, UINT64_MAX / 2 - 16, UINT64_MAX - 31}[random() % 3];
    const std::uint64_t first = random() % 32;
    const std::uint64_t last = first + random() % (32 - first);
    const bool is_added = random() % 3 > 0;
    subscriber& changed = sinks[round % 2];
    wait_for_result(is_added ? changed.async_subscribe(base + first, base + last, as_pending)
                             : changed.async_unsubscribe(base + first, base + last, as_pending));
    for (std::uint64_t offset = 0; offset < 32; ++offset) {
      if (offset >= first && offset <= last && !is_added) topics[round % 2].erase(base + offset);
      if (offset >= first && offset <= last && is_added) topics[round % 2].insert(base + offset);
      publish(source, base + offset, "x");
    }
    for (std::size_t index = 0; index < sinks.size(); ++index) {
      for (const std::uint64_t topic : topics[index]) {
        ASSERT_TRUE(topic - base >= 32 || receive_publication(sinks[index]).topic == topic) << round;
      }
    }
  }
  wait_for_result(source.async_shutdown(as_pending));
  for (subscriber& sink : sinks) EXPECT_THAT(get_publication_error(sink), Is(asio::error::eof));
}

TEST_F(PubSub, SlowSubscriberBlocksOnlyItsTopicsAndCanStillSubscribe) {
  publisher source(fabric, get_ephemeral_address(), {.max_queued_bytes = 10'000});
  subscriber sink = make_subscriber(source.local_address(), {.receive_window = 1024}, 0, 99);
  const std::string bytes = make_pattern(1000);
  std::uint64_t count = 0;
  for (; source.stats().subscribers.at(0).backlog_bytes < 10'000; ++count) publish(source, count, bytes);
  EXPECT_LT(source.stats().subscribers.at(0).backlog_bytes, 11'200U);
  publish(source, 100, bytes);
  EXPECT_FALSE(source.try_publish(0, asio::buffer(bytes)));
  const auto cancelled = source.async_publish(99, asio::buffer(bytes), as_pending);
  const auto blocked = source.async_publish(count, asio::buffer(bytes), as_pending);
  wait_for_result(sink.async_subscribe(200, 200, as_pending));
  cancelled.cancel(asio::cancellation_type::total);
  EXPECT_THAT(wait(cancelled), Is(asio::error::operation_aborted));
  const auto shut_down = source.async_shutdown(as_pending);
  run_for(20ms);
  EXPECT_FALSE(blocked.is_done() || shut_down.is_done());
  for (std::uint64_t topic = 0; topic <= count; ++topic) ASSERT_EQ(receive_publication(sink).topic, topic);
  EXPECT_THAT(get_publication_error(sink), Is(asio::error::eof));
  wait_for_result(shut_down);
}

TEST_F(PubSub, DroppedCountAccountsForEveryMissedPublication) {
  publisher source(fabric, get_ephemeral_address(), {.max_queued_bytes = 30'000});
  subscriber monitor = make_subscriber(source.local_address(), {overflow_policy::drop_oldest, 1024});
  buffer_pool pool(fabric, 1, 10'000, remote_access::read);
  const std::string bytes = make_pattern(10'000);
  constexpr std::uint64_t count = 2000;
  for (std::uint64_t topic = 0; topic < count; ++topic)
    topic % 100 == 0 ? publish_lease(source, pool, topic, bytes) : publish(source, topic, bytes.substr(0, topic % 200));
  const subscription_stats stats = source.stats().subscribers.at(0);
  EXPECT_LE(stats.backlog_bytes, 30'000U);
  EXPECT_GT(stats.dropped_count, count / 2);
  EXPECT_THAT(to_prometheus(source.stats()),
              HasSubstr("weft_subscription_dropped_total{peer=\"" + stats.remote_address + "\"} " +
                        std::to_string(stats.dropped_count) + "\n"));
  wait_for_result(source.async_shutdown(as_pending));
  for (std::uint64_t next_topic = 0; next_topic < count; ++next_topic) {
    const publication received = receive_publication(monitor);
    ASSERT_EQ(received.topic, next_topic += received.dropped_count);
  }
  EXPECT_THAT(get_publication_error(monitor), Is(asio::error::eof));
  EXPECT_THAT(to_prometheus(monitor.stats()),
              HasSubstr("weft_subscriber_dropped_total " + std::to_string(stats.dropped_count) + "\n"));
}

TEST_F(PubSub, SubscriberStartsFirstAndMarksEachGap) {
  const address source_address = reserve_address();
  subscriber sink(fabric, source_address);
  const auto subscribed = sink.async_subscribe(1, 2, as_pending);
  run_until([&] { return sink.stats().traffic.errors > 0; });
  EXPECT_THAT(sink.error_text(), HasSubstr("cannot reach"));
  for (const bool is_restart : {false, true}) {
    publisher source(fabric, source_address);
    wait_for_result(source.async_wait_for_subscribers(1, as_pending));
    for (const std::uint64_t topic : {0U, 1U, 2U}) publish(source, topic, "x");
    source.close();
    EXPECT_EQ(receive_publication(sink).is_first_after_reconnect, is_restart);
    EXPECT_FALSE(receive_publication(sink).is_first_after_reconnect);
    run_until([&] { return sink.provider().empty(); });
  }
  wait_for_result(subscribed);
  publisher source(fabric, source_address);
  wait_for_result(source.async_wait_for_subscribers(1, as_pending));
  wait_for_result(source.async_shutdown(as_pending));
  EXPECT_THAT(get_publication_error(sink), Is(asio::error::connection_reset));
  EXPECT_THAT(get_publication_error(sink), Is(asio::error::eof));
  EXPECT_EQ(sink.stats().reconnect_count, 2U);
}

TEST_F(PubSub, CancelledReceiveLosesNothing) {
  publisher source(fabric, get_ephemeral_address());
  subscriber sink = make_subscriber(source.local_address());
  for (int step_count = 0; step_count < 10; ++step_count) {
    publish(source, 0, std::to_string(step_count));
    if (step_count == 0) run_until([&] { return sink.stats().backlog_bytes > 0; });
    const auto received = sink.async_receive(as_pending);
    if (!run_steps(step_count, received)) received.cancel(asio::cancellation_type::total);
    const publication next = wait(received) ? receive_publication(sink) : received.value();
    EXPECT_EQ(to_text(next.payload), std::to_string(step_count));
  }
  EXPECT_THAT(wait(sink.async_receive(with_timeout(1ms, as_pending))), Is(asio::error::timed_out));
}

TEST_F(PubSub, LimitsAndInvalidArgumentsAreReported) {
  EXPECT_THROW(publisher(fabric, get_ephemeral_address(), {.max_queued_bytes = 0}), setup_error);
  EXPECT_THROW(subscriber(fabric, get_ephemeral_address(), {.receive_window = 1}), setup_error);
  publisher source(fabric, get_ephemeral_address(), {.max_subscribers = 1, .allow_blocking_subscribers = false});
  subscriber blocking(fabric, source.local_address());
  EXPECT_THAT(wait(blocking.async_subscribe(0, 0, as_pending)), Is(asio::error::access_denied));
  EXPECT_THAT(get_publication_error(blocking), Is(asio::error::access_denied));

  subscriber sink(fabric, source.local_address(), dropping_options);
  for (std::uint64_t index = 0; index < max_subscription_ranges; ++index)
    sink.async_subscribe(4 * index, 4 * index + 2, asio::detached);
  EXPECT_THAT(wait(sink.async_unsubscribe(1, 1, as_pending)), Is(asio::error::no_buffer_space));
  EXPECT_THAT(wait(sink.async_subscribe(2, 1, as_pending)), Is(asio::error::invalid_argument));
  EXPECT_THAT(sink.error_text(), HasSubstr("first_topic 2 exceeds last_topic 1"));
  wait_for_result(sink.async_subscribe(3, 3, as_pending));
  EXPECT_EQ(source.stats().subscribers.at(0).range_count, max_subscription_ranges - 1);

  subscriber excess(fabric, source.local_address(), dropping_options);
  EXPECT_THAT(wait(excess.async_subscribe(0, 0, as_pending)), Is(asio::error::connection_refused));
  EXPECT_THAT(excess.error_text(), HasSubstr("max_subscribers 1"));
  EXPECT_EQ(source.stats().refused_subscriber_count, 3U);
  EXPECT_THAT(wait(source.async_wait_for_subscribers(2, as_pending)), Is(asio::error::invalid_argument));
  EXPECT_THAT(wait(source.async_publish(0, buffer_pool(fabric, 1, 64).try_acquire(), 65, as_pending)),
              Is(asio::error::invalid_argument));
  EXPECT_THAT(wait(source.async_publish(0, asio::const_buffer(nullptr, 100'000), as_pending)), Is(asio::error::fault));
}

TEST_F(PubSub, PeerOfAnotherProtocolIsDisconnected) {
  publisher source(fabric, get_ephemeral_address());
  channel client(fabric);
  wait_for_result(client.async_connect(source.local_address(), as_pending));
  send(client, make_pattern(20));
  EXPECT_TRUE(get_receive_error(client));

  channel_listener listener(fabric, get_ephemeral_address());
  subscriber sink(fabric, listener.local_address());
  const auto subscribed = sink.async_subscribe(0, 0, as_pending);
  channel server = wait_for_result(listener.async_accept(as_pending));
  send(server, "text");
  EXPECT_THAT(wait(subscribed), Is(error::malformed_frame));
}

TEST_F(PubSub, LeaseNeedsNoCopyOrRegistration) {
  if (is_zero_copy_disabled() && !uses_shared_memory()) GTEST_SKIP() << "this transport copies large transfers";
  publisher source(fabric, get_ephemeral_address());
  subscriber sink = make_subscriber(source.local_address());
  buffer_pool pool(fabric, 1, large_message_size, remote_access::read);
  const std::string bytes = make_long_pattern(large_message_size);
  for (int round = 0; round < 2; ++round) {
    publish_lease(source, pool, 0, bytes);
    EXPECT_TRUE(to_text(receive_publication(sink).payload) == bytes);
  }
  run_until([&] { return pool.available() == 1; });
  const traffic_stats traffic = source.stats().subscribers.at(0).traffic;
  EXPECT_EQ(traffic.registrations, 0U);
  // A socket may accept only a part of a message at once, and the rest is then copied.
  EXPECT_GE(traffic.bytes_zero_copy, sink.provider() == "tcp" ? 1 : 2 * large_message_size);
}

TEST_F(PubSub, MappedBlockReturnsAfterLastPublicationIsDestroyed) {
  if (!uses_shared_memory()) GTEST_SKIP() << "only shared memory maps a pool";
  std::optional<publisher> source(std::in_place, fabric, get_ephemeral_address());
  std::array sinks{make_subscriber(source->local_address()), make_subscriber(source->local_address())};
  buffer_pool private_pool(fabric, 1, 64);
  buffer_pool pool(fabric, 2, 64, remote_access::read);
  for (buffer_pool* owner : {&private_pool, &pool, &pool}) publish_lease(*source, *owner, 0, "old");
  std::vector<publication> held;
  for (std::size_t index = 0; index < 6; ++index) held.push_back(receive_publication(sinks[index / 3]));
  EXPECT_EQ(private_pool.available(), 1U);
  *static_cast<char*>(pool.buffer().data()) = 'O';
  EXPECT_EQ(to_text(held[4].payload), "Old");
  EXPECT_EQ(source->stats().subscribers.at(0).mapped_count, 2U);

  held[1] = held[2] = {};
  sinks[1].close();
  source.reset();
  run_for(50ms);
  EXPECT_EQ(pool.available(), 0U);
  held[4] = {};
  run_until([&] { return pool.available() == 1; });
  pool = buffer_pool(fabric, 1, 64);
  EXPECT_EQ(to_text(held[5].payload), "old");
}

TEST_F(PubSub, RetainedPublicationHoldsOnlyItsOwnBlockAfterDisconnection) {
  if (!uses_shared_memory()) GTEST_SKIP() << "only shared memory maps a pool";
  // More releases than a Unix socket buffers.
  constexpr std::size_t block_count = 1000;
  publisher source(fabric, get_ephemeral_address());
  subscriber sink = make_subscriber(source.local_address());
  buffer_pool pool(fabric, block_count, 64, remote_access::read);
  for (std::size_t index = 0; index < block_count; ++index) publish_lease(source, pool, index, "x");
  std::vector<publication> held;
  while (held.size() < block_count - 10) held.push_back(receive_publication(sink));

  // The publisher no longer reads the channel that carries these releases.
  source.close();
  held[0] = held[2] = {};
  run_until([&] { return sink.provider().empty() && pool.available() == 2; });
  held.resize(2);
  run_until([&] { return pool.available() == block_count - 11; });
  EXPECT_EQ(receive_publication(sink).topic, block_count - 10);
  // Discards the unread publications.
  sink.close();
  run_until([&] { return pool.available() >= block_count - 1; });
  run_for(20ms);
  EXPECT_EQ(pool.available(), block_count - 1);
  held.clear();
  run_until([&] { return pool.available() == block_count; });
}

TEST_F(PubSub, BlockReleasedInHandlerReturnsWithoutFurtherOperation) {
  publisher source(fabric, get_ephemeral_address());
  subscriber sink = make_subscriber(source.local_address());
  buffer_pool pool(fabric, 1, 64, remote_access::read);
  publish_lease(source, pool, 0, "x");
  publication held = receive_publication(sink);
  asio::post(context, [&] { held = {}; });
  run_until([&] { return !held.payload.data() && pool.available() == 1; });
}

/// Returns both sides of this process's only lease socket pair.
std::vector<int> find_lease_sockets() {
  std::vector<int> sockets;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int fd = std::stoi(entry.path().filename());
    int type = 0;
    socklen_t size = sizeof type;
    if (::getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &size) == 0 && type == SOCK_SEQPACKET) sockets.push_back(fd);
  }
  EXPECT_EQ(sockets.size(), 2U);
  return sockets;
}

void inject_lease_message(std::span<const std::byte> message, const detail::descriptor& file) {
  for (const int fd : find_lease_sockets())
    detail::shm::send_with_descriptor(detail::descriptor(::dup(fd)), message, file);
}

/// Makes each side's sends fail until its peer has read many commands that have no effect.
void fill_lease_sockets() {
  using detail::shm::pool_exchange;
  const std::byte wake = pool_exchange::encode_command(pool_exchange::command::wake, 0);
  for (const int fd : find_lease_sockets()) {
    const auto set_buffer_size = [fd](int size) { ::setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &size, sizeof size); };
    set_buffer_size(32 << 10);
    while (::send(fd, &wake, 1, MSG_DONTWAIT | MSG_NOSIGNAL) == 1) {
    }
    set_buffer_size(0);
  }
}

TEST_F(PubSub, FailureToSendPoolCommandKeepsHeldBlocks) {
  if (!uses_shared_memory()) GTEST_SKIP() << "only shared memory maps a pool";
  publisher source(fabric, get_ephemeral_address());
  subscriber sink = make_subscriber(source.local_address());
  buffer_pool first_pool(fabric, 1, 64, remote_access::read);
  publish_lease(source, first_pool, 0, "first");
  publication held = receive_publication(sink);
  {
    buffer_pool second_pool(fabric, 1, 64, remote_access::read);
    source.async_publish(1, second_pool.try_acquire(), 64, asio::detached);
    fill_lease_sockets();  // The subscriber cannot accept the offer of `second_pool`.
    EXPECT_EQ(receive_publication(sink).topic, 1U);
    ASSERT_EQ(first_pool.available(), 0U);
    run_until([&] { return second_pool.available() == 1; });
    fill_lease_sockets();  // The publisher cannot release it.
  }
  // Its slot becomes usable again.
  buffer_pool third_pool(fabric, 1, 64, remote_access::read);
  const std::uint64_t mapped_bytes = source.stats().subscribers.at(0).traffic.bytes_zero_copy;
  while (source.stats().subscribers.at(0).traffic.bytes_zero_copy == mapped_bytes) {
    publish_lease(source, third_pool, 2, "third");
    ASSERT_EQ(to_text(receive_publication(sink).payload), "third");
    ASSERT_EQ(first_pool.available(), 0U);
  }
  held = {};
  run_until([&] { return first_pool.available() == 1; });
}

TEST_F(PubSub, FailureToMapSecondPoolKeepsHeldBlocks) {
  if (!uses_shared_memory()) GTEST_SKIP() << "only shared memory maps a pool";
  using detail::shm::pool_exchange;
  log_capture log;
  pubsub_loop test_loop(log.make_options());
  publisher source(test_loop.fabric, get_ephemeral_address());
  subscriber sink = test_loop.make_subscriber(source.local_address());
  buffer_pool first_pool(test_loop.fabric, 1, 64, remote_access::read);
  buffer_pool second_pool(test_loop.fabric, 1, 64, remote_access::read);
  test_loop.publish_lease(source, first_pool, 0, "first");
  publication held = test_loop.receive_publication(sink);

  // Occupies slot 1, so that the subscriber throws on the offer of `second_pool`.
  const detail::descriptor file = detail::create_memory_file("test", 4096);
  detail::seal_memory_file(file, F_SEAL_FUTURE_WRITE);
  inject_lease_message(std::array{pool_exchange::encode_command(pool_exchange::command::offer, 1)}, file);
  test_loop.run_until([&] { return log.log_contains("slot 1 matches no offer"); });
  test_loop.publish_lease(source, second_pool, 1, "second");
  EXPECT_EQ(to_text(test_loop.receive_publication(sink).payload), "second");
  EXPECT_EQ(first_pool.available(), 0U);
  held = {};
  test_loop.run_until([&] { return first_pool.available() == 1 && second_pool.available() == 1; });
}

TEST_F(PubSub, LeaseIsNotHeldAfterLastReleaseOvertakesChannel) {
  if (!uses_shared_memory()) GTEST_SKIP() << "only shared memory maps a pool";
  publisher source(fabric, get_ephemeral_address());
  subscriber sink = make_subscriber(source.local_address());
  buffer_pool pool(fabric, 2, 64, remote_access::read);
  publish_lease(source, pool, 0, "held");
  const publication held = receive_publication(sink);
  publish_lease(source, pool, 1, "unread");

  // What `sink.close()` sends before it closes the channel.
  const std::array<std::uint64_t, 2> last_range{2, UINT64_MAX};
  inject_lease_message(std::as_bytes(std::span(last_range)), detail::create_memory_file("test", 4096));
  publish_lease(source, pool, 2, "late");
  source.close();
  run_until([&] { return pool.available() == 1; });
}

TEST_F(PubSub, RevokedLeasesAreReportedAsGap) {
  if (!uses_shared_memory()) GTEST_SKIP() << "only shared memory maps a pool";
  publisher source(fabric, get_ephemeral_address(), {.peer_timeout = get_short_timeout()});
  buffer_pool pool(fabric, 2, 64, remote_access::read);
  pubsub_loop subscriber_loop;
  subscriber sink(subscriber_loop.fabric, source.local_address());
  const auto run_both_until = [&](const std::function<bool()>& condition) {
    run_until([&] {
      subscriber_loop.run_for(1ms);
      return condition();
    });
  };
  const auto subscribed = sink.async_subscribe(0, 9, as_pending);
  run_both_until([&] { return subscribed.is_done(); });
  publish_lease(source, pool, 0, "old");
  run_both_until([&] { return sink.stats().backlog_bytes > 0; });

  // The subscriber's event loop does not run, so it times out with an unread lease.
  run_until([&] { return pool.available() == 2; });
  run_both_until([&] { return sink.stats().reconnect_count > 0; });
  publish_lease(source, pool, 1, "new");
  const auto received = sink.async_receive(as_pending);
  run_both_until([&] { return received.is_done(); });
  EXPECT_EQ(received.value().topic, 1U);
  EXPECT_TRUE(received.value().is_first_after_reconnect);
}

TEST_F(PubSub, SubscriberThatIsDisconnectedAtShutdownGetsEof) {
  publisher source(fabric, get_ephemeral_address(), {.peer_timeout = get_short_timeout(), .linger = 1h});
  pubsub_loop subscriber_loop;
  subscriber sink(subscriber_loop.fabric, source.local_address());
  const auto run_both_until_done = [&](const auto& operation) {
    run_until([&] {
      subscriber_loop.run_for(1ms);
      return operation.is_done();
    });
    return subscriber_loop.wait(operation);
  };
  EXPECT_THAT(run_both_until_done(sink.async_subscribe(0, 9, as_pending)), Is(success));
  run_until([&] { return source.stats().lost_subscriber_count == 1; });
  const auto shut_down = source.async_shutdown(as_pending);
  EXPECT_THAT(run_both_until_done(sink.async_receive(as_pending)), Is(asio::error::connection_reset));
  EXPECT_THAT(run_both_until_done(sink.async_receive(as_pending)), Is(asio::error::eof));
  source.close();
  EXPECT_THAT(wait(shut_down), Is(asio::error::operation_aborted));
}

TEST_F(PubSub, ShutdownReleasesPortWhenLostSubscriberDoesNotReturn) {
  publisher source(fabric, get_ephemeral_address(), {.peer_timeout = get_short_timeout(), .linger = 50ms});
  const address source_address = source.local_address();
  pubsub_loop subscriber_loop;
  subscriber sink(subscriber_loop.fabric, source_address);
  const auto subscribed = sink.async_subscribe(0, 9, as_pending);
  run_until([&] {
    subscriber_loop.run_for(1ms);
    return subscribed.is_done();
  });
  wait_for_result(source.async_shutdown(as_pending));
  EXPECT_EQ(source.stats().lost_subscriber_count, 1U);
  EXPECT_NO_THROW(publisher(fabric, source_address));
}

// Otherwise programs that subscribe again after each `eof` could delay the shutdown indefinitely.
TEST_F(PubSub, SubscriberThatConnectsDuringShutdownDoesNotKeepListenerOpen) {
  publisher source(fabric, get_ephemeral_address(), {.peer_timeout = 0ms, .linger = 1h});
  const address source_address = source.local_address();
  // Runs `subscriber_loop` only until the publisher has `count` subscribers.
  const auto run_until_subscriber_count = [&](pubsub_loop& subscriber_loop, std::size_t count) {
    run_until([&] {
      if (source.stats().subscribers.size() == count) return true;
      subscriber_loop.run_for(1ms);
      return false;
    });
  };
  pubsub_loop early_loop;
  subscriber early_sink(early_loop.fabric, source_address, {.peer_timeout = 0ms});
  const auto early_receive = early_sink.async_receive(as_pending);
  run_until_subscriber_count(early_loop, 1);
  const auto shut_down = source.async_shutdown(as_pending);
  pubsub_loop late_loop;
  subscriber late_sink(late_loop.fabric, source_address, {.peer_timeout = 0ms});
  const auto late_receive = late_sink.async_receive(as_pending);
  run_until_subscriber_count(late_loop, 2);
  run_until_subscriber_count(early_loop, 1);
  EXPECT_NO_THROW(publisher(fabric, source_address));
  EXPECT_FALSE(shut_down.is_done());
  run_until_subscriber_count(late_loop, 0);
  EXPECT_THAT(late_loop.wait(late_receive), Is(asio::error::eof));
  EXPECT_THAT(wait(shut_down), Is(success));
}

TEST_F(PubSub, PayloadIsUnchangedAfterIoContextIsDestroyed) {
  std::optional<pubsub_loop> test_loop(std::in_place);
  buffer_pool pool(test_loop->fabric, 1, 64, remote_access::read);
  publisher source(test_loop->fabric, get_ephemeral_address());
  subscriber sink = test_loop->make_subscriber(source.local_address());
  test_loop->publish_lease(source, pool, 0, "old");
  const publication held = test_loop->receive_publication(sink);
  test_loop.reset();
  if (const lease block = pool.try_acquire()) asio::buffer_copy(block.buffer(), asio::buffer("new", 3));
  EXPECT_EQ(to_text(held.payload), "old");
}

}  // namespace
}  // namespace weft::test
