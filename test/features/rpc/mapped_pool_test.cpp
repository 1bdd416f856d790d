// A call's readable memory in a pool that the server maps.

#include "features/rpc/service.hpp"

namespace weft::test {
namespace {

class RpcMappedPool : public testing::Test, public rpc_loop {};

TEST_F(RpcMappedPool, ServerCopiesReadableFromMappedPool) {
  if (!uses_shared_memory()) GTEST_SKIP() << "only a peer on shared memory maps a pool";
  const std::string source = make_long_pattern(large_message_size);
  const lease block = buffer_pool(fabric, 1, source.size(), remote_access::read).try_acquire();
  asio::buffer_copy(block.buffer(), asio::buffer(source));
  std::string destination(source.size(), '.');
  call(copy, transfer_request{rpc::readable(block.buffer()), rpc::writable(asio::buffer(destination)), 0});
  EXPECT_TRUE(destination == source);
  EXPECT_EQ(fabric.stats().traffic.bytes_zero_copy, source.size());
}

}  // namespace
}  // namespace weft::test
