// Calls between fabrics that have credentials.

#include "service.hpp"
#include "support/credentials.hpp"

namespace weft::test {
namespace {

class RpcTls : public testing::Test, public test_credentials, public fabric_loop {
 protected:
  RpcTls() {
    secured.server.handle(who_am_i, [](rpc::call& call) { return call.get_peer_identity(); });
    secured.server.async_run(asio::detached);
  }

  weft::fabric make_fabric(tls_options credentials) {
    fabric_options options = make_test_options();
    options.tls = std::move(credentials);
    return weft::fabric(context.get_executor(), options);
  }

  static constexpr rpc::method<std::string()> who_am_i{"who am i"};
  const weft::fabric server_fabric = make_fabric(make_server_certificate());
  service secured{server_fabric, get_ephemeral_address()};
};

TEST_F(RpcTls, BothSidesHaveAnIdentityAndMemoryIsTransferred) {
  rpc::client client(server_fabric, secured.server.local_address());
  EXPECT_EQ(wait_for_result(client.async_call(who_am_i, as_pending)), "server.test");
  EXPECT_EQ(client.get_peer_identity(), "server.test");
  const std::string source = make_long_pattern(large_message_size);
  std::string destination(source.size(), '\0');
  wait_for_result(client.async_call(
      copy, {rpc::readable(asio::buffer(source)), rpc::writable(asio::buffer(destination)), 0}, as_pending));
  EXPECT_TRUE(destination == source);
}

TEST_F(RpcTls, CallWithExpiredCertificateFailsAndDoesNotRun) {
  rpc::client client(make_fabric(make_certificate("client", "", -1h)), secured.server.local_address());
  EXPECT_THAT(wait(client.async_call(add, {1, 2}, as_pending)), Is(error::authentication_failed));
  EXPECT_THAT(client.error_text(), testing::HasSubstr("has expired"));
  EXPECT_EQ(secured.add_count, 0);
}

}  // namespace
}  // namespace weft::test
