// gRPC and Cap'n Proto, each in a program of its own from test/bench/rpc_peers.

#pragma once

#include <cstddef>

#include "harness/scenario.hpp"

namespace bench::rpc_peers {

/// Keeps `depth` calls of 64 bytes outstanding.
implementation grpc(std::size_t depth);
implementation capn_proto(std::size_t depth);

/// Writes values of 64 bytes to one stream, and lets gRPC buffer them.
implementation grpc_client_stream();

}  // namespace bench::rpc_peers
