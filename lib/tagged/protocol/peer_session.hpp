#pragma once

#include "tagged/protocol/link_session.hpp"

namespace weft::detail::tagged {

/// A peer across its successive links: the operations that wait for a link, the choice of one link, and the events.
///
/// No operation starts on a link before both introductions have arrived, so a rejected or failed handshake loses
/// nothing.
class peer_session {
 public:
  peer_session(session_context& context, peer_handle handle) noexcept : context_(context), handle_(std::move(handle)) {}

  [[nodiscard]] const peer_handle& get_handle() const noexcept { return handle_; }
  [[nodiscard]] link_session* get_link() const noexcept { return link_; }
  [[nodiscard]] bool has_waiting_operations() const noexcept { return !sends_.empty() || !accesses_.empty(); }
  [[nodiscard]] bool needs_link() const noexcept { return !link_ && (is_present_ || has_waiting_operations()); }

  /// Takes a `tagged_transfer`, which is a send or a flush, or a `remote_transfer`.
  void start(transfer& op);
  /// Instead of `start`, if `op` is a short send that needs no wait. The caller then completes it. `try_write` takes
  /// one channel message for the link, or returns false.
  [[gnu::always_inline]] bool try_send_short(const tagged_transfer& op, auto try_write) {
    return link_ && sends_.empty() && link_->try_send_short(op, try_write);
  }
  /// Starts the operations that can, or else asks for a link.
  void resume();
  void cancel(transfer& op);
  void cancel_all();
  /// Completes the operations that wait for a link.
  void fail_waiting(status error);
  /// Aborts all operations, and closes the link.
  void leave();

  /// A channel to the peer has connected. `local_address` is this endpoint's address for the peer.
  void on_connected(link_session& link, const std::string& local_address);
  /// Call if no link has opened within the timeout after `on_disconnected`.
  void on_absent();

 protected:
  ~peer_session() { WEFT_ASSERT(!link_); }

  /// Operations wait, or the state has changed, and no link is usable. Must arrange for `on_connected` if `needs_link`.
  virtual void on_waiting() = 0;
  virtual void on_opened() = 0;
  /// The link has failed, but the peer may still be there.
  virtual void on_disconnected() = 0;
  virtual void on_change(peer_change change) = 0;

 private:
  friend link_session;
  void on_introduction(link_session& link);
  void open_link();
  void on_lost(status cause, bool was_open);

  session_context& context_;
  const peer_handle handle_;
  link_session* link_ = nullptr;
  link_session* fallback_link_ = nullptr;  // The peer's link, while it may still refuse `link_`.
  list<operation> sends_;
  list<operation> accesses_;
  incarnation incarnation_ = incarnation::unknown;
  bool is_present_ = false;      // Whether it has joined, and not left.
  bool has_lost_sends_ = false;  // Whether a successful send may not have arrived, and no flush has failed for it.
};

[[gnu::always_inline]] inline tagged_transfer* link_session::try_deliver(const_segment frame) {
  if (frame.size() < message_header_size || state_ != state::open) return nullptr;
  frame_type type{};
  std::uint64_t tag = 0;
  byte_reader{frame.first<message_header_size>()}(type, tag);
  const const_segment data = frame.subspan(message_header_size);
  const std::size_t cost = message_overhead + data.size();
  if (type != frame_type::message || used_space_ + cost > context_.window) return nullptr;
  tagged_transfer* const op = context_.matcher.try_take_receive(peer_->get_handle(), tag, data.size());
  if (!op) return nullptr;
  used_space_ += cost;
  free_space(cost);
  std::memcpy(op->buffers.front().data(), data.data(), data.size());
  return op;
}

}  // namespace weft::detail::tagged
