// Hand-written loops on connectionless libfabric endpoints.

#pragma once

#include "harness/scenario.hpp"

namespace bench::raw {

/// ofi_rxm is layered on the provider of --provider.
enum class rdm_provider { rxm, shm, psm3 };

/// The message size must not exceed the inject size.
implementation rdm_round_trips(rdm_provider provider);
/// The same on a CQ with a wait fd, which a program needs in order to sleep.
implementation rdm_round_trips_with_descriptor();
/// From the server, with `get_pipeline_depth` messages outstanding.
implementation rdm_messages(rdm_provider provider);
implementation rdm_gets(rdm_provider provider);

}  // namespace bench::raw
