#pragma once

#include <cstdint>
#include <string>

#include "perf/histogram.hpp"
#include "perf/plan.hpp"

namespace perf {

/// The result for one size, of one thread or of all.
struct result {
  std::uint64_t operations = 0;
  double seconds = 0;
  double client_cpu = 0;
  double server_cpu = 0;
  histogram latency;
  std::string provider;
};

enum class format { table, csv, json };

/// Prints the line of one size, with the heading if it is the first. JSON has one object on each line.
void print_result(format output_format, const plan& test_plan, std::size_t thread_count, const result& test_result,
                  bool is_first);

}  // namespace perf
