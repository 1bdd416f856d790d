// Regions, plain buffers and the locked-memory limit.

#include <array>
#include <list>

#include "features/memory/ports.hpp"
#include "support/child_process_entry.hpp"
#include "support/resources.hpp"

namespace weft::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using transfer = pending<error_code, std::size_t>;

constexpr std::size_t mebibyte = 1 << 20;

class Region : public PortTest {
 protected:
  void transfer_buffers(const auto& from, const auto& to) {
    const auto received = server.async_receive(to, as_pending);
    wait_for_result(client.async_send(from, as_pending));
    EXPECT_EQ(wait_for_result(received), asio::buffer_size(from));
  }
};

TEST_P(Region, BuffersInsideAreZeroCopyAtEverySize) {
  std::string memory = make_pattern(400'000);
  const memory_region region(fabric, asio::buffer(memory));
  std::size_t total = 0;
  for (const std::size_t size : {1U, 300U, 5000U, 100'000U}) {
    transfer_buffers(asio::buffer(&memory[7], size), asio::buffer(&memory[memory.size() - size], size));
    EXPECT_TRUE(memory.ends_with(memory.substr(7, size)));
    total += size;
  }
  for (const traffic_stats& counts : {client.stats(), server.stats()}) {
    EXPECT_EQ(counts.bytes_zero_copy, total);
    EXPECT_EQ(counts.bytes_copied, 0U);
    EXPECT_EQ(counts.registrations, 0U);
  }
}

TEST_P(Region, PlainBuffersAreCopiedOrRegisteredIfProviderRequires) {
  EXPECT_EQ(client.limits().needs_registration, uses_verbs());
  for (const std::size_t size : {100U, 5000U, 100'000U})
    EXPECT_TRUE(send_and_receive(client, server, make_pattern(size)) == make_pattern(size));
  EXPECT_EQ(client.stats().bytes_copied, uses_verbs() ? 5100U : 0U);
  EXPECT_EQ(client.stats().bytes_zero_copy, uses_verbs() ? 100'000U : 105'100U);
  EXPECT_EQ(client.stats().registrations, uses_verbs() ? 1U : 0U);
}

TEST_P(Region, OverlappingStraddlingAndMixedBuffersWork) {
  std::string memory = make_pattern(300'000);
  const memory_region large(fabric, asio::buffer(&memory[0], 200'000));
  const memory_region nested(fabric, asio::buffer(&memory[100], 100));
  std::string received_data(150'000, '\0');
  transfer_buffers(asio::buffer(&memory[150], 5000), asio::buffer(received_data));
  EXPECT_EQ(client.stats().bytes_zero_copy, 5000U);

  transfer_buffers(asio::buffer(&memory[199'000], 1001), asio::buffer(received_data));
  EXPECT_TRUE(received_data.starts_with(memory.substr(199'000, 1001)));

  const std::array<asio::const_buffer, 2> mixed{asio::buffer("head", 4), asio::buffer(memory, 100'000)};
  transfer_buffers(mixed, split_into_segments(received_data, 10'000));
  EXPECT_TRUE(received_data.starts_with("head" + memory.substr(0, 100'000)));
}

TEST_P(Region, ReadOnlyMemoryCanBePut) {
  const std::string data = make_pattern(300'000);
  const detail::mapped_pages constant = make_read_only_copy(data);
  std::string memory(data.size(), '.');
  const grant exposed = server.expose(asio::buffer(memory), remote_access::write);
  wait_for_result(
      client.async_put(asio::const_buffer(constant.get_bytes().data(), data.size()), exposed.ticket(), 0, as_pending));
  EXPECT_TRUE(memory == data);
}

// A registration that outlived its use would still point at the old pages.
TEST_P(Region, RemappedAddressDoesNotUseStaleRegistration) {
  const detail::mapped_pages pages(200'000);
  const asio::mutable_buffer buffer(pages.get_bytes().data(), pages.get_bytes().size());
  std::optional<memory_region> region(std::in_place, fabric, buffer);
  std::string received_data(buffer.size(), '\0');
  for (std::uint32_t round = 0; round < 3; ++round) {
    const std::string data = make_pattern(buffer.size(), round);
    asio::buffer_copy(buffer, asio::buffer(data));
    transfer_buffers(buffer, asio::buffer(received_data));
    EXPECT_TRUE(received_data == data) << round;
    region.reset();
    ASSERT_EQ(
        ::mmap(buffer.data(), buffer.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
        buffer.data());
  }
}

TEST_P(Region, MayBeDroppedDuringTransfer) {
  std::string memory(100'000, '\0');
  const std::uint64_t before = fabric.stats().registered_bytes;
  memory_region region(fabric, asio::buffer(memory));
  const auto received = server.async_receive(region.buffer(), as_pending);
  region = {};
  const std::string data = make_pattern(memory.size());
  wait_for_result(client.async_send(asio::buffer(data), as_pending));
  wait_for_result(received);
  EXPECT_TRUE(memory == data);
  EXPECT_EQ(fabric.stats().registered_bytes, before);
}

INSTANTIATE_TEST_SUITE_P(Port, Region, get_port_indices());

using Regions = FabricTest;

TEST_F(Regions, CoverPortsOpenedLater) {
  std::string memory = make_pattern(5000);
  const memory_region region(fabric, asio::buffer(memory));
  buffer_pool pool(fabric, 2, memory.size());
  for (const route& port_route : get_routes()) {
    auto [client, server] = make_pair_on_route(*this, port_route);
    const lease block = pool.try_acquire();
    const auto received = server.async_receive(block.buffer(), as_pending);
    wait_for_result(client.async_send(region.buffer(), as_pending));
    wait_for_result(received);
    EXPECT_TRUE(to_text(block.buffer()) == memory);
  }
  const traffic_stats counts = fabric.stats().traffic;
  EXPECT_EQ(counts.bytes_zero_copy, 4 * memory.size());
  EXPECT_EQ(counts.bytes_copied + counts.registrations, 0U);
}

TEST_F(Regions, RequireAtLeastOneByte) {
  EXPECT_THAT([&] { memory_region(fabric, {}); }, throws_setup_error(asio::error::invalid_argument, HasSubstr("byte")));
  error_code ec;
  EXPECT_EQ(memory_region(fabric, {}, ec).buffer().size(), 0U);
  EXPECT_THAT(ec, Is(asio::error::invalid_argument));
}

auto mentions_memlock_limit(const std::string& requested_size) {
  return AllOf(HasSubstr("cannot register " + requested_size), HasSubstr("(RLIMIT_MEMLOCK) of 8 MiB"),
               HasSubstr("ulimit -l"));
}

const child_process_entry exceeds_limit("exceeds-limit", [](const child_process_entry::arguments&) {
  drop_privileges();
  std::string log;
  fabric_loop loop({.provider = get_test_provider(), .log = [&](log_level, std::string_view text) { log = text; }});
  std::string memory(9 * mebibyte, '.');
  const memory_region early_region(loop.fabric, asio::buffer(memory));
  auto [client, server] = loop.make_msg_pair();
  EXPECT_EQ(loop.send_and_receive(client, server, std::string_view(memory).substr(0, 3)), "...");
  EXPECT_THAT(log, AllOf(HasSubstr("not zero-copy"), mentions_memlock_limit("9 MiB")));

  const auto throws_no_memory = throws_setup_error(asio::error::no_memory, mentions_memlock_limit("9 MiB"));
  msg_endpoint& target = server;
  EXPECT_THAT([&] { memory_region(loop.fabric, asio::buffer(memory)); }, throws_no_memory);
  EXPECT_THAT([&] { buffer_pool(loop.fabric, 9, mebibyte); }, throws_no_memory);
  EXPECT_THAT([&] { std::ignore = target.expose(asio::buffer(memory), remote_access::read); }, throws_no_memory);
  EXPECT_THAT(loop.wait(client.async_send(asio::buffer(memory, 8 * mebibyte), as_pending)), Is(asio::error::no_memory));
  EXPECT_THAT(client.error_text(), mentions_memlock_limit("8 MiB"));
  EXPECT_EQ(loop.send_and_receive(client, server, "still open"), "still open");
});

const child_process_entry hundred_connections("hundred-connections", [](const child_process_entry::arguments&) {
  drop_privileges();
  fabric_loop loop;
  msg_listener listener(loop.fabric, address("0.0.0.0", 0));
  // A block for each of these receives would take 12 MiB.
  constexpr std::size_t depth = 16;
  constexpr std::size_t size = 2000;
  std::vector<std::string> receive_buffers(100, std::string(depth * size, '\0'));
  std::list<connected_pair<msg_endpoint>> connections;
  std::vector<transfer> transfers;
  for (std::string& receive_buffer : receive_buffers) {
    const auto accepted = listener.async_accept(as_pending);
    msg_endpoint client(loop.fabric);
    loop.wait_for_result(client.async_connect(
        {get_routes()[connections.size() % 2].server, listener.local_address().port()}, as_pending));
    connections.push_back({std::move(client), loop.wait_for_result(accepted)});
    for (std::size_t index = 0; index < depth; ++index) {
      transfers.push_back(
          connections.back().server.async_receive(asio::buffer(&receive_buffer[index * size], size), as_pending));
    }
  }
  const std::string data = make_pattern(depth * size);
  for (auto& connection : connections) {
    for (std::size_t index = 0; index < depth; ++index) {
      transfers.push_back(connection.client.async_send(asio::buffer(&data[index * size], size), as_pending));
    }
    // One connection at a time: under emulation, the receiver-not-ready retries of 100 senders use all CPU time.
    loop.wait(transfers.back());
  }
  for (const transfer& operation : transfers) EXPECT_EQ(loop.wait_for_result(operation), size);
  EXPECT_EQ(std::ranges::count(receive_buffers, data), 100);
  EXPECT_LT(loop.fabric.stats().registered_bytes, 5 * mebibyte);
});

/// Exposes 9 MiB without a locked-memory limit. Only a timer keeps its loop running.
const child_process_entry large_target("large-target", [](const child_process_entry::arguments&) {
  std::string memory(9 * mebibyte, '.');
  fabric_loop loop;
  msg_listener listener(loop.fabric, loop.get_ephemeral_address());
  child_process_entry::print_line(listener.local_address().to_string());
  msg_endpoint peer = loop.wait_for_result(listener.async_accept(as_pending));
  listener.close();
  const grant exposed = peer.expose(asio::buffer(memory), remote_access::read_write);
  const std::string text = exposed.ticket().to_string();
  loop.wait_for_result(peer.async_send(asio::buffer(text), as_pending));
  asio::steady_timer keep_running(loop.context, 1h);
  keep_running.async_wait(asio::detached);
  loop.context.restart();
  loop.context.run();
});

const child_process_entry any_size_initiator("any-size-initiator", [](const child_process_entry::arguments& args) {
  drop_privileges();
  fabric_loop loop;
  msg_endpoint client(loop.fabric);
  loop.wait_for_result(client.async_connect(address::parse(args.at(0)), as_pending));
  std::string text(512, '\0');
  text.resize(loop.wait_for_result(client.async_receive(asio::buffer(text), as_pending)));
  const ticket remote_ticket = ticket::parse(text);
  const auto expect_round_trip = [&](std::size_t size) {
    const std::string data = make_long_pattern(size);
    std::string read_data(size, '\0');
    loop.wait_for_result(client.async_put(asio::buffer(data), remote_ticket, 0, as_pending));
    loop.wait_for_result(client.async_get(asio::buffer(read_data), remote_ticket, 0, as_pending));
    EXPECT_TRUE(read_data == data) << size;
  };
  expect_round_trip(remote_ticket.size());
  if (!uses_verbs()) return;

  // Leaves a receive posted, then registers regions until no further page can be pinned.
  std::string receive_buffer(20'000, '\0');
  client.async_receive(asio::buffer(receive_buffer), asio::detached);
  const detail::mapped_pages filler(8 * mebibyte);
  std::vector<memory_region> regions;
  for (std::size_t size = filler.get_bytes().size(); size >= 4096; size /= 2) {
    error_code ec;
    regions.emplace_back(loop.fabric, asio::buffer(filler.get_bytes().data(), size), ec);
  }
  const std::uint64_t registrations = client.stats().registrations;
  expect_round_trip(mebibyte + 1);
  expect_round_trip(2000);
  EXPECT_EQ(client.stats().registrations, registrations);
});

TEST(LockedMemory, ExhaustionErrorNamesLimitSizeAndRemedy) {
  if (!uses_verbs()) GTEST_SKIP() << "tcp locks no memory";
  expect_success(exceeds_limit);
}

TEST(LockedMemory, HundredBusyConnectionsFitInEightMebibytes) {
  if (!uses_verbs()) GTEST_SKIP() << "tcp locks no memory";
  expect_success(hundred_connections);
}

TEST(LockedMemory, PlainPutsAndGetsOfAnySizeWorkUnderTheLimit) {
  process target = large_target.start();
  expect_success(any_size_initiator, {target.read_line()});
}

}  // namespace
}  // namespace weft::test
