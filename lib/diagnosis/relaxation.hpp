#pragma once

#include <vector>

#include "diagnosis/probe.hpp"
#include "ofi/errors.hpp"

namespace weft::detail::ofi {

/// Finds the minimal set of changes to `hints` that makes `provider` match, by repeated queries.
/// @param all_entries The provider's entries for `make_wildcard_hints()`.
std::vector<finding> explain_hints(const probe& provider, const fi_info& hints, const query_result& all_entries);

}  // namespace weft::detail::ofi
