#pragma once

#include <cstdint>

/// Mode bits from before libfabric 1.5. Some providers still require them, but newer headers deprecate their names.
namespace weft::detail::ofi::legacy {

inline constexpr int mr_basic = 1;
inline constexpr int mr_scalable = 2;
inline constexpr std::uint64_t local_mr = std::uint64_t{1} << 55U;

}  // namespace weft::detail::ofi::legacy
