// Pools that a peer on this host maps, so that their data is copied once.

#include <fcntl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <csignal>
#include <list>
#include <thread>

#include "engine/engine.hpp"
#include "features/shared_memory/mapped_pool_fixture.hpp"
#include "memory/registrar.hpp"
#include "support/check_syscall.hpp"
#include "support/resources.hpp"
#include "support/sandbox.hpp"
#include "transport/shm/pool_exchange.hpp"

namespace weft::test {
namespace {

using detail::shm::pool_exchange;
using detail::shm::pool_mapping;

TEST_F(MappedPool, OnlyDestinationCopiesMessagePutAndGet) {
  const lease block = make_pool_block(fabric);
  const asio::const_buffer source = asio::buffer(block.buffer() + 3, std::size_t{1} << 20U);
  std::string destination(source.size(), '\0');
  const auto expect_copy = [&](std::size_t transfer_count) {
    EXPECT_TRUE(destination == to_text(source));
    std::ranges::fill(destination, '\0');
    EXPECT_EQ(server.stats().bytes_copied, transfer_count * source.size());
    EXPECT_EQ(server.stats().bytes_zero_copy, 0U);
    EXPECT_EQ(client.stats().bytes_copied, 0U);
    EXPECT_EQ(client.stats().bytes_zero_copy, transfer_count * source.size());
  };
  const auto received = server.async_receive(asio::buffer(destination), as_pending);
  wait_for_result(client.async_send(source, as_pending));
  wait_for_result(received);
  expect_copy(1);

  const grant writable = server.expose(asio::buffer(destination), remote_access::write);
  wait_for_result(client.async_put(source, writable.ticket(), 0, as_pending));
  expect_copy(2);

  const grant readable = client.expose(source, remote_access::read);
  wait_for_result(server.async_get(asio::buffer(destination), readable.ticket(), 0, as_pending));
  expect_copy(3);
  EXPECT_EQ(get_pool_mappings().size(), 1U);
  EXPECT_EQ(log_text, "");
}

TEST_F(MappedPool, ExtentsAreCopiedOnceUnlessSmall) {
  const lease block = make_pool_block(fabric);
  const std::string source = to_text(block.buffer());
  const std::vector<extent> extents{{.local = 50'000, .remote = 0, .size = 40'000},
                                    {.local = 7, .remote = 40'000, .size = 100},
                                    {.local = 1000, .remote = 40'100, .size = 4096}};
  std::string destination(44'196, '\0');
  const grant writable = server.expose(asio::buffer(destination), remote_access::write);
  wait_for_result(client.async_put(block.buffer(), writable.ticket(), extents, as_pending));
  EXPECT_TRUE(destination == source.substr(50'000, 40'000) + source.substr(7, 100) + source.substr(1000, 4096));
  EXPECT_EQ(client.stats().bytes_copied, 100U);
  EXPECT_EQ(server.stats().bytes_copied, destination.size());
}

TEST_F(MappedPool, LargeAccessesFinishInStartOrder) {
  const lease block = make_pool_block(fabric);
  std::string memory(block.size(), '\0');
  const grant writable = server.expose(asio::buffer(memory), remote_access::write);
  const std::string plain_source = to_text(block.buffer());
  std::vector<int> order;
  for (int index = 0; index < 8; ++index) {
    const asio::const_buffer source = index % 3 == 1 ? asio::buffer(plain_source) : asio::const_buffer(block.buffer());
    client.async_put(source, writable.ticket(), 0,
                     [&order, index](error_code ec, std::size_t /*size*/) { order.push_back(ec ? -1 : index); });
  }
  run_until([&] { return order.size() == 8; });
  EXPECT_THAT(order, testing::ElementsAre(0, 1, 2, 3, 4, 5, 6, 7));
}

TEST_F(MappedPool, PoolWithoutReadRightIsNotMapped) {
  for (const remote_access rights : {remote_access::none, remote_access::write}) {
    const lease block = make_pool_block(fabric, rights);
    EXPECT_EQ(count_put_copies(block.buffer()), 2U);
    EXPECT_EQ(find_pool_descriptor(), -1);
  }
}

TEST_F(MappedPool, OnlyPeerThatMayReadBlockMapsPool) {
  const lease block = make_pool_block(fabric, remote_access::read_write);
  auto [other_client, other_server] = make_channel_pair();
  std::string memory = to_text(block.buffer());
  const grant write_only = client.expose(block.buffer(), remote_access::write);
  wait_for_result(server.async_put(asio::buffer(memory), write_only.ticket(), 0, as_pending));
  const raw_ticket raw = write_only.ticket().raw();
  EXPECT_THAT(wait(server.async_get(asio::buffer(memory), ticket::from_raw(raw.address, raw.key, memory.size()), 0,
                                    as_pending)),
              Is(asio::error::access_denied));
  const auto received = client.async_receive(block.buffer(), as_pending);
  send(server, memory);
  wait_for_result(received);
  wait_for_result(client.async_send(asio::buffer(block.buffer(), 100'000), as_pending));
  receive(server);
  EXPECT_THAT(get_pool_mappings(), testing::IsEmpty());

  EXPECT_EQ(count_put_copies(block.buffer()), 1U);
  EXPECT_TRUE(send_and_receive(other_client, other_server, memory) == memory);
  EXPECT_EQ(get_pool_mappings().size(), 1U);
}

TEST_F(MappedPool, PeerCannotModifyOrResizePool) {
  const lease block = make_pool_block(fabric, remote_access::read_write);
  count_put_copies(block.buffer());
  const auto page_size = static_cast<std::size_t>(::getpagesize());
  std::byte* const mapping = get_pool_mappings().at(0);
  EXPECT_NE(::mprotect(mapping, page_size, PROT_READ | PROT_WRITE), 0);
  EXPECT_NE(::madvise(mapping, page_size, MADV_REMOVE), 0);
  const detail::descriptor memory(check_syscall(::open("/proc/self/mem", O_RDWR | O_CLOEXEC), "open"));
  EXPECT_EQ(::pwrite(memory.get(), "x", 1, reinterpret_cast<off_t>(mapping)), -1);

  // The peer receives a duplicate of the owner's descriptor.
  const int received = find_pool_descriptor();
  const std::string path = "/proc/self/fd/" + std::to_string(received);
  EXPECT_FALSE(detail::descriptor(::open(path.c_str(), O_RDWR | O_TRUNC | O_CLOEXEC)));
  const detail::descriptor reopened(check_syscall(::open(path.c_str(), O_RDWR | O_CLOEXEC), "open"));
  for (const int fd : {received, reopened.get()}) {
    EXPECT_EQ(::pwrite(fd, "x", 1, 0), -1);
    EXPECT_EQ(::mmap(nullptr, page_size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0), MAP_FAILED);
    EXPECT_NE(::ftruncate(fd, 1), 0);
    EXPECT_NE(::ftruncate(fd, 2 * large_message_size), 0);
    EXPECT_NE(::fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, large_message_size), 0);
  }
  EXPECT_TRUE(to_text(block.buffer()) == make_long_pattern(block.size()));
}

TEST_F(MappedPool, DestroyedPoolIsUnmappedAndFreesItsSlot) {
  for (std::size_t count = 0; count <= pool_exchange::slot_count; ++count) {
    EXPECT_EQ(count_put_copies(make_pool_block(fabric, remote_access::read, 8192).buffer()), 1U);
    run_until([] { return get_pool_mappings().empty(); });
  }
  EXPECT_EQ(find_pool_descriptor(), -1);
}

TEST_F(MappedPool, PeersCostNoDescriptors) {
  std::list<connected_pair<channel>> pairs;
  while (pairs.size() < 8) pairs.push_back(make_channel_pair());
  const std::size_t initial_count = count_open_descriptors();
  const lease block = make_pool_block(fabric);
  for (auto& [sender, receiver] : pairs) {
    const auto sent = sender.async_send(block.buffer(), as_pending);
    receive(receiver);
    wait_for_result(sent);
  }
  EXPECT_EQ(get_pool_mappings().size(), pairs.size());
  EXPECT_EQ(count_open_descriptors(), initial_count + 1);
}

TEST_F(MappedPool, PoolsBeyondSlotCountUseRings) {
  std::vector<lease> blocks;
  while (blocks.size() <= pool_exchange::slot_count) {
    blocks.push_back(make_pool_block(fabric, remote_access::read, 8192));
    EXPECT_EQ(count_put_copies(blocks.back().buffer()), blocks.size() <= pool_exchange::slot_count ? 1U : 2U);
  }
  wait_for_log("pool count exceeds limit 16");
}

TEST_F(MappedPool, PoolsBeyondUnallocatedLimitUseRings) {
  const buffer_pool first(fabric, 1, pool_exchange::max_unallocated_size / 4 * 3, remote_access::read);
  const buffer_pool second(fabric, 1, first.block_size(), remote_access::read);
  EXPECT_EQ(count_put_copies(asio::buffer(first.buffer(), 8192)), 1U);
  EXPECT_EQ(count_put_copies(asio::buffer(second.buffer(), 8192)), 2U);
  wait_for_log("have never been written");
}

TEST_F(MappedPool, ProcessLimitsCountAndSizeOfMappings) {
  const auto map_file = [](const detail::descriptor& file) { return std::make_unique<pool_mapping>(file, SIZE_MAX); };
  const auto exceeds_limit = testing::ThrowsMessage<detail::failure>(testing::HasSubstr("exceeds limit 16384 or"));
  EXPECT_THAT([&] { map_file(make_pool_file(pool_mapping::max_total_size + 1)); }, exceeds_limit);

  const detail::descriptor file = make_pool_file(1);
  std::vector<std::unique_ptr<pool_mapping>> mappings;
  while (mappings.size() < pool_mapping::max_count) mappings.push_back(map_file(file));
  EXPECT_THAT([&] { map_file(file); }, exceeds_limit);
  EXPECT_EQ(count_put_copies(make_pool_block(fabric).buffer()), 2U);
  mappings.pop_back();
  EXPECT_EQ(count_put_copies(make_pool_block(fabric).buffer()), 1U);
}

TEST_F(MappedPool, DescriptorShortageUsesRingsUntilNextOffer) {
  const lease block = make_pool_block(fabric);
  {
    const descriptor_exhaustion exhaustion;
    EXPECT_EQ(count_put_copies(block.buffer()), 2U);
    wait_for_log("no file descriptor is free");
    EXPECT_EQ(count_put_copies(make_pool_block(fabric).buffer()), 2U);
    wait_for_log("more than half of its descriptors");
  }
  asio::steady_timer retry_timer(context, pool_exchange::retry_interval);
  wait_for_result(retry_timer.async_wait(as_pending));
  EXPECT_EQ(count_put_copies(block.buffer()), 1U);
}

TEST_F(MappedPool, AddressSpaceShortageUsesRings) {
#ifdef WEFT_SANITIZED
  GTEST_SKIP() << "a sanitizer's allocator does not work under RLIMIT_AS";
#endif
  const lease block = make_pool_block(fabric);
  rlimit original{};
  check_syscall(::getrlimit(RLIMIT_AS, &original), "getrlimit");
  std::size_t page_count = 0;
  std::ifstream("/proc/self/statm") >> page_count;
  const rlimit limit{page_count * static_cast<std::size_t>(::getpagesize()) + (100U << 20U), original.rlim_max};
  check_syscall(::setrlimit(RLIMIT_AS, &limit), "setrlimit");
  EXPECT_EQ(count_put_copies(block.buffer()), 2U);
  check_syscall(::setrlimit(RLIMIT_AS, &original), "setrlimit");
  wait_for_log("ulimit -v");
}

TEST_F(MappedPool, PoolWithoutMemfdUsesRings) {
  lease block;
  std::jthread([&] {
    forbid_system_call(SYS_memfd_create);
    block = make_pool_block(fabric);
  }).join();
  EXPECT_EQ(count_put_copies(block.buffer()), 2U);
  wait_for_log("cannot create a memfd");
}

TEST_F(MappedPool, NetworkPeerReadsAndWritesPool) {
  auto [local, remote] = make_msg_pair();
  const lease block = make_pool_block(fabric, remote_access::read_write, 100'000);
  ASSERT_NE(find_pool_descriptor(), -1);
  const grant exported = remote.expose(block.buffer(), remote_access::read_write);
  std::string memory(block.size(), '\0');
  wait_for_result(local.async_get(asio::buffer(memory), exported.ticket(), 0, as_pending));
  EXPECT_TRUE(memory == make_long_pattern(block.size()));
  std::ranges::reverse(memory);
  wait_for_result(local.async_put(asio::buffer(memory), exported.ticket(), 0, as_pending));
  EXPECT_TRUE(to_text(block.buffer()) == memory);
  EXPECT_EQ(count_put_copies(block.buffer()), 1U);
}

TEST_F(MappedPool, PoolIsNotProbedForTruncationUnlikeLaterFileAtItsAddress) {
  const auto engine = detail::engine::from(detail::access::core(fabric));
  const auto is_probed = [&](detail::segment bytes) {
    const detail::engine::guard lock(*engine);
    detail::address_space& addresses = engine->use_service<detail::memory_table>().get_address_space();
    EXPECT_FALSE(addresses.find_fault({&bytes, 1}, false));
    return addresses.may_map_file({&bytes, 1});
  };
  constexpr std::size_t size = 100'000;
  detail::segment bytes;
  {
    const lease block = make_pool_block(fabric, remote_access::read, size);
    bytes = {static_cast<std::byte*>(block.buffer().data()), size};
    ASSERT_NE(find_pool_descriptor(), -1);
    EXPECT_FALSE(is_probed(bytes));
  }
  const detail::descriptor file = detail::create_memory_file("test", size);
  ASSERT_EQ(::mmap(bytes.data(), size, PROT_READ, MAP_SHARED | MAP_FIXED_NOREPLACE, file.get(), 0), bytes.data());
  EXPECT_TRUE(is_probed(bytes));
  ::munmap(bytes.data(), size);
}

TEST_F(MappedPool, ForkedChildHasPrivateCopyOfPool) {
  lease block = make_pool_block(fabric);
  count_put_copies(block.buffer());
  const std::span bytes(reinterpret_cast<char*>(block.data()), block.size());
  const pid_t child = check_syscall(::fork(), "fork");
  if (child == 0) {
    ::raise(SIGSTOP);
    const bool is_unchanged = to_text(block.buffer()) == make_long_pattern(block.size());
    std::ranges::fill(bytes, 'c');
    block = {};
    ::_exit(is_unchanged ? 0 : 1);
  }
  int exit_status = 0;
  check_syscall(::waitpid(child, &exit_status, WUNTRACED), "waitpid");
  std::ranges::fill(bytes, 'p');
  ::kill(child, SIGCONT);
  check_syscall(::waitpid(child, &exit_status, 0), "waitpid");
  EXPECT_EQ(exit_status, 0);
  EXPECT_TRUE(to_text(block.buffer()) == std::string(block.size(), 'p'));
  EXPECT_EQ(count_put_copies(block.buffer()), 1U);
}

/// Prints its address. Sends a block of its pool to its client, and then reads the client's messages.
const child_process_entry pool_server("pool-server", [](const child_process_entry::arguments& /*args*/) {
  local_loop test_loop;
  channel_listener listener(test_loop.fabric, fabric_loop::get_ephemeral_address());
  child_process_entry::print_line(listener.local_address().to_string());
  channel peer = test_loop.wait_for_result(listener.async_accept(as_pending));
  const lease block = make_pool_block(test_loop.fabric);
  test_loop.wait_for_result(peer.async_send(block.buffer(), as_pending));
  for (;;) test_loop.receive(peer);
});

TEST_F(MappedPool, KilledPeerLeavesNoMappingOrDescriptor) {
  process server_process = pool_server.start();
  channel local(fabric);
  wait_for_result(local.async_connect(address::parse(server_process.read_line()), as_pending));
  EXPECT_TRUE(receive(local) == make_long_pattern(large_message_size));
  EXPECT_EQ(get_pool_mappings().size(), 1U);
  lease block = make_pool_block(fabric);
  wait_for_result(local.async_send(block.buffer(), as_pending));
  server_process.kill();
  EXPECT_THAT(get_receive_error(local), Is(asio::error::connection_reset));
  EXPECT_THAT(get_pool_mappings(), testing::IsEmpty());
  block = {};
  EXPECT_EQ(find_pool_descriptor(), -1);
}

}  // namespace
}  // namespace weft::test
