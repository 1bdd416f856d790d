// A client with several servers. The simulation covers the selection's policy, in virtual time.

#include <fstream>
#include <list>
#include <set>

#include "features/rpc/service.hpp"
#include "support/credentials.hpp"
#include "support/isolated_resolver.hpp"

namespace weft::test {
namespace {

class RpcReplicas : public FabricTest {
 protected:
  service& start_service(const address& bind_address, const rpc::server_options& options = {}) {
    service& added = services.emplace_back(fabric, bind_address, options);
    added.server.async_run(asio::detached);
    return added;
  }

  /// Makes one successful call after another.
  void call_until(rpc::client& client, const std::function<bool()>& condition) {
    const auto deadline = std::chrono::steady_clock::now() + process::default_timeout;
    while (!condition()) {
      ASSERT_LT(std::chrono::steady_clock::now(), deadline);
      ASSERT_THAT(wait(client.async_call(add, {}, as_pending)), Is(success)) << client.error_text();
    }
  }

  void call_until_all_are_used(rpc::client& client) {
    call_until(client, [&] { return std::ranges::all_of(services, &service::add_count); });
  }

  const std::vector<address> addresses{reserve_address(), reserve_address(), reserve_address()};
  std::list<service> services;
};

TEST_F(RpcReplicas, RejectsEmptyAddressList) {
  error_code ec;
  rpc::client client(fabric, std::vector<address>(), {}, ec);
  EXPECT_THAT(ec, Is(asio::error::invalid_argument));
}

TEST_F(RpcReplicas, ReplicaThatIsDownFailsNoCallAndIsUsedWhenItStarts) {
  rpc::client client(fabric, addresses, {.wait_for_ready = false});
  start_service(addresses[1]);
  start_service(addresses[2]);
  call_until_all_are_used(client);
  start_service(addresses[0]);
  call_until_all_are_used(client);
}

TEST_F(RpcReplicas, WithoutWaitForReadyCallIsUnavailableBeforeItsDeadline) {
  rpc::client client(fabric, addresses, {.connect_timeout = 1h, .wait_for_ready = false});
  EXPECT_THAT(wait(client.async_call(add, {}, with_timeout(1h, as_pending))), Is(rpc::error::unavailable));
  EXPECT_THAT(wait(client.async_call(add, {}, as_pending)), Is(rpc::error::unavailable));
  for (const address& server_address : addresses)
    EXPECT_THAT(client.error_text(), testing::HasSubstr("cannot reach " + server_address.to_string()));
}

TEST_F(RpcReplicas, UnsentCallAtItsDeadlineIsTimedOutOnlyWithOneServer) {
  rpc::client replicated(fabric, addresses);
  rpc::client single(fabric, addresses[0]);
  EXPECT_THAT(wait(replicated.async_call(add, {}, with_timeout(20ms, as_pending))), Is(rpc::error::unavailable));
  EXPECT_THAT(wait(single.async_call(add, {}, with_timeout(20ms, as_pending))), Is(asio::error::timed_out));
}

TEST_F(RpcReplicas, OverloadedCallMovesWithItsMemoryAndFailsWhenAllHaveRefused) {
  for (const address& server_address : addresses) start_service(server_address, {.max_calls = 1});
  rpc::client client(fabric, addresses);
  call_until_all_are_used(client);
  std::list<rpc::client> other_clients;
  for (service& replica : services) {
    other_clients.emplace_back(fabric, replica.server.local_address()).async_call(block, 1, asio::detached);
    run_until([&] { return replica.blocked_calls.contains(1); });
  }
  EXPECT_THAT(wait(client.async_call(echo_text, "", as_pending)), Is(rpc::error::overloaded));
  for (service& replica : services) EXPECT_EQ(replica.server.stats().methods.at("echo").calls, 1U);

  services.back().unblock(1);
  run_until([&] { return services.back().server.stats().calls_under_way == 0; });
  const std::string source = make_long_pattern(100'000);
  while (services.front().server.stats().methods.at("copy").errors == 0) {
    std::string destination(source.size(), '\0');
    const transfer_request request{rpc::readable(asio::buffer(source)), rpc::writable(asio::buffer(destination)), 0};
    ASSERT_THAT(wait(client.async_call(copy, request, as_pending)), Is(success));
    ASSERT_TRUE(destination == source);
  }
}

TEST_F(RpcReplicas, StoppedReplicaIsAvoidedUntilItResumes) {
  process server = rpc_server.start({addresses[0].to_string()});
  const service& local_service = start_service(addresses[1]);
  rpc::client client(fabric, {addresses[0], addresses[1]}, {.peer_timeout = 0s});
  const auto call_until_process_replies = [&] {
    call_until(client, [&, expected_count = local_service.add_count]() mutable {
      return local_service.add_count != expected_count++;
    });
  };
  call_until(client, [&] { return local_service.add_count > 0; });
  call_until_process_replies();
  server.suspend();
  // The calls have no deadline, so those that the stopped process gets remain pending.
  std::vector<pending<error_code, std::int64_t>> stalled_calls;
  for (int count = 0; count < 300; ++count) {
    const auto call = client.async_call(add, {}, as_pending);
    const auto expiry = std::chrono::steady_clock::now() + get_short_timeout();
    run_until([&] { return call.is_done() || std::chrono::steady_clock::now() > expiry; });
    if (!call.is_done()) stalled_calls.push_back(call);
  }
  // On a loaded machine, `stalled_calls` may also have slow calls of `local_service`.
  run_until(
      [&] { return std::ranges::count_if(stalled_calls, [](const auto& call) { return !call.is_done(); }) <= 3; });
  server.resume();
  for (const auto& call : stalled_calls) wait_for_result(call);
  call_until_process_replies();
}

awaitable<void> expect_calls_to_succeed(rpc::client& client, const bool& should_continue, int& reply_count) {
  while (should_continue) {
    const auto [ec, sum] = co_await client.async_call(add, {1, 2}, as_tuple_awaitable);
    EXPECT_THAT(ec, Is(success)) << client.error_text();
    ++reply_count;
  }
}

struct server_process {
  explicit server_process(const address& bind_address) : child(rpc_server.start({bind_address.to_string()})) {}
  process child;
};

TEST_F(RpcReplicas, RollingRestartUnderLoadFailsNoCall) {
  std::list<server_process> servers(addresses.begin(), addresses.end());
  rpc::client client(fabric, addresses, {.connect_timeout = 1min});
  bool should_continue = true;
  int reply_count = 0;
  int executed_count = 0;
  std::vector<pending<std::exception_ptr>> loads;
  while (loads.size() < 32)
    loads.push_back(asio::co_spawn(context, expect_calls_to_succeed(client, should_continue, reply_count), as_pending));
  // A process handles SIGTERM once it has printed its address.
  for (server_process& server : servers) run_blocking([&] { return server.child.read_line(); });
  const auto stop_oldest_server = [&] {
    servers.front().child.signal(SIGTERM);
    executed_count += std::stoi(run_blocking([&] { return servers.front().child.read_line(); }));
    EXPECT_EQ(run_blocking([&] { return servers.front().child.wait(); }).status, 0);
    servers.pop_front();
  };
  for (const address& server_address : addresses) {
    run_until([&, initial_count = reply_count] { return reply_count > initial_count + (uses_verbs() ? 100 : 1000); });
    stop_oldest_server();
    servers.emplace_back(server_address);
    run_blocking([&] { return servers.back().child.read_line(); });
  }
  should_continue = false;
  for (const auto& load : loads) wait(load);
  while (!servers.empty()) stop_oldest_server();
  EXPECT_EQ(executed_count, reply_count);
}

const child_process_entry call_replicas_by_name("replicas-by-name", [](const child_process_entry::arguments& /*args*/) {
  isolate_resolver("127.0.0.2 store\n127.0.0.3 store\n");
  fabric_loop test_loop(fabric_options{.provider = "tcp"});
  std::list<service> services;
  for (const char* host : {"127.0.0.2", "127.0.0.3", "127.0.0.4"})
    services.emplace_back(test_loop.fabric, address(host, 7000)).server.async_run(asio::detached);
  rpc::client client(test_loop.fabric, address("store", 7000));
  const auto call_until_used = [&](const service& replica) {
    while (replica.add_count == 0) test_loop.wait_for_result(client.async_call(add, {}, as_pending));
  };
  call_until_used(services.front());
  call_until_used(*std::next(services.begin()));
  // This process has its own /etc/hosts.
  std::ofstream("/etc/hosts") << "127.0.0.3 store\n127.0.0.4 store\n";
  services.front().server.async_shutdown(asio::detached);
  call_until_used(services.back());

  service wildcard_service(test_loop.fabric, address("0.0.0.0", 7001), {.max_calls = 1});
  wildcard_service.server.async_run(asio::detached);
  rpc::client aliased_client(test_loop.fabric, {address("store", 7001), address("127.0.0.1", 7001)});
  aliased_client.async_call(block, 1, asio::detached);
  test_loop.run_until([&] { return wildcard_service.blocked_calls.contains(1); });
  EXPECT_THAT(test_loop.wait(aliased_client.async_call(add, {}, as_pending)), Is(rpc::error::overloaded));
  EXPECT_EQ(wildcard_service.server.stats().methods.at("add").calls, 1U);
  test_loop.run_until([&] { return wildcard_service.server.stats().connections == 1; });
});

TEST(ServerHostName, EachAddressIsReplicaAndAliasesCountOnce) {
  SKIP_WITHOUT_NAMESPACES();
  expect_success(call_replicas_by_name);
}

const child_process_entry call_tls_replicas("tls-replicas", [](const child_process_entry::arguments& /*args*/) {
  isolate_resolver("127.0.0.2 store\n127.0.0.3 store\n127.0.0.4 store\n");
  const test_credentials credentials;
  fabric_loop test_loop(fabric_options{.provider = "tcp", .tls = credentials.make_certificate("client", "DNS:user")});
  std::list<service> services;
  std::set<std::string> identities;
  for (const auto& [host, name] : {std::pair{"127.0.0.2", "DNS:store"},
                                   {"127.0.0.3", "DNS:store"},
                                   {"127.0.0.4", "IP:127.0.0.4"},
                                   {"127.0.0.5", "IP:127.0.0.5"}}) {
    const fabric server_fabric(test_loop.context.get_executor(),
                               {.provider = "tcp", .tls = credentials.make_certificate(host, name)});
    rpc::server& server = services.emplace_back(server_fabric, address(host, 7000)).server;
    server.add_interceptor([&](rpc::call& served) { identities.insert(served.get_peer_identity()); });
    server.async_run(asio::detached);
  }
  const service& misnamed_service = *std::next(services.begin(), 2);
  rpc::client client(test_loop.fabric, {address("store", 7000), address("127.0.0.5", 7000)});
  while (std::ranges::count(services, 0, &service::add_count) > 1 || client.stats().errors == 0)
    test_loop.wait_for_result(client.async_call(add, {}, as_pending));
  EXPECT_EQ(misnamed_service.add_count, 0);
  EXPECT_THAT(identities, testing::ElementsAre("user"));

  rpc::client rejecting_client(test_loop.fabric, {address("127.0.0.2", 7000), address("127.0.0.3", 7000)});
  EXPECT_THAT(test_loop.wait(rejecting_client.async_call(add, {}, as_pending)), Is(error::authentication_failed));
});

TEST(ServerHostName, EachReplicaNeedsCertificateForNameThatClientGave) {
  SKIP_WITHOUT_NAMESPACES();
  expect_success(call_tls_replicas);
}

TEST(CallErrors, ExecutionIsPossibleUnlessCodeRulesItOut) {
  for (const error_code& ec : std::initializer_list<error_code>{
           rpc::error::unavailable, rpc::error::overloaded, rpc::error::unknown_method, rpc::error::bad_message,
           error::version_mismatch, error::not_weft, error::authentication_failed, asio::error::message_size,
           asio::error::invalid_argument, asio::error::bad_descriptor, asio::error::no_memory}) {
    EXPECT_FALSE(rpc::is_execution_possible(ec)) << ec;
  }
  for (const error_code& ec : std::initializer_list<error_code>{
           success, rpc::error::connection_lost, rpc::error::bad_reply, rpc::error::handler_failed, asio::error::fault,
           asio::error::timed_out, asio::error::operation_aborted, asio::error::eof,
           error_code(1, rpc::failure_category()), error_code(EINVAL, rpc::failure_category())}) {
    EXPECT_TRUE(rpc::is_execution_possible(ec)) << ec;
  }
}

}  // namespace
}  // namespace weft::test
