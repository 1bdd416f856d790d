// Calls on RDM rails over a veth link. Each side is a new process, because psm3 enumerates its NICs only once.

#include "features/rpc/service.hpp"
#include "support/dual_link_network.hpp"

namespace weft::test {
namespace {

const child_process_entry remote_service("remote-service", [](const child_process_entry::arguments& /*given*/) {
  mount_private_sysfs();
  fabric_loop local_loop;
  service local_service(local_loop.fabric, {"0.0.0.0", 7000}, {.peer_timeout = 0s});
  local_service.server.async_run(asio::detached);
  child_process_entry::print_line("ready");
  local_loop.context.run();
});

const child_process_entry remote_caller("remote-caller", [](const child_process_entry::arguments& /*given*/) {
  const dual_link_network hosts;
  mount_private_sysfs();
  fabric_loop local_loop;
  process server = hosts.start_server(remote_service.make_command());
  server.read_line();
  rpc::client client(local_loop.fabric, {dual_link_network::get_server_host(0), 7000});

  for (std::size_t size = 1; size < 4 * large_message_size; size *= 5) {
    const std::string source = make_long_pattern(size);
    if (size < large_message_size) {
      EXPECT_TRUE(local_loop.wait_for_result(client.async_call(echo_text, source, as_pending)) == source) << size;
    }
    std::string destination(size, '.');
    const transfer_request request{rpc::readable(asio::buffer(source)), rpc::writable(asio::buffer(destination)), 0};
    local_loop.wait_for_result(client.async_call(copy, request, as_pending));
    EXPECT_TRUE(destination == source) << size;
  }
  EXPECT_GT(local_loop.fabric.stats().traffic.bytes_sent, 0U);

  const count_request stream_request{1000, 1000, false};
  rpc::reader<std::string> values = local_loop.wait_for_result(client.async_open(count_up, stream_request, as_pending));
  for (std::uint32_t index = 0; index < stream_request.value_count; ++index)
    ASSERT_EQ(std::stoul(local_loop.wait_for_result(values.async_read(as_pending))), index);
  EXPECT_THAT(local_loop.wait(values.async_read(as_pending)), Is(asio::error::eof));

  EXPECT_THAT(local_loop.wait(client.async_call(block, 1, with_timeout(50ms, as_pending))), Is(asio::error::timed_out));
  const auto blocked_call = client.async_call(block, 2, as_pending);
  EXPECT_EQ(local_loop.wait_for_result(client.async_call(add, {1, 2}, as_pending)), 3);
  server.kill();
  EXPECT_THAT(local_loop.wait(blocked_call), Is(rpc::error::connection_lost));

  process successor = hosts.start_server(remote_service.make_command());
  successor.read_line();
  EXPECT_EQ(local_loop.wait_for_result(client.async_call(add, {3, 4}, as_pending)), 7);
});

TEST(RpcBetweenHosts, CallsMemoryAndStreamsCrossVethLinkAndClientReconnects) {
  if (get_rail_provider() != "psm3" && get_rail_provider() != "tcp;ofi_rxm")
    GTEST_SKIP() << "needs psm3 or tcp;ofi_rxm";
  SKIP_WITHOUT_DUAL_LINK_NETWORK();
  expect_success(remote_caller);
}

}  // namespace
}  // namespace weft::test
