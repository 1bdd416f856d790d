#pragma once

#include <weft/detail/check_toolchain.hpp>

namespace weft {

/// The kind of change that a `peer_event` reports.
enum class peer_change {
  joined,     ///< The peer and this endpoint have completed their handshake.
  restarted,  ///< A new endpoint has completed a handshake from the peer's address.
  left,       ///< The peer has closed, has removed this endpoint, or cannot be reached.
};

}  // namespace weft
