#include "engine/timeout_queue.hpp"

#include "engine/engine.hpp"

namespace weft::detail {

timeout_queue::timeout_queue(engine& owner) : engine_(owner), timer_(owner, [this] { on_timer(); }) {
  finish = [](operation& op, completion_action action) {
    constexpr int max_cancellations_per_pass = 128;
    if (action == completion_action::destroy) return;
    for (int count = 0; count < max_cancellations_per_pass && static_cast<timeout_queue&>(op).cancel_next(); ++count) {
    }
  };
}

void timeout_queue::set_timer() noexcept {
  if (timeouts_.empty()) return timer_.cancel();
  timer_expiry_ = timeouts_.begin()->expiry;
  timer_.expire_at(timer_expiry_);
}

void timeout_queue::on_timer() noexcept {
  if (timeouts_.empty() || timeouts_.begin()->expiry > timer_expiry_) return set_timer();
  if (is_linked()) return;
  engine_.start(*this);
  engine_.complete(*this, status::ok);
}

bool timeout_queue::cancel_next() {
  std::shared_ptr<cancellable> owner;
  operation_id expired_id{};
  {
    const engine::guard lock(engine_);
    const bool has_expired = !timeouts_.empty() && timeouts_.begin()->expiry <= clock::now();
    if (has_expired) {
      operation_timeout& timeout = *timeouts_.begin();
      timeout.has_expired = true;
      owner = timeout.owner.lock();
      expired_id = timeout.id;
      remove(timeout);
    }
    set_timer();
    if (!has_expired) return false;
  }
  if (owner) owner->cancel(expired_id, cancel_mode::terminal);
  return true;
}

}  // namespace weft::detail
