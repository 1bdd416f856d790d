// weft-kv, as real processes.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <csignal>
#include <random>

#include "samples.hpp"
#include "support/tools.hpp"

namespace sample_test {
namespace {

using testing::HasSubstr;

class KvSample : public testing::Test {
 protected:
  [[nodiscard]] std::vector<std::string> make_client_command(std::vector<std::string> arguments) const {
    arguments.insert(arguments.begin() + 1, get_server_host() + ':' + store.port);
    return make_command("weft-kv", arguments);
  }

  [[nodiscard]] process_result run_client(const std::vector<std::string>& arguments) const {
    return process(make_client_command(arguments)).wait();
  }

  server store{"weft-kv", {"serve", "0.0.0.0:" + get_unused_port(), "--metrics", "127.0.0.1:0", "--capacity", "20M"}};
  std::string metrics_url = store.read_line().substr(std::string("metrics at ").size());
  temporary_directory directory;
};

TEST_F(KvSample, StoresSmallAndLargeValues) {
  EXPECT_THAT(run_client({"set", "a", "two words"}), SucceedsWith(""));
  EXPECT_THAT(run_client({"get", "a"}), SucceedsWith("two words"));

  std::string large((9 << 20) + 1, '\0');
  // NOLINTNEXTLINE(bugprone-random-generator-seed): reproducible test data
  std::ranges::generate(large, [random = std::minstd_rand(1)]() mutable { return static_cast<char>(random()); });
  EXPECT_THAT(run_client({"set", "a", "--file", directory.write("in", large)}), SucceedsWith(""));
  EXPECT_THAT(run_client({"get", "a", "--file", directory.path("out")}), SucceedsWith(""));
  EXPECT_TRUE(read_file(directory.path("out")) == large);
}

TEST_F(KvSample, SkipsReplicaThatIsDown) {
  const std::string host = get_server_host() + ':';
  const std::string addresses = host + get_unused_port() + ',' + host + store.port;
  EXPECT_THAT(process(make_command("weft-kv", {"set", addresses, "a", "1"})).wait(), SucceedsWith(""));
  EXPECT_THAT(run_client({"get", "a"}), SucceedsWith("1"));
}

TEST_F(KvSample, UploadsStandardInput) {
  const auto upload = [&](const std::string& script) {
    std::vector<std::string> command = make_client_command({"set", "a", "--file", "-"});
    command.insert(command.begin(), {"sh", "-c", script, directory.path("in")});
    return process(command).wait();
  };
  std::string value;
  while (value.size() < 1'000'000) value += std::to_string(value.size());
  std::ignore = directory.write("in", value);
  for (const char* script : {R"(cat "$0" | "$@")", R"("$@" < "$0")"}) {
    EXPECT_THAT(upload(script), SucceedsWith(""));
    EXPECT_THAT(upload(R"("$@" < /dev/zero)"), FailsWith(1, HasSubstr("exceeds the free capacity")));
    EXPECT_TRUE(run_client({"get", "a"}).out == value);
    EXPECT_THAT(run_client({"erase", "a"}), SucceedsWith(""));
  }
}

TEST_F(KvSample, ReportsErrors) {
  EXPECT_THAT(run_client({"get", "a"}), FailsWith(1, "weft-kv: no such key\n"));
  EXPECT_THAT(run_client({"set", "a"}), FailsWith(2, HasSubstr("VALUE or --file")));
  EXPECT_THAT(run_client({"set", std::string(1025, 'k'), ""}),
              FailsWith(1, HasSubstr("key size 1025 exceeds limit 1024 bytes")));
  EXPECT_THAT(run_client({"set", "a", "--file", directory.path("none")}), FailsWith(1, HasSubstr("cannot read")));
  EXPECT_THAT(run_client({"set", "a", "--file", directory.write("in", std::string(21 << 20, 'x'))}),
              FailsWith(1, HasSubstr("exceeds the free capacity")));
}

TEST_F(KvSample, WatchReceivesPrefixChangesUntilServerDrains) {
  process watch(make_client_command({"watch", "a/"}));
  ASSERT_EQ(watch.read_line(), "watching");
  EXPECT_THAT(run_client({"set", "b/1", "x"}), SucceedsWith(""));
  EXPECT_THAT(run_client({"set", "a/\x1b", ""}), SucceedsWith(""));
  EXPECT_THAT(run_client({"erase", "a/\x1b"}), SucceedsWith(""));
  EXPECT_EQ(watch.read_line(), "set a/\\x1b (0 bytes)");
  EXPECT_EQ(watch.read_line(), "erased a/\\x1b");

  store.signal(SIGTERM);
  EXPECT_THAT(watch.wait(), FailsWith(1, HasSubstr("the server is shutting down")));
  EXPECT_THAT(store.wait(), SucceedsWith("draining\n"));
  EXPECT_THAT(run_client({"get", "b/1", "--wait", "0.5"}), FailsWith(1, HasSubstr(store.port)));
}

TEST_F(KvSample, ServesMetrics) {
  EXPECT_EQ(run_client({"erase", "a"}).status, 1);
  const std::string text = run_curl({metrics_url}).out;
  EXPECT_THAT(text, HasSubstr("weft_rpc_errors_total{method=\"kv.erase\"} 1\n"));
  EXPECT_THAT(run_curl({metrics_url + "s"}).out, HasSubstr("only GET /metrics"));
}

}  // namespace
}  // namespace sample_test
