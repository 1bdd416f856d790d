// UCX, as its own ucx_perftest measures it.

#pragma once

#include "harness/scenario.hpp"

namespace bench::ucx {

enum class transport { tcp, shared_memory };

/// The one on `PATH`, or the one that `./dev bench` takes from conda-forge.
enum class release { system, newest };

implementation round_trips(release version, transport transport_type = transport::tcp);
implementation messages(release version, transport transport_type = transport::tcp);
implementation puts(release version, transport transport_type);
implementation gets(release version, transport transport_type);
/// Transfers `session::size()` bytes as puts of `segment_size` bytes each.
implementation scattered_puts(release version, std::size_t segment_size);

}  // namespace bench::ucx
