#include "rpc/client_values.hpp"

#include "rpc/server_link.hpp"

namespace weft::detail::calls {

bool client_values::try_take_value(call_id call, received_message& value) {
  server_call* const existing = link_.find_call(call);
  if (!existing || !existing->try_read(value)) return false;
  if (existing->sender::is_linked()) link_.on_progress();  // Sends any credit that is due.
  return true;
}

bool client_values::try_read(call_id call, received_message& value) {
  engine& owner_engine = link_.get_engine();
  const engine::guard lock(owner_engine);
  if (!owner_engine.allow_immediate_operation(0) || !try_take_value(call, value)) return false;
  owner_engine.count_immediate_bytes(value.bytes.size());
  return true;
}

void client_values::read(call_id call, client_op& op) {
  engine& owner_engine = link_.get_engine();
  const engine::guard lock(owner_engine);
  if (try_take_value(call, op.reply)) return owner_engine.start_completed(op);
  owner_engine.start(op);
  server_call* const existing = link_.find_call(call);
  existing ? existing->read(op) : owner_engine.complete(op, status::bad_descriptor);
  link_.on_progress();
}

void client_values::cancel_reads(call_id call) noexcept {
  const engine::guard lock(link_.get_engine());
  if (const server_call* existing = link_.find_call(call)) existing->cancel_reads();
}

void client_values::cancel(operation_id id, cancel_mode /*mode*/) {
  engine& owner_engine = link_.get_engine();
  const engine::guard lock(owner_engine);
  if (operation* const op = owner_engine.find(id)) owner_engine.complete(*op, status::aborted);
}

}  // namespace weft::detail::calls
