#include "features/pubsub/pubsub_fixture.hpp"
#include "support/credentials.hpp"

namespace weft::test {
namespace {

TEST_F(PubSub, CertificatesIdentifyBothSidesAndUntrustedOneFails) {
  const auto make_fabric = [&](tls_options credentials) {
    fabric_options options = make_test_options();
    options.tls = std::move(credentials);
    return weft::fabric(context.get_executor(), options);
  };
  const test_credentials trusted;
  publisher source(make_fabric(trusted.make_server_certificate()), get_ephemeral_address());
  subscriber sink(make_fabric(trusted.make_certificate("client", "DNS:consumer")), source.local_address());
  wait_for_result(sink.async_subscribe(0, 0, as_pending));
  EXPECT_EQ(sink.get_peer_identity(), "server.test");
  EXPECT_EQ(source.stats().subscribers.at(0).peer_identity, "consumer");
  publish(source, 0, "text");
  EXPECT_EQ(to_text(receive_publication(sink).payload), "text");

  const test_credentials untrusted;
  subscriber rejected(make_fabric(untrusted.make_certificate("client", "")), source.local_address());
  EXPECT_THAT(wait(rejected.async_subscribe(0, 0, as_pending)), Is(error::authentication_failed));
}

}  // namespace
}  // namespace weft::test
