// A client that keeps its connection alive, but does not serve the server's gets or complete its request.

#include <set>

#include "features/channel/raw_packets.hpp"
#include "features/rpc/service.hpp"

namespace weft::test {
namespace {

using namespace std::string_literals;

awaitable<void> get_source(std::optional<error_code>& result, rpc::call& call, rpc::readable source) {
  std::string bytes(source.size(), '\0');
  result = std::get<0>(co_await call.async_get(asio::buffer(bytes), source, 0, as_tuple_awaitable));
}

TEST(StalledRpcClient, IsDisconnectedSoThatShutdownCompletes) {
  if (uses_verbs()) GTEST_SKIP() << "the raw client does not implement receive credit";
  rpc_loop local_loop({.peer_timeout = get_short_timeout()});
  rpc::server& server = local_loop.local_service.server;
  std::optional<error_code> get_result;
  server.handle(rpc::method<void(rpc::readable)>{"get"}, std::bind_front(get_source, std::ref(get_result)));

  msg_endpoint raw_client(local_loop.fabric);
  const std::string hello = make_client_hello().encode();
  local_loop.wait_for_result(raw_client.async_connect(server.local_address(), asio::buffer(hello), as_pending));
  const auto send_packet = [&](std::uint64_t sequence, const std::string& frames) {
    const std::string packet = make_packet(sequence, frames);
    local_loop.wait(raw_client.async_send(asio::buffer(packet), as_pending));
  };
  send_packet(1, make_message_frame("\1wrpc\2\0\0\0\0\1"s + std::string(8, '\0')));
  // A readable of 128 KiB, with grant 1.
  const std::string attachment = static_cast<char>(remote_access::read) + "\0\0\2\0\0\0\0\0\1"s + std::string(27, '\0');
  send_packet(2, make_message_frame("\2\0\0\0\0\0\3get\1\0\47\0\0\0"s + attachment + "\10\1"));
  local_loop.run_until([&] { return server.stats().calls_under_way == 1; });

  const auto start = std::chrono::steady_clock::now();
  const auto shutdown = server.async_shutdown(as_pending);
  while (!get_result && std::chrono::steady_clock::now() < start + process::default_timeout) {
    send_packet(0, {});  // A heartbeat.
    local_loop.run_for(get_short_timeout() / 10);
  }
  ASSERT_TRUE(get_result);
  EXPECT_TRUE(*get_result);
  EXPECT_THAT(local_loop.wait(shutdown), Is(success));
  local_loop.run_until([&] { return local_loop.log_contains("the client has served no put or get for 3000 ms"); });
}

TEST(StalledRpcClient, IncompleteRequestDoesNotDelayShutdown) {
  rpc_loop local_loop({.stream_grace = 20ms});
  rpc::server& server = local_loop.local_service.server;
  channel raw_client(local_loop.fabric);
  local_loop.wait_for_result(raw_client.async_connect(server.local_address(), as_pending));
  local_loop.send(raw_client, "\1wrpc\2\0\0\0\0\1"s + std::string(8, '\0'));
  local_loop.receive(raw_client);
  const auto send_first_byte_of_two = [&](char slot) {
    local_loop.send(raw_client, "\2"s + slot + "\0\0\0\0\3add\0\0\2\0\0\0\10"s);
  };
  send_first_byte_of_two(0);
  local_loop.run_until([&] { return server.stats().calls_under_way == 1; });
  const auto shutdown = server.async_shutdown(as_pending);
  send_first_byte_of_two(1);
  std::set<std::string> frames;
  while (!frames.contains("\17")) frames.insert(local_loop.receive(raw_client));
  EXPECT_TRUE(frames.contains("\10\0\0\0\0\2"s + std::string(8, '\0'))) << "slot 0 has no `unavailable` reply";
  raw_client.close();
  EXPECT_THAT(local_loop.wait(shutdown), Is(success));
}

}  // namespace
}  // namespace weft::test
