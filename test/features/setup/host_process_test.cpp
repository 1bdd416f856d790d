// weft's effects on its host process. The tests of weft-mpi-client check the same beside a real MPI.

#include <linux/filter.h>
#include <sys/socket.h>

#include <csignal>
#include <cstdlib>

#include "ofi/library.hpp"
#include "support/child_process_entry.hpp"
#include "support/fixture.hpp"

namespace weft::test {
namespace {

using testing::HasSubstr;

std::vector<void (*)(int)> get_signal_handlers() {
  std::vector<void (*)(int)> handlers;
  for (int number = 1; number < SIGRTMIN; ++number) {
    struct sigaction action{};
    ::sigaction(number, nullptr, &action);
    handlers.push_back(action.sa_handler);
  }
  return handlers;
}

const child_process_entry embedded_fabric("embedded-fabric", [](const child_process_entry::arguments& arguments) {
  const auto initial_handlers = get_signal_handlers();
  fabric_loop local_loop({.provider = get_test_provider(), .set_environment = arguments.at(0) == "set"});
  auto [client, server] = local_loop.make_msg_pair();
  local_loop.send_and_receive(client, server, "hello");
  server.close();
  client.close();
  EXPECT_THAT(local_loop.wait(client.async_connect(fabric_loop::reserve_address(), as_pending)),
              Is(asio::error::connection_refused));
  EXPECT_EQ(get_signal_handlers(), initial_handlers);
  const char* cache = std::getenv("FI_MR_CACHE_MAX_COUNT");
  child_process_entry::print_line(cache != nullptr ? cache : "unset");
});

std::string get_cache_setting(const std::string& environment, const std::string& mode) {
  auto command = embedded_fabric.make_command({mode});
  command.insert(command.begin(), {"env", environment});
  const process_result result = process(command).wait();
  EXPECT_EQ(result.status, 0) << result;
  return result.out + result.err;
}

TEST(HostProcess, PrintsNothingKeepsSignalHandlersAndDisablesMrCacheOnlyForVerbs) {
  EXPECT_EQ(get_cache_setting("--unset=FI_MR_CACHE_MAX_COUNT", "set"), uses_verbs() ? "0\n" : "unset\n");
}

TEST(HostProcess, PreservesUserSetting) { EXPECT_EQ(get_cache_setting("FI_MR_CACHE_MAX_COUNT=7", "set"), "7\n"); }

TEST(HostProcess, PreservesEnvironmentOnRequest) {
  EXPECT_EQ(get_cache_setting("--unset=FI_MR_CACHE_MAX_COUNT", "leave"), "unset\n");
}

constexpr std::array defaulted_variables{"FI_MR_CACHE_MAX_COUNT",           "FI_OFI_RXM_USE_SRX",
                                         "FI_TCP_STAGING_SBUF_SIZE",        "FI_TCP_MAX_RX_SIZE",
                                         "FI_OFI_RXM_CM_PROGRESS_INTERVAL", "FI_AV_REMOVE_CLEANUP"};

const child_process_entry provider_defaults("defaults-for", [](const child_process_entry::arguments& arguments) {
  for (const char* name : defaulted_variables) ::unsetenv(name);
  const fabric_loop local_loop({.provider = arguments.at(0)});
  std::string found;
  for (const char* name : defaulted_variables) {
    if (std::getenv(name) != nullptr) found += name + std::string(" ");
  }
  child_process_entry::print_line(found);
});

TEST(HostProcess, SetsOnlyVariablesOfItsProvider) {
  EXPECT_EQ(provider_defaults.start({"tcp"}).read_line(),
            "FI_TCP_STAGING_SBUF_SIZE FI_TCP_MAX_RX_SIZE FI_OFI_RXM_CM_PROGRESS_INTERVAL FI_AV_REMOVE_CLEANUP ");
  if (!uses_verbs()) return;
  EXPECT_EQ(provider_defaults.start({"verbs"}).read_line(),
            "FI_MR_CACHE_MAX_COUNT FI_OFI_RXM_USE_SRX FI_OFI_RXM_CM_PROGRESS_INTERVAL FI_AV_REMOVE_CLEANUP ");
}

/// Initialises libfabric as `MPI_Init` does where MPI runs on libfabric.
void start_libfabric_without_defaults() {
  for (const char* name : defaulted_variables) ::unsetenv(name);
  fi_info* found = nullptr;
  ASSERT_EQ(fi_getinfo(detail::ofi::api_version, nullptr, nullptr, 0, nullptr, &found), 0);
  fi_freeinfo(found);
}

const child_process_entry second_on_verbs("second-on-verbs", [](const child_process_entry::arguments& /*given*/) {
  start_libfabric_without_defaults();
  fabric_loop local_loop({.provider = "verbs", .set_environment = false});
  const rdm_endpoint endpoint(local_loop.fabric, fabric_loop::get_ephemeral_address(), {.introductions = false});
  EXPECT_TRUE(endpoint.limits().enforces_access);
  EXPECT_THAT(process({"rdma", "resource", "show", "srq"}).wait().out, HasSubstr("pid " + std::to_string(::getpid())));
});

TEST(HostProcess, RxmBypassesMrCacheAndSharesReceivesWithoutDefaults) {
  if (!uses_verbs()) GTEST_SKIP() << "only verbs has an MR cache and shared receive queues";
  expect_success(second_on_verbs);
}

const child_process_entry hooked_verbs("hooked-verbs", [](const child_process_entry::arguments& /*given*/) {
  ::setenv("FI_HOOK", "noop", 1);
  start_libfabric_without_defaults();
  fabric_loop local_loop({.provider = "verbs", .set_environment = false});
  const rdm_endpoint endpoint(local_loop.fabric, fabric_loop::get_ephemeral_address(), {.introductions = false});
  EXPECT_TRUE(endpoint.limits().enforces_access);
});

TEST(HostProcess, BypassesMrCacheBeneathHook) {
  if (!uses_verbs()) GTEST_SKIP() << "only verbs has an MR cache";
  expect_success(hooked_verbs);
}

int find_socket(const address& local) {
  for (int socket = 0; socket < 1024; ++socket) {
    asio::ip::tcp::endpoint name;
    auto size = static_cast<socklen_t>(name.capacity());
    if (::getsockname(socket, name.data(), &size) == 0 && name.port() == local.port()) return socket;
  }
  throw std::runtime_error("the provider has no socket at " + local.to_string());
}

const child_process_entry second_on_tcp("second-on-tcp", [](const child_process_entry::arguments& arguments) {
  start_libfabric_without_defaults();
  fabric_loop local_loop({.provider = "tcp"});
  auto [client, server] = local_loop.make_msg_pair();
  const int min_size = 1;
  ASSERT_EQ(::setsockopt(find_socket(client.local_address()), SOL_SOCKET, SO_SNDBUF, &min_size, sizeof min_size), 0);
  // While the server drops all packets, nothing is acknowledged, so the client's socket fills.
  const int server_socket = find_socket(server.local_address());
  sock_filter drop_all = BPF_STMT(BPF_RET | BPF_K, 0);
  const sock_fprog filter{1, &drop_all};
  ASSERT_EQ(::setsockopt(server_socket, SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof filter), 0);

  constexpr std::size_t send_count = 2000;
  const std::string message = make_pattern(48);
  std::size_t completed_count = 0;
  for (std::size_t index = 0; index < send_count; ++index)
    client.async_send(asio::buffer(message),
                      [&](error_code error, std::size_t) { completed_count += error ? 0U : 1U; });
  for (int pass = 0; pass < 200; ++pass) local_loop.context.poll_one();
  if (arguments.at(0) == "close") {
    client.close();
  } else {
    client.async_shutdown(asio::detached);
  }
  ASSERT_EQ(::setsockopt(server_socket, SOL_SOCKET, SO_DETACH_FILTER, &min_size, sizeof min_size), 0);

  std::size_t received_count = 0;
  std::string buffer(message.size(), '\0');
  for (bool is_open = true; is_open;) {
    std::optional<error_code> result;
    server.async_receive(asio::buffer(buffer), [&](error_code error, std::size_t) { result = error; });
    local_loop.run_until([&] { return result.has_value(); });
    is_open = !*result;
    if (is_open && buffer == message) ++received_count;
  }
  EXPECT_GT(completed_count, 0U);
  EXPECT_EQ(completed_count == send_count, arguments.at(0) == "shutdown");
  EXPECT_GE(received_count, completed_count);
});

TEST(HostProcess, CompletedSendsArriveIfHostLeftStagingBufferEnabled) {
  if (uses_verbs()) GTEST_SKIP() << "only tcp has a staging buffer";
  for (const char* scenario : {"close", "shutdown"}) expect_success(second_on_tcp, {scenario});
}

const child_process_entry hooked_tcp("hooked-tcp", [](const child_process_entry::arguments& arguments) {
  ::setenv("FI_HOOK", "noop", 1);
  ::unsetenv("FI_TCP_STAGING_SBUF_SIZE");
  const bool is_staging_enabled = arguments.at(0) == "enabled";
  if (is_staging_enabled) start_libfabric_without_defaults();
  fabric_loop local_loop({.provider = "tcp"});
  msg_listener listener(local_loop.fabric, fabric_loop::get_ephemeral_address());
  msg_endpoint client(local_loop.fabric);
  const auto pending_accept = listener.async_accept(as_pending);
  EXPECT_THAT(local_loop.wait(client.async_connect(listener.local_address(), as_pending)),
              Is(is_staging_enabled ? error_code(asio::error::operation_not_supported) : error_code()));
  EXPECT_EQ(client.error_text().contains("with FI_HOOK; export FI_TCP_STAGING_SBUF_SIZE=0"), is_staging_enabled)
      << client.error_text();
});

TEST(HostProcess, HookedEndpointConnectsOnlyIfStagingBufferIsDisabled) {
  if (uses_verbs()) GTEST_SKIP() << "only tcp has a staging buffer";
  for (const char* staging : {"enabled", "disabled"}) expect_success(hooked_tcp, {staging});
}

}  // namespace
}  // namespace weft::test
