#include "harness/metric.hpp"

#include <cmath>
#include <stdexcept>

#include <algorithm>
#include <format>
#include <utility>

#include "workloads.hpp"

namespace bench {
namespace {

metric with_cpu_time(quantity primary) {
  const auto cpu = [](const measurement& run) {
    return (run.cpu_seconds.server + run.cpu_seconds.client) / run.operations * 1e6;
  };
  return {metric::kind::time, std::move(primary), {{"CPU µs each", cpu}}};
}

metric max_of_both_processes(const std::string& unit,
                             const std::function<per_process<double>(const measurement&)>& compute) {
  return {metric::kind::time,
          {unit, [=](const measurement& run) { return std::max(compute(run).server, compute(run).client); }},
          {{"Server", [=](const measurement& run) { return compute(run).server; }},
           {"Client", [=](const measurement& run) { return compute(run).client; }}}};
}

void check_profile_sum(const profile& counts) {
  const double sum = counts.weft + counts.libc_for_weft + counts.asio + counts.provider;
  if (counts.weft > 0 && counts.provider > 0 && std::abs(sum - counts.total) <= counts.total / 100) return;
  throw std::runtime_error(
      std::format("cannot attribute callgrind's {:.0f} instructions: sum {:.0f}, weft {:.0f}, provider {:.0f}",
                  counts.total, sum, counts.weft, counts.provider));
}

}  // namespace

metric microseconds_per_operation() {
  return with_cpu_time({"µs", [](const measurement& run) { return run.seconds / run.operations * 1e6; }});
}

metric thousands_per_second() {
  return with_cpu_time({"1,000/s", [](const measurement& run) { return run.operations / run.seconds / 1e3; }});
}

metric mebibytes_per_second() {
  return with_cpu_time(
      {"MiB/s", [](const measurement& run) { return run.operations * run.size / mebibyte / run.seconds; }});
}

metric max_stall_time() {
  return {metric::kind::time, {"ms", [](const measurement& run) { return run.seconds * 1e3; }}};
}

metric timer_lateness() {
  return max_of_both_processes("µs late", [](const measurement& run) {
    return per_process<double>{run.seconds_late.server * 1e6, run.seconds_late.client * 1e6};
  });
}

metric cpu_percent() {
  return max_of_both_processes("% of a core", [](const measurement& run) {
    return per_process<double>{run.cpu_seconds.server / run.seconds * 100, run.cpu_seconds.client / run.seconds * 100};
  });
}

metric allocations_per_operation() {
  return {metric::kind::count,
          {"Allocations", [](const measurement& run) { return run.allocations / run.operations; }}};
}

metric heap_per_connection() {
  return {metric::kind::count, {"Bytes", [](const measurement& run) { return run.heap_bytes / run.operations; }}};
}

metric instructions_excluding_provider(double calls) {
  return {metric::kind::count, {"Instructions", [calls](const measurement& run) {
                                  if (run.instruction_profile.weft == 0)
                                    throw std::runtime_error("callgrind's profile attributes no instruction to weft");
                                  return (run.instruction_profile.total - run.instruction_profile.provider) /
                                         run.operations / calls;
                                }}};
}

metric instructions_per_operation(double calls) {
  const auto per_call = [calls](std::string unit, auto... parts) {
    return quantity{std::move(unit), [=](const measurement& run) {
                      check_profile_sum(run.instruction_profile);
                      return ((run.instruction_profile.*parts) + ...) / run.operations / calls;
                    }};
  };
  return {metric::kind::count,
          per_call("weft's own", &profile::weft),
          {per_call("libc for weft", &profile::libc_for_weft), per_call("Asio", &profile::asio),
           per_call("All three", &profile::weft, &profile::libc_for_weft, &profile::asio),
           per_call("Provider", &profile::provider), per_call("Its system calls", &profile::provider_system_calls),
           per_call("Other system calls", &profile::other_system_calls),
           per_call("Clock reads", &profile::clock_read_count)}};
}

}  // namespace bench
