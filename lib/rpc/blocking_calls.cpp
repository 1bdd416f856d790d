// The part of `call_host` for handlers that run on another executor than the fabric's.

#include "rpc/server_link.hpp"

namespace weft::detail::calls {

void server_link::enqueue_blocking_call(served_call& call) {
  const engine::guard lock(owner_engine_);
  static_cast<server_call&>(call).is_blocking = true;
  owner_engine_.work_started();
}

bool server_link::try_begin_blocking_call(served_call& served) {
  auto& call = static_cast<server_call&>(served);
  const engine::guard lock(owner_engine_);
  call.is_blocking = false;
  if (call_session_.begin_blocking_call(call)) return call.is_blocking = true;
  owner_engine_.work_finished();
  on_progress();
  return false;
}

std::stop_token server_link::get_stop_token(call_id call) {
  const engine::guard lock(owner_engine_);
  server_call& existing = *call_session_.find_call(call);
  if (!existing.stop_source.stop_possible()) {
    existing.stop_source = {};
    if (existing.is_cancelled()) existing.stop_source.request_stop();  // It has no callback yet.
  }
  return existing.stop_source.get_token();
}

}  // namespace weft::detail::calls
