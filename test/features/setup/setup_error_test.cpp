// Every failed set-up reports its cause, as text and as a `diagnosis`.

#include <weft/weft.hpp>

#include <sys/resource.h>

#include <cstdlib>
#include <string>
#include <vector>

#include "features/setup/findings.hpp"
#include "support/child_process_entry.hpp"
#include "support/fixture.hpp"
#include "support/resources.hpp"

namespace weft::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

/// Returns the diagnosis of the `setup_error` that `function` throws, and checks that `what()` has the same problem and
/// cure.
template <class Function>
diagnosis get_failure_diagnosis(error_code expected, Function function) {
  try {
    function();
  } catch (const setup_error& exception) {
    EXPECT_THAT(exception.code(), Is(expected));
    const finding& first = exception.diagnosis().verdicts.at(0).findings.at(0);
    EXPECT_THAT(exception.what(), AllOf(HasSubstr(first.problem), HasSubstr(first.cure), Not(HasSubstr("\n")),
                                        Not(HasSubstr("No data available"))));
    return exception.diagnosis();
  }
  throw std::logic_error("the set-up did not fail");
}

diagnosis get_fabric_failure(error_code expected, const fabric_options& options) {
  return get_failure_diagnosis(expected, [&] { const fabric_loop object(options); });
}

diagnosis get_listen_failure(error_code expected, const fabric& listener_fabric, const address& bind_address) {
  return get_failure_diagnosis(expected, [&] { const msg_listener object(listener_fabric, bind_address); });
}

std::string get_connect_failure(fabric_loop& client_loop, error_code expected, const address& peer) {
  msg_endpoint client(client_loop.fabric);
  EXPECT_THAT(client_loop.wait(client.async_connect(peer, as_pending)), Is(expected));
  return client.error_text();
}

const error_code not_local(EADDRNOTAVAIL, boost::system::system_category());

using SetupError = FabricTest;

TEST_F(SetupError, ReportsMisspeltOrMissingProvider) {
  EXPECT_THAT(get_fabric_failure(error::no_provider, {.provider = "vrebs"}),
              ReportsCause("vrebs", cause::unknown_provider, "\"verbs\""));
  EXPECT_THAT(get_fabric_failure(error::no_provider, {.provider = "bgq"}),
              ReportsCause("bgq", cause::not_built_in, "without bgq"));
  if (has_rdma_device()) return;
  EXPECT_THAT(get_fabric_failure(error::no_provider, {.provider = "verbs"}),
              ReportsCause("verbs", cause::no_device, "no RDMA device"));
}

TEST_F(SetupError, ReportsProviderWithoutConnections) {
  fabric_loop shared_memory({.provider = "shm"});
  EXPECT_THAT(get_listen_failure(error::no_provider, shared_memory.fabric, get_ephemeral_address()),
              ReportsCause("shm", cause::endpoint_type, "For connections, use"));
  EXPECT_THAT(get_connect_failure(shared_memory, error::no_provider, {get_server_host(), 1}),
              HasSubstr("no FI_EP_MSG"));
}

TEST_F(SetupError, ReportsMisspeltInterface) {
  EXPECT_THAT(get_fabric_failure(asio::error::no_such_device, {.provider = get_test_provider(), .interfaces = {"lo0"}}),
              ReportsCause("", cause::unknown_interface, "Write \"lo\""));
}

TEST_F(SetupError, ReportsPortInUse) {
  const msg_listener first(fabric, get_ephemeral_address());
  EXPECT_THAT(get_listen_failure(asio::error::address_in_use, fabric, first.local_address()),
              ReportsCause(get_test_provider(), cause::address_in_use, std::to_string(first.local_address().port())));
}

TEST_F(SetupError, ReportsPortInUseOnWildcardAddress) {
  SKIP_WITHOUT_VERBS();
  const msg_listener first(fabric, get_ephemeral_address());
  const weft::fabric default_provider(context.get_executor());
  EXPECT_THAT(
      get_listen_failure(asio::error::address_in_use, default_provider, {"0.0.0.0", first.local_address().port()}),
      ReportsCause("verbs", cause::address_in_use, "in use"));
}

TEST_F(SetupError, ReportsNonLocalAddress) {
  EXPECT_THAT(get_listen_failure(not_local, fabric, {"203.0.113.7", 0}),
              ReportsCause(get_test_provider(), cause::address_not_local, get_routes()[0].server));
}

TEST_F(SetupError, ReportsDescriptorExhaustion) {
  const auto fail = [&] {
    const descriptor_exhaustion exhaustion;
    const msg_listener object(fabric, get_ephemeral_address());
  };
  EXPECT_THAT(get_failure_diagnosis(asio::error::no_descriptors, fail).verdicts.at(0).findings,
              testing::ElementsAre(IsFinding(cause::descriptor_limit)));
}

TEST_F(SetupError, ReportsLoopbackOnVerbs) {
  SKIP_WITHOUT_VERBS();
  EXPECT_THAT(get_listen_failure(not_local, fabric, {"127.0.0.1", 0}),
              ReportsCause("verbs", cause::address_not_local, "not an RDMA port"));
  EXPECT_THAT(get_connect_failure(*this, asio::error::host_unreachable, {"127.0.0.1", 1}),
              AllOf(HasSubstr("not an RDMA port"), HasSubstr("192.168.1.17")));
  EXPECT_THAT(get_connect_failure(*this, asio::error::host_unreachable, {"10.8.0.2", 1}),
              HasSubstr("no route to 10.8.0.2"));
}

TEST_F(SetupError, ReportsMissingRouteOrDownPort) {
  SKIP_WITHOUT_NAMESPACES();
  const network_namespace local_host;
  const network_namespace remote_host;
  local_host.add_veth_link(remote_host, "wire", "10.9.0.1/24", "10.9.0.2/24");
  const auto namespace_scope = local_host.enter();
  fabric_loop sockets({.provider = "tcp"});
  const fabric_loop restricted_loop({.provider = "tcp", .interfaces = {"lo"}});
  EXPECT_THAT(get_listen_failure(not_local, restricted_loop.fabric, {"10.9.0.1", 0}),
              ReportsCause("", cause::filtered_out, "WEFT_INTERFACES"));
  EXPECT_THAT(get_connect_failure(sockets, asio::error::network_unreachable, {"10.8.0.2", 1}),
              HasSubstr("no route to 10.8.0.2"));
  EXPECT_THAT(get_listen_failure(asio::error::host_not_found, sockets.fabric, {"nowhere.invalid", 0}),
              ReportsCause("", cause::host_not_found, "nowhere.invalid"));
  local_host.run("ip link set wire down");
  EXPECT_THAT(get_connect_failure(sockets, asio::error::network_unreachable, {"10.9.0.2", 1}),
              AllOf(HasSubstr("wire is down"), Not(HasSubstr("no route"))));
}

const child_process_entry unprivileged_user("set-up-as-unprivileged-user", [](const child_process_entry::arguments&) {
  const rlimit memlock_limit{1 << 20, 1 << 20};
  fabric_loop test_loop;
  ASSERT_TRUE(!uses_verbs() || ::setrlimit(RLIMIT_MEMLOCK, &memlock_limit) == 0);
  drop_root_privileges();
  EXPECT_THAT(get_listen_failure(asio::error::access_denied, test_loop.fabric, {get_server_host(), 80}),
              ReportsCause(get_test_provider(), cause::no_permission, "port 80"));
  if (!uses_verbs()) return;
  const auto connection = test_loop.make_msg_pair();
  std::vector<char> memory(2 << 20);
  EXPECT_THAT(get_failure_diagnosis(asio::error::no_memory,
                                    [&] { const memory_region object(test_loop.fabric, asio::buffer(memory)); }),
              ReportsCause("", cause::memlock_limit, "of 1 MiB"));
});

TEST_F(SetupError, ReportsLimitsOfUnprivilegedUser) {
  if (uses_verbs()) {
    EXPECT_THAT(unprivileged_user.start().wait(), ExitsSuccessfully());
    return;
  }
  SKIP_WITHOUT_NAMESPACES();
  const network_namespace isolated_host;  // Containers often let anyone bind any port.
  const auto namespace_scope = isolated_host.enter();
  EXPECT_THAT(unprivileged_user.start().wait(), ExitsSuccessfully());
}

const child_process_entry listen_under_filter("listen-under-filter", [](const child_process_entry::arguments&) {
  ::setenv("FI_PROVIDER", "udp", 1);
  const diagnosis report = get_failure_diagnosis(error::no_provider, [&] {
    fabric_loop test_loop(fabric_options{});
    const msg_listener object(test_loop.fabric, test_loop.get_ephemeral_address());
  });
  child_process_entry::print_line(std::string(to_string(report.verdicts[0].findings[0].kind)) + ' ' + report.summary());
});

TEST_F(SetupError, ReportsAllProvidersFiltered) {
  const process_result result = listen_under_filter.start().wait();
  EXPECT_THAT(result, ExitsSuccessfully());
  EXPECT_THAT(result.out, AllOf(testing::StartsWith("filtered_out "), HasSubstr("FI_PROVIDER=\"udp\"")));
}

const child_process_entry without_address("set-up-without-address", [](const child_process_entry::arguments&) {
  ::setenv("FI_VERBS_IFACE", "spare0", 1);
  const fabric_loop verbs_loop;
  EXPECT_THAT(get_listen_failure(error::no_provider, verbs_loop.fabric, {"0.0.0.0", 0}),
              ReportsCause("verbs", cause::no_ip_address, "spare0"));
  EXPECT_THAT(get_fabric_failure(asio::error::no_such_device, {.interfaces = {"rxe9"}}),
              ReportsCause("", cause::no_ip_address, "spare0"));

  // With no provider named, weft falls back to tcp and logs a warning.
  std::string logged;
  fabric_loop default_provider({.log = [&](log_level, std::string_view text) { logged += text; }});
  EXPECT_EQ(default_provider.make_msg_pair().client.provider(), "tcp");
  EXPECT_THAT(logged, HasSubstr("(spare0) has no IP address"));
});

TEST_F(SetupError, ReportsRdmaPortWithoutAddress) {
  SKIP_WITHOUT_VERBS();
  const spare_device spare;
  EXPECT_THAT(without_address.start().wait(), ExitsSuccessfully());
}

// One binary, with or without RDMA.

class default_provider_loop : public fabric_loop {
 public:
  explicit default_provider_loop(bool allow_fallback = true)
      : fabric_loop({.allow_fallback = allow_fallback, .log = [this](log_level level, std::string_view text) {
                       if (level == log_level::warning) warnings.emplace_back(text);
                     }}) {}

  /// Returns a client that has sent one message to `listener`, which must be on this loop.
  msg_endpoint connect_and_exchange(msg_listener& listener, const std::string& host) {
    const auto accepted = listener.async_accept(as_pending);
    msg_endpoint client(fabric);
    wait_for_result(client.async_connect({host, listener.local_address().port()}, as_pending));
    msg_endpoint server = wait_for_result(accepted);
    EXPECT_EQ(send_and_receive(client, server, "hello"), "hello");
    EXPECT_EQ(server.provider(), client.provider());
    return client;
  }

  weft::fabric make_fabric(const std::string& name) { return weft::fabric(context.get_executor(), {.provider = name}); }

  std::vector<std::string> warnings;
};

TEST(BestProvider, IsSelectedByDefaultWithoutFallback) {
  if (!uses_verbs() && has_rdma_device()) GTEST_SKIP() << "the best provider here is not the one under test";
  default_provider_loop test_loop;
  msg_listener listener(test_loop.fabric, test_loop.get_ephemeral_address());
  const msg_endpoint client = test_loop.connect_and_exchange(listener, get_server_host());
  EXPECT_EQ(client.provider(), get_test_provider());
  EXPECT_EQ(test_loop.fabric.stats().traffic.fallbacks, 0U);
  EXPECT_THAT(test_loop.warnings, testing::IsEmpty());
}

TEST(BestProvider, OneListenerServesVerbsAndTcpOnOnePort) {
  SKIP_WITHOUT_VERBS();
  default_provider_loop test_loop;
  msg_listener listener(test_loop.fabric, {"0.0.0.0", 0});
  for (const char* name : {"verbs", "tcp"}) {
    const auto accepted = listener.async_accept(as_pending);
    msg_endpoint client(test_loop.make_fabric(name));
    test_loop.wait_for_result(client.async_connect({get_server_host(), listener.local_address().port()}, as_pending));
    EXPECT_EQ(test_loop.wait_for_result(accepted).provider(), name);
  }
}

TEST(BestProvider, ListenerDoesNotSharePortWithAnotherServer) {
  SKIP_WITHOUT_VERBS();
  default_provider_loop test_loop;
  const msg_listener first(test_loop.make_fabric("tcp"), test_loop.get_ephemeral_address());
  EXPECT_THAT(get_listen_failure(asio::error::address_in_use, test_loop.fabric, first.local_address()),
              ReportsCause("tcp", cause::address_in_use, "in use"));
  EXPECT_NO_THROW(msg_listener(test_loop.make_fabric("verbs"), first.local_address()));
}

TEST(BestProvider, FallbackAppearsInProviderLogAndStats) {
  SKIP_WITHOUT_VERBS();
  default_provider_loop test_loop;
  msg_listener listener(test_loop.make_fabric("tcp"), {"0.0.0.0", 0});
  for (const std::string& host : {get_server_host(), std::string("127.0.0.1")}) {
    const msg_endpoint client = test_loop.connect_and_exchange(listener, host);
    EXPECT_EQ(client.provider(), "tcp");
    EXPECT_EQ(client.stats().fallbacks, 1U);
  }
  EXPECT_EQ(test_loop.fabric.stats().traffic.fallbacks, 2U);
  EXPECT_THAT(test_loop.warnings,
              testing::ElementsAre(AllOf(HasSubstr("fell back to provider tcp"), HasSubstr("refused")),
                                   AllOf(HasSubstr("fell back to provider tcp"), HasSubstr("not an RDMA port"))));
}

TEST(BestProvider, ChannelFallsBack) {
  SKIP_WITHOUT_VERBS();
  default_provider_loop test_loop;
  channel_listener listener(test_loop.make_fabric("tcp"), test_loop.get_ephemeral_address());
  channel client(test_loop.fabric);
  channel server = test_loop.connect(client, listener);
  EXPECT_EQ(test_loop.send_and_receive(client, server, "hello"), "hello");
  EXPECT_EQ(client.provider(), "tcp");
  EXPECT_EQ(client.stats().fallbacks, 1U);
  EXPECT_THAT(test_loop.warnings, testing::ElementsAre(HasSubstr("fell back to provider tcp")));
}

TEST(BestProvider, FallbackCanBeDisabled) {
  SKIP_WITHOUT_VERBS();
  default_provider_loop test_loop(false);
  const msg_listener listener(test_loop.make_fabric("tcp"), test_loop.get_ephemeral_address());
  EXPECT_THAT(get_connect_failure(test_loop, asio::error::connection_refused, listener.local_address()),
              HasSubstr("allow_fallback"));
  EXPECT_EQ(listener.stats().requests, 0U);
  EXPECT_EQ(test_loop.fabric.stats().traffic.fallbacks, 0U);
}

TEST(BestProvider, RejectionDoesNotTriggerFallback) {
  SKIP_WITHOUT_VERBS();
  default_provider_loop test_loop;
  msg_listener listener(test_loop.fabric, test_loop.get_ephemeral_address());
  msg_endpoint client(test_loop.fabric);
  const auto connected = client.async_connect(listener.local_address(), as_pending);
  test_loop.wait_for_result(listener.async_next_request(as_pending)).reject();
  EXPECT_THAT(test_loop.wait(connected), Is(asio::error::connection_refused));
  EXPECT_EQ(listener.stats().requests, 1U);
}

const child_process_entry tcp_server("serve-tcp", [](const child_process_entry::arguments&) {
  fabric_loop test_loop({.provider = "tcp"});
  msg_listener listener(test_loop.fabric, {"192.168.9.18", 0});
  child_process_entry::print_line(listener.local_address().to_string());
  const msg_endpoint peer = test_loop.wait_for_result(listener.async_accept(as_pending));
  test_loop.run_until([] { return false; });
});

// The verbs connect timeout is 100 s, which exceeds the test's timeout.
const child_process_entry rdma_client("fall-back-after-timeout", [](const child_process_entry::arguments& arguments) {
  default_provider_loop test_loop;
  msg_endpoint client(test_loop.fabric);
  test_loop.wait_for_result(client.async_connect(address::parse(arguments[0]), as_pending));
  EXPECT_EQ(client.provider(), "tcp");
  test_loop.run_until([&] { return !test_loop.warnings.empty(); });
  EXPECT_THAT(test_loop.warnings, testing::ElementsAre(HasSubstr("no response within 3 s")));
});

TEST(BestProvider, FallsBackInBoundedTimeIfServerIgnoresRdma) {
  SKIP_WITHOUT_VERBS();
  const network_namespace remote_host;
  const spare_device spare;
  run_shell("ip address add 192.168.9.17/24 dev spare0");
  remote_host.move_interface("spare1");
  remote_host.run("ip address add 192.168.9.18/24 dev spare1; ip link set spare1 up");
  process server = [&] {
    const auto namespace_scope = remote_host.enter();
    return tcp_server.start();
  }();
  EXPECT_THAT(rdma_client.start({server.read_line()}).wait(), ExitsSuccessfully());
}

const child_process_entry from_environment("defaults-from-environment", [](const child_process_entry::arguments&) {
  ::setenv("WEFT_PROVIDER", " TCP ", 1);
  ::setenv("WEFT_INTERFACES", "127.0.0.2, 127.0.0.5", 1);
  const fabric_loop defaulted(fabric_options{});
  EXPECT_THAT(msg_listener(defaulted.fabric, {"127.0.0.5", 0}).providers(), testing::ElementsAre("tcp"));
  EXPECT_THAT(get_listen_failure(not_local, defaulted.fabric, {"127.0.0.1", 0}),
              ReportsCause("", cause::filtered_out, "WEFT_INTERFACES"));

  ::setenv("WEFT_PROVIDER", "vrebs", 1);
  EXPECT_THAT(get_fabric_failure(error::no_provider, {}), ReportsCause("vrebs", cause::unknown_provider, "verbs"));
  fabric_loop overridden({.provider = get_test_provider(), .interfaces = {get_server_host()}});
  EXPECT_EQ(overridden.make_msg_pair().client.provider(), get_test_provider());
});

TEST(BestProvider, EnvironmentSuppliesDefaultsAndOptionsOverrideThem) {
  EXPECT_THAT(from_environment.start().wait(), ExitsSuccessfully());
}

}  // namespace
}  // namespace weft::test
