#pragma once

#include <string>
#include <vector>

#include "support/process.hpp"

namespace weft::test {

/// A function that the test program can run in a child process. Define each at namespace scope:
///
///     const child_process_entry sleeper("sleeper", [](const child_process_entry::arguments&) { ::pause(); });
///     process child = sleeper.start();
///
/// The child exits with 0 when the function returns, and with 1 if it throws or an expectation fails.
class child_process_entry {
 public:
  using arguments = std::vector<std::string>;
  using function = void (*)(const arguments&);

  child_process_entry(const char* name, function body);

  [[nodiscard]] process start(const arguments& args = {}) const { return process(make_command(args)); }
  [[nodiscard]] std::vector<std::string> make_command(const arguments& args = {}) const;

  /// Prints and flushes `line`, for the parent's `read_line()`.
  static void print_line(const std::string& line);

  /// Runs the entry called `name`, and returns the exit status. `main` calls it in the child.
  static int run_entry(const std::string& name, const arguments& args);

 private:
  const char* name_;
};

/// Runs `entry` in a child process, and fails the test unless it exits with 0.
void expect_success(const child_process_entry& entry, const child_process_entry::arguments& args = {});

}  // namespace weft::test
