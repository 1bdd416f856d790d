// Credentials: their files, who is admitted, and the reason that each side gets.

#include <sys/stat.h>

#include "tls_fixture.hpp"

namespace weft::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

class Tls : public testing::Test, public tls_loop {
 protected:
  void expect_rejected(const tls_options& credentials, const char* client_text, const char* server_text) {
    SCOPED_TRACE(client_text);
    const listener_stats before = listener->stats();
    log_text.clear();
    channel client(make_fabric(credentials));
    EXPECT_THAT(wait(client.async_connect(listener->local_address(), as_pending)), Is(error::authentication_failed));
    EXPECT_THAT(client.error_text(), HasSubstr(client_text));
    run_until([&] { return log_contains("failed: "); });
    EXPECT_THAT(log_text, HasSubstr(server_text));
    EXPECT_EQ(listener->stats().failed, before.failed + 1);
    const auto accepted = listener->async_accept(as_pending);
    context.poll();
    accepted.cancel();
    EXPECT_THAT(wait(accepted), Is(asio::error::operation_aborted));
  }

  static std::string get_setup_error(const std::function<void()>& action) {
    try {
      action();
    } catch (const setup_error& cause) {
      return cause.what();
    }
    return "no error";
  }
};

TEST_F(Tls, KeyFileMayHaveAnyLineEnd) {
  listen(make_key('a'));
  for (const char* line_end : {"", "\r\n", "\r"}) {
    auto pair = connect_client({write_private_file(key_directory, "key", std::string(64, 'A') + line_end)});
    EXPECT_EQ(send_and_receive(pair.client, pair.server, "text"), "text");
    EXPECT_EQ(pair.client.get_peer_identity() + pair.server.get_peer_identity(), "");
  }
}

TEST_F(Tls, InvalidFileIsSetupErrorThatNamesIt) {
  const auto expect_error = [&](const tls_options& credentials, const std::string& name, const char* text) {
    EXPECT_THAT(get_setup_error([&] { make_fabric(credentials); }), AllOf(HasSubstr(name), HasSubstr(text)));
  };
  for (const auto& [contents, mode, text] : {std::tuple{std::string(62, 'a'), 0600U, "too short"},
                                             {"", 0600U, "too short"},
                                             {std::string(64, 'x'), 0600U, "not hexadecimal"},
                                             {std::string(64, 'a'), 0604U, "0604"},
                                             {std::string(64, 'a'), 0640U, "chmod 600"}}) {
    const std::string path = key_directory.write("key", contents);
    ASSERT_EQ(::chmod(path.c_str(), mode), 0);
    expect_error({path}, path, text);
  }
  expect_error({key_directory.path("missing")}, "missing", "No such file");
  const auto [certificate, key, ca] = authority.issue("first", "");
  const std::string other_key = authority.issue("second", "").private_key;
  expect_error(to_options({certificate, other_key, ca}), other_key, "does not match");
  expect_error(to_options({key, key, ca}), key, "PEM certificates");
  expect_error(to_options({certificate, ca, ca}), ca, "other users");
  expect_error(to_options({certificate, key, ""}), "ca_file", "is empty");
  expect_error({key, certificate, key, ca}, "pre_shared_key_file", "cannot be combined");
  expect_error({.server_name = "a"}, "server_name", "needs certificate_file");
}

TEST_F(Tls, ClientWithoutTheKeyIsRejected) {
  listen(make_key('a'));
  expect_rejected(make_key('b'), "wrong pre-shared key", "wrong pre-shared key");
  expect_rejected({}, "requires a pre-shared key", "the client has no credentials");
  expect_rejected(make_certificate("client", ""), "requires a pre-shared key", "the client has a certificate");
  connect_client(make_key('a'));
}

TEST_F(Tls, ClientWithCredentialsRejectsServerWithout) {
  listen({});
  expect_rejected(make_key(), "the server has none", "the listener has no credentials");
}

TEST_F(Tls, ClientWithInvalidCertificateIsRejected) {
  listen(make_server_certificate());
  expect_rejected(make_certificate("expired", "", -1h), "has expired", "has expired");
  const test_credentials other;
  tls_options untrusted = other.make_certificate("client", "");
  untrusted.ca_file = make_certificate("client", "").ca_file;
  expect_rejected(untrusted, "client's certificate is untrusted", "client's certificate is untrusted");
  expect_rejected(make_key(), "requires a certificate", "the client has a pre-shared key");
  connect_client(make_certificate("client", ""));
}

TEST_F(Tls, ServerWithInvalidCertificateIsRejected) {
  tls_options client = make_certificate("client", "");
  listen(make_server_certificate(-1h));
  expect_rejected(client, "server's certificate, or one in its chain, has expired", "");
  listen(make_certificate("server", "DNS:server.test,IP:192.0.2.1"));
  expect_rejected(client, "does not have the name", "");
  client.server_name = "other.test";
  expect_rejected(client, "other.test", "");
  client.server_name = "server.test";
  connect_client(client);
  const test_credentials other;
  expect_rejected(other.make_certificate("client", ""), "server's certificate is untrusted", "");
}

TEST_F(Tls, IdentityIsFirstAlternativeNameOrSubject) {
  listen(make_server_certificate());
  for (const auto& [names, identity] : {std::pair{"", "CN=client"},
                                        {"URI:spiffe://cluster/a,DNS:b", "spiffe://cluster/a"},
                                        {"IP:2001:db8::1", "2001:db8::1"}}) {
    auto [client, server] = connect_client(make_certificate("client", names));
    server.close();
    EXPECT_EQ(server.get_peer_identity(), identity);
    EXPECT_EQ(client.get_peer_identity(), "server.test");
  }
}

TEST_F(Tls, NewConnectionsUseRenewedFiles) {
  listen(make_server_certificate());
  auto first = connect_client(make_certificate("client", "DNS:first"));
  const weft::fabric client_fabric = first.client.get_fabric();
  const tls_options renewed = make_certificate("server", "DNS:renewed,IP:" + get_server_host());
  std::ignore = make_certificate("client", "DNS:second");
  for (const bool is_renewal_incomplete : {false, true}) {
    if (is_renewal_incomplete) std::filesystem::resize_file(renewed.certificate_file, 100);
    channel client(client_fabric);
    EXPECT_EQ(connect(client, *listener).get_peer_identity(), "second");
    EXPECT_EQ(client.get_peer_identity(), "renewed");
    EXPECT_EQ(log_contains("previous credentials stay in use"), is_renewal_incomplete);
  }
  EXPECT_EQ(send_and_receive(first.client, first.server, "text"), "text");
}

TEST_F(Tls, TransfersAreZeroCopyOnlyIfNeitherSideEncrypts) {
  const std::string bytes = make_long_pattern(large_message_size);
  for (const auto& [server_encrypts, client_encrypts] :
       {std::pair{false, false}, {false, true}, {true, false}, {true, true}}) {
    listen(make_key('a', server_encrypts));
    auto pair = connect_client(make_key('a', client_encrypts));
    EXPECT_EQ(pair.client.provider(), get_channel_provider());
    listener->close();
    expect_transfers(pair, bytes);
    if (is_zero_copy_disabled()) continue;
    EXPECT_EQ(pair.client.stats().bytes_zero_copy >= 2 * bytes.size(), !server_encrypts && !client_encrypts)
        << log_text;
  }
}

TEST_F(Tls, TransfersAreStripedWhileMessagesFillTheRail) {
  listener.emplace(make_fabric(make_key()), address("0.0.0.0", 0));
  const std::uint16_t port = listener->local_address().port();
  channel client(make_fabric(make_key()));
  const std::array addresses{address(get_routes()[0].server, port), address(get_routes()[1].server, port)};
  wait_for_result(client.async_connect(addresses, as_pending));
  channel server = wait_for_result(listener->async_accept(as_pending));
  run_until([&] { return client.rails().size() == 2 && server.rails().size() == 2; });
  const std::string bytes = make_long_pattern(large_message_size);
  std::string memory(bytes.size(), '\0');
  std::string read_back(bytes.size(), '\0');
  const grant exposed = server.expose(asio::buffer(memory), remote_access::read_write);
  const auto send_messages = [](channel& sender, std::string_view text) -> awaitable<void> {
    for (;;) co_await sender.async_send(asio::buffer(text));
  };
  const auto receive_messages = [](channel& receiver) -> awaitable<void> {
    for (;;) co_await receiver.async_receive();
  };
  const std::array tasks{
      asio::co_spawn(context, send_messages(client, std::string_view(bytes).substr(0, 30'000)), as_pending),
      asio::co_spawn(context, receive_messages(server), as_pending)};
  for (int round = 0; round < 2; ++round) {
    wait_for_result(client.async_put(asio::buffer(bytes), exposed.ticket(), 0, as_pending));
    wait_for_result(client.async_get(asio::buffer(read_back), exposed.ticket(), 0, as_pending));
  }
  EXPECT_TRUE(read_back == bytes);
  for (const rail_stats& rail : client.rails()) {
    EXPECT_GT(rail.traffic.bytes_put, 0U) << rail.remote_address;
    EXPECT_GT(rail.traffic.bytes_got, 0U) << rail.remote_address;
    EXPECT_EQ(rail.losses, 0U) << log_text;
  }
  client.close();
  server.close();
  for (const auto& task : tasks) wait(task);
}

TEST_F(Tls, StripedPutReleasesItsBuffersOnCancellationOrRevocation) {
  if (uses_verbs()) GTEST_SKIP() << "uses only tcp, and is slow under emulation";
  provider = "tcp";
  listener.emplace(make_fabric(make_key()), address("0.0.0.0", 0));
  const std::uint16_t port = listener->local_address().port();
  channel client(make_fabric(make_key()));
  wait_for_result(client.async_connect(std::array{address("127.0.0.1", port), address("127.0.0.2", port)}, as_pending));
  connected_pair<channel> pair{std::move(client), wait_for_result(listener->async_accept(as_pending))};
  run_until([&] { return pair.client.rails().size() == 2; });
  for (const bool is_revoked : {false, true}) {
    std::string source(16 * large_message_size, 'a');
    std::string memory(source.size(), '\0');
    grant exposed = pair.server.expose(asio::buffer(memory), remote_access::write);
    const auto put = pair.client.async_put(asio::buffer(source), exposed.ticket(), 0, as_pending);
    while (memory[100'000] == '\0' && !put.is_done()) context.run_one();
    ASSERT_EQ(memory.back(), '\0') << "the put has already finished";
    if (is_revoked) {
      exposed = {};
      memory.assign(memory.size(), '\0');
      EXPECT_THAT(wait(put), Is(asio::error::access_denied));
    } else {
      put.cancel();
      EXPECT_THAT(wait(put), Is(asio::error::operation_aborted));
      source.assign(source.size(), 'b');
    }
    expect_transfers(pair, make_pattern(300'000));
    EXPECT_FALSE(memory.contains(is_revoked ? 'a' : 'b')) << is_revoked;
  }
}

TEST_F(Tls, RawTypesAreRefused) {
  const weft::fabric secured = make_fabric(make_key());
  EXPECT_THAT(get_setup_error([&] { msg_listener(secured, get_ephemeral_address()).close(); }),
              HasSubstr("msg_listener cannot use TLS"));
  EXPECT_THAT(
      get_setup_error([&] { rdm_endpoint(secured, get_ephemeral_address(), {.introductions = false}).close(); }),
      HasSubstr("without introductions cannot use TLS"));
  msg_endpoint client(secured);
  EXPECT_THAT(wait(client.async_connect(reserve_address(), as_pending)), Is(asio::error::operation_not_supported));
  EXPECT_THAT(client.error_text(), HasSubstr("msg_endpoint cannot use TLS"));
}

TEST_F(Tls, WorkersMustHaveTheListenersCredentials) {
  const tls_options key = make_key('a', false);
  listen(key);
  EXPECT_THAT(get_setup_error([&] { listener->spread_over({make_fabric({})}); }), HasSubstr("other tls_options"));
  listener->spread_over({make_fabric(key), make_fabric(key)});
  for (int count = 0; count < 2; ++count) {
    auto pair = connect_client(key);
    expect_transfers(pair, make_pattern(100'000));
  }
}

}  // namespace
}  // namespace weft::test
