#pragma once

#include <functional>
#include <list>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "stress/faults/probe.hpp"

namespace weft::test::faults {

/// Matrix rows that run under one fault on one fabric. An unrelated connection shares the fabric's queues, and has a
/// receive pending throughout.
class trial {
 public:
  struct parameters {
    std::vector<matrix_row> rows;
    std::chrono::milliseconds peer_timeout{0};
    bool cold_handshakes = false;  ///< Whether each handshake row gets a new fabric with no open queue.
  };

  /// Sets up the rows and calls `body`. Then resumes the peer, and checks the buffers and the unrelated connection.
  /// Finally checks for leaks: no endpoint while the fabric exists, and no resource after it is destroyed.
  static void run(remote_peer& peer, const parameters& config, const std::function<void(trial&)>& body);

  trial(const trial&) = delete;
  trial& operator=(const trial&) = delete;

  /// Runs the loop until `condition` holds for every probe. On timeout, fails the test for each remaining probe.
  void wait_for_all(const std::function<bool(const probe&)>& condition, const char* description);

  /// Like `wait_for_all`, but returns false after `timeout`.
  bool run_until_or_timeout(std::chrono::milliseconds timeout, const std::function<bool(const probe&)>& condition);

  /// Runs a bounded number of ready handlers.
  void poll();

  void destroy_context();

  remote_peer& peer;
  std::list<probe> probes;
  std::chrono::steady_clock::duration max_handler_duration{};  ///< Measured in `run_until_or_timeout`.

 private:
  trial(remote_peer& peer_process, const parameters& config);
  void verify_and_close();
  void check_unrelated_connection();

  std::optional<loop> events_{std::in_place};
  fabric fabric_;
  std::array<std::unique_ptr<object_adapter>, 2> unrelated_endpoints_;
  std::string received_ = "?";
  std::optional<error_code> unrelated_result_;
};

/// The error codes with which an operation may complete.
using allowed_results = std::vector<error_code>;

/// Checks the results of operations, and counts each result.
class result_counters {
 public:
  result_counters();
  result_counters(const result_counters&) = delete;
  result_counters& operator=(const result_counters&) = delete;

  /// Prints the counts.
  ~result_counters();

  void record(const probe& completed, const allowed_results& allowed);
  [[nodiscard]] int get_failure_count() const;

 private:
  // Reserved at construction, because a trial would count its growth as a leak.
  std::vector<std::pair<error_code, int>> counts_;
};

}  // namespace weft::test::faults
