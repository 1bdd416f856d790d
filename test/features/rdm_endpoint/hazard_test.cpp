// Scenarios that crash or hang a provider without weft's workarounds.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <array>
#include <csignal>

#include "features/rdm_endpoint/rdm_fixture.hpp"
#include "support/network.hpp"

namespace weft::test {
namespace {

class RdmHazard : public RdmFixture {
 protected:
  static std::size_t count_region_files(pid_t owner) {
    const std::string prefix = "weft-rdm-" + std::to_string(owner) + "-";
    return static_cast<std::size_t>(
        std::ranges::count_if(std::filesystem::directory_iterator("/dev/shm"),
                              [&](const auto& file) { return file.path().filename().string().starts_with(prefix); }));
  }
};

INSTANTIATE_TEST_SUITE_P(On, RdmHazard, testing::ValuesIn(get_rdm_providers()), get_provider_label);

// Passes the provider a PROT_NONE buffer, so that the process is killed in the middle of the provider's copy.
const child_process_entry crashing_peer("rdm-crashing-peer", [](const child_process_entry::arguments& arguments) {
  rdm_loop self(arguments[0]);
  rdm_endpoint endpoint = self.open({.introductions = false, .zero_copy = true});
  const peer other = endpoint.add_peer(address::parse(arguments[1]));
  child_process_entry::print_line(endpoint.local_address().to_string());
  std::signal(SIGSEGV, [](int) { std::raise(SIGKILL); });
  const asio::mutable_buffer unmapped_buffer(::mmap(nullptr, 1000, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0),
                                             1000);
  if (arguments[2] == "sends") {
    self.wait(endpoint.async_send_to(unmapped_buffer, other, 0, as_pending));
  } else {
    self.wait(endpoint.async_receive_from(unmapped_buffer, match::tag(0), as_pending));
  }
});

TEST_P(RdmHazard, SenderKilledInsideQueueClosesEndpoint) {
  if (!on_shm) GTEST_SKIP() << "only shm shares a queue";
  rdm_endpoint server = open(plain_options);
  std::array<char, 1000> buffer{};
  const auto received = server.async_receive_from(asio::buffer(buffer), match::tag(0), as_pending);
  process child = crashing_peer.start({GetParam(), server.local_address().to_string(), "sends"});
  EXPECT_EQ(run_blocking([&] { return child.wait(); }).status, -SIGKILL);
  EXPECT_THAT(wait(received), Is(asio::error::connection_aborted));
  EXPECT_FALSE(server.is_open());
  EXPECT_THAT(server.error_text(), testing::HasSubstr("tcp;ofi_rxm"));
}

TEST_P(RdmHazard, ReceiverKilledInsideItsQueueIsTreatedAsAbsent) {
  if (!on_shm) GTEST_SKIP() << "only shm shares a queue";
  rdm_endpoint client = open(plain_options);
  process child = crashing_peer.start({GetParam(), client.local_address().to_string(), "receives"});
  const peer server = client.add_peer(address::parse(child.read_line()));
  send(client, server, make_pattern(1000));
  EXPECT_EQ(run_blocking([&] { return child.wait(); }).status, -SIGKILL);
  EXPECT_THAT(wait(client.async_send_to(asio::buffer("x"), server, 0, with_timeout(20ms, as_pending))),
              Is(asio::error::timed_out));
  EXPECT_TRUE(client.is_open());
}

const child_process_entry flood_sender("rdm-flood-sender", [](const child_process_entry::arguments& arguments) {
  rdm_loop self(arguments[0]);
  rdm_endpoint endpoint = self.open();
  const peer destination = endpoint.add_peer(address::parse(arguments[1]));
  const std::string text = make_pattern(200000);
  for (;;) self.send(endpoint, destination, text, 1);
});

TEST_P(RdmHazard, ServerSurvivesSenderKilledDuringFlood) {
  for (int round = 0; round < (uses_verbs() ? 1 : 3); ++round) {
    rdm_endpoint server = open();
    process child = flood_sender.start({GetParam(), server.local_address().to_string()});
    for (int count = 0; count < 20; ++count) receive(server, match::tag(1), 200000);
    kill_process(child);
    rdm_endpoint other = open();
    std::array<char, 8> buffer{};
    const auto received = server.async_receive_from(asio::buffer(buffer), match::tag(2), as_pending);
    const auto sent = start_send(other, other.add_peer(server.local_address()), "alive", 2);
    EXPECT_THAT(wait(received), Is(success));
  }
}

const child_process_entry connecting_client(
    "rdm-connecting-client", [](const child_process_entry::arguments& arguments) {
      std::signal(SIGTERM, SIG_DFL);
      rdm_loop self(arguments[0]);
      rdm_endpoint endpoint = self.open(plain_options);
      const auto sent = rdm_loop::start_send(endpoint, endpoint.add_peer(address::parse(arguments[1])), "hello", 1);
      child_process_entry::print_line("connecting");
      // Pause so that the signal cannot interrupt a retry. Another test covers death inside the queue.
      if (arguments.size() > 2) ::pause();
      self.wait(sent);
      self.receive(endpoint, match::tag(0));
    });

TEST_P(RdmHazard, ClientTerminatedBeforeServerPollsDoesNotAffectOthers) {
  rdm_endpoint server = open(plain_options);
  process child = connecting_client.start({GetParam(), server.local_address().to_string(), "once"});
  const pid_t id = child.id();
  child.read_line();
  child.signal(SIGTERM);
  EXPECT_EQ(child.wait().status, -SIGTERM);
  rdm_endpoint other = open(plain_options);
  std::ignore = server.add_peer(other.local_address());
  send(other, other.add_peer(server.local_address()), "alive", 2);
  EXPECT_EQ(receive(server, match::tag(2)).text, "alive");
  remove_regions("weft-rdm-" + std::to_string(id) + "-");
}

TEST_P(RdmHazard, NextEndpointRemovesFileOfKilledEndpoint) {
  if (!on_shm) GTEST_SKIP() << "only shm creates files in /dev/shm";
  rdm_endpoint server = open(plain_options);
  process child = connecting_client.start({GetParam(), server.local_address().to_string()});
  const pid_t id = child.id();
  receive(server, match::tag(1));
  open(plain_options);
  EXPECT_EQ(count_region_files(id), 1U);
  child.kill();
  open(plain_options);
  EXPECT_EQ(count_region_files(id), 0U);
}

const child_process_entry wildcard_server("rdm-wildcard-server", [](const child_process_entry::arguments& arguments) {
  rdm_loop self(arguments[0]);
  rdm_endpoint endpoint(self.fabric, address("0.0.0.0", 7000));
  for (;;) {
    const auto request = self.receive(endpoint);
    self.send(endpoint, request.sender, request.text);
  }
});

TEST_P(RdmHazard, WildcardPeerRespondsAtAllAddressesConcurrently) {
  if (on_shm || uses_verbs()) GTEST_SKIP() << "this provider has no wildcard";
  SKIP_WITHOUT_NAMESPACES();
  const network_namespace local_host;
  const network_namespace remote_host;
  local_host.add_veth_link(remote_host, "one", "10.1.0.1/24", "10.1.0.2/24");
  local_host.add_veth_link(remote_host, "two", "10.2.0.1/24", "10.2.0.2/24");
  const auto start_server = [&](const network_namespace& server_host) {
    const auto namespace_guard = server_host.enter();
    return wildcard_server.start({GetParam()});
  };
  const auto namespace_guard = local_host.enter();
  rdm_loop local(GetParam());
  rdm_endpoint client(local.fabric, address("10.1.0.1", 0));
  const auto exchange_with = [&](std::initializer_list<const char*> names) {
    for (const char* name : names) std::ignore = start_send(client, client.add_peer({name, 7000}), name);
    for (const char* name : names) {
      EXPECT_EQ(local.receive(client, match::any().from(client.add_peer({name, 7000}))).text, name);
    }
  };

  const process remote_server = start_server(remote_host);
  exchange_with({"10.1.0.2", "10.2.0.2"});
  // The remote server also has a loopback address, but 127.0.0.1 refers to the client's host.
  EXPECT_THAT(local.wait(client.async_flush(client.add_peer({"127.0.0.1", 7000}), with_timeout(50ms, as_pending))),
              Is(asio::error::timed_out));
  const process local_server = start_server(local_host);
  exchange_with({"10.1.0.1"});
  exchange_with({"10.2.0.1", "10.2.0.2"});
}

// ofi_rxm keeps a connection record with a null endpoint, and later closes that endpoint.
TEST_P(RdmHazard, UnroutablePeerCanBeRemoved) {
  if (on_shm || uses_verbs()) GTEST_SKIP() << "this provider does not use the kernel's routes";
  SKIP_WITHOUT_NAMESPACES();
  const network_namespace isolated_host;
  const auto namespace_guard = isolated_host.enter();
  rdm_loop local(GetParam());
  for (const rdm_options& options : {rdm_options(), plain_options}) {
    rdm_endpoint client = local.open(options);
    const peer unroutable_peer = client.add_peer({"10.9.9.9", 7000});
    const auto sent = start_send(client, unroutable_peer, "hello");
    local.run_for(10ms);
    client.remove_peer(unroutable_peer);
    EXPECT_THAT(local.wait(sent), Is(asio::error::operation_aborted));
    local.run_for(100ms);  // The provider's removal is deferred.
    local.send(client, client.add_peer(client.local_address()), "alive", 1);
    EXPECT_EQ(local.receive(client, match::tag(1)).text, "alive");
  }
}

// tcp before 1.18 frees an in-flight get twice if its connection is closed.
TEST_P(RdmHazard, GetCanBeAbortedAtAnyStage) {
  std::string memory(uses_verbs() ? 100'000 : 16'000'000, 'x');
  std::string buffer(memory.size(), '\0');
  const auto make_options = [](int steps) {
    return rdm_options{.introductions = steps % 3 == 2, .zero_copy = steps > 4};
  };
  for (int steps = 1; steps < (uses_verbs() ? 8 : 40); steps *= 2) {
    rdm_loop server_loop(GetParam());
    rdm_endpoint server = server_loop.open(make_options(steps));
    const grant exposed = server.expose(asio::buffer(memory), remote_access::read);
    rdm_endpoint client = open(make_options(steps));
    const peer owner = client.add_peer(server.local_address());
    std::ignore = server.add_peer(client.local_address());
    const auto pending_get = client.async_get(asio::buffer(buffer), owner, exposed.ticket(), 0, as_pending);
    const auto work = asio::make_work_guard(server_loop.context);
    buffer[0] = '\0';
    int steps_left = steps;
    run_until([&] {
      server_loop.context.poll_one();
      return pending_get.is_done() || (buffer[0] != '\0' && --steps_left == 0);
    });
    client.remove_peer(owner);
    run_for(50ms);  // The provider's removal is deferred.
    client.close();
    wait(pending_get);
  }
  rdm_endpoint other = open();
  send(other, other.add_peer(other.local_address()), "alive", 1);
  EXPECT_EQ(receive(other, match::tag(1)).text, "alive");
}

std::size_t count_inheritable_sockets() {
  std::size_t count = 0;
  for (const auto& file : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int fd = std::stoi(file.path().filename());
    int family = 0;
    socklen_t size = sizeof family;
    const bool is_ip = ::getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &family, &size) == 0 && family == AF_INET;
    if (is_ip && (::fcntl(fd, F_GETFD) & FD_CLOEXEC) == 0) ++count;
  }
  return count;
}

TEST_P(RdmHazard, ChildProcessInheritsNoSocket) {
  if (on_shm || uses_verbs()) GTEST_SKIP() << "this provider has no sockets";
  const std::size_t before = count_inheritable_sockets();
  for (const rdm_options& options : {rdm_options(), plain_options}) {
    rdm_endpoint client = open(options);
    rdm_endpoint server = open(options);
    EXPECT_EQ(count_inheritable_sockets(), before);
    std::ignore = server.add_peer(client.local_address());
    send(client, client.add_peer(server.local_address()), "hello");
    receive(server);
    run_until([&] { return count_inheritable_sockets() == before; });
  }
}

// tcp leaks an accepted socket if its connection request has not arrived when the endpoint closes.
TEST_P(RdmHazard, CloseDisconnectsOnlyItsOwnPendingClients) {
  if (on_shm || uses_verbs()) GTEST_SKIP() << "this provider has no sockets";
  const address closing_address = reserve_address();
  rdm_endpoint closing(fabric, closing_address);
  rdm_endpoint surviving(fabric, address(get_routes()[1].server, closing_address.port()));
  asio::ip::tcp::socket idle_socket(context);
  idle_socket.connect({asio::ip::make_address(closing_address.host()), closing_address.port()});
  rdm_endpoint client = open();
  send(client, client.add_peer(closing_address), "hello");
  receive(closing);  // The provider has now accepted `idle_socket` too.
  const peer to_surviving = client.add_peer(surviving.local_address());
  send(client, to_surviving, "before");
  EXPECT_EQ(receive(surviving).text, "before");

  closing.close();
  char byte = 0;
  EXPECT_THAT(wait(idle_socket.async_read_some(asio::buffer(&byte, 1), as_pending)), Is(asio::error::eof));
  send(client, to_surviving, "after");
  EXPECT_EQ(receive(surviving).text, "after");
  rdm_endpoint late = open();
  send(late, late.add_peer(surviving.local_address()), "new");
  EXPECT_EQ(receive(surviving).text, "new");
}

}  // namespace
}  // namespace weft::test
