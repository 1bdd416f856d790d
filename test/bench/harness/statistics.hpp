#pragma once

#include <algorithm>
#include <vector>

namespace bench {

using series = std::vector<double>;

/// `values` is not empty.
inline double median(series values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

}  // namespace bench
