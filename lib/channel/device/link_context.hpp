#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "channel/device/messages.hpp"
#include "channel/protocol/session.hpp"
#include "engine/engine.hpp"
#include "memory/device_copy.hpp"

namespace weft::detail::device {

/// The state that both roles of a `device_link` share.
class link_context final : private device_memory::observer {
 public:
  link_context(engine& owner, protocol::session& channel_session, const connection_info& info, task& progress);

  /// Has the link make progress, and the session advance, once the call stack has unwound.
  void schedule_progress() noexcept {
    if (!session.has_ended() || is_ending_copies) owner_engine.defer(progress_);
  }

  /// Returns a guard whose destruction, on any thread, leads to `schedule_progress`. Throws `failure`.
  std::shared_ptr<void> make_progress_guard();

  [[nodiscard]] std::size_t get_max_trailer_size() const noexcept;
  /// Queues a message, and returns the storage for what follows its header. That is empty if the session has ended.
  segment write_message(message_header header, std::size_t trailer_size = 0);
  /// As `write_message`, at any time. `send_deferred` sends it.
  void defer_message(const message_header& header, std::string text = {});
  void send_deferred();

  std::shared_ptr<cuda::imported_buffer> import_handle(const cuda::ipc_handle& handle);
  /// Processes a `close_handle`. Throws `failure`.
  void close_import(const message_header& request);
  /// Records that the peer may open `handle`, so that it is told when to close it.
  const cuda::ipc_handle& export_handle(const cuda::ipc_handle& handle) { return *exports_.insert(handle).first; }
  /// Has the peer close the handle of `window`, and then frees it.
  void close_export(std::shared_ptr<cuda::exported_buffer>& window) noexcept;
  void on_handle_closed(const cuda::ipc_handle& handle) noexcept { closing_windows_.erase(handle); }
  void clear() noexcept;

  /// Logs `text` about this peer, unless it has done so before.
  void log_once(log_level level, const std::string& text);

  engine& owner_engine;
  protocol::session& session;
  protocol::session_context& protocol_context;
  device_table& devices;
  const bool is_same_host;
  const bool has_rdma;
  bool is_ending_copies = false;  ///< Whether the session has ended, and waits for a copy.

 private:
  void on_export_ended(const cuda::ipc_handle& handle) noexcept override;

  const std::string peer_name_;
  task& progress_;
  std::vector<std::pair<message_header, std::string>> deferred_;
  std::map<cuda::ipc_handle, std::shared_ptr<cuda::imported_buffer>> imports_;
  std::set<cuda::ipc_handle> exports_;
  // CUDA does not allow freeing an allocation whose handle is open.
  std::map<cuda::ipc_handle, std::shared_ptr<cuda::exported_buffer>> closing_windows_;
  std::shared_ptr<link_context*> open_token_ = std::make_shared<link_context*>(this);  // Reset by `clear`.
  std::set<std::string> logged_;
};

}  // namespace weft::detail::device
