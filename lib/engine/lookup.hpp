#pragma once

#include <functional>

namespace weft::detail {

/// Receives the result of a lookup, in the event loop.
using lookup_continuation = std::move_only_function<void()>;
/// A blocking call, which runs on another thread.
using lookup_function = std::move_only_function<lookup_continuation()>;

enum class lookup_kind {
  host_name,  ///< Uses only the C library's resolver, so the process may exit while it runs.
  provider,   ///< Uses libfabric or an RDMA library, so `exit` waits for it.
};

}  // namespace weft::detail
