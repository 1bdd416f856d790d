#pragma once

#include "base/node_allocated.hpp"
#include "rpc/protocol/fragments.hpp"
#include "rpc/protocol/large_value_budget.hpp"
#include "rpc/protocol/value_queue.hpp"

namespace weft::detail::calls {

/// The client's end of its own stream. It must not outlive its session.
class value_sender : public node_allocated {
 public:
  value_sender(host& owner_host, link& connection_link, large_value_budget& budget, std::uint32_t slot) noexcept
      : host_(owner_host), link_(connection_link), budget_(budget), slot_(slot) {}

  /// Queues or rejects a write. If `may_send`, the link is writable and no other frame waits for it.
  void write(stream_write& op, bool may_send);
  /// Sends `value` if it fits one frame and need not wait. Requires what `may_send` means for `write`.
  bool try_write(encoded_bytes& value);
  /// Ends the stream after the queued writes.
  void finish() noexcept {
    if (state_ == state::open) state_ = state::finishing;
  }
  /// Returns null if no write is pending.
  [[nodiscard]] stream_write* get_first_write() const noexcept { return static_cast<stream_write*>(writes_.front()); }
  /// Sends nothing more. The server may still return credit.
  void stop() noexcept;

  /// Returns whether this has freed a part of the budget. Throws `failure`.
  bool add_credit(std::uint64_t credit);
  [[nodiscard]] bool has_reservation() const noexcept { return large_value_ != nullptr; }

  [[nodiscard]] bool has_frame() const noexcept;
  /// Requires `has_frame()`.
  void send_frame();

 private:
  enum class state : std::uint8_t { open, finishing, finished, stopped };

  [[nodiscard]] bool can_send_now(std::size_t size) const noexcept;
  void send_value(encoded_bytes& value);
  void complete_write(stream_write& op);

  host& host_;
  link& link_;
  large_value_budget& budget_;
  large_value_budget::reservation large_value_;
  const std::uint32_t slot_;
  state state_ = state::open;
  stream_credit credit_;
  list<operation> writes_;
  encoded_bytes outgoing_bytes_;
  outgoing_message outgoing_;
};

}  // namespace weft::detail::calls
