// TLS records: how they frame packets, and that no payload is outside them.

#include <linux/if_ether.h>
#include <poll.h>

#include <thread>

#include "support/network.hpp"
#include "tls/credentials.hpp"
#include "tls/session.hpp"
#include "tls_fixture.hpp"

namespace weft::test {
namespace {

/// Returns every packet that crosses an interface of this network namespace during `action`.
std::string capture_packets(const std::function<void()>& action) {
  const int socket = ::socket(AF_PACKET, SOCK_DGRAM | SOCK_CLOEXEC, htons(ETH_P_ALL));
  const int buffer_size = 64 << 20;
  for (const int option : {SO_RCVBUF, SO_RCVBUFFORCE})
    ::setsockopt(socket, SOL_SOCKET, option, &buffer_size, sizeof buffer_size);
  std::string packets;
  std::jthread reader([&](const std::stop_token& stop) {
    std::string packet(1 << 17, '\0');
    for (pollfd request{.fd = socket, .events = POLLIN}; ::poll(&request, 1, 1) > 0 || !stop.stop_requested();) {
      if (const ssize_t size = ::recv(socket, packet.data(), packet.size(), MSG_DONTWAIT); size > 0)
        packets.append(packet, 0, static_cast<std::size_t>(size));
    }
  });
  action();
  reader = {};
  ::close(socket);
  return packets;
}

void expect_no_plaintext_if_encrypted() {
  const std::string marker = "<plaintext-marker>";
  std::string bytes;
  while (bytes.size() < (uses_verbs() ? 100'000 : large_message_size)) bytes += marker;
  for (const auto& [suffix, server_encrypts, client_encrypts] : {std::tuple{"", false, false},
                                                                 {"", true, true},
                                                                 {"", true, false},
                                                                 {"", false, true},
                                                                 {";ofi_rxm", true, true}}) {
    const std::string provider = get_test_provider() + suffix;
    const std::string packets = capture_packets([&] {
      tls_loop test;
      test.provider = provider;
      channel_listener listener(test.make_fabric(test.make_key('a', server_encrypts)), {get_server_host(), 0});
      channel client(test.make_fabric(test.make_key('a', client_encrypts)));
      client.bind({get_routes()[0].client, 0});  // On verbs, only packets between two devices cross an interface.
      channel server = test.connect(client, listener);
      connected_pair<channel> pair{std::move(client), std::move(server)};
      test.expect_transfers(pair, marker);
      test.expect_transfers(pair, bytes);
    });
    EXPECT_GT(packets.size(), bytes.size());
    EXPECT_EQ(packets.contains(marker), !server_encrypts && !client_encrypts) << provider;
  }
}

TEST(TlsCapture, NoPayloadIsInTheClearIfEitherSideEncrypts) {
  if (uses_verbs()) return expect_no_plaintext_if_encrypted();  // The virtual machine has no other traffic.
  SKIP_WITHOUT_NAMESPACES();
  const network_namespace isolated;
  const auto guard = isolated.enter();
  expect_no_plaintext_if_encrypted();
}

class TlsRecords : public testing::Test, public test_credentials {
 protected:
  using session = detail::tls::session;

  TlsRecords() {
    client.advance_handshake({});
    for (auto [sender, receiver] : {std::pair{&client, &server}, {&server, &client}, {&client, &server}})
      receiver->advance_handshake(detail::to_bytes(sender->take_handshake_output()));
  }

  std::string encrypt(std::string_view head, std::string_view payload) {
    const std::size_t size = head.size() + payload.size();
    std::string records(size + session::get_overhead(size), '\0');
    records.resize(
        client.encrypt(detail::to_bytes(head), detail::to_bytes(payload), as_writable_bytes(std::span(records))));
    return records;
  }

  std::string decrypt(std::string records) {
    records.resize(server.decrypt(as_writable_bytes(std::span(records))));
    return records;
  }

  const detail::tls::credentials credentials{make_key()};
  session client{credentials.get_context(), session::side::client};
  session server{credentials.get_context(), session::side::server};
};

TEST_F(TlsRecords, PacketsFitTheirOverheadAcrossKeyUpdates) {
  client.records_per_key = 1;
  for (const std::size_t head_size : {0U, 1U, 16'379U, 16'380U, 16'381U, 32'765U}) {
    for (const std::size_t payload_size : {0U, 1U, 16'385U}) {
      const std::string head = make_pattern(head_size, 1);
      const std::string payload = make_pattern(payload_size, 2);
      EXPECT_TRUE(decrypt(encrypt(head, payload)) == head + payload);
    }
  }
  const std::size_t size_with_update = encrypt("a", "").size();
  client.records_per_key = 100;
  EXPECT_LT(encrypt("a", "").size(), size_with_update);
}

TEST_F(TlsRecords, ClientWithKeyRejectsServerWithCertificate) {
  session key_client(credentials.get_context(), session::side::client);
  session impostor(detail::tls::credentials(make_server_certificate()).get_context(), session::side::server);
  key_client.advance_handshake({});
  impostor.advance_handshake(detail::to_bytes(key_client.take_handshake_output()));
  EXPECT_THROW(key_client.advance_handshake(detail::to_bytes(impostor.take_handshake_output())), detail::failure);
}

TEST_F(TlsRecords, PacketCannotBeSplitBetweenRecords) {
  const std::string records = encrypt("head", "data");
  EXPECT_THROW(decrypt(records.substr(0, 5 + static_cast<std::size_t>(records[4]))), detail::failure);
}

TEST_F(TlsRecords, PacketsCannotBeMerged) {
  const std::string first = encrypt("first", "");
  EXPECT_THROW(decrypt(first + encrypt("second", "")), detail::failure);
}

}  // namespace
}  // namespace weft::test
