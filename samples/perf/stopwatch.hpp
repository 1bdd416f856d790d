#pragma once

#include <chrono>
#include <ctime>

namespace perf {

class stopwatch {
 public:
  [[nodiscard]] double get_elapsed_seconds() const {
    return std::chrono::duration<double>(clock::now() - start_).count();
  }

  /// The CPU time of all threads of the process, in percent of one core.
  [[nodiscard]] double get_cpu_percent() const {
    return 100 * static_cast<double>(std::clock() - cpu_at_start_) / CLOCKS_PER_SEC / get_elapsed_seconds();
  }

 private:
  using clock = std::chrono::steady_clock;

  clock::time_point start_ = clock::now();
  std::clock_t cpu_at_start_ = std::clock();
};

}  // namespace perf
