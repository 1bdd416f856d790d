#include <rdma/fabric.h>
#include <CLI/CLI.hpp>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <format>
#include <fstream>
#include <memory>
#include <optional>
#include <print>
#include <stdexcept>
#include <string>
#include <vector>

#include "harness/callgrind.hpp"
#include "harness/plot.hpp"
#include "harness/report.hpp"
#include "harness/runner.hpp"
#include "harness/scenario.hpp"
#include "support/network.hpp"
#include "support/settings.hpp"
#include "workloads.hpp"

namespace bench {
namespace {

constexpr int skip_exit_status = 77;  // CTest's SKIP_RETURN_CODE.

std::vector<const scenario*> select_scenarios(const std::vector<std::string>& patterns,
                                              const std::vector<std::string>& skipped_patterns) {
  const auto contains = [](const std::string& name, const std::string& pattern) { return name.contains(pattern); };
  for (const std::string& pattern : patterns) {
    if (std::ranges::none_of(get_scenarios(),
                             [&](const auto& named_scenario) { return contains(named_scenario.first, pattern); })) {
      throw std::runtime_error(std::format("no scenario has '{}' in its name; --list shows them", pattern));
    }
  }
  std::vector<const scenario*> selected;
  for (const auto& [name, benchmark] : get_scenarios()) {
    const auto matches = [&](const std::string& pattern) { return contains(name, pattern); };
    if ((patterns.empty() || std::ranges::any_of(patterns, matches)) && std::ranges::none_of(skipped_patterns, matches))
      selected.push_back(&benchmark);
  }
  return selected;
}

struct run_options {
  settings options;
  std::vector<std::size_t> cores = get_usable_cores();
  selection implementations;
  std::vector<std::size_t> sizes;
  std::string plot_directory;
  std::string check = "none";
};

void write_plot(const scenario& benchmark, const std::vector<record>& records, const std::filesystem::path& directory) {
  const std::string svg = render_plot(benchmark, records);
  if (svg.empty()) return;
  std::string name = benchmark.name + ".svg";
  std::ranges::replace(name, '/', '-');
  if (!(std::ofstream(directory / name) << svg << std::flush)) throw std::runtime_error("cannot write " + name);
}

int run_scenarios(const std::vector<const scenario*>& selected, run_options arguments) {
  auto& [options, cores, implementations, sizes, plot_directory, check] = arguments;
  if (cores.size() < 2) {
    std::print(stderr, "weft-bench: needs two cores, since both processes spin\n");
    return skip_exit_status;
  }
  // UCX needs a network namespace. All implementations share it, so that the host's filters and settings affect none.
  options.has_network_namespace =
      options.host == settings().host && weft::test::network_namespace::get_skip_reason().empty();
  std::optional<weft::test::network_namespace> network;
  std::unique_ptr<const weft::test::network_namespace::entry_guard> namespace_guard;
  if (options.has_network_namespace) namespace_guard.reset(new auto(network.emplace().enter()));

  if (!plot_directory.empty()) std::filesystem::create_directories(plot_directory);
  std::print("libfabric {}.{}, provider {} on {}, cores {} and {}; medians (and ranges) of {} rounds of {} s\n\n",
             FI_MAJOR(fi_version()), FI_MINOR(fi_version()), options.provider, options.host, cores[0], cores[1],
             options.rounds, options.seconds);
  target_counters counters;
  int failure_count = 0;
  for (const scenario* registered : selected) {
    scenario benchmark = *registered;
    const bool is_timed = benchmark.reported_metric.type == metric::kind::time;
    if (is_timed && benchmark.sizes.size() > 1 && !sizes.empty()) benchmark.sizes = sizes;
    std::print("`{}`: {}\n\n", benchmark.name, benchmark.title);
    try {
      const std::vector<record> records = run_rounds(benchmark, implementations, options, {cores[0], cores[1]});
      print_report(benchmark, records, counters);
      const bool is_sweep = benchmark.sizes.size() > 1 && benchmark.comparison_mode != comparison::with_reference;
      if (!plot_directory.empty() && is_sweep) write_plot(benchmark, records, plot_directory);
    } catch (const std::exception& error) {
      std::print("**Failed**: {}\n\n", error.what());
      ++failure_count;
    }
    std::fflush(stdout);
  }
  std::print("Targets: {} met, {} missed. Implementations skipped: {}. Scenarios that failed to run: {}.\n",
             counters.met, counters.missed, counters.skipped, failure_count);
  if (failure_count > 0) return 2;
  return (check == "all" && counters.missed > 0) || (check == "counts" && counters.counts_missed > 0) ? 1 : 0;
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) try {
  // Debian's libfabric loads a library whose handlers turn a crash into an exit and a file in the current directory.
  for (int number : {SIGINT, SIGTERM, SIGSEGV, SIGBUS, SIGILL, SIGABRT}) std::signal(number, SIG_DFL);

  weft::test::use_small_rxm_queues();

  bench::run_options arguments;
  bench::settings& options = arguments.options;
  std::vector<std::string> patterns;
  std::vector<std::string> skipped_patterns;
  std::string resume_state;
  bool list = false;

  CLI::App app("Compares weft with other implementations, in pinned processes and interleaved rounds. Prints Markdown.",
               "weft-bench");
  app.option_defaults()->always_capture_default();
  app.add_option("NAME", patterns, "Run only the scenarios whose name contains one of these strings")->default_str("");
  app.add_option("--skip", skipped_patterns, "Skip the scenarios whose name contains one of these strings")
      ->delimiter(',')
      ->default_str("");
  app.add_flag("--list", list, "List the scenarios instead of running them");
  app.add_option("--only", arguments.implementations.only,
                 "Run only the implementations whose name contains this string");
  app.add_option("--except", arguments.implementations.except,
                 "Skip the implementations whose name contains this string");
  app.add_option("--rounds", options.rounds, "Number of runs per implementation; a count metric uses one")
      ->check(CLI::Range(1, 1000));
  app.add_option("--seconds", options.seconds, "Duration of the timed part of each run")
      ->check(CLI::Range(0.001, 600.0));
  app.add_option("--sizes", arguments.sizes, "Sizes of a timed sweep, such as 64K,1M")
      ->delimiter(',')
      ->transform(CLI::AsSizeValue(false))
      ->check(CLI::Range(std::size_t{1}, 64 * bench::mebibyte))
      ->default_str("");
  app.add_option("--provider", options.provider, "The libfabric provider");
  app.add_option("--host", options.host, "The local IPv4 address to use");
  app.add_option("--cores", arguments.cores, "The server's core and the client's")
      ->expected(2)
      ->default_str("the first two");
  app.add_option("--plot", arguments.plot_directory, "Output directory for an SVG plot of each sweep")
      ->type_name("DIRECTORY");
  app.add_option("--profiles", options.profile_directory, "Output directory for callgrind's profiles")
      ->type_name("DIRECTORY");
  app.add_option(bench::callgrind::resume_option, resume_state)->group("");
  app.add_option("--check", arguments.check, "Which missed targets make the exit status 1")
      ->transform(CLI::IsMember({"none", "counts", "all"}, CLI::ignore_case));
  CLI11_PARSE(app, argc, argv);

  if (!resume_state.empty()) {
    bench::callgrind::resume(resume_state, options);
    return 0;
  }
  const auto selected = bench::select_scenarios(patterns, skipped_patterns);
  if (!list) return bench::run_scenarios(selected, arguments);
  for (const bench::scenario* benchmark : selected) std::print("{:<32}{}\n", benchmark->name, benchmark->title);
} catch (const std::exception& error) {
  std::print(stderr, "weft-bench: {}\n", error.what());
  return 2;
}
