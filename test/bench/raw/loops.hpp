// The hand-written libfabric loops that weft is compared with. They spin, inject small messages, keep receives posted,
// use registered memory, read completions in batches, and have no per-operation state. Each corresponds to the function
// of the same name in on_asio/implementations.hpp.

#pragma once

#include <cstddef>

#include "harness/scenario.hpp"
#include "workloads.hpp"

namespace bench::raw {

implementation round_trips();

/// The wait object of `fi_cq_sread`: the provider's choice, or a file descriptor as an event loop requires.
enum class wait_object { any, descriptor };
implementation sleeping_round_trips(wait_object wait);

implementation messages();

/// Completes when the target has the data, as weft's put does.
implementation puts();
implementation gets();

implementation connection_memory(std::size_t count, side measured);

}  // namespace bench::raw
