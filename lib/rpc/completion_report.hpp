// Reports ended calls to a server's completion observers.

#pragma once

#include "rpc/protocol/server_call.hpp"

namespace weft::detail::calls {

class server_link;

/// Schedules the observers of `call` on the fabric's executor, and then `server_link::on_call_reported`. Requires the
/// fabric's lock, and at least one observer.
[[gnu::noinline]] void report_completion(server_link& owner, std::unique_ptr<server_call> call) noexcept;

/// Stores the text of the handler's `rpc::failure` for the observers.
[[gnu::cold]] void keep_failure_text(server_call& call);

}  // namespace weft::detail::calls
