#include "memory/handler_deferral.hpp"

#include <utility>

#include "engine/engine.hpp"

namespace weft::detail {
namespace {

/// Intercepts the call of an operation's `finish`, and makes the operation ready again when it is destroyed.
class deferred_handler final : public result_source {
 public:
  deferred_handler(engine& owner, operation& op)
      : engine_(owner.get_shared()),
        op_(op),
        finish_(std::exchange(op.finish, &intercept_finish)),
        source_(std::exchange(op.source, this)) {}
  deferred_handler(const deferred_handler&) = delete;
  deferred_handler& operator=(const deferred_handler&) = delete;
  ~deferred_handler() {
    op_.finish = finish_;
    op_.source = source_;
    engine_->start_completed(op_);
    engine_->work_finished();
  }

  handler_deferral self;  // Until `finish` has been intercepted.

 private:
  static void intercept_finish(operation& op, operation::completion_action /*action*/) {
    auto& deferred = static_cast<deferred_handler&>(*op.source);
    const std::shared_ptr<engine> owner = deferred.engine_;
    const engine::guard lock(*owner);
    owner->work_started();
    const handler_deferral released = std::move(deferred.self);
  }

  void take_result(operation& /*op*/) override {}
  void abandon(operation& /*op*/) noexcept override {}

  std::shared_ptr<engine> engine_;
  operation& op_;
  decltype(operation::finish) finish_;
  result_source* source_;
};

class dispatched_handler final : public result_source {
 public:
  dispatched_handler(engine& owner, operation& op, std::function<void()> wait_for_buffers)
      : engine_(owner.get_shared()), op_(&op), wait_for_buffers_(std::move(wait_for_buffers)) {
    op.source = this;
  }
  dispatched_handler(const dispatched_handler&) = delete;
  dispatched_handler& operator=(const dispatched_handler&) = delete;
  ~dispatched_handler() {
    if (op_) op_->source = nullptr;
    if (!is_dequeued_) return;
    engine_->start_completed(*op_);
    engine_->work_finished();
  }

 private:
  void take_result(operation& /*op*/) override {
    is_dequeued_ = true;
    engine_->work_started();
  }

  void abandon(operation& /*op*/) noexcept override {
    op_ = nullptr;
    engine_->destroy_unlocked({this, [wait = std::move(wait_for_buffers_)](void* /*unused*/) { wait(); }});
  }

  std::shared_ptr<engine> engine_;
  operation* op_;  // Null once it is abandoned.
  std::function<void()> wait_for_buffers_;
  bool is_dequeued_ = false;
};

}  // namespace

handler_deferral defer_dispatched_handler(engine& owner, operation& op, std::function<void()> wait_for_buffers) {
  return std::make_shared<dispatched_handler>(owner, op, std::move(wait_for_buffers));
}

handler_deferral defer_handler(engine& owner, operation& op) {
  const auto deferred = std::make_shared<deferred_handler>(owner, op);
  return deferred->self = deferred;
}

}  // namespace weft::detail
