// A link's writes and reads of device memory, which take the same paths as a channel's messages.

#include <memory>
#include <utility>

#include "channel/device/device_messages.hpp"
#include "tagged/channel_link.hpp"

namespace weft::detail::tagged {

/// Unlike `send_` and `receive_`, it completes through the engine, which defers it while a copy uses its buffers.
struct channel_link::device_operation : receive_operation {
  channel_link* link = nullptr;
  std::shared_ptr<device::device_messages> messages;  // Keeps `link` alive.
};

bool channel_link::try_start_device_operation(const transfer& op) {
  const bool is_send = op.kind == transfer::opcode::send;
  // After a cancellation, the payload may be in `messages`.
  const bool is_required =
      device_ && !is_send ? !device_->messages->can_pass_receive(op.buffers)
                          : static_cast<bool>(loop_.use_service<memory_table>().get_devices().find_usage(op.buffers));
  if (!is_required) return false;
  if (!device_)
    device_ = std::make_unique<device_state>(std::make_shared<device::device_messages>(loop_, shared_from_this()));
  device_operation& started = *std::make_unique<device_operation>().release();
  started.link = this;
  started.messages = device_->messages;
  started.kind = op.kind;
  started.buffers = op.buffers;
  started.size = op.size;
  started.finish = &finish_device_operation;
  started.id = (is_send ? device_->send_id : device_->receive_id) = allocate_operation_id();
  loop_.start(started);
  is_send ? started.messages->send(started) : started.messages->receive(started);
  return true;
}

void channel_link::finish_device_operation(operation& op, operation::completion_action action) {
  const std::unique_ptr<device_operation> finished(static_cast<device_operation*>(&op));
  if (action == operation::completion_action::destroy) op.result = status::aborted;
  operation_started = true;
  const engine::guard lock(finished->link->loop_);
  finished->link->on_device_result(*finished);
}

void channel_link::on_device_result(const transfer& op) {
  const bool is_send = op.kind == transfer::opcode::send;
  if (device_) (is_send ? device_->send_id : device_->receive_id) = operation_id::none;
  if (is_copy_error(op.result)) parent_->report("a CUDA message has failed: " + get_info().error_text);
  if (!is_send) {
    receive_.transferred = op.transferred;
    return complete(receive_, op.result);
  }
  // If the link was lost since the write succeeded, no flush would report the loss of its message.
  const bool may_be_lost = map_result(status::aborted) == status::connection_reset && has_undelivered_writes();
  mark_application_data();
  on_written(op.result == status::ok && may_be_lost ? status::aborted : op.result, is_copy_error(op.result));
  schedule_processing();
}

void channel_link::cancel_device_operation(operation_id id) {
  operation* const op = loop_.find(id);
  if (!device_->messages->try_cancel(id, op)) get_session().cancel(id, op);
}

void channel_link::close_device_state() noexcept {
  device_->messages->close();
  loop_.destroy_unlocked(std::move(device_));
}

}  // namespace weft::detail::tagged
