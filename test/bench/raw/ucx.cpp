#include "raw/ucx.hpp"

#include <algorithm>
#include <limits>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "support/process.hpp"

namespace bench::ucx {
namespace {

using weft::test::process;
using string_list = std::vector<std::string>;

struct test {
  const char* name;
  double transfers_per_iteration;  ///< 2 for a round trip.
  std::size_t segment_size = 0;    ///< Bytes per iteration. 0 means `session::size()`.
};

struct program {
  release version;
  transport transport_type;

  [[nodiscard]] const char* get_path() const { return version == release::system ? "ucx_perftest" : WEFT_NEWEST_UCX; }
};

std::string get_skip_reason(program tool, const settings& options) {
  if (options.provider != "tcp") return "is compared only with the tcp provider";
  if (!options.has_network_namespace)
    return "listens on every interface, so it needs a network namespace: root, and no --host";
  return check_program_installed(tool.get_path());
}

string_list make_command(program tool, const string_list& arguments) {
  const char* transports = tool.transport_type == transport::tcp ? "UCX_TLS=tcp" : "UCX_TLS=sm";
  string_list line{"env", transports, "UCX_NET_DEVICES=lo", "stdbuf", "-oL", tool.get_path()};
  line.insert(line.end(), arguments.begin(), arguments.end());
  return line;
}

std::string wait_for_output(process& program) {
  const weft::test::process_result process_result = program.wait();
  if (process_result.status != 0)
    throw std::runtime_error("ucx_perftest failed: " + process_result.out + process_result.err);
  return process_result.out;
}

void serve(session& run, program tool) {
  process server(make_command(tool, {}));
  while (!server.read_line().starts_with("Waiting for connection")) {
  }
  run.send_value();
  wait_for_output(server);
}

// Its last line has the iterations, a percentile, and two means in microseconds: the latest, and that of the whole run.
double parse_mean_seconds(std::string output) {
  std::ranges::replace(output, ',', ' ');
  std::istringstream fields(output.substr(output.rfind('\n', output.size() - 2) + 1));
  double field = 0;
  if (!(fields >> field >> field >> field >> field) || field <= 0) {
    throw std::runtime_error("cannot read ucx_perftest's result: " + output);
  }
  return field * 1e-6;
}

void measure(session& run, program tool, test benchmark) {
  const std::size_t size = benchmark.segment_size > 0 ? benchmark.segment_size : run.size();
  // ucx_perftest takes an iteration count, not a duration. This estimate affects only the duration of the run.
  const auto bytes = static_cast<double>(size);
  const double estimated_seconds = benchmark.transfers_per_iteration *
                                   (tool.transport_type == transport::tcp ? 8e-6 + bytes / 3e9 : 0.1e-6 + bytes / 1e10);
  const auto iterations = std::max<std::size_t>(3, static_cast<std::size_t>(run.options().seconds / estimated_seconds));
  run.receive_value();
  process client(make_command(tool, {run.options().host, "-t", benchmark.name, "-s", std::to_string(size), "-n",
                                     std::to_string(iterations), "-f", "-v"}));
  constexpr double unknown = std::numeric_limits<double>::quiet_NaN();
  measurement& result = run.result();
  result.operations = static_cast<double>(iterations);
  result.seconds = result.operations * benchmark.transfers_per_iteration * parse_mean_seconds(wait_for_output(client));
  result.operations *= static_cast<double>(size) / result.size;
  result.cpu_seconds = {unknown, unknown};
}

implementation make_perftest(program tool, test benchmark) {
  return {tool.version == release::system ? "UCX, system's" : "UCX, newest", [=](session& run) { serve(run, tool); },
          [=](session& run) { measure(run, tool, benchmark); }, std::bind_front(get_skip_reason, tool)};
}

}  // namespace

implementation round_trips(release version, transport transport_type) {
  return make_perftest({version, transport_type}, {"tag_lat", 2});
}
implementation messages(release version, transport transport_type) {
  return make_perftest({version, transport_type}, {"tag_bw", 1});
}
implementation puts(release version, transport transport_type) {
  return make_perftest({version, transport_type}, {"ucp_put_bw", 1});
}
implementation gets(release version, transport transport_type) {
  return make_perftest({version, transport_type}, {"ucp_get", 1});
}

implementation scattered_puts(release version, std::size_t segment_size) {
  implementation result = make_perftest({version, transport::tcp}, {"ucp_put_bw", 1, segment_size});
  result.name += ", puts of " + std::to_string(segment_size / 1024) + " KiB";
  return result;
}

}  // namespace bench::ucx
