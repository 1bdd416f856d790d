// weft-listener and weft-connect, as real processes.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <csignal>
#include <list>
#include <set>
#include <string>

#include "samples.hpp"

namespace sample_test {
namespace {

using testing::AllOf;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::StartsWith;

class EchoSamples : public testing::Test {
 protected:
  process_result connect_with(std::vector<std::string> arguments) {
    arguments.insert(arguments.begin(), {host, listener.port});
    return run_program("weft-connect", arguments);
  }

  std::string host = get_routes()[0].server;
  server listener{"weft-listener", {"0.0.0.0:0"}};
};

TEST_F(EchoSamples, OneListenerServesBothPortsAndPrintsDomain) {
  EXPECT_EQ(listener.first_line, "listening on 0.0.0.0:" + listener.port);
  std::set<std::string> domains;
  for (const route& route_entry : get_routes()) {
    EXPECT_THAT(run_program("weft-connect", {route_entry.server, listener.port, "--from", route_entry.client,
                                             "--message", "two words"}),
                SucceedsWith("two words\n"));
    // The listener is still running, so this also shows that it flushes each line.
    const std::string line = listener.read_line();
    EXPECT_THAT(line, StartsWith("accepted " + route_entry.client + ":"));
    EXPECT_THAT(line, HasSubstr(" on " + route_entry.server + ":" + listener.port + " (provider " +
                                get_test_provider() + ", domain "));
    domains.insert(line.substr(line.rfind(' ') + 1));
  }
  if (get_test_provider() == "verbs") {
    EXPECT_THAT(domains, testing::ElementsAre("rxe0)", "rxe1)"));
  }
}

TEST_F(EchoSamples, HostAndPortMayBeOneArgument) {
  EXPECT_THAT(run_program("weft-connect", {host + ":" + listener.port}), SucceedsWith("hello\n"));
}

TEST_F(EchoSamples, EchoesEmptyAndLongMessages) {
  EXPECT_THAT(connect_with({"--message", ""}), SucceedsWith("\n"));
  std::string text;
  for (int i = 0; text.size() < 65536; ++i) text += std::to_string(i) + ' ';
  text.resize(65536);
  EXPECT_THAT(connect_with({"--message", text}), SucceedsWith(text + "\n"));
}

TEST_F(EchoSamples, ControlCharactersInTheEchoAreEscaped) {
  const process_result client = connect_with({"--message", "before\x1b[2Jafter"});
  EXPECT_EQ(client.status, 0) << client;
  EXPECT_THAT(client.out, AllOf(StartsWith("before"), HasSubstr("after"), testing::Not(HasSubstr("\x1b"))));
}

TEST_F(EchoSamples, ServesConcurrentClients) {
  std::list<process> clients;
  for (std::size_t i = 0; i < 4; ++i) {
    clients.emplace_back(
        make_command("weft-connect", {get_routes()[i % 2].server, listener.port, "-m", std::to_string(i)}));
  }
  int i = 0;
  for (process& client : clients) EXPECT_THAT(client.wait(), SucceedsWith(std::to_string(i++) + "\n"));
}

TEST_F(EchoSamples, PortInUseIsReported) {
  EXPECT_THAT(run_program("weft-listener", {"0.0.0.0:" + listener.port}),
              FailsWith(1, AllOf(StartsWith("weft-listener: "), HasSubstr(listener.port), HasSubstr("in use"))));
}

TEST_F(EchoSamples, RefusedConnectionIsReported) {
  const std::string port = get_unused_port();
  EXPECT_THAT(
      run_program("weft-connect", {host, port}),
      FailsWith(1, AllOf(StartsWith("weft-connect: "), HasSubstr(host + ":" + port), ContainsRegex("refused|listen"))));
}

TEST_F(EchoSamples, ClientTimesOutOnFrozenListener) {
  listener.suspend();
  EXPECT_THAT(connect_with({"--timeout", "0.2"}), FailsWith(1, HasSubstr("no response within 0.2 s")));
}

class EchoSamplesSignal : public EchoSamples, public testing::WithParamInterface<int> {};

TEST_P(EchoSamplesSignal, StopsTheListenerAndFreesItsPort) {
  EXPECT_THAT(connect_with({}), SucceedsWith("hello\n"));
  listener.read_line();
  listener.signal(GetParam());
  EXPECT_THAT(listener.wait(), SucceedsWith(""));
  EXPECT_EQ(server("weft-listener", {"0.0.0.0:" + listener.port}).port, listener.port);
}

TEST_P(EchoSamplesSignal, StopsAWaitingClient) {
  listener.suspend();
  process client(make_command("weft-connect", {host, listener.port, "--verbose", "--timeout", "600"}));
  EXPECT_THAT(client.read_error_line(), StartsWith("connecting to"));
  client.signal(GetParam());
  const process_result result = client.wait();
  EXPECT_EQ(result.status, 128 + GetParam());
  EXPECT_EQ(result.out + result.err, "");
}

INSTANTIATE_TEST_SUITE_P(Signals, EchoSamplesSignal, testing::Values(SIGINT, SIGTERM),
                         [](const auto& test) { return test.param == SIGINT ? "Interrupt" : "Terminate"; });

TEST(EchoSamplesLimit, OversizedMessageClosesOnlyItsConnection) {
  server listener("weft-listener", {"0.0.0.0:0", "--max-message-size", "8"});
  const std::string address = get_routes()[0].server + ":" + listener.port;
  EXPECT_THAT(run_program("weft-connect", {address, "--message", "123456789"}),
              FailsWith(1, HasSubstr("no echo from")));
  EXPECT_THAT(listener.read_error_line(), HasSubstr("longer than --max-message-size (8 bytes)"));
  EXPECT_THAT(run_program("weft-connect", {address, "--message", "12345678"}), SucceedsWith("12345678\n"));
}

TEST(EchoSamplesCommandLine, ProviderIsSelectedByDefault) {
  process listener({get_program_path("weft-listener"), "0.0.0.0:0"});
  const std::string first_line = listener.read_line();
  const std::string address = get_routes()[0].server + first_line.substr(first_line.rfind(':'));
  EXPECT_THAT(process({get_program_path("weft-connect"), address}).wait(), SucceedsWith("hello\n"));
  EXPECT_THAT(listener.read_line(), HasSubstr(get_test_provider() == "verbs" ? "provider verbs" : "provider tcp"));
}

TEST(EchoSamplesCommandLine, HelpListsTheOptions) {
  for (const char* program : {"weft-listener", "weft-connect"}) {
    const process_result help = process({get_program_path(program), "--help"}).wait();
    EXPECT_EQ(help.status, 0) << help;
    EXPECT_THAT(help.out, AllOf(HasSubstr(program), HasSubstr("--provider")));
  }
}

TEST(EchoSamplesCommandLine, UsageErrorPrintsOneLine) {
  EXPECT_THAT(run_program("weft-connect", {}), FailsWith(2, HasSubstr("HOST is required")));
  EXPECT_THAT(run_program("weft-connect", {"127.0.0.1:1", "--timeout", "0"}), FailsWith(2, HasSubstr("--timeout")));
  EXPECT_THAT(run_program("weft-listener", {"--unknown"}), FailsWith(2, HasSubstr("--unknown")));
}

TEST(EchoSamplesCommandLine, InvalidAddressesAreRejectedWithReason) {
  EXPECT_THAT(run_program("weft-connect", {"127.0.0.1"}), FailsWith(1, HasSubstr("port")));
  EXPECT_THAT(run_program("weft-connect", {"127.0.0.1", "70000"}), FailsWith(1, HasSubstr("70000")));
  EXPECT_THAT(run_program("weft-connect", {"127.0.0.1:1,127.0.0.2:1", "1"}), FailsWith(1, HasSubstr("it is a list")));
  EXPECT_THAT(run_program("weft-connect", {"127.0.0.1:1", "1"}), FailsWith(1, HasSubstr("already includes a port")));
  // Reserved for documentation, so it is no address of this machine.
  EXPECT_THAT(run_program("weft-listener", {"192.0.2.1:0"}), FailsWith(1, HasSubstr("192.0.2.1")));
}

TEST(EchoSamplesCommandLine, UnknownProviderIsNamed) {
  EXPECT_THAT(process({get_program_path("weft-listener"), "--provider", "nonexistent", "127.0.0.1:0"}).wait(),
              FailsWith(1, HasSubstr("nonexistent")));
}

}  // namespace
}  // namespace sample_test
