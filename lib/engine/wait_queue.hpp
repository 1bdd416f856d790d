#pragma once

#include <weft/detail/core/operation.hpp>

#include <algorithm>
#include <vector>

#include "engine/engine.hpp"

namespace weft::detail {

/// Operations that consume their result only when their handler runs. A ready operation stays cancellable until then,
/// and cancelling it leaves the result queued.
class wait_queue {
 public:
  explicit wait_queue(engine& owner) noexcept : engine_(owner) {}

  void push(operation& op) noexcept { waiting_.push_back(op); }

  /// The first operation that is not ready, or null.
  [[nodiscard]] operation* front() const noexcept { return waiting_.front(); }
  [[nodiscard]] std::size_t get_ready_count() const noexcept { return ready_.size(); }
  [[nodiscard]] const list<operation>& get_waiting() const noexcept { return waiting_; }

  void wake_front() {
    ready_.push_back(&waiting_.first());
    engine_.complete(*ready_.back(), status::ok);
  }

  /// Removes `op` from the ready set. Returns false if it was not ready, or has been cancelled since.
  bool claim(operation& op) noexcept { return std::erase(ready_, &op) > 0; }

  void cancel(operation_id id) noexcept {
    if (operation* op = engine_.find(id)) return engine_.complete(*op, status::aborted);
    const auto op = std::ranges::find(ready_, id, &operation::id);
    if (op == ready_.end()) return;
    (*op)->result = status::aborted;
    ready_.erase(op);
  }

  void fail_all(status error) noexcept {
    for (operation* op : ready_) op->result = error;
    ready_.clear();
    engine_.complete_all(waiting_, error);
  }

 private:
  engine& engine_;
  list<operation> waiting_;
  std::vector<operation*> ready_;
};

}  // namespace weft::detail
