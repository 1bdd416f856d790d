#pragma once

#include "base/ring_buffer.hpp"
#include "rpc/protocol/host.hpp"
#include "rpc/protocol/link.hpp"

namespace weft::detail::calls {

/// The receiving end of a stream, on either side: the unread values, the pending reads and the sender's credit.
class value_queue {
 public:
  /// Counts a value whose first frame has arrived. Throws `failure` if the sender had no credit.
  void consume_credit(std::size_t size) {
    if (unreturned_credit_ >= stream_window) {
      throw_protocol_violation("value with {} bytes outstanding exceeds stream window {}", unreturned_credit_,
                               stream_window);
    }
    unreturned_credit_ += get_credit_cost(size);
  }

  void add_value(received_message value) { values_.push_back(std::move(value)); }
  void discard_values() noexcept { values_.clear(); }
  [[nodiscard]] bool has_values() const noexcept { return !values_.empty(); }

  void add_read(client_op& op) noexcept { reads_.push_back(op); }
  /// Returns null if no read is pending.
  [[nodiscard]] client_op* get_first_read() const noexcept { return static_cast<client_op*>(reads_.front()); }

  /// Requires `has_values()`, which implies that no read is pending, except inside `deliver_values`.
  received_message take_value() noexcept {
    received_message value = values_.pop_front();
    pending_credit_ += get_credit_cost(value.bytes.size());
    return value;
  }

  /// Completes reads until no read or no value is left.
  void deliver_values(host& owner_host) {
    while (!reads_.empty() && !values_.empty()) {
      client_op& op = *get_first_read();
      op.reply = take_value();
      owner_host.finish_operation(op, status::ok);
    }
  }

  void fail_reads(host& owner_host, status result) const {
    while (operation* op = reads_.front()) owner_host.finish_operation(*op, result);
  }

  [[nodiscard]] bool is_credit_due() const noexcept { return pending_credit_ >= stream_window / 2; }
  void send_credit(link& connection_link, std::uint32_t slot) {
    unreturned_credit_ -= pending_credit_;
    connection_link.send_fields(frame_type::credit, slot, std::exchange(pending_credit_, 0));
  }

 private:
  list<operation> reads_;
  ring_buffer<received_message> values_;
  std::uint64_t unreturned_credit_ = 0;
  std::uint64_t pending_credit_ = 0;  // The part of `unreturned_credit_` whose values have been read.
};

/// The sending end's count of a stream's window.
class stream_credit {
 public:
  [[nodiscard]] bool is_available() const noexcept { return outstanding_ < stream_window; }
  void consume(std::size_t value_size) noexcept { outstanding_ += get_credit_cost(value_size); }

  /// Throws `failure`.
  void add(std::uint64_t credit) {
    if (credit > outstanding_)
      throw_protocol_violation("returned credit {} exceeds outstanding credit {}", credit, outstanding_);
    outstanding_ -= credit;
  }

 private:
  std::uint64_t outstanding_ = 0;
};

}  // namespace weft::detail::calls
