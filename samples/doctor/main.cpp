// Reports libfabric's capabilities on this machine, and the cause of each missing one.

#include <weft/survey.hpp>

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <string>

#include "common/command_line.hpp"
#include "common/output.hpp"
#include "common/tls_options.hpp"
#include "credentials_check.hpp"
#include "peer_check.hpp"
#include "port_tests.hpp"
#include "report.hpp"
#include "request.hpp"
#include "shared_memory_check.hpp"

namespace {

std::string get_environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

// Removes the variable, so that the checks of this host's ports do not depend on the credentials.
void take_default_key_file(weft::tls_options& options) {
  if (options.pre_shared_key_file.empty() && options.certificate_file.empty() && options.private_key_file.empty() &&
      options.ca_file.empty())
    options.pre_shared_key_file = get_environment_variable("WEFT_PSK_FILE");
  ::unsetenv("WEFT_PSK_FILE");
}

doctor::colour_mode get_colour_mode() {
  const bool use_colour = isatty(STDOUT_FILENO) != 0 && get_environment_variable("NO_COLOR").empty() &&
                          get_environment_variable("TERM") != "dumb";
  return use_colour ? doctor::colour_mode::on : doctor::colour_mode::off;
}

doctor::report check_local_host(const doctor::request& request, bool run_tests) {
  doctor::report result;
  if (run_tests || !request.has_options()) {
    const weft::survey machine = weft::survey_machine(request.get_provider());
    result.ok = !machine.usable.empty();
    if (!request.has_options()) {
      result.machine = machine;
      result.shared_memory = doctor::check_shared_memory();
    }
    if (run_tests) {
      result.port_tests = doctor::test_ports(
          machine, request.get_domain().empty() ? get_environment_variable("WEFT_INTERFACES") : request.get_domain());
      result.ok =
          !result.port_tests->empty() &&
          std::ranges::all_of(*result.port_tests, [](const doctor::port_test& test) { return test.error.empty(); });
    }
  }
  if (request.has_options()) {
    result.request = request.diagnose();
    result.ok = result.ok && result.request->satisfied();
  }
  return result;
}

doctor::report check_with_peer(const weft::fabric_options& options, const weft::address& server) {
  doctor::report result{.machine = weft::survey_machine(options.provider)};
  result.peer = doctor::check_peer(options, server);
  result.ok = result.peer->steps.back().error.empty();
  return result;
}

}  // namespace

int main(int argc, char** argv) {
  sample::command_line command_line(
      "weft-doctor",
      "Without hints, lists this machine's NIC ports and usable providers. With hints, lists the providers that "
      "match, and the cause of each mismatch.");
  try {
    bool run_tests = false;
    bool json = false;
    std::string address;
    command_line.add_version_flag();
    sample::option local =
        command_line.add_flag("--test", &run_tests, "Test a connection and a transfer on each usable local port");
    sample::option serve =
        command_line.add_option("--serve", &address, "Listen on HOST:PORT for weft-doctor --peer on other hosts");
    sample::option peer = command_line.add_option(
        "--peer", &address, "Test messages, remote access, cancellation and reconnection with the server at HOST:PORT");
    serve.exclude(local).exclude(peer);
    peer.exclude(local);
    command_line.add_flag("--json", &json, "Print one JSON object");
    command_line.set_footer(
        "Exit status: 0 if the request can be met and all tests pass, 1 if not, 2 for a usage error.");
    doctor::request request(command_line);
    weft::fabric_options options;
    sample::add_tls_options(command_line, options.tls);
    if (!command_line.parse(argc, argv)) return 0;
    options.provider = request.get_provider();
    take_default_key_file(options.tls);

    if (serve.is_present()) {
      doctor::serve_checks(options, weft::address::parse(address));
      return 0;
    }
    doctor::report result = peer.is_present() ? check_with_peer(options, weft::address::parse(address))
                                              : check_local_host(request, run_tests);
    result.credentials = doctor::check_credentials(options.tls);
    if (result.credentials && !result.credentials->error.empty()) result.ok = false;
    if (json) {
      print_json(result);
    } else {
      sample::print_text(stdout, to_text(result, get_colour_mode()));
    }
    return result.ok ? 0 : 1;
  } catch (const sample::usage_error& error) {
    sample::print_line(stderr, "weft-doctor: {} (see --help)", error.what());
    return 2;
  } catch (const std::exception& error) {
    sample::print_line(stderr, "weft-doctor: {}", error.what());
    return 1;
  }
}
