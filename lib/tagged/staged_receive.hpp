#pragma once

#include <weft/detail/core/rdm_core.hpp>

#include <functional>

#include "memory/device_copy.hpp"

namespace weft::detail::tagged {

/// Prepares a started receive that has device buffers. A message that arrives in host memory is copied to them before
/// the handler runs, which cannot be cancelled, and `on_staged` is called with its size. Throws `failure`.
///
/// With introductions, the receive becomes one that `is_allocating` but keeps its buffers, which only a channel writes
/// to. Otherwise the provider receives into a host mirror of them.
void stage_receive(engine& owner, tagged_transfer& op, device_usage usage, bool has_introductions,
                   std::function<void(std::size_t)> on_staged);

}  // namespace weft::detail::tagged
