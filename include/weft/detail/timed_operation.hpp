// `with_timeout` on weft's own operations. The fabric keeps their deadlines, and their cancellation is thread-safe, so
// they need no timer, no shared state and no executor of their own.

#pragma once

#include <weft/detail/access.hpp>
#include <weft/detail/core/operation_timeout.hpp>
#include <weft/detail/launch.hpp>
#include <weft/fabric.hpp>

#include <boost/asio/error.hpp>

#include <algorithm>
#include <chrono>
#include <memory>
#include <tuple>
#include <utility>

namespace weft::detail {

template <class Op>
struct timed_op : Op {
  auto make_arguments() {
    auto arguments = Op::make_arguments();
    error_code& ec = std::get<0>(arguments);
    if (time_limit.has_expired && ec == asio::error::operation_aborted) ec = asio::error::timed_out;
    return arguments;
  }

  operation_timeout time_limit;
};

/// Starts an operation of type `Op` on an `io_handle`, with a timeout. The maximum duration means none.
template <class Op, class Handle>
struct timed_operation_initiation {
  using clock = std::chrono::steady_clock;
  using executor_type = asio::any_io_executor;
  [[nodiscard]] executor_type get_executor() const noexcept { return handle->get_executor(); }

  void set_timeout(clock::duration other_timeout) noexcept { timeout = std::min(timeout, other_timeout); }

  template <class Handler, class Start, class Buffers>
  void operator()(Handler&& handler, Start start, const Buffers& buffers) const {
    auto start_with_timeout = [&](auto& core, timed_op<Op>& op) {
      if (timeout != clock::duration::max()) {
        if (op.id == operation_id::none) op.id = allocate_operation_id();
        op.time_limit.length = timeout;
        op.time_limit.owner = handle->core();
        op.time_limit.id = op.id;
        op.timeout = &op.time_limit;
      }
      start(core, static_cast<Op&>(op));
    };
    start_operation<timed_op<Op>>(std::forward<Handler>(handler), access::core(handle->get_fabric()),
                                  handle->get_executor(), handle->core(), buffers, start_with_timeout);
  }

  Handle* handle;
  clock::duration timeout = clock::duration::max();
};

}  // namespace weft::detail
