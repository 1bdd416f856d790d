// verbs resolves a peer's address synchronously, which blocks for 2 s if the host does not respond.
//
// - 1.17 to 1.20: ofi_rxm resolves in each send that opens a connection. 1.21 made that asynchronous.
// - From 2.2: fi_getinfo resolves under a mutex that every accept needs. No upstream report is known.
//
// So weft first resolves through librdmacm on another thread. The kernel caches the result for the provider's call.

#pragma once

#include <optional>

#include "ofi/socket_address.hpp"

namespace weft::detail::ofi {

/// True only if address resolution of `peer`, or of its gateway, timed out. Blocks. Thread-safe.
bool is_host_unresponsive(const socket_address& peer, const std::optional<socket_address>& source);

}  // namespace weft::detail::ofi
