// A call's readable and writable memory.

#include <sys/mman.h>

#include <list>

#include "base/mapped_pages.hpp"
#include "features/rpc/service.hpp"
#include "support/resources.hpp"

namespace weft::test {
namespace {

transfer_request make_transfer_request(const std::string& source, std::string& destination, std::uint64_t offset = 0) {
  return {rpc::readable(asio::buffer(source)), rpc::writable(asio::buffer(destination)), offset};
}

class RpcMemory : public testing::Test, public rpc_loop {
 protected:
  /// Makes the server copy `size` bytes, and returns the number of bytes that it put by remote access.
  std::uint64_t expect_copy(std::size_t size) {
    const std::uint64_t initial_bytes = fabric.stats().traffic.bytes_put;
    const std::string source = make_long_pattern(size);
    std::string destination(size + 5, '.');
    call(copy, make_transfer_request(source, destination, 3));
    EXPECT_TRUE(destination == "..." + source + "..") << size;
    return fabric.stats().traffic.bytes_put - initial_bytes;
  }
};

TEST_F(RpcMemory, SmallDataIsInlineAndLargeDataUsesRemoteAccess) {
  for (const std::size_t size : {0U, 1U, 8000U, 8192U}) EXPECT_EQ(expect_copy(size), 0U);
  EXPECT_EQ(fabric.stats().traffic.bytes_got, 0U);
  for (const std::size_t size : {std::size_t{8193}, std::size_t{100'000}, large_message_size})
    EXPECT_EQ(expect_copy(size), size);
}

TEST_F(RpcMemory, ReadOnlyDestinationGivesBadAddress) {
  const detail::mapped_pages pages(100'000);
  const asio::mutable_buffer destination(pages.get_bytes().data(), pages.get_bytes().size());
  ASSERT_EQ(::mprotect(destination.data(), destination.size(), PROT_READ), 0);
  EXPECT_THAT(get_call_error(copy, transfer_request{rpc::readable(destination), rpc::writable(destination), 0}),
              Is(asio::error::fault));
  EXPECT_EQ(expect_copy(destination.size()), destination.size());
}

TEST_F(RpcMemory, RejectsRangeOutOfBounds) {
  for (const std::size_t size : {10U, 100'000U}) {
    std::string destination(size, '.');
    log_text.clear();
    EXPECT_THAT(get_call_error(copy, make_transfer_request(make_long_pattern(size), destination, 1)),
                Is(rpc::error::handler_failed));
    run_until([&] { return log_contains("Permission denied"); });
    EXPECT_EQ(destination, std::string(size, '.'));
  }
}

TEST_F(RpcMemory, CallWithCancelledPutDoesNotSucceed) {
  const std::string bytes(large_message_size, 'x');
  const rpc::method<void(transfer_request)> fill{"fill"};
  std::optional<pending<error_code>> filling;
  error_code put_result;
  local_service.server.handle(fill, [&](rpc::call& call, const transfer_request& request) {
    // Start many puts, so that some are still queued at the cancellation.
    for (int count = 0; count < 64; ++count) {
      call.async_put(asio::buffer(bytes), request.destination, 0,
                     [&](error_code ec, std::size_t /*size*/) { put_result = ec; });
    }
    filling->cancel(asio::cancellation_type::terminal);
  });
  std::string destination(large_message_size, '.');
  filling = client.async_call(fill, make_transfer_request({}, destination), as_pending);
  EXPECT_THAT(wait(*filling), Is(asio::error::operation_aborted));
  run_until([&] { return put_result && local_service.server.stats().calls_under_way == 0; });
}

TEST_F(RpcMemory, RejectsAttachmentOfCallOnAnotherConnection) {
  const rpc::method<void(transfer_request)> reuse_first_attachment{"reuse first attachment"};
  std::optional<rpc::writable> first;
  local_service.server.handle(
      reuse_first_attachment,
      // NOLINTNEXTLINE(cppcoreguidelines-avoid-capturing-lambda-coroutines): the server keeps it.
      [&](rpc::call& call, transfer_request request) -> awaitable<void> {
        if (!first) first = request.destination;
        co_await call.async_put(asio::buffer("x", 1), *first, 0);
      });
  std::string destination = ".";
  call(reuse_first_attachment, make_transfer_request({}, destination));
  destination = ".";
  client = rpc::client(fabric, local_service.server.local_address());
  EXPECT_THAT(get_call_error(reuse_first_attachment, make_transfer_request({}, destination)),
              Is(rpc::error::handler_failed));
  EXPECT_EQ(destination, ".");
}

awaitable<void> swap_halves(rpc::call& call, transfer_request request) {
  const std::uint64_t half = request.source.size() / 2;
  const std::array crossed{extent{0, half, half}, extent{half, 0, half}};
  const std::array identity_extents{extent{half, half, half}, extent{0, 0, half}};
  std::string bytes(2 * half, '\0');
  EXPECT_EQ(co_await call.async_get(asio::buffer(bytes), request.source, crossed), bytes.size());
  EXPECT_EQ(co_await call.async_put(asio::buffer(bytes), request.destination, identity_extents), bytes.size());
}

TEST_F(RpcMemory, ExtentsUseTheirOffsets) {
  constexpr rpc::method<void(transfer_request)> swap{"swap"};
  local_service.server.handle(swap, swap_halves);
  for (const std::size_t half : {5U, 200'000U}) {
    const std::string source = make_long_pattern(2 * half);
    std::string destination(source.size(), '.');
    call(swap, make_transfer_request(source, destination));
    EXPECT_TRUE(destination == source.substr(half) + source.substr(0, half));
  }
}

awaitable<void> overwrite(rpc::call& call, rpc::writable destination) {
  const std::string full_contents(destination.size(), 'b');
  co_await call.async_put(asio::buffer("aaaa", 4), destination, 0);
  co_await call.async_put(asio::buffer(full_contents), destination, 0);
  co_await call.async_put(asio::buffer("c", 1), destination, 1);
}

TEST_F(RpcMemory, AwaitedPutsApplyInOrderOnAnyPath) {
  constexpr rpc::method<void(rpc::writable)> layers{"layers"};
  local_service.server.handle(layers, overwrite);
  expect_copy(large_message_size);
  std::string destination(100'000, '.');
  call(layers, rpc::writable(asio::buffer(destination)));
  EXPECT_TRUE(destination == "bc" + std::string(99'998, 'b'));
}

awaitable<void> copy_after_gate(asio::steady_timer& gate, rpc::call& call, transfer_request request) {
  gate.expires_at(asio::steady_timer::time_point::max());
  co_await gate.async_wait(as_tuple_awaitable);
  std::string bytes(request.source.size(), '\0');
  co_await call.async_get(asio::buffer(bytes), request.source, 0);
  co_await call.async_put(asio::buffer(bytes), request.destination, 0);
}

TEST_F(RpcMemory, FirstTransferSucceedsDuringShutdown) {
  if (uses_link_transport()) GTEST_SKIP() << "on shared memory and RDM rails, a bulk rail needs no listener";
  constexpr rpc::method<void(transfer_request)> late{"late"};
  asio::steady_timer gate(context, 0s);
  local_service.server.handle(late, std::bind_front(copy_after_gate, std::ref(gate)));
  const std::string source = make_long_pattern(large_message_size);
  std::string destination(large_message_size, '.');
  const auto copied = client.async_call(late, make_transfer_request(source, destination), as_pending);
  run_until([&] { return gate.expiry() == asio::steady_timer::time_point::max(); });
  local_service.server.async_shutdown(asio::detached);
  gate.cancel();
  wait_for_result(copied);
  EXPECT_TRUE(destination == source);
}

/// Client and server have separate loops, so that the client's loop can be paused.
TEST(RpcKeys, LargeTransferNeedsNoClientRoundTripForKeyOrRevocation) {
  if (uses_link_transport() || !uses_verbs()) GTEST_SKIP() << "only a NIC serves remote access without its process";
  rpc_loop server_loop;
  fabric_loop client_loop;
  rpc::client client(client_loop.fabric, server_loop.local_service.server.local_address());
  const std::string source = make_long_pattern(100'000);
  std::string destination(source.size(), '.');
  const auto first = client.async_call(copy, make_transfer_request(source, destination), as_pending);
  server_loop.run_blocking([&] { client_loop.wait_for_result(first); });
  server_loop.run_blocking([&] { client_loop.run_to_completion(); });

  const auto second = client.async_call(copy, make_transfer_request(source, destination), as_pending);
  server_loop.run_until([&] { return server_loop.local_service.server.stats().methods.at("copy").calls == 2; });
  client_loop.wait_for_result(second);
}

const child_process_entry low_memlock_client("rpc-low-memlock-client",
                                             [](const child_process_entry::arguments& /*given*/) {
                                               drop_privileges();
                                               rpc_loop local_loop;
                                               const std::string source = make_long_pattern(9'000'000);
                                               std::string destination(source.size(), '.');
                                               local_loop.call(copy, make_transfer_request(source, destination));
                                               EXPECT_TRUE(destination == source);
                                             });

TEST(RpcKeys, MemoryAboveLockLimitIsCopied) {
  if (!uses_verbs()) GTEST_SKIP() << "tcp locks no memory";
  if (uses_rdm_rails()) GTEST_SKIP() << "one endpoint of verbs;ofi_rxm pins more than the limit allows";
  expect_success(low_memlock_client);
}

/// A server in another process that continuously writes and reads the memory of a call.
class RpcServerInMidTransfer : public testing::Test, public fabric_loop {
 protected:
  /// Returns when the server's first bytes have arrived.
  auto start_endless_transfer(const auto& token) {
    std::ranges::fill(source, 'r');
    std::ranges::fill(destination, '.');
    auto started = client.async_call(transfer_forever, make_transfer_request(source, destination), token);
    run_until([&] {
      return started.is_done() || static_cast<volatile char&>(destination.front()) == 'x' ||
             static_cast<volatile char&>(destination.back()) == 'x';
    });
    return started;
  }

  void reuse_memory() {
    std::ranges::fill(source, '!');
    std::ranges::fill(destination, '!');
  }

  /// The server aborts if it has read the reused memory.
  void expect_buffers_unmodified() {
    const std::string copy_source = make_long_pattern(large_message_size);
    std::string copy_destination(large_message_size, '.');
    wait_for_result(client.async_call(copy, make_transfer_request(copy_source, copy_destination), as_pending));
    EXPECT_TRUE(copy_destination == copy_source);
    EXPECT_EQ(destination.find_first_not_of('!'), std::string::npos);
  }

  process server = rpc_server.start({reserve_address().to_string()});
  const address server_address = address::parse(server.read_line());
  rpc::client client{fabric, server_address, {.peer_timeout = 0s}};
  std::string source = std::string(uses_verbs() ? 300'000 : 6'000'000, 'r');
  std::string destination = std::string(source.size(), '.');
};

TEST_F(RpcServerInMidTransfer, CancellationRevokesMemory) {
  for (int round = 0; round < 5; ++round) {
    const auto endless_transfer = start_endless_transfer(as_pending);
    endless_transfer.cancel();
    EXPECT_THAT(wait(endless_transfer), Is(asio::error::operation_aborted));
    reuse_memory();
    expect_buffers_unmodified();
  }
}

TEST_F(RpcServerInMidTransfer, CancellationRevokesMemoryFromStoppedServerWithoutFailingOtherCalls) {
  const std::string copy_source = make_long_pattern(large_message_size);
  for (int round = 0; round < 4; ++round) {
    const bool by_deadline = round % 2 == 1;
    const auto endless_transfer = by_deadline
                                      ? start_endless_transfer(with_timeout(uses_verbs() ? 3s : 300ms, as_pending))
                                      : start_endless_transfer(as_pending);
    std::string copy_destination(large_message_size, '.');
    const auto other = client.async_call(copy, make_transfer_request(copy_source, copy_destination), as_pending);
    server.suspend();
    if (!by_deadline) endless_transfer.cancel();
    EXPECT_THAT(wait(endless_transfer), Is(by_deadline ? asio::error::timed_out : asio::error::operation_aborted));
    reuse_memory();
    server.resume();
    wait_for_result(other);
    EXPECT_TRUE(copy_destination == copy_source);
    expect_buffers_unmodified();
  }
  EXPECT_EQ(client.error_text(), "");
}

TEST_F(RpcServerInMidTransfer, CancellationDuringShutdownFailsNoOtherCall) {
  const std::string copy_source = make_long_pattern(uses_verbs() ? large_message_size : 32U << 20U);
  std::vector<std::string> copy_destinations(4, std::string(copy_source.size(), '.'));
  std::vector<pending<error_code>> cancelled_calls{start_endless_transfer(as_pending),
                                                   start_endless_transfer(as_pending)};
  std::vector<pending<error_code>> other_calls;
  for (std::string& bytes : copy_destinations)
    other_calls.push_back(client.async_call(copy, make_transfer_request(copy_source, bytes), as_pending));
  wait_for_result(client.async_call(add, operands{1, 2}, as_pending));  // The earlier calls have started.

  // This process's loop does not run meanwhile, so the transfers cannot finish.
  server.signal(SIGTERM);
  fabric_loop probe_loop;
  for (error_code result; !result;) {
    channel probe(probe_loop.fabric);
    result = probe_loop.wait(probe.async_connect(server_address, as_pending));
  }
  server.suspend();
  for (const auto& cancelled : cancelled_calls) cancelled.cancel();
  for (const auto& cancelled : cancelled_calls) EXPECT_THAT(wait(cancelled), Is(asio::error::operation_aborted));
  reuse_memory();
  server.resume();
  for (const auto& other : other_calls) EXPECT_THAT(wait(other), Is(success));
  for (const std::string& bytes : copy_destinations) EXPECT_TRUE(bytes == copy_source);
  EXPECT_EQ(destination.find_first_not_of('!'), std::string::npos);
}

TEST_F(RpcServerInMidTransfer, ClosingClientRevokesMemory) {
  const auto endless_transfer = start_endless_transfer(as_pending);
  server.suspend();
  client = rpc::client(fabric, server_address);
  reuse_memory();
  server.resume();
  EXPECT_THAT(wait(endless_transfer), Is(asio::error::operation_aborted));
  expect_buffers_unmodified();
}

TEST_F(RpcServerInMidTransfer, KilledServerReportsConnectionLostAndClientReconnects) {
  const auto endless_transfer = start_endless_transfer(as_pending);
  server.kill();
  EXPECT_THAT(wait(endless_transfer), Is(rpc::error::connection_lost));
  reuse_memory();
  process successor = rpc_server.start({server_address.to_string()});
  expect_buffers_unmodified();
}

}  // namespace
}  // namespace weft::test
