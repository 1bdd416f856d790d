#pragma once

#include "rpc/protocol/deadline_queue.hpp"

namespace weft::detail::calls {

/// The clock, timer and completion interface of both sides. No function calls back into the protocol.
class host {
 public:
  virtual time_point now() = 0;
  /// Completes a user's operation.
  virtual void finish_operation(operation& op, status result) = 0;

  /// Ensures that `on_timer` is called no later than `expiry`. Each `on_timer` clears all earlier requests.
  void schedule_timer(time_point expiry) {
    if (expiry < timer_expiry_) arm_call_timer(timer_expiry_ = expiry);
  }
  void reset_timer_expiry() noexcept { timer_expiry_ = never; }

 protected:
  ~host() = default;

 private:
  /// Requests one `on_timer` call at `expiry`, replacing any earlier request.
  virtual void arm_call_timer(time_point expiry) = 0;

  time_point timer_expiry_ = never;
};

}  // namespace weft::detail::calls
