#pragma once

#include <weft/detail/check_toolchain.hpp>

#include <chrono>
#include <cstddef>

namespace weft {

/// The options with which an `rdm_endpoint` is set up.
struct rdm_options {
  /// If true, the endpoint listens, and opens a channel to each peer on demand. That provides flow control, exact
  /// revocation, and events when a peer joins, restarts or leaves. If false, it is a plain `FI_EP_RDM` endpoint that
  /// adds nothing on the wire, and each side must call `add_peer` with the other's address. Both sides must use the
  /// same value.
  bool introductions = true;

  /// Applies only if `introductions` is false. If true, transfers pass the caller's buffers directly to the provider,
  /// and cancelling one that is in progress closes the endpoint.
  bool zero_copy = false;

  /// The maximum number of bytes of unmatched messages that this endpoint buffers per peer, from 4 KiB to 1 GiB. Each
  /// message counts as its size plus 256 bytes.
  std::size_t receive_window = std::size_t{2} << 20U;

  /// A peer that is unreachable for this long is considered to have left. Zero disables the timeout. A peer that merely
  /// does not run its `io_context` is still reachable.
  std::chrono::milliseconds peer_timeout{5000};

  /// The maximum number of peers for incoming handshakes. While the endpoint has this many peers, the handshake of an
  /// unknown peer waits.
  std::size_t max_peers = 4096;

  /// The maximum size of a message for which a receive without a buffer allocates memory, in bytes.
  std::size_t max_message_size = std::size_t{1} << 30U;

  /// How long the endpoint continues to deliver the sends that had completed, after `close` or `remove_peer`.
  std::chrono::milliseconds linger{10'000};

  /// If true, a channel that this endpoint opens to a peer on the wildcard address gets a rail on each subnet that the
  /// two hosts share, as with `channel_options::discover_rails`. Applies only if `introductions` is true.
  bool discover_rails = false;
};

}  // namespace weft
