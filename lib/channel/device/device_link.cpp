#include "channel/device/device_link.hpp"

namespace weft::detail::device {

device_link::device_link(engine& io_engine, protocol::session& session, const connection_info& info,
                         device_target::window_exposer expose_window)
    : context_(io_engine, session, info, progress_task_), target_(context_, std::move(expose_window)) {
  context_.protocol_context.device = this;
  context_.protocol_context.sink = this;
}

void device_link::on_frame(const_segment payload) {
  byte_reader in(payload);
  const auto header = protocol::frame::read<message_header>(in);
  if (header.type < message_type::open_window || header.type > message_type::clear ||
      header.code > reply_code::unregistered) {
    protocol::throw_malformed("device message type {} or code {} is unknown", std::to_underlying(header.type),
                              std::to_underlying(header.code));
  }
  if (header.type == message_type::reply) return initiator_.on_reply(header, to_text(in.get_remaining()));
  if (header.type == message_type::close_handle) return context_.close_import(header);
  if (header.type == message_type::handle_closed) return context_.on_handle_closed(header.handle);
  target_.on_request(header, in);
}

// Every operation without a `finish` function is a transfer.
void device_link::complete(operation& op, status result) {
  auto* const access = op.finish ? nullptr : static_cast<transfer*>(&op);
  if (!access || !access->is_overhead) return context_.protocol_context.host.complete(op, result);
  initiator_.on_access_complete(static_cast<protocol::internal_access&>(op), result);
}

void device_link::make_progress() {
  if (context_.is_ending_copies) {
    context_.is_ending_copies = target_.has_requests() || initiator_.has_copies();
    if (!context_.is_ending_copies) context_.session.on_device_copies_ended();
    return;
  }
  context_.session.run_device_action([&] {
    target_.start_copies();
    initiator_.advance();
    context_.send_deferred();
  });
}

bool device_link::try_end_copies(status cause) noexcept {
  target_.stop_copies();
  initiator_.on_session_ending(cause);
  context_.is_ending_copies = target_.has_requests() || initiator_.has_copies();
  return !context_.is_ending_copies;
}

void device_link::on_session_ended() noexcept {
  target_.free_host_window();
  initiator_.free_windows();
  context_.clear();
}

}  // namespace weft::detail::device
