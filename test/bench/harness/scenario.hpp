// The types that define a scenario in scenarios/.

#pragma once

#include <cstddef>
#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "harness/metric.hpp"
#include "harness/session.hpp"
#include "workloads.hpp"

namespace bench {

/// One implementation of a scenario's workload. `server` and `client` run in new processes, once per size.
struct implementation {
  std::string name;
  std::function<void(session&)> server;
  std::function<void(session&)> client;
  /// Runs in the harness before each run. Returns the reason to skip it, or an empty string.
  std::function<std::string(const settings&)> prepare{};
};

/// For `prepare`.
std::string check_program_installed(const std::string& name);

struct target {
  std::string text;
  std::function<bool(double)> is_met_by;
  bool enforced = true;
};

target at_most(double limit);
target at_least(double limit);
target under(double limit);

/// Reported like any other, but a miss does not fail `--check counts`.
target unenforced(target bound);

struct entry {
  implementation subject;
  /// A bound on the comparison of the first entry with this one, or on this entry's metric for `comparison::none`.
  std::optional<target> bound = std::nullopt;
  std::string reference{};  ///< For `comparison::with_reference`: the name of another entry, or empty.
};

/// Of the first entry with each of the others, unless stated otherwise.
enum class comparison {
  ratio,           ///< first ÷ other
  growth,          ///< other ÷ first
  difference,      ///< first − other
  with_reference,  ///< Each entry ÷ its `reference`, at each size.
  none,
};

enum class placement {
  core_per_process,
  one_core,
  oversubscribed,  ///< Several pairs of processes at once, each free to use both cores.
  unpinned,        ///< For processes with threads of their own, such as those that copy GPU memory.
};

inline constexpr std::size_t oversubscribed_pair_count = 3;

struct scenario {
  std::string name;  ///< Selects the scenario on the command line: "layer/workload".
  std::string title;
  metric reported_metric;
  std::vector<entry> entries;  ///< weft first, then its peers.
  comparison comparison_mode = comparison::ratio;
  std::vector<std::size_t> sizes{small_size};  ///< Several sizes make a sweep, which can be plotted.
  placement core_placement = placement::core_per_process;
  double duration_factor = 1;  ///< Of a run at one size, as a multiple of `settings::seconds`.
  int max_rounds = std::numeric_limits<int>::max();
};

/// Defining one of these at namespace scope adds a scenario to the program.
struct registration {
  explicit registration(scenario new_scenario);
};

const std::map<std::string, scenario>& get_scenarios();

}  // namespace bench
