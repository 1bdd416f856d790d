// The workloads of weft::rpc.

#pragma once

#include <cstddef>

#include "on_asio/implementations.hpp"

namespace bench::on_asio {

struct call_style {
  std::size_t depth = 1;  ///< Coroutines, each with one call outstanding.
  bool deadline = false;
  bool coroutine_handler = false;
  bool callbacks = false;          ///< The client starts each call from the previous one's callback.
  bool metadata = false;           ///< Each call has one metadata entry, which an interceptor checks.
  std::size_t server_threads = 0;  ///< If not 0, the handlers run on a fabric with this many threads.
};

/// The request and the reply are 64 bytes in a `std::array`.
implementation small_calls(const configuration& config, call_style style = {});

/// The request and the reply are `session::size()` bytes in a `std::string`.
implementation sized_calls(const configuration& config, call_style style);

/// One stream of values that have `session::size()` bytes in a `std::string`.
implementation stream_values(const configuration& config);

/// One client stream of values that have 64 bytes in a `std::array`. If `should_try_first`, both sides suspend only
/// when `try_write` or `try_read` declines.
implementation client_stream_values(const configuration& config, bool should_try_first);

/// The handler puts `session::size()` bytes into a `writable`. Both sides use a `memory_region`.
implementation writable_calls(const configuration& config);

/// Each batch starts `length` calls to a handler that never returns, and cancels them newest first. Both sides run on
/// one thread.
implementation cancelled_calls(std::size_t length);

}  // namespace bench::on_asio
