// Two weft-bridges in a row, with plain sockets at both ends: TCP, the fabric, and TCP again.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <sys/socket.h>

#include <cerrno>
#include <optional>
#include <string>
#include <system_error>

#include "samples.hpp"
#include "support/plain_socket.hpp"

namespace sample_test {
namespace {

using testing::HasSubstr;
using testing::StartsWith;

void expect_reset(const plain_socket& socket) {
  EXPECT_THAT([&] { socket.receive_all(); },
              testing::ThrowsMessage<std::system_error>(std::generic_category().message(ECONNRESET)));
}

class Bridges : public testing::Test {
 protected:
  plain_socket connect(const plain_socket& from) {
    acceptor.listen();
    from.connect(client_bridge.port);
    return acceptor.accept();
  }

  plain_socket acceptor;
  server server_bridge{"weft-bridge", {"weft:" + get_server_host() + ":0", "tcp:127.0.0.1:" + acceptor.bind()}};
  server client_bridge{"weft-bridge", {"tcp:127.0.0.1:0", "weft:" + get_server_host() + ":" + server_bridge.port}};
  plain_socket client;
};

TEST_F(Bridges, ForwardHalfCloseInBothDirections) {
  const auto exchange_and_half_close = [](const plain_socket& first, const plain_socket& second) {
    first.send("request");
    first.half_close();
    EXPECT_EQ(second.receive_all(), "request");
    second.send("response");
    second.half_close();
    EXPECT_EQ(first.receive_all(), "response");
  };
  exchange_and_half_close(client, connect(client));
  const plain_socket other;
  exchange_and_half_close(connect(other), other);
}

TEST_F(Bridges, SlowReaderBlocksOnlyItsOwnWriter) {
  const plain_socket reader = connect(client);
  constexpr std::size_t more_than_all_buffers = 256 << 20;
  std::string pattern(65'521, '\0');
  for (std::size_t index = 0; index < pattern.size(); ++index) pattern[index] = static_cast<char>(index % 251);
  std::string sent;
  while (client.wait_until_writable()) {
    const std::string_view remaining = std::string_view(pattern).substr(sent.size() % pattern.size());
    sent += remaining.substr(0, client.send(remaining, MSG_DONTWAIT));
    ASSERT_LT(sent.size(), more_than_all_buffers);
  }

  const plain_socket other;
  const plain_socket other_reader = connect(other);
  other.send("!");
  EXPECT_EQ(other_reader.receive(), "!");

  client.half_close();
  EXPECT_TRUE(reader.receive_all() == sent);
}

TEST_F(Bridges, ForwardFailureAsReset) {
  const plain_socket refused;
  refused.connect(client_bridge.port);
  expect_reset(refused);
  EXPECT_THAT(server_bridge.read_error_line(), StartsWith("cannot reach 127.0.0.1:"));

  const plain_socket reset_client;
  {
    const plain_socket accepted = connect(reset_client);
    accepted.send("!");
    EXPECT_EQ(reset_client.receive(), "!");
    accepted.reset_on_close();
  }
  expect_reset(reset_client);

  const plain_socket accepted = connect(client);
  accepted.send("!");
  EXPECT_EQ(client.receive(), "!");
  server_bridge.kill();
  expect_reset(client);
}

TEST(Bridge, RequiresOneTcpAndOneWeftAddress) {
  EXPECT_THAT(run_program("weft-bridge", {"tcp:127.0.0.1:0", "tcp:127.0.0.1:0"}),
              FailsWith(2, HasSubstr("weft:HOST:PORT")));
}

}  // namespace
}  // namespace sample_test
