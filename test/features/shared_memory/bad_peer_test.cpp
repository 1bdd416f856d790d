// Peers that violate the shared-memory protocol, and unknown processes in its handshake.

#include <poll.h>
#include <sys/socket.h>

#include "channel/protocol/hello.hpp"
#include "features/shared_memory/local_loop.hpp"
#include "transport/shm/handshake.hpp"

namespace weft::test {
namespace {

namespace shm = detail::shm;
using detail::protocol::hello;
using unix_socket = asio::local::stream_protocol;

class InvalidSharedMemoryPeer : public testing::Test, public local_loop {
 protected:
  static unix_socket::endpoint make_socket_endpoint(std::uint64_t channel) {
    return {std::string(1, '\0') + "weft-channel-" + std::to_string(channel)};
  }

  /// Calls `corrupt` on the memory of a new channel, whose client has sent nothing, and expects only
  /// that channel's server to fail with `reason`.
  void expect_isolated_failure(const std::function<void(shm::layout)>& corrupt, const char* reason) {
    auto [client, server] = make_channel_pair({.peer_timeout = 0s});
    const shm::layout memory(get_link_mappings().front().start);
    auto [local, remote] = make_channel_pair();
    corrupt(memory);
    send(server, "wake up");
    EXPECT_THAT(get_receive_error(server), Is(error::malformed_frame));
    EXPECT_THAT(server.error_text(), testing::HasSubstr(reason));
    EXPECT_EQ(server.stats().errors, 1U);
    EXPECT_EQ(send_and_receive(local, remote, "unaffected"), "unaffected");
  }

  static void write(shm::layout memory, shm::ring_kind kind, const auto& record) {
    shm::ring_writer(memory.get_ring(shm::side::client, kind)).write(std::as_bytes(std::span(&record, 1)));
  }
};

TEST_F(InvalidSharedMemoryPeer, OversizedRecordFailsOnlyItsChannel) {
  expect_isolated_failure(
      [](shm::layout memory) {
        const auto ring = memory.get_ring(shm::side::client, shm::ring_kind::packets);
        ring.get_header(0) = std::uint64_t{shm::ring_memory::get_stamp(0)} << 32U | 0xffff'ffffU;
      },
      "too long");
}

TEST_F(InvalidSharedMemoryPeer, OversizedMessageFailsOnlyItsChannel) {
  expect_isolated_failure(
      [](shm::layout memory) {
        detail::queue_memory::get_word(memory.get_queue(shm::side::client).blocks) = 0xffff'ffffU;
      },
      "too long");
}

TEST_F(InvalidSharedMemoryPeer, RequestWithWrongSizeFailsOnlyItsChannel) {
  // A put of one segment of 100 bytes, without its data.
  using detail::copy_access;
  std::array<std::byte, copy_access::max_header_size + copy_access::entry_size> request{};
  detail::byte_writer(request.data())(copy_access::message_type::put, detail::rail_number::main, std::uint64_t{0},
                                      std::uint16_t{1}, std::uint64_t{0}, std::uint32_t{100});
  expect_isolated_failure([&](shm::layout memory) { write(memory, shm::ring_kind::requests, request); }, "wrong size");
}

TEST_F(InvalidSharedMemoryPeer, UnsolicitedReplyFailsOnlyItsChannel) {
  const std::pair reply(detail::copy_access::message_type::reply, detail::copy_access::result::ok);
  expect_isolated_failure([&](shm::layout memory) { write(memory, shm::ring_kind::replies, reply); }, "no request");
}

TEST_F(InvalidSharedMemoryPeer, UnknownPeerAtClientSocketIsRejectedAndHandshakeCompletes) {
  // A msg_listener exposes the hello, as /proc/net/unix would expose the socket name.
  msg_listener listener(fabric, get_ephemeral_address());
  channel client(fabric);
  const auto connected = client.async_connect(listener.local_address(), as_pending);
  connection_request request = wait_for_result(listener.async_next_request(as_pending));
  const hello client_hello = hello::decode(to_text(request.private_data()));
  ASSERT_EQ(client_hello.upgrade, hello::transport_upgrade::shm_requested);

  shm::server_handshake unknown_peer(client_hello.channel, {.client = client_hello.secret, .server = 1});
  shm::server_handshake server(client_hello.channel, {.client = client_hello.secret, .server = 2});
  hello reply = client_hello;
  reply.type = hello::hello_type::accepted;
  reply.upgrade = hello::transport_upgrade::shm_offered;
  reply.channel = 2;
  const std::string encoded_reply = reply.encode();
  const auto accepted = request.async_accept(asio::buffer(encoded_reply), as_pending);
  wait_for_result(connected);
  wait(accepted);
  EXPECT_EQ(client.provider(), "shm");
  EXPECT_EQ(unknown_peer.read_response(), shm::server_handshake::response::declined);
  EXPECT_EQ(server.read_response(), shm::server_handshake::response::accepted);
}

TEST_F(InvalidSharedMemoryPeer, PeerWithoutClientSecretCannotAttach) {
  hello client_hello = hello::from_options(detail::framing::messages, {});
  client_hello.channel = static_cast<std::uint64_t>(::getpid());
  client_hello.secret = 42;
  client_hello.rail = detail::protocol::make_rail_id(1, 0);
  client_hello.upgrade = hello::transport_upgrade::shm_requested;
  unix_socket::acceptor unknown_peer(context, make_socket_endpoint(client_hello.channel));

  channel_listener listener(fabric, get_ephemeral_address());
  msg_endpoint client(fabric);
  const std::string encoded_hello = client_hello.encode();
  wait_for_result(client.async_connect(listener.local_address(), asio::buffer(encoded_hello), as_pending));
  ASSERT_EQ(hello::decode(to_text(client.private_data())).upgrade, hello::transport_upgrade::shm_offered);
  unix_socket::socket peer_socket = unknown_peer.accept();
  const std::uint64_t wrong_secret = 41;
  peer_socket.send(asio::buffer(&wrong_secret, sizeof wrong_secret));
  EXPECT_EQ(wait_for_result(listener.async_accept(as_pending)).provider(), get_test_provider());
}

}  // namespace
}  // namespace weft::test
