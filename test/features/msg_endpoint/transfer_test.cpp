// Messages: their sizes, buffers and order, and many at once.

#include <sys/mman.h>

#include <array>
#include <deque>
#include <list>
#include <numeric>

#include "support/fixture.hpp"
#include "support/resources.hpp"

namespace weft::test {
namespace {

using transfer = pending<error_code, std::size_t>;

class Transfer : public FabricTest {
 protected:
  /// Splits `memory` into `segment_count` buffers of unequal size, some of them empty.
  static std::vector<asio::mutable_buffer> split_buffer(std::string& memory, std::size_t segment_count) {
    std::vector<asio::mutable_buffer> parts;
    std::size_t from = 0;
    for (std::size_t i = 1; i <= segment_count; ++i) {
      const std::size_t to =
          i % 5 == 2 && i < segment_count ? from : memory.size() * i * i / (segment_count * segment_count);
      parts.emplace_back(memory.data() + from, to - from);
      from = to;
    }
    return parts;
  }

  connected_pair<msg_endpoint> connection = make_msg_pair();
  msg_endpoint& client = connection.client;
  msg_endpoint& server = connection.server;
};

TEST_F(Transfer, TransfersPlainMemoryOfEverySize) {
  std::vector<std::size_t> sizes{0, 5 << 20};
  for (std::size_t size = 2; size <= 1 << 18; size *= 2) sizes.insert(sizes.end(), {size - 1, size, size + 1});
  for (const std::size_t size : sizes) {
    const std::string message = make_pattern(size, static_cast<std::uint32_t>(size));
    ASSERT_TRUE(send_and_receive(client, server, message) == message) << size << " bytes";
  }
  const std::size_t total = std::reduce(sizes.begin(), sizes.end());
  EXPECT_EQ(client.stats().messages_sent, sizes.size());
  EXPECT_EQ(client.stats().bytes_sent, total);
  EXPECT_EQ(server.stats().messages_received, sizes.size());
  EXPECT_EQ(server.stats().bytes_received, total);
}

TEST_F(Transfer, GathersAndScattersAnyNumberOfBuffers) {
  for (const std::size_t size : {40UL, 3000UL, 300'000UL}) {
    for (const auto& [gathered, scattered] : {std::pair{3UL, 1UL}, {1, 4}, {5, 6}, {100, 37}}) {
      std::string message = make_pattern(size, static_cast<std::uint32_t>(gathered));
      std::string target(size + 10, '-');
      const auto segments = split_buffer(message, gathered);
      // The buffer sequences are temporaries: only the memory must outlive the operation.
      const auto received = server.async_receive(split_buffer(target, scattered), as_pending);
      const auto sent = client.async_send(std::list<asio::const_buffer>(segments.begin(), segments.end()), as_pending);
      EXPECT_EQ(wait_for_result(sent), size);
      EXPECT_EQ(wait_for_result(received), size);
      EXPECT_TRUE(target == message + "----------") << size << " bytes from " << gathered << " to " << scattered;
    }
  }
}

TEST_F(Transfer, EmptySequenceIsEmptyMessage) {
  const auto received = server.async_receive(std::vector<asio::mutable_buffer>(), as_pending);
  EXPECT_EQ(wait_for_result(client.async_send(std::vector<asio::const_buffer>(), as_pending)), 0);
  EXPECT_EQ(wait_for_result(received), 0);
  EXPECT_EQ(send_and_receive(client, server, "next"), "next");
}

TEST_F(Transfer, SendsReadOnlyMemory) {
  constexpr std::size_t size = 1 << 20;
  void* memory = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const std::string content = make_pattern(size);
  content.copy(static_cast<char*>(memory), size);
  ASSERT_EQ(::mprotect(memory, size, PROT_READ), 0);
  for (const std::size_t part : {10UL, 5000UL, size}) {
    EXPECT_TRUE(send_and_receive(client, server, {static_cast<char*>(memory), part}) == content.substr(0, part));
  }
  ::munmap(memory, size);
}

TEST_F(Transfer, SendBufferMayBeOverwrittenInHandler) {
  for (const std::size_t size : {10UL, 5000UL, 1UL << 20}) {
    std::string message = make_pattern(size);
    std::string target(size, '\0');
    client.async_send(asio::buffer(message), [&](error_code /*ec*/, std::size_t /*size*/) { message.assign(size, 0); });
    run_for(5ms);
    server.async_receive(asio::buffer(target), asio::detached);
    run_to_completion();
    EXPECT_TRUE(target == make_pattern(size)) << size << " bytes";
  }
}

TEST_F(Transfer, ThousandsOutstandingMatchAndCompleteInOrder) {
  constexpr std::uint32_t count = 1500;
  auto message = [](std::uint32_t i) { return make_pattern(i % 250 == 7 ? 100'000 : i % 400, i); };
  std::deque<std::string> memory;
  std::uint32_t sent = 0;
  std::uint32_t received = 0;
  for (std::uint32_t i = 0; i < count; ++i) {
    client.async_send(asio::buffer(memory.emplace_back(message(i))), [&, i](error_code ec, std::size_t /*size*/) {
      if (!ec && sent == i) ++sent;
    });
  }
  for (std::uint32_t i = 0; i < count; ++i) {
    std::string& target = memory.emplace_back(message(i).size(), '\0');
    server.async_receive(asio::buffer(target), [&, i](error_code ec, std::size_t size) {
      if (!ec && received == i && size == target.size() && target == message(i)) ++received;
    });
  }
  run_to_completion();
  EXPECT_EQ(sent, count);
  EXPECT_EQ(received, count);
}

TEST_F(Transfer, BlockedPeerDoesNotDelayOthers) {
  const std::string bulk(1 << 20, 'b');
  std::array<char, 2000> receive_buffer{};
  std::vector<transfer> blocked;
  for (int i = 0; i < 2000; ++i) {
    blocked.push_back(client.async_send(asio::buffer(bulk, i % 100 == 99 ? bulk.size() : 2000), as_pending));
    client.async_receive(asio::buffer(receive_buffer), asio::detached);
  }
  auto [local, remote] = make_msg_pair();
  for (const std::size_t size : {10UL, 2000UL, bulk.size()})
    EXPECT_EQ(send_and_receive(local, remote, bulk.substr(0, size)).size(), size);
  EXPECT_FALSE(blocked.back().is_done());
  client.close();
}

TEST_F(Transfer, MessageLongerThanReceiveBufferFailsOnlyItsConnection) {
  for (const std::size_t size : {0UL, 8UL, 5000UL, 300'000UL}) {
    auto [local, remote] = make_msg_pair();
    const std::string message = make_pattern(size + 1);
    std::string target(size + 8, '-');
    std::array<char, 8> receive_buffer{};
    const auto undersized_receive = remote.async_receive(asio::buffer(target, size), as_pending);
    const auto next_receive = remote.async_receive(asio::buffer(receive_buffer), as_pending);
    const auto sender_receive = local.async_receive(asio::buffer(receive_buffer), as_pending);
    local.async_send(asio::buffer(message), asio::detached);
    EXPECT_THAT(wait(undersized_receive), Is(asio::error::message_size)) << size << " bytes";
    EXPECT_EQ(target.substr(size), "--------");
    EXPECT_NE(wait(next_receive), success);
    EXPECT_THAT(wait(sender_receive), Is(asio::error::eof));
    EXPECT_FALSE(remote.is_open());
  }
  EXPECT_EQ(send_and_receive(client, server, "unaffected"), "unaffected");
}

TEST_F(Transfer, MessageAboveLimitIsRejectedBeforeSending) {
  const std::size_t limit = client.limits().max_message_size;
  if (limit > 1UL << 40) GTEST_SKIP() << "max_message_size " << limit << " is too large to exceed in a test";
  const std::string segment(1 << 20, 'p');
  const std::vector<asio::const_buffer> segments(limit / segment.size() + 1, asio::buffer(segment));
  EXPECT_THAT(wait(client.async_send(segments, as_pending)), Is(asio::error::message_size));
  EXPECT_EQ(send_and_receive(client, server, "next"), "next");
}

TEST_F(Transfer, ReceiveBufferMayExceedMaxMessageSize) {
  std::string target(20 << 20, '\0');
  const auto received = server.async_receive(asio::buffer(target), as_pending);
  wait_for_result(client.async_send(asio::buffer("small", 5), as_pending));
  EXPECT_EQ(wait_for_result(received), 5);
}

TEST_F(Transfer, ThreeHundredBusyConnectionsShareOnePort) {
  constexpr std::size_t connections = 300;
  constexpr std::size_t depth = 8;
  if (!raise_descriptor_limit(3 * connections)) GTEST_SKIP() << "the hard RLIMIT_NOFILE is below " << 3 * connections;
  msg_listener listener(fabric, get_ephemeral_address());
  std::deque<msg_endpoint> endpoints;
  for (std::size_t i = 0; i < connections; ++i) {
    msg_endpoint& local = endpoints.emplace_back(fabric);
    endpoints.push_back(connect(local, listener));
  }

  // Everything is posted before any completion is read: many times what a CQ of the default size holds.
  std::vector<std::size_t> out(endpoints.size() * depth);
  std::vector<std::size_t> in(out.size());
  std::iota(out.begin(), out.end(), 0);
  std::size_t succeeded = 0;
  auto count = [&](error_code ec, std::size_t /*size*/) { succeeded += ec ? 0 : 1; };
  for (std::size_t i = 0; i < out.size(); ++i) {
    endpoints[(i / depth) ^ 1].async_receive(asio::buffer(&in[i], sizeof in[i]), count);
  }
  for (std::size_t i = 0; i < out.size(); ++i)
    endpoints[i / depth].async_send(asio::buffer(&out[i], sizeof out[i]), count);
  run_to_completion();
  EXPECT_EQ(succeeded, 2 * out.size());
  EXPECT_TRUE(in == out);
}

}  // namespace
}  // namespace weft::test
