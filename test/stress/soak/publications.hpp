// A node's publisher, and short subscriptions to it. A topic is the sequence number and the seed of its publication.

#pragma once

#include <weft/pubsub.hpp>

#include "stress/soak/exchange.hpp"

namespace weft::test::soak {

inline awaitable<void> publish_continuously(fabric owner_fabric, publisher& source,
                                            std::chrono::microseconds interval) {
  buffer_pool pool(owner_fabric, 4, traffic_generator::get_max_message_size(), remote_access::read);
  asio::steady_timer timer(owner_fabric.get_executor());
  for (std::uint64_t topic = 0;; ++topic) {
    const std::string text = traffic_generator(topic).make_message();
    if (topic % 2 == 0) {
      co_await source.async_publish(topic, asio::buffer(text));
      continue;
    }
    lease block = co_await pool.async_acquire();
    asio::buffer_copy(block.buffer(), asio::buffer(text));
    co_await source.async_publish(topic, std::move(block), text.size());
    timer.expires_after(interval);
    co_await timer.async_wait(asio::deferred);
  }
}

inline awaitable<void> check_publications(fabric owner_fabric, address source_address, exchange_header header) {
  const subscriber_options options{header.seed % 2 == 0 ? overflow_policy::block_publisher
                                                        : overflow_policy::drop_oldest};
  subscriber sink(owner_fabric, source_address, options);
  co_await sink.async_subscribe(0, UINT64_MAX);
  publication previous = co_await sink.async_receive();
  for (int count = 0; count < 8; ++count) {
    publication next = co_await sink.async_receive();
    expect_same({static_cast<const char*>(previous.payload.data()), previous.payload.size()},
                traffic_generator(previous.topic).make_message(), "publication");
    const std::uint64_t expected_topic = previous.topic + 1 + next.dropped_count;
    if (next.is_first_after_reconnect ? header.must_succeed != 0 : next.topic != expected_topic)
      throw corruption_error(std::format("topic {} follows a gap; expected {}", next.topic, expected_topic));
    previous = std::move(next);
  }
}

}  // namespace weft::test::soak
