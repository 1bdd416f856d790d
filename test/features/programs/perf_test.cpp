// weft-perf between real processes. The tests check counts, never speeds.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <csignal>
#include <map>
#include <sstream>

#include "perf/histogram.hpp"
#include "perf/payload.hpp"
#include "samples.hpp"

namespace sample_test {
namespace {

using testing::HasSubstr;

class PerfSample : public testing::Test {
 protected:
  using row = std::map<std::string, std::string>;

  [[nodiscard]] std::vector<std::string> with_server_address(std::vector<std::string> arguments) const {
    arguments.insert(arguments.begin(), {get_server_host(), "-p", perf.port});
    return arguments;
  }

  std::vector<row> measure(std::vector<std::string> arguments) const {
    arguments.emplace_back("--csv");
    const process_result result = run_program("weft-perf", with_server_address(arguments));
    EXPECT_TRUE(result.status == 0 && result.err.empty()) << result;
    std::istringstream lines(result.out);
    std::string heading;
    std::getline(lines, heading);
    std::vector<row> rows;
    for (std::string line; std::getline(lines, line);) {
      std::istringstream names(heading);
      std::istringstream values(line);
      row& next = rows.emplace_back();
      for (std::string name; std::getline(names, name, ',');) std::getline(values, next[name], ',');
    }
    return rows;
  }

  /// Sends `line` on a control connection, and returns the server's response.
  [[nodiscard]] std::string send_control_line(const std::string& line) const {
    const std::string script = R"(exec 3<>"/dev/tcp/$0/$1"; echo "$2" >&3; head -n 1 <&3)";
    return process({"bash", "-c", script, get_server_host(), perf.port, line}).wait().out;
  }

  server perf{"weft-perf", {"-p", get_unused_port(), "-T", "2"}};
};

class PerfOnEachType : public PerfSample, public testing::WithParamInterface<const char*> {};

INSTANTIATE_TEST_SUITE_P(, PerfOnEachType, testing::Values("channel", "msg", "stream", "rdm"),
                         [](const auto& type) { return std::string(type.param); });

TEST_P(PerfOnEachType, PutsAndGetsInPages) {
  for (const std::string name : {"put_bw", "get_bw"}) {
    const auto rows =
        measure({"-c", GetParam(), "-t", name, "-s", "40K", "--page", "1000", "-n", "6", "-O", "3", "--check"});
    ASSERT_EQ(rows.size(), 1U);
    EXPECT_EQ(rows[0].at("iterations"), "6");
  }
}

TEST_P(PerfOnEachType, EveryTestTransfersAndVerifiesRequestedData) {
  const std::string large = uses_verbs() ? "40K" : "700K";
  for (const std::string name : {"send_lat", "send_bw", "put_lat", "put_bw", "get_lat", "get_bw"}) {
    SCOPED_TRACE(name);
    const auto rows = measure({"-c", GetParam(), "-t", name, "-s", "1," + large, "-n", "12", "-O", "3", "--check"});
    ASSERT_EQ(rows.size(), 2U);
    EXPECT_EQ(rows[0].at("bytes"), "1");
    EXPECT_EQ(rows[1].at("bytes"), uses_verbs() ? "40960" : "716800");
    for (const row& result_row : rows) {
      EXPECT_EQ(result_row.at("iterations"), "12");
      EXPECT_THAT(result_row.at("provider"), HasSubstr(get_test_provider()));
      if (name.ends_with("bw")) {
        EXPECT_GT(std::stod(result_row.at("per_second")), 0);
      } else {
        EXPECT_GT(std::stod(result_row.at("min_us")), 0);
        EXPECT_LE(std::stod(result_row.at("median_us")), std::stod(result_row.at("max_us")));
      }
    }
  }
}

TEST_F(PerfSample, MakesCallsOfEachSizeAndChecksThem) {
  for (const std::string name : {"call_lat", "call_bw"}) {
    const auto rows = measure({"-t", name, "-s", "1,100K", "-q", "2", "-n", "12", "-O", "3", "--check"});
    ASSERT_EQ(rows.size(), 2U);
    for (const row& result_row : rows) {
      EXPECT_EQ(result_row.at("iterations"), "24");
      EXPECT_THAT(result_row.at("provider"), HasSubstr(get_test_provider()));
    }
  }
  EXPECT_THAT(run_program("weft-perf", with_server_address({"-t", "call_bw", "-c", "msg"})),
              FailsWith(2, HasSubstr("requires --type channel")));
}

TEST_F(PerfSample, PublishesEachSizeAndChecksIt) {
  for (const std::string name : {"send_lat", "send_bw"}) {
    const auto rows = measure({"-c", "pubsub", "-t", name, "-s", "1,300K", "-q", "2", "-n", "12", "--check"});
    ASSERT_EQ(rows.size(), 2U);
    for (const row& result_row : rows) EXPECT_EQ(result_row.at("iterations"), "24");
  }
  EXPECT_THAT(run_program("weft-perf", with_server_address({"-t", "put_bw", "-c", "pubsub"})),
              FailsWith(1, HasSubstr("only the tests send_lat and send_bw")));
}

TEST_F(PerfSample, UsesSeveralThreadsConnectionsAndRails) {
  const auto rows = measure({get_routes()[1].server, "-t", "send_bw", "-T", "2", "-q", "3", "-n", "20", "--check"});
  ASSERT_EQ(rows.size(), 1U);
  EXPECT_EQ(rows[0].at("connections"), "6");
  EXPECT_EQ(rows[0].at("iterations"), "120");
}

TEST_F(PerfSample, SweepsEverySizeOnTheNamedPort) {
  const auto rows = measure({"-a", "-n", "1", "-w", "1", "-d", get_server_host()});
  ASSERT_EQ(rows.size(), 23U);
  EXPECT_EQ(rows.front().at("bytes"), "2");
  EXPECT_EQ(rows.back().at("bytes"), "8388608");
  EXPECT_EQ(rows.back().at("iterations"), "1");
}

TEST(PerfOnShm, MeasuresAnRdmEndpointAChannelAndAStream) {
  process server({get_program_path("weft-perf"), "--provider", "shm", "--listen", "127.0.0.1", "-p", "0", "-T", "1"});
  const std::string first_line = server.read_line();
  const std::string port = first_line.substr(first_line.rfind(':') + 1);
  for (const std::string type : {"rdm", "channel", "stream"}) {
    const process_result result = process({get_program_path("weft-perf"), "--provider", "shm", "127.0.0.1", "-p", port,
                                           "-c", type, "-n", "9", "--csv"})
                                      .wait();
    EXPECT_THAT(result.out, HasSubstr("send_lat," + type + ",shm,1,1,1,64,9,")) << result;
  }
  server.signal(SIGTERM);
  EXPECT_EQ(server.wait().status, 0);
}

TEST(PerfOnOneAddress, FailsWhenFewerRailsConnectThanRequested) {
  const server perf("weft-perf", {"--listen", get_server_host(), "-p", "0", "-T", "1"});
  const process_result result = run_program("weft-perf", {get_server_host(), get_routes()[1].server, "-p", perf.port});
  EXPECT_EQ(result.status, 1);
  EXPECT_THAT(result.err, HasSubstr("fewer than 2 rails connected"));
}

TEST_F(PerfSample, PrintsATableOrJsonAndItsProgress) {
  const process_result table = run_program("weft-perf", with_server_address({"-D", "0.01", "--progress"}));
  EXPECT_THAT(table.out, testing::MatchesRegex("test send_lat, type channel.*\n +bytes .*p99_us.*\n +64 .*\n"));
  EXPECT_THAT(table.err, HasSubstr("64 bytes: "));
  EXPECT_THAT(run_program("weft-perf", with_server_address({"-n", "5", "-t", "get_bw", "--json"})).out,
              testing::MatchesRegex(R"(\{"test":"get_bw",.*"bytes":65536,"iterations":5,.*[0-9]\}.)"));
}

TEST_F(PerfSample, ReportsErrors) {
  EXPECT_THAT(run_program("weft-perf", with_server_address({"-s", "0"})), FailsWith(2, HasSubstr("--size")));
  EXPECT_THAT(run_program("weft-perf", with_server_address({"-D", "nan"})), FailsWith(2, HasSubstr("--duration")));
  EXPECT_THAT(run_program("weft-perf", with_server_address({get_server_host(), "-c", "msg"})),
              FailsWith(2, HasSubstr("rails")));
  EXPECT_THAT(run_program("weft-perf", with_server_address({"-s", "1G", "-q", "2"})),
              FailsWith(1, HasSubstr("1024 MiB")));
  EXPECT_THAT(send_control_line("GET /\x1b[2J"),
              testing::AllOf(HasSubstr("not weft-perf"), testing::Not(HasSubstr("\x1b"))));
  EXPECT_THAT(send_control_line("weft-perf/1 send_bw msg 99999999999 1 0 0"), HasSubstr("1024 MiB"));
  EXPECT_THAT(send_control_line("weft-perf/1 send_bw msg 0 1 0 0"), HasSubstr("invalid test parameters"));

  perf.signal(SIGTERM);
  EXPECT_EQ(perf.wait().status, 0);
  EXPECT_THAT(run_program("weft-perf", with_server_address({})), FailsWith(1, HasSubstr("refused")));
}

TEST_F(PerfSample, BothSidesTimeOutOnSilentPeer) {
  const server frozen("weft-perf", {"-p", "0", "-T", "1"});
  frozen.suspend();
  process client(
      {get_program_path("weft-perf"), "--provider", get_test_provider(), get_server_host(), "-p", frozen.port});
  process silent({"bash", "-c", R"(head -n 1 <"/dev/tcp/$0/$1")", get_server_host(), perf.port});
  EXPECT_THAT(client.wait(), FailsWith(1, HasSubstr("no response from the peer")));
  EXPECT_THAT(silent.wait().out, HasSubstr("no response from the peer"));
}

TEST(PerfHistogram, GivesQuantilesToWithinOnePercent) {
  perf::histogram odd;
  perf::histogram all;
  for (int time = 1; time <= 1000; ++time) (time % 2 == 1 ? odd : all).add(std::chrono::microseconds(time));
  all += odd;
  for (const double fraction : {0.001, 0.5, 0.99, 1.0})
    EXPECT_NEAR(all.get_quantile(fraction), 1000 * fraction, 10 * fraction);
  EXPECT_DOUBLE_EQ(all.get_mean(), 500.5);
}

TEST(PerfCheck, DetectsCorruptByteAndWrongSequence) {
  std::vector<std::byte> data(100);
  perf::fill_pattern(data, 7);
  EXPECT_NO_THROW(perf::verify_pattern(data, 7));
  EXPECT_THROW(perf::verify_pattern(data, 8), std::runtime_error);
  data[99] ^= std::byte{1};
  EXPECT_THROW(perf::verify_pattern(data, 7), std::runtime_error);
}

}  // namespace
}  // namespace sample_test
