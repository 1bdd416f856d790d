#include "features/rpc/service.hpp"

namespace weft::test {
namespace {

class RpcStreams : public testing::Test, public rpc_loop {
 protected:
  RpcStreams() : rpc_loop({.stream_grace = 50ms}) {}

  rpc::reader<std::string> open_stream(const count_request& request) {
    return wait_for_result(client.async_open(count_up, request, as_pending));
  }
  error_code read_error(rpc::reader<std::string>& reader) { return wait(reader.async_read(as_pending)); }
};

TEST_F(RpcStreams, DeliverValuesInOrderThenEof) {
  for (const count_request request : {count_request{0, 0, false}, {5000, 0, false}, {5, 400'000, false}}) {
    rpc::reader<std::string> values = open_stream(request);
    for (std::uint32_t index = 0; index < request.value_count; ++index) {
      const std::string value = wait_for_result(values.async_read(as_pending));
      ASSERT_EQ(std::stoul(value), index);
      ASSERT_GE(value.size(), request.size);
    }
    EXPECT_THAT(read_error(values), Is(asio::error::eof));
    EXPECT_THAT(read_error(values), Is(asio::error::eof));
  }
}

TEST_F(RpcStreams, FailureFollowsValues) {
  rpc::reader<std::string> values = open_stream({1, 0, true});
  EXPECT_EQ(wait_for_result(values.async_read(as_pending)), "0");
  for (int round = 0; round < 2; ++round) EXPECT_EQ(read_error(values).message(), "stream failed");
}

TEST_F(RpcStreams, SlowReaderBlocksOnlyItsWriter) {
  rpc::reader<std::string> slow = open_stream({1'000'000, 10'000, false});
  run_until([&] { return local_service.write_count >= 26; });
  EXPECT_EQ(call(add, {1, 2}), 3);
  rpc::reader<std::string> other = open_stream({1, 0, false});
  EXPECT_EQ(wait_for_result(other.async_read(as_pending)), "0");
  EXPECT_THAT(read_error(other), Is(asio::error::eof));
  EXPECT_EQ(local_service.write_count, 26 + 1);

  slow = {};
  run_until([&] { return local_service.open_stream_count == 0 && local_service.server.stats().calls_under_way == 0; });
}

awaitable<void> write_after_gate(asio::steady_timer& gate, rpc::call& call, int /*in*/, rpc::writer<int> out) {
  EXPECT_EQ(call.deadline(), std::nullopt);
  co_await gate.async_wait(as_tuple_awaitable);
  co_await out.async_write(42);
}

TEST_F(RpcStreams, TimeoutOnOpenOrReadKeepsStreamOpen) {
  constexpr rpc::method<rpc::stream<int>(int)> late{"late"};
  asio::steady_timer gate(context, asio::steady_timer::time_point::max());
  local_service.server.handle(late, std::bind_front(write_after_gate, std::ref(gate)));
  call(add, {});
  const auto timeout = uses_verbs() ? 2s : 500ms;
  rpc::reader<int> values = wait_for_result(client.async_open(late, 0, with_timeout(timeout, as_pending)));
  EXPECT_THAT(wait(values.async_read(with_timeout(timeout + 50ms, as_pending))), Is(asio::error::timed_out));
  gate.cancel();
  EXPECT_EQ(wait_for_result(values.async_read(as_pending)), 42);
}

TEST_F(RpcStreams, DeferredReadOnClosedReaderFails) {
  rpc::reader<std::string> first = open_stream({.value_count = 1});
  auto read = first.async_read();
  first.close();
  rpc::reader<std::string> second = open_stream({.value_count = 1});
  EXPECT_THAT(wait(std::move(read)(as_pending)), Is(asio::error::bad_descriptor));
  EXPECT_EQ(wait_for_result(second.async_read(as_pending)), "0");
}

TEST_F(RpcStreams, ReadOnMovedFromOrDefaultConstructedReaderFails) {
  rpc::reader<std::string> target;
  EXPECT_THROW(target.async_read(as_pending), setup_error);
  rpc::reader<std::string> source = open_stream({.value_count = 1});
  target = std::move(source);
  EXPECT_THAT(read_error(source), Is(asio::error::bad_descriptor));  // NOLINT(bugprone-use-after-move)
  EXPECT_EQ(wait_for_result(target.async_read(as_pending)), "0");
}

TEST_F(RpcStreams, UnknownStreamFailsToOpen) {
  const auto opening = client.async_open(rpc::method<rpc::stream<int>(int)>{"add"}, 0, as_pending);
  EXPECT_THAT(wait(opening), Is(rpc::error::unknown_method));
  EXPECT_THAT(wait(opening.value().async_read(as_pending)), Is(asio::error::bad_descriptor));
}

TEST_F(RpcStreams, ShutdownEndsStreamAfterGracePeriod) {
  rpc::reader<std::string> values = open_stream({1'000'000, 10'000, false});
  wait_for_result(local_service.server.async_shutdown(as_pending));
  error_code ec;
  while (!ec) ec = read_error(values);
  EXPECT_THAT(ec, Is(rpc::error::connection_lost));
  EXPECT_EQ(local_service.open_stream_count, 0);
}

TEST_F(RpcStreams, ReaderMayOutliveClient) {
  rpc::reader<std::string> values = open_stream({1'000'000, 1'000'000, false});
  client = rpc::client(fabric, get_ephemeral_address());
  error_code ec;
  while (!ec) ec = read_error(values);
  EXPECT_THAT(ec, Is(asio::error::operation_aborted));
  run_until([&] { return local_service.open_stream_count == 0; });
}

}  // namespace
}  // namespace weft::test
