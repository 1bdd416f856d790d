#pragma once

#include <weft/pubsub.hpp>

#include "support/channels.hpp"

namespace weft::test {

inline constexpr subscriber_options dropping_options{.queue_overflow_policy = overflow_policy::drop_oldest};

class pubsub_loop : public channel_loop {
 public:
  using channel_loop::channel_loop;

  subscriber make_subscriber(const address& source, const subscriber_options& options = {},
                             std::uint64_t first_topic = 0, std::uint64_t last_topic = UINT64_MAX) {
    subscriber sink(fabric, source, options);
    wait_for_result(sink.async_subscribe(first_topic, last_topic, as_pending));
    return sink;
  }

  void publish(publisher& source, std::uint64_t topic, std::string_view bytes) {
    if (!source.try_publish(topic, asio::buffer(bytes)))
      wait_for_result(source.async_publish(topic, asio::buffer(bytes), as_pending));
  }

  void publish_lease(publisher& source, buffer_pool& pool, std::uint64_t topic, std::string_view bytes) {
    lease block = wait_for_result(pool.async_acquire(as_pending));
    asio::buffer_copy(block.buffer(), asio::buffer(bytes));
    wait_for_result(source.async_publish(topic, std::move(block), bytes.size(), as_pending));
  }

  publication receive_publication(subscriber& sink) {
    auto received = sink.try_receive();
    return received ? std::move(*received) : wait_for_result(sink.async_receive(as_pending));
  }

  error_code get_publication_error(subscriber& sink) { return wait(sink.async_receive(as_pending)); }
};

class PubSub : public testing::Test, public pubsub_loop {};

}  // namespace weft::test
