// An `rdm_endpoint` binds each peer to its first certificate.

#include "features/tls/tls_fixture.hpp"

namespace weft::test {
namespace {

class TlsPeerIdentity : public testing::Test, public tls_loop {
 protected:
  rdm_endpoint open(const std::string& name, const address& local = get_ephemeral_address()) {
    return {make_fabric(make_certificate(name, "DNS:" + name + ",IP:" + get_server_host())), local};
  }

  static auto start_send(rdm_endpoint& sender, const peer& destination) {
    return sender.async_send_to(asio::const_buffer(), destination, 0, as_pending);
  }

  peer send_and_get_sender(rdm_endpoint& sender, rdm_endpoint& receiver) {
    wait_for_result(start_send(sender, sender.add_peer(receiver.local_address())));
    return wait_for_result(receiver.async_receive_from(asio::mutable_buffer(), match::any(), as_pending)).sender;
  }

  void close_and_wait(rdm_endpoint& endpoint, rdm_endpoint& observer) {
    endpoint.close();
    while (wait_for_result(observer.async_next_event(as_pending)).kind != peer_event::left) {
    }
  }

  const address reused_address = reserve_address();
  rdm_endpoint server = open("server");
  rdm_endpoint first = open("first", reused_address);
};

TEST_F(TlsPeerIdentity, AddedPeerRefusesAnotherCertificateInBothDirections) {
  const peer added = server.add_peer(reused_address);
  EXPECT_EQ(server.get_peer_identity(added), "");
  send_and_get_sender(first, server);
  EXPECT_EQ(server.get_peer_identity(added), "first");
  close_and_wait(first, server);

  rdm_endpoint second = open("second", reused_address);
  EXPECT_THAT(wait(start_send(server, added)), Is(error::authentication_failed));
  EXPECT_THAT(server.error_text(), testing::HasSubstr("but first had"));
  const auto sent = start_send(second, second.add_peer(server.local_address()));
  run_until([&] { return server.error_text().starts_with("new peers wait"); });
  EXPECT_FALSE(sent.is_done());
  server.remove_peer(added);
  EXPECT_THAT(wait(sent), Is(success));
}

TEST_F(TlsPeerIdentity, DialledPeerHasItsIdentityAndMayReturnWithIt) {
  const peer added = server.add_peer(reused_address);
  send_and_get_sender(server, first);
  ASSERT_EQ(server.get_peer_identity(added), "first");
  close_and_wait(first, server);
  rdm_endpoint restarted = open("first", reused_address);
  EXPECT_EQ(server.get_peer_identity(send_and_get_sender(restarted, server)), "first");
}

TEST_F(TlsPeerIdentity, PeerThatHasLeftKeepsItsIdentityWhenAddressIsReused) {
  const peer departed = send_and_get_sender(first, server);
  close_and_wait(first, server);
  run_until([&] { return server.peer_count() == 0; });
  const auto received = server.async_receive_from(asio::mutable_buffer(), match::any().from(departed), as_pending);

  rdm_endpoint second = open("second", reused_address);
  EXPECT_EQ(server.get_peer_identity(send_and_get_sender(second, server)), "second");
  EXPECT_EQ(server.get_peer_identity(departed), "first");
  EXPECT_FALSE(received.is_done());
  EXPECT_THAT(wait(start_send(server, departed)), Is(error::authentication_failed));
}

TEST_F(TlsPeerIdentity, FailedHandshakeFailsWaitingSend) {
  rdm_endpoint client(make_fabric(make_key()), get_ephemeral_address());
  EXPECT_THAT(wait(start_send(client, client.add_peer(server.local_address()))), Is(error::authentication_failed));
}

}  // namespace
}  // namespace weft::test
