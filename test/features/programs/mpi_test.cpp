// Four ranks under the real mpirun, against two data servers.

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>

#include "data-server/protocol.hpp"
#include "samples.hpp"
#include "support/fixture.hpp"

namespace sample_test {
namespace {

using testing::EndsWith;
using testing::HasSubstr;

bool is_mpi_on_libfabric() { return std::getenv("WEFT_TEST_MPI_ON_LIBFABRIC") != nullptr; }

class MpiJob : public testing::Test {
 protected:
  void SetUp() override {
    if (!std::filesystem::exists(get_program_path("weft-mpi-client"))) {
      ASSERT_FALSE(is_mpi_on_libfabric()) << "test/intel-mpi needs a build that has found MPICH";
      GTEST_SKIP() << "no MPI was found by the build";
    }
    std::filesystem::create_directory(directory);
    ASSERT_EQ(::mkfifo(input_.c_str(), 0600), 0);
    input_descriptor_ = ::open(input_.c_str(), O_RDWR | O_CLOEXEC);
  }

  void TearDown() override {
    ::close(input_descriptor_);
    std::filesystem::remove_all(directory);
  }

  /// MPICH and Open MPI each ignore the other's settings. Both are kept off the network.
  process launch(std::vector<std::string> arguments) const {
    arguments.insert(arguments.begin(), {"--device", get_server_host()});
    std::vector<std::string> command_line = make_command("weft-mpi-client", arguments);
    // UCX's hooks on memory crash AddressSanitizer, and an MPI need not free all that it has.
    command_line.insert(command_line.begin(), {"env", "UCX_MEM_EVENTS=no", "ASAN_OPTIONS=detect_leaks=0"});
    command_line.insert(
        command_line.begin(),
        {"sh", "-c", R"(exec env "$@" <"$0")", input_, "HYDRA_IFACE=lo", "UCX_TLS=self,sm", "OMPI_ALLOW_RUN_AS_ROOT=1",
         "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1", "OMPI_MCA_rmaps_base_oversubscribe=1", "OMPI_MCA_btl=self,vader",
         "OMPI_MCA_oob_tcp_if_include=lo", "mpirun", "-n", "4"});
    return process(command_line);
  }

  void press_enter() const { ASSERT_EQ(::write(input_descriptor_, "\n", 1), 1); }

  static std::string make_address(const std::string& port) { return get_server_host() + ':' + port; }

  static std::string get_expected_summary(const server& first_server, int first_count, const server& second_server,
                                          int second_count, int tickets) {
    return make_address(first_server.port) + " counted " + std::to_string(first_count) + '\n' +
           make_address(second_server.port) + " counted " + std::to_string(second_count) + '\n' +
           std::to_string(tickets) + " tickets obtained\n";
  }

  const std::filesystem::path directory = testing::TempDir() + "weft-mpi-" + std::to_string(::getpid());

 private:
  const std::string input_ = directory / "input";
  int input_descriptor_ = -1;
};

TEST_F(MpiJob, ServersStartedFirstAndOneRestartedMidway) {
  server first_server("weft-data-server", {make_address("0")});
  server second_server("weft-data-server", {make_address(get_unused_port())});
  process job = launch({"--step", "--rounds", "2", make_address(first_server.port), make_address(second_server.port)});
  EXPECT_EQ(job.read_line(), "4 ranks started");
  EXPECT_EQ(job.read_line(), "round 1 verified");
  second_server.kill();
  const server restarted_server("weft-data-server", {make_address(second_server.port)});
  press_enter();

  const process_result result = job.wait();
  EXPECT_EQ(result.status, 0) << result;
  EXPECT_THAT(result.out,
              EndsWith("round 2 verified\n" + get_expected_summary(first_server, 4, restarted_server, 2, 6)));
  for (const char* verb : {" joined", " joined", " left", " left"})
    EXPECT_THAT(first_server.read_line(), EndsWith(verb));
  first_server.signal(SIGTERM);
  EXPECT_THAT(first_server.wait(), SucceedsWith(""));
}

TEST_F(MpiJob, ServersStartedLastOnFixedPorts) {
  const std::vector addresses{make_address(get_unused_port()), make_address(get_unused_port())};
  process job = launch(addresses);
  EXPECT_EQ(job.read_line(), "4 ranks started");
  const server first_server("weft-data-server", {addresses[0]});
  const server second_server("weft-data-server", {addresses[1]});
  const process_result result = job.wait();
  EXPECT_EQ(result.status, 0) << result;
  EXPECT_THAT(result.out, EndsWith("round 3 verified\n" + get_expected_summary(first_server, 6, second_server, 6, 4)));
}

// test/intel-mpi runs these on an MPI that uses the same libfabric as weft.
class MpiStartOrder : public MpiJob {
 protected:
  void run_job(std::vector<std::string> arguments) const {
    const server first_server("weft-data-server", {make_address("0")});
    const server second_server("weft-data-server", {make_address("0")});
    arguments.insert(arguments.end(),
                     {"--words", "100k", make_address(first_server.port), make_address(second_server.port)});
    const process_result result = launch(arguments).wait();
    EXPECT_EQ(result.status, 0) << result;
    EXPECT_THAT(result.out,
                HasSubstr("round 3 verified\n" + get_expected_summary(first_server, 6, second_server, 6, 4)));
    if (is_mpi_on_libfabric()) {
      EXPECT_THAT(result.out, HasSubstr("libfabric provider: " + get_test_provider()));
    }
  }
};

TEST_F(MpiStartOrder, FabricFirst) { run_job({}); }

TEST_F(MpiStartOrder, MpiFirst) { run_job({"--mpi-first"}); }

TEST_F(MpiJob, ServersAreFoundThroughContactFiles) {
  if (uses_verbs())
    GTEST_SKIP() << "contact files do not depend on the provider, and MPI starts slowly under emulation";
  process job = launch({"--rounds", "1", "--contact-file", directory / "one", "--contact-file", directory / "two"});
  EXPECT_EQ(job.read_line(), "4 ranks started");
  const server first_server("weft-data-server", {make_address("0"), "--contact-file", directory / "one"});
  const server second_server("weft-data-server", {make_address("0"), "--contact-file", directory / "two"});
  const process_result result = job.wait();
  EXPECT_EQ(result.status, 0) << result;
  EXPECT_THAT(result.out, EndsWith(get_expected_summary(first_server, 2, second_server, 2, 4)));
}

TEST_F(MpiJob, TimesOutWhenServerNeverStarts) {
  if (uses_verbs()) GTEST_SKIP() << "the limit does not depend on the provider, and MPI starts slowly under emulation";
  const process_result result = launch({"--timeout", "1", make_address("1")}).wait();
  EXPECT_NE(result.status, 0);
  EXPECT_THAT(result.err, HasSubstr("server " + make_address("1") + ", over " + get_sample_provider()));
}

TEST(DataServer, DiscardsNonRequestMessages) {
  const server memory_server("weft-data-server", {get_server_host() + ":0"});
  fabric_loop self;
  weft::rdm_endpoint client(self.fabric, self.get_ephemeral_address());
  const weft::peer server_peer = client.add_peer(weft::address::parse(get_server_host() + ':' + memory_server.port));
  // Above the eager limit, so the send completes only if the server receives it.
  const std::string invalid_request(300'000, '?');
  self.wait_for_result(client.async_send_to(asio::buffer(invalid_request), server_peer, 99, as_pending));
  self.wait_for_result(
      client.async_send_to(asio::const_buffer(), server_peer, data_server::ticket_request, as_pending));
  std::string reply(512, '\0');
  reply.resize(
      self.wait_for_result(client.async_receive_from(asio::buffer(reply), weft::match::any(), as_pending)).size);
  EXPECT_GT(weft::ticket::parse(reply).size(), 0U);
}

TEST(DataServer, ReportsAddressInUse) {
  const server first("weft-data-server", {get_server_host() + ":0"});
  EXPECT_THAT(run_program("weft-data-server", {get_server_host() + ':' + first.port}),
              FailsWith(1, HasSubstr("already in use")));
}

}  // namespace
}  // namespace sample_test
