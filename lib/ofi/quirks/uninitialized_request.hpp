// psm3 over sockets, libfabric 2.2: when a send finds its connection reset, psm3_mq_isend2 still writes through the
// request pointer, which is an uninitialized variable on the stack of psmx3_send_generic. So a killed peer can crash
// its sender. No upstream report is known.

#pragma once

#include <array>
#include <cstddef>

namespace weft::detail::ofi {

/// Call immediately before a post. Fills the stack below the caller with pointers to scratch memory.
[[gnu::noinline, gnu::no_sanitize_address]] inline void preset_request_pointer() noexcept {
  static thread_local std::array<std::byte, 512> scratch;
  void* volatile stack[128];  // NOLINT(modernize-avoid-c-arrays): it must be the frame itself, at any optimisation
  for (void* volatile& word : stack) word = scratch.data();
}

}  // namespace weft::detail::ofi
