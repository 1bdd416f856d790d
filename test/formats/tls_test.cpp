#include <gtest/gtest.h>

#include "channel/tls_link.hpp"
#include "formats/recording.hpp"
#include "tls/context.hpp"

namespace weft::detail::tls {
namespace {

/// A session, and a server that uses OpenSSL directly.
class TlsVersion2 : public testing::Test {
 protected:
  TlsVersion2() {
    SSL_set_bio(server.get(), BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
    client.advance_handshake({});
    for (int flight = 0; flight < 2; ++flight) {
      send_to_server(client.take_handshake_output());
      if (SSL_accept(server.get()) == 1) break;
      char* bytes = nullptr;
      const long size = BIO_get_mem_data(SSL_get_wbio(server.get()), &bytes);
      client.advance_handshake(to_bytes(std::string(bytes, bytes + size)));
    }
  }

  void send_to_server(std::string_view bytes) {
    BIO_write(SSL_get_rbio(server.get()), bytes.data(), static_cast<int>(bytes.size()));
  }

  std::uint64_t export_secret(const char* label_name, const char* context_name) {
    const std::string& label = recorded.at(label_name);
    const std::string& input = recorded.at(context_name);
    std::array<unsigned char, sizeof(std::uint64_t)> material{};
    EXPECT_EQ(SSL_export_keying_material(server.get(), material.data(), material.size(), label.data(), label.size(),
                                         reinterpret_cast<const unsigned char*>(input.data()), input.size(), 1),
              1);
    std::uint64_t secret = 0;
    byte_reader{as_bytes(std::span(material))}(secret);
    return secret;
  }

  const std::map<std::string, std::string> recorded = formats::read_recording(2, "channel-tls.hex");
  const std::shared_ptr<const context> configuration = std::make_shared<context>(
      tls_options{.pre_shared_key_file = "key"}, credential_texts{.pre_shared_key = std::string(64, 'a')});
  session client{configuration, session::side::client};
  const openssl_ptr<SSL, SSL_free> server{SSL_new(configuration->native_handle())};
};

TEST_F(TlsVersion2, Hellos) {
  using enum protocol::hello::transport_upgrade;
  for (const auto& [name, upgrade] :
       {std::pair{"key_hello", tls_key}, {"certificate_hello", tls_certificate}, {"token_hello", tls_token}}) {
    const auto request = protocol::hello::decode(recorded.at(name));
    EXPECT_EQ(request.upgrade, upgrade);
    EXPECT_EQ(request.encode(), recorded.at(name));
  }
}

TEST_F(TlsVersion2, RequestTag) {
  std::uint64_t expected_tag = 0;
  byte_reader{to_bytes(recorded.at("request_tag"))}(expected_tag);
  EXPECT_EQ(make_request_tag(*configuration, get_request_nonce(protocol::hello::decode(recorded.at("key_hello"))),
                             std::chrono::system_clock::from_time_t(1'800'000'000)),
            expected_tag);
}

TEST_F(TlsVersion2, Tokens) {
  const auto request = make_token_hello({}, client, session::side::client, "tcp 10.0.0.7");
  EXPECT_EQ(request.channel, export_secret("client_label", "channel_context"));
  EXPECT_EQ(request.secret, export_secret("client_label", "bound_context"));
  const auto acceptance = make_token_hello({}, client, session::side::server);
  EXPECT_EQ(acceptance.channel, export_secret("server_label", "channel_context"));
  EXPECT_EQ(acceptance.secret, export_secret("server_label", "secret_context"));
}

TEST_F(TlsVersion2, EncryptedPacket) {
  const std::string message = tls_parameters{.encrypts_data = true}.encode() + "weft";
  std::string bytes(256, '\0');
  send_to_server({bytes.data(), client.encrypt(to_bytes(message), {}, as_writable_bytes(std::span(bytes)))});
  std::size_t size = 0;
  ASSERT_EQ(SSL_read_ex(server.get(), bytes.data(), bytes.size(), &size), 1);
  EXPECT_EQ(bytes.substr(0, size), recorded.at("parameters"));
}

}  // namespace
}  // namespace weft::detail::tls
