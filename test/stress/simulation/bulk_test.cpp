// Bulk rails in virtual time: fairness, deadlines and invalid packets.

#include <gmock/gmock.h>

#include <deque>
#include <functional>

#include "stress/simulation/session_pair.hpp"

namespace weft::simulation {
namespace {

using testing::HasSubstr;

class SimulatedBulk : public testing::Test, public session_pair {
 protected:
  SimulatedBulk() { enable_bulk_rails(); }

  buffered_operation<remote_transfer>& start_access(transfer::opcode kind, std::size_t size) {
    auto& op = accesses.emplace_back(std::string(size, 'x'));
    op.kind = kind;
    op.target = {.grant = grant, .size = memory.size(), .rights = remote_access::read_write};
    local.protocol.access(op);
    return op;
  }

  void stall_all_rails(duration length) {
    for (const auto& link : links) link->stall(length);
  }

  std::string memory = std::string(8U << 20U, '.');
  grant_id grant = remote.expose(std::as_writable_bytes(std::span(memory)));
  std::deque<buffered_operation<remote_transfer>> accesses;
};

TEST_F(SimulatedBulk, SmallPutOvertakesQueuedLargePuts) {
  wait_for_completion(start_access(transfer::opcode::put, 2U << 20U));
  const time_point begin = event_loop.now();
  for (int count = 0; count < 80; ++count) start_access(transfer::opcode::put, 4U << 20U);
  wait_for_completion(start_access(transfer::opcode::put, 4096));
  EXPECT_LT(completed.size(), 4U);
  const duration small = event_loop.now() - begin;
  while (completed.size() < 80) event_loop.run_next_event();
  EXPECT_LT(20 * small, event_loop.now() - begin);
}

TEST_F(SimulatedBulk, LargePutsFinishInTheirStartOrder) {
  wait_for_completion(start_access(transfer::opcode::put, 2U << 20U));
  const time_point begin = event_loop.now();
  for (int count = 0; count < 16; ++count) start_access(transfer::opcode::put, 8U << 20U);
  std::vector<duration> finish_times;
  for (std::size_t index = 1; index < accesses.size(); ++index) {
    wait_for_completion(accesses[index]);
    EXPECT_TRUE(completed.empty()) << "a later put has finished before put " << index;
    finish_times.push_back(event_loop.now() - begin);
  }
  EXPECT_LT(8 * finish_times.front(), finish_times.back());
}

TEST(SimulatedBulkDial, DialAbortedWithMainRailRestartsOnReplacement) {
  session_pair pair({1e9, 1e9});
  int dial_count = 0;
  pair.remote.on_bulk_requested = [](rail_id main_rail) { return get_path_index(main_rail) == 1; };
  pair.local.on_bulk_requested = [&](rail_id /*main_rail*/) { return ++dial_count > 0; };
  pair.links[1]->rails[0].enable_bulk_rail_opening();
  pair.send_and_receive(1U << 20U);
  ASSERT_EQ(dial_count, 1);

  for (simulated_rail& rail_end : pair.links[1]->rails) rail_end.report_failure();
  pair.run_for(1s);
  pair.links.push_back(std::make_shared<simulated_link>(pair.event_loop, make_rail_id(2, 1),
                                                        std::array{&pair.local, &pair.remote}, 1e9));
  pair.links.back()->connect();
  pair.run_for(1s);
  pair.send_and_receive(1U << 20U);
  EXPECT_EQ(dial_count, 2);
}

TEST_F(SimulatedBulk, TransferWaitsForSlowlyOpeningRdmBulkRail) {
  for (simulated_rail& rail_end : links[0]->rails) rail_end.enable_bulk_rail_opening();
  const auto open_bulk_rail = std::exchange(local.on_bulk_requested, [](rail_id /*main_rail*/) { return true; });
  auto& put = start_access(transfer::opcode::put, 1U << 20U);
  run_for(5s);
  EXPECT_FALSE(completed.contains(&put));
  open_bulk_rail(links[0]->id);
  wait_for_completion(put);
  EXPECT_EQ(put.result, status::ok);
  EXPECT_EQ(links[0]->rails[0].get_counters().bytes_copied, 0U);
}

TEST_F(SimulatedBulk, FenceWaitsOnlyForEarlierAccesses) {
  auto& earlier = start_access(transfer::opcode::put, 2U << 20U);
  auto& fence = start_access(transfer::opcode::fence, 0);
  auto& later = start_access(transfer::opcode::get, 8U << 20U);
  wait_for_completion(fence);
  EXPECT_TRUE(completed.contains(&earlier));
  EXPECT_FALSE(completed.contains(&later));
  wait_for_completion(later);
}

// From the third access on, the grant's key is cached, so small accesses take the short path.
TEST_F(SimulatedBulk, SmallPutsWithCachedKeySurviveRailLossAndEndAtRevocation) {
  for (int count = 0; count < 2; ++count) wait_for_completion(start_access(transfer::opcode::get, 1));
  const auto expect_results = [&](status expected, const std::function<void()>& interrupt) {
    const std::size_t first = accesses.size();
    // More than the rail's limit of chunks in flight.
    for (std::size_t size = 1; size <= 40; ++size) start_access(transfer::opcode::put, size);
    interrupt();
    for (std::size_t index = first; index < accesses.size(); ++index) wait_for_completion(accesses[index]);
    EXPECT_EQ(accesses.back().result, expected);
  };
  expect_results(status::ok, [&] { links.back()->disconnect(); });
  EXPECT_EQ(serial, 2U);
  EXPECT_EQ(memory.find('.'), 40U);
  expect_results(status::access_denied, [&] {
    links.back()->stall(3s);
    remote.revoke(grant);
  });
  run_for(5s);
  EXPECT_TRUE(remote.revoked.contains(grant));
}

TEST_F(SimulatedBulk, GrantUsedOnceIsRevokedWithoutFrameOrRailClose) {
  wait_for_completion(start_access(transfer::opcode::put, 100));
  run_for(10ms);
  stall_all_rails(3s);
  remote.revoke(grant);
  EXPECT_TRUE(remote.revoked.contains(grant));
  run_for(4s);
  EXPECT_TRUE(links.back()->is_healthy());
}

TEST_F(SimulatedBulk, RevocationTimeIsBoundedWhilePeerIsStalled) {
  for (int count = 0; count < 2; ++count) wait_for_completion(start_access(transfer::opcode::put, 100));
  stall_all_rails(3s);
  remote.revoke(grant);
  run_for(900ms);
  EXPECT_FALSE(remote.revoked.contains(grant));
  run_for(200ms);
  EXPECT_TRUE(remote.revoked.contains(grant));
  run_for(1min);
  EXPECT_FALSE(local.ended || remote.ended);
}

TEST_F(SimulatedBulk, SendWithoutCancellationSlotIsCancelledWhilePeerIsStalled) {
  send_and_receive(10'000);
  stall_all_rails(3s);
  buffered_operation<transfer> send(std::string(10'000, 'x'));
  local.protocol.send(send);
  local.protocol.cancel_all();
  run_for(100ms);
  ASSERT_TRUE(completed.contains(&send));
  EXPECT_EQ(send.result, status::aborted);
  send_and_receive(20'000);
}

TEST_F(SimulatedBulk, ClaimOverlapsPull) {
  for (int count = 0; count < 3; ++count) send_and_receive(1U << 20U);
  // Equal delays on both rails, so that a sequential claim would be visible.
  for (const auto& link : links) link->set_delay(10ms);
  EXPECT_LT(send_and_receive(10'000), 4 * 10ms + 1ms) << "request, read, data and rendezvous_done";
}

TEST_F(SimulatedBulk, CommittedSendsSucceedWhenClosedAndArriveWithoutWaitingReceives) {
  send_and_receive(10'000);
  links.back()->stall(5h);
  std::deque<buffered_operation<transfer>> sends;
  std::deque<buffered_operation<receive_operation>> receives;
  for (const char letter : {'a', 'b', 'c'}) {
    local.protocol.send(sends.emplace_back(std::string(10'000, letter)));
    remote.protocol.receive(receives.emplace_back(std::string(10'000, '?')));
  }
  run_for(20ms);
  stall_all_rails(1s);
  remote.protocol.cancel_all();
  local.protocol.close();
  run_for(100ms);
  for (auto& send : sends) {
    ASSERT_TRUE(completed.contains(&send));
    EXPECT_EQ(send.result, status::ok);
    std::ranges::fill(send.data, '!');
  }
  EXPECT_TRUE(local.has_pending_work);
  run_for(2s);
  EXPECT_EQ(local.ended, status::ok);
  for (const char letter : {'a', 'b', 'c'}) {
    auto& receive = receives.emplace_back(std::string(10'000, '?'));
    remote.protocol.receive(receive);
    wait_for_completion(receive);
    remote.protocol.take_result(receive);
    EXPECT_TRUE(receive.data == std::string(10'000, letter));
  }
}

TEST_F(SimulatedBulk, CancelledCommittedSendIsNotCopiedFromInaccessibleMemory) {
  local.on_bulk_requested = [](rail_id /*main_rail*/) { return true; };  // No rail opens, so nothing is exposed.
  buffered_operation<transfer> send(std::string(10'000, 'x'));
  buffered_operation<receive_operation> receive(std::string(10'000, '?'));
  local.protocol.send(send);
  remote.protocol.receive(receive);
  run_for(100ms);
  local.is_memory_inaccessible = true;
  local.protocol.cancel_all();
  wait_for_completion(send);
  EXPECT_EQ(send.result, status::bad_address);
  run_for(2s);
  EXPECT_FALSE(completed.contains(&receive) || local.ended || remote.ended);
}

TEST_F(SimulatedBulk, GrantThatBrokeLastBulkRailIsNotCopied) {
  wait_for_completion(start_access(transfer::opcode::get, 1));
  remote.on_bulk_requested = nullptr;
  auto& get = start_access(transfer::opcode::get, memory.size());
  run_for(1ms);
  remote.is_memory_inaccessible = true;
  links.back()->disconnect();
  wait_for_completion(get);
  EXPECT_EQ(get.result, status::bad_address);

  remote.is_memory_inaccessible = false;
  auto& repeated_get = start_access(transfer::opcode::get, 1);
  wait_for_completion(repeated_get);
  EXPECT_EQ(repeated_get.data, ".");
}

TEST_F(SimulatedBulk, UnansweredDialDelaysTransferByOneSecond) {
  local.on_bulk_requested = [](rail_id /*main_rail*/) { return true; };
  auto& put = start_access(transfer::opcode::put, 8);
  run_for(1100ms);
  ASSERT_TRUE(completed.contains(&put));
  EXPECT_EQ(put.result, status::ok);
}

TEST_F(SimulatedBulk, FenceWaitsUntilCancelledCopiedPutIsApplied) {
  remote.on_bulk_requested = nullptr;
  wait_for_completion(start_access(transfer::opcode::get, 1));
  stall_all_rails(3s);
  auto& put = start_access(transfer::opcode::put, 8);
  local.protocol.cancel(put.id, &put);
  EXPECT_TRUE(completed.contains(&put));
  wait_for_completion(start_access(transfer::opcode::fence, 0));
  EXPECT_TRUE(memory.starts_with("xxxxxxxx."));
}

TEST_F(SimulatedBulk, AccessIsCopiedAfterRepeatedFailures) {
  local.on_bulk_requested = [this, dial = local.on_bulk_requested](rail_id main_rail) {
    dial(main_rail);
    event_loop.schedule_after(2ms, [latest = links.back()] { latest->disconnect(); });
    return true;
  };
  auto& put = start_access(transfer::opcode::put, memory.size());
  wait_for_completion(put);
  EXPECT_EQ(put.result, status::ok);
  EXPECT_LT(serial, 20U);
}

TEST_F(SimulatedBulk, SilentBulkRailIsReplaced) {
  wait_for_completion(start_access(transfer::opcode::put, 8));
  links.back()->stall(5h);
  auto& put = start_access(transfer::opcode::put, 8);
  wait_for_completion(put);
  EXPECT_EQ(put.result, status::ok);
  EXPECT_EQ(serial, 2U);
}

TEST_F(SimulatedBulk, FenceWaitsUntilCancelledPutCannotBeApplied) {
  for (int count = 0; count < 2; ++count) wait_for_completion(start_access(transfer::opcode::get, 1));
  stall_all_rails(3s);
  auto& put = start_access(transfer::opcode::put, 8);
  local.protocol.cancel(put.id, &put);
  auto& fence = start_access(transfer::opcode::fence, 0);
  run_for(2s);
  EXPECT_TRUE(completed.contains(&put));
  EXPECT_FALSE(completed.contains(&fence));
  wait_for_completion(fence);
}

TEST_F(SimulatedBulk, BulkRailOpensAfterRetryDelay) {
  remote.on_bulk_requested = nullptr;
  wait_for_completion(start_access(transfer::opcode::get, 1));
  remote.on_bulk_requested = [](rail_id /*main_rail*/) { return true; };
  for (int count = 0; count < 2; ++count) {
    run_for(11s);
    wait_for_completion(start_access(transfer::opcode::get, 100));
  }
  EXPECT_EQ(links[0]->rails[0].get_counters().bytes_copied, 101U);
}

TEST_F(SimulatedBulk, ServerInvitesAgainAfterLosingRailDuringDial) {
  std::string target_memory(8, '.');
  buffered_operation<remote_transfer> put("12345678");
  put.kind = transfer::opcode::put;
  put.target = {.grant = local.expose(std::as_writable_bytes(std::span(target_memory))),
                .size = 8,
                .rights = remote_access::write};
  const auto dial = std::exchange(local.on_bulk_requested, [](rail_id /*main_rail*/) { return true; });
  remote.protocol.access(put);
  run_for(10ms);

  simulated_link first(event_loop, make_bulk_id(++serial, 0), {&local, &remote}, 1e9);
  first.stall(5h);
  first.connect(1);
  run_for(10ms);
  first.rails[1].report_failure();
  run_for(10ms);
  local.on_bulk_requested = dial;
  first.connect(0);
  wait_for_completion(put);
  EXPECT_EQ(target_memory, "12345678");
}

TEST_F(SimulatedBulk, SendCancelledDuringClaimLeavesReceiveForNextMessage) {
  for (duration delay = 0us; delay < 20ms; delay += 100us) {
    std::deque<buffered_operation<transfer>> sends;
    std::deque<buffered_operation<receive_operation>> receives;
    for (const char letter : {'a', 'b'}) {
      sends.emplace_back(std::string(10'000, letter)).id = operation_id{sends.size() + 1};
      local.protocol.send(sends.back());
      remote.protocol.receive(receives.emplace_back(std::string(10'000, '?')));
    }
    run_for(delay);
    if (!completed.contains(&sends[0])) local.protocol.cancel(sends[0].id, &sends[0]);
    wait_for_completion(sends[0]);
    wait_for_completion(receives[0]);
    remote.protocol.take_result(receives[0]);
    EXPECT_EQ(receives[0].data[0], sends[0].result == status::ok ? 'a' : 'b');
    if (sends[0].result != status::ok) remote.protocol.cancel_all();
    wait_for_completion(receives[1]);
    remote.protocol.take_result(receives[1]);
    wait_for_completion(sends[1]);
  }
}

class BadPackedAccess : public SimulatedBulk {
 protected:
  BadPackedAccess() { wait_for_completion(start_access(transfer::opcode::get, 1)); }

  std::string encode_request(copy_access::message_type kind, std::uint64_t offset, std::uint32_t size,
                             std::size_t bytes) {
    std::array<std::byte, 32> storage{};
    byte_writer out(storage.data());
    out(kind, grant, std::uint16_t{1}, offset, size);
    return std::string(to_text(out.get_written())) + std::string(bytes, 'x');
  }

  void inject_at_remote(const std::string& packet) { links.back()->rails[1].receive(to_bytes(packet)); }
};

TEST_F(BadPackedAccess, OutOfBoundsPutChangesNothing) {
  stall_all_rails(1s);
  inject_at_remote(encode_request(copy_access::message_type::put, memory.size() - 1, 2, 2));
  inject_at_remote(encode_request(copy_access::message_type::put, ~std::uint64_t{0}, 2, 2));
  EXPECT_EQ(memory.find('x'), std::string::npos);
  inject_at_remote(encode_request(copy_access::message_type::put, 5, 2, 2));
  EXPECT_EQ(memory.find('x'), 5U);
}

TEST_F(BadPackedAccess, InconsistentSizesEndChannel) {
  inject_at_remote(encode_request(copy_access::message_type::put, 0, 3, 2));
  EXPECT_THAT(remote.ended_text, HasSubstr("wrong size: 25 bytes for segment count 1 and data size 3"));
}

TEST_F(BadPackedAccess, OversizedGetEndsChannel) {
  inject_at_remote(encode_request(copy_access::message_type::get, 0, packed_access::max_data_size + 1, 0));
  EXPECT_THAT(remote.ended_text, HasSubstr("data size 262145 exceeds limit 262144"));
}

TEST_F(BadPackedAccess, UnreadRepliesEndChannel) {
  for (int count = 0; count < 65; ++count) inject_at_remote(encode_request(copy_access::message_type::get, 0, 100, 0));
  EXPECT_EQ(remote.ended, status::credit_overrun);
}

TEST_F(BadPackedAccess, UnsolicitedReplyEndsChannel) {
  inject_at_remote(std::string("\3\0", 2));
  EXPECT_THAT(remote.ended_text, HasSubstr("matches no request"));
}

}  // namespace
}  // namespace weft::simulation
