#pragma once

#include "transport/rail.hpp"
#include "transport/rdm_rail/peer_path.hpp"

namespace weft::detail::rdm {

/// Carries a path's messages on the bootstrap connection while the peer is not polling.
///
/// A provider may need both processes for a transfer, as psm3 does for its rendezvous and its flow control. The
/// kernel needs neither, so a sender can leave its event loop once the messages are in the socket.
class bootstrap_overflow {
 public:
  bootstrap_overflow(peer_path& path, rail& bootstrap, peer_path::owner& owner);

  [[nodiscard]] static bool is_overflow_message(const_segment message) noexcept;
  /// Throws `failure` and `std::bad_alloc`.
  void on_message(const_segment message);

  /// The path has a new message.
  void on_queued();
  /// One of its sends has completed.
  void on_progress() noexcept { has_progressed_ = true; }
  void on_writable() noexcept;
  /// Whether a message may not have reached the socket yet.
  [[nodiscard]] bool is_writing() const noexcept { return state_ != state::idle && bootstrap_->has_sends_in_flight(); }
  /// Ends all use of the bootstrap connection.
  void stop_sending() noexcept;

 private:
  ///     idle      -> diverting   no send has completed for a period
  ///     diverting -> draining    the peer has replied to a `sync`, so it is polling
  ///     draining  -> diverting   no send has completed for a period
  ///     draining  -> idle        the peer has read every diverted message, so that few arrive out of order
  enum class state : std::uint8_t { idle, diverting, draining };

  void on_stall_timer();
  void on_fragment(const_segment bytes, bool is_last);
  void on_sync_reply();
  void write_pending();
  void write(control_message::type kind, const_segment bytes = {});

  peer_path& path_;
  rail* bootstrap_;  // Null after `stop_sending`.
  peer_path::owner& owner_;
  state state_ = state::idle;
  bool has_progressed_ = false;  // Since `stall_timer_` last expired.
  bool is_sync_due_ = false;
  bool is_sync_reply_due_ = false;
  packet_ptr incoming_;  // The fragments of one message.
  timer stall_timer_;
  task write_task_{[this] { write_pending(); }};
};

}  // namespace weft::detail::rdm
