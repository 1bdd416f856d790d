// The strict NIC in a child process, configured only by environment variables.

#include <sys/resource.h>

#include <csignal>

#include "stress/strict_nic/raw_endpoint.hpp"
#include "support/child_process_entry.hpp"

namespace weft::test {
namespace {

const std::string hello_with_credit = {"weft\x02\x00", 6};

/// Prints its port, memory address and key, then the first 5 bytes of that memory after it receives a message.
const child_process_entry nic_target("nic-target", [](const child_process_entry::arguments&) {
  raw_endpoint server;
  child_process_entry::print_line(std::to_string(server.listen()));
  server.open_endpoint(*server.wait_for_request());
  fi_recv(server.get_ep(), &server.bytes.back(), 1, server.get_descriptor(), 0, nullptr);
  server.accept(hello_with_credit);
  child_process_entry::print_line(std::to_string(server.get_address()));
  child_process_entry::print_line(std::to_string(server.get_key()));
  server.wait_for_event(FI_CONNECTED);
  server.wait_for_completion();
  child_process_entry::print_line(server.bytes.substr(0, 5));
});

/// Prints its effective settings, then sends without a posted receive.
const child_process_entry nic_violator("nic-violator", [](const child_process_entry::arguments&) {
  const rlimit no_core{};
  ::setrlimit(RLIMIT_CORE, &no_core);
  raw_endpoint client;
  raw_endpoint server;
  connect_raw_pair(client, server);
  client.write(1, server);
  child_process_entry::print_line(strict_nic::get_connections().at(0).late_bytes > 0 ? "late" : "immediate");
  child_process_entry::print_line(get_tcp_info(0, FI_SOURCE)->ep_attr->protocol == FI_PROTO_IWARP ? "iWARP"
                                                                                                  : "InfiniBand");
  client.send(1);
});

process_result run_violator(std::vector<std::string> environment) {
  environment.insert(environment.begin(), "env");
  for (const std::string& word : nic_violator.make_command()) environment.push_back(word);
  return process(environment).wait();
}

using NicProcesses = NicTest;

TEST_F(NicProcesses, CrossProcessAccessWorksAndSameProcessChecksAreSkipped) {
  strict_nic::emulate_nic({.late_writes = true, .count_all_receives = true});
  process target = nic_target.start();
  raw_endpoint client;
  client.connect(static_cast<std::uint16_t>(std::stoul(target.read_line())), hello_with_credit);
  client.wait_for_event(FI_CONNECTED);
  EXPECT_FALSE(strict_nic::get_connections().at(0).counts_receives);
  const std::uint64_t address = std::stoull(target.read_line());
  const std::uint64_t key = std::stoull(target.read_line());
  client.bytes.replace(0, 3, "far");
  fi_write(client.get_ep(), client.bytes.data(), 3, client.get_descriptor(), 0, address + 1, key, nullptr);
  EXPECT_EQ(client.wait_for_completion().err, 0);
  client.send(1);
  client.wait_for_completion();
  EXPECT_EQ(target.read_line(), ".far.");
}

TEST_F(NicProcesses, EnvironmentSelectsSettingsAndViolationAborts) {
  const process_result lenient =
      run_violator({"WEFT_NIC_LATE_WRITES=", "WEFT_NIC_IWARP=0", "WEFT_NIC_COUNT_ALL_RECEIVES=0"});
  EXPECT_EQ(lenient.status, 0) << lenient;
  EXPECT_EQ(lenient.out, "immediate\nInfiniBand\n");

  const process_result strict =
      run_violator({"WEFT_NIC_LATE_WRITES=1", "WEFT_NIC_IWARP=1", "WEFT_NIC_COUNT_ALL_RECEIVES=1"});
  EXPECT_EQ(strict.status, -SIGABRT) << strict;
  EXPECT_EQ(strict.out, "late\niWARP\n");
  EXPECT_THAT(strict.err,
              testing::ContainsRegex("strict NIC: a message of 1 bytes from 127.* finds no receive posted"));
}

}  // namespace
}  // namespace weft::test
