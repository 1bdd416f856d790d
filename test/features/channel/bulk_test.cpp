// The bulk rail: revoking grants and cancelling transfers without the peer's cooperation.

#include <linux/kcmp.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <boost/asio/read.hpp>
#include <boost/asio/write.hpp>
#include <cstdint>
#include <filesystem>

#include "support/channels.hpp"
#include "support/resources.hpp"

namespace weft::test {
namespace {

using asio::error::access_denied;
using asio::error::operation_aborted;
using asio::error::timed_out;
using testing::HasSubstr;

/// Counts duplicates of a descriptor once: the loop duplicates a queue's descriptor only when it first waits on it.
std::size_t count_open_files() {
  const pid_t self = ::getpid();
  std::vector<int> distinct;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int fd = std::stoi(entry.path().filename().string());
    const auto is_same_file = [&](int other) { return ::syscall(SYS_kcmp, self, self, KCMP_FILE, fd, other) == 0; };
    if (std::ranges::none_of(distinct, is_same_file)) distinct.push_back(fd);
  }
  return distinct.size();
}

/// Each side has its own event loop, so a test stops a peer by not running its loop.
class ChannelBulk : public testing::Test {
 protected:
  ChannelBulk() : server(connect_channel(client)) {}

  /// Returns the accepted end.
  template <class Connection>
  Connection connect_and_accept(Connection& connecting_client, auto& acceptor) {
    const auto accepted = acceptor.async_accept(as_pending);
    wait_for_result(connecting_client.async_connect(acceptor.local_address(), as_pending));
    return wait_for_result(accepted);
  }

  channel connect_channel(channel& connecting_client) { return connect_and_accept(connecting_client, listener); }

  void run_both_until(const std::function<bool()>& condition) {
    const auto deadline = std::chrono::steady_clock::now() + process::default_timeout;
    while (!condition()) {
      if (std::chrono::steady_clock::now() > deadline)
        throw std::runtime_error("run_both_until: the condition is still false after the timeout");
      for (channel_loop* side : {&client_loop, &server_loop}) {
        side->context.restart();
        const auto work = asio::make_work_guard(side->context);
        side->context.poll_one();
      }
    }
  }

  template <class... Values>
  error_code wait(const pending<error_code, Values...>& operation) {
    run_both_until([&] { return operation.is_done(); });
    return operation.error();
  }

  template <class... Values>
  std::tuple_element_t<0, std::tuple<Values..., void>> wait_for_result(
      const pending<error_code, Values...>& operation) {
    wait(operation);
    return client_loop.wait_for_result(operation);
  }

  std::string send_and_receive(channel& from, channel& to, std::string_view bytes) {
    const auto sent = from.async_send(asio::buffer(bytes), as_pending);
    std::string received_data(wait_for_result(to.async_receive(as_pending)).text());
    wait_for_result(sent);
    return received_data;
  }

  void expect_usable() {
    EXPECT_EQ(send_and_receive(client, server, "there"), "there");
    const std::string bytes = make_long_pattern(large_message_size);
    EXPECT_TRUE(send_and_receive(server, client, bytes) == bytes);
  }

  /// Exposes the server's memory, and accesses it twice so that the client caches the key.
  grant export_memory() {
    grant exported = server.expose(asio::buffer(memory), remote_access::read_write);
    for (int count = 0; count < 2; ++count)
      wait_for_result(client.async_put(asio::buffer(".", 1), exported.ticket(), 0, as_pending));
    return exported;
  }

  void expect_no_write_after(const std::function<void(grant&)>& end_grant) {
    grant exported = export_memory();
    const std::string data(memory.size(), 'x');
    const auto put = client.async_put(asio::buffer(data), exported.ticket(), 0, as_pending);
    run_both_until([&] { return memory[100'000] == 'x'; });
    end_grant(exported);
    ASSERT_EQ(memory.back(), '.') << "the put completed before the grant ended";
    std::ranges::fill(memory, '.');
    EXPECT_THAT(wait(put), Is(access_denied));
    expect_usable();
    EXPECT_EQ(memory.find('x'), std::string::npos);
  }

  /// Cancels puts and gets while the server is stopped. The first cancellation closes the bulk rail, if there is one.
  void expect_cancellation_is_isolated(const ticket& target) {
    const std::size_t size = large_message_size;
    const std::string data = make_long_pattern(size);
    std::string scratch(size, '?');
    for (const bool is_put : {true, false, true}) {
      std::fill_n(memory.begin(), size, '.');
      const auto cancelled = is_put ? client.async_put(asio::buffer(scratch), target, size, as_pending)
                                    : client.async_get(asio::buffer(scratch), target, size, as_pending);
      const auto other = client.async_put(asio::buffer(data), target, 0, as_pending);
      cancelled.cancel();
      EXPECT_THAT(client_loop.wait(cancelled), Is(operation_aborted));
      std::ranges::fill(scratch, '!');
      EXPECT_EQ(wait_for_result(other), size);
      EXPECT_TRUE(memory.starts_with(data));
      expect_usable();
      EXPECT_EQ(scratch.find_first_not_of('!'), std::string::npos);
      EXPECT_EQ(memory.find('!', size), std::string::npos);
      std::ranges::fill(scratch, '?');
    }
  }

  channel_loop client_loop;
  channel_loop server_loop;
  std::string memory = std::string(uses_verbs() ? 4 << 20 : 32 << 20, '.');
  channel_listener listener{server_loop.fabric, channel_loop::get_ephemeral_address()};
  channel client{client_loop.fabric};
  channel server;
};

TEST_F(ChannelBulk, NoWriteAfterGrantIsDropped) {
  expect_no_write_after([](grant& exported) { exported = {}; });
}

TEST_F(ChannelBulk, RevokeEndsByDeadlineWhilePeerIsStopped) {
  expect_no_write_after([&](grant& exported) {
    EXPECT_THAT(server_loop.wait(exported.async_revoke(with_timeout(50ms, as_pending))), Is(timed_out));
  });
}

TEST_F(ChannelBulk, RevokeWithoutDeadlineSucceedsWhilePeerIsStopped) {
  expect_no_write_after([&](grant& exported) { server_loop.wait_for_result(exported.async_revoke(as_pending)); });
}

TEST_F(ChannelBulk, OtherTransfersContinueWhenGrantIsDropped) {
  constexpr std::size_t count = 32;
  const std::size_t size = memory.size() / count;
  const std::string data = make_long_pattern(memory.size());
  std::vector<grant> grants;
  std::vector<pending<error_code, std::size_t>> puts;
  for (std::size_t index = 0; index < count; ++index) {
    const grant& exported =
        grants.emplace_back(server.expose(asio::buffer(&memory[index * size], size), remote_access::write));
    puts.push_back(client.async_put(asio::buffer(&data[index * size], size), exported.ticket(), 0, as_pending));
  }
  std::string other = "........";
  grant dropped = server.expose(asio::buffer(other), remote_access::write);
  for (int round = 0; round < 2; ++round)
    wait_for_result(client.async_put(asio::buffer(".", 1), dropped.ticket(), 0, as_pending));
  const auto repeated_put = client.async_put(asio::buffer(&data[0], size), grants[0].ticket(), 0, as_pending);
  dropped = {};

  for (const auto& put : puts) EXPECT_EQ(wait_for_result(put), size);
  EXPECT_EQ(wait_for_result(repeated_put), size);
  EXPECT_TRUE(memory == data);
  EXPECT_EQ(client.rails().at(0).losses, 0U);
}

TEST_F(ChannelBulk, DroppedGrantDoesNotAffectOtherChannelThatUsedIt) {
  for (const int gets : {1, 3}) {
    channel issuing_client(client_loop.fabric);
    channel issuer = connect_channel(issuing_client);
    grant exported = issuer.expose(asio::buffer(memory), remote_access::read);
    char byte = 0;
    for (int count = 0; count < gets; ++count)
      wait_for_result(client.async_get(asio::buffer(&byte, 1), exported.ticket(), 0, as_pending));
    issuer.close();
    exported = {};
    expect_usable();
  }
}

TEST_F(ChannelBulk, OldGrantDoesNotAffectNextConnection) {
  grant old_grant = client.expose(asio::buffer(memory), remote_access::read);
  char byte = 0;
  for (int count = 0; count < 2; ++count)
    wait_for_result(server.async_get(asio::buffer(&byte, 1), old_grant.ticket(), 0, as_pending));
  server.close();
  EXPECT_THAT(wait(client.async_receive(as_pending)), Is(asio::error::eof));
  server = connect_channel(client);
  old_grant = {};
  expect_usable();
}

TEST_F(ChannelBulk, CancelledPutNeverOverwritesLaterPut) {
  const grant exported = export_memory();
  const std::string first(memory.size(), '1');
  const std::string second(memory.size(), '2');
  const auto cancelled = client.async_put(asio::buffer(first), exported.ticket(), 0, as_pending);
  cancelled.cancel();
  EXPECT_THAT(client_loop.wait(cancelled), Is(operation_aborted));
  wait_for_result(client.async_put(asio::buffer(second), exported.ticket(), 0, as_pending));
  expect_usable();
  EXPECT_TRUE(memory == second);
}

// Stops the peer after each number of steps in turn, then cancels the send or the receive.
TEST_F(ChannelBulk, LargeMessageDeliveryMatchesSendResultWheneverPeerStops) {
  const std::string bytes = make_long_pattern(channel_options().receive_window + 1);
  std::string receive_buffer(bytes.size(), '?');
  for (const bool cancels_send : {true, false}) {
    bool completed_before_cancel = false;
    for (int steps = 0; !completed_before_cancel; steps += 1 + steps / 2) {
      ASSERT_TRUE(send_and_receive(client, server, bytes) == bytes);
      auto received = server.async_receive(asio::buffer(receive_buffer), as_pending);
      const auto sent = client.async_send(asio::buffer(bytes), as_pending);
      int remaining_steps = steps;
      run_both_until([&] { return remaining_steps-- == 0 || received.is_done(); });
      completed_before_cancel = received.is_done();

      if (cancels_send) {
        sent.cancel();
        client_loop.wait(sent);
      } else if (received.cancel(); server_loop.wait(received) == operation_aborted) {
        std::ranges::fill(receive_buffer, '?');
        received = server.async_receive(asio::buffer(receive_buffer), as_pending);
      }
      const bool is_delivered = wait(sent) == success;
      if (!is_delivered) wait_for_result(client.async_send(asio::buffer("instead", 7), as_pending));
      ASSERT_TRUE(receive_buffer.compare(0, wait_for_result(received), is_delivered ? bytes : "instead") == 0) << steps;
    }
  }
}

/// Messages that a main rail on tcp sends from the caller's buffer.
class ChannelDirectSend : public ChannelBulk {
 protected:
  void SetUp() override {
    if (get_channel_provider() != "tcp" || is_zero_copy_disabled() || client.limits().needs_registration)
      GTEST_SKIP() << "the main rail of this transport is not a socket";
  }
};

TEST_F(ChannelDirectSend, NeedsNoSenderCopyAndNoBulkRail) {
  const std::size_t descriptors = count_open_files();
  for (const std::size_t size : {700UZ << 10U, 4UZ << 20U, 300UZ << 10U}) {
    const std::string bytes = make_long_pattern(size);
    const std::uint64_t before = client.stats().bytes_zero_copy;
    for (int count = 0; count < 3; ++count) EXPECT_TRUE(send_and_receive(client, server, bytes) == bytes);
    EXPECT_GT(client.stats().bytes_zero_copy, before) << size;
  }
  EXPECT_EQ(client.stats().bytes_zero_copy + client.stats().bytes_copied, client.stats().bytes_sent);
  EXPECT_EQ(count_open_files(), descriptors);
}

// The first buffer is in the executable's mapping, as are the constant parts of an HTTP header.
TEST_F(ChannelDirectSend, LongStreamWriteNeedsNoSenderCopyAndNoBulkRail) {
  stream_listener acceptor(server_loop.fabric, channel_loop::get_ephemeral_address());
  stream writer(client_loop.fabric);
  stream reader = connect_and_accept(writer, acceptor);
  const std::size_t descriptors = count_open_files();
  constexpr std::string_view header = "header";
  const std::string body = make_long_pattern(2 * large_message_size);
  const std::array buffers{asio::buffer(header), asio::buffer(body)};
  const std::size_t first_size = wait_for_result(writer.async_write_some(buffers, as_pending));
  ASSERT_EQ(first_size, channel_options().receive_window / 2);

  const auto transfer_unlimited = [](error_code ec, std::size_t /*size*/) { return ec ? 0 : SIZE_MAX; };
  const auto written =
      asio::async_write(writer, asio::buffer(body) + (first_size - header.size()), transfer_unlimited, as_pending);
  std::string received(header.size() + body.size(), '?');
  wait_for_result(asio::async_read(reader, asio::buffer(received), as_pending));
  wait_for_result(written);
  EXPECT_TRUE(received == std::string(header) + body);
  EXPECT_GT(writer.stats().bytes_zero_copy, 0U);
  EXPECT_EQ(count_open_files(), descriptors);
}

// The server stops after its claim, so the socket fills and accepts only part of a packet.
TEST_F(ChannelDirectSend, BufferIsReleasedWhileSocketIsFull) {
  const std::string expected = make_long_pattern(4 << 20);
  std::string bytes = expected;
  const auto received = server.async_receive(asio::buffer(memory), as_pending);
  const auto sent = client.async_send(asio::buffer(bytes), as_pending);
  run_both_until([&] { return memory.starts_with(expected.substr(0, 64)); });
  client_loop.run_for(20ms);
  sent.cancel();
  const bool is_delivered = client_loop.wait(sent) == success;
  std::ranges::fill(bytes, '!');
  if (!is_delivered) wait_for_result(client.async_send(asio::buffer("instead", 7), as_pending));
  EXPECT_TRUE(memory.compare(0, wait_for_result(received), is_delivered ? expected : "instead") == 0);
  EXPECT_EQ(memory.find(std::string(64, '!')), std::string::npos);
}

// The handler has no cancellation slot.
TEST_F(ChannelBulk, CancelEndsLargeSendToStoppedPeer) {
  const std::string bytes = make_long_pattern(large_message_size);
  for (const bool has_listener : {true, false}) {
    ASSERT_TRUE(send_and_receive(client, server, bytes) == bytes);
    std::optional<error_code> result;
    client.async_send(asio::buffer(bytes), [&](error_code ec, std::size_t /*size*/) { result = ec; });
    if (has_listener) listener.close();
    client.cancel();
    client_loop.run_until([&] { return result.has_value(); });
    EXPECT_THAT(*result, Is(operation_aborted));
    expect_usable();
  }
}

TEST_F(ChannelBulk, CancelEndsLargeStreamWriteToStoppedPeer) {
  stream_listener acceptor(server_loop.fabric, channel_loop::get_ephemeral_address());
  stream writer(client_loop.fabric);
  stream reader = connect_and_accept(writer, acceptor);
  const std::string bytes = make_long_pattern(large_message_size);
  std::string received(bytes.size(), '?');
  const auto transfer_bytes = [&] {
    const auto written = asio::async_write(writer, asio::buffer(bytes), as_pending);
    wait_for_result(asio::async_read(reader, asio::buffer(received), as_pending));
    wait_for_result(written);
  };
  transfer_bytes();

  std::optional<error_code> result;
  std::size_t written_size = 0;
  asio::async_write(writer, asio::buffer(bytes), [&](error_code ec, std::size_t size) {
    result = ec;
    written_size = size;
  });
  client_loop.context.restart();
  client_loop.context.poll();
  writer.cancel();
  client_loop.run_until([&] { return result.has_value(); });
  EXPECT_THAT(*result, Is(operation_aborted));
  wait_for_result(asio::async_read(reader, asio::buffer(received, written_size), as_pending));
  transfer_bytes();
  EXPECT_TRUE(received == bytes);
}

TEST_F(ChannelBulk, NoWriteAfterGrantIsDroppedWithoutBulkRail) {
  const descriptor_exhaustion exhaustion(4);
  expect_no_write_after([](grant& exported) { exported = {}; });
}

TEST_F(ChannelBulk, CancellationFailsNoOtherTransferAfterListenerCloses) {
  const grant exported = export_memory();
  listener.close();
  expect_cancellation_is_isolated(exported.ticket());
}

TEST_F(ChannelBulk, BulkRailsOpenAfterListenerCloses) {
  SKIP_WITHOUT_ZERO_COPY();
  channel other_client(client_loop.fabric);
  channel other_server = connect_channel(other_client);
  const address listen_address = listener.local_address();
  listener.close();
  // The client requests one rail, and the server offers the other.
  std::string copy(large_message_size, '?');
  const grant at_server = server.expose(asio::buffer(memory, copy.size()), remote_access::read);
  const grant at_client = other_client.expose(asio::buffer(memory, copy.size()), remote_access::read);
  const auto get = client.async_get(asio::buffer(copy), at_server.ticket(), 0, as_pending);
  wait_for_result(other_server.async_get(asio::buffer(copy), at_client.ticket(), 0, as_pending));
  wait_for_result(get);
  EXPECT_EQ(client.stats().bytes_zero_copy, copy.size());
  EXPECT_EQ(other_server.stats().bytes_zero_copy, copy.size());

  channel late_client(client_loop.fabric);
  EXPECT_THAT(wait(late_client.async_connect(listen_address, as_pending)), Is(asio::error::connection_refused));
  EXPECT_NO_THROW(channel_listener(server_loop.fabric, listen_address));
}

TEST_F(ChannelBulk, BulkRailOpensIfListenerClosesAfterInvitation) {
  SKIP_WITHOUT_ZERO_COPY();
  std::string copy(large_message_size, '?');
  const grant exported = client.expose(asio::buffer(memory, copy.size()), remote_access::read);
  const auto get = server.async_get(asio::buffer(copy), exported.ticket(), 0, as_pending);
  listener.close();
  wait_for_result(get);
  EXPECT_EQ(server.stats().bytes_zero_copy, copy.size());
}

TEST_F(ChannelBulk, TemporaryListenerLeaksNothing) {
  listener.close();
  std::ignore = export_memory();
  expect_usable();
  std::ignore = export_memory();
  const std::size_t descriptors = count_open_files();
  for (int round = 0; round < 3; ++round) {
    expect_usable();
    std::ignore = export_memory();
  }
  EXPECT_EQ(count_open_files(), descriptors);
}

TEST_F(ChannelBulk, CancellationFailsNoOtherTransferWhenDescriptorsAreLow) {
  const grant exported = export_memory();
  const descriptor_exhaustion exhaustion(4);
  expect_cancellation_is_isolated(exported.ticket());
}

TEST_F(ChannelBulk, CancellationFailsNoOtherTransferWithRawTicket) {
  const grant exported = export_memory();
  const raw_ticket raw = exported.ticket().raw();
  expect_cancellation_is_isolated(ticket::from_raw(raw.address, raw.key, raw.size));
}

TEST_F(ChannelBulk, BulkRailIsNotOpenedWhenDescriptorsAreLow) {
  const std::size_t before = count_open_files();
  {
    const descriptor_exhaustion exhaustion(4);
    expect_usable();
  }
  EXPECT_EQ(count_open_files(), before);
}

TEST_F(ChannelBulk, GrantDropDeniesRawTicketAndKeepsChannelOpen) {
  grant exported = server.expose(asio::buffer(memory), remote_access::write);
  const raw_ticket raw = exported.ticket().raw();
  const ticket raw_target = ticket::from_raw(raw.address, raw.key, raw.size);
  wait_for_result(client.async_put(asio::buffer("x", 1), raw_target, 1, as_pending));
  exported = {};
  EXPECT_THAT(wait(client.async_put(asio::buffer("y", 1), raw_target, 1, as_pending)), Is(access_denied));
  EXPECT_TRUE(memory.starts_with(".x."));
  expect_usable();
}

TEST_F(ChannelBulk, BulkRailIsNotCountedAsConnectionAndLeaksNothing) {
  const auto use_and_drop = [&] {
    std::ignore = export_memory();
    expect_usable();
  };
  use_and_drop();
  const std::size_t descriptors = count_open_files();
  for (int round = 0; round < 5; ++round) use_and_drop();
  EXPECT_EQ(count_open_files(), descriptors);
  EXPECT_EQ(listener.stats().requests, 1U);
  EXPECT_EQ(client.rails().size(), 1U);
  std::uint64_t connections = 0;
  for (const port_stats& port : server_loop.fabric.stats().ports) connections += port.connections;
  EXPECT_EQ(connections, 1U);
}

TEST_F(ChannelBulk, MessageAfterFenceFollowsAllPuts) {
  const grant exported = export_memory();
  const std::string data = make_long_pattern(memory.size());
  const std::size_t chunk_size = data.size() / 4;
  for (std::size_t offset = 0; offset < data.size(); offset += chunk_size) {
    client.async_put(asio::buffer(&data[offset], chunk_size), exported.ticket(), offset, asio::detached);
  }
  const auto cancelled = client.async_fence(as_pending);
  const auto fence = client.async_fence(as_pending);
  cancelled.cancel(asio::cancellation_type::total);
  EXPECT_THAT(wait(cancelled), Is(operation_aborted));
  wait_for_result(fence);
  send_and_receive(client, server, "done");
  EXPECT_TRUE(memory == data);
  wait_for_result(client.async_fence(as_pending));
  client.close();
  EXPECT_THAT(wait(client.async_fence(as_pending)), Is(asio::error::bad_descriptor));
}

}  // namespace
}  // namespace weft::test
