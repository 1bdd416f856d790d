#pragma once

#include <cstddef>
#include <optional>
#include <set>
#include <unordered_map>

#include "channel/protocol/session_context.hpp"

namespace weft::detail::protocol {

/// The target side of remote access: issues keys for local grants, applies atomics, and negotiates revocations.
class target {
 public:
  explicit target(session_context& context) noexcept : context_(context) {}

  /// Calls `session_host::on_revoked` once the peer can no longer access `grant`.
  void revoke(grant_id grant);

  std::optional<frame::key> issue_key(grant_id grant);

  /// The bulk rails on which the peer has a key for `grant`.
  [[nodiscard]] std::vector<rail_id> get_key_rails(grant_id grant) const;
  /// Whether `grant` was in use on a rail that has closed, and its memory is no longer accessible.
  bool has_memory_fault(grant_id id, const grant_view& grant);
  /// Removes all state of `grant`, without calling `session_host::on_revoked`.
  void remove_grant(grant_id grant) noexcept;

  /// Appends to `rails` those on which the peer has kept a revoked grant's key for longer than `reclaim_delay`.
  void collect_overdue_rails(time_point now, std::vector<rail_id>& rails);
  /// Completes the revocations whose keys were all on rails that have since closed.
  void finish_released();

  /// Sends the peer a flush key for `new_rail`, if puts on it need a flushing read.
  void on_rail_attached(const rail_state& new_rail);
  void on_rail_lost(rail_id id) noexcept;

  // The frame handlers throw `failure`.
  void on(const frame::lookup& request);
  void on(const frame::atomic& request);
  void on(const frame::revoked& response);
  void on(const frame::grant_release& notification);

 private:
  struct revocation {
    grant_id grant;
    time_point deadline;
  };

  /// The keys that the peer holds for one grant.
  struct issued_keys {
    std::vector<rail_id> rails;  // May include closed rails.
    bool was_released = false;   // A grant that is looked up again after a release is probably used often.
  };

  void send_revokes();
  void complete_if_unreferenced(grant_id grant);
  void complete_revocation(grant_id grant);

  session_context& context_;
  std::unordered_map<grant_id, issued_keys> keys_;

  // A revocation can complete unacknowledged, so the three queues may name grants that are no longer in `revoking_`.
  std::set<grant_id> revoking_;
  ring_buffer<revocation> reclaim_queue_;
  std::vector<grant_id> sent_revokes_;
  ring_buffer<grant_id> unsent_revokes_;
  std::vector<registered_memory> flush_bytes_;  // Indexed by path.
};

}  // namespace weft::detail::protocol
