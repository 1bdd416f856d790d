// Transfers from and to a file mapping whose file is truncated, before the call or in mid-transfer.

#include "support/channels.hpp"
#include "support/resources.hpp"
#include "support/truncatable_file.hpp"

namespace weft::test {
namespace {

/// A client that maps a file, and other memory of that client which the server can get.
class ChannelTruncatedFile : public testing::Test, public channel_loop {
 protected:
  static constexpr std::size_t file_size = std::size_t{8} << 20U;

  [[nodiscard]] pending<error_code, std::size_t> start_other_get() {
    return server.async_get(asio::buffer(other_copy), other_grant.ticket(), 0, as_pending);
  }

  void expect_other_get_succeeds(const pending<error_code, std::size_t>& get) {
    EXPECT_THAT(wait(get), Is(success));
    EXPECT_TRUE(other_copy == other_memory);
  }

  /// Expects that `sent` fails, and that `received` gets the next message instead.
  void expect_not_delivered(const pending<error_code, std::size_t>& sent,
                            const pending<error_code, std::size_t>& received) {
    EXPECT_THAT(wait(sent), Is(asio::error::fault));
    send(client, "next");
    ASSERT_EQ(wait_for_result(received), 4U);
    EXPECT_EQ(destination.substr(0, 4), "next");
  }

  truncatable_file file{file_size};
  std::string destination = std::string(file_size, '?');
  std::string other_memory = make_long_pattern(uses_verbs() ? large_message_size : 2 * file_size);
  std::string other_copy = std::string(other_memory.size(), '?');
  connected_pair<channel> channels = make_channel_pair();
  channel& client = channels.client;
  channel& server = channels.server;
  grant other_grant = client.expose(asio::buffer(other_memory), remote_access::read);
};

TEST_F(ChannelTruncatedFile, SendFailsAndDeliversNothing) {
  file.truncate_last_page();
  const auto received = server.async_receive(asio::buffer(destination), as_pending);
  const auto get = start_other_get();
  expect_not_delivered(client.async_send(file.get_buffer(), as_pending), received);
  expect_other_get_succeeds(get);
}

// Where memory needs registration, these accesses are copied through a slot once their key has arrived.
TEST_F(ChannelTruncatedFile, AccessOfOneSlotFails) {
  if (get_channel_provider().ends_with("ofi_rxm") && !client.limits().needs_registration && !is_zero_copy_disabled())
    GTEST_SKIP() << "ofi_rxm copies the ends of a transfer in user space";
  const asio::mutable_buffer memory = asio::buffer(file.get_buffer(), std::size_t{64} << 10U);
  const grant exported = server.expose(asio::buffer(destination, memory.size()), remote_access::read_write);
  const auto put = client.async_put(memory, exported.ticket(), 0, as_pending);
  const auto get = client.async_get(memory, exported.ticket(), 0, as_pending);
  file.resize_file(0);
  EXPECT_THAT(wait(put), Is(asio::error::fault));
  EXPECT_THAT(wait(get), Is(asio::error::fault));
  EXPECT_THAT(client.error_text(), testing::HasSubstr("beyond the end of the mapped file"));
}

/// The file is truncated after the call has checked the buffer.
class ChannelFileTruncatedInTransfer : public ChannelTruncatedFile {
 protected:
  void SetUp() override {
    if (!is_zero_copy_disabled() && (!get_channel_provider().starts_with("tcp") || client.limits().needs_registration))
      GTEST_SKIP() << "this transport pins the pages";
  }
};

TEST_F(ChannelFileTruncatedInTransfer, SendFailsAndOtherTransferSucceeds) {
  const auto received = server.async_receive(asio::buffer(destination), as_pending);
  const auto sent = client.async_send(file.get_buffer(), as_pending);
  const auto get = start_other_get();
  file.truncate_last_page();
  expect_not_delivered(sent, received);
  EXPECT_THAT(client.error_text(), testing::HasSubstr("beyond the end of the mapped file"));
  expect_other_get_succeeds(get);
}

// A message of this size is committed before it is read. No chunk succeeds, so the bulk rails fail consecutively.
TEST_F(ChannelFileTruncatedInTransfer, RepeatedShorterSendsFail) {
  for (int round = 0; round < 6; ++round) {
    SCOPED_TRACE(round);
    file.resize_file(file_size);
    const auto sent = client.async_send(asio::buffer(file.get_buffer(), large_message_size), as_pending);
    file.resize_file(0);
    expect_not_delivered(sent, server.async_receive(asio::buffer(destination), as_pending));
  }
}

TEST_F(ChannelFileTruncatedInTransfer, SendFromRegionFails) {
  const memory_region region(fabric, file.get_buffer());
  file.truncate_last_page();
  const auto received = server.async_receive(asio::buffer(destination), as_pending);
  expect_not_delivered(client.async_send(file.get_buffer(), as_pending), received);
}

TEST_F(ChannelFileTruncatedInTransfer, GetFailsAndOtherTransferSucceeds) {
  const grant exported = client.expose(file.get_buffer(), remote_access::read);
  const auto failing_get = server.async_get(asio::buffer(destination), exported.ticket(), 0, as_pending);
  const auto get = start_other_get();
  file.truncate_last_page();
  EXPECT_THAT(wait(failing_get), Is(asio::error::fault));
  expect_other_get_succeeds(get);
  EXPECT_EQ(destination.find_first_not_of(std::string_view("?\0", 2)), std::string::npos);

  file.resize_file(file_size);
  wait_for_result(server.async_get(asio::buffer(destination), exported.ticket(), 0, as_pending));
  EXPECT_EQ(destination.find_first_not_of('\0'), std::string::npos);
}

TEST_F(ChannelFileTruncatedInTransfer, PutFailsAndOtherTransferSucceeds) {
  const grant exported = server.expose(asio::buffer(destination), remote_access::write);
  const auto put = client.async_put(file.get_buffer(), exported.ticket(), 0, as_pending);
  const auto get = start_other_get();
  file.truncate_last_page();
  EXPECT_THAT(wait(put), Is(asio::error::fault));
  expect_other_get_succeeds(get);
  EXPECT_EQ(destination.find_first_not_of(std::string_view("?\0", 2)), std::string::npos);
}

// The fault is in the middle of one chunk, because ofi_rxm copies the ends of a chunk in user space.
TEST_F(ChannelFileTruncatedInTransfer, AccessFailsIfDestinationIsTruncated) {
  const asio::mutable_buffer chunk = asio::buffer(file.get_buffer(), std::size_t{128} << 10U);
  const grant exported = client.expose(chunk, remote_access::write);
  const auto get = client.async_get(chunk, other_grant.ticket(), 0, as_pending);
  file.resize_file(chunk.size() / 2);
  EXPECT_THAT(wait(get), Is(asio::error::fault));
  EXPECT_THAT(wait(server.async_put(asio::buffer(destination, chunk.size()), exported.ticket(), 0, as_pending)),
              Is(asio::error::fault));
  expect_other_get_succeeds(start_other_get());
}

TEST_F(ChannelFileTruncatedInTransfer, ShortAccessesFail) {
  if (uses_rdm_rails() && !is_zero_copy_disabled()) GTEST_SKIP() << "ofi_rxm copies short transfers in user space";
  const grant exported = client.expose(file.get_buffer(), remote_access::read_write);
  const asio::mutable_buffer bytes = asio::buffer(destination, 1000);
  wait_for_result(server.async_put(bytes, exported.ticket(), 0, as_pending));
  file.resize_file(0);
  EXPECT_THAT(wait(server.async_put(bytes, exported.ticket(), 0, as_pending)), Is(asio::error::fault));
  EXPECT_THAT(wait(server.async_get(bytes, exported.ticket(), 0, as_pending)), Is(asio::error::fault));
  EXPECT_THAT(server.error_text(), testing::HasSubstr("its file may have been truncated"));
  const std::vector<extent> extents{{.local = 0, .remote = 8192, .size = 8}, {.local = 8, .remote = 0, .size = 8}};
  EXPECT_THAT(wait(server.async_get(bytes, exported.ticket(), extents, as_pending)), Is(asio::error::fault));
  expect_other_get_succeeds(start_other_get());
}

TEST_F(ChannelFileTruncatedInTransfer, ReceiveFailsAndLeavesMessageQueued) {
  const std::string message = make_long_pattern(large_message_size);
  for (const bool has_bulk_rail : {true, false}) {
    auto ends = make_channel_pair();
    std::optional<descriptor_exhaustion> exhaustion;
    if (!has_bulk_rail) exhaustion.emplace(4);
    file.resize_file(file_size);
    const auto sent = ends.client.async_send(asio::buffer(message), as_pending);
    wait_for_result(ends.server.async_next_size(as_pending));
    const auto received = ends.server.async_receive(file.get_buffer(), as_pending);
    file.resize_file(large_message_size / 2 + 65'536);
    EXPECT_THAT(wait(received), Is(asio::error::fault));
    EXPECT_TRUE(receive(ends.server) == message);
    wait_for_result(sent);
  }
}

/// Transfers that weft copies on every transport.
class ChannelTruncatedFileCopy : public ChannelTruncatedFile {
 protected:
  descriptor_exhaustion exhaustion{4};  // So that no bulk rail is opened.
};

TEST_F(ChannelTruncatedFileCopy, SendsFailAndDeliverNothing) {
  for (const std::size_t size : {large_message_size, file_size}) {
    file.resize_file(file_size);
    const auto sent = client.async_send(asio::buffer(file.get_buffer(), size), as_pending);
    file.resize_file(size / 2);
    expect_not_delivered(sent, server.async_receive(asio::buffer(destination), as_pending));
    EXPECT_THAT(client.error_text(), testing::HasSubstr("beyond the end of the mapped file"));
  }
}

TEST_F(ChannelTruncatedFileCopy, SendThatWaitsForCreditFails) {
  const std::string filler(channel_options().receive_window, '.');
  send(client, filler);
  const auto sent = client.async_send(asio::buffer(file.get_buffer(), filler.size() / 2), as_pending);
  file.resize_file(0);
  EXPECT_TRUE(receive(server) == filler);
  expect_not_delivered(sent, server.async_receive(asio::buffer(destination), as_pending));
}

TEST_F(ChannelTruncatedFileCopy, AccessesToTruncatedPagesFail) {
  const asio::mutable_buffer memory = asio::buffer(file.get_buffer(), std::size_t{256} << 10U);
  const grant exported = client.expose(memory, remote_access::read_write);
  const raw_ticket raw = exported.ticket().raw();
  file.resize_file(memory.size() / 2);
  const asio::mutable_buffer bytes = asio::buffer(destination, memory.size());
  for (const ticket& target : {exported.ticket(), ticket::from_raw(raw.address, raw.key, memory.size())}) {
    EXPECT_THAT(wait(server.async_get(bytes, target, 0, as_pending)), Is(asio::error::fault));
    EXPECT_THAT(wait(server.async_put(bytes, target, 0, as_pending)), Is(asio::error::fault));
  }
  EXPECT_THAT(wait(server.async_fetch_add(exported.ticket(), memory.size() / 2, 1, as_pending)),
              Is(asio::error::fault));
  EXPECT_THAT(wait(server.async_fetch_add(exported.ticket(), memory.size() / 2 - 8, 1, as_pending)), Is(success));
}

TEST_F(ChannelTruncatedFileCopy, AccessesWithTruncatedLocalBufferFail) {
  const asio::mutable_buffer memory = asio::buffer(file.get_buffer(), large_message_size);
  const grant exported = server.expose(asio::buffer(destination, memory.size()), remote_access::read_write);
  const auto put = client.async_put(memory, exported.ticket(), 0, as_pending);
  const auto get = client.async_get(memory, exported.ticket(), 0, as_pending);
  file.resize_file(memory.size() / 2);
  EXPECT_THAT(wait(put), Is(asio::error::fault));
  EXPECT_THAT(wait(get), Is(asio::error::fault));
  EXPECT_THAT(client.error_text(), testing::HasSubstr("beyond the end of the mapped file"));
  expect_other_get_succeeds(start_other_get());
}

class MsgFileTruncatedInTransfer : public FabricTest {
 protected:
  // Exceeds the socket buffers, so that the initiating call cannot write the last page.
  static constexpr std::size_t file_size = std::size_t{16} << 20U;

  void SetUp() override {
    if (endpoints.client.limits().needs_registration) GTEST_SKIP() << "this provider pins the pages";
  }

  truncatable_file file{file_size};
  std::string destination = std::string(file_size, '?');
  const std::string later_message = std::string(large_message_size, 'x');
  connected_pair<msg_endpoint> endpoints = make_msg_pair();
};

TEST_F(MsgFileTruncatedInTransfer, SendFailsAndLaterMessageDoesNotCompleteIt) {
  const auto sent = endpoints.client.async_send(file.get_buffer(), as_pending);
  const auto later = endpoints.client.async_send(asio::buffer(later_message), as_pending);
  file.truncate_last_page();
  const auto received = endpoints.server.async_receive(asio::buffer(destination), as_pending);
  EXPECT_THAT(wait(sent), Is(asio::error::fault));
  EXPECT_THAT(wait(later), Is(asio::error::eof));
  EXPECT_THAT(wait(received), Is(asio::error::eof));
  EXPECT_EQ(destination.find('x'), std::string::npos);
}

TEST_F(MsgFileTruncatedInTransfer, PutFails) {
  const grant exported = endpoints.server.expose(asio::buffer(destination), remote_access::write);
  const auto put = endpoints.client.async_put(file.get_buffer(), exported.ticket(), 0, as_pending);
  file.truncate_last_page();
  EXPECT_THAT(wait(put), Is(asio::error::fault));
}

TEST_F(MsgFileTruncatedInTransfer, ShortPutToGrantEndsWithConnection) {
  const grant exported = endpoints.client.expose(file.get_buffer(), remote_access::write);
  file.resize_file(0);
  EXPECT_THAT(wait(endpoints.server.async_put(asio::buffer(destination, 1000), exported.ticket(), 0, as_pending)),
              Is(asio::error::eof));
}

TEST_F(MsgFileTruncatedInTransfer, ReceiveFails) {
  const auto received = endpoints.server.async_receive(file.get_buffer(), as_pending);
  file.resize_file(later_message.size() / 2);
  endpoints.client.async_send(asio::buffer(later_message), as_pending);
  EXPECT_THAT(wait(received), Is(asio::error::fault));
}

// The target's provider reports no completion for a read response.
TEST_F(MsgFileTruncatedInTransfer, GetEndsWithConnection) {
  const grant exported = endpoints.client.expose(file.get_buffer(), remote_access::read);
  file.truncate_last_page();
  EXPECT_THAT(wait(endpoints.server.async_get(asio::buffer(destination), exported.ticket(), 0, as_pending)),
              Is(asio::error::eof));
}

}  // namespace
}  // namespace weft::test
