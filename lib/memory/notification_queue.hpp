#pragma once

#include <weft/detail/core/memory_core.hpp>

#include "base/ring_buffer.hpp"
#include "engine/wait_queue.hpp"

namespace weft::detail {

/// A grant's unread notifications, and the operations that wait for one. A value stays queued until its handler is
/// about to run, so a cancellation loses none. All members require the fabric's lock.
class notification_queue final : private closable {
 public:
  explicit notification_queue(engine& owner) noexcept : engine_(owner), waits_(owner) {}

  [[nodiscard]] std::size_t size() const noexcept { return values_.size(); }

  void push(std::uint64_t value) {
    values_.push_back(value);
    wake_waits();
  }

  /// `op` must have been started.
  void wait(notification_operation& op) {
    waits_.push(op);
    try {
      engine_.register_closable(*this);
    } catch (const failure& cause) {
      engine_.complete(op, cause.get_code());
    }
    wake_waits();
  }

  /// Moves the oldest value into `op`, which has completed, unless it has failed or been cancelled since.
  void take(notification_operation& op) {
    if (!waits_.claim(op)) return;
    op.value = values_.pop_front();
    wake_waits();
  }

  void abandon(notification_operation& op) {
    if (waits_.claim(op)) wake_waits();
  }

  void cancel(operation_id id) {
    waits_.cancel(id);
    wake_waits();
  }

  /// No more values will be pushed. Waits fail once the queue is empty.
  void end() {
    has_ended_ = true;
    wake_waits();
  }

  /// Aborts every wait.
  void force_close() noexcept override {
    waits_.fail_all(status::aborted);
    closable::unlink();
  }

 private:
  void wake_waits() {
    while (waits_.front() && waits_.get_ready_count() < values_.size()) waits_.wake_front();
    while (waits_.front() && has_ended_ && values_.empty()) engine_.complete(*waits_.front(), status::aborted);
  }

  engine& engine_;
  ring_buffer<std::uint64_t> values_;
  wait_queue waits_;
  bool has_ended_ = false;
};

}  // namespace weft::detail
