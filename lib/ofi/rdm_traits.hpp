#pragma once

#include <cstddef>
#include <string>

namespace weft::detail::ofi {

/// How a provider receives the key that the processes of a job share.
enum class job_key_format {
  none,
  bytes,     ///< As `auth_key`. Parts of it may differ between hosts.
  uuid,      ///< As `auth_key` or from an environment variable. The default depends on the user id.
  variable,  ///< Up to 32 hexadecimal digits with no separators, from an environment variable only.
};

/// Properties of a provider's connectionless endpoints, in addition to its `traits`.
struct rdm_traits {
  /// Whether an endpoint is a named file that its peers map. Such a provider checks no remote access, and sends a
  /// small message by copying it into the peer.
  bool maps_peers = false;
  /// The largest message that the provider sends eagerly, without a rendezvous with its sender.
  std::size_t eager_size = 0;
  /// Whether an address vector slot can be reused without retaining state of the previous peer.
  bool can_reuse_av_slots = true;
  /// Whether a receive that ignores tag bits also matches messages that arrived before it was posted.
  bool masks_unexpected_messages = true;
  /// Whether a connection broken by a denied access stays in use until its peer is removed and reinserted.
  bool keeps_broken_connections = false;
  /// Whether receiving a message above `eager_size` uses its sender's connection, even if that has been freed.
  bool crashes_on_orphaned_messages = false;
  /// Whether a message that is longer than its receive may never complete, or cause later messages to be lost.
  bool mishandles_truncation = false;
  /// Whether removing a peer crashes if the last connection attempt to it failed immediately or was rejected.
  bool crashes_on_idle_peers = false;
  /// Whether an endpoint keeps one connection per source, across all its local addresses. rxm rejects a second
  /// connection, and tcp usually drops the first.
  bool one_connection_per_source = false;
  /// Whether a receive also matches unexpected messages of other endpoints in its domain.
  bool shares_unexpected_queue = false;
  /// Whether a post that opens a connection blocks while the peer's host does not respond.
  bool connect_blocks = false;
  /// Whether its connections are sockets that lack `FD_CLOEXEC`.
  bool has_sockets = false;
  /// Whether a write can complete while its data is still in the target's NIC.
  bool completes_writes_early = false;
  /// Whether the first post to a peer blocks until the peer polls, and aborts the process if it never does.
  bool connects_synchronously = false;
  /// Whether a removed peer is permanently unreachable. psm3 aborts, and efa restarts its message ids while the peer
  /// does not.
  bool removal_is_final = false;
  /// Whether the provider aborts the process on an internal error, unless the endpoint has an event queue.
  bool needs_event_queue = false;
  /// Whether a send that fails immediately writes through an uninitialized pointer.
  bool uses_uninitialized_request = false;
  /// Whether closing an endpoint can block for seconds.
  bool close_blocks = false;
  /// Whether a new endpoint can get the address of a closed one, and is then unreachable from its predecessor's peers,
  /// which keep their packet numbers for that address.
  bool keeps_packet_numbers = false;
  /// Whether peers on the same host use a small shared-memory table, unless the hints have only `FI_REMOTE_COMM`.
  bool limits_local_peers = false;
  /// Whether closing a connection uses freed memory, unless the endpoint has a shared receive queue.
  bool needs_shared_receives = false;
  /// Whether a message of nearly 64 KiB is still sent eagerly.
  bool has_long_eager_messages = false;

  struct {
    job_key_format format = job_key_format::none;
    const char* variable = nullptr;
  } job_key;
};

rdm_traits get_rdm_traits(const std::string& name);

}  // namespace weft::detail::ofi
