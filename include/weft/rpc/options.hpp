#pragma once

#include <weft/detail/check_toolchain.hpp>

#include <chrono>
#include <cstddef>

namespace weft::rpc {

/// The options of a `server`.
struct server_options {
  /// The maximum size of an encoded request, from 1 KiB to 1 GiB. It also sets two limits on each connection:
  /// - The requests above 16 KiB in progress may total this size. Further ones wait in the client.
  /// - While the unsent replies, stream values, puts and gets total more than this, the server pauses the handlers of
  ///   methods that have ever produced one above 16 KiB. Four times this size is the limit for all connections.
  std::size_t max_message_size = std::size_t{64} << 20U;

  /// The maximum number of concurrent calls and streams on one connection, from 1 to 65,536. Further ones wait in the
  /// client.
  std::size_t max_calls_per_connection = 1024;

  /// The maximum number of concurrent calls and streams on all connections. A call fails with `error::overloaded` if
  /// its connection's call count has reached the server's remaining capacity, so one connection cannot use all of it.
  /// With `spread_over`, each further fabric may reserve a 1,024th of this number.
  std::size_t max_calls = 65'536;

  /// How long `async_shutdown` lets streams continue before it cancels their handlers.
  std::chrono::milliseconds stream_grace{2000};

  /// A client that sends nothing or reads nothing for this long is considered dead, as is one that serves none of its
  /// pending puts and gets for three times as long. The minimum is 20 ms, and zero disables the timeout.
  std::chrono::milliseconds peer_timeout{10'000};
};

/// The options of a `client`.
struct client_options {
  /// The maximum size of an encoded reply or stream value that the client accepts, from 1 KiB to 1 GiB.
  std::size_t max_message_size = std::size_t{64} << 20U;

  /// How long a call without a deadline waits for a server to be reachable, before it fails with
  /// `error::unavailable`.
  std::chrono::milliseconds connect_timeout{10'000};

  /// A server that sends nothing for this long is considered dead. The minimum is 20 ms, and zero disables the timeout.
  std::chrono::milliseconds peer_timeout{10'000};

  /// Whether a call waits while no server can be reached. If false, it fails with `error::unavailable` instead. It then
  /// waits only for the connection attempts in progress, and not for those to an address that has timed out before.
  bool wait_for_ready = true;
};

}  // namespace weft::rpc
