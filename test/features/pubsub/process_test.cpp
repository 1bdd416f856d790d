// Publishers and subscribers in processes of their own, which are stopped, killed or cut off.

#include <array>
#include <csignal>
#include <list>

#include "features/pubsub/pubsub_fixture.hpp"
#include "support/dual_link_network.hpp"
#include "support/resources.hpp"

namespace weft::test {
namespace {

/// Prints the text of its first publication, and again after SIGUSR1. It receives no other.
const child_process_entry holding_subscriber("holding-subscriber", [](const child_process_entry::arguments& args) {
  pubsub_loop test_loop;
  asio::signal_set signals(test_loop.context, SIGUSR1);
  subscriber sink = test_loop.make_subscriber(
      address::parse(args.at(0)), {args.at(1) == "drop" ? overflow_policy::drop_oldest : overflow_policy{}, 1024});
  for (const publication held = test_loop.receive_publication(sink);; test_loop.wait(signals.async_wait(as_pending)))
    child_process_entry::print_line(to_text(held.payload));
});

std::string make_numbered_payload(std::uint64_t number) {
  return make_pattern(number % 50 == 49 ? 600'000 : number * 997 % 12'000, static_cast<std::uint32_t>(number));
}

/// Publishes `args[1]` numbered publications to one subscriber, and exits as soon as its shutdown has completed.
const child_process_entry numbered_publisher("numbered-publisher", [](const child_process_entry::arguments& args) {
  pubsub_loop test_loop;
  publisher source(test_loop.fabric, {args.at(0), 0}, {.max_queued_bytes = 100'000, .rail_timeout = 200ms});
  child_process_entry::print_line(source.local_address().to_string());
  test_loop.wait_for_result(source.async_wait_for_subscribers(1, as_pending));
  buffer_pool pool(test_loop.fabric, 4, 600'000, remote_access::read);
  for (std::uint64_t number = 0; number < std::stoull(args.at(1)); ++number) {
    number % 3 == 0 ? test_loop.publish_lease(source, pool, number, make_numbered_payload(number))
                    : test_loop.publish(source, number, make_numbered_payload(number));
  }
  test_loop.wait_for_result(source.async_shutdown(as_pending));
});

void expect_numbered_publications(pubsub_loop& test_loop, subscriber& sink, std::uint64_t first, std::uint64_t end) {
  for (std::uint64_t number = first; number < end; ++number) {
    const publication received = test_loop.receive_publication(sink);
    ASSERT_EQ(received.topic, number);
    ASSERT_TRUE(to_text(received.payload) == make_numbered_payload(number) && !received.is_first_after_reconnect);
  }
}

TEST_F(PubSub, PublicationsSurvivePublisherExit) {
  process source = numbered_publisher.start({get_server_host(), "101"});
  subscriber sink = make_subscriber(address::parse(source.read_line()));
  expect_numbered_publications(*this, sink, 0, 97);
  EXPECT_EQ(run_blocking([&] { return source.wait(); }).status, 0);
  expect_numbered_publications(*this, sink, 97, 101);
  EXPECT_THAT(get_publication_error(sink), Is(asio::error::eof));
}

TEST_F(PubSub, StoppedSubscriberTimesOutAndKeepsOnlyItsReceivedBlockUntilExit) {
  publisher source(fabric, get_ephemeral_address(), {.max_queued_bytes = 1, .peer_timeout = get_short_timeout()});
  buffer_pool pool(fabric, 3, 64, remote_access::read);
  process sink = holding_subscriber.start({source.local_address().to_string(), "block"});
  wait_for_result(source.async_wait_for_subscribers(1, as_pending));
  publish_lease(source, pool, 0, "first");
  EXPECT_EQ(run_blocking([&] { return sink.read_line(); }), "first");
  sink.suspend();
  for (int count = 0; count < 50; ++count) publish_lease(source, pool, 0, "later");
  EXPECT_EQ(source.stats().lost_subscriber_count, 1U);
  run_until([&] { return pool.available() == (uses_shared_memory() ? 2U : 3U); });
  sink.resume();
  sink.signal(SIGUSR1);
  EXPECT_EQ(run_blocking([&] { return sink.read_line(); }), "first");
  wait_for_result(source.async_wait_for_subscribers(1, as_pending));
  sink.kill();
  run_until([&] { return pool.available() == 3 && source.stats().lost_subscriber_count == 2; });
}

TEST_F(PubSub, QueuesOfStoppedSubscribersShareOneCopy) {
  publisher source(fabric, get_ephemeral_address(), {.peer_timeout = 0s, .linger = 0s});
  std::list<process> sinks;
  while (sinks.size() < 3)
    sinks.emplace_back(holding_subscriber.make_command({source.local_address().to_string(), "block"}));
  wait_for_result(source.async_wait_for_subscribers(sinks.size(), as_pending));
  for (const process& sink : sinks) sink.suspend();
  const std::string bytes = make_long_pattern(large_message_size);
  publish(source, 0, bytes);
  const std::size_t initial_heap_bytes = get_heap_bytes();
  for (int round = 0; round < 2; ++round) {
    for (int count = 0; count < 1000; ++count) publish(source, 0, bytes.substr(0, 1000));
    publish(source, 0, bytes);
  }
  const std::uint64_t backlog_bytes = source.stats().subscribers.at(0).backlog_bytes;
  EXPECT_GT(backlog_bytes, 4'000'000U);
  EXPECT_LT(get_heap_bytes(), initial_heap_bytes + backlog_bytes * 3 / 2);
}

TEST_F(PubSub, StoppedMonitorDelaysNeitherPublicationsNorShutdown) {
  publisher source(fabric, get_ephemeral_address(), {.max_queued_bytes = 1000, .peer_timeout = 0s, .linger = 50ms});
  buffer_pool pool(fabric, 1, large_message_size, remote_access::read);
  process monitor = holding_subscriber.start({source.local_address().to_string(), "drop"});
  wait_for_result(source.async_wait_for_subscribers(1, as_pending));
  monitor.suspend();
  const std::string bytes = make_long_pattern(large_message_size);
  for (int count = 0; count < 5; ++count) publish_lease(source, pool, 0, bytes);
  wait_for_result(source.async_shutdown(as_pending));
  EXPECT_EQ(source.stats().dropped_count, 3U);
}

TEST(PubSubRails, LinkFailureLosesNothing) {
  SKIP_WITHOUT_DUAL_LINK_NETWORK();
  dual_link_network network;
  log_capture log;
  pubsub_loop test_loop(log.make_options(dual_link_network::get_client_ports()));
  process source = network.start_server(numbered_publisher.make_command({"0.0.0.0", "200"}));
  const std::uint16_t port = address::parse(source.read_line()).port();
  const std::array sources{address(dual_link_network::get_server_host(0), port),
                           address(dual_link_network::get_server_host(1), port)};
  subscriber sink(test_loop.fabric, sources, {.receive_window = 100'000, .rail_timeout = 200ms});
  test_loop.wait_for_result(sink.async_subscribe(0, UINT64_MAX, as_pending));
  for (std::size_t link_index = 0; link_index < 2; ++link_index) {
    test_loop.run_until([&] { return std::ranges::count_if(sink.rails(), &rail_stats::up) == 2; });
    network.cut_link(link_index);
    expect_numbered_publications(test_loop, sink, 100 * link_index, 100 * link_index + 100);
    network.restore_link(link_index);
  }
  EXPECT_THAT(test_loop.get_publication_error(sink), Is(asio::error::eof));
}

}  // namespace
}  // namespace weft::test
