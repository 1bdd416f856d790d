// Behaviour that is specific to efa, cxi or opx. An emulation is selected at startup, so each test is a child process.

#include <rdma/fabric.h>

#include <cstdlib>
#include <filesystem>
#include <format>

#include "ofi/job_key.hpp"
#include "ofi/traits.hpp"
#include "stress/strict_nic/strict_nic.hpp"
#include "support/channels.hpp"
#include "support/tools.hpp"

namespace weft::test {
namespace {

class EmulatedProvider : public testing::Test {
 protected:
  void SetUp() override {
    if (uses_verbs()) GTEST_SKIP() << "the emulations run on tcp";
  }

  static void expect_success_on(const std::string& provider, const child_process_entry& entry) {
    auto command = entry.make_command({});
    // The emulations run on ofi_rxm, whose variables weft does not set for these provider names.
    command.insert(command.begin(), {"env", "--unset=FI_MR_CACHE_MAX_COUNT", "--unset=WEFT_TEST_SHARED_MEMORY",
                                     "WEFT_NIC_EMULATED_PROVIDER=" + provider, "WEFT_TEST_RDM_RAILS=" + provider,
                                     "FI_OFI_RXM_CM_PROGRESS_INTERVAL=0", "FI_AV_REMOVE_CLEANUP=1"});
    const process_result result = process(command).wait();
    EXPECT_EQ(result.status, 0) << provider << ": " << result;
  }
};

constexpr rdm_options without_introductions{.introductions = false};

void expect_echo(channel_loop& client_loop, const address& server) {
  channel client(client_loop.fabric);
  client_loop.connect_to_echo_server(client, server);
  EXPECT_TRUE(client_loop.is_echoed(client, "hello"));
}

const child_process_entry successive_clients("successive-clients", [](const child_process_entry::arguments&) {
  const temporary_directory directory;
  ::setenv("WEFT_NIC_CONTEXT_DIRECTORY", directory.path("").c_str(), 1);
  process server = echo_server.start({get_server_host()});
  const address server_address = address::parse(server.read_line());
  channel_loop existing_loop;
  channel existing_client(existing_loop.fabric);
  existing_loop.connect_to_echo_server(existing_client, server_address);
  constexpr int client_count = 14;
  for (int index = 0; index < client_count; ++index) {
    channel_loop client_loop;
    expect_echo(client_loop, server_address);
  }
  EXPECT_TRUE(existing_loop.is_echoed(existing_client, "unaffected"));
  EXPECT_LT(std::ranges::distance(std::filesystem::directory_iterator(directory.path(""))), client_count)
      << "the server should close its idle endpoints";
});

TEST_F(EmulatedProvider, OpxServesClientsThatReuseAnAddress) { expect_success_on("opx", successive_clients); }

const child_process_entry successive_servers("successive-servers", [](const child_process_entry::arguments&) {
  const temporary_directory directory;
  ::setenv("WEFT_NIC_CONTEXT_DIRECTORY", directory.path("").c_str(), 1);
  channel_loop client_loop;
  for (int index = 0; index < 3; ++index) {
    process server = echo_server.start({get_server_host()});
    expect_echo(client_loop, address::parse(server.read_line()));
    server.kill();
  }
});

TEST_F(EmulatedProvider, OpxConnectsToRestartedServer) { expect_success_on("opx", successive_servers); }

const child_process_entry interrupted_get("interrupted-get", [](const child_process_entry::arguments&) {
  process server = echo_server.start({get_server_host()});
  channel_loop client_loop;
  channel client(client_loop.fabric);
  const ticket source = client_loop.connect_to_echo_server(client, address::parse(server.read_line()));
  std::string buffer(large_message_size, '\0');
  client_loop.wait_for_result(client.async_get(asio::buffer(buffer), source, 0, as_pending));
  server.suspend();
  const auto pending_get = client.async_get(asio::buffer(buffer), source, 0, as_pending);
  server.kill();
  EXPECT_THAT(client_loop.wait(pending_get), Is(asio::error::connection_reset));
  client.close();
  client_loop.run_to_completion();
  EXPECT_EQ(strict_nic::get_blocking_close_count(), 0U);
});

TEST_F(EmulatedProvider, InterruptedTransferDoesNotBlockInClose) {
  for (const char* provider : {"opx", "cxi"}) expect_success_on(provider, interrupted_get);
}

const child_process_entry opx_job_keys("opx-job-keys", [](const child_process_entry::arguments&) {
  const auto get_fingerprint = [](const std::string& key) {
    return detail::ofi::job_key(key, "opx").get_fingerprint();
  };
  for (const char* name : {"FI_OPX_UUID", "SLURM_JOB_ID", "I_MPI_HYDRA_UUID"}) ::unsetenv(name);
  const std::uint32_t default_fingerprint = get_fingerprint("");
  ::setenv("SLURM_JOB_ID", "1234", 1);
  EXPECT_EQ(get_fingerprint("") != default_fingerprint, fi_version() >= FI_VERSION(1, 18));
  const std::string uuid = "01234567-89ab-cdef-0123-456789abcdef";
  ::setenv("FI_OPX_UUID", uuid.c_str(), 1);
  EXPECT_EQ(get_fingerprint(""), default_fingerprint) << "opx ignores a key with dashes";

  for (const bool is_exported : {true, false}) {
    if (!is_exported) ::unsetenv("FI_OPX_UUID");
    fabric_loop keyed_loop({.provider = "opx", .job_key = uuid});
    const rdm_endpoint endpoint(keyed_loop.fabric, without_introductions);
    EXPECT_STREQ(std::getenv("FI_OPX_UUID"), "0123456789abcdef0123456789abcdef");
  }
});

TEST_F(EmulatedProvider, OpxReceivesJobKeyInItsFormat) { expect_success_on("opx", opx_job_keys); }

const child_process_entry opx_stale_keys("opx-stale-keys", [](const child_process_entry::arguments&) {
  channel_loop test_loop;
  std::string memory = "old";
  std::string bytes = "new";
  auto [client, server] = test_loop.make_channel_pair();
  grant channel_grant = server.expose(asio::buffer(memory), remote_access::read_write);
  const ticket stale = channel_grant.ticket();
  test_loop.wait_for_result(channel_grant.async_revoke(as_pending));
  for (const ticket& target : {stale, ticket::from_raw(stale.raw().address, stale.raw().key, memory.size())}) {
    EXPECT_THAT(test_loop.wait(client.async_get(asio::buffer(bytes), target, 0, as_pending)),
                Is(asio::error::access_denied));
    EXPECT_THAT(test_loop.wait(client.async_put(asio::buffer(bytes), target, 0, as_pending)),
                Is(asio::error::access_denied));
  }

  rdm_endpoint target(test_loop.fabric, without_introductions);
  rdm_endpoint initiator(test_loop.fabric, without_introductions);
  const peer target_peer = initiator.add_peer(target.local_address());
  grant plain_grant = target.expose(asio::buffer(memory), remote_access::read);
  const ticket source = plain_grant.ticket();
  test_loop.wait_for_result(initiator.async_get(asio::buffer(bytes), target_peer, source, 0, as_pending));
  EXPECT_EQ(bytes, "old");
  test_loop.wait_for_result(plain_grant.async_revoke(as_pending));
  const auto stale_get = initiator.async_get(asio::buffer(bytes), target_peer, source, 0, as_pending);
  EXPECT_FALSE(target.is_open());
  EXPECT_THAT(target.error_text(), testing::HasSubstr("cannot refuse its key"));
  initiator.close();
  EXPECT_NE(test_loop.wait(stale_get), success);
});

TEST_F(EmulatedProvider, OpxTargetNeverReceivesStaleKey) { expect_success_on("opx", opx_stale_keys); }

const child_process_entry cxi_access("cxi-access", [](const child_process_entry::arguments&) {
  fabric_loop test_loop;
  EXPECT_EQ(std::getenv("FI_MR_CACHE_MAX_COUNT"), nullptr) << "without its cache, cxi maps each posted buffer";
  EXPECT_TRUE(detail::ofi::get_known_traits("cxi").pins_memory());
  std::string memory = "...";
  rdm_endpoint target(test_loop.fabric, without_introductions);
  EXPECT_TRUE(target.limits().enforces_access);
  const auto try_put = [&](const raw_ticket& raw, std::size_t offset) {
    rdm_endpoint initiator(test_loop.fabric, without_introductions);
    test_loop.wait(initiator.async_put(asio::buffer("x", 1), initiator.add_peer(target.local_address()),
                                       ticket::from_raw(raw.address, raw.key, memory.size()), offset, as_pending));
  };
  const grant read_only = target.expose(asio::buffer(memory), remote_access::read);
  try_put(read_only.ticket().raw(), 0);
  grant writable = target.expose(asio::buffer(memory), remote_access::write);
  const raw_ticket raw = writable.ticket().raw();
  try_put(raw, 1);
  test_loop.wait_for_result(writable.async_revoke(as_pending));
  try_put(raw, 2);
  EXPECT_EQ(memory, ".x.");
});

TEST_F(EmulatedProvider, CxiEnforcesAccessWithItsCacheEnabled) { expect_success_on("cxi", cxi_access); }

const child_process_entry cxi_tags("cxi-tags", [](const child_process_entry::arguments&) {
  constexpr std::uint64_t max_tag = (std::uint64_t{1} << 48U) - 1;
  fabric_loop test_loop;
  rdm_endpoint sender(test_loop.fabric, without_introductions);
  rdm_endpoint receiver(test_loop.fabric, without_introductions);
  const peer destination = sender.add_peer(receiver.local_address());
  std::string buffer(8, '\0');
  const auto received = receiver.async_receive_from(asio::buffer(buffer), match::any(), as_pending);
  test_loop.wait_for_result(sender.async_send_to(asio::buffer("x", 1), destination, max_tag, as_pending));
  EXPECT_EQ(test_loop.wait_for_result(received).tag, max_tag);

  EXPECT_THAT(test_loop.wait(sender.async_send_to(asio::buffer("x", 1), destination, max_tag + 1, as_pending)),
              Is(asio::error::invalid_argument));
  EXPECT_THAT(test_loop.wait(receiver.async_receive_from(asio::buffer(buffer), match::tag(max_tag + 1), as_pending)),
              Is(asio::error::invalid_argument));
  for (rdm_endpoint* endpoint : {&sender, &receiver})
    EXPECT_THAT(endpoint->error_text(), testing::HasSubstr("tag 0x1000000000000 exceeds the 48 bits"));
});

TEST_F(EmulatedProvider, CxiMatchesAnyTagAndRejectsWideTags) { expect_success_on("cxi", cxi_tags); }

const child_process_entry efa_local_peers("efa-local-peers", [](const child_process_entry::arguments&) {
  fabric_loop test_loop;
  rdm_endpoint endpoint(test_loop.fabric, without_introductions);
  // An emulated address begins with its port. Nothing is sent to these.
  const std::string host_digits = endpoint.local_address().to_string().substr(std::string_view("fi_efa://0000").size());
  for (int index = 0; index < 300; ++index)
    std::ignore = endpoint.add_peer(address::parse(std::format("fi_efa://{:04x}{}", index, host_digits)));
  EXPECT_EQ(endpoint.error_text(), "");
});

TEST_F(EmulatedProvider, EfaAcceptsMoreThan256LocalPeers) {
  if (fi_version() < FI_VERSION(1, 18)) GTEST_SKIP() << "the emulation of efa needs libfabric 1.18";
  expect_success_on("efa", efa_local_peers);
}

}  // namespace
}  // namespace weft::test
