#pragma once

#include <weft/detail/core/status.hpp>

#include <new>

namespace weft::detail {

/// For the `catch (...)` of a link's receive loop: the failure with which the current exception ends the connection.
/// Rethrows any exception other than `failure` and `std::bad_alloc`.
[[gnu::cold]] inline failure get_receive_failure() {
  try {
    throw;
  } catch (const failure& cause) {
    return cause;
  } catch (const std::bad_alloc&) {
    return {status::no_memory, "out of memory for a received message"};
  }
}

}  // namespace weft::detail
