#include "support/child_process_entry.hpp"

#include <gtest/gtest.h>

#include <filesystem>
#include <iostream>
#include <map>
#include <stdexcept>

namespace weft::test {
namespace {

std::map<std::string, child_process_entry::function>& get_entries() {
  static std::map<std::string, child_process_entry::function> entries;
  return entries;
}

}  // namespace

child_process_entry::child_process_entry(const char* name, function body) : name_(name) {
  if (!get_entries().emplace(name, body).second)
    throw std::logic_error(std::string("duplicate child process entry name: ") + name);
}

std::vector<std::string> child_process_entry::make_command(const arguments& args) const {
  std::vector<std::string> command{std::filesystem::read_symlink("/proc/self/exe"), "--child-entry", name_};
  command.insert(command.end(), args.begin(), args.end());
  return command;
}

void child_process_entry::print_line(const std::string& line) { std::cout << line << '\n' << std::flush; }

int child_process_entry::run_entry(const std::string& name, const arguments& args) {
  try {
    get_entries().at(name)(args);
    return testing::UnitTest::GetInstance()->Failed() ? 1 : 0;
  } catch (const std::exception& error) {
    std::cerr << name << ": " << error.what() << '\n';
    return 1;
  }
}

void expect_success(const child_process_entry& entry, const child_process_entry::arguments& args) {
  const process_result result = entry.start(args).wait();
  EXPECT_EQ(result.status, 0) << result;
}

}  // namespace weft::test
