// The workloads of an `rpc::client` with several servers, which share the server process and its core.

#pragma once

#include <cstddef>

#include "on_asio/implementations.hpp"

namespace bench::on_asio {

struct replica_style {
  std::size_t server_count = 3;
  std::size_t depth = 1;  ///< Coroutines, each with one call outstanding.
  /// Handlers wait for a timer: 5 ms in the first server and 0.5 ms in the others. Sets `measurement::p99_seconds`.
  bool has_slow_server = false;
  bool uses_round_robin = false;  ///< Over one client for each server.
};

/// The request and the reply are 64 bytes in a `std::array`.
implementation replicated_calls(const configuration& config, replica_style style);

}  // namespace bench::on_asio
