// A listener under many clients that stall or fail in their handshakes.

#include <list>

#include "base/descriptor.hpp"
#include "channel/protocol/hello.hpp"
#include "support/plain_socket.hpp"
#include "support/resources.hpp"
#include "tls/credentials.hpp"
#include "tls/request_tag.hpp"
#include "wire_fixture.hpp"

namespace weft::test {
namespace {

using testing::HasSubstr;

class TlsLoad : public TlsWire {
 protected:
  /// An echo server with key `a` and 200 descriptors.
  std::vector<std::string> make_limited_server_command() {
    std::vector<std::string> command{"prlimit", "--nofile=200", "env", "WEFT_TEST_PROVIDER=tcp",
                                     "WEFT_PSK_FILE=" + make_key('a').pre_shared_key_file.string()};
    std::ranges::copy(echo_server.make_command({"127.0.0.1"}), std::back_inserter(command));
    return command;
  }

  /// A connection request that the listener has not seen.
  std::string record_request(const weft::fabric& client_fabric) {
    asio::ip::tcp::acceptor acceptor(context, {asio::ip::address_v4::loopback(), 0});
    channel client(client_fabric);
    client.async_connect(address(acceptor.local_endpoint()), asio::detached);
    std::optional<asio::ip::tcp::socket> socket;
    acceptor.async_accept([&](error_code /*error*/, asio::ip::tcp::socket accepted) { socket = std::move(accepted); });
    run_until([&] { return socket && socket->available() > 0; });
    std::string request(socket->available(), '\0');
    asio::read(*socket, asio::buffer(request));
    return request;
  }
};

TEST_F(TlsLoad, ClientThatExceedsThePacketLimitAfterAFailureIsDisconnected) {
  listen(make_key('a'));
  const std::vector<std::string> wrong_key = record_handshake(make_key('b'));
  const std::list<plain_socket> clients(2);
  for (const plain_socket& client : clients) {
    client.connect(std::to_string(listener->local_address().port()));
    client.send(wrong_key[0]);
    run_blocking([&] { return client.receive(); });
  }
  for (int count = 0; count < 128; ++count) clients.back().send(wrong_key[1]);
  run_until([&] { return listener->stats().failed == 2; });
  clients.back().send(wrong_key[1]);
  run_blocking([&] { return clients.back().receive_all(); });
  context.poll();
  EXPECT_EQ(listener->stats().failed, 2U) << "the older, silent client has not timed out";
}

TEST_F(TlsLoad, ClientDoesNotWaitForThousandsOfStalledOrFailedHandshakes) {
  const std::uint64_t client_count = uses_verbs() ? 100 : 2000;
  if (!raise_descriptor_limit(3 * client_count)) GTEST_SKIP() << "RLIMIT_NOFILE is too low";
  listen(make_key('a'));
  const std::string port = std::to_string(listener->local_address().port());
  const std::vector<std::string> wrong_key = record_handshake(make_key('b'));
  std::list<plain_socket> clients(client_count);
  for (std::uint64_t request_count = 1; const plain_socket& client : clients) {
    client.connect(port);
    client.send(wrong_key[0]);
    if (++request_count % 50 == 1) run_until([&] { return listener->stats().requests == request_count; });
  }
  connect_client(make_key('a'));
  EXPECT_EQ(listener->stats().failed, 1U) << "no stalled handshake has timed out";
  for (const plain_socket& client : clients) client.send(wrong_key[1]);
  connect_client(make_key('a'));
  run_until([&] { return listener->stats().failed == client_count + 1; });
  EXPECT_EQ(listener->stats().accepted, 2U);
}

// The client's request is in the middle of a burst, so neither FIFO nor LIFO order would answer it early.
TEST_F(TlsLoad, RequestOvertakesThoseOfAnotherHostOrWithAnInvalidOrReplayedTag) {
  constexpr std::ptrdiff_t earlier_count = 60;
  const test_credentials other;
  const tls_options key = make_key('a');
  const tls_options certificate = make_certificate("client", "");
  for (const auto& [valid, invalid, client_host] : {std::tuple{key, make_key('b'), "127.0.0.1"},
                                                    {key, key, "127.0.0.1"},
                                                    {certificate, make_certificate("expired", "", -1h), "127.0.0.1"},
                                                    {certificate, other.make_certificate("client", ""), "127.0.0.1"},
                                                    {make_key('b'), make_key('b'), "127.0.0.2"}}) {
    SCOPED_TRACE(invalid.pre_shared_key_file.string() + invalid.certificate_file.string() + " " + client_host);
    listen(valid == certificate ? certificate : key);
    const bool is_same_host = std::string_view(client_host) == "127.0.0.1";
    const bool is_replayed = is_same_host && valid == invalid;
    const weft::fabric invalid_fabric = make_fabric(invalid);
    std::vector<std::string> requests{record_request(invalid_fabric)};
    while (std::ssize(requests) <= 2 * earlier_count)
      requests.push_back(is_replayed ? requests.front() : record_request(invalid_fabric));
    requests[earlier_count] = record_request(make_fabric(valid));
    std::vector<asio::ip::tcp::socket> clients;
    for (const std::string& request : requests)
      clients.push_back(send_from(std::ssize(clients) == earlier_count ? client_host : "127.0.0.1", request));
    const auto is_answered = [](const asio::ip::tcp::socket& client) { return client.available() > 0; };
    run_until([&] { return is_answered(clients[earlier_count]); });
    EXPECT_LT(std::ranges::count_if(clients, is_answered), earlier_count / 2);
  }
}

TEST_F(TlsLoad, ClientMustConnectAgainOnlyWhileFortyFirstAttemptsArePending) {
  listen(make_key());
  const weft::fabric client_fabric = make_fabric(make_key());
  std::vector<std::string> requests;
  while (requests.size() < 41) requests.push_back(record_request(client_fabric));
  std::vector<asio::ip::tcp::socket> stalled_clients;
  stalled_clients.reserve(requests.size());
  for (const std::string& request : requests) stalled_clients.push_back(send_from("127.0.0.1", request));
  const auto is_rejected = [](asio::ip::tcp::socket& client) { return detail::has_hung_up(client.native_handle()); };
  run_until([&] { return std::ranges::any_of(stalled_clients, is_rejected); });
  connect_client(make_key());
  EXPECT_EQ(listener->stats().requests, 43U);
  EXPECT_EQ(listener->stats().failed, 0U) << log_text;
  EXPECT_EQ(std::ranges::count_if(stalled_clients, is_rejected), 1);

  stalled_clients.clear();
  run_until([&] { return listener->stats().failed == 40; });
  connect_client(make_key());
  EXPECT_EQ(listener->stats().requests, 44U);
}

TEST_F(TlsLoad, BurstOfRealClientsConnectsWithoutFailures) {
  const std::size_t client_count = uses_verbs() ? 10 : 100;
  listen(make_key());
  listener->spread_over({make_fabric(make_key()), make_fabric(make_key())});
  const weft::fabric client_fabric = make_fabric(make_key());
  std::vector<channel> clients;
  std::vector<decltype(clients.front().async_connect(listener->local_address(), as_pending))> connects;
  while (clients.size() < client_count) clients.emplace_back(client_fabric);
  connects.reserve(client_count);
  for (channel& client : clients) connects.push_back(client.async_connect(listener->local_address(), as_pending));
  for (const auto& connected : connects) wait_for_result(connected);
  EXPECT_LE(listener->stats().requests, 2 * client_count);
  EXPECT_EQ(listener->stats().failed, 0U) << log_text;
}

TEST(TlsRequestTag, IsValidOnlyForItsNonceAndAdjacentPeriods) {
  using namespace detail::tls;
  const credentials key(test_credentials().make_key());
  const context& configuration = *key.get_context();
  const auto now = std::chrono::system_clock::now();
  const std::uint64_t tag = make_request_tag(configuration, {1, 8}, now);
  for (const auto offset : {-20min, -10min, -5min, 0min, 5min, 10min, 20min})
    EXPECT_EQ(is_request_tag_valid(configuration, {1, 8}, tag, now + offset), abs(offset) <= 5min) << offset.count();
  EXPECT_FALSE(is_request_tag_valid(configuration, {2, 8}, tag, now));
  EXPECT_FALSE(is_request_tag_valid(configuration, {1, 16}, tag, now));
}

TEST_F(TlsLoad, StalledHandshakesDoNotExhaustDescriptors) {
  listen(make_key('a'));
  const std::string request = record_handshake(make_key('a')).front();
  process server(make_limited_server_command());
  const address server_address = address::parse(server.read_line());
  const std::list<plain_socket> clients(400);
  for (const plain_socket& client : clients) {
    client.connect(std::to_string(server_address.port()));
    client.send(request);
    ASSERT_THAT(client.receive(), HasSubstr("weft"));
  }
  channel client(make_fabric(make_key('a')));
  connect_to_echo_server(client, server_address);
  EXPECT_TRUE(is_echoed(client, "text"));
  EXPECT_EQ(clients.front().receive(), "") << "the oldest handshake has been ended";
}

TEST_F(TlsLoad, QueuedRequestsDoNotTakeAllDescriptors) {
  listen(make_key('a'));
  const std::string request = record_handshake(make_key('a')).front();
  process server(make_limited_server_command());
  const address server_address = address::parse(server.read_line());
  server.suspend();
  const std::list<plain_socket> clients(400);
  for (const plain_socket& client : clients) {
    client.connect(std::to_string(server_address.port()));
    client.send(request);
  }
  server.resume();
  const auto is_dropped = [](const plain_socket& client) { return !client.receive().contains("weft"); };
  EXPECT_GT(std::ranges::count_if(clients, is_dropped), 0);
}

TEST_F(TlsLoad, RailRejoinsAfterItsRouteIsReplacedInAFullTable) {
  listen(make_key('a'));
  listener->spread_over({make_fabric(make_key('a')), make_fabric(make_key('a')), make_fabric(make_key('a'))});
  std::string request = record_handshake(make_key('b')).front();
  const std::size_t hello_offset = request.find("weft");
  auto hello = detail::protocol::hello::decode(request.substr(hello_offset));
  hello.type = detail::protocol::hello::hello_type::multi_rail;
  const auto add_routes = [&](std::uint64_t first_id, std::uint64_t count) {
    const std::uint64_t expected_count = listener->stats().failed + count;
    for (hello.channel = first_id; hello.channel != first_id + count; ++hello.channel)
      send_from("127.0.0.2", request.substr(0, hello_offset) + hello.encode());
    run_until([&] { return listener->stats().failed >= expected_count; });
  };
  constexpr std::uint64_t max_routes = 4096;
  for (std::uint64_t id = 0; id < (uses_verbs() ? 1 : max_routes); id += 64) add_routes(id, 64);

  // The first rail stops after its request, and the second before it.
  std::deque<recording_relay> relays;
  std::array<std::string, 2> withheld;
  for (const std::size_t index : {0U, 1U}) {
    relays.emplace_back(context, listener->local_address()).modify_bytes = [&, index](std::string& bytes) {
      const auto& recordings = relays[index].recordings;
      if (recordings.size() == 1 && recordings.front().size() == 2 - index) withheld[index].swap(bytes);
    };
  }
  channel client(make_fabric(make_key('a')));
  const auto connected =
      client.async_connect(std::vector{relays[0].get_address(), relays[1].get_address()}, as_pending);
  run_until([&] { return !withheld[0].empty() && !withheld[1].empty(); });
  add_routes(detail::protocol::hello::decode(withheld[1].substr(hello_offset)).channel + max_routes, 1);
  asio::write(*relays[1].server_sockets.front(), asio::buffer(withheld[1]));
  wait_for_result(connected);
  asio::write(*relays[0].server_sockets.front(), asio::buffer(withheld[0]));
  channel server = wait_for_result(listener->async_accept(as_pending));
  run_until([&] { return client.rails().size() == 2; });
  EXPECT_GT(relays[0].recordings.size(), 1U) << "the first attempt has reached another fabric";
  EXPECT_EQ(send_and_receive(client, server, "text"), "text");
}

}  // namespace
}  // namespace weft::test
