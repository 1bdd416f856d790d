#pragma once

namespace bench {

/// Counts from callgrind. `weft`, `libc_for_weft`, `asio` and `provider` partition the user-space instructions.
struct profile {
  double total = 0;
  double weft = 0;           ///< In the library and its headers.
  double libc_for_weft = 0;  ///< In the functions of libc and libstdc++ that weft calls: locks, copies, the clock.
  double asio = 0;           ///< In Asio and the benchmark's coroutines, and in libc for them.
  double provider = 0;       ///< In libfabric, and in libc for it.
  double provider_system_calls = 0;
  double other_system_calls = 0;
  double clock_read_count = 0;  ///< By weft.
};

template <class T>
struct per_process {
  T server{};
  T client{};
};

/// The result of one run of one implementation at one size. Each scenario sets the fields that it reports.
struct measurement {
  double size = 0;
  double operations = 0;
  double seconds = 0;
  per_process<double> cpu_seconds;
  per_process<double> seconds_late;  ///< Median timer lateness.
  double allocations = 0;            ///< By both processes.
  double heap_bytes = 0;
  double p99_seconds = 0;  ///< The 99th percentile of the operations' latencies.
  profile instruction_profile;
};

}  // namespace bench
