// 1.17 to 2.6: no descriptor that libfabric creates has FD_CLOEXEC, and no call returns a tcp endpoint's socket. A
// child process would keep the port bound or the connection open. No upstream report is known.

#pragma once

#include <optional>

#include "ofi/socket_address.hpp"

namespace weft::detail::ofi {

/// Makes libfabric create its later descriptors with `FD_CLOEXEC`, unless it is a static library. Call after it has
/// loaded its providers.
void wrap_descriptor_creation() noexcept;

/// Finds the live TCP socket that connects `local` to `peer`, or that listens at `local` if there is no `peer`, and
/// sets `FD_CLOEXEC`. Returns each socket only once, and otherwise -1. Modifies no other descriptor.
int set_close_on_exec(const socket_address& local, const std::optional<socket_address>& peer);

/// The same for the socket of `endpoint`.
inline int set_close_on_exec(fid& endpoint, const std::optional<socket_address>& peer = std::nullopt) {
  const auto local = get_bound_address(endpoint);
  return local ? set_close_on_exec(*local, peer) : -1;
}

}  // namespace weft::detail::ofi
