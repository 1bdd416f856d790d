// weft-kv-cache, as real processes.

#include <gtest/gtest.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "samples.hpp"
#include "support/channels.hpp"

namespace sample_test {
namespace {

constexpr const char* verified_requests =
    "request 1: verified 16 layers of 9 pages\n"
    "request 2: aborted after 8 of 16 layers\n"
    "request 3: verified 16 layers of 5 pages\n";

process_result run_cache_decoder(const server& prefill) {
  return run_program("weft-kv-cache", {"decode", get_server_host() + ':' + prefill.port, "--layers", "16", "--pages",
                                       "9", "--page-size", "12k"});
}

TEST(KvCacheSample, VerifiesLayersAndReusesPagesOfAbortedRequest) {
  server prefill("weft-kv-cache", {"prefill", get_server_host() + ":0"});
  EXPECT_THAT(run_cache_decoder(prefill),
              SucceedsWith(verified_requests + ("moved into host memory over " + get_test_provider()) + '\n'));
  EXPECT_EQ(prefill.read_line(), "request 1: sent 16 layers");
  // A NIC needs no help from the decoder's process, so it may write every layer before the abort.
  EXPECT_THAT(prefill.read_line(), testing::StartsWith(uses_verbs() ? "request 2: " : "request 2: stopped at layer"));
  EXPECT_EQ(prefill.read_line(), "request 3: sent 16 layers");
  prefill.signal(SIGTERM);
  EXPECT_EQ(prefill.wait().status, 0);
}

TEST(KvCacheSample, MovesGpuMemoryOnTestDriver) {
  const char* inherited_path = std::getenv("LD_LIBRARY_PATH");
  const std::string library_path =
      "LD_LIBRARY_PATH=" + std::filesystem::path(WEFT_TEST_CUDA_DRIVER).parent_path().string() +
      (inherited_path ? std::string(":") + inherited_path : "");
  for (const std::string& provider : {get_test_provider(), std::string("shm")}) {
    const auto start_program = [&](const std::vector<std::string>& arguments) {
      std::vector<std::string> command{"env", library_path, get_program_path("weft-kv-cache"), "--provider", provider};
      command.insert(command.end(), arguments.begin(), arguments.end());
      return process(command);
    };
    process prefill = start_program({"prefill", get_server_host() + ":0", "--memory", "cuda"});
    const std::string first_line = prefill.read_line();
    const std::string address = first_line.substr(first_line.rfind(' ') + 1);
    for (const char* memory : {"cuda", "host"}) {
      const process_result result =
          start_program({"decode", address, "--memory", memory, "--layers", "16", "--pages", "9"}).wait();
      EXPECT_EQ(result.status, 0) << result;
      EXPECT_EQ(result.out,
                std::string(verified_requests) + "moved into " + memory + " memory over " + provider + '\n');
    }
  }
}

TEST(KvCacheSample, PrefillReportsInvalidRequestAndServesNextDecoder) {
  server prefill("weft-kv-cache", {"prefill", get_server_host() + ":0"});
  const std::string address = get_server_host() + ':' + prefill.port;
  EXPECT_THAT(run_program("weft-kv-cache", {"decode", address, "--page-size", "12"}),
              FailsWith(1, testing::HasSubstr("pages of 12 bytes are invalid")));
  for (const auto& [text, expected_error] : {std::pair("hello", "the peer is not weft-kv-cache"),
                                             std::pair("weft-kv-cache/1 1 1 2 1073741824 x", "are invalid")}) {
    channel_loop events;
    weft::channel client(events.fabric);
    events.wait_for_result(client.async_connect(weft::address::parse(address), as_pending));
    events.send(client, text);
    EXPECT_THAT(events.get_receive_error(client), Is(asio::error::eof));
    EXPECT_THAT(events.run_blocking([&] { return prefill.read_error_line(); }), testing::HasSubstr(expected_error));
  }
  EXPECT_THAT(run_cache_decoder(prefill).out, testing::StartsWith(verified_requests));
}

}  // namespace
}  // namespace sample_test
