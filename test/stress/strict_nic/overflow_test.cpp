// Sends to an `rdm_endpoint` that is not running its event loop, and so posts no receives.

#include <sys/socket.h>

#include <filesystem>

#include "features/rdm_endpoint/phases.hpp"
#include "ofi/socket_address.hpp"
#include "stress/strict_nic/violation_collector.hpp"
#include "support/credentials.hpp"

namespace weft::test {
namespace {

/// Returns the number of registrations with remote rights.
std::size_t run_phases_on_nic(const tls_options& tls) {
  strict_nic::emulate_nic();
  const violation_collector violations;
  const std::size_t initial_count = strict_nic::get_remote_registration_count();
  run_phases({.provider = "tcp", .shared_memory = false, .tls = tls});
  return strict_nic::get_remote_registration_count() - initial_count;
}

TEST(NicOverflow, PhasesInBothDirectionsEndWithoutReceivesAndKeepOrder) { EXPECT_GT(run_phases_on_nic({}), 0U); }

TEST(NicOverflow, EncryptedPhasesEndWithoutReceivesOrRemoteRights) {
  const test_credentials credentials;
  EXPECT_EQ(run_phases_on_nic(credentials.make_key()), 0U);
}

/// Shuts down both ends of each connection that would use TCP on hardware, and returns the number of sockets.
std::size_t shut_down_tcp_connections() {
  const auto connections = strict_nic::get_connections();
  std::vector<int> descriptors;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int descriptor = std::stoi(entry.path().filename());
    const auto local = detail::ofi::get_socket_address(descriptor, ::getsockname);
    const auto remote = detail::ofi::get_socket_address(descriptor, ::getpeername);
    const auto is_tcp_end = [&](const strict_nic::connection& end) {
      return !end.counts_receives && end.local == local->to_location().to_string() &&
             end.remote == remote->to_location().to_string();
    };
    if (local && remote && std::ranges::any_of(connections, is_tcp_end)) descriptors.push_back(descriptor);
  }
  for (const int descriptor : descriptors) ::shutdown(descriptor, SHUT_RDWR);
  return descriptors.size();
}

// Otherwise every later phase would wait for the peer's.
TEST(NicOverflow, LossOfOnlyTheOverflowConnectionReplacesBothConnections) {
  strict_nic::emulate_nic();
  const test_credentials credentials;
  rdm_loop loop(fabric_options{.provider = "tcp", .shared_memory = false, .tls = credentials.make_key()});
  rdm_endpoint sender = loop.open();
  rdm_endpoint receiver = loop.open();
  const peer destination = sender.add_peer(receiver.local_address());
  for (const char* text : {"first", "second"}) {
    loop.send(sender, destination, text);
    EXPECT_EQ(loop.receive(receiver).text, text);
    loop.wait_for_result(sender.async_flush(destination, as_pending));
    // Both sides may have dialled. One rail and its overflow connection remain.
    loop.run_until([] { return strict_nic::get_connections().size() == 4; });
    const auto old_connections = strict_nic::get_connections();
    ASSERT_EQ(shut_down_tcp_connections(), 2U);
    const auto is_old_end = [&](const strict_nic::connection& end) {
      return std::ranges::any_of(old_connections, [&](const strict_nic::connection& old_end) {
        return old_end.local == end.local && old_end.remote == end.remote;
      });
    };
    loop.run_until([&] { return std::ranges::none_of(strict_nic::get_connections(), is_old_end); });
  }
}

}  // namespace
}  // namespace weft::test
