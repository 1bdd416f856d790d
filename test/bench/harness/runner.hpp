#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "harness/scenario.hpp"
#include "harness/statistics.hpp"

namespace bench {

/// The measurements of one entry of a scenario.
struct record {
  const entry* source;
  std::string skip_reason{};                     ///< Empty if the entry ran.
  std::vector<std::vector<measurement>> runs{};  ///< By round, and then by size.

  /// One for each round, at the size with this index.
  [[nodiscard]] series get_values(const quantity& requested, std::size_t size = 0) const;
};

/// The cores that this process may run on.
std::vector<std::size_t> get_usable_cores();

/// Selects implementations by a substring of their name.
struct selection {
  std::string only;
  std::string except;
};

/// Runs the entries in interleaved rounds. Throws if a process fails or times out.
std::vector<record> run_rounds(const scenario& benchmark, const selection& filter, settings options,
                               per_process<std::size_t> cores);

}  // namespace bench
