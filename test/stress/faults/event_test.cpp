// The columns of the fault matrix that inject a fault while an operation is pending.

#include <rdma/fabric.h>
#include "stress/faults/trial.hpp"
#include "support/provider.hpp"

namespace weft::test::faults {
namespace {

namespace errors = asio::error;

enum class fault_timing {
  stalled,  ///< The peer was stopped before the operation started.
  active,   ///< Both sides are transferring, and the operation is at an arbitrary stage.
};

struct expectation {
  allowed_results allowed;
  bool may_wait = false;  ///< The contract allows the fault to go undetected. Cancellation must then work.
};

struct fault {
  const char* name;
  bool (*applies)(const matrix_row&);
  expectation (*get_expectation)(const matrix_row&);
  void (*inject)(trial&);
  bool is_unresponsive_peer = false;
  bool is_timeout = false;
};

// Predicates that select the rows for a fault. Synchronous calls are never pending, so they are always excluded.
bool applies_always(const matrix_row& /*row*/) { return true; }
bool applies_with_peer(const matrix_row& row) { return row.has_peer(); }
bool applies_with_cancel(const matrix_row& row) {
  return !row.is_one_of({operation_type::accept_request, operation_type::revoke});
}
bool applies_with_close(const matrix_row& row) {
  return applies_with_cancel(row) && row.object != object_type::buffer_pool;
}

bool is_weft_protocol(const matrix_row& row) {
  return row.object == object_type::channel || row.object == object_type::stream;
}

// A non-repeatable operation may succeed before the fault takes effect.
expectation allow_success_if_single(const matrix_row& row, expectation expected) {
  if (!row.is_repeatable()) expected.allowed.push_back(success);
  return expected;
}

expectation expect_after_kill(const matrix_row& row) {
  if (row.operation == operation_type::accept_request) return {{success, errors::connection_aborted}};
  if (row.is_listening() || row.object == object_type::pubsub) return {{}, true};
  if (row.operation == operation_type::revoke) return {{success}};
  // On verbs, a request that the peer had already received gets no response.
  if (row.operation == operation_type::connect && uses_verbs())
    return {{errors::connection_refused, errors::timed_out}, true};
  if (row.operation == operation_type::connect) return {{errors::connection_refused}};
  if (is_rdm(row.object)) return allow_success_if_single(row, {{errors::connection_reset}, true});
  if (is_weft_protocol(row)) return allow_success_if_single(row, {{errors::connection_reset}});
  return allow_success_if_single(row, {{errors::eof}});
}

// A channel's connect and revoke also have timeouts, of 10 s. Other tests cover them; here only a slow trial reaches
// them.
expectation expect_after_unresponsive_peer(const matrix_row& row) {
  if (row.operation == operation_type::connect && is_weft_protocol(row))
    return {{errors::host_unreachable, errors::timed_out}, true};
  if (row.operation == operation_type::connect) return {{errors::host_unreachable}, true};
  if (is_weft_protocol(row) && !row.is_handshake()) return allow_success_if_single(row, {{errors::timed_out}});
  return {{}, true};
}

// A peer that shares memory detects the kill. Other peers receive no notification.
expectation expect_after_power_loss(const matrix_row& row) {
  expectation expected = expect_after_unresponsive_peer(row);
  if (is_rdm(row.object)) expected.allowed.emplace_back(errors::connection_reset);
  // A NIC fails a connection whose packets it cannot deliver.
  if (uses_verbs() && is_connected(row.object) && !row.is_handshake()) {
    expected.allowed.push_back(is_weft_protocol(row) ? error_code(errors::connection_reset) : errors::eof);
  }
  if (row.operation == operation_type::connect) expected.allowed.emplace_back(errors::timed_out);
  if (row.operation == operation_type::accept_request) expected.allowed.emplace_back(errors::connection_aborted);
  return expected;
}

expectation expect_after_abort(const matrix_row& /*row*/) { return {{success, errors::operation_aborted}}; }
expectation expect_after_timeout(const matrix_row& /*row*/) { return {{success, errors::timed_out}}; }

// A request may be dropped once it has been accepted.
expectation expect_after_destruction(const matrix_row& row) {
  return {expect_after_abort(row).allowed, row.operation == operation_type::accept_request};
}

template <auto Action>
void apply_to_probes(trial& current_trial) {
  for (probe& current_probe : current_trial.probes) {
    current_probe.stop();
    std::invoke(Action, current_probe);
  }
}

void cancel_object(probe& current_probe) { current_probe.get_object().cancel(); }
void close_object(probe& current_probe) { current_probe.get_object().close(); }

void cut_link(trial& current_trial) {
  current_trial.peer.cut_link();
  current_trial.peer.thaw();
}

void power_off_host(trial& current_trial) {
  current_trial.peer.disconnect_host();
  current_trial.peer.kill();
}

void start_timed_operations(trial& current_trial) {
  for (probe& current_probe : current_trial.probes) current_probe.start(20);
}

const std::array event_faults{
    fault{"peer_killed", applies_with_peer, expect_after_kill, [](trial& current_trial) { current_trial.peer.kill(); }},
    fault{"peer_frozen", applies_with_peer, expect_after_unresponsive_peer,
          [](trial& current_trial) { current_trial.peer.freeze(); }, true},
    fault{"link_cut", applies_with_peer, expect_after_unresponsive_peer, cut_link, true},
    fault{"host_powered_off", applies_with_peer, expect_after_power_loss, power_off_host, true},
    fault{"closed", applies_with_close, expect_after_abort, apply_to_probes<close_object>},
    fault{"operation_cancelled", applies_always, expect_after_abort, apply_to_probes<&probe::cancel>},
    fault{"object_cancelled", applies_with_cancel, expect_after_abort, apply_to_probes<cancel_object>},
    fault{"timed_out", applies_always, expect_after_timeout, start_timed_operations, false, true},
    fault{"object_destroyed", applies_always, expect_after_destruction, apply_to_probes<&probe::destroy_object>},
    fault{"context_destroyed", applies_always, nullptr, [](trial& current_trial) { current_trial.destroy_context(); }},
};

/// The rows of connected types share one trial. The rows of connectionless endpoints need too much memory for that.
std::map<object_type, std::vector<matrix_row>> group_rows(const fault& injected_fault) {
  std::map<object_type, std::vector<matrix_row>> groups;
  for (const matrix_row& row : get_matrix_rows()) {
    if (row.is_asynchronous() && injected_fault.applies(row))
      groups[is_rdm(row.object) ? row.object : object_type{}].push_back(row);
  }
  return groups;
}

// Plain sends have no flow control, and unreceived messages consume the peer's memory.
int get_repeat_count(const matrix_row& row) { return is_plain(row.object) ? 200 : std::numeric_limits<int>::max(); }

void start_operations(trial& current_trial, const fault& injected_fault, fault_timing timing) {
  if (timing == fault_timing::stalled) current_trial.peer.freeze();
  for (probe& current_probe : current_trial.probes) {
    current_probe.trigger_peer();
    if (timing == fault_timing::stalled) current_probe.get_object().stall();
    if (timing == fault_timing::active && current_probe.row.is_repeatable())
      current_probe.start(injected_fault.is_timeout ? 1 : get_repeat_count(current_probe.row));
  }
  if (timing == fault_timing::active) {
    current_trial.wait_for_all(
        [](const probe& current_probe) {
          return !current_probe.row.is_repeatable() || current_probe.get_success_count() >= 2;
        },
        "succeed twice");
  }
  for (probe& current_probe : current_trial.probes) {
    if (injected_fault.is_timeout) current_probe.set_timeout(timing == fault_timing::stalled ? 20ms : 100us);
    current_probe.start(get_repeat_count(current_probe.row));
  }
  if (timing == fault_timing::stalled)
    current_trial.run_until_or_timeout(10ms, [](const probe& /*current_probe*/) { return false; });
  for (probe& current_probe : current_trial.probes) current_probe.start(get_repeat_count(current_probe.row));
}

void wait_for_completions(trial& current_trial, const fault& injected_fault, result_counters& results) {
  const auto is_complete = [](const probe& current_probe) { return !current_probe.is_pending(); };
  current_trial.wait_for_all(
      [&](const probe& current_probe) {
        return is_complete(current_probe) || injected_fault.get_expectation(current_probe.row).may_wait;
      },
      "complete");
  current_trial.run_until_or_timeout(50ms, is_complete);
  apply_to_probes<&probe::cancel>(current_trial);
  current_trial.wait_for_all(is_complete, "complete after cancellation");
  for (const probe& current_probe : current_trial.probes) {
    auto [allowed, may_wait] = injected_fault.get_expectation(current_probe.row);
    if (may_wait) allowed.insert(allowed.end(), {success, errors::operation_aborted});
    results.record(current_probe, allowed);
  }
}

// docs/providers.md states this limit. weft avoids the blocking calls if the host is already off, which
// `UnreachableHost` tests.
bool provider_blocks_on_host_loss() { return uses_verbs() && FI_VERSION_LT(fi_version(), FI_VERSION(1, 21)); }

void PrintTo(const fault& injected_fault, std::ostream* out) { *out << injected_fault.name; }

class FaultMatrix : public testing::TestWithParam<fault> {};

TEST_P(FaultMatrix, EveryOperation) {
  const fault& injected_fault = GetParam();
  remote_peer peer;
  if ((injected_fault.inject == cut_link || injected_fault.inject == power_off_host) && !peer.has_veth_link()) {
    GTEST_SKIP() << (uses_shared_memory() ? "shared memory uses no network link"
                                          : dual_link_network::get_skip_reason());
  }
  const std::chrono::milliseconds timeout = !injected_fault.is_unresponsive_peer ? 0s : uses_verbs() ? 5s : 2s;
  result_counters results;
  for (const auto& [group, rows] : group_rows(injected_fault)) {
    for (const fault_timing timing : {fault_timing::stalled, fault_timing::active}) {
      trial::run(peer, {rows, timeout}, [&](trial& current_trial) {
        SCOPED_TRACE(timing == fault_timing::stalled ? "stalled" : "flowing");
        start_operations(current_trial, injected_fault, timing);
        injected_fault.inject(current_trial);
        if (injected_fault.get_expectation) wait_for_completions(current_trial, injected_fault, results);
        // A call that waits for an unresponsive host would block the event loop for 2 s.
        if (injected_fault.inject == power_off_host && !provider_blocks_on_host_loss()) {
          EXPECT_LT(current_trial.max_handler_duration, 1500ms);
        }
      });
    }
  }
  EXPECT_TRUE(!injected_fault.get_expectation || results.get_failure_count() > 0)
      << "no operation failed under the fault";
}

INSTANTIATE_TEST_SUITE_P(, FaultMatrix, testing::ValuesIn(event_faults), testing::PrintToStringParamName());

}  // namespace
}  // namespace weft::test::faults
