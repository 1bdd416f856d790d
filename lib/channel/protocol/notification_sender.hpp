#pragma once

#include <memory>
#include <unordered_map>

#include "base/ring_buffer.hpp"
#include "channel/protocol/session_context.hpp"

namespace weft::detail::protocol {

/// Sends the notification of each put whose data is in the peer's memory, and then completes the put.
///
/// A notification is a frame, so it arrives exactly once, whichever rails have carried or repeated the data. It needs
/// credit for its grant, which is requested while the data is in flight and so adds no round trip.
class notification_sender {
 public:
  explicit notification_sender(session_context& context) noexcept : context_(context) {}

  /// Requests credit for `grant`, if that is low. Called when a put with a notification starts.
  void prepare(grant_id grant);
  /// Completes `op` once its notification is queued. Until then, a cancellation only has to unlink it.
  void send(remote_transfer& op);
  void cancel_all(status error);

  /// Whether any put that waits for credit satisfies `predicate`.
  [[nodiscard]] bool has_waiting(auto predicate) const {
    if (!state_) return false;
    for (const auto& [grant, puts] : state_->waiting) {
      for (const operation& op : puts) {
        if (predicate(op)) return true;
      }
    }
    return false;
  }
  /// Whether the notification of a completed put is still unacknowledged.
  [[nodiscard]] bool is_delivering() const noexcept {
    return context_.packets.get_acknowledged_sequence() < last_packet_;
  }

  // These throw `failure`.
  void on(const frame::notification_credit& credit);
  void on(const frame::notification_reply& response);

 private:
  struct grant_credit {
    std::size_t count = 0;
    bool is_requested = false;  // From `prepare` until nonzero credit arrives.
  };

  struct state {
    std::unordered_map<grant_id, grant_credit> credits;  // An entry lasts until the peer reports the end of its grant.
    std::unordered_map<grant_id, list<operation>> waiting;
    list<operation> current;  // The put in `send`.
    ring_buffer<grant_id> unsent_requests;
    std::size_t pending_request_count = 0;
  };

  void send_requests();
  void notify(remote_transfer& op, grant_credit& credit);

  session_context& context_;
  std::unique_ptr<state> state_;  // Allocated by the first `prepare`, since most channels never notify.
  std::uint64_t last_packet_ = 0;
};

}  // namespace weft::detail::protocol
