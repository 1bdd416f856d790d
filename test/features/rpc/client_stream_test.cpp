#include <thread>

#include "features/rpc/service.hpp"

namespace weft::test {
namespace {

/// The handler reads `read_limit` values, or to the end if that is negative, and replies with their total size. It
/// starts reading when the gate opens, and fails if a value is "fail".
constexpr rpc::method<std::uint64_t(int, rpc::stream<std::string>)> upload{"upload"};
constexpr rpc::method<rpc::stream<std::string>(std::string, rpc::stream<std::string>)> prefix_each{"prefix"};
using upload_stream = rpc::client_stream<std::uint64_t, std::string>;

class RpcClientStreams : public testing::Test, public rpc_loop {
 protected:
  static constexpr std::size_t max_size = 1'000'000;

  RpcClientStreams() : rpc_loop({.max_message_size = max_size, .stream_grace = 50ms}) {
    local_service.server.handle(upload, std::bind_front(&RpcClientStreams::on_upload, this));
    local_service.server.handle(prefix_each, on_prefix_each);
  }
  ~RpcClientStreams() override {
    local_service.server.close();
    wait(running);
  }

  upload_stream open_upload(int read_limit = -1) {
    return wait_for_result(client.async_open(upload, read_limit, as_pending));
  }
  error_code write(upload_stream& stream, const std::string& value) {
    return wait(stream.async_write(value, as_pending));
  }
  /// Makes the handlers that start from now on wait until `gate.cancel()`.
  void close_gate() { is_gate_closed = true; }

  asio::steady_timer gate{context, asio::steady_timer::time_point::max()};
  bool is_gate_closed = false;
  std::vector<std::string> received;
  std::optional<error_code> final_read_error;

 private:
  awaitable<std::uint64_t> on_upload(rpc::call& /*call*/, int read_limit, rpc::reader<std::string> in) {
    co_await asio::this_coro::throw_if_cancelled(false);
    if (is_gate_closed) co_await gate.async_wait(as_tuple_awaitable);
    std::uint64_t size = 0;
    for (int count = 0; count != read_limit; ++count) {
      const auto [ec, value] = co_await in.async_read(as_tuple_awaitable);
      if (ec) final_read_error = ec;
      if (ec) break;
      if (value == "fail") throw rpc::failure(7, "rejected");
      size += received.emplace_back(value).size();
    }
    co_return size;
  }

  static awaitable<void> on_prefix_each(rpc::call& /*call*/, std::string prefix, rpc::reader<std::string> in,
                                        rpc::writer<std::string> out) {
    for (;;) {
      const auto [ec, value] = co_await in.async_read(as_tuple_awaitable);
      co_await out.async_write(prefix + (ec ? ec.message() : value));
      if (ec) co_return;
    }
  }
};

TEST_F(RpcClientStreams, DeliverValuesInOrderThenEof) {
  for (const auto& [count, size] : {std::pair{0U, 0U}, {3000U, 10U}, {30U, 20'000U}, {4U, 900'000U}}) {
    received.clear();
    upload_stream stream = open_upload();
    std::vector<std::string> sent;
    for (std::uint32_t index = 0; index < count; ++index)
      stream.async_write(sent.emplace_back(make_pattern(size, index)), asio::detached);
    EXPECT_EQ(wait_for_result(stream.async_finish(as_pending)), count * size);
    EXPECT_TRUE(received == sent);
    EXPECT_THAT(std::exchange(final_read_error, {}).value(), Is(asio::error::eof));
    EXPECT_THAT(write(stream, ""), Is(asio::error::broken_pipe));
  }
}

TEST_F(RpcClientStreams, SlowHandlerBlocksOnlyItsWriter) {
  close_gate();
  upload_stream stream = open_upload();
  const std::string value(10'000, 'x');
  for (int count = 0; count < 26; ++count) ASSERT_THAT(write(stream, value), Is(success));
  EXPECT_THAT(wait(stream.async_write("cancelled", with_timeout(20ms, as_pending))), Is(asio::error::timed_out));
  EXPECT_THAT(write(stream, std::string(max_size, 'x')), Is(asio::error::message_size));
  EXPECT_EQ(call(add, {1, 2}), 3);
  EXPECT_THAT(wait(stream.async_finish(with_timeout(1ms, as_pending))), Is(asio::error::timed_out));
  gate.cancel();
  EXPECT_EQ(wait_for_result(stream.async_finish(as_pending)), 26 * value.size());
}

TEST_F(RpcClientStreams, LargeValuesShareMaxMessageSize) {
  const std::string value(max_size * 2 / 3, 'x');
  for (const bool should_drop : {false, true}) {
    close_gate();
    upload_stream first = open_upload();
    ASSERT_THAT(write(first, value), Is(success));
    is_gate_closed = false;
    upload_stream second = open_upload();
    EXPECT_THAT(wait(second.async_write(value, with_timeout(20ms, as_pending))), Is(asio::error::timed_out));
    second.async_write(value, asio::detached);
    should_drop ? first.close() : void(gate.cancel());
    EXPECT_EQ(wait_for_result(second.async_finish(as_pending)), value.size());
  }
}

TEST_F(RpcClientStreams, HandlerThatEndsEarlyFailsWrites) {
  for (const std::string first_value : {"abc", "fail"}) {
    upload_stream stream = open_upload(1);
    error_code ec = write(stream, first_value);
    while (!ec) ec = write(stream, std::string(100'000, 'x'));
    const auto finished = stream.async_finish(as_pending);
    if (first_value == "fail") {
      EXPECT_EQ(ec.message(), "rejected");
      EXPECT_EQ(wait(finished).message(), "rejected");
    } else {
      EXPECT_THAT(ec, Is(asio::error::broken_pipe));
      EXPECT_EQ(wait_for_result(finished), 3U);
    }
  }
}

TEST_F(RpcClientStreams, HandlerNeverReadsEofAfterDropOrDisconnect) {
  for (const bool should_disconnect : {false, true}) {
    close_gate();
    upload_stream stream = open_upload();
    ASSERT_THAT(write(stream, "unread"), Is(success));
    const auto finished = stream.async_finish(as_pending);
    should_disconnect ? client.close() : stream.close();
    EXPECT_THAT(wait(finished), Is(asio::error::operation_aborted));
    run_until([&] { return final_read_error.has_value(); });
    EXPECT_THAT(std::exchange(final_read_error, {}).value(), Is(asio::error::operation_aborted));
  }
  EXPECT_TRUE(received.empty());
}

TEST_F(RpcClientStreams, ShutdownEndsStreamAfterGracePeriod) {
  upload_stream stream = open_upload();
  wait_for_result(local_service.server.async_shutdown(as_pending));
  EXPECT_THAT(final_read_error.value(), Is(asio::error::operation_aborted));
  EXPECT_THAT(wait(stream.async_finish(as_pending)), Is(rpc::error::connection_lost));
}

TEST_F(RpcClientStreams, BidirectionalStreamHasWindowInEachDirection) {
  auto stream = wait_for_result(client.async_open(prefix_each, ">", as_pending));
  constexpr std::uint32_t value_count = 40;
  for (std::uint32_t index = 0; index < value_count; ++index)
    stream.async_write(make_pattern(50'000, index), asio::detached);
  wait_for_result(stream.async_shutdown(as_pending));
  EXPECT_THAT(wait(stream.async_write("", as_pending)), Is(asio::error::broken_pipe));
  for (std::uint32_t index = 0; index < value_count; ++index)
    ASSERT_TRUE(wait_for_result(stream.async_read(as_pending)) == ">" + make_pattern(50'000, index));
  EXPECT_EQ(wait_for_result(stream.async_read(as_pending)), ">" + error_code(asio::error::eof).message());
  EXPECT_THAT(wait(stream.async_read(as_pending)), Is(asio::error::eof));
}

TEST_F(RpcClientStreams, TryWriteDeclinesWhenAsyncWriteWouldWaitOrFail) {
  close_gate();
  upload_stream stream = open_upload();
  EXPECT_FALSE(stream.try_write(std::string(20'000, 'x')));
  const std::string value(10'000, 'x');
  ASSERT_TRUE(stream.try_write(value));
  for (int count = 1; count < 26; ++count) ASSERT_THAT(write(stream, value), Is(success));
  EXPECT_FALSE(stream.try_write("beyond the window"));
  gate.cancel();
  const auto long_write = stream.async_write(std::string(900'000, 'x'), as_pending);
  EXPECT_FALSE(stream.try_write("overtaking"));
  EXPECT_THAT(wait(long_write), Is(success));
  const auto finished = stream.async_finish(as_pending);
  EXPECT_FALSE(stream.try_write("after finish"));
  EXPECT_EQ(wait_for_result(finished), 26 * value.size() + 900'000);
  EXPECT_FALSE(stream.try_write("after the reply"));
  stream.close();
  EXPECT_FALSE(stream.try_write("after close"));
}

// The test keeps the handler's ends, and uses only the `try_` functions on all four, over several windows.
TEST_F(RpcClientStreams, TryFunctionsKeepOrderReturnCreditAndDeclineAfterTimeSlice) {
  constexpr rpc::method<rpc::stream<std::string>(std::string, rpc::stream<std::string>)> export_ends{"export"};
  rpc::reader<std::string> server_reader;
  std::optional<rpc::writer<std::string>> server_writer;
  local_service.server.handle(export_ends, [&](rpc::call& /*call*/, std::string /*request*/,
                                               rpc::reader<std::string> in, rpc::writer<std::string> out) {
    server_reader = std::move(in);
    server_writer.emplace(std::move(out));
    return gate.async_wait(asio::use_awaitable);
  });
  EXPECT_FALSE(server_reader.try_read());
  auto stream = wait_for_result(client.async_open(export_ends, "", as_pending));
  run_until([&] { return server_writer.has_value(); });
  const auto transfer_values = [&](auto& source, auto& destination) {
    constexpr std::uint32_t value_count = 200;
    EXPECT_FALSE(destination.try_read());
    EXPECT_FALSE(source.try_write(std::string(20'000, 'x')));
    std::uint32_t write_count = 0;
    std::uint32_t read_count = 0;
    run_until([&] {
      while (write_count < value_count && source.try_write(make_pattern(5000, write_count))) ++write_count;
      EXPECT_LE(write_count - read_count, 52U);  // The window.
      while (const auto value = destination.try_read()) EXPECT_TRUE(*value == make_pattern(5000, read_count++));
      return read_count == value_count;
    });
  };
  transfer_values(stream, server_reader);
  transfer_values(*server_writer, stream);

  // One handler repeats `operation`, which neither the window nor a lack of values can stop within `burst_size` calls.
  constexpr int burst_size = 200;
  const auto expect_time_slice_limit = [&](const std::function<bool()>& operation) {
    std::optional<int> count;
    asio::post(context, [&] {
      for (count = 0; *count < burst_size && operation(); ++*count) std::this_thread::sleep_for(100us);
    });
    run_until([&] { return count.has_value(); });
    EXPECT_LT(*count, burst_size);
    run_until([&] {
      while (*count < burst_size && operation()) ++*count;
      return *count == burst_size;
    });
  };
  const auto transfer_burst = [&](auto& source, auto& destination) {
    int write_count = 0;
    int read_count = 0;
    expect_time_slice_limit([&] {
      const bool is_written = source.try_write(std::to_string(write_count));
      if (is_written) ++write_count;
      return is_written;
    });
    EXPECT_EQ(call(add, {1, 2}), 3);  // Its request and reply follow the values.
    expect_time_slice_limit([&] {
      const auto value = destination.try_read();
      if (value) {
        EXPECT_EQ(*value, std::to_string(read_count++));
      }
      return value.has_value();
    });
  };
  transfer_burst(stream, server_reader);
  transfer_burst(*server_writer, stream);

  const auto pending_read = server_reader.async_read(as_pending);
  stream.close();
  EXPECT_THAT(wait(pending_read), Is(asio::error::operation_aborted));
  EXPECT_FALSE(server_writer->try_write("after cancellation"));
  EXPECT_FALSE(server_reader.try_read());
  EXPECT_FALSE(stream.try_read());
}

TEST_F(RpcClientStreams, BatchedValuesArriveWithNoFurtherOperation) {
  upload_stream stream = open_upload();
  std::vector<std::string> values;
  // More than are sent singly, but fewer than fill a batch.
  while (values.size() < 12) ASSERT_TRUE(stream.try_write(values.emplace_back(std::to_string(values.size()))));
  run_until([&] { return received.size() == values.size(); });
  EXPECT_EQ(received, values);
}

TEST_F(RpcClientStreams, TryReadLeavesErrorsToAsyncRead) {
  constexpr rpc::method<rpc::stream<int>(int)> send_numbers{"numbers"};
  local_service.server.handle(send_numbers,
                              [](rpc::call& /*call*/, int /*request*/, rpc::writer<int> out) -> awaitable<void> {
                                for (const int number : {1, 1000, 3}) co_await out.async_write(number);
                              });
  constexpr rpc::method<rpc::stream<std::int8_t>(int)> receive_bytes{"numbers"};
  auto numbers = wait_for_result(client.async_open(receive_bytes, 0, as_pending));
  run_until([&] { return local_service.server.stats().calls_under_way == 0; });
  EXPECT_EQ(call(add, {1, 2}), 3);  // Its reply follows the values.
  EXPECT_EQ(numbers.try_read(), 1);
  for (int count = 0; count < 2; ++count) EXPECT_FALSE(numbers.try_read());
  EXPECT_THAT(wait(numbers.async_read(as_pending)), Is(rpc::error::bad_reply));
  EXPECT_EQ(numbers.try_read(), 3);
  EXPECT_FALSE(numbers.try_read());
  EXPECT_THAT(wait(numbers.async_read(as_pending)), Is(asio::error::eof));
}

TEST_F(RpcClientStreams, MismatchedKindIsNamedInErrorText) {
  EXPECT_THAT(get_call_error(rpc::method<int(int)>{"upload"}, 0), Is(rpc::error::unknown_method));
  EXPECT_EQ(client.error_text(),
            R"(the server's method "upload" is a client stream, but the client has declared it as a unary call)");
}

}  // namespace
}  // namespace weft::test
