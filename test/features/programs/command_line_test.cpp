// Behaviour common to all programs: parsing of addresses, sizes and keywords, and the format of error messages.

#include <gtest/gtest.h>

#include "samples.hpp"

namespace sample_test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

auto has_plain_message(const std::string& text) {
  return AllOf(HasSubstr(text), Not(HasSubstr("[system:")), Not(HasSubstr("[weft:")), Not(HasSubstr(".hpp")));
}

TEST(CommonCommandLine, SizeAcceptsCaseInsensitiveUnits) {
  for (const char* size : {"1k", "1KB", "1KiB", "1 kib", "1024", "0x400", "0X1k"}) {
    server listener("weft-listener", {"0.0.0.0:0", "--max-message-size", size});
    run_program("weft-connect", {get_server_host(), listener.port, "--message", std::string(1025, 'x')});
    EXPECT_THAT(listener.read_error_line(), HasSubstr("(1024 bytes)")) << size;
  }
}

TEST(CommonCommandLine, InvalidSizeErrorNamesOption) {
  const std::vector<std::vector<std::string>> programs{{"weft-listener", "--max-message-size"},
                                                       {"weft-data-server", "--size"},
                                                       {"weft-object-server", "--capacity"},
                                                       {"weft-perf", "--size"}};
  for (const auto& arguments : programs) {
    for (const char* size : {"4 units", "0k", "9999999TiB"})
      EXPECT_THAT(run_program(arguments[0], {arguments[1], size}), FailsWith(2, HasSubstr(arguments[1])))
          << arguments[0] << ' ' << size;
  }
}

TEST(CommonCommandLine, AddressAcceptsPortAndKeywordsIgnoreCase) {
  const std::string address = get_server_host() + ':' + get_unused_port();
  const server perf("weft-perf", {"--listen", address, "-T", "1"});
  EXPECT_EQ(run_program("weft-perf", {address, "-t", "SEND_LAT", "-c", "Msg", "-n", "1"}).status, 0);
  EXPECT_THAT(run_program("weft-perf", {address, "-p", "1"}), FailsWith(2, HasSubstr("conflicts with port 1")));
  EXPECT_THAT(run_program("weft-perf", {"--listen", address, "-T", "1"}),
              FailsWith(1, has_plain_message("already in use")));
  EXPECT_THAT(server("weft-bridge", {"TCP:127.0.0.1:0", "Weft:" + address}).first_line, HasSubstr("listening on tcp:"));
}

TEST(CommonCommandLine, HostOptionAcceptsPort) {
  const server listener("weft-listener", {"0.0.0.0:0"});
  const std::string address = get_server_host() + ':' + listener.port;
  EXPECT_THAT(run_program("weft-connect", {address, "--from", get_routes()[0].client + ":0"}), SucceedsWith("hello\n"));
  const process_result result = run_program("weft-doctor", {"--node", address});
  EXPECT_EQ(result.status, 0) << result;
  EXPECT_THAT(result.out, HasSubstr("The request can be met"));
}

TEST(CommonCommandLine, IncompatiblePeerTypeIsReported) {
  const server calls("weft-kv", {"serve", "0.0.0.0:0"});
  EXPECT_THAT(run_program("weft-connect", {get_server_host(), calls.port}),
              FailsWith(1, has_plain_message("listens for channels")));

  const server perf("weft-perf", {"-p", get_unused_port(), "-T", "1"});
  EXPECT_THAT(
      process({get_program_path("weft-perf"), get_server_host() + ':' + perf.port, "--provider", "shm", "-c", "rdm"})
          .wait(),
      FailsWith(1, has_plain_message("cannot use shared memory")));
}

}  // namespace
}  // namespace sample_test
