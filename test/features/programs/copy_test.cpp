// weft-copy, as real processes.

#include <fcntl.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <random>
#include <sstream>
#include <string>

#include "features/channel/raw_packets.hpp"
#include "samples.hpp"
#include "support/dual_link_network.hpp"
#include "support/raw_peer.hpp"

namespace sample_test {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ContainsRegex;
using testing::ElementsAre;
using testing::EndsWith;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::StartsWith;

constexpr std::size_t multi_block_size = (5 << 20) + 3;

std::string read_contents(const fs::path& file) { return (std::ostringstream() << std::ifstream(file).rdbuf()).str(); }

class CopySample : public testing::Test {
 protected:
  CopySample() { fs::create_directory(target.parent_path()); }
  ~CopySample() override { fs::remove_all(directory); }

  static fs::path make_directory() {
    std::string name = fs::temp_directory_path() / "weft-copy-XXXXXX";
    if (::mkdtemp(name.data()) == nullptr) throw std::runtime_error("cannot make " + name);
    return name;
  }

  void write_source(std::size_t size) const {
    std::vector<std::uint64_t> words(size / 8 + 1);
    std::ranges::generate(words, std::mt19937_64(size));
    std::ofstream(source).write(reinterpret_cast<const char*>(words.data()), static_cast<std::streamsize>(size));
  }

  [[nodiscard]] server start_receiver(const std::string& timeout = "60") const {
    return {"weft-copy", {"receive", target, "0.0.0.0:0", "--progress", "--timeout", timeout}};
  }

  /// The sender transfers one block, then waits 30 minutes for its rate limit.
  [[nodiscard]] process start_slow_sender(const server& receiver) const {
    write_source(multi_block_size);
    return process(
        make_command("weft-copy", {"send", source, get_server_host() + ":" + receiver.port, "--limit", "0.001"}));
  }

  [[nodiscard]] std::vector<std::string> list_received_files() const {
    std::vector<std::string> names;
    for (const auto& entry : fs::directory_iterator(target.parent_path())) names.push_back(entry.path().filename());
    return names;
  }

  /// Sends `messages` to a receiver from a raw peer, and returns the receiver's result.
  process_result run_receiver_with_messages(const std::vector<std::string>& messages) {
    server receiver = start_receiver();
    raw_peer sender;
    sender.connect(get_server_host(), static_cast<std::uint16_t>(std::stoi(receiver.port)),
                   make_client_hello().encode());
    std::string frames;
    for (const std::string& message : messages) frames += make_message_frame(message);
    sender.send(make_packet(1, frames));
    const process_result result = receiver.wait();
    EXPECT_THAT(list_received_files(), IsEmpty());
    return result;
  }

  fs::path directory = make_directory();
  fs::path source = directory / "source";
  fs::path target = directory / "in" / "copy";
};

TEST_F(CopySample, CopiesOverBothPortsWithProgressThroughputAndChecksum) {
  std::size_t size = multi_block_size;
  for (const route& route_entry : get_routes()) {
    write_source(++size);
    const std::string checksum = process({"sha256sum", source}).read_line().substr(0, 64);
    const auto summary = AllOf(ContainsRegex(std::to_string(size) + " bytes in [0-9.]+ s \\([0-9.]+ MiB/s\\)"),
                               EndsWith("sha256 " + checksum + "\n"));
    server receiver = start_receiver();
    const process_result sent = run_program(
        "weft-copy", {"send", source, route_entry.server + ":" + receiver.port, "--from", route_entry.client});
    const process_result received = receiver.wait();
    EXPECT_EQ(sent.status, 0) << sent;
    EXPECT_EQ(received.status, 0) << received;
    EXPECT_THAT(sent.out, summary);
    EXPECT_THAT(received.out, summary);
    EXPECT_EQ(sent.err, "") << "no progress bar without a terminal or --progress";
    EXPECT_THAT(received.err, AllOf(HasSubstr(" ]  39% 2.0 MiB"), HasSubstr("#] 100% 5.0 MiB")));
    EXPECT_TRUE(read_contents(target) == read_contents(source));
    EXPECT_THAT(list_received_files(), ElementsAre("copy"));
  }
}

TEST_F(CopySample, ReportsEachRailAndSurvivesLinkFailure) {
  SKIP_WITHOUT_DUAL_LINK_NETWORK();
  write_source(12 << 20);
  dual_link_network network;
  process receiver = network.start_server(make_command("weft-copy", {"receive", target, "0.0.0.0:0", "--progress"}));
  const std::string first_line = receiver.read_line();
  const std::string port = first_line.substr(first_line.rfind(':'));
  process sender = dual_link_network::start_client(
      make_command("weft-copy", {"send", source, dual_link_network::get_server_host(0) + port,
                                 dual_link_network::get_server_host(1) + port, "--limit", "2"}));

  const auto ports = dual_link_network::get_server_ports();
  while (!testing::Value(receiver.read_error_line(), ContainsRegex(ports[0] + " [0-9.]+ . " + ports[1] + " [0-9.]+"))) {
  }
  sender.suspend();  // So that it cannot finish first.
  network.cut_link(0);
  sender.resume();

  const process_result received = receiver.wait();
  EXPECT_EQ(received.status, 0) << received;
  EXPECT_EQ(sender.wait().status, 0);
  EXPECT_THAT(received.err, HasSubstr(ports[0] + " down"));
  EXPECT_THAT(received.out, ContainsRegex(ports[0] + ": [0-9]+ bytes \\([0-9.]+ MiB/s\\), times lost: [1-9]"));
  EXPECT_TRUE(read_contents(target) == read_contents(source));
}

TEST_F(CopySample, CopiesAnEmptyFile) {
  write_source(0);
  server receiver = start_receiver();
  EXPECT_THAT(run_program("weft-copy", {"send", source, get_server_host() + ":" + receiver.port}).out,
              StartsWith("sent 0 bytes"));
  EXPECT_EQ(receiver.wait().status, 0);
  EXPECT_EQ(fs::file_size(target), 0U);
}

TEST_F(CopySample, ReplacesFileWithMaximumNameLengthAndKeepsPermissions) {
  constexpr fs::perms owner_only = fs::perms::owner_read | fs::perms::owner_write;
  write_source(100);
  target.replace_filename(std::string(255, 'n'));
  std::ofstream(target) << "old";
  fs::permissions(target, owner_only);
  server receiver = start_receiver();
  EXPECT_EQ(run_program("weft-copy", {"SEND", source, get_server_host() + ":" + receiver.port}).status, 0);
  EXPECT_EQ(receiver.wait().status, 0);
  EXPECT_EQ(read_contents(target), read_contents(source));
  EXPECT_EQ(fs::status(target).permissions(), owner_only);
}

TEST_F(CopySample, SenderReportsReceiverWriteError) {
  write_source(multi_block_size);
  std::vector<std::string> limited = make_command("weft-copy", {"receive", target, "0.0.0.0:0"});
  limited.insert(limited.begin(), {"env", "--ignore-signal=XFSZ", "prlimit", "--fsize=3000000"});
  process receiver(limited);
  const std::string first_line = receiver.read_line();
  EXPECT_THAT(run_program("weft-copy", {"send", source, get_server_host() + first_line.substr(first_line.rfind(':'))}),
              FailsWith(1, AllOf(HasSubstr("receiver error: cannot write"), HasSubstr("File too large"))));
  EXPECT_EQ(receiver.wait().status, 1);
  EXPECT_THAT(list_received_files(), IsEmpty());
}

TEST_F(CopySample, KilledSenderLeavesExistingFileUnchanged) {
  std::ofstream(target) << "old";
  server receiver = start_receiver();
  process sender = start_slow_sender(receiver);
  receiver.read_error_line();
  sender.kill();
  EXPECT_THAT(receiver.wait(), FailsWith(1, HasSubstr("the peer has died")));
  EXPECT_THAT(list_received_files(), ElementsAre("copy"));
  EXPECT_EQ(read_contents(target), "old");
}

TEST_F(CopySample, InterruptedReceiverRemovesPartialFile) {
  server receiver = start_receiver();
  const process sender = start_slow_sender(receiver);
  receiver.read_error_line();
  receiver.signal(SIGINT);
  EXPECT_EQ(receiver.wait().status, 128 + SIGINT);
  EXPECT_THAT(list_received_files(), IsEmpty());
}

TEST_F(CopySample, KilledReceiverLeavesNoFile) {
  const int unnamed_file = ::open(directory.c_str(), O_WRONLY | O_TMPFILE | O_CLOEXEC, 0600);
  if (unnamed_file < 0) GTEST_SKIP() << directory << " does not support O_TMPFILE";
  ::close(unnamed_file);
  server receiver = start_receiver();
  const process sender = start_slow_sender(receiver);
  receiver.read_error_line();
  receiver.kill();
  EXPECT_THAT(list_received_files(), IsEmpty());
}

TEST_F(CopySample, SilentSenderTimesOut) {
  server receiver = start_receiver("0.2");
  raw_peer sender;
  sender.connect(get_server_host(), static_cast<std::uint16_t>(std::stoi(receiver.port)), make_client_hello().encode());
  EXPECT_THAT(receiver.wait(), FailsWith(1, HasSubstr("no response within 0.2 s")));
  EXPECT_THAT(list_received_files(), IsEmpty());
}

TEST_F(CopySample, InvalidSenderMessagesCreateNoFile) {
  EXPECT_THAT(run_receiver_with_messages({"weft-copy/1 0", std::string(64, '0')}),
              FailsWith(1, HasSubstr("checksums differ")));
  EXPECT_THAT(run_receiver_with_messages({"weft-copy/1 9", "weft1.AAAA"}), FailsWith(1, HasSubstr("not a ticket")));
  EXPECT_THAT(run_receiver_with_messages({"weft-copy/1 18446744073709551615"}),
              FailsWith(1, HasSubstr("bytes that are free")));
  EXPECT_THAT(run_receiver_with_messages({"\x1b[2J"}),
              FailsWith(1, AllOf(HasSubstr("not weft-copy"), testing::Not(HasSubstr("\x1b")))));
}

TEST_F(CopySample, BadPathsAreReportedBeforeAnyConnection) {
  EXPECT_THAT(run_program("weft-copy", {"send", source, "127.0.0.1:1"}),
              FailsWith(1, HasSubstr("source: No such file")));
  EXPECT_THAT(run_program("weft-copy", {"receive", directory, "127.0.0.1:0"}),
              FailsWith(1, HasSubstr("not a regular file")));
  EXPECT_THAT(run_program("weft-copy", {}), FailsWith(2, HasSubstr("subcommand")));
}

}  // namespace
}  // namespace sample_test
