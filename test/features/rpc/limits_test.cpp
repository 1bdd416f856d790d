// Clients that exceed the server's limits or send invalid frames.

#include <list>

#include "features/rpc/service.hpp"
#include "formats/recording.hpp"

namespace weft::test {
namespace {

using namespace std::string_literals;

class RpcLimits : public testing::Test, public rpc_loop {
 protected:
  RpcLimits() : rpc_loop({.max_message_size = 100'000, .max_calls_per_connection = 8, .max_calls = 10}) {}

  /// Returns a plain channel that has completed the RPC handshake.
  channel connect_raw_client(const channel_options& options = {}) {
    channel raw(fabric, options);
    wait_for_result(raw.async_connect(local_service.server.local_address(), as_pending));
    send(raw, "\1wrpc\2\0\0\0\0\1"s + std::string(8, '\0'));
    EXPECT_EQ(receive(raw).substr(1, 4), "wrpc");
    return raw;
  }

  static std::string make_call_frame(char slot, std::string_view method, std::string_view request) {
    return "\2"s + slot + "\0\0\0\0"s + static_cast<char>(method.size()) + std::string(method) + "\0\0"s +
           static_cast<char>(request.size()) + "\0\0\0"s + std::string(request);
  }

  void expect_disconnect(channel& raw) {
    while (!get_receive_error(raw)) {
    }
    EXPECT_EQ(call(add, {1, 2}), 3);
  }
};

TEST_F(RpcLimits, FloodLeavesCapacityForOtherClients) {
  std::list<pending<error_code, int>> flood;
  for (int number = 0; number < 100; ++number) flood.push_back(client.async_call(block, number, as_pending));
  EXPECT_THAT(wait(flood.back()), Is(rpc::error::overloaded));
  EXPECT_EQ(local_service.blocked_calls.size(), 5U);
  rpc::client other(fabric, local_service.server.local_address());
  EXPECT_EQ(wait_for_result(other.async_call(add, {1, 2}, as_pending)), 3);
}

TEST(RpcLimit, EndedCallsDoNotCountAgainstMaxCalls) {
  constexpr int admitted_count = 2048;  // One connection may use half of `max_calls`.
  rpc_loop local_loop({.max_calls_per_connection = 4096, .max_calls = 2 * admitted_count});
  for (int round = 0; round < 2; ++round) {
    for (int number = 0; number < admitted_count; ++number) local_loop.client.async_call(block, number, asio::detached);
    EXPECT_THAT(local_loop.get_call_error(add, {}), Is(rpc::error::overloaded));
    local_loop.run_until([&] { return local_loop.local_service.blocked_calls.size() == admitted_count; });
    EXPECT_EQ(local_loop.local_service.server.stats().calls_under_way, admitted_count);
    local_loop.client.cancel();
    local_loop.run_until([&] { return local_loop.local_service.server.stats().calls_under_way == 0; });
  }
}

TEST(RpcLimit, CallsAboveConnectionLimitWaitInClient) {
  rpc_loop local_loop({.max_calls_per_connection = 2});
  std::list<pending<error_code, int>> calls;
  for (int number = 0; number < 5; ++number) calls.push_back(local_loop.client.async_call(block, number, as_pending));
  std::next(calls.begin(), 3)->cancel(asio::cancellation_type::total);
  for (const int number : {0, 1, 2, 4}) {
    local_loop.run_until([&] { return local_loop.local_service.blocked_calls.contains(number); });
    EXPECT_LE(local_loop.local_service.blocked_calls.size(), 2U);
    local_loop.local_service.unblock(number);
    EXPECT_EQ(local_loop.wait_for_result(*std::next(calls.begin(), number)), number);
  }
  EXPECT_EQ(local_loop.local_service.server.stats().methods.at("block").calls, 4U);
}

TEST_F(RpcLimits, OversizedMessageFailsOnlyItsCall) {
  EXPECT_THAT(get_call_error(echo_text, make_long_pattern(100'000)), Is(asio::error::message_size));
  EXPECT_THAT(client.error_text(), testing::HasSubstr("max_message_size"));
  client = rpc::client(fabric, local_service.server.local_address(), {.max_message_size = 2000});
  EXPECT_THAT(get_call_error(make_text, 2000), Is(rpc::error::bad_reply));

  std::list<pending<error_code, std::int64_t>> concurrent_calls;
  const std::string padding = make_long_pattern(60'000);
  struct padded {
    int a;
    int b;
    std::string unknown;
  };
  const padded request{1, 2, padding};
  while (concurrent_calls.size() < 4)
    concurrent_calls.push_back(client.async_call(rpc::method<std::int64_t(padded)>{"add"}, request, as_pending));
  for (const auto& pending_call : concurrent_calls) EXPECT_EQ(wait_for_result(pending_call), 3);
}

TEST_F(RpcLimits, ClientThatNeverReadsStartsNoFurtherLongCalls) {
  channel raw = connect_raw_client();
  // Each call requests 2,000,000 bytes, which exceeds the channel's receive window.
  for (char slot = 0; slot < 4; ++slot) send(raw, make_call_frame(slot, "make", "\x08\x80\x89\x7a"));
  run_until([&] { return local_service.server.stats().calls_under_way == 4 && local_service.make_text_count > 0; });
  EXPECT_EQ(call(add, {1, 2}), 3);
  EXPECT_EQ(local_service.make_text_count, 1);
  send(raw, make_call_frame(4, "add", ""));
  run_until([&] { return local_service.add_count == 2; });  // `add` has only short replies, so it is not deferred.
  while (local_service.make_text_count < 4) receive(raw);
}

TEST_F(RpcLimits, ProtocolViolationClosesOnlyItsConnection) {
  const auto unrelated_call = client.async_call(block, 1, as_pending);
  for (const std::string& frame :
       {""s, "\x63"s, "\2\0"s, make_call_frame(8, "add", ""), "\6\0\0\0\0more"s, "\5bytes"s}) {
    channel raw = connect_raw_client();
    send(raw, frame);
    expect_disconnect(raw);
  }
  channel incompatible_peer(fabric);
  wait_for_result(incompatible_peer.async_connect(local_service.server.local_address(), as_pending));
  send(incompatible_peer, "GET / HTTP/1.1");
  expect_disconnect(incompatible_peer);
  run_until([&] { return log_contains("not a weft::rpc handshake"); });
  EXPECT_FALSE(unrelated_call.is_done());
}

TEST_F(RpcLimits, DisconnectsClientWhoseWindowIsSmallerThanFrame) {
  channel raw = connect_raw_client({.receive_window = 4096});
  send(raw, make_call_frame(0, "make", "\x08\x80\x89\x7a"));
  run_until([&] { return log_contains("exceeds the peer's receive_window 4096"); });
  expect_disconnect(raw);
}

TEST_F(RpcLimits, ReportsServerWithOtherProtocolOrVersion) {
  channel_listener listener(fabric, get_ephemeral_address());
  for (const auto& [welcome, expected] :
       {std::pair("hello"s, error::not_weft), {"\7wrpc\1\0"s, error::version_mismatch}}) {
    rpc::client misdirected_client(fabric, listener.local_address());
    const auto sum = misdirected_client.async_call(add, {}, as_pending);
    channel incompatible_peer = wait_for_result(listener.async_accept(as_pending));
    send(incompatible_peer, welcome);
    EXPECT_THAT(wait(sum), Is(expected));
  }
}

TEST_F(RpcLimits, ReportsServerWithChannelProtocolVersion1) {
  // On RDM rails the handshake runs over tcp.
  const weft::fabric old_fabric(context.get_executor(), {.provider = uses_rdm_rails() ? "tcp" : get_test_provider()});
  msg_listener old_listener(old_fabric, get_ephemeral_address());
  rpc::client new_client(fabric, old_listener.local_address());
  const auto sum = new_client.async_call(add, {}, as_pending);
  const std::string rejection = formats::read_recording(1, "channel-hello.hex").at("rejection-1.1");
  wait_for_result(old_listener.async_next_request(as_pending)).reject(asio::buffer(rejection));
  EXPECT_THAT(wait(sum), Is(error::version_mismatch));
  EXPECT_THAT(new_client.error_text(),
              testing::AllOf(testing::HasSubstr("version 1"), testing::HasSubstr("version 2")));
}

TEST_F(RpcLimits, RejectsOptionOutOfRange) {
  EXPECT_THROW(rpc::server(fabric, get_ephemeral_address(), {.max_calls_per_connection = 0}), setup_error);
  EXPECT_THROW(rpc::server(fabric, get_ephemeral_address(), {.peer_timeout = 1ms}), setup_error);
  error_code ec;
  rpc::client invalid_client(fabric, get_ephemeral_address(), {.max_message_size = 1}, ec);
  EXPECT_THAT(ec, Is(asio::error::invalid_argument));
  EXPECT_THAT(wait(invalid_client.async_call(add, {}, as_pending)), Is(asio::error::bad_descriptor));
}

}  // namespace
}  // namespace weft::test
