#include "support/tools.hpp"

#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <system_error>

namespace weft::test {

temporary_directory::temporary_directory() {
  std::string name = std::filesystem::temp_directory_path() / "weft-test-XXXXXX";
  if (!::mkdtemp(name.data())) throw std::system_error(errno, std::generic_category(), "mkdtemp");
  root_ = name;
}

temporary_directory::~temporary_directory() {
  std::error_code ignored;
  std::filesystem::remove_all(root_, ignored);
}

std::string temporary_directory::write(const std::string& name, std::string_view contents) const {
  std::ofstream(path(name), std::ios::binary) << contents;
  return path(name);
}

std::string read_file(const std::string& path) {
  std::ostringstream contents;
  contents << std::ifstream(path, std::ios::binary).rdbuf();
  return contents.str();
}

std::vector<std::string> make_curl_command(std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), {"curl", "--disable", "--silent", "--show-error", "--noproxy", "*"});
  return arguments;
}

process_result check_metrics(std::string_view text) {
  const temporary_directory directory;
  return process({"sh", "-c", "exec promtool check metrics <\"$0\"", directory.write("metrics", text)}).wait();
}

}  // namespace weft::test
