// Puts and gets with device memory, against a peer in another process.

#include <algorithm>
#include <array>
#include <list>
#include <memory>
#include <numeric>
#include <random>
#include <vector>

#include "channel/device/window_allocator.hpp"
#include "stress/cuda/gpu.hpp"
#include "support/dual_link_network.hpp"

namespace weft::test {
namespace {

using enum memory_kind;

// Exposes memory of kind `args[0]`, on host `args[1]` if there is one. It answers "read" with the contents, and
// "notification" with the contents at the next notification. "revoke" and "drop" end the grant and then zero the
// memory. It echoes a long message.
awaitable<void> serve_memory(const weft::fabric& owner, channel_listener& listener, memory_kind kind) {
  const test_memory memory(owner, kind);
  channel peer = co_await listener.async_accept();
  grant exposed = peer.expose(memory.get_buffer(), remote_access::read_write);
  for (std::string reply = exposed.ticket().to_string();;) {
    co_await peer.async_send(asio::buffer(reply));
    while (co_await peer.async_next_size() > 100)
      co_await peer.async_send(memory.get_buffer(co_await peer.async_receive(memory.get_buffer())));
    const message command = co_await peer.async_receive();
    if (command.text() == "notification") co_await exposed.async_wait_notification();
    if (command.text() == "revoke") co_await exposed.async_revoke();
    if (command.text() == "drop") exposed = {};
    if (command.text() == "revoke" || command.text() == "drop") memory.write(std::string(test_memory_size, '\0'));
    reply = memory.read();
  }
}

const child_process_entry memory_server("cuda-memory-server", [](const child_process_entry::arguments& args) {
  const cuda_driver loaded;
  fabric_loop server_loop;
  const address local = args.size() > 1 ? address(args[1], 0) : fabric_loop::get_ephemeral_address();
  channel_listener listener(server_loop.fabric, local, {.peer_timeout = 0s});
  child_process_entry::print_line(listener.local_address().to_string());
  asio::co_spawn(server_loop.context, serve_memory(server_loop.fabric, listener, memory_kind{args.at(0).at(0)}),
                 asio::detached);
  server_loop.context.run();
});

class CudaPeer : public cuda_fixture {
 protected:
  void start_peer(memory_kind kind) {
    server.emplace(memory_server.make_command({std::string(1, std::to_underlying(kind))}));
    client = channel(fabric);
    remote = connect_to_echo_server(client, address::parse(server->read_line()));
  }

  std::string run_command(std::string_view command) {
    send(client, command);
    return receive(client);
  }

  [[nodiscard]] bool uses_ipc(memory_kind local_kind, memory_kind remote_kind) const {
    return client.provider() == "shm" && local_kind != host && remote_kind != host;
  }

  std::optional<process> server;
  channel client{fabric};
  ticket remote;
};

class CudaPaths : public CudaPeer, public testing::WithParamInterface<const char*> {
 protected:
  CudaPaths() { start_peer(remote_kind); }

  const memory_kind local_kind{GetParam()[0]};
  const memory_kind remote_kind{GetParam()[1]};
  const test_memory local{fabric, local_kind, pattern};
  const std::string zeros = std::string(test_memory_size, '\0');
};

// The kinds of the local and the remote memory.
INSTANTIATE_TEST_SUITE_P(Cuda, CudaPaths, testing::Values("hd", "dh", "dd", "ee", "de", "ed"),
                         [](const auto& info) { return std::string(info.param); });

TEST_P(CudaPaths, PutsGetsAndMessagesArriveIntact) {
  constexpr std::size_t size = test_memory_size - 11;
  EXPECT_EQ(wait_for_result(client.async_put(local.get_buffer(size, 3), remote, 5, put_notification{1}, as_pending)),
            size);
  const std::string expected = std::string(5, '\0') + pattern.substr(3, size) + std::string(6, '\0');
  EXPECT_TRUE(run_command("notification") == expected);

  local.write(zeros);
  EXPECT_EQ(wait_for_result(client.async_get(local.get_buffer(size, 5), remote.slice(2, size + 3), 3, as_pending)),
            size);
  EXPECT_TRUE(local.read() == expected);
  const traffic_stats stats = client.stats();
  EXPECT_EQ(stats.bytes_put + stats.bytes_got, 2 * size);
  EXPECT_EQ(get_device_bytes(stats), 2 * size);
  EXPECT_EQ(stats.device_bytes_ipc, uses_ipc(local_kind, remote_kind) ? 2 * size : 0) << log_text;
  EXPECT_TRUE(log_contains(stats.device_bytes_ipc > 0    ? "use CUDA IPC"
                           : stats.device_bytes_rdma > 0 ? "FI_HMEM"
                                                         : "pinned host memory"));

  for (const std::size_t message_size : {std::size_t{101}, large_message_size, size}) {
    local.write(pattern);
    wait_for_result(client.async_send(local.get_buffer(message_size, 7), as_pending));
    EXPECT_EQ(wait_for_result(client.async_receive(local.get_buffer(), as_pending)), message_size);
    EXPECT_TRUE(local.read() == pattern.substr(7, message_size) + pattern.substr(message_size)) << message_size;
  }
  EXPECT_EQ(client.stats().device_bytes_ipc, uses_ipc(local_kind, remote_kind) ? 3 * size : 0);

  local.write(pattern);
  const std::array<asio::const_buffer, 3> parts{local.get_buffer(size / 2, 9), asio::buffer(pattern, 3),
                                                local.get_buffer(size / 3, 1)};
  wait_for_result(client.async_send(parts, as_pending));
  EXPECT_TRUE(receive(client) == pattern.substr(9, size / 2) + pattern.substr(0, 3) + pattern.substr(1, size / 3));
}

TEST_P(CudaPaths, ExtentsArriveIntact) {
  constexpr std::size_t page_size = 4096;
  std::vector<std::size_t> pages(test_memory_size / page_size);
  std::ranges::iota(pages, 0);
  // NOLINTNEXTLINE(bugprone-random-generator-seed): reproducible test data
  std::ranges::shuffle(pages, std::mt19937(1));
  std::vector<extent> extents;
  std::string expected_remote = zeros;
  std::string expected_local = zeros;
  for (std::size_t index = 0; index < pages.size(); ++index) {
    // Aligned and misaligned, with and without a remainder.
    const extent& added = extents.emplace_back(index * page_size + index % 2, pages[index] * page_size,
                                               page_size - index % 3 - index % 2);
    expected_remote.replace(added.remote, added.size, pattern, added.local, added.size);
    expected_local.replace(added.local, added.size, pattern, added.local, added.size);
  }
  const int launch_count = controls ? controls->launch_count.load() : 0;
  wait_for_result(client.async_put(local.get_buffer(), remote, extents, as_pending));
  EXPECT_TRUE(run_command("read") == expected_remote);
  local.write(zeros);
  wait_for_result(client.async_get(local.get_buffer(), remote, extents, as_pending));
  EXPECT_TRUE(local.read() == expected_local);
  if (controls && local_kind == exported && remote_kind == exported && uses_ipc(local_kind, remote_kind)) {
    EXPECT_EQ(controls->launch_count - launch_count, 1);
  }
}

TEST_P(CudaPaths, NoCopyFollowsCancellationOrRevocation) {
  for (const int step_count : {0, 3, 10, 30, 100}) {
    const auto put = client.async_put(local.get_buffer(), remote, 0, as_pending);
    run_steps(step_count, put);
    put.cancel();
    EXPECT_THAT(wait(put), testing::AnyOf(Is(success), Is(asio::error::operation_aborted)));
    wait_for_result(client.async_fence(as_pending));

    const auto get = client.async_get(local.get_buffer(), remote, 0, as_pending);
    run_steps(step_count, get);
    get.cancel();
    EXPECT_THAT(wait(get), testing::AnyOf(Is(success), Is(asio::error::operation_aborted)));
    local.write(pattern);
    wait_for_result(client.async_get(local.get_buffer(1), remote, 0, as_pending));
    EXPECT_TRUE(local.read().substr(1) == pattern.substr(1));
  }

  // More transfers than a session runs at once.
  std::vector<pending<error_code, std::size_t>> puts;
  for (std::size_t index = 0; index < 96; ++index)
    puts.push_back(
        client.async_put(local.get_buffer(test_memory_size / 96), remote, index * (test_memory_size / 96), as_pending));
  wait_for_result(puts.front());
  run_command(remote_kind == exported ? "revoke" : "drop");
  for (const auto& put : puts) EXPECT_THAT(wait(put), testing::AnyOf(Is(success), Is(asio::error::access_denied)));
  EXPECT_THAT(wait(client.async_put(local.get_buffer(), remote, 0, as_pending)), Is(asio::error::access_denied));
  EXPECT_THAT(wait(client.async_get(local.get_buffer(), remote, 0, as_pending)), Is(asio::error::access_denied));
  EXPECT_TRUE(run_command("read") == zeros);
}

TEST_F(CudaPeer, FrozenPeerDelaysNoCancellationAndKilledPeerFailsOnlyItsOperations) {
  const test_memory local(fabric, exported, pattern);
  for (const bool is_put : {true, false}) {
    start_peer(exported);
    const auto start = [&] {
      return is_put ? client.async_put(local.get_buffer(), remote, 0, as_pending)
                    : client.async_get(local.get_buffer(), remote, 0, as_pending);
    };
    wait_for_result(start());
    server->suspend();
    const auto cancelled = start();
    run_for(10ms);
    EXPECT_FALSE(cancelled.is_done());
    cancelled.cancel();
    EXPECT_THAT(wait(cancelled), Is(asio::error::operation_aborted));
    server->resume();
    wait_for_result(start());

    server->suspend();
    const auto interrupted = start();
    run_for(10ms);
    server->kill();
    EXPECT_THAT(wait(interrupted), Is(asio::error::connection_reset));
    local.write(pattern);
    EXPECT_TRUE(local.read() == pattern);
  }
  if (controls) run_until([&] { return (run_for(1ms), controls->open_handle_count == 0); });
}

TEST_F(CudaPeer, ConnectionsTakeTurnsWithStagingMemoryBesideAStoppedPeer) {
  using detail::device::window_role;
  if (controls) controls->rejects_registration = true;  // A NIC needs no staging.
  std::optional<driver::pinned_buffer> pinned;  // Leaves too little for a window, once those of other tests are freed.
  run_until([&] { return (run_for(1ms), pinned.emplace(driver::max_pinned_size - (15U << 20U)).may_pin()); });
  std::list<detail::device::window_permit> permits;
  for (std::size_t count = 0; count < detail::device::max_small_window_count; ++count) {
    for (const window_role role : {window_role::initiator, window_role::target}) permits.emplace_back(role, nullptr);
  }
  const test_memory source(fabric, device, pattern);
  const test_memory destination(fabric, device);
  start_peer(host);
  server->suspend();
  const auto stalled = client.async_put(source.get_buffer(large_message_size), remote, 0, as_pending);
  run_until([&] { return (run_for(1ms), log_contains("limit of 1024 pageable staging buffers")); });

  // The stopped peer's connection takes the first permit. All others share one for each role.
  for (int count = 0; count < 3; ++count) permits.pop_front();
  auto [first, second] = make_channel_pair();
  const grant exposed = second.expose(destination.get_buffer(), remote_access::read_write);
  const auto start_put = [&](channel& initiator, std::size_t offset) {
    return initiator.async_put(source.get_buffer(large_message_size, offset), exposed.ticket(), offset, as_pending);
  };
  wait_for_result(start_put(first, 0));
  const auto waiting = start_put(second, large_message_size);
  run_until([&] { return (wait_for_result(start_put(first, 0)), waiting.is_done()); });
  wait_for_result(waiting);
  wait_for_result(first.async_get(source.get_buffer(large_message_size, large_message_size), exposed.ticket(),
                                  large_message_size, as_pending));
  EXPECT_TRUE(destination.read(2 * large_message_size) == pattern.substr(0, 2 * large_message_size));
  EXPECT_TRUE(source.read() == pattern);

  EXPECT_FALSE(stalled.is_done());
  server->resume();
  wait_for_result(stalled);
  EXPECT_TRUE(run_command("read").starts_with(pattern.substr(0, large_message_size)));
}

TEST_F(CudaPeer, FailedIpcFallsBackToStaging) {
  SKIP_ON_REAL_GPU();
  start_peer(exported);
  if (!uses_ipc(exported, exported)) GTEST_SKIP() << "CUDA IPC needs shared memory";
  const test_memory local(fabric, device, pattern);
  wait_for_result(client.async_put(local.get_buffer(), remote, 0, as_pending));
  EXPECT_TRUE(log_contains("not in a memory_region with remote_access::read_write"));
  local.write("overwritten");
  controls->rejects_ipc = true;
  wait_for_result(client.async_get(local.get_buffer(), remote, 0, as_pending));
  EXPECT_TRUE(local.read() == pattern);
  EXPECT_EQ(client.stats().device_bytes_staged, test_memory_size);
  EXPECT_TRUE(log_contains("CUDA IPC has failed"));
}

TEST_F(CudaPeer, UnavailableDeviceBufferStagesOnlyTransfersThatNeedIt) {
  SKIP_ON_REAL_GPU();
  const test_memory exported_source(fabric, exported, pattern);
  const test_memory source(fabric, device, pattern.substr(1));
  // Returns whether the put has used IPC.
  const auto put = [&](const test_memory& memory) {
    const std::uint64_t ipc_size = client.stats().device_bytes_ipc;
    wait_for_result(client.async_put(memory.get_buffer(8), remote, 0, as_pending));
    return client.stats().device_bytes_ipc > ipc_size;
  };
  for (const bool is_device_full : {true, false}) {
    start_peer(device);
    if (!uses_ipc(device, device)) GTEST_SKIP() << "CUDA IPC needs shared memory";
    controls->rejects_allocation = is_device_full;
    std::shared_ptr<void> reservation;  // All of the limit, once the buffers of other tests are freed.
    if (!is_device_full)
      run_until([&] {
        return (run_for(1ms), reservation = driver::reserve_exported_memory(driver::max_exported_size)) != nullptr;
      });
    EXPECT_FALSE(put(source));
    EXPECT_TRUE(log_contains(is_device_full ? "cannot create a device buffer" : "limit of 1024 MiB"));
    EXPECT_TRUE(run_command("read").starts_with(pattern.substr(1, 8)));
    EXPECT_TRUE(put(exported_source));
  }
  run_until([&] { return (run_for(10ms), put(source)); });  // The connection returns to IPC.
}

TEST_F(CudaPeer, PartOfAnAllocationIsNotExported) {
  start_peer(exported);
  if (!uses_ipc(exported, exported)) GTEST_SKIP() << "CUDA IPC needs shared memory";
  test_memory local(fabric, device, pattern);
  const memory_region part(fabric, local.get_buffer(test_memory_size / 2), remote_access::read_write);
  local.region.reset();
  wait_for_result(client.async_put(part.buffer(), remote, 0, as_pending));
  EXPECT_TRUE(log_contains("not exactly one allocation"));
  EXPECT_TRUE(run_command("read").starts_with(pattern.substr(0, test_memory_size / 2)));
}

TEST_F(CudaPeer, AllocationThatMayShareItsBlockIsNotExported) {
  start_peer(exported);
  if (!uses_ipc(exported, exported)) GTEST_SKIP() << "CUDA IPC needs shared memory";
  const test_memory local(fabric, exported, pattern.substr(0, 8), std::size_t{3} << 20U);
  wait_for_result(client.async_put(local.get_buffer(8), remote, 0, as_pending));
  EXPECT_TRUE(log_contains("not a multiple of 2 MiB"));
  EXPECT_TRUE(run_command("read").starts_with(pattern.substr(0, 8)));
}

TEST_F(CudaPeer, IpcRemainsInUseAfterFailedTransferAndSlowClose) {
  SKIP_ON_REAL_GPU();
  start_peer(exported);
  if (!uses_ipc(exported, exported)) GTEST_SKIP() << "CUDA IPC needs shared memory";
  const test_memory local(fabric, device);
  const auto get = [&] { return wait(client.async_get(local.get_buffer(1), remote, 0, as_pending)); };
  const auto wait_for_closes = [&] { run_until([&] { return (run_for(1ms), controls->open_handle_count == 0); }); };
  wait_for_closes();
  // The handle cannot be opened and staging fails too, as when the peer has freed the memory.
  controls->rejects_ipc = controls->fails_next_copy = true;
  EXPECT_THAT(get(), Is(error_code(EIO, boost::system::system_category())));
  controls->rejects_ipc = false;
  EXPECT_THAT(get(), Is(success));
  ASSERT_EQ(client.stats().device_bytes_ipc, 1U);

  controls->delays_next_close = true;
  start_peer(exported);
  wait_for_closes();
  EXPECT_THAT(get(), Is(success));
  EXPECT_EQ(client.stats().device_bytes_ipc, 1U) << log_text;
}

TEST_F(CudaPeer, NicAccessesDeviceMemoryIfRegistrationSucceeds) {
  SKIP_ON_REAL_GPU();
  start_peer(device);
  if (uses_verbs() || uses_link_transport() || !client.limits().needs_registration)
    GTEST_SKIP() << "this needs the strict NIC";
  const test_memory local(fabric, device, pattern);
  const int flush_count = controls->flush_count;
  wait_for_result(client.async_put(local.get_buffer(), remote, 0, as_pending));
  wait_for_result(client.async_get(local.get_buffer(), remote, 0, as_pending));
  EXPECT_EQ(client.stats().device_bytes_rdma, 2 * test_memory_size) << log_text;
  EXPECT_EQ(controls->flush_count - flush_count, 1);
  controls->rejects_flush = true;
  wait_for_result(client.async_get(local.get_buffer(8), remote, 0, as_pending));

  controls->rejects_registration = true;
  const test_memory refused(fabric, device);
  wait_for_result(client.async_get(refused.get_buffer(), remote, 0, as_pending));
  EXPECT_TRUE(refused.read() == pattern);
  EXPECT_EQ(client.stats().device_bytes_staged, test_memory_size);
  EXPECT_TRUE(log_contains("refuses to register CUDA memory"));
}

TEST(CudaOverRails, PutArrivesAfterStripingAndFailover) {
  SKIP_WITHOUT_DUAL_LINK_NETWORK();
  dual_link_network network;
  process server = network.start_server(memory_server.make_command({"d", "0.0.0.0"}));
  const std::uint16_t port = address::parse(server.read_line()).port();
  const cuda_driver loaded;
  log_capture log;
  channel_loop events(log.make_options(dual_link_network::get_client_ports()));
  channel client(events.fabric);
  const ticket target =
      events.connect_to_echo_server(client, std::array{address(dual_link_network::get_server_host(0), port),
                                                       address(dual_link_network::get_server_host(1), port)});
  events.run_until([&] { return std::ranges::count(client.rails(), true, &rail_stats::up) == 2; });
  const std::string pattern = make_long_pattern(test_memory_size);
  const test_memory local(events.fabric, device, pattern);
  constexpr std::size_t size = test_memory_size / 2;
  events.wait_for_result(client.async_put(local.get_buffer(size), target, 0, as_pending));
  const auto put = client.async_put(local.get_buffer(size, size), target, size, put_notification{1}, as_pending);
  events.run_blocking([&] { network.cut_link(0); });
  events.wait_for_result(put);
  events.send(client, "notification");
  EXPECT_TRUE(events.receive(client) == pattern);
}

}  // namespace
}  // namespace weft::test
