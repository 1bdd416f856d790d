// Calls whose memory, or whose handler's buffer, cannot be accessed.

#include "features/rpc/service.hpp"
#include "support/resources.hpp"
#include "support/truncatable_file.hpp"

namespace weft::test {
namespace {

class RpcBadAddress : public testing::Test, public rpc_loop {};

TEST_F(RpcBadAddress, PutFromUnmappedRangeFailsAndWritesNothing) {
  const rpc::method<void(transfer_request)> fill{"fill"};
  error_code put_result;
  local_service.server.handle(
      fill,
      // NOLINTNEXTLINE(cppcoreguidelines-avoid-capturing-lambda-coroutines): the server keeps it.
      [&](rpc::call& call, transfer_request request) -> awaitable<void> {
        std::tie(put_result, std::ignore) = co_await call.async_put(asio::const_buffer(nullptr, large_message_size),
                                                                    request.destination, 0, as_tuple_awaitable);
      });
  std::string destination(large_message_size, '.');
  wait(client.async_call(fill, transfer_request{{}, rpc::writable(asio::buffer(destination)), 0}, as_pending));
  EXPECT_THAT(put_result, Is(asio::error::fault));
  EXPECT_EQ(destination.find_first_not_of('.'), std::string::npos);
}

TEST_F(RpcBadAddress, ShortWritableIsChecked) {
  const rpc::writable unmapped(asio::mutable_buffer(reinterpret_cast<void*>(64), 8));
  EXPECT_THAT(get_call_error(copy, transfer_request{rpc::readable(asio::buffer("x", 1)), unmapped, 0}),
              Is(asio::error::fault));
}

TEST_F(RpcBadAddress, ShortPutToTruncatedWritableFailsCall) {
  truncatable_file file(4096);
  const auto reply = client.async_call(
      copy, transfer_request{rpc::readable(asio::buffer("x", 1)), rpc::writable(file.get_buffer()), 0}, as_pending);
  file.resize_file(0);
  EXPECT_THAT(wait(reply), Is(asio::error::fault));
  EXPECT_THAT(client.error_text(), testing::HasSubstr("has been truncated"));
  EXPECT_EQ(call(add, {1, 2}), 3);
}

// A process that is low on descriptors opens no bulk rail, so on a network the memory travels in frames.
TEST_F(RpcBadAddress, GetFromTruncatedReadableFails) {
  truncatable_file file(large_message_size);
  EXPECT_EQ(call(add, {1, 2}), 3);
  const descriptor_exhaustion exhaustion(4);
  const rpc::method<void(transfer_request)> read{"read"};
  std::optional<error_code> get_result;
  local_service.server.handle(
      read,
      // NOLINTNEXTLINE(cppcoreguidelines-avoid-capturing-lambda-coroutines): the server keeps it.
      [&](rpc::call& call, transfer_request request) -> awaitable<void> {
        file.resize_file(large_message_size / 2);
        std::string bytes(request.source.size(), '.');
        get_result = std::get<0>(co_await call.async_get(asio::buffer(bytes), request.source, 0, as_tuple_awaitable));
      });
  const error_code call_result = get_call_error(read, transfer_request{rpc::readable(file.get_buffer()), {}, 0});
  run_until([&] { return get_result.has_value(); });
  EXPECT_NE(*get_result, success);
  EXPECT_THAT(call_result ? call_result : *get_result, Is(asio::error::fault));
}

}  // namespace
}  // namespace weft::test
