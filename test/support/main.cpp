#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <string_view>

#include "support/child_process_entry.hpp"
#include "support/provider.hpp"
#include "support/settings.hpp"

namespace {

// Ends the program with SIGALRM if a test blocks where no timeout applies, as in a deadlock.
class test_watchdog final : public testing::EmptyTestEventListener {
  void OnTestStart(const testing::TestInfo& /*test*/) override { ::alarm(240); }
  void OnTestEnd(const testing::TestInfo& /*test*/) override { ::alarm(0); }
};

}  // namespace

int main(int argc, char** argv) {
#ifndef WEFT_SANITIZED
  // Debian's libfabric loads a library whose handlers turn a crash into an exit and a file in the current directory.
  for (const int signal_number : {SIGSEGV, SIGBUS, SIGILL, SIGABRT}) std::signal(signal_number, SIG_DFL);
#endif
  if (weft::test::uses_rdm_rails()) weft::test::use_small_rxm_queues();
  weft::test::export_test_key();
  if (argc >= 3 && argv[1] == std::string_view("--child-entry")) {
    return weft::test::child_process_entry::run_entry(argv[2], {argv + 3, argv + argc});
  }
  // The first fabric fixes these variables for the process, and a test may create one on tcp.
  if (weft::test::uses_verbs()) {
    ::setenv("FI_MR_CACHE_MAX_COUNT", "0", 0);
    ::setenv("FI_OFI_RXM_USE_SRX", "1", 0);
  }
  testing::InitGoogleMock(&argc, argv);
  testing::UnitTest::GetInstance()->listeners().Append(new test_watchdog);
  return RUN_ALL_TESTS();
}
