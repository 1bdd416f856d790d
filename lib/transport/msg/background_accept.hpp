#pragma once

#include <functional>

#include "transport/msg/msg_ep.hpp"

namespace weft::detail {

/// Accepts `incoming` without an application operation. `on_done` receives the connected endpoint, or null and the
/// error if the handshake fails or times out. If this function throws `failure`, `on_done` is not called.
void accept_in_background(engine& owner, request& incoming, const msg_ep::factory& make_endpoint,
                          std::function<void(msg_ep_ptr, status)> on_done);

}  // namespace weft::detail
