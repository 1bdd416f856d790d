#pragma once

#include <weft/detail/check_toolchain.hpp>

#include <chrono>
#include <cstddef>

namespace weft {

/// The options of one side of a `channel` or `stream`. The two sides may use different values.
struct channel_options {
  /// The connection fails with `timed_out` if nothing arrives from the peer for this long. The minimum is 20 ms, and
  /// zero disables the timeout. A peer sends heartbeats whenever its `io_context` runs, even with no receive pending.
  std::chrono::milliseconds peer_timeout{10'000};

  /// The maximum size of a message that a peer may make this side allocate, in bytes.
  std::size_t max_message_size = std::size_t{1} << 30U;

  /// The maximum number of unread bytes that this side buffers, from 64 bytes to 1 GiB. A peer's send that fits this
  /// window completes without waiting for a receive. A larger send waits for a receive. Once this side has begun to
  /// read, it may buffer one message more than the window.
  std::size_t receive_window = std::size_t{512} << 10U;

  /// How long a closed channel or stream continues to deliver the sends that had completed.
  std::chrono::milliseconds linger{10'000};

  /// If nothing arrives on one rail (a connection over one NIC port) for this long while another rail is active,
  /// traffic fails over to the other rails. It applies only to a channel or stream with several rails.
  std::chrono::milliseconds rail_timeout{1000};

  /// If true, a client queries the server for its other NIC ports, and opens an additional connection (a rail) to each
  /// one on a shared subnet.
  bool discover_rails = false;
};

}  // namespace weft
