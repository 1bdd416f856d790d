#pragma once

#include <weft/fabric_options.hpp>

#include <boost/asio/awaitable.hpp>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "perf/plan.hpp"
#include "perf/report.hpp"

namespace perf {

struct client_settings {
  std::vector<std::string> hosts;  ///< One for each rail.
  std::uint16_t port = 12348;
  plan test_plan;
  std::vector<std::size_t> sizes;
  std::size_t thread_count = 1;
  std::optional<std::uint64_t> iterations;  ///< Per connection. If unset, a run lasts `seconds`.
  std::optional<std::uint64_t> warm_up;     ///< If unset, a tenth of the run.
  double seconds = 1;
  format output_format = format::table;
  bool progress = false;
};

/// Measures each size in turn, and prints its line.
boost::asio::awaitable<void> run_client(weft::fabric_options options, client_settings settings);

}  // namespace perf
