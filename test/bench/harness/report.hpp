#pragma once

#include <vector>

#include "harness/runner.hpp"
#include "harness/scenario.hpp"

namespace bench {

struct target_counters {
  int met = 0;
  int missed = 0;
  int counts_missed = 0;  ///< Missed targets that are enforced counts.
  int skipped = 0;        ///< Implementations, not targets.
};

/// Prints each entry's median and range, its comparison with the first entry, and whether its target is met.
void print_report(const scenario& benchmark, std::vector<record> records, target_counters& counters);

}  // namespace bench
