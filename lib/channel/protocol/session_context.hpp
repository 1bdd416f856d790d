#pragma once

#include "channel/protocol/stripe_scheduler.hpp"

namespace weft::detail::protocol {

inline constexpr const char* unknown_grant_text =
    "the peer has no such grant: it has been revoked, or the ticket is from another fabric";

/// The state that the components of a session share.
struct session_context {
  session_context(session_host& owner, const negotiated_parameters& negotiated) : host(owner), parameters(negotiated) {}

  /// Completes `op`. Completions are deferred while any rail is closing, because it may still access their buffers.
  void complete(operation& op, status result) {
    op.unlink();
    complete_unlinked(op, result);
  }
  [[gnu::always_inline]] void complete_unlinked(operation& op, status result) {
    packets.is_suspended() ? defer_completion(op, result) : sink->complete(op, result);
  }
  [[gnu::noinline]] void defer_completion(operation& op, status result) {
    op.result = result;
    op.is_in_progress = true;
    deferred_completions.push_back(op);
  }
  void complete_all(list<operation>& operations, status result) {
    while (operation* op = operations.front()) complete(*op, result);
  }

  /// Schedules the closing of bulk rails that still reference a cancelled transfer's buffers. Most chunks complete well
  /// before that.
  time_point schedule_reclaim() { return time.schedule_after(std::chrono::milliseconds(30)); }

  /// Returns whether `reclaim_time` has expired, and resets it to `never` if so.
  bool consume_if_expired(time_point& reclaim_time, time_point now) {
    if (!time.has_passed(reclaim_time, now)) return false;
    reclaim_time = never;
    return true;
  }

  /// Whether an access to `grant` can have device memory on either side.
  [[nodiscard]] bool may_use_device(grant_id grant) const noexcept {
    return (std::uint64_t{*has_device_memory} | (std::to_underlying(grant) / device_grant_bit)) != 0;  // One branch.
  }

  struct closing_rail {
    rail_id id;
    const rail* transport;  ///< Null for the device copies of a session that is ending.
    status cause;
  };

  static constexpr bool unset_flag = false;

  session_host& host;
  completion_sink* sink = &host;  ///< The `device_transport` replaces it, to receive its internal accesses.
  device_transport* device = nullptr;
  const bool* has_device_memory = &unset_flag;
  const bool* is_next_handler_immediate = &unset_flag;  ///< See `engine::get_next_handler_flag`.
  const negotiated_parameters parameters;
  session_clock time{host};
  packetiser packets{time, parameters};
  bulk_rails bulk{host, time, packets, parameters};
  stripe_scheduler chunks{host, time, packets, bulk};
  std::uint64_t window_extension = 0;  ///< See `session::extend_window`.
  std::vector<closing_rail> closing_rails;
  list<operation> deferred_completions;
  std::vector<grant_id> deferred_revocations;  ///< Like completions, these are deferred while any rail is closing.
};

}  // namespace weft::detail::protocol
