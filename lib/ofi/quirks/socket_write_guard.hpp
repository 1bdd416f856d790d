// From 1.17 to 2.8, if a socket write fails with EFAULT, the tcp provider drops the rest of that transfer and starts
// the next one on the same socket. The peer then takes later bytes for the missing ones, or waits for ever. No upstream
// report is known.
//
// No libfabric call can prevent that. The provider continues before it returns, and reports no completion for a read
// response. So weft wraps the provider's calls of `send` and `sendmsg`, and shuts the socket down on that error.

#pragma once

namespace weft::detail::ofi {

/// Installs the wrappers, once for each process. Returns false if that is impossible, as with a static libfabric.
bool guard_socket_writes() noexcept;

}  // namespace weft::detail::ofi
