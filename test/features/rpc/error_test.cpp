// Whether an error code tells the truth: about the call's execution, and about the failure's text.

#include "features/rpc/service.hpp"

namespace weft::test {
namespace {

/// The step at which the codec of `faulty_value` throws.
enum class codec_fault : char { none, encode, decode, allocate };

struct faulty_value {
  codec_fault fault;
};

}  // namespace
}  // namespace weft::test

template <>
struct weft::rpc::codec<weft::test::faulty_value> {
  static std::string encode(const test::faulty_value& value) {
    if (value.fault == test::codec_fault::encode) throw std::runtime_error("encode\x1b fault");
    return {static_cast<char>(value.fault)};
  }
  static bool decode(std::string_view bytes, test::faulty_value& value) {
    value.fault = test::codec_fault{bytes.at(0)};
    if (value.fault == test::codec_fault::decode) throw std::runtime_error("decode fault");
    if (value.fault == test::codec_fault::allocate) throw std::bad_alloc();
    return true;
  }
};

namespace weft::test {
namespace {

using testing::HasSubstr;

constexpr std::array codec_faults{codec_fault::encode, codec_fault::decode, codec_fault::allocate};

class RpcErrors : public testing::Test, public rpc_loop {};

TEST_F(RpcErrors, InvalidRequestIsBadMessageAndDoesNotRun) {
  constexpr rpc::method<void(faulty_value)> consume{"consume"};
  int run_count = 0;
  local_service.server.handle(consume, [&](rpc::call& /*call*/, faulty_value /*value*/) { ++run_count; });
  for (const codec_fault fault : codec_faults)
    EXPECT_THAT(get_call_error(consume, {fault}), Is(rpc::error::bad_message));
  EXPECT_EQ(run_count, 0);
}

TEST_F(RpcErrors, InvalidReplyIsBadReply) {
  constexpr rpc::method<faulty_value(codec_fault)> produce{"produce"};
  local_service.server.handle(produce, [](rpc::call& /*call*/, codec_fault fault) { return faulty_value{fault}; });
  for (const codec_fault fault : codec_faults) EXPECT_THAT(get_call_error(produce, fault), Is(rpc::error::bad_reply));
  EXPECT_EQ(client.error_text(), R"(the server cannot encode the reply of "produce")");
  run_until([&] { return log_contains(R"(cannot encode the reply of "produce": "encode\x1b fault")"); });
  EXPECT_THAT(get_call_error(produce, codec_fault::none), Is(success));
}

awaitable<void> write_faulty_values(rpc::call& /*call*/, std::vector<codec_fault> faults,
                                    rpc::writer<faulty_value> out) {
  for (const codec_fault fault : faults) co_await out.async_write({fault});
}

TEST_F(RpcErrors, InvalidStreamValueIsBadReply) {
  constexpr rpc::method<rpc::stream<faulty_value>(std::vector<codec_fault>)> produce{"produce"};
  local_service.server.handle(produce, write_faulty_values);
  const std::vector faults{codec_fault::decode, codec_fault::none, codec_fault::encode};
  rpc::reader<faulty_value> values = wait_for_result(client.async_open(produce, faults, as_pending));
  EXPECT_THAT(wait(values.async_read(as_pending)), Is(rpc::error::bad_reply));
  EXPECT_THAT(wait(values.async_read(as_pending)), Is(success));
  EXPECT_THAT(wait(values.async_read(as_pending)), Is(rpc::error::bad_reply));
}

TEST_F(RpcErrors, OversizedStreamValueIsBadReply) {
  client = rpc::client(fabric, local_service.server.local_address(), {.max_message_size = 2000});
  rpc::reader<std::string> values = wait_for_result(client.async_open(count_up, {1, 2000, false}, as_pending));
  EXPECT_THAT(wait(values.async_read(as_pending)), Is(rpc::error::bad_reply));
  EXPECT_THAT(client.error_text(), HasSubstr("max_message_size"));
}

awaitable<void> recover_then_throw(rpc::call& /*call*/, int /*request*/, rpc::writer<faulty_value> out) {
  const auto [ec] = co_await out.async_write({codec_fault::encode}, as_tuple_awaitable);
  EXPECT_THAT(ec, Is(rpc::error::bad_message));
  co_await out.async_write({codec_fault::none});
  throw std::runtime_error("unrelated");
}

TEST_F(RpcErrors, StreamContinuesAfterHandledWriteError) {
  constexpr rpc::method<rpc::stream<faulty_value>(int)> produce{"produce"};
  local_service.server.handle(produce, recover_then_throw);
  rpc::reader<faulty_value> values = wait_for_result(client.async_open(produce, 0, as_pending));
  EXPECT_THAT(wait(values.async_read(as_pending)), Is(success));
  EXPECT_THAT(wait(values.async_read(as_pending)), Is(rpc::error::handler_failed));
}

TEST_F(RpcErrors, ErrorTextHasEscapedFailureText) {
  constexpr rpc::method<void(int)> fail{"fail"};
  local_service.server.handle(fail, [](rpc::call& /*call*/, int code) { throw rpc::failure(code, "a\nb"); });
  EXPECT_EQ(get_call_error(fail, 7).message(), R"(a\x0ab)");
  EXPECT_EQ(client.error_text(), R"(the handler of "fail" has failed with code 7: a\x0ab)");
}

// A server sends `cancelled` only if a call ends between its `close` and that of the connection, on another thread.
TEST_F(RpcErrors, CallThatServerCancelsIsConnectionLost) {
  using namespace std::string_literals;
  channel_listener listener(fabric, get_ephemeral_address());
  client = rpc::client(fabric, listener.local_address());
  const auto sum = client.async_call(add, {1, 2}, as_pending);
  channel raw_server = wait_for_result(listener.async_accept(as_pending));
  receive(raw_server);
  send(raw_server, "\7wrpc\2\0\1\0\0\0\0\0\1\0"s + std::string(8, '\1'));
  ASSERT_EQ(receive(raw_server).front(), '\2');
  constexpr char cancelled_outcome = 8;
  send(raw_server, "\10\0\0\0\0"s + cancelled_outcome + std::string(8, '\0'));
  EXPECT_THAT(wait(sum), Is(rpc::error::connection_lost));
  EXPECT_EQ(client.error_text(), "the server has shut down");
}

using detail::calls::make_failure_code;

TEST(RpcFailureTexts, RetainedCodesKeepTheirOwnText) {
  std::vector<error_code> codes;
  for (int key = 0; key < 5000; ++key) codes.push_back(make_failure_code(404, "no key " + std::to_string(key)));
  for (std::size_t key = 0; key < codes.size(); ++key) {
    ASSERT_EQ(codes[key].message(), "no key " + std::to_string(key));
    ASSERT_EQ(codes[key], error_code(404, rpc::failure_category()));
  }
}

TEST(RpcFailureTexts, EvictedTextIsReplacedByItsCode) {
  const error_code evicted_code = make_failure_code(405, "evicted");
  const error_code repeated_code = make_failure_code(405, "repeated");
  for (int key = 0; key < 9000; ++key) {
    make_failure_code(405, std::string(1000, 'x') + std::to_string(key));
    make_failure_code(405, "repeated");
  }
  EXPECT_EQ(evicted_code.message(), "the handler has failed with code 405");
  EXPECT_EQ(repeated_code.message(), "repeated");
  EXPECT_EQ(make_failure_code(405, "latest").message(), "latest");
}

TEST(RpcFailureTexts, ExhaustedIndicesAffectOnlyTheirCode) {
  int key = 0;
  while (key <= 500'000 && detail::calls::store_failure_text(406, std::to_string(key)) != 0) ++key;
  EXPECT_LE(key, 500'000);
  EXPECT_EQ(make_failure_code(406, "new").message(), "the handler has failed with code 406");
  EXPECT_EQ(make_failure_code(407, "new").message(), "new");
}

}  // namespace
}  // namespace weft::test
