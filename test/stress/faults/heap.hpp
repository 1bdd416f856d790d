// A replacement operator new that counts allocations and injects failures.

#pragma once

#include <cstddef>

namespace weft::test::heap {

/// Blocks that all threads have allocated and not freed.
std::ptrdiff_t get_live_block_count();

struct failure_plan {
  std::size_t min_size = 0;  ///< Smaller allocations never fail.
  int skip_count = 0;        ///< Allocations that succeed first.
  int failure_count = 1;
};

/// Applies `plan` to this thread. First empties weft's free lists, which would otherwise hide the failures.
void arm(const failure_plan& plan);
void disarm();

/// The number of failures injected since `arm`.
int get_failure_count();

/// Suppresses injected failures on this thread during its lifetime, for the test's own allocations.
class fault_suppression {
 public:
  fault_suppression();
  fault_suppression(const fault_suppression&) = delete;
  fault_suppression& operator=(const fault_suppression&) = delete;
  ~fault_suppression();
};

}  // namespace weft::test::heap
