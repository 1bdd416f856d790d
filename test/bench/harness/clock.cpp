#include "harness/clock.hpp"

#include <dlfcn.h>

#include <ctime>

namespace {

timespec virtual_time;
bool is_virtual = false;

}  // namespace

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's are reserved.
extern "C" int clock_gettime(clockid_t clock, timespec* time) noexcept {
  if (!is_virtual || clock != CLOCK_MONOTONIC) [[likely]] {
    static const auto real_clock_gettime =
        reinterpret_cast<int (*)(clockid_t, timespec*)>(::dlsym(RTLD_NEXT, "clock_gettime"));
    return real_clock_gettime(clock, time);
  }
  constexpr long step_nanoseconds = 250;
  constexpr long nanoseconds_per_second = 1'000'000'000;
  virtual_time.tv_nsec += step_nanoseconds;
  if (virtual_time.tv_nsec >= nanoseconds_per_second)
    virtual_time = {virtual_time.tv_sec + 1, virtual_time.tv_nsec - nanoseconds_per_second};
  *time = virtual_time;
  return 0;
}

void bench::enable_virtual_clock() {
  ::clock_gettime(CLOCK_MONOTONIC, &virtual_time);
  is_virtual = true;
}
