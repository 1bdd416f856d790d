#pragma once

#include <weft/detail/check_toolchain.hpp>
#include <weft/detail/core/device_core.hpp>
#include <weft/detail/launch.hpp>
#include <weft/fabric.hpp>

#include <memory>
#include <utility>

namespace weft::detail {

struct stream_wait_initiation {
  using executor_type = asio::any_io_executor;
  [[nodiscard]] executor_type get_executor() const noexcept { return owner.get_executor(); }

  template <class Handler>
  void operator()(Handler&& handler, void* stream) const {
    auto start = [stream](stream_waiter_core& core, operation& op) { core.wait(op, stream); };
    start_operation<plain_op>(std::forward<Handler>(handler), access::core(owner), get_executor(),
                              get_stream_waiter(access::core(owner)), no_buffers(), start);
  }

  fabric owner;
};

}  // namespace weft::detail

namespace weft::cuda {

/// Waits until the work that has been submitted to `stream` so far has finished, without blocking the event loop. Await
/// it before you send what a kernel produces, or overwrite what a kernel reads.
///
/// @param stream A `cudaStream_t` or a `CUstream`. Null is the default stream of the calling thread's CUDA context.
/// @par Completion signature
/// `void(error_code)`
/// @par Errors
/// - `io_error`: the stream is invalid, or its work has failed. `fabric_options::log` gets the CUDA error.
/// - `operation_not_supported`: the CUDA driver is not installed.
/// @par Cancellation
/// All cancellation types work. Only the wait is cancelled, and the stream's work continues.
template <class Token = boost::asio::deferred_t>
auto async_wait(const fabric& fabric, void* stream, Token&& token = {}) {
  return boost::asio::async_initiate<Token, void(error_code)>(detail::stream_wait_initiation{fabric}, token, stream);
}

}  // namespace weft::cuda
