#pragma once

#include <istream>

#include "harness/measurement.hpp"

namespace bench {

/// Attributes the costs in an uncompressed callgrind dump. Throws unless they sum to its total.
profile read_profile(std::istream& dump);

}  // namespace bench
