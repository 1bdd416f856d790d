// ofi_rxm, all versions: receiving a large unexpected message uses the sender's connection, even if that has been
// freed. So a receive first peeks and claims an unexpected message to get its size. No upstream report is known.

#pragma once

#include <rdma/fabric.h>

#include <algorithm>

#include "ofi/library.hpp"

namespace weft::detail::ofi {

/// Whether `has_claimed` is known to work. It reads provider state in the context, which was checked in the source of
/// 1.17 to 2.6. On later versions a receive is posted without a peek.
inline bool is_claim_detectable() noexcept { return !is_libfabric_at_least(2, 7); }

/// Whether a peek claimed a message. `context` must have been zeroed before the peek. Reading the result from the
/// completion queue instead would admit more messages before the receive is posted.
inline bool has_claimed(const void* context) noexcept {
  return std::ranges::any_of(static_cast<const fi_context2*>(context)->internal,
                             [](const void* word) { return word != nullptr; });
}

}  // namespace weft::detail::ofi
