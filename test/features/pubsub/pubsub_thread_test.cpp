#include <array>
#include <cstring>
#include <thread>

#include "features/pubsub/pubsub_fixture.hpp"

namespace weft::test {
namespace {

TEST_F(PubSub, OtherThreadsPublishAndDestroyPublications) {
  constexpr std::uint64_t count = 200;
  publisher source(fabric, get_ephemeral_address(), {.max_queued_bytes = 1000});
  subscriber sink = make_subscriber(source.local_address(), {.receive_window = 1024});
  buffer_pool pool(fabric, 2, 64, remote_access::read);
  const auto publish_all = [&](std::uint64_t topic) {
    for (std::uint64_t number = 0; number < count; ++number) {
      lease block = pool.async_acquire(asio::use_future).get();
      std::memcpy(block.data(), &number, sizeof number);
      source.async_publish(topic, std::move(block), sizeof number, asio::use_future).get();
    }
  };
  run_blocking([&] {
    const std::array threads{std::jthread(publish_all, 0), std::jthread(publish_all, 1)};
    std::array<std::uint64_t, 2> next_numbers{};
    for (std::uint64_t index = 0; index < 2 * count; ++index) {
      const publication received = sink.async_receive(asio::use_future).get();
      EXPECT_EQ(*static_cast<const std::uint64_t*>(received.payload.data()), next_numbers.at(received.topic)++);
    }
  });
  run_until([&] { return pool.available() == 2; });
}

}  // namespace
}  // namespace weft::test
