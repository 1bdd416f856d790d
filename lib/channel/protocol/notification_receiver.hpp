#pragma once

#include <map>
#include <memory>

#include "channel/protocol/session_context.hpp"

namespace weft::detail::protocol {

/// Passes the peer's notifications to their grants, and gives the peer credit for them. Credit is per grant, so the
/// unread notifications of one grant never delay a put to another.
class notification_receiver {
 public:
  explicit notification_receiver(session_context& context) noexcept : context_(context) {}

  /// The application has read notifications of `grant`, after the host had no space for the peer's.
  void on_space_available(grant_id grant);
  /// Tells the peer that `grant` has ended, if it has requested credit for it. Returns whether it had.
  bool remove_grant(grant_id grant);

  /// Whether the acknowledgement of a notification has yet to be sent.
  [[nodiscard]] bool has_pending_receipt() const noexcept {
    return context_.packets.get_reported_sequence() < last_packet_;
  }

  // These throw `failure`.
  void on(const frame::notification_request& request);
  void on(const frame::notification& incoming);

 private:
  struct issued_credit {
    std::size_t count = 0;
    bool is_requested = false;  // Whether the latest request has had no credit yet.
  };

  [[nodiscard]] issued_credit* find_credit(grant_id grant) const noexcept;
  frame::notification_credit issue_credit(grant_id grant, issued_credit& credit);

  session_context& context_;
  std::unique_ptr<std::map<grant_id, issued_credit>> credits_;  // Allocated by the first request.
  std::uint64_t last_packet_ = 0;
};

}  // namespace weft::detail::protocol
