// Buffer pools, and the thread-safe parts of the memory layer.

#include <cstring>
#include <limits>
#include <optional>
#include <thread>

#include "features/memory/ports.hpp"

namespace weft::test {
namespace {

using asio::error::operation_aborted;
using testing::HasSubstr;
using Pool = FabricTest;

TEST_F(Pool, LeasesAlignedNonOverlappingBlocks) {
  buffer_pool pool(fabric, 3, 100);
  std::vector<lease> blocks;
  for (int filler = 0; filler < 3; ++filler) {
    const lease& block = blocks.emplace_back(wait_for_result(pool.async_acquire(as_pending)));
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(block.data()) % 64, 0U);
    std::memset(block.data(), 'a' + filler, block.size());
  }
  char filler = 'a';
  for (const lease& block : blocks) EXPECT_EQ(to_text(block.buffer()), std::string(100, filler++));
  EXPECT_FALSE(pool.try_acquire());
  blocks.clear();
  EXPECT_EQ(pool.available(), 3U);
}

TEST_F(Pool, ServesWaitersInOrderAndSkipsCancelledWaiter) {
  buffer_pool pool(fabric, 1, 8);
  lease held_lease = pool.try_acquire();
  const auto cancelled = pool.async_acquire(as_pending);
  const auto first = pool.async_acquire(as_pending);
  const auto second = pool.async_acquire(as_pending);
  cancelled.cancel(asio::cancellation_type::total);
  EXPECT_THAT(wait(cancelled), Is(operation_aborted));
  EXPECT_FALSE(cancelled.value());
  held_lease = {};
  held_lease = wait_for_result(first);
  EXPECT_FALSE(second.is_done());
  held_lease = {};
  EXPECT_TRUE(wait_for_result(second));
}

TEST_F(Pool, DestructionAbortsWaitersAndKeepsLeasesValid) {
  std::optional<buffer_pool> pool(std::in_place, fabric, 1, 5000);
  const lease held_lease = pool->try_acquire();
  const auto waiter = pool->async_acquire(as_pending);
  pool.reset();
  EXPECT_THAT(wait(waiter), Is(operation_aborted));
  auto [client, server] = make_msg_pair();
  const auto received = server.async_receive(held_lease.buffer(), as_pending);
  wait_for_result(client.async_send(asio::buffer("hi", 2), as_pending));
  EXPECT_EQ(wait_for_result(received), 2U);
}

TEST_F(Pool, RejectsInvalidSizes) {
  EXPECT_THAT([&] { buffer_pool(fabric, 0, 8); },
              throws_setup_error(asio::error::invalid_argument, HasSubstr("block")));
  error_code ec;
  buffer_pool pool(fabric, 3, std::numeric_limits<std::size_t>::max() / 2, ec);
  EXPECT_THAT(ec, Is(asio::error::no_memory));
  EXPECT_THAT(wait(pool.async_acquire(as_pending)), Is(asio::error::bad_descriptor));
}

TEST(MemoryLifetime, LeasesRegionsAndGrantsOutliveTheContext) {
  std::string memory = "abc";
  lease held_lease;
  memory_region region;
  grant exposed;
  pending<error_code, lease> waiter;
  {
    fabric_loop loop;
    auto [client, server] = loop.make_msg_pair();
    buffer_pool pool(loop.fabric, 1, 8);
    held_lease = pool.try_acquire();
    waiter = pool.async_acquire(as_pending);
    region = memory_region(loop.fabric, asio::buffer(memory));
    exposed = server.expose(asio::buffer(memory), remote_access::read);
  }
  EXPECT_TRUE(waiter.is_abandoned());
  std::memset(held_lease.data(), 0, held_lease.size());
  EXPECT_EQ(exposed.ticket().size(), 3U);
}

asio::awaitable<void> acquire_repeatedly(buffer_pool& pool, asio::thread_pool& release_pool, char fill_byte) {
  for (int round = 0; round < 200; ++round) {
    lease block = co_await pool.async_acquire();
    std::memset(block.data(), fill_byte, block.size());
    asio::post(release_pool, [block = std::move(block), fill_byte] {
      EXPECT_EQ(to_text(block.buffer()), std::string(8, fill_byte));
    });
  }
}

TEST_F(Pool, IsThreadSafeAndLeasesMayBeReleasedOnAnyThread) {
  buffer_pool pool(fabric, 2, 8);
  asio::thread_pool release_pool(2);
  std::vector<std::future<void>> tasks;
  for (const char fill_byte : {'a', 'b', 'c', 'd'}) {
    tasks.push_back(asio::co_spawn(context, acquire_repeatedly(pool, release_pool, fill_byte), asio::use_future));
  }
  {
    const std::jthread second([&] { context.run(); });
    context.run();
  }
  release_pool.join();
  for (auto& task : tasks) EXPECT_EQ(task.wait_for(0s), std::future_status::ready);
  EXPECT_EQ(pool.available(), 2U);
}

class Target : public FabricTest, public testing::WithParamInterface<std::size_t> {};

TEST_P(Target, ServesUnderWorkGuardAndGrantMayBeDroppedOnAnotherThread) {
  const route port_route = get_routes().at(GetParam());
  std::string memory = make_pattern(300'000);
  fabric_loop target_loop;
  msg_listener listener(target_loop.fabric, address(port_route.server, 0));
  auto accepted = listener.async_accept(asio::use_future);
  auto work = asio::make_work_guard(target_loop.context);
  const std::jthread target_thread([&](const std::stop_token& stop) {
    const std::stop_callback on_failure(stop, [&] { target_loop.context.stop(); });
    target_loop.context.run();
  });

  msg_endpoint client(fabric);
  client.bind(address(port_route.client, 0));
  wait_for_result(client.async_connect(listener.local_address(), as_pending));
  msg_endpoint server = run_blocking([&] { return accepted.get(); });
  grant exposed = server.expose(asio::buffer(memory), remote_access::read);
  std::string copy(memory.size(), '\0');
  for (int round = 0; round < 3; ++round) {
    run_for(10ms);  // Long enough for the target to stop polling.
    wait_for_result(client.async_get(asio::buffer(copy), exposed.ticket(), 0, as_pending));
  }
  EXPECT_TRUE(copy == memory);

  const auto received = client.async_receive(asio::buffer(copy, 1), as_pending);
  exposed = {};
  EXPECT_THAT(wait(received), Is(asio::error::eof));
}

INSTANTIATE_TEST_SUITE_P(Port, Target, get_port_indices());

TEST_F(Pool, PoolAndGrantDoNotKeepContextRunning) {
  auto [client, server] = make_msg_pair();
  const buffer_pool pool(fabric, 1, 8);
  const grant exposed = server.expose(pool.buffer(), remote_access::read);
  EXPECT_NO_THROW(run_to_completion());
}

}  // namespace
}  // namespace weft::test
