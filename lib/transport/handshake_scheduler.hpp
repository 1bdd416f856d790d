#pragma once

#include <array>
#include <functional>
#include <list>
#include <string>
#include <unordered_map>

#include "engine/engine.hpp"
#include "transport/handshake_priority.hpp"

namespace weft::detail {

/// Runs the expensive steps of a fabric's TLS handshakes: accepting a connection, and the public-key operations.
///
/// Steps of a high priority get most turns. Within a priority, the peers' hosts take turns. A host that had no step
/// goes first, and so does a host's newest step, so a client does not wait for an earlier burst. A fixed share of the
/// turns is FIFO instead, so that later arrivals starve no step. A progress pass spends only a short time on them, so
/// that it drains the kernel's accept queue, which is FIFO, much faster than it starts handshakes.
class handshake_scheduler final : private closable {
 public:
  /// Starts the handshake of a request, or drops the request if `is_evicted`.
  using request_function = std::function<void(bool is_evicted)>;

  explicit handshake_scheduler(engine& io_engine) noexcept : engine_(io_engine) {}

  /// Runs `step`, which must not be queued, unless it is cancelled first.
  void schedule_step(const std::string& host, handshake_priority priority, task& step);
  /// Likewise for a function, which is destroyed without the fabric's lock.
  void schedule_request(const std::string& host, handshake_priority priority, request_function function);

  [[nodiscard]] std::size_t get_request_count() const noexcept { return owned_steps_.size(); }
  /// Requires a queued request.
  void evict_oldest_request() { run_request(owned_steps_.front(), true); }

 private:
  struct fifo_tag;

  struct host_queue : list_hook<host_queue>, list_hook<fifo_tag> {
    std::string host;
    list<task, task> steps;  // Newest first.
  };

  struct priority_level {
    /// Runs a step and returns true, or removes a host that has none.
    bool run_next_step();

    std::unordered_map<std::string, host_queue> queues;
    list<host_queue, host_queue> turns;
    list<host_queue, fifo_tag> fifo_turns;  // The same hosts, with the one that has waited longest first.
    unsigned step_count = 0;
  };

  struct owned_step {
    owned_step(handshake_scheduler& parent, request_function function) noexcept
        : parent(parent), function(std::move(function)) {}

    handshake_scheduler& parent;
    request_function function;
    std::list<owned_step>::iterator position;
    task step{[this] { parent.run_request(*this, false); }};
  };

  void run_steps();
  /// The level whose turn it is, or null if no host is queued.
  priority_level* select_level() noexcept;
  void run_request(owned_step& entry, bool is_evicted);
  void force_close() noexcept override;

  engine& engine_;
  std::list<owned_step> owned_steps_;
  std::array<priority_level, 2> levels_;  // Indexed by `handshake_priority`.
  unsigned step_count_ = 0;
  task run_task_{[this] { run_steps(); }};
  task next_pass_task_{[this] { engine_.defer_throttled(run_task_); }};
};

}  // namespace weft::detail
