#include "channel/device/link_context.hpp"

#include "base/bytes.hpp"
#include "base/format.hpp"
#include "memory/registrar.hpp"
#include "transport/shm/poller.hpp"

namespace weft::detail::device {

link_context::link_context(engine& owner, protocol::session& channel_session, const connection_info& info,
                           task& progress)
    : owner_engine(owner),
      session(channel_session),
      protocol_context(channel_session.get_context()),
      devices(owner.use_service<memory_table>().get_devices()),
      is_same_host(info.provider == shm::provider_name),
      has_rdma(!is_same_host && info.limits.needs_registration && !channel_session.get_parameters().is_encrypted),
      peer_name_(info.remote.to_string()),
      progress_(progress) {
  devices.add_export_observer(*this);
}

std::shared_ptr<void> link_context::make_progress_guard() {
  return make_notifying_guard(owner_engine, [token = std::weak_ptr(open_token_)] {
    if (const auto self = token.lock()) (*self)->schedule_progress();
  });
}

std::size_t link_context::get_max_trailer_size() const noexcept {
  return protocol_context.packets.get_max_payload() - message_header::encoded_size;
}

segment link_context::write_message(message_header header, std::size_t trailer_size) {
  const std::size_t size = message_header::encoded_size + trailer_size;
  const protocol::frame::device frame{static_cast<std::uint16_t>(size)};
  protocol::packetiser& packets = protocol_context.packets;
  const bool is_response = header.type == message_type::reply || header.type == message_type::handle_closed;
  const segment payload = is_response ? packets.write_response(frame, size) : packets.write(frame, size);
  if (payload.empty()) return {};
  byte_writer out(payload.data());
  header.fields(out);
  return payload.last(trailer_size);
}

void link_context::defer_message(const message_header& header, std::string text) {
  if (session.has_ended()) return;
  deferred_.emplace_back(header, std::move(text));
  schedule_progress();
}

void link_context::send_deferred() {
  for (const auto& [header, text] : std::exchange(deferred_, {})) {
    const segment trailer = write_message(header, std::min(text.size(), get_max_trailer_size()));
    std::ranges::copy(to_bytes(text).first(trailer.size()), trailer.begin());
  }
}

std::shared_ptr<cuda::imported_buffer> link_context::import_handle(const cuda::ipc_handle& handle) {
  constexpr std::size_t max_imports = 1024;
  if (imports_.size() >= max_imports && !imports_.contains(handle)) imports_.erase(imports_.begin());
  std::shared_ptr<cuda::imported_buffer>& imported = imports_[handle];
  if (!imported) imported = std::make_shared<cuda::imported_buffer>(handle);
  return imported;
}

void link_context::close_import(const message_header& request) {
  const auto closed = imports_.extract(request.handle);
  if (request.id == 0) return;
  const message_header response{.type = message_type::handle_closed, .handle = request.handle};
  if (!closed) return defer_message(response);
  closed.mapped()->set_close_guard(make_notifying_guard(owner_engine, [token = std::weak_ptr(open_token_), response] {
    if (const auto self = token.lock()) (*self)->defer_message(response);
  }));
}

void link_context::close_export(std::shared_ptr<cuda::exported_buffer>& window) noexcept {
  constexpr std::size_t max_closing_window_count = 4;  // For a peer that does not answer.
  const auto closed = std::exchange(window, nullptr);
  if (!closed || !closed->has_handle() || exports_.erase(closed->get_handle()) == 0) return;
  if (closing_windows_.size() == max_closing_window_count) closing_windows_.erase(closing_windows_.begin());
  closing_windows_.emplace(closed->get_handle(), closed);
  defer_message({.type = message_type::close_handle, .id = 1, .handle = closed->get_handle()});
}

void link_context::on_export_ended(const cuda::ipc_handle& handle) noexcept {
  if (exports_.erase(handle) > 0) defer_message({.type = message_type::close_handle, .handle = handle});
}

void link_context::clear() noexcept {
  progress_.cancel();
  device_memory::observer::unlink();
  open_token_.reset();
  imports_.clear();
  closing_windows_.clear();
  exports_.clear();
}

void link_context::log_once(log_level level, const std::string& text) {
  constexpr std::size_t max_logged_count = 16;
  if (logged_.size() < max_logged_count && logged_.insert(text).second)
    owner_engine.log(level, format_text("CUDA transfers with {} {}", peer_name_, text));
}

}  // namespace weft::detail::device
