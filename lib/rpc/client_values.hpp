#pragma once

#include <weft/detail/core/rpc_core.hpp>

namespace weft::detail::calls {

class server_link;

/// Performs the handlers' reads of the values that one connection's client streams.
class client_values final : public value_source {
 public:
  explicit client_values(server_link& owner) noexcept : link_(owner) {}

  void read(call_id call, client_op& op) override;
  bool try_read(call_id call, received_message& value) override;
  void cancel_reads(call_id call) noexcept override;
  void cancel(operation_id id, cancel_mode mode) override;

 private:
  /// Requires the fabric's lock.
  bool try_take_value(call_id call, received_message& value);

  server_link& link_;
};

}  // namespace weft::detail::calls
