#include "channel/protocol_link.hpp"

namespace weft::detail {

void protocol_link::on_established() {
  owner_engine_.register_closable(shutdown_hook_);
  self_reference_ = shared_from_this();
  // Otherwise the cancellation of another internal operation, which passes `operation_id::none`, would match this one.
  receive_.id = allocate_operation_id();
  receive_.kind = transfer::opcode::receive;
  schedule_processing();
}

void protocol_link::on_ended(status cause, const std::string& text) {
  connection::on_ended(cause, text);
  has_ended_ = true;
  if (self_reference_) schedule_processing();
}

void protocol_link::shutdown_hook::force_close() noexcept {
  owner.get_session().fail(status::aborted, {});
  owner.has_ended_ = true;
  owner.report_loss(status::aborted, "the io_context has been destroyed");
  owner.process_events();
}

void protocol_link::report_receive_error() {
  get_session().close();
  const std::string& text = get_info().error_text;
  report_loss(receive_.result, text.empty() ? "the peer has closed the connection" : text);
}

void protocol_link::fail_connection(const failure& cause) {
  get_session().fail(cause.get_code(), cause.what());
  report_loss(cause.get_code(), cause.what());
}

void protocol_link::report_loss(status cause, const std::string& reason) {
  if (!std::exchange(is_lost_, true)) on_lost(cause, reason);
}

void protocol_link::release_self() {
  if (!self_reference_) return;
  process_task_.cancel();
  shutdown_hook_.unlink();
  owner_engine_.destroy_unlocked(std::move(self_reference_));
}

}  // namespace weft::detail
