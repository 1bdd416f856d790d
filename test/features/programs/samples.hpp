// Running the sample programs on the provider under test.

#pragma once

#include <gmock/gmock.h>

#include <algorithm>
#include <string>
#include <vector>

#include "support/process.hpp"
#include "support/provider.hpp"
#include "support/unused_port.hpp"

namespace sample_test {

using namespace weft::test;

inline std::string get_program_path(const std::string& program) { return WEFT_PROGRAM_DIRECTORY "/" + program; }

inline std::string get_sample_provider() { return uses_rdm_rails() ? get_rail_provider() : get_test_provider(); }

/// The command line that runs a sample on the provider under test.
inline std::vector<std::string> make_command(const std::string& program, std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), {get_program_path(program), "--provider", get_sample_provider()});
  return arguments;
}

inline process_result run_program(const std::string& program, const std::vector<std::string>& arguments) {
  return process(make_command(program, arguments)).wait();
}

/// A port for a server that starts late, restarts or never starts.
inline std::string get_unused_port() { return std::to_string(reserve_unused_port()); }

/// A sample whose first line ends in the address that it listens on. It is ready once constructed.
struct server : process {
  server(const std::string& program, const std::vector<std::string>& arguments)
      : process(make_command(program, arguments)),
        first_line(read_line()),
        port(first_line.substr(first_line.rfind(':') + 1)) {}

  std::string first_line;
  std::string port;
};

// NOLINTBEGIN(readability-identifier-naming): the macros choose the members' names.

/// Exit status 0, exactly this on stdout, and nothing on stderr.
MATCHER_P(SucceedsWith, text, "") { return arg.status == 0 && arg.out == text && arg.err.empty(); }

/// This exit status, nothing on stdout, and one line on stderr that satisfies the matcher.
MATCHER_P2(FailsWith, status, line, "") {
  return arg.status == status && arg.out.empty() && std::ranges::count(arg.err, '\n') == 1 &&
         testing::Value(arg.err, line);
}

// NOLINTEND(readability-identifier-naming)

}  // namespace sample_test
