// The queue that carries eager messages on shared memory.

#include "transport/message_queue.hpp"

#include <deque>
#include <random>

#include "base/mapped_pages.hpp"
#include "features/shared_memory/local_loop.hpp"

namespace weft::test {
namespace {

using detail::queue_memory;

class MessageQueue : public testing::Test {
 protected:
  MessageQueue() { reader.set_max_size(queue_memory::max_window); }

  bool try_write(std::string message, std::uint64_t sequence = 0) {
    const detail::segment bytes = std::as_writable_bytes(std::span(message));
    return writer.try_write({&bytes, 1}, bytes.size(), sequence);
  }

  std::string read_message() {
    std::string message(reader.get_size(), '\0');
    const detail::segment bytes = std::as_writable_bytes(std::span(message));
    reader.read({&bytes, 1});
    return message;
  }

  const detail::mapped_pages pages{queue_memory::size};
  std::atomic<std::uint64_t> consumed = 0;
  detail::message_writer writer{{pages.get_bytes().data(), &consumed}};
  detail::message_reader reader{{pages.get_bytes().data(), &consumed}};
  std::mt19937 generator{std::random_device()()};
};

TEST_F(MessageQueue, HoldsAWindowOfTheLeastEfficientSize) {
  for (std::size_t credit = 9; credit <= queue_memory::max_window; credit += 9) ASSERT_TRUE(try_write("123456789"));
  EXPECT_EQ(reader.count_unread_bytes(), queue_memory::max_window / 9 * 9);
}

TEST_F(MessageQueue, DeliversSizesAroundBlockBoundariesInOrder) {
  const std::string pattern = make_long_pattern(4 * queue_memory::block_size);
  std::deque<std::string> expected;
  for (int round = 0; round < 20; ++round) {
    for (;;) {
      const std::size_t size = generator() % 3 * (queue_memory::data_size - 24) + generator() % 4 * 8 + generator() % 2;
      std::string message = pattern.substr(generator() % 1000, size);
      if (!try_write(message)) break;
      expected.push_back(std::move(message));
    }
    for (std::size_t count = 1 + generator() % expected.size(); count > 0; --count, expected.pop_front()) {
      ASSERT_TRUE(reader.poll());
      ASSERT_TRUE(read_message() == expected.front());
    }
    EXPECT_EQ(reader.poll(), !expected.empty());
  }
}

TEST_F(MessageQueue, BatchIsPublishedInGroupsAndAtItsEnd) {
  writer.begin_batch();
  ASSERT_TRUE(try_write("first"));
  EXPECT_FALSE(reader.poll());
  ASSERT_TRUE(try_write(std::string(17000, 'm')));
  ASSERT_TRUE(try_write("last"));
  EXPECT_EQ(reader.count_unread_bytes(), 17005U);
  writer.end_batch();
  EXPECT_EQ(reader.count_unread_bytes(), 17009U);
}

TEST_F(MessageQueue, MessageWaitsForTheEarlierPacket) {
  constexpr std::uint64_t sequence = (std::uint64_t{1} << 32U) + 1;
  ASSERT_TRUE(try_write("after the frame", sequence));
  reader.set_received_sequence(sequence - 2);
  EXPECT_FALSE(reader.poll());
  reader.set_received_sequence(sequence);
  ASSERT_TRUE(reader.poll());
  EXPECT_EQ(read_message(), "after the frame");
}

TEST_F(MessageQueue, UnreadMessagesOutlastWraparoundOfSequenceNumbers) {
  ASSERT_TRUE(try_write("first"));
  ASSERT_TRUE(try_write("second"));
  constexpr std::uint64_t last_sequence = std::uint64_t{7} << 30U;
  for (std::uint64_t sequence = 0; sequence <= last_sequence; sequence += 1U << 28U) {
    reader.set_received_sequence(sequence);
    ASSERT_EQ(reader.count_unread_bytes(), 11U) << "after packet " << sequence;
  }
  ASSERT_TRUE(try_write("after the next packet", last_sequence + 1));
  for (const char* expected : {"first", "second"}) {
    ASSERT_TRUE(reader.poll());
    EXPECT_EQ(read_message(), expected);
  }
  EXPECT_FALSE(reader.poll());
}

TEST_F(MessageQueue, CircularChainOfRecordsEndsAScan) {
  // Each word is the header of an empty record, or the index of block 1.
  std::ranges::fill(std::span(reinterpret_cast<std::uint64_t*>(pages.get_bytes().data()), queue_memory::size / 8), 1);
  EXPECT_EQ(reader.skip_all(), 0U);
  EXPECT_TRUE(reader.poll());
}

// The transport chooses the kind of store by timing, so other tests may cover only one.
TEST(SharedMemoryWriter, BothKindsOfStoreCopyExactlyAtEveryAlignment) {
  using enum detail::shared_memory_writer::store_kind;
  const std::string pattern = make_long_pattern(17'000);
  for (const auto kind : {cached, non_temporal}) {
    detail::shared_memory_writer writer(kind);
    for (const std::size_t size : {0UZ, 511UZ, 512UZ, 513UZ, 16'384UZ, 16'447UZ}) {
      for (std::size_t offset = 0; offset < 64; ++offset) {
        std::string destination(size + 128, '?');
        const std::string expected = std::string(destination).replace(offset, size, pattern, 3, size);
        writer.copy_unfenced(std::as_writable_bytes(std::span(destination)).data() + offset,
                             std::as_bytes(std::span(pattern)).subspan(3, size));
        writer.fence();
        ASSERT_TRUE(destination == expected) << "size " << size << ", offset " << offset;
      }
    }
  }
}

class QueuedMessages : public testing::Test, public local_loop {};

TEST_F(QueuedMessages, StreamOfSingleBytesOverflowsTheQueueAndLosesNone) {
  auto [client, server] = make_pair<stream_listener, stream>();
  const std::string expected = make_long_pattern(queue_memory::size / 16 + 1000);
  std::size_t written_size = 0;
  const std::function<void(error_code, std::size_t)> write_next = [&](error_code ec, std::size_t size) {
    written_size += size;
    if (!ec && written_size < expected.size())
      client.async_write_some(asio::buffer(&expected[written_size], 1), write_next);
  };
  write_next({}, 0);
  run_until([&] { return client.stats().credit_stalls > 0; });
  std::string received(expected.size(), '\0');
  wait_for_result(asio::async_read(server, asio::buffer(received), as_pending));
  EXPECT_TRUE(received == expected);
  run_until([&] { return written_size == expected.size(); });
}

TEST_F(QueuedMessages, EndOfBurstWakesPeerThatSleepsInMidBurst) {
  local_loop receiver_loop;
  receiver_loop.fabric = weft::fabric(receiver_loop.context.get_executor(), {.busy_poll = 0us});
  const auto poll_receiver = [&] {
    receiver_loop.context.restart();
    receiver_loop.context.poll();  // Returns only when the engine sleeps.
  };
  channel_listener listener(receiver_loop.fabric, get_ephemeral_address());
  const auto accepted = listener.async_accept(as_pending);
  channel client(fabric);
  const auto connected = client.async_connect(listener.local_address(), as_pending);
  run_until([&] {
    poll_receiver();
    return connected.is_done() && accepted.is_done();
  });
  ASSERT_EQ(client.provider(), "shm");

  // The second message opens a batch, which hides the third.
  for (const std::string_view text : {"first", "second", "third"}) ASSERT_TRUE(client.try_send(asio::buffer(text)));
  EXPECT_EQ(receiver_loop.receive(accepted.value()), "first");
  EXPECT_EQ(receiver_loop.receive(accepted.value()), "second");
  const auto received = accepted.value().async_receive(as_pending);
  poll_receiver();
  ASSERT_FALSE(received.is_done());
  context.restart();
  context.poll();
  EXPECT_EQ(receiver_loop.wait_for_result(received).text(), "third");
}

TEST_F(QueuedMessages, MessagesOutliveTheSendersContext) {
  std::optional<local_loop> sender_loop(std::in_place);
  channel_listener listener(fabric, get_ephemeral_address());
  const auto accepted = listener.async_accept(as_pending);
  channel client(sender_loop->fabric);
  const auto connected = client.async_connect(listener.local_address(), as_pending);
  sender_loop->run_until([&] {
    context.restart();
    context.poll();
    return connected.is_done() && accepted.is_done();
  });
  ASSERT_EQ(client.provider(), "shm");
  sender_loop->send(client, "first");
  sender_loop->send(client, "second");
  client.close();
  sender_loop->run_to_completion();
  sender_loop.reset();
  EXPECT_EQ(receive(accepted.value()), "first");
  EXPECT_EQ(receive(accepted.value()), "second");
  EXPECT_THAT(get_receive_error(accepted.value()), Is(asio::error::eof));
}

TEST_F(QueuedMessages, WindowAboveTheQueueSizeUsesPacketsAndCountsTheirCopies) {
  auto [client, server] = make_channel_pair({.receive_window = 8 * queue_memory::max_window});
  const std::string short_message(100, 's');
  send(client, short_message);
  EXPECT_EQ(receive(server), short_message);
  EXPECT_EQ(client.stats().bytes_copied, 2 * short_message.size());
  EXPECT_EQ(server.stats().bytes_copied, 2 * short_message.size());
  const std::string message = make_long_pattern(4 * queue_memory::max_window);
  send(client, message);
  EXPECT_TRUE(receive(server) == message);
}

}  // namespace
}  // namespace weft::test
