#pragma once

#include <weft/detail/core/operation.hpp>

#include <functional>
#include <memory>

namespace weft::detail {

class engine;

/// Keeps an operation's handler from running while any copy of it exists. Destroy it under the fabric's lock, at the
/// latest when the engine stops.
using handler_deferral = std::shared_ptr<void>;

/// `op` may be pending, or ready, or inside `result_source::take_result`. It completes as usual, and nothing may change
/// its `source` afterwards. Requires the fabric's lock.
[[nodiscard]] handler_deferral defer_handler(engine& owner, operation& op);

/// As `defer_handler`, for an `op` whose handler is already in its executor's queue. It sets `op.source` until the
/// deferral ends. If that is set on the executor, call its `take_result` instead of the handler. If the handler is
/// destroyed instead, call its `abandon`, which calls `wait_for_buffers` when the thread releases the lock.
[[nodiscard]] handler_deferral defer_dispatched_handler(engine& owner, operation& op,
                                                        std::function<void()> wait_for_buffers);

}  // namespace weft::detail
