#pragma once

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <ctime>
#include <string>

#include "harness/measurement.hpp"

namespace bench {

struct settings {
  std::string provider = "tcp";
  std::string host = "127.0.0.1";
  std::string profile_directory;       ///< Where to save callgrind's output.
  bool has_network_namespace = false;  ///< All runs are in a network namespace that has only loopback.
  int rounds = 9;
  double seconds = 0.1;         ///< The measured duration of one run.
  std::size_t batch_count = 0;  ///< If not 0, the number of measured batches, overriding `seconds`.
};

enum class phase { warming_up, measuring, finished };

/// What the harness and both processes of a run share, for one size.
struct shared_state {
  struct counter {
    alignas(128) std::atomic<std::uint64_t> value = 0;
  };

  per_process<counter> allocations;
  std::atomic<phase> current_phase = phase::warming_up;
  clockid_t server_cpu_clock = CLOCK_PROCESS_CPUTIME_ID;
  pthread_barrier_t* start_barrier = nullptr;  ///< Synchronizes the clients of several pairs.
  alignas(128) measurement result;
};

/// Owns the descriptors that connect the two processes of a run.
class side_channel {
 public:
  side_channel();
  side_channel(const side_channel&) = delete;
  side_channel& operator=(const side_channel&) = delete;
  ~side_channel();

  per_process<int> sockets;
  int finished_event;  ///< An eventfd.
};

/// The context of one side of a run. The client measures, and the server serves until the run is finished.
class session {
 public:
  session(const settings& options, shared_state& state, int socket, int finished_event)
      : options_(options), state_(state), socket_(socket), finished_event_(finished_event) {}

  const settings& options() const { return options_; }
  measurement& result() { return state_.result; }

  /// The message size.
  std::size_t size() const { return static_cast<std::size_t>(state_.result.size); }

  /// A session for the other side in this process. It shares the result, and communicates through `socket`.
  session with_socket(int socket) const { return {options_, state_, socket, finished_event_}; }

  /// A blocking side channel to the other end, for a port number, a key, or an address.
  void send_value(std::uint64_t value = 0) const;
  std::uint64_t receive_value() const;
  void send_text(const std::string& text) const;
  std::string receive_text() const;
  int socket() const { return socket_; }

  /// Returns when both ends have called it.
  void synchronize() const;

  /// Drives the client's loop: `while (s.next_batch(n)) { do n operations }`. It warms up, measures, fills in
  /// `result()` and finishes the run.
  bool next_batch(std::uint64_t operations);

  bool is_measuring() const { return state_.current_phase == phase::measuring; }

  /// Afterwards the two sides disconnect in any order, so errors are ignored.
  bool is_finished() const { return state_.current_phase == phase::finished; }
  void finish() const;
  void wait_until_finished() const;

  /// Readable once the run is finished.
  int finished_descriptor() const { return finished_event_; }

 private:
  using clock = std::chrono::steady_clock;

  void begin_phase(double fraction);
  bool phase_has_ended() const;
  void add_totals(double sign);

  const settings& options_;
  shared_state& state_;
  int socket_;
  int finished_event_;
  std::uint64_t operations_ = 0;
  std::size_t remaining_batches_ = 0;
  clock::time_point phase_end_;
};

}  // namespace bench
