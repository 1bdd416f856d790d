// External programs and temporary files.

#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "support/process.hpp"

namespace weft::test {

/// A new directory that is removed on destruction.
class temporary_directory {
 public:
  temporary_directory();
  temporary_directory(const temporary_directory&) = delete;
  temporary_directory& operator=(const temporary_directory&) = delete;
  ~temporary_directory();

  [[nodiscard]] std::string path(const std::string& name) const { return root_ / name; }

  /// Creates file `name` with `contents`, and returns its path.
  std::string write(const std::string& name, std::string_view contents) const;

 private:
  std::filesystem::path root_;
};

std::string read_file(const std::string& path);

/// A curl command line that prints only the body and errors, and ignores proxies and the user's configuration.
std::vector<std::string> make_curl_command(std::vector<std::string> arguments);

inline process_result run_curl(const std::vector<std::string>& arguments) {
  return process(make_curl_command(arguments)).wait();
}

/// Runs `promtool check metrics` on `text`.
process_result check_metrics(std::string_view text);

/// The exit status of a command that is not installed.
inline constexpr int command_not_found = 127;

}  // namespace weft::test
