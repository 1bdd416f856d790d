// A client whose server has a host name with several addresses.

#include <weft/rpc.hpp>

#include "ofi/socket_address.hpp"
#include "support/child_process_entry.hpp"
#include "support/fixture.hpp"
#include "support/isolated_resolver.hpp"

namespace weft::test {
namespace {

const child_process_entry call_by_name("call-by-name", [](const child_process_entry::arguments& /*args*/) {
  isolate_resolver("10.0.0.2 node\n10.0.0.1 node\n");
  ASSERT_EQ(detail::ofi::resolve({"node", 0}).front().host(), "10.0.0.2");
  fabric_loop test_loop(fabric_options{.provider = "tcp"});
  const rpc::method<int(int)> increment{"increment"};
  rpc::server server(test_loop.fabric, address("10.0.0.1", 0));
  server.handle(increment, [](rpc::call& /*call*/, int value) { return value + 1; });
  server.async_run(asio::detached);
  rpc::client client(test_loop.fabric, address("node", server.local_address().port()));
  EXPECT_EQ(test_loop.wait_for_result(client.async_call(increment, 1, with_timeout(5s, as_pending))), 2);
});

TEST(ServerHostName, CallSkipsAddressThatDropsPackets) {
  SKIP_WITHOUT_NAMESPACES();
  expect_success(call_by_name);
}

}  // namespace
}  // namespace weft::test
