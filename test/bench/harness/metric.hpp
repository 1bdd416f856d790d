// The metrics that a scenario can report.

#pragma once

#include <functional>
#include <string>
#include <vector>

#include "harness/measurement.hpp"

namespace bench {

struct quantity {
  std::string unit;
  std::function<double(const measurement&)> compute;
};

struct metric {
  enum class kind {
    time,
    count,  ///< Independent of system load, so one round of a fixed length suffices.
  };

  kind type;
  quantity primary;
  std::vector<quantity> details{};  ///< Additional columns.
};

metric microseconds_per_operation();
metric thousands_per_second();
metric mebibytes_per_second();
metric max_stall_time();
metric timer_lateness();
metric cpu_percent();
metric allocations_per_operation();
metric heap_per_connection();

/// For `callgrind::with_instruction_count` implementations that make `calls` weft calls per operation.
metric instructions_per_operation(double calls);
/// For the same implementations: the instructions of weft, Asio and libc per operation, or per call.
metric instructions_excluding_provider(double calls = 1);

}  // namespace bench
