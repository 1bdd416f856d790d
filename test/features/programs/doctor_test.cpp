#include <pty.h>
#include <unistd.h>

#include <boost/property_tree/json_parser.hpp>

#include <sys/syscall.h>
#include <future>
#include <sstream>
#include <string>
#include <vector>

#include "samples.hpp"
#include "support/network.hpp"
#include "support/sandbox.hpp"

namespace sample_test {
namespace {

using boost::property_tree::ptree;
using testing::AllOf;
using testing::ContainsRegex;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

/// `launcher` is a command prefix, such as {"env", "NAME=value"}.
process_result run_doctor(const std::vector<std::string>& arguments, std::vector<std::string> launcher = {}) {
  launcher.push_back(get_program_path("weft-doctor"));
  launcher.insert(launcher.end(), arguments.begin(), arguments.end());
  return process(launcher).wait();
}

ptree parse_json(const std::string& json) {
  ptree tree;
  std::istringstream text(json);
  read_json(text, tree);
  return tree;
}

std::vector<std::string> get_column(const ptree& list, const std::string& key) {
  std::vector<std::string> values;
  for (const auto& [unnamed, item] : list) values.push_back(item.get<std::string>(key));
  return values;
}

#define SKIP_UNDER_EMULATION() \
  if (uses_verbs()) GTEST_SKIP() << "independent of the provider, and slow under emulation"

TEST(Doctor, DescribesPortsProvidersAndFaults) {
  const process_result result = run_doctor({});
  EXPECT_EQ(result.status, 0) << result;
  EXPECT_EQ(result.err, "");
  EXPECT_THAT(result.out,
              AllOf(ContainsRegex("lo +- +- +up +127\\.0\\.0\\.1"),
                    ContainsRegex("connected +connectionless +RMA +atomics +sleeps when idle"),
                    ContainsRegex("\n  tcp +yes +no +yes +no +yes "), ContainsRegex("tcp;ofi_rxm +no +yes +yes +yes "),
                    ContainsRegex("shm +no +yes +yes +yes +no "), HasSubstr("Known faults"),
                    HasSubstr("It checks neither the key nor the bounds"), Not(HasSubstr("\x1b"))));
  if (!uses_verbs()) return;
  EXPECT_THAT(result.out, AllOf(ContainsRegex("roce1 +rxe1 port 1 +Ethernet +up +192\\.168\\.2\\.17"),
                                ContainsRegex("\n  verbs +yes +no +yes +(yes|no) +yes +rxe0 rxe1 rxe2 rxe3"),
                                ContainsRegex("verbs;ofi_rxm +no +yes"), HasSubstr("verbs: The registration cache")));
}

TEST(Doctor, WarnsAboutEnvironmentSettings) {
  SKIP_UNDER_EMULATION();
  const process_result result = run_doctor({"--json"}, {"prlimit", "--memlock=65536", "env", "FI_PROVIDER=tcp"});
  const ptree warnings = parse_json(result.out).get_child("warnings");
  EXPECT_THAT(get_column(warnings, "topic"), testing::IsSupersetOf({"memlock", "FI_PROVIDER"}));
  EXPECT_THAT(get_column(warnings, "text").at(0), HasSubstr("64 KiB"));
  EXPECT_THAT(get_column(parse_json(result.out).get_child("usable"), "provider"),
              testing::Each(testing::StartsWith("tcp")));
}

TEST(Doctor, NamesLibraryThatInstalledSignalHandlers) {
  SKIP_UNDER_EMULATION();
  if (!process({"ldd", get_program_path("weft-doctor")}).wait().out.contains("libinfinipath")) {
    GTEST_SKIP() << "this libfabric loads no library that installs handlers";
  }
  EXPECT_THAT(run_doctor({}, {"env", "-u", "IPATH_NO_BACKTRACE"}).out,
              ContainsRegex("signals: libinfinipath.*SIGSEGV.*IPATH_NO_BACKTRACE=1"));
  EXPECT_THAT(run_doctor({}, {"env", "IPATH_NO_BACKTRACE=1"}).out, Not(HasSubstr("signals: libinfinipath")));
}

TEST(Doctor, FailsWithoutUsableProvider) {
  SKIP_UNDER_EMULATION();
  const process_result result = run_doctor({}, {"env", "FI_PROVIDER=tpc"});
  EXPECT_EQ(result.status, 1);
  EXPECT_THAT(result.out, HasSubstr("write \"tcp\" for \"tpc\""));
}

TEST(Doctor, AcceptsFiInfoHintSyntaxInAnyCase) {
  SKIP_UNDER_EMULATION();
  const process_result plain = run_doctor({"-p", "tcp", "-t", "FI_EP_MSG", "-c", "FI_MSG|FI_RMA", "-m", "FI_CONTEXT"});
  EXPECT_EQ(plain.status, 0) << plain;
  EXPECT_THAT(plain.out, AllOf(HasSubstr("tcp: matches on"), HasSubstr("tcp;ofi_rxm: it has no FI_EP_MSG")));
  EXPECT_THAT(run_doctor({"--provider=TCP", "--ep_type=fi_ep_msg", "--caps", "fi_msg, Fi_Rma", "--mode=fi_context"}),
              SucceedsWith(plain.out));
  EXPECT_THAT(run_doctor({"-p", "tcp", "--ep-type", "msg", "-c", "msg", "-c", "rma", "-m", "0"}),
              SucceedsWith(plain.out));
}

TEST(Doctor, ReportsCausesOfUnsatisfiableRequest) {
  const process_result result =
      run_program("weft-doctor", {"-t", "msg", "-c", "msg|trigger", "--iov-limit", "9999", "--json"});
  EXPECT_EQ(result.status, 1) << result;
  const ptree document = parse_json(result.out);
  EXPECT_FALSE(document.get<bool>("ok"));
  const ptree& first = document.get_child("verdicts").front().second;
  EXPECT_EQ(first.get<std::string>("provider"), get_test_provider());
  EXPECT_THAT(get_column(first.get_child("findings"), "cause"), ElementsAre("capability", "size_limit"));
}

TEST(Doctor, AcceptsLegacyModeHints) {
  if (!uses_verbs()) GTEST_SKIP() << "needs the RDMA devices of test/softroce-vm";
  const process_result result =
      run_doctor({"-p", "verbs", "-t", "FI_EP_RDM", "-c", "FI_MSG|FI_RMA", "--mr_mode", "FI_MR_BASIC", "-m",
                  "FI_LOCAL_MR|FI_CONTEXT|FI_CONTEXT2|FI_MSG_PREFIX|FI_RX_CQ_DATA", "--progress", "FI_PROGRESS_AUTO"},
                 {"env", "FI_VERBS_IFACE=ib0"});
  EXPECT_EQ(result.status, 1) << result;
  EXPECT_THAT(result.out, HasSubstr("cannot be met\n  verbs;ofi_rxm: FI_VERBS_IFACE=\"ib0\""));
}

TEST(Doctor, EscapesControlCharactersInTextAndJson) {
  SKIP_UNDER_EMULATION();
  const std::string invalid_name = "a\"b\\\n\x1b\xff: c";
  EXPECT_THAT(run_doctor({"-p", invalid_name}).out, AllOf(HasSubstr("there is no provider"), Not(HasSubstr("\x1b"))));
  const ptree document = parse_json(run_doctor({"-p", invalid_name, "--json"}).out);
  EXPECT_THAT(get_column(document.get_child("verdicts").front().second.get_child("findings"), "cause"),
              ElementsAre("unknown_provider"));
}

TEST(Doctor, RejectsInvalidCommandLine) {
  SKIP_UNDER_EMULATION();
  EXPECT_THAT(run_doctor({"-c", "FI_MSG|FI_TAGED"}),
              FailsWith(2, AllOf(HasSubstr("--caps"), HasSubstr("FI_TAGED"), HasSubstr("FI_TAGGED"))));
  EXPECT_THAT(run_doctor({"-t", "stream"}), FailsWith(2, HasSubstr("FI_EP_RDM")));
  EXPECT_THAT(run_doctor({"--tx-size", "-1"}), FailsWith(2, HasSubstr("--tx")));
  EXPECT_THAT(run_doctor({"-P", "65536"}), FailsWith(2, HasSubstr("--port")));
  EXPECT_THAT(run_doctor({"--help"}).out, HasSubstr("--mr_mode"));
}

TEST(Doctor, UsesColourOnlyOnTerminal) {
  SKIP_UNDER_EMULATION();
  const auto run_on_terminal = [](const std::string& settings) {
    int master = -1;
    int slave = -1;
    if (::openpty(&master, &slave, nullptr, nullptr, nullptr) != 0) throw std::runtime_error("no terminal");
    process({"sh", "-c", settings + " \"$0\" -p tpc >" + ::ttyname(slave), get_program_path("weft-doctor")}).wait();
    ::close(slave);
    std::string output;
    for (char character = 0; ::read(master, &character, 1) == 1;) output += character;
    ::close(master);
    return output;
  };
  EXPECT_THAT(run_on_terminal("TERM=xterm NO_COLOR="), HasSubstr("\x1b[31mtpc"));
  EXPECT_THAT(run_on_terminal("TERM=xterm NO_COLOR=1"), AllOf(HasSubstr("tpc"), Not(HasSubstr("\x1b"))));
}

TEST(Doctor, ReportsSharedMemorySupport) {
  EXPECT_THAT(run_doctor({}).out, HasSubstr("  shared memory: available"));
  const auto run_without_system_call = [](long system_call) {
    return std::async(std::launch::async,
                      [=] {
                        weft::test::forbid_system_call(system_call);
                        return parse_json(run_doctor({"--json"}).out).get_child("shared_memory");
                      })
        .get();
  };
  EXPECT_FALSE(run_without_system_call(SYS_memfd_create).get<bool>("works"));
}

TEST(Doctor, TestsEachRdmaPort) {
  if (!uses_verbs()) GTEST_SKIP() << "needs the RDMA devices of test/softroce-vm";
  const process_result result = run_program("weft-doctor", {"--test", "--json"});
  EXPECT_EQ(result.status, 0) << result;
  const ptree tests = parse_json(result.out).get_child("tests");
  EXPECT_THAT(get_column(tests, "port"), ElementsAre("rxe0", "rxe1", "rxe2", "rxe3"));
  EXPECT_THAT(get_column(tests, "passed"), testing::Each("true"));

  const process_result low_memlock = run_doctor({"--test", "-p", "verbs", "-d", "rxe1"},
                                                {"prlimit", "--memlock=65536", "setpriv", "--bounding-set=-ipc_lock"});
  EXPECT_EQ(low_memlock.status, 1) << low_memlock;
  EXPECT_THAT(low_memlock.out, ContainsRegex("rxe1 +192.168.2.17 +FAILED: .*RLIMIT_MEMLOCK"));
}

TEST(Doctor, TestsEachInterfaceThatIsUp) {
  SKIP_UNDER_EMULATION();
  SKIP_WITHOUT_NAMESPACES();
  const network_namespace local;
  const network_namespace remote;
  local.add_veth_link(remote, "good", "10.9.0.1/24", "10.9.0.2/24");
  local.add_veth_link(remote, "idle", "10.9.1.1/24", "10.9.1.2/24");
  local.run("ip link set idle down");
  const auto namespace_guard = local.enter();
  const process_result result = run_program("weft-doctor", {"--test", "--json"});
  EXPECT_EQ(result.status, 0) << result;
  EXPECT_THAT(get_column(parse_json(result.out).get_child("tests"), "port"), ElementsAre("lo", "good"));
  const process_result every_provider = run_doctor({"--test"}, {"env", "ASAN_OPTIONS=detect_leaks=0"});  // net leaks.
  EXPECT_EQ(every_provider.status, 0) << every_provider;

  local.run("ip route replace prohibit 10.9.0.1 table local; ip route delete local 10.9.0.1 table local || true");
  const process_result blocked = run_program("weft-doctor", {"--test"});
  EXPECT_EQ(blocked.status, 1) << blocked;
  EXPECT_THAT(blocked.out, AllOf(ContainsRegex("lo +127.0.0.1 +passed"), ContainsRegex("good +10.9.0.1 +FAILED")));
}

TEST(DoctorBetweenHosts, PassesOnEachKindOfRailAndReportsBothHosts) {
  for (const std::string& name : {get_test_provider(), get_test_provider() + ";ofi_rxm"}) {
    process remote_doctor({get_program_path("weft-doctor"), "--provider", name, "--serve", get_server_host() + ":0"});
    const std::string first_line = remote_doctor.read_line();
    const std::string address = first_line.substr(first_line.rfind(' ') + 1);
    const process_result result = run_doctor({"--provider", name, "--peer", address});
    EXPECT_EQ(result.status, 0) << result;
    EXPECT_THAT(result.out, AllOf(ContainsRegex("that host: weft .*provider " + name), HasSubstr("zero-copy")));
    const ptree steps =
        parse_json(run_doctor({"--provider", name, "--peer", address, "--json"}).out).get_child("two_hosts.steps");
    EXPECT_THAT(get_column(steps, "name"),
                ElementsAre("connect", "messages", "remote access", "cancellation", "reconnect"));
    EXPECT_THAT(get_column(steps, "passed"), testing::Each("true"));
  }
}

TEST(DoctorBetweenHosts, NamesTheStepThatFailsAndItsCause) {
  const process_result result = run_doctor({"--provider", "tcp", "--peer", "127.0.0.1:" + get_unused_port()});
  EXPECT_EQ(result.status, 1);
  EXPECT_THAT(result.out, AllOf(HasSubstr("connect: FAILED: connection refused"), Not(HasSubstr("passed"))));
}

TEST(DoctorBetweenHosts, WarnsAboutProvidersUntestedOnHardware) {
  for (const char* name : {"efa", "cxi", "opx"})
    EXPECT_THAT(run_doctor({"--provider", name, "--peer", "127.0.0.1:1"}).out, HasSubstr("never run on this hardware"));
}

}  // namespace
}  // namespace sample_test
