// Background work that is running when a program calls `exit`.

#include <gmock/gmock.h>

#include <latch>
#include <thread>

#include "engine/lookup_pool.hpp"
#include "support/child_process_entry.hpp"

namespace weft::test {
namespace {

const child_process_entry exit_during_lookup("exit-during-lookup", [](const child_process_entry::arguments& /*args*/) {
  detail::lookup_pool pool;
  std::latch lookup_started(1);
  const auto lookup = [&] {
    lookup_started.count_down();
    std::this_thread::sleep_for(std::chrono::milliseconds(300));  // As libfabric blocks for an unreachable host.
    child_process_entry::print_line("lookup finished");
    return detail::lookup_continuation();
  };
  pool.start(lookup, detail::lookup_kind::provider);
  lookup_started.wait();
  std::exit(0);
});

TEST(Exit, WaitsForLookupBeforeLibfabricIsDestroyed) {
  EXPECT_THAT(exit_during_lookup.start().wait().out, testing::HasSubstr("lookup finished"));
}

}  // namespace
}  // namespace weft::test
