#include "transport/handshake_scheduler.hpp"

namespace weft::detail {
namespace {

// A pass reads up to 32 connection requests, which takes about 1 ms.
constexpr std::chrono::microseconds handshake_time_slice{100};
// One step in this many is the oldest of the host that has waited longest.
constexpr unsigned fifo_step_interval = 8;
// While both priorities have steps, one step in this many has the low one.
constexpr unsigned low_priority_interval = 4;

}  // namespace

void handshake_scheduler::schedule_step(const std::string& host, handshake_priority priority, task& step) {
  priority_level& level = levels_[std::to_underlying(priority)];
  host_queue& queue = level.queues[host];
  if (queue.steps.empty()) {
    queue.host = host;
    level.turns.push_front(queue);
    level.fifo_turns.push_back(queue);
  }
  queue.steps.push_front(step);
  if (!run_task_.is_linked() && !next_pass_task_.is_linked()) engine_.defer_throttled(run_task_);
}

void handshake_scheduler::schedule_request(const std::string& host, handshake_priority priority,
                                           request_function function) {
  if (!closable::is_linked()) engine_.register_closable(*this);
  const auto entry = owned_steps_.emplace(owned_steps_.end(), *this, std::move(function));
  entry->position = entry;
  schedule_step(host, priority, entry->step);
}

void handshake_scheduler::run_request(owned_step& entry, bool is_evicted) {
  entry.step.cancel();
  const auto finished = std::make_shared<std::list<owned_step>>();
  finished->splice(finished->end(), owned_steps_, entry.position);
  engine_.destroy_unlocked(finished);
  entry.function(is_evicted);
}

void handshake_scheduler::run_steps() {
  engine_.defer(next_pass_task_);
  for (const auto deadline = clock::now() + handshake_time_slice; select_level() && clock::now() < deadline;) {
    if (select_level()->run_next_step()) ++step_count_;
  }
  if (!select_level()) next_pass_task_.cancel();
}

handshake_scheduler::priority_level* handshake_scheduler::select_level() noexcept {
  auto& [high, low] = levels_;
  if (low.turns.empty()) return high.turns.empty() ? nullptr : &high;
  return high.turns.empty() || (step_count_ + 1) % low_priority_interval == 0 ? &low : &high;
}

bool handshake_scheduler::priority_level::run_next_step() {
  const bool is_fifo_turn = (step_count + 1) % fifo_step_interval == 0;
  host_queue& queue = is_fifo_turn ? fifo_turns.first() : turns.first();
  if (queue.steps.empty()) {
    queues.erase(queues.find(queue.host));
    return false;
  }
  ++step_count;
  turns.push_back(queue);
  fifo_turns.push_back(queue);
  if (is_fifo_turn) queue.steps.push_front(queue.steps.last());
  task::run_first(queue.steps);
  return true;
}

void handshake_scheduler::force_close() noexcept {
  for (priority_level& level : levels_) level.queues.clear();
  engine_.destroy_unlocked(std::make_shared<std::list<owned_step>>(std::exchange(owned_steps_, {})));
}

}  // namespace weft::detail
