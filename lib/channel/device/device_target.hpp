#pragma once

#include <functional>
#include <unordered_map>

#include "channel/device/link_context.hpp"
#include "channel/device/window_allocator.hpp"
#include "memory/grant.hpp"
#include "memory/handler_deferral.hpp"

namespace weft::detail::device {

/// Serves a peer's accesses to grants of device memory. It copies between a grant and a window or an imported handle,
/// or lends the grant's own handle for reading. It holds a grant only while a request uses it.
class device_target final : private grant_user {
 public:
  /// Exposes host memory to the peer. Also returns whether that has a key. Throws `failure`.
  using window_exposer = std::function<std::pair<std::shared_ptr<grant_record>, bool>(segment memory)>;

  device_target(link_context& context, window_exposer expose_window);

  /// Throws `failure`.
  void on_request(const message_header& request, byte_reader entries);
  /// Opens a requested window, and starts the copies of the requests that have arrived. A `cancel` that arrived with
  /// one prevents it.
  void start_copies();
  /// Ends every request, except those whose copy must first finish its chunk.
  void stop_copies() noexcept;
  [[nodiscard]] bool has_requests() const noexcept { return !requests_.empty(); }
  /// Must not be called from inside the session, unless that has ended.
  void free_host_window() noexcept;

 private:
  struct open_request {
    grant_record* grant = nullptr;  // Null once it is released.
    message_type type{};
    bool is_revoked = false;
    handler_deferral deferral{};  // Of the operation whose grant has ended during `copy`.
    std::optional<cuda::copy_request> unstarted_copy{};
    std::unique_ptr<device_copy> copy{};
  };
  using request_map = std::map<std::uint64_t, open_request>;

  void on_open_window(std::uint64_t id);
  void try_open_window();
  void start_request(const message_header& request, byte_reader entries);
  void lend_handle(const message_header& request, grant_record& grant);
  std::shared_ptr<cuda::copy_buffer> select_buffer(const message_header& request);
  open_request& add_request(const message_header& request, grant_record& grant);
  void on_copied(std::uint64_t id);
  void stop_request(request_map::iterator request) noexcept;
  void finish_request(request_map::iterator request, reply_code code, std::string text = {}) noexcept;
  void release_grant(open_request& request) noexcept;
  void send_reply(std::uint64_t id, reply_code code, std::string text = {});

  void begin_revoke(grant_record& grant) override;
  void defer_for_copies(grant_record& grant, operation& op) noexcept override;
  void force_revoke(grant_record& grant) noexcept override;
  void release_revoked_grants() noexcept;

  link_context& context_;
  window_exposer expose_window_;
  request_map requests_;
  std::vector<std::uint64_t> unstarted_ids_;
  std::unordered_map<const grant_record*, std::size_t> use_counts_;
  window_allocator allocator_{context_, window_role::target};
  std::optional<std::uint64_t> window_request_id_;  // Of an `open_window` that waits for memory.
  std::shared_ptr<cuda::pinned_buffer> host_window_;
  std::shared_ptr<grant_record> window_grant_;
  std::shared_ptr<cuda::exported_buffer> device_window_;
  bool window_has_key_ = false;
  bool is_window_open_ = false;  // Otherwise the next `start_copies` frees it.
  timer revocation_timer_;
};

}  // namespace weft::detail::device
