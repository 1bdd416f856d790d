#pragma once

#include <weft/detail/check_toolchain.hpp>

#include <cstdint>
#include <string>
#include <vector>

namespace weft {

/// The traffic counters of one connection or endpoint, or of all those on a NIC port.
struct traffic_stats {
  /// The number of messages sent. On a stream, it counts writes.
  std::uint64_t messages_sent = 0;
  /// The number of messages received. On a stream, it counts reads.
  std::uint64_t messages_received = 0;
  /// The bytes sent in messages, or written to a stream.
  std::uint64_t bytes_sent = 0;
  /// The bytes received in messages, or read from a stream.
  std::uint64_t bytes_received = 0;
  /// The bytes that puts wrote into peers' memory.
  std::uint64_t bytes_put = 0;
  /// The bytes that gets read from peers' memory.
  std::uint64_t bytes_got = 0;
  /// The number of atomic operations on peers' memory.
  std::uint64_t atomics = 0;
  /// The bytes that weft copied or sent inline. A byte that is copied twice counts twice. Copies of a packet into
  /// and out of a socket's buffer or a shared-memory ring are not counted.
  std::uint64_t bytes_copied = 0;
  /// The bytes for which the caller's memory was passed directly to the provider, or read in place by a peer on this
  /// host.
  std::uint64_t bytes_zero_copy = 0;
  /// The number of memory registrations that were made for a single operation. A `memory_region` avoids them; for a
  /// channel's large sends, the region needs `remote_access::read`.
  std::uint64_t registrations = 0;
  /// The number of sends that waited for flow-control credit.
  std::uint64_t credit_stalls = 0;
  /// The number of connects and endpoints that fell back from the best provider to another.
  std::uint64_t fallbacks = 0;
  /// The number of failures, other than a cancellation or an orderly shutdown.
  std::uint64_t errors = 0;
  /// The bytes of CUDA memory, on either side, that this side's operations moved through host memory.
  std::uint64_t device_bytes_staged = 0;
  /// The bytes that this side's operations moved from device to device, through CUDA IPC.
  std::uint64_t device_bytes_ipc = 0;
  /// The bytes of CUDA memory that a NIC accessed in place for this side's operations.
  std::uint64_t device_bytes_rdma = 0;

  /// Adds each counter of `other` to the matching counter of this object.
  traffic_stats& operator+=(const traffic_stats& other) noexcept;
};

/// The state and counters of one rail of a channel or stream, that is, of its connection to one of the server's
/// addresses. The counters persist when the rail is lost and reconnects.
struct rail_stats {
  std::string local_address;   ///< This side's address on the rail.
  std::string remote_address;  ///< The peer's address on the rail.
  std::string provider;        ///< The provider that carries the rail, such as `verbs` or `tcp`.
  std::string domain;          ///< The rail's NIC port: an RDMA device or a network interface.
  bool up = false;             ///< Whether the rail is connected now.
  std::uint64_t losses = 0;    ///< How often the rail has been lost.
  traffic_stats traffic;       ///< The traffic that the rail has carried.
};

/// The counters of a listener.
struct listener_stats {
  std::uint64_t requests = 0;  ///< The number of connection requests that have arrived.
  std::uint64_t accepted = 0;  ///< The number of connections that the listener's own `async_accept` has accepted.
  /// The number of handshakes that failed, never began, timed out or found the backlog full.
  std::uint64_t failed = 0;
};

/// The counters of one NIC port of a fabric, including closed connections.
struct port_stats {
  /// The provider through which the port is used, such as `verbs` or `tcp`.
  std::string provider;
  /// The name of the RDMA device or network interface. The entry named `*` counts the resources that a provider shares
  /// among all its interfaces.
  std::string domain;
  traffic_stats traffic;                ///< The traffic on the port, including that of closed connections.
  std::uint64_t connections = 0;        ///< The number of connections that are open on the port now.
  std::uint64_t completion_queues = 0;  ///< The number of completion queues that are open on the port now.
  std::uint64_t wakeups = 0;            ///< How often the descriptor of one of the port's queues woke the event loop.
  std::uint64_t registered_bytes = 0;   ///< The bytes of memory that are registered on the port now.
};

/// The counters of a fabric.
struct fabric_stats {
  std::vector<port_stats> ports;       ///< The counters of each NIC port.
  traffic_stats traffic;               ///< The sum of the traffic on all NIC ports.
  std::uint64_t wakeups = 0;           ///< How often the fabric was woken from sleep.
  std::uint64_t registered_bytes = 0;  ///< The bytes of memory that are registered now, summed over all NIC ports.
};

}  // namespace weft
