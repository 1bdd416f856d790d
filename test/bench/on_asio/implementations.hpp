// The workloads on Asio: one thread, default options and plain co_await, unless `configuration` overrides them. weft's
// objects and a TCP socket run the same templates.

#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "harness/scenario.hpp"
#include "workloads.hpp"

namespace bench::on_asio {

enum class transport { msg_endpoint, channel, stream, rdm, rdm_on_rxm, rdm_on_shm, tcp_socket };

/// With a pre-shared key, unless `none`.
enum class tls_mode { none, authenticate, encrypt };

struct configuration {
  transport transport_type;
  std::string name = "weft";

  std::string provider{};  ///< Overrides --provider.

  bool use_shared_memory = false;  ///< Selects no provider, so that channels and streams use shared memory.

  bool sleeping = false;      ///< With `busy_poll` at 0.
  bool never_sleeps = false;  ///< With a `busy_poll` that outlasts the run.
  bool polled = false;        ///< The thread spins on `io_context::poll`.
  bool has_timer = false;     ///< Each process has a 1 ms timer too, and measures how late it is.

  std::size_t thread_count = 1;  ///< The threads that run the context in each process. They share its core.

  /// Both sides of a round trip run in the client's process, on one fabric, so neither waits for the other.
  bool one_thread = false;

  std::size_t idle_count = 0;        ///< Idle connections, or idle peers of an `rdm_endpoint`.
  std::vector<std::string> rails{};  ///< The hosts that a channel connects to. Its listener is then on the wildcard.
  bool owned_messages = false;       ///< A channel's server receives into a `weft::message`.
  bool pipelined = false;            ///< A channel has as many large messages outstanding as the libfabric loop.
  bool nagle = false;
  bool introductions = true;
  bool zero_copy = false;
  tls_mode tls = tls_mode::none;
};

inline configuration asio_tcp() { return {.transport_type = transport::tcp_socket, .name = "Asio TCP"}; }
inline configuration asio_tcp_polled() {
  return {.transport_type = transport::tcp_socket, .name = "Asio TCP, polled", .polled = true};
}

implementation round_trips(const configuration& config);

/// A round trip every 10 ms.
implementation light_traffic(const configuration& config);

/// From the server, counted as the client receives them. A `msg_endpoint` has a coroutine for each operation that is
/// outstanding. So has a `pipelined` channel above its window. Otherwise one coroutine awaits each in turn.
implementation messages(const configuration& config);

/// As `messages`, on a channel whose sides call `try_send` and `try_receive` first.
implementation immediate_messages(const configuration& config);

/// From or into a `memory_region`, on any object of weft's but a stream.
implementation puts(const configuration& config);
implementation gets(const configuration& config);

/// The heap usage of the idle connections on the `measured` side, each with a receive posted.
implementation connection_memory(const configuration& config, side measured);

/// Keeps the connections idle for the duration of a run.
implementation idle_connections(const configuration& config);

/// Sends messages on a channel and calls `inject_fault` halfway. The result is the maximum round-trip time.
implementation failover(const configuration& config, const std::function<void()>& inject_fault);

}  // namespace bench::on_asio
