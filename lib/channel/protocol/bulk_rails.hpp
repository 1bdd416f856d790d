#pragma once

#include <memory>
#include <string>
#include <vector>

#include "channel/protocol/packetiser.hpp"

namespace weft::detail::protocol {

/// Tracks the bulk rails: a second rail on each path, which carries RMA and is opened on first use.
///
/// Messages then never wait behind bulk data. Closing a bulk rail reclaims every buffer from the provider and the peer
/// without the peer's cooperation, while the channel stays open. A main rail never carries RMA: without a bulk rail,
/// data is copied through frames. The session, not this class, closes rails.
class bulk_rails {
 public:
  bulk_rails(session_host& host, session_clock& time, packetiser& packets,
             const negotiated_parameters& parameters) noexcept
      : host_(host), time_(time), packets_(packets), parameters_(parameters) {}

  /// The bulk rail on the path of `main`, `main` itself if data must be copied through frames, or null if the path
  /// cannot be used now.
  rail_state* select_rail(rail_state& main);
  /// `main` if it is the primary rail, which carries all frames, and otherwise null.
  [[nodiscard]] rail_state* select_for_copying(rail_state& main) const noexcept {
    return &main == packets_.get_rails().front().get() ? &main : nullptr;
  }

  /// These return null if there is no such rail. `find` also finds main rails.
  [[nodiscard]] rail_state* find(rail_id id) const noexcept;
  [[nodiscard]] rail_state* find_on_path(std::size_t index) const noexcept;
  [[nodiscard]] rail_state& get_state(const rail& transport) const noexcept;

  rail_state& attach(rail_id id, rail& transport);
  /// Sends `ready` for a newly attached rail. Returns false if the rail is obsolete.
  bool announce_ready(rail_state& added);

  enum class close_reason { reclaimed, failed };
  /// Records that this side closed rail `id`, or that the peer closed one that this side does not have.
  void detach(rail_id id, close_reason cause);
  /// Resets a path that has lost its main rail. Its bulk rail must already be detached.
  void reset_path(std::size_t index, bool ends_dialling) noexcept;
  void clear() noexcept { paths_.clear(); }

  /// A chunk has completed on rail `id`, which resets the path's failure count.
  void on_success(rail_id id) noexcept {
    if (is_bulk(id)) paths_[get_path_index(id)].consecutive_failures = 0;
  }

  /// A transfer has ended early. It may have caused the latest failures, and will not be retried.
  void reset_failure_counts() noexcept {
    for (path& rail_path : paths_) rail_path.consecutive_failures = 0;
  }

  void on_dial_failed(std::size_t index, const failure& cause);
  /// Handles every event but `reclaimed`. Throws `failure`.
  void on(const frame::bulk_rail& frame);

 private:
  struct path {
    std::unique_ptr<rail_state> open_rail;
    frame::bulk_rail peer_ready;  // May arrive before this side has attached the rail.
    rail_id last_closed = rail_id::none;
    bool is_requested = false;
    bool is_dialling = false;
    unsigned failed_dial_count = 0;
    unsigned consecutive_failures = 0;
    std::optional<time_point> copy_start_time;  // From then on, transfers no longer wait for the rail to open.
    time_point retry_time;
  };

  path& get_path(std::size_t index);
  void request_rail(const rail_state& main);
  std::optional<frame::bulk_rail> make_invitation(const rail_state& main);
  void dial_rail(const rail_state& main, std::uint16_t port);
  void fall_back(path& rail_path, const std::string& reason);
  static void update_ready_state(path& rail_path) noexcept;

  session_host& host_;
  session_clock& time_;
  packetiser& packets_;
  const negotiated_parameters& parameters_;
  std::vector<path> paths_;
};

}  // namespace weft::detail::protocol
