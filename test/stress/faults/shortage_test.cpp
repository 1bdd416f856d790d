// The columns of the fault matrix in which a resource that an operation needs is unavailable. Each row runs alone.

#include "stress/faults/fault_injector.hpp"
#include "stress/faults/heap.hpp"
#include "stress/faults/trial.hpp"
#include "support/fixture.hpp"
#include "support/provider.hpp"
#include "support/resources.hpp"

namespace weft::test::faults {
namespace {

constexpr int always = std::numeric_limits<int>::max();

/// A resource that is unavailable between the calls to `begin` and `end`.
struct shortage {
  std::string name;
  std::function<void()> begin;
  std::function<void()> end;
  allowed_results allowed;
  bool ends_after_initiation = false;
};

/// Runs the operation twice. It may wait until the shortage ends, and must then complete. Returns whether it succeeded
/// during the shortage.
bool run_under_shortage(remote_peer& peer, const matrix_row& row, const shortage& condition, result_counters& results) {
  bool succeeded_during_shortage = false;
  const std::string description = row.name + ", " + condition.name;
  SCOPED_TRACE(description);
  trial::run(peer, {.rows = {row}, .cold_handshakes = true}, [&](trial& current_trial) {
    SCOPED_TRACE(description);
    const std::function<bool(const probe&)> is_complete = [](const probe& current_probe) {
      return !current_probe.is_pending();
    };
    probe& single_probe = current_trial.probes.front();
    single_probe.trigger_peer();
    condition.begin();
    single_probe.start(1);
    if (condition.ends_after_initiation) condition.end();
    succeeded_during_shortage =
        current_trial.run_until_or_timeout(uses_verbs() ? 1s : 100ms, is_complete) && !single_probe.get_result();
    condition.end();
    current_trial.wait_for_all(is_complete, "complete");
    single_probe.stop();
    results.record(single_probe, condition.allowed);
  });
  return succeeded_during_shortage;
}

/// The allowed results after a libfabric failure whose effect on the connection weft cannot determine.
allowed_results get_provider_failure_results(const matrix_row& row) {
  const error_code io_error(EIO, boost::system::system_category());
  if (!row.is_asynchronous() || row.operation == operation_type::accept_request) {
    return {success, io_error, asio::error::connection_aborted};
  }
  if (row.is_listening()) return {success};
  if (row.operation == operation_type::connect) return {success, io_error, asio::error::connection_refused};
  if (row.object == object_type::msg_endpoint) return {success, io_error, asio::error::eof};
  return {success, io_error, asio::error::connection_reset};
}

shortage make_call_failure(const fault_injector::failure_plan& failure_plan, allowed_results allowed) {
  const std::string name = std::string(fault_injector::get_call_name(failure_plan.call_type)) + " failing after " +
                           std::to_string(failure_plan.skip_count);
  return {name, [failure_plan] { fault_injector::arm(failure_plan); }, fault_injector::disarm, std::move(allowed)};
}

class Shortage : public testing::Test {
 protected:
  /// The number of calls of each type that the operation makes when nothing fails.
  std::array<int, fault_injector::call_count> count_calls(const matrix_row& row) {
    std::array<int, fault_injector::call_count> counts{};
    const auto record_counts = [&] {
      for (std::size_t index = 0; index < counts.size(); ++index)
        counts[index] = fault_injector::get_call_count(fault_injector::call(index));
    };
    run_under_shortage(peer, row, {"no injected failure", fault_injector::disarm, record_counts, {success}}, results);
    return counts;
  }

  remote_peer peer;
  result_counters results;
};

TEST_F(Shortage, EachLibfabricCallFailsInTurn) {
  // Further calls of one type repeat the same code path.
  constexpr int max_calls_per_type = 3;
  for (const matrix_row& row : get_matrix_rows()) {
    const auto counts = count_calls(row);
    for (std::size_t index = 0; index < counts.size(); ++index) {
      if (fault_injector::call(index) == fault_injector::call::reject)
        continue;  // Only the client waits for a rejection.
      for (int skip = 0; skip < std::min(counts[index], max_calls_per_type); ++skip) {
        run_under_shortage(
            peer, row, make_call_failure({fault_injector::call(index), EIO, skip}, get_provider_failure_results(row)),
            results);
      }
    }
  }
  EXPECT_GT(results.get_failure_count(), 0);
}

// On sockets an endpoint frees its connection request, so a later rejection would write to freed memory.
TEST(ShortageOnSockets, FailedAcceptDoesNotRejectAndListenerStaysUsable) {
  if (uses_verbs()) GTEST_SKIP() << "covered by the tcp run";
  fabric_loop test_loop({.provider = "sockets"});
  msg_listener listener(test_loop.fabric, fabric_loop::get_ephemeral_address());
  msg_endpoint client(test_loop.fabric);
  const auto connected = client.async_connect(listener.local_address(), as_pending);
  fault_injector::arm({fault_injector::call::accept, EIO});
  EXPECT_EQ(test_loop.wait(test_loop.wait_for_result(listener.async_next_request(as_pending)).async_accept(as_pending))
                .value(),
            EIO);
  EXPECT_EQ(fault_injector::get_call_count(fault_injector::call::reject), 0);
  fault_injector::disarm();
  client.close();
  EXPECT_TRUE(test_loop.wait(connected));

  msg_endpoint server = test_loop.connect(client, listener);
  EXPECT_EQ(test_loop.send_and_receive(client, server, "served"), "served");
}

TEST(ShortageOnSockets, FailedRejectStillCompletesClientConnect) {
  if (uses_verbs()) GTEST_SKIP() << "verbs frees the request when fi_reject fails, so the client can only time out";
  fabric_loop test_loop;
  msg_listener listener(test_loop.fabric, address("0.0.0.0", 0));
  msg_endpoint client(test_loop.fabric);
  const auto connected = client.async_connect({get_server_host(), listener.local_address().port()}, as_pending);
  connection_request request = test_loop.wait_for_result(listener.async_next_request(as_pending));
  fault_injector::arm({fault_injector::call::reject, EIO});
  request.reject();
  EXPECT_EQ(fault_injector::get_failure_count(), 1);
  fault_injector::disarm();
  EXPECT_THAT(test_loop.wait(connected), Is(asio::error::connection_refused));
}

TEST_F(Shortage, FullQueueOnlyDelaysOperations) {
  int rejection_count = 0;
  shortage full = make_call_failure({fault_injector::call::post, EAGAIN, 0, 3}, {success});
  full.end = [&] {
    rejection_count += fault_injector::get_failure_count();
    fault_injector::disarm();
  };
  for (const matrix_row& row : get_matrix_rows()) run_under_shortage(peer, row, full, results);
  EXPECT_GT(rejection_count, 0);
}

TEST_F(Shortage, MemoryRegistrationFails) {
  const shortage condition =
      make_call_failure({fault_injector::call::register_memory, ENOMEM, 0, always}, {success, asio::error::no_memory});
  for (const matrix_row& row : get_matrix_rows()) run_under_shortage(peer, row, condition, results);
  EXPECT_EQ(results.get_failure_count() > 0, !uses_shared_memory()) << "only shared memory needs no registration";
}

TEST_F(Shortage, DescriptorsAreExhaustedAtEachStep) {
  constexpr std::size_t max_spare_descriptors = 40;
  std::optional<descriptor_exhaustion> exhaustion;
  for (const matrix_row& row : get_matrix_rows()) {
    for (std::size_t spare = 0; spare < max_spare_descriptors; ++spare) {
      const shortage condition{std::to_string(spare) + " spare descriptors",
                               [&] { exhaustion.emplace(spare); },
                               [&] { exhaustion.reset(); },
                               {success, asio::error::no_descriptors}};
      if (run_under_shortage(peer, row, condition, results)) break;
    }
  }
  EXPECT_GT(results.get_failure_count(), 0);
}

allowed_results get_allocation_failure_results(const matrix_row& row) {
  // A connectionless endpoint that cannot allocate a frame resets its session.
  if (is_rdm(row.object)) return {success, asio::error::no_memory, asio::error::connection_reset};
  return {success, asio::error::no_memory};
}

TEST_F(Shortage, BufferAllocationFails) {
  constexpr std::size_t min_buffer_size = 4096;
  for (const matrix_row& row : get_matrix_rows()) {
    for (const int skip : {0, 1, 2}) {
      const shortage condition{"buffers failing after " + std::to_string(skip),
                               [&] { heap::arm({min_buffer_size, skip, always}); }, heap::disarm,
                               get_allocation_failure_results(row)};
      run_under_shortage(peer, row, condition, results);
      if (heap::get_failure_count() == 0) break;
    }
  }
  EXPECT_GT(results.get_failure_count(), 0);
}

// Fails the call's first allocation. docs/contract.md specifies the failure of other small allocations.
TEST_F(Shortage, InitiationThatCannotAllocateThrowsWithoutSideEffects) {
  for (const matrix_row& row : get_matrix_rows()) {
    const shortage condition{"no memory", [] { heap::arm({}); }, heap::disarm, {asio::error::no_memory}, true};
    run_under_shortage(peer, row, condition, results);
  }
  EXPECT_GT(results.get_failure_count(), 0);
}

}  // namespace
}  // namespace weft::test::faults
