#pragma once

#include "transport/fabric_ep.hpp"
#include "transport/rail.hpp"

namespace weft::detail {

/// Implements `rail::register_memory` for a rail whose provider transfers the data.
std::optional<registered_memory> register_for_rail(fabric_ep& endpoint, segment required, segment buffer,
                                                   rail::registration_purpose purpose);

}  // namespace weft::detail
