// Latency, message rate and bandwidth between two hosts. The client selects the test and sends it to the server over
// TCP.

#include <algorithm>
#include <ranges>
#include <thread>
#include <vector>

#include "common/address.hpp"
#include "common/output.hpp"
#include "common/program.hpp"
#include "perf/client.hpp"
#include "perf/server.hpp"

namespace {

void add_test_options(sample::command& command_line, perf::client_settings& settings) {
  perf::plan& test_plan = settings.test_plan;
  sample::command options = command_line.add_group("Client");
  options.add_option("-t,--test", &test_plan.test_name, "Test to run; a _bw test also reports the message rate")
      .parse_as_keyword(perf::tests | std::views::keys | std::ranges::to<std::vector>())
      .show_default();
  options.add_option("-c,--type", &test_plan.type_name, "Connection type")
      .parse_as_keyword(perf::transports | std::views::keys | std::ranges::to<std::vector>())
      .show_default();
  const sample::option sizes =
      options.add_option("-s,--size", &settings.sizes, "Sizes, such as 64,4K,1M (default: 64 for _lat, 64K for _bw)")
          .split_at_commas()
          .take_one_argument()
          .parse_as_size(1, perf::plan::max_memory);
  const auto add_sweep_sizes = [&] {
    for (std::size_t size = 2; size <= std::size_t{8} << 20U; size *= 2) settings.sizes.push_back(size);
  };
  options.add_flag("-a,--all", add_sweep_sizes, "Every power of two from 2 bytes to 8 MiB").exclude(sizes);

  options.add_option("--page", &test_plan.page_size, "Put or get in shuffled pages of this size")
      .parse_as_size(1, perf::plan::max_memory);

  const sample::option iterations =
      options.add_option("-n,--iters", &settings.iterations, "Number of operations per connection")
          .check_count_range(1, 1'000'000'000'000);
  options.add_option("-D,--duration", &settings.seconds, "Duration in seconds for each size")
      .check_real_range(0.001, 1e6)
      .exclude(iterations)
      .show_default();
  options.add_option("-w,--warmup", &settings.warm_up, "Number of untimed initial operations (default: 10% of the run)")
      .check_range(0, 1'000'000'000);
  options.add_option("-q,--connections", &test_plan.connection_count, "Number of connections per thread")
      .check_count_range(1, perf::plan::max_connections)
      .show_default();
  options
      .add_option("-O,--outstanding", &test_plan.outstanding,
                  "Operations in flight per connection (default: 4 MiB / size, clamped to 2..64)")
      .check_count_range(1, perf::plan::max_outstanding);
  options.add_flag("--check", &test_plan.check, "Verify every byte, which lowers the measured rate");
  options.add_flag("--progress", &settings.progress, "Show progress even if stderr is not a terminal");
  const auto make_format_setter = [&](perf::format style) {
    return [&settings, style] { settings.output_format = style; };
  };
  const sample::option csv =
      options.add_flag("--csv", make_format_setter(perf::format::csv), "Print CSV instead of a table");
  options.add_flag("--json", make_format_setter(perf::format::json), "Print a JSON object for each size").exclude(csv);
}

/// Takes HOST, or HOST:PORT, which also sets the port.
void split_port(std::string& host, std::optional<std::uint16_t>& port) {
  const bool has_port = sample::has_port(host);
  const weft::address address = sample::parse_with_optional_port(host);
  if (has_port && port.value_or(address.port()) != address.port())
    throw sample::usage_error(sample::format_text("{}: port {} conflicts with port {}", host, address.port(), *port));
  if (has_port) port = address.port();
  host = address.host();
}

}  // namespace

int main(int argc, char** argv) {
  using sample::program;
  perf::client_settings settings;
  std::string listen_on = "0.0.0.0";
  std::optional<std::uint16_t> port;
  std::optional<std::size_t> threads;

  program application(
      program::kind::client, "weft-perf",
      "Measures latency, message rate and bandwidth. Without HOST, runs the server, which must start first.");
  sample::command& command_line = application.get_command_line();
  const sample::option hosts = command_line.add_option(
      "HOST", &settings.hosts, "The server, or its HOST:PORT; for a channel or stream, one address for each rail");
  command_line.add_option("-p,--port", &port, "The server's TCP port").show_default(std::to_string(settings.port));
  command_line.add_option("--listen", &listen_on, "HOST or HOST:PORT that the server listens on")
      .exclude(hosts)
      .show_default();
  command_line
      .add_option("-d,--device", &application.get_fabric_options().interfaces, "The NIC ports to use (default: all)")
      .split_at_commas()
      .take_one_argument();
  command_line
      .add_option("-T,--threads", &threads,
                  "Number of threads, each with its own fabric (default: 1; for a server, one per core)")
      .check_range(1, 64);
  add_test_options(command_line, settings);

  command_line.on_parsed([&] {
    split_port(listen_on, port);
    for (std::string& host : settings.hosts) split_port(host, port);
    settings.port = port.value_or(settings.port);
    const perf::transport type = settings.test_plan.get_transport();
    if (settings.hosts.size() > 1 && type != perf::transport::channel && type != perf::transport::stream) {
      throw sample::usage_error("HOST: several rails require --type channel or stream");
    }
    if (settings.test_plan.get_test().operation == perf::operation_type::call &&
        (type != perf::transport::channel || settings.hosts.size() > 1)) {
      throw sample::usage_error("--test: an RPC test requires --type channel and one HOST");
    }
    if (settings.test_plan.page_size > 0 && !settings.test_plan.get_test().is_remote_access()) {
      throw sample::usage_error("--page: requires a put or get test; select one with -t");
    }
    if (settings.sizes.empty()) settings.sizes = {settings.test_plan.get_test().is_latency ? 64U : 65'536U};
    if (settings.hosts.empty()) application.set_kind(program::kind::server);
    if (!settings.hosts.empty())
      application.get_fabric_options().log = sample::log_to_stderr;  // Shows why verbs was not selected.
    settings.thread_count =
        threads.value_or(settings.hosts.empty() ? std::clamp(std::thread::hardware_concurrency(), 1U, 64U) : 1);
  });
  return application.run(argc, argv, [&](const weft::fabric& /*unused*/) {
    if (!settings.hosts.empty()) return perf::run_client(application.get_fabric_options(), settings);
    return perf::run_server(application.get_fabric_options(), weft::address(listen_on, settings.port),
                            settings.thread_count);
  });
}
