// Puts, gets, atomics and grants, between two weft endpoints and with a peer written against libfabric alone.

#include <rdma/fi_rma.h>

#include <array>
#include <cstring>
#include <limits>
#include <map>
#include <regex>
#include <set>

#include "engine/engine.hpp"
#include "features/memory/ports.hpp"
#include "support/child_process_entry.hpp"
#include "support/raw_peer.hpp"
#include "transport/packet_pool.hpp"

namespace weft::test {
namespace {

using asio::error::access_denied;
using testing::HasSubstr;

constexpr std::uint64_t max_uint64 = std::numeric_limits<std::uint64_t>::max();

bool is_filled_with(const std::string& memory, char filler) { return memory == std::string(memory.size(), filler); }

/// The error of an access that the target denies. tcp only closes the connection.
error_code get_denial_error() { return uses_verbs() ? error_code(access_denied) : asio::error::eof; }

class RemoteAccess : public PortTest {
 protected:
  ticket expose(std::size_t size, remote_access rights = remote_access::read_write) {
    memory.assign(size, '.');
    exposed = server.expose(asio::buffer(memory), rights);
    return ticket::parse(exposed.ticket().to_string());
  }

  /// Calls `end_grant` while a put is in flight, and expects no further write.
  void expect_no_write_after(const std::function<void()>& end_grant) {
    const std::string data(uses_verbs() ? 4 << 20 : 32 << 20, 'x');
    const auto put = client.async_put(asio::buffer(data), expose(data.size()), 0, as_pending);
    run_until([&] { return memory.front() == 'x'; });
    end_grant();
    ASSERT_EQ(memory.back(), '.') << "the put completed before the grant ended";
    std::memset(memory.data(), '.', memory.size());
    EXPECT_FALSE(server.is_open());
    EXPECT_NE(wait(put), success);
    run_for(20ms);
    EXPECT_TRUE(is_filled_with(memory, '.'));
  }

  std::string memory;
  grant exposed;
};

TEST_P(RemoteAccess, PutsAndGetsOfEverySizeTouchOnlyTheirRange) {
  const ticket target = expose(1'500'000);
  std::size_t total = 0;
  for (const std::size_t size : {0U, 1U, 256U, 257U, 1025U, 8193U, 65536U, 65537U, 1'400'001U}) {
    const std::string data = make_long_pattern(size);
    EXPECT_EQ(wait_for_result(client.async_put(asio::buffer(data), target, 3, as_pending)), size);
    std::string read_data(size + 4, '\0');
    EXPECT_EQ(wait_for_result(client.async_get(asio::buffer(read_data), target, 0, as_pending)), size + 4);
    EXPECT_TRUE(read_data == "..." + data + ".") << size;
    EXPECT_TRUE(memory.starts_with(read_data)) << size;
    total += size;
  }
  EXPECT_EQ(client.stats().bytes_put, total);
  EXPECT_EQ(client.stats().bytes_got, total + 9 * 4);
}

TEST_P(RemoteAccess, SequencesBeyondTheIovLimitAreSplit) {
  const ticket target = expose(600'000);
  for (const std::size_t segment_size : {7U, 3000U, 70'000U}) {
    std::string data =
        make_pattern(std::min(segment_size * 300, memory.size()), static_cast<std::uint32_t>(segment_size));
    std::string read_data(data.size(), '\0');
    EXPECT_EQ(wait_for_result(client.async_put(split_into_segments(data, segment_size), target, 0, as_pending)),
              data.size());
    EXPECT_EQ(
        wait_for_result(client.async_get(split_into_segments(read_data, segment_size + 1), target, 0, as_pending)),
        data.size());
    EXPECT_TRUE(memory.starts_with(data)) << segment_size;
    EXPECT_TRUE(read_data == data) << segment_size;
  }
}

TEST_P(RemoteAccess, TransfersBeyondTheLargestMessageAreSplit) {
  std::string data = make_long_pattern((8 << 20) + 4097);  // Soft-RoCE's maximum is 8 MiB.
  const memory_region region(fabric, asio::buffer(data));
  const ticket target = expose(data.size());
  EXPECT_EQ(wait_for_result(client.async_put(region.buffer(), target, 0, as_pending)), data.size());
  EXPECT_TRUE(memory == data);
  data.assign(data.size(), '\0');
  EXPECT_EQ(wait_for_result(client.async_get(region.buffer(), target, 0, as_pending)), data.size());
  EXPECT_TRUE(memory == data);
  EXPECT_EQ(client.stats().bytes_copied + client.stats().registrations, 0U);
}

TEST_P(RemoteAccess, AccessesBeyondQueueDepthAreQueued) {
  constexpr std::size_t size = 2000;
  const std::string data = make_pattern(200 * size);
  const ticket target = expose(data.size());
  std::vector<pending<error_code, std::size_t>> puts;
  for (std::size_t offset = 0; offset < data.size(); offset += size) {
    puts.push_back(client.async_put(asio::buffer(&data[offset], size), target.slice(offset, size), 0, as_pending));
  }
  puts.back().cancel(asio::cancellation_type::total);
  EXPECT_THAT(wait(puts.back()), Is(asio::error::operation_aborted));
  puts.pop_back();
  for (const auto& put : puts) EXPECT_EQ(wait_for_result(put), size);
  EXPECT_TRUE(memory == data.substr(0, data.size() - size) + std::string(size, '.'));
}

TEST_P(RemoteAccess, MessageAfterPutFollowsWrittenData) {
  const ticket target = expose(300'000);
  for (std::uint32_t round = 0; round < 5; ++round) {
    const std::string data = make_pattern(memory.size(), round);
    std::optional<bool> is_written;
    server.async_receive(asio::mutable_buffer(),
                         [&](error_code ec, std::size_t) { is_written = !ec && memory == data; });
    client.async_put(asio::buffer(data), target, 0,
                     [&](error_code, std::size_t) { client.async_send(asio::const_buffer(), asio::detached); });
    run_until([&] { return is_written.has_value(); });
    EXPECT_TRUE(*is_written);
  }
}

TEST_P(RemoteAccess, TicketDescribesItsGrant) {
  const ticket full_ticket = expose(100, remote_access::read);
  EXPECT_EQ(full_ticket, exposed.ticket());
  EXPECT_EQ(full_ticket.size(), 100U);
  EXPECT_EQ(full_ticket.rights(), remote_access::read);
  EXPECT_EQ(full_ticket.owner().host(), port_route.server);
  EXPECT_EQ(full_ticket.slice(10, 20).slice(1, 2).raw().address, full_ticket.raw().address + 11);
  EXPECT_THAT([&] { std::ignore = full_ticket.slice(90, 11); },
              throws_setup_error(asio::error::invalid_argument, HasSubstr("does not fit")));
}

TEST_P(RemoteAccess, BoundsRightsAndAlignmentFailBeforeAnythingIsSent) {
  alignas(8) std::array<char, 32> words{};
  const grant unaligned = server.expose(asio::buffer(words) + 1, remote_access::read_write);
  const grant write_only = server.expose(asio::buffer(words), remote_access::write);
  const ticket read_only = expose(16, remote_access::read);
  std::string data(8, 'x');
  const auto expect_rejection = [&](const auto& operation, error_code code, const char* reason) {
    EXPECT_THAT(wait(operation), Is(code));
    EXPECT_EQ(operation.value(), 0U);
    EXPECT_THAT(client.error_text(), HasSubstr(reason));
  };
  const auto buffer = asio::buffer(data);
  expect_rejection(client.async_put(buffer, read_only, 0, as_pending), access_denied, "not allow writing");
  expect_rejection(client.async_get(buffer, write_only.ticket(), 0, as_pending), access_denied, "not allow reading");
  expect_rejection(client.async_put(buffer, ticket(), 0, as_pending), access_denied, "not allow");
  expect_rejection(client.async_get(buffer, read_only, 9, as_pending), access_denied, "do not fit");
  expect_rejection(client.async_get(buffer, read_only, max_uint64 - 3, as_pending), access_denied, "do not fit");
  expect_rejection(client.async_get(buffer, read_only.slice(0, 7), 0, as_pending), access_denied, "do not fit");
  expect_rejection(client.async_fetch_add(write_only.ticket(), 0, 1, as_pending), access_denied, "both");
  expect_rejection(client.async_fetch_add(unaligned.ticket(), 31, 1, as_pending), access_denied, "do not fit");
  expect_rejection(client.async_compare_swap(unaligned.ticket(), 8, 0, 1, as_pending), asio::error::invalid_argument,
                   "aligned");
  EXPECT_EQ(client.stats().bytes_copied + client.stats().bytes_zero_copy, 0U);
  // The target would have closed the connection on receiving any of them.
  EXPECT_EQ(send_and_receive(client, server, "still open"), "still open");
  EXPECT_THAT(words, testing::Each(0));
}

TEST_P(RemoteAccess, ExposeRejectsInvalidArguments) {
  const auto make_expose_call = [&](asio::mutable_buffer bytes, remote_access rights) {
    return [this, bytes, rights] { exposed = server.expose(bytes, rights); };
  };
  memory = "abc";
  const grant braced = server.expose({memory.data(), memory.size()}, remote_access::write);
  EXPECT_THAT([&] { exposed = server.expose(asio::buffer(std::as_const(memory)), remote_access::read_write); },
              throws_setup_error(asio::error::invalid_argument, HasSubstr("cannot expose a const_buffer")));
  EXPECT_THAT(make_expose_call(asio::buffer(memory), remote_access::none),
              throws_setup_error(asio::error::invalid_argument, HasSubstr("right")));
  server.close();
  error_code ec;
  grant failed = server.expose(asio::buffer(memory), remote_access::read, ec);
  EXPECT_FALSE(failed);
  EXPECT_THAT(ec, Is(asio::error::not_connected));
  EXPECT_THAT(wait(failed.async_revoke(as_pending)), Is(asio::error::bad_descriptor));
}

TEST_P(RemoteAccess, PutReportsDenialByTarget) {
  const raw_ticket raw = expose(100, remote_access::read).raw();
  const ticket overstated_ticket = ticket::from_raw(raw.address, raw.key, raw.size);
  EXPECT_THAT(wait(client.async_put(asio::buffer("x", 1), overstated_ticket, 0, as_pending)), Is(get_denial_error()));
  EXPECT_TRUE(is_filled_with(memory, '.'));
  EXPECT_FALSE(client.is_open());
}

TEST_P(RemoteAccess, GetBeyondGrantIsDeniedByTarget) {
  const raw_ticket raw = expose(100).raw();
  std::string data(101, 'x');
  const ticket overstated_ticket = ticket::from_raw(raw.address, raw.key, data.size());
  EXPECT_THAT(wait(client.async_get(asio::buffer(data), overstated_ticket, 0, as_pending)), Is(get_denial_error()));
  EXPECT_TRUE(is_filled_with(data, 'x'));
}

TEST_P(RemoteAccess, NoWriteAfterRevoke) {
  expect_no_write_after([&] { wait_for_result(exposed.async_revoke(as_pending)); });
  EXPECT_THAT(wait(exposed.async_revoke(as_pending)), Is(success));
}

TEST_P(RemoteAccess, NoWriteAfterGrantIsDropped) {
  expect_no_write_after([&] { exposed = {}; });
}

TEST_P(RemoteAccess, OldGrantDoesNotAffectNextConnection) {
  exposed = client.expose(asio::buffer(memory = "abc"), remote_access::read);
  client.close();
  msg_listener listener(fabric, address(port_route.server, 0));
  server = connect(client, listener);
  exposed = {};
  EXPECT_EQ(send_and_receive(client, server, "still open"), "still open");
}

TEST_P(RemoteAccess, CancelledGetWritesNothingAfterItsHandler) {
  const ticket target = expose(uses_verbs() ? 4 << 20 : 32 << 20);
  std::string data(memory.size(), 'x');
  const auto get = client.async_get(asio::buffer(data), target, 0, as_pending);
  run_until([&] { return data.front() == '.'; });
  get.cancel();
  // On verbs the device progresses without the loop, and may finish first.
  const bool finished = uses_verbs() && !wait(get) && data == std::string_view(memory.data(), memory.size());
  if (!finished) {
    EXPECT_THAT(wait(get), Is(asio::error::operation_aborted));
  }
  std::memset(data.data(), 'x', data.size());
  run_for(20ms);
  EXPECT_TRUE(is_filled_with(data, 'x'));
}

// tcp before 1.18 frees such a get twice, and then reuses that one entry for all transfers of other connections.
TEST_P(RemoteAccess, CloseDuringGetDoesNotAffectOtherConnections) {
  auto [local, remote] = make_msg_pair();
  const ticket target = expose(uses_verbs() ? 4 << 20 : 32 << 20);
  std::string data(memory.size(), 'x');
  const auto get = client.async_get(asio::buffer(data), target, 0, as_pending);
  run_until([&] { return data.front() == '.'; });
  client.close();
  wait(get);

  std::array<char, 26> letters{};
  std::vector<pending<error_code, std::size_t>> receives;
  for (char& slot : letters) receives.push_back(remote.async_receive(asio::buffer(&slot, 1), as_pending));
  constexpr std::string_view alphabet = "abcdefghijklmnopqrstuvwxyz";
  for (const char& character : alphabet) local.async_send(asio::buffer(&character, 1), asio::detached);
  for (const auto& receive : receives) wait_for_result(receive);
  EXPECT_EQ(std::string_view(letters.data(), letters.size()), alphabet);
}

void expect_correct_atomics(loop& loop, msg_endpoint& client, msg_endpoint& server) {
  std::array<std::uint64_t, 3> words{1, 10, 1};
  const grant exposed = server.expose(asio::buffer(words), remote_access::read_write);
  const ticket target = exposed.ticket();
  if (!client.limits().atomics) {
    EXPECT_THAT(loop.wait(client.async_fetch_add(target, 8, 5, as_pending)), Is(asio::error::operation_not_supported));
    EXPECT_THAT(loop.wait(client.async_compare_swap(target, 8, 10, 5, as_pending)),
                Is(asio::error::operation_not_supported));
    EXPECT_THAT(words, testing::ElementsAre(1, 10, 1));
    return;
  }
  EXPECT_EQ(loop.wait_for_result(client.async_fetch_add(target, 8, 5, as_pending)), 10U);
  EXPECT_EQ(loop.wait_for_result(client.async_compare_swap(target, 8, 14, 99, as_pending)), 15U);
  EXPECT_EQ(loop.wait_for_result(client.async_compare_swap(target.slice(8, 8), 0, 15, max_uint64, as_pending)), 15U);
  EXPECT_EQ(loop.wait_for_result(client.async_fetch_add(target, 8, 1, as_pending)), max_uint64);

  std::vector<pending<error_code, std::uint64_t>> adds(100);
  for (auto& add : adds) add = client.async_fetch_add(target, 8, 1, as_pending);
  std::set<std::uint64_t> previous_values;
  for (const auto& add : adds) previous_values.insert(loop.wait_for_result(add));
  EXPECT_EQ(previous_values.size(), 100U);
  EXPECT_THAT(words, testing::ElementsAre(1, 100, 1));
  EXPECT_EQ(client.stats().atomics, 104U);
}

TEST_P(RemoteAccess, AtomicsAreCorrectOrUnsupported) {
  EXPECT_EQ(client.limits().atomics, uses_verbs() && FI_VERSION_GE(fi_version(), FI_VERSION(2, 2)));
  expect_correct_atomics(*this, client, server);
}

INSTANTIATE_TEST_SUITE_P(Port, RemoteAccess, get_port_indices());

// The only provider whose connections have correct atomics in every version.
TEST(RemoteAtomics, AreCorrectOnSocketsProvider) {
  if (uses_verbs()) GTEST_SKIP() << "the tcp run covers this case";
  fabric_loop loop({.provider = "sockets"});
  auto [client, server] = make_pair_on_route(loop, {"127.0.0.1", "127.0.0.1"});
  ASSERT_TRUE(client.limits().atomics);
  expect_correct_atomics(loop, client, server);
}

/// The address of one of weft's packet buffers on the open port `port`.
const void* acquire_pool_slot(const fabric& fabric, const std::string& port) {
  const auto engine = detail::engine::from(detail::access::core(fabric));
  const detail::engine::guard lock(*engine);
  const detail::ofi::info entry = detail::ofi::duplicate_info(nullptr);
  entry->ep_attr->type = FI_EP_MSG;
  entry->domain_attr->name = ::strdup(port.c_str());
  detail::domain& domain = engine->get_domain(*engine->get_connected_providers().front(), *entry);
  using detail::packet_pool;
  return domain.use_service<packet_pool>()
      .acquire(packet_pool::max_slot_size, packet_pool::slot_usage::transient)
      ->data;
}

/// Tests the target's access checks with a peer that has no initiator-side checks.
class RawInitiator : public RemoteAccess {
 protected:
  /// Writes "raw" on a new connection, and returns whether the write succeeded.
  bool raw_write(std::uint64_t address, std::uint64_t key) {
    const auto accepted = listener.async_accept(as_pending);
    const std::uint16_t port = listener.local_address().port();
    raw_peer peer;
    run_blocking([&] { return peer.connect(port_route.server, port); });
    const msg_endpoint target = wait_for_result(accepted);
    std::string data = "raw";
    const iovec local{data.data(), data.size()};
    const fi_rma_iov remote{address, data.size(), key};
    const fi_msg_rma request{&local, nullptr, 1, 0, &remote, 1, &peer, 0};
    const std::uint64_t flags = FI_COMPLETION | FI_INJECT | (uses_verbs() ? 0 : FI_DELIVERY_COMPLETE);
    EXPECT_EQ(fi_writemsg(peer.endpoint(), &request, flags), 0);
    try {
      run_blocking([&] { return peer.wait_for_completion(); });
      return true;
    } catch (const std::runtime_error& error) {
      EXPECT_THAT(error.what(), testing::StartsWith("transfer: "));
      return false;
    }
  }

  bool raw_write(const ticket& target) { return raw_write(target.raw().address, target.raw().key); }

  msg_listener listener{fabric, address(port_route.server, 0)};
};

TEST_P(RawInitiator, WritesToGrantUntilRevoked) {
  EXPECT_TRUE(server.limits().enforces_access);
  const ticket target = expose(8);
  EXPECT_TRUE(raw_write(target.slice(1, 3)));
  wait_for_result(exposed.async_revoke(as_pending));
  EXPECT_FALSE(raw_write(target.slice(5, 3)));
  EXPECT_EQ(memory, ".raw....");
}

TEST_P(RawInitiator, CannotWriteToReadOnlyGrant) {
  EXPECT_FALSE(raw_write(expose(8, remote_access::read)));
  EXPECT_EQ(memory, "........");
  EXPECT_EQ(send_and_receive(client, server, "unaffected"), "unaffected");
}

TEST_P(RawInitiator, CannotWriteToRegionsOrInternalBuffers) {
  if (!uses_verbs()) GTEST_SKIP() << "tcp registers only grants";
  const buffer_pool pool(fabric, 2, 4096);
  const ticket control = expose(8);
  const auto address_of = [](const void* pointer) { return std::uint64_t{reinterpret_cast<std::uintptr_t>(pointer)}; };
  const std::map<std::size_t, std::uint64_t> addresses_by_size{
      {control.size(), control.raw().address},
      {pool.buffer().size(), address_of(pool.buffer().data())},
      {detail::packet_pool::max_slot_size, address_of(acquire_pool_slot(fabric, server.domain()))}};

  // The kernel lists all registrations of the port, including keys that are never sent to a peer.
  const std::string listing = process({"rdma", "resource", "show", "mr", "dev", server.domain()}).wait().out;
  const std::regex entry("lkey (0x[0-9a-f]+) [^\n]*mrlen ([0-9]+) ");
  std::set<std::uint64_t> attempted;
  std::vector<std::uint64_t> written;
  for (std::sregex_iterator next(listing.begin(), listing.end(), entry), end; next != end; ++next) {
    const auto match = addresses_by_size.find(std::stoull(next->str(2)));
    if (match == addresses_by_size.end()) continue;
    attempted.insert(match->second);
    if (raw_write(match->second, std::stoull(next->str(1), nullptr, 16))) written.push_back(match->second);
  }
  EXPECT_EQ(attempted.size(), addresses_by_size.size()) << listing;
  EXPECT_THAT(written, testing::ElementsAre(control.raw().address));
}

// On verbs such a write consumes a receive, whose completion has the write's length but none of its bytes.
TEST_P(RawInitiator, WriteWithRemoteDataExposesNoStaleBytesToReceive) {
  const raw_ticket destination = expose(8).raw();
  const auto accepted = listener.async_accept(as_pending);
  const std::uint16_t port = listener.local_address().port();
  raw_peer peer;
  run_blocking([&] { return peer.connect(port_route.server, port); });
  msg_endpoint target = wait_for_result(accepted);
  std::string receive_buffer(8, '?');
  const auto received = target.async_receive(asio::buffer(receive_buffer), as_pending);

  std::string data = "raw";
  const iovec local{data.data(), data.size()};
  const fi_rma_iov remote{destination.address, data.size(), destination.key};
  const fi_msg_rma request{&local, nullptr, 1, 0, &remote, 1, &peer, 42};
  ASSERT_EQ(fi_writemsg(peer.endpoint(), &request, FI_COMPLETION | FI_INJECT | FI_REMOTE_CQ_DATA), 0);
  run_blocking([&] { return peer.wait_for_completion(); });
  if (!uses_verbs()) run_blocking([&] { peer.send(""); });
  EXPECT_EQ(wait_for_result(received), 0);
  EXPECT_EQ(receive_buffer, "????????");
  EXPECT_EQ(memory, "raw.....");
}

TEST_P(RawInitiator, RawTicketAccessesRawPeerMemory) {
  memory = "........";
  raw_peer peer;
  const auto connected =
      (client = msg_endpoint(fabric)).async_connect({port_route.server, peer.listen(port_route.server)}, as_pending);
  run_blocking([&] { return peer.accept(); });
  wait_for_result(connected);
  fid_mr* region = nullptr;
  ASSERT_EQ(fi_mr_reg(peer.domain(), memory.data(), memory.size(), FI_REMOTE_WRITE, 0, 7, 0, &region, nullptr), 0);
  const auto base = uses_verbs() ? reinterpret_cast<std::uintptr_t>(memory.data()) : 0;
  client.async_put(asio::buffer("weft", 4), ticket::from_raw(base, fi_mr_key(region), memory.size()), 2,
                   [&](error_code, std::size_t) { client.async_send(asio::buffer("done", 4), asio::detached); });
  EXPECT_EQ(run_blocking([&] { return peer.receive(); }), "done");
  EXPECT_EQ(memory, "..weft..");
  fi_close(&region->fid);
}

INSTANTIATE_TEST_SUITE_P(Port, RawInitiator, get_port_indices());

const child_process_entry late_initializer("late-initializer", [](const child_process_entry::arguments&) {
  ::unsetenv("FI_MR_CACHE_MAX_COUNT");
  raw_peer first_user;
  first_user.listen(get_server_host());

  fabric_loop loop;
  auto [client, server] = loop.make_msg_pair();
  EXPECT_TRUE(server.limits().enforces_access);

  // The cache requests write access for every registration.
  const std::string data = make_pattern(200'000);
  const detail::mapped_pages constant = make_read_only_copy(data);
  const std::string_view text(reinterpret_cast<const char*>(constant.get_bytes().data()), data.size());
  EXPECT_TRUE(loop.send_and_receive(client, server, text) == data);
  std::string memory(data.size(), '.');
  const grant exposed = server.expose(asio::buffer(memory), remote_access::write);
  loop.wait_for_result(client.async_put(asio::buffer(text), exposed.ticket(), 0, as_pending));
  EXPECT_TRUE(memory == data);

  // A revoke ends the connection that issued the grant. A raw ticket skips the initiator's check.
  for (const bool is_revoked : {false, true}) {
    auto [initiator, target] = loop.make_msg_pair();
    auto issuer = loop.make_msg_pair();
    grant denied = issuer.server.expose(asio::buffer(memory), is_revoked ? remote_access::write : remote_access::read);
    const raw_ticket raw = denied.ticket().raw();
    if (is_revoked) loop.wait_for_result(denied.async_revoke(as_pending));
    loop.wait(initiator.async_put(asio::buffer("overwritten"), ticket::from_raw(raw.address, raw.key, memory.size()), 0,
                                  as_pending));
    EXPECT_TRUE(memory == data) << "is_revoked " << is_revoked;
  }
});

TEST(RegistrationCache, AccessIsEnforcedIfLibfabricStartedFirst) {
  const process_result result = late_initializer.start().wait();
  EXPECT_EQ(result.status, 0) << result;
}

}  // namespace
}  // namespace weft::test
