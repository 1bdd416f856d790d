// weft-daq-collect and weft-daq-send, as real processes.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <csignal>
#include <string>

#include "samples.hpp"

namespace sample_test {
namespace {

using testing::ContainsRegex;
using testing::EndsWith;
using testing::HasSubstr;
using testing::StartsWith;

class DaqSamples : public testing::Test {
 protected:
  explicit DaqSamples(const std::string& timeout = "60")
      : collector("weft-daq-collect",
                  {"0.0.0.0:" + get_unused_port(), "--threads", "3", "--interval", "0.1", "--timeout", timeout}) {}

  process start_senders(std::vector<std::string> arguments) const {
    for (const route& route_entry : get_routes()) arguments.push_back(route_entry.server + ":" + collector.port);
    return process(make_command("weft-daq-send", arguments));
  }

  /// Returns the first rate line with `count` active senders.
  std::string wait_for_senders(int count) {
    for (;;) {
      std::string line = collector.read_line();
      if (line.starts_with(std::to_string(count) + " senders, ") && !line.contains(" 0 fragments/s")) {
        return line;
      }
    }
  }

  /// Sends SIGTERM to the collector, and returns its last line.
  std::string drain() {
    collector.signal(SIGTERM);
    const process_result result = collector.wait();
    EXPECT_EQ(result.status, 0) << result;
    return result.out.substr(result.out.rfind('\n', result.out.size() - 2) + 1);
  }

  /// The collector's expected last line if it received exactly what `senders` sent.
  static std::string get_expected_summary(const process_result& senders) {
    EXPECT_EQ(senders.status, 0) << senders;
    EXPECT_THAT(senders.out, StartsWith("sent "));
    return "received " + senders.out.substr(5, senders.out.size() - 6) + "; 0 senders lost\n";
  }

  server collector;
};

TEST_F(DaqSamples, DrainOfTwoHundredActiveSendersLosesNoFragment) {
  // Emulation is too slow for 200 large fragments, and for 200 windows full of small ones.
  process senders = uses_verbs() ? start_senders({"--smallest", "100000", "--largest", "300000"}) : start_senders({});
  EXPECT_THAT(wait_for_senders(200), ContainsRegex(uses_verbs() ? "rxe. [0-9.]+ MiB/s" : "lo [0-9.]+ MiB/s"));
  const std::string last_line = drain();
  EXPECT_EQ(last_line, get_expected_summary(senders.wait()));
}

TEST_F(DaqSamples, MaximumSizeFragmentsArriveOnBothPorts) {
  const process_result senders = start_senders({"--senders", "2", "--fragments", "1", "--smallest", "8388608"}).wait();
  EXPECT_THAT(senders.out, StartsWith("sent 2 fragments, 16777216 bytes"));
  while (uses_verbs() && !testing::Value(collector.read_line(), ContainsRegex("rxe0 .* rxe1 "))) {
  }
  EXPECT_EQ(drain(), get_expected_summary(senders));
}

TEST_F(DaqSamples, KilledSendersAreReportedAndOthersContinue) {
  process target_process = start_senders({"--senders", "2", "--largest", "500000"});
  wait_for_senders(2);
  target_process.kill();
  for (int i = 0; i < 2; ++i) EXPECT_THAT(collector.read_error_line(), ContainsRegex("^lost .* fragments: .*died"));
  const process_result other_senders =
      start_senders({"--senders", "3", "--fragments", "100", "--largest", "200"}).wait();
  EXPECT_THAT(other_senders.out, StartsWith("sent 300 fragments, 60000 bytes"));
  EXPECT_THAT(drain(), EndsWith("; 2 senders lost\n"));
}

TEST_F(DaqSamples, SecondSignalInterruptsDrain) {
  const process frozen_senders = start_senders({"--senders", "1", "--largest", "1000"});
  wait_for_senders(1);
  frozen_senders.suspend();
  collector.signal(SIGTERM);
  while (!collector.read_line().starts_with("draining")) {
  }
  collector.signal(SIGTERM);
  EXPECT_EQ(collector.wait().status, -SIGTERM);
}

TEST_F(DaqSamples, SendersReportErrors) {
  EXPECT_THAT(start_senders({"--largest", "8388609"}).wait(), FailsWith(2, HasSubstr("--largest")));
  EXPECT_THAT(start_senders({"--largest", "199"}).wait(), FailsWith(1, HasSubstr("--smallest")));
  EXPECT_THAT(drain(), StartsWith("received 0 fragments"));
  EXPECT_THAT(start_senders({"--senders", "2"}).wait(), FailsWith(1, HasSubstr("refused")));
}

struct ShortTimeoutDaqSamples : DaqSamples {
  ShortTimeoutDaqSamples() : DaqSamples("2") {}
};

TEST_F(ShortTimeoutDaqSamples, FrozenSenderDoesNotBlockDrain) {
  const process frozen_senders = start_senders({"--senders", "1", "--largest", "500000"});
  wait_for_senders(1);
  frozen_senders.suspend();
  collector.signal(SIGTERM);
  EXPECT_THAT(collector.read_error_line(), HasSubstr("frozen"));
  EXPECT_THAT(collector.wait().out, EndsWith("; 1 senders lost\n"));
}

TEST(ReadoutDaqSamples, ConsumersGetEveryFragmentAndMonitorCountsItsDrops) {
  server readout("weft-daq-readout",
                 {"0.0.0.0:0", "--consumers", "3", "--topics", "10", "--fragments", "1000", "--largest", "300000"});
  const auto start_consumer = [&](std::vector<std::string> arguments) {
    for (const route& route_entry : get_routes()) arguments.push_back(route_entry.server + ":" + readout.port);
    return process(make_command("weft-daq-consume", arguments));
  };
  process consumer = start_consumer({});
  process partial_consumer = start_consumer({"--first", "2", "--last", "4"});
  process monitor = start_consumer({"--monitor"});
  const std::string summary = readout.read_line();
  ASSERT_THAT(summary, StartsWith("published 1000 fragments"));
  EXPECT_THAT(consumer.wait(), SucceedsWith("received" + summary.substr(9, summary.find(';') - 9) + "; 0 dropped\n"));
  EXPECT_THAT(partial_consumer.read_line(), StartsWith("received 300 fragments"));
  const std::string line = monitor.read_line();
  EXPECT_EQ(std::stoi(line.substr(9)) + std::stoi(line.substr(line.find(';') + 1)), 1000) << line;
}

}  // namespace
}  // namespace sample_test
