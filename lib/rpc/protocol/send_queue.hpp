#pragma once

#include "base/list.hpp"
#include "rpc/protocol/link.hpp"

namespace weft::detail::calls {

/// A source of frames. It builds a frame only when the link is writable, so the queue holds senders instead of frames.
class sender : public list_hook<sender> {
 public:
  enum class pending_frame { none, short_frame, fragment };

  [[nodiscard]] virtual pending_frame get_pending_frame() const noexcept = 0;
  /// Sends at most one frame, then reschedules or destroys itself.
  virtual void send_next() = 0;

 protected:
  ~sender() = default;
};

/// Schedules a link's senders round-robin. Short frames have priority, but every `short_frames_per_fragment`-th turn
/// goes to a fragment.
class send_queue {
 public:
  explicit send_queue(link& connection_link) noexcept : link_(connection_link) {}

  void schedule(sender& frame_sender) noexcept {
    const sender::pending_frame next = frame_sender.get_pending_frame();
    if (next == sender::pending_frame::none) return frame_sender.unlink();
    (next == sender::pending_frame::short_frame ? short_frame_senders_ : fragment_senders_).push_back(frame_sender);
  }

  /// Whether a frame that is sent now, without being scheduled, overtakes no other.
  [[nodiscard]] bool can_bypass() const noexcept { return link_.is_writable() && is_empty(); }

  void process_send_queue() {
    if (!is_empty()) send_scheduled_frames();
  }

 private:
  static constexpr unsigned short_frames_per_fragment = 32;

  [[nodiscard]] bool is_empty() const noexcept { return short_frame_senders_.empty() && fragment_senders_.empty(); }

  [[gnu::noinline]] void send_scheduled_frames() {
    while (link_.is_writable()) {
      const bool is_fragment_turn =
          short_frame_senders_.empty() ||
          (!fragment_senders_.empty() && ++short_frame_count_ % short_frames_per_fragment == 0);
      sender* next = (is_fragment_turn ? fragment_senders_ : short_frame_senders_).pop_front();
      if (!next) return;
      next->send_next();
    }
  }

  link& link_;
  list<sender, sender> short_frame_senders_;
  list<sender, sender> fragment_senders_;
  unsigned short_frame_count_ = 0;
};

}  // namespace weft::detail::calls
