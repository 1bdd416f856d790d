#pragma once

#include <weft/detail/core/object_core.hpp>

#include <boost/intrusive/set_hook.hpp>

#include <chrono>
#include <memory>

namespace weft::detail {

/// A time limit that the engine enforces: at `expiry` it sends a terminal cancellation for operation `id` to `owner`.
struct operation_timeout : boost::intrusive::set_base_hook<> {
  std::chrono::steady_clock::duration length{};
  std::chrono::steady_clock::time_point expiry;  ///< Set by the engine, unless the operation completes at once.
  std::weak_ptr<cancellable> owner;
  operation_id id = operation_id::none;
  bool has_expired = false;  ///< Constant once the operation has completed.
};

}  // namespace weft::detail
