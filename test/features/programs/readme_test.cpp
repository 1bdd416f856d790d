// weft-echo, the program that the README opens with.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <fstream>
#include <sstream>
#include <string>

#include "samples.hpp"

namespace sample_test {
namespace {

using testing::HasSubstr;

process start_echo(std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), {"env", "WEFT_PROVIDER=" + get_test_provider(), get_program_path("weft-echo")});
  return process(arguments);
}

std::string read_source_file(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(WEFT_SOURCE_DIRECTORY "/" + path).rdbuf();
  return text.str();
}

TEST(ReadmeSample, EchoesOnEveryPort) {
  process listener = start_echo({"0.0.0.0:0"});
  const std::string first_line = listener.read_line();
  const std::string port = first_line.substr(first_line.rfind(':'));
  for (const route& route_entry : get_routes()) {
    EXPECT_THAT(start_echo({route_entry.server + port, "two words"}).wait(), SucceedsWith("two words\n"));
  }
  EXPECT_THAT(start_echo({get_server_host() + ':' + get_unused_port(), "hello"}).wait(),
              FailsWith(1, testing::EndsWith("refused\n")));
  EXPECT_THAT(start_echo({}).wait(), FailsWith(1, HasSubstr("HOST:PORT")));
}

TEST(ReadmeSample, ContainsFirstReadmeExampleVerbatim) {
  const std::string readme = read_source_file("README.md");
  const std::string opening = "```cpp\n";
  const std::size_t start = readme.find(opening) + opening.size();
  const std::string example = readme.substr(start, readme.find("```", start) - start);
  EXPECT_THAT(example, HasSubstr("co_await"));
  EXPECT_THAT(read_source_file("samples/echo/main.cpp"), HasSubstr(example));
}

}  // namespace
}  // namespace sample_test
