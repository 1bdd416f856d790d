#pragma once

#include "base/node_allocated.hpp"
#include "rpc/protocol/fragments.hpp"
#include "rpc/protocol/large_value_budget.hpp"
#include "rpc/protocol/value_queue.hpp"

namespace weft::detail::calls {

/// The server's end of a client's stream.
class value_receiver : public node_allocated {
 public:
  value_receiver(host& owner_host, large_value_budget& budget) noexcept : host_(owner_host), budget_(budget) {}

  /// Processes a `value`, `more` or `finish` frame. Throws `failure`.
  void on_frame(frame_type type, frame_reader& in, message_bytes& frame);

  void read(client_op& op);
  bool try_read(received_message& value);
  void cancel_reads() const { values_.fail_reads(host_, status::aborted); }

  [[nodiscard]] bool is_credit_due() const noexcept { return values_.is_credit_due(); }
  void send_credit(link& connection_link, std::uint32_t slot) { values_.send_credit(connection_link, slot); }

 private:
  void begin_value(frame_reader& in, message_bytes& frame);
  void complete_reads();

  host& host_;
  large_value_budget& budget_;
  large_value_budget::reservation large_value_;
  value_queue values_;
  incoming_message incoming_;
  bool is_finished_ = false;
};

}  // namespace weft::detail::calls
