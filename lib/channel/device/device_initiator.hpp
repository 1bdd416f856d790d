#pragma once

#include <array>
#include <list>
#include <unordered_map>

#include "channel/device/link_context.hpp"
#include "channel/device/window_allocator.hpp"
#include "channel/protocol/pull.hpp"
#include "memory/registrar.hpp"

namespace weft::detail::device {

/// How a transfer's bytes travel.
enum class transfer_path : std::uint8_t {
  rdma,          ///< A NIC accesses the device memory.
  ipc_direct,    ///< The owner of the destination copies from the source's own allocation.
  ipc_buffered,  ///< It copies from a window on the source's device.
  staged,        ///< Through a pinned window on each side that has device memory.
};

/// Performs the puts, gets and pulls that have device memory on either side.
///
/// A transfer is split into parts, which are pipelined. Each part takes those of these steps that its path needs:
///
///     put:  copy to the local window -> internal put -> request that the peer copies to its grant
///     get:  request that the peer copies from its grant, or lends it -> internal get -> local copy -> release
///
/// If a path proves unavailable, the transfer starts again on the next one.
///
/// A copy through a handle reads the other process's memory, and cannot be stopped from there. If it may have read
/// after that memory was returned to its application, its destination is set to zero.
class device_initiator {
 public:
  explicit device_initiator(link_context& context);
  device_initiator(const device_initiator&) = delete;
  device_initiator& operator=(const device_initiator&) = delete;

  bool try_start(protocol::job& transfer_job, const remote_range& target, std::uint64_t offset);
  /// Starts every step that can start. Must not be called from inside the session.
  void advance();

  /// Throws `failure`.
  void on_reply(const message_header& reply, std::string_view text);
  void on_access_complete(protocol::internal_access& op, status result);
  void on_pull_progress() noexcept;
  void on_session_ending(status cause) noexcept;
  [[nodiscard]] bool has_copies() const noexcept;
  void free_windows() noexcept;

 private:
  enum class step : std::uint8_t { request, access, copy, release, clear };
  struct transfer_state;

  struct part : protocol::internal_access, list_hook<part> {
    explicit part(transfer_state& parent) noexcept : parent(parent) {}

    transfer_state& parent;
    std::optional<std::size_t> slot;
    std::vector<cuda::copy_range> ranges;  // Their offsets are in the peer's grant.
    std::uint64_t byte_count = 0;
    std::span<const step> steps;   // Those that remain.
    bool is_waiting = false;       // For the end of the first one. Otherwise it is in `ready_parts_`.
    bool needs_last_step = false;  // A `release` or a `clear`, which is due even if the transfer is draining.
    std::uint64_t request_id = 0;
    message_header reply;
    std::unique_ptr<device_copy> copy;
    std::unique_ptr<protocol::partial_pull> partial_pull;  // Performs the access, for a message in host memory.
    std::vector<segment> access_buffers;
    std::vector<std::uint64_t> access_offsets;
  };

  struct transfer_state final : protocol::job_delegate, list_hook<transfer_state> {
    transfer_state(device_initiator& owner, protocol::job& transfer_job, const remote_range& target,
                   std::uint64_t offset, device_usage usage) noexcept;
    void stop(status error) noexcept override;
    [[nodiscard]] bool is_remote_device() const noexcept { return is_device_grant(target.grant); }
    [[nodiscard]] bool is_host_message() const noexcept { return is_message && !is_remote_device(); }
    /// Whether its parts must end, because it has failed or must start again.
    [[nodiscard]] bool is_draining() const noexcept { return result != status::ok || next_path; }

    device_initiator& owner;
    protocol::job* job;  // Null once it has finished. Its parts may still wait for replies.
    const remote_range target;
    const std::uint64_t offset;
    const device_usage usage;
    const bool is_put;
    const bool is_message;
    bool has_unconfirmed_data = false;  // Copied from a borrowed grant, whose release has not succeeded.
    std::unique_ptr<device_copy> clearing_copy;
    transfer_path path{};
    std::optional<transfer_path> next_path;
    std::optional<std::string> path_error;  // Why it has left RDMA or IPC.
    status result = status::ok;
    position cursor;
    std::uint64_t assigned_bytes = 0;
    std::optional<clock::time_point> reply_deadline;  // Set when it stops.
    std::list<part> parts;
    std::list<transfer_state>::iterator self;
  };

  transfer_path select_path(const transfer_state& state);
  /// For a source on this host that is not exported.
  [[nodiscard]] transfer_path select_buffered_path() const noexcept;
  void enqueue_transfer(transfer_state& state, transfer_path path);
  void stop_transfer(transfer_state& state, status error) noexcept;
  void fail_transfer(transfer_state& state, status error, const std::string& text);
  void restart_transfer(transfer_state& state, transfer_path path) noexcept;
  void drain_parts(transfer_state& state) noexcept;
  void settle_transfer(transfer_state& state) noexcept;
  void finish_transfer(transfer_state& state) noexcept;
  [[nodiscard]] static bool uses_application_memory(const transfer_state& state) noexcept;
  bool try_start_clearing(transfer_state& state) noexcept;
  void finish_partial_pulls();

  bool try_add_part(transfer_state& state);
  bool try_open_windows(transfer_state& state);
  void on_window_reply(const message_header& reply, std::string_view text);
  static void assign_ranges(part& added, std::uint64_t max_size, std::size_t max_count);
  [[nodiscard]] static std::span<const step> get_steps(const transfer_state& state) noexcept;
  [[nodiscard]] std::uint64_t get_part_size(const transfer_state& state) const noexcept;
  [[nodiscard]] static std::uint64_t get_slot_offset(const part& current, std::size_t window_size) noexcept;
  [[nodiscard]] std::size_t get_local_window_size() const noexcept {
    return host_window_ ? host_window_->get_bytes().size() : 0;
  }

  void start_step(part& current);
  void send_request(part& current);
  void start_access(part& current);
  void start_copy(part& current);
  void on_copied(part& current);
  void end_step(part& current) noexcept;
  void remove_part(part& current) noexcept;
  void restart_without_ipc(transfer_state& state, const std::string& reason);
  void update_fence() noexcept;
  void on_reply_timer();
  void on_idle_timer();
  void start_time_slice();
  void on_slice_timer();
  void free_small_windows();
  void close_remote_windows();
  void free_host_window() noexcept;

  link_context& context_;
  std::list<transfer_state> transfers_;
  // Those with bytes that no part has. Indexed by direction and size, so that a large one blocks no small one.
  std::array<list<transfer_state, transfer_state>, 4> queues_;
  list<part, part> ready_parts_;
  std::unordered_map<std::uint64_t, part*> pending_requests_;
  std::size_t part_count_ = 0;
  std::array<bool, host_slot_count> is_slot_used_{};
  std::uint64_t last_request_id_ = 0;
  std::uint64_t last_closed_request_id_ = 0;  // Its value at the latest `close_windows`.
  bool needs_cancellations_ = false;
  bool has_pull_progress_ = false;
  bool has_fence_ = false;

  window_allocator allocator_{context_, window_role::initiator};
  std::shared_ptr<cuda::pinned_buffer> host_window_;
  std::optional<persistent_memory> host_region_;
  std::shared_ptr<cuda::exported_buffer> device_window_;
  std::optional<std::uint64_t> window_request_id_;
  grant_id remote_window_ = grant_id::none;
  std::size_t remote_window_size_ = 0;
  bool has_slice_expired_ = false;         // If so, no part starts until the small windows have been freed.
  clock::time_point buffered_retry_time_;  // `ipc_buffered` has failed, and is not used until then.
  std::optional<std::string> ipc_error_;
  std::optional<std::string> rdma_error_;
  timer reply_timer_;
  timer idle_timer_;
  timer slice_timer_;
};

}  // namespace weft::detail::device
