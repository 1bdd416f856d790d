#pragma once

#include <string>
#include <vector>

#include "harness/runner.hpp"
#include "harness/scenario.hpp"

namespace bench {

/// Renders a sweep's medians against size as a log-log SVG plot, legible on light and dark backgrounds.
std::string render_plot(const scenario& benchmark, std::vector<record> records);

}  // namespace bench
