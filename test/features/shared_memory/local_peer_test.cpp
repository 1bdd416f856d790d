// A peer on this host that is another process: confined as in a container, stopped, or killed.

#include <grp.h>
#include <sys/mount.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <list>

#include "features/shared_memory/local_loop.hpp"
#include "support/check_syscall.hpp"
#include "support/network.hpp"
#include "support/resources.hpp"
#include "support/sandbox.hpp"

namespace weft::test {
namespace {

using asio::ip::tcp;

void limit_address_space(std::size_t spare_size) {
  std::size_t page_count = 0;
  std::ifstream("/proc/self/statm") >> page_count;
  const rlimit limit{page_count * static_cast<std::size_t>(::getpagesize()) + spare_size, RLIM_INFINITY};
  check_syscall(::setrlimit(RLIMIT_AS, &limit), "setrlimit");
}

awaitable<void> accept_without_grants(channel_listener& listener) {
  std::list<channel> peers;
  for (;;) {
    channel& peer = peers.emplace_back(co_await listener.async_accept());
    asio::co_spawn(listener.get_executor(), echo_messages(peer), asio::detached);
  }
}

/// Like `echo_server`, with no provider named and with its log on stdout. `args[1]` selects a restriction.
const child_process_entry confined_server("confined-echo-server", [](const child_process_entry::arguments& args) {
  if (args.at(1) == "no memfd") forbid_system_call(SYS_memfd_create);
  if (args.at(1) == "no /dev/shm") {
    check_syscall(::unshare(CLONE_NEWNS), "unshare");
    check_syscall(::mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr), "mount");
    check_syscall(::mount("none", "/dev/shm", "tmpfs", MS_RDONLY, nullptr), "mount");
  }
  if (args.at(1) == "another user") check_syscall(::seteuid(65534), "seteuid");
  fabric_loop test_loop(
      {.log = [](log_level, std::string_view line) { child_process_entry::print_line(std::string(line)); }});
  channel_listener listener(test_loop.fabric, {args.at(0), 0}, {.peer_timeout = 0s});
  child_process_entry::print_line(listener.local_address().to_string());
  if (args.at(1) == "100 MiB of address space") {
    limit_address_space(std::size_t{100} << 20U);
    asio::co_spawn(test_loop.context, accept_without_grants(listener), rethrow_if_failed);
  } else {
    asio::co_spawn(test_loop.context, accept_echo_sessions(listener), asio::detached);
  }
  test_loop.context.run();
});

class SharedMemoryPeer : public testing::Test, public local_loop {
 protected:
  void start_server(const std::string& confinement, std::vector<std::string> launcher = {}) {
    std::ranges::copy(confined_server.make_command({get_server_host(), confinement}), std::back_inserter(launcher));
    connect_client(server.emplace(launcher));
  }

  void connect_client(process& server_process) {
    memory = connect_to_echo_server(client, address::parse(server_process.read_line()));
  }

  /// Echoes, puts and gets `large_message_size` bytes. Returns the number of bytes that this side copied.
  std::uint64_t exchange_large_transfers() {
    const std::uint64_t before = client.stats().bytes_copied;
    const std::string bytes = make_long_pattern(large_message_size);
    EXPECT_TRUE(is_echoed(client, bytes));
    std::string read_data(large_message_size, '\0');
    wait_for_result(client.async_put(asio::buffer(bytes), memory, 0, as_pending));
    wait_for_result(client.async_get(asio::buffer(read_data), memory, 0, as_pending));
    EXPECT_TRUE(read_data == bytes);
    return client.stats().bytes_copied - before;
  }

  void expect_server_log(std::string_view substring) {
    EXPECT_THAT(server->read_line(), testing::HasSubstr(substring));
  }

  std::optional<process> server;
  channel client{fabric, {.peer_timeout = 0s}};
  ticket memory;
};

TEST_F(SharedMemoryPeer, LargeTransfersAreCountedAsCopies) {
  start_server("unrestricted");
  EXPECT_EQ(exchange_large_transfers(), 4 * large_message_size);
  EXPECT_EQ(client.stats().bytes_zero_copy, 0U);
  EXPECT_EQ(log_text, "");
}

TEST_F(SharedMemoryPeer, SendsQueuedDuringConnectAreSentBeforeFirstPoll) {
  const address server_address =
      address::parse(server.emplace(confined_server.make_command({get_server_host(), "unrestricted"})).read_line());
  client.async_connect(server_address, asio::detached);
  for (const std::string_view word : {"one", "two"}) client.async_send(asio::buffer(word), asio::detached);
  receive(client);  // The ticket.
  EXPECT_EQ(receive(client), "one");
  EXPECT_EQ(receive(client), "two");
}

TEST_F(SharedMemoryPeer, PeerOfAnotherUserUsesSharedMemory) {
  if (::geteuid() != 0) GTEST_SKIP() << "only root can become another user";
  start_server("another user");
  exchange_large_transfers();
  EXPECT_EQ(client.provider(), "shm");
}

TEST_F(SharedMemoryPeer, PeerInAnotherPidNamespaceUsesSharedMemory) {
  SKIP_WITHOUT_NAMESPACES();
  start_server("unrestricted", {"unshare", "--pid", "--kill-child"});
  exchange_large_transfers();
  EXPECT_EQ(client.provider(), "shm");
}

TEST_F(SharedMemoryPeer, DoesNotRequireDevShm) {
  SKIP_WITHOUT_NAMESPACES();
  start_server("no /dev/shm");
  exchange_large_transfers();
  EXPECT_EQ(client.provider(), "shm");
}

TEST_F(SharedMemoryPeer, FallsBackToNetworkWithoutMemfd) {
  start_server("no memfd");
  exchange_large_transfers();
  EXPECT_EQ(client.provider(), get_test_provider());
  expect_server_log("cannot create a memfd");
  wait_for_log("see its log");
}

TEST_F(SharedMemoryPeer, FallsBackToNetworkWhenClientCannotMapMemory) {
  process& server_process = server.emplace(confined_server.make_command({get_server_host(), "unrestricted"}));
  std::jthread([&] {
    forbid_system_call(SYS_fstatfs);
    connect_client(server_process);
  }).join();
  exchange_large_transfers();
  EXPECT_EQ(client.provider(), get_test_provider());
  expect_server_log("the client did not accept the offer");
  wait_for_log("does not use shared memory");
}

class PeerInOtherNamespace : public SharedMemoryPeer {
 protected:
  void SetUp() override {
    SKIP_WITHOUT_NAMESPACES();
    if (uses_verbs()) GTEST_SKIP() << "RDMA devices do not move into a network namespace";
    client_namespace.emplace().add_veth_link(server_namespace.emplace(), "veth0", "10.9.0.1/24", "10.9.0.2/24");
    const auto guard = server_namespace->enter();
    server.emplace(confined_server.make_command({"10.9.0.2", "unrestricted"}));
  }

  void expect_network_transport() {
    exchange_large_transfers();
    EXPECT_EQ(client.provider(), "tcp");
    wait_for_log("another network namespace");
    expect_server_log("another network namespace");
  }

  std::optional<network_namespace> client_namespace;
  std::optional<network_namespace> server_namespace;
};

TEST_F(PeerInOtherNamespace, UsesNetwork) {
  const auto guard = client_namespace->enter();
  connect_client(*server);
  expect_network_transport();
}

awaitable<void> copy_bytes(std::shared_ptr<tcp::socket> from, std::shared_ptr<tcp::socket> to) {
  std::vector<char> bytes(65'536);
  for (;;) {
    const std::size_t size = co_await from->async_read_some(asio::buffer(bytes), asio::use_awaitable);
    co_await asio::async_write(*to, asio::buffer(bytes, size), asio::use_awaitable);
  }
}

awaitable<void> forward_connections(tcp::acceptor acceptor, tcp::endpoint target) {
  for (;;) {
    const auto in = std::make_shared<tcp::socket>(co_await acceptor.async_accept(asio::use_awaitable));
    const auto out = std::make_shared<tcp::socket>(acceptor.get_executor());
    co_await out->async_connect(target, asio::use_awaitable);
    asio::co_spawn(acceptor.get_executor(), copy_bytes(in, out), asio::detached);
    asio::co_spawn(acceptor.get_executor(), copy_bytes(out, in), asio::detached);
  }
}

TEST_F(PeerInOtherNamespace, ForwardedLoopbackPortUsesNetwork) {
  const auto guard = client_namespace->enter();
  const address server_address = address::parse(server->read_line());
  tcp::acceptor acceptor(context, {asio::ip::address_v4::loopback(), 0});
  const address published(acceptor.local_endpoint());
  asio::co_spawn(
      context,
      forward_connections(std::move(acceptor), {asio::ip::make_address(server_address.host()), server_address.port()}),
      asio::detached);
  memory = connect_to_echo_server(client, published);
  expect_network_transport();
}

TEST_F(SharedMemoryPeer, KilledPeerReportsConnectionReset) {
  start_server("unrestricted");
  exchange_large_transfers();
  server->kill();
  std::string receive_buffer(large_message_size, '\0');
  const auto get = client.async_get(asio::buffer(receive_buffer), memory, 0, as_pending);
  EXPECT_THAT(get_receive_error(client), Is(asio::error::connection_reset));
  EXPECT_THAT(wait(get), Is(asio::error::connection_reset));
}

TEST_F(SharedMemoryPeer, SuspendedPeerWithFullRingsDoesNotBlockOtherChannels) {
  start_server("unrestricted");
  exchange_large_transfers();
  server->suspend();
  const std::string bytes = make_long_pattern(50'000);
  std::list<pending<error_code, std::size_t>> waiting;
  for (int count = 0; count < 20; ++count) {
    waiting.push_back(client.async_send(asio::buffer(bytes), as_pending));
    waiting.push_back(client.async_put(asio::buffer(bytes), memory, 0, as_pending));
  }
  auto [local, remote] = make_channel_pair();
  EXPECT_TRUE(send_and_receive(local, remote, make_long_pattern(large_message_size)) ==
              make_long_pattern(large_message_size));
  EXPECT_FALSE(waiting.back().is_done());

  server->resume();
  for (int count = 0; count < 20; ++count) EXPECT_TRUE(receive(client) == bytes);
  for (const auto& operation : waiting) wait_for_result(operation);
}

TEST_F(SharedMemoryPeer, ForkedChildGetsErrorAndParentKeepsChannel) {
  start_server("unrestricted");
  exchange_large_transfers();
  for (const std::size_t size : {std::size_t{0}, std::size_t{10}, large_message_size}) {
    const std::string bytes(size, 'c');
    context.notify_fork(asio::io_context::fork_prepare);
    const pid_t child = check_syscall(::fork(), "fork");
    context.notify_fork(child == 0 ? asio::io_context::fork_child : asio::io_context::fork_parent);
    if (child == 0) {
      // For size 0 the child only closes its copy.
      const bool is_rejected =
          size == 0 || (wait(client.async_send(asio::buffer(bytes), as_pending)) == asio::error::connection_reset &&
                        client.error_text().contains("after fork"));
      client.close();
      run_to_completion();
      ::_exit(is_rejected ? 0 : 1);
    }
    int exit_status = 0;
    check_syscall(::waitpid(child, &exit_status, 0), "waitpid");
    EXPECT_EQ(exit_status, 0) << size;
    EXPECT_TRUE(is_echoed(client, "parent")) << size;
    exchange_large_transfers();
  }
}

TEST_F(SharedMemoryPeer, ServerWithLittleAddressSpaceServesEveryClientOnNetwork) {
#ifdef WEFT_SANITIZED
  GTEST_SKIP() << "a sanitizer's allocator does not work under RLIMIT_AS";
#endif
  if (uses_verbs()) GTEST_SKIP() << "the buffers of 200 connections on verbs exceed the address space limit";
  constexpr std::size_t client_count = 200;
  if (!raise_descriptor_limit(8 * client_count)) GTEST_SKIP() << "the hard RLIMIT_NOFILE is too low";
  server.emplace(confined_server.make_command({get_server_host(), "100 MiB of address space"}));
  const address server_address = address::parse(server->read_line());
  std::list<channel> clients;
  while (clients.size() < client_count) {
    wait_for_result(clients.emplace_back(fabric).async_connect(server_address, as_pending));
    expect_server_log("ulimit -v");
  }
  for (channel& connected : clients) {
    EXPECT_EQ(connected.provider(), "tcp");
    EXPECT_TRUE(is_echoed(connected, "hello"));
  }
}

TEST_F(SharedMemoryPeer, SuspendedPeerNeverReadsBufferOfCancelledPut) {
  start_server("unrestricted");
  exchange_large_transfers();
  exchange_large_transfers();  // The grant's key is cached from the second use on.
  server->suspend();
  std::string bytes = make_long_pattern(large_message_size);
  EXPECT_THAT(wait(client.async_put(asio::buffer(bytes), memory, 0, with_timeout(20ms, as_pending))),
              Is(asio::error::timed_out));
  std::ranges::fill(bytes, 's');
  server->resume();
  wait_for_result(client.async_fence(as_pending));
  wait_for_result(client.async_get(asio::buffer(bytes), memory, 0, as_pending));
  EXPECT_TRUE(bytes == make_long_pattern(large_message_size));
}

}  // namespace
}  // namespace weft::test
