// Completion observers of `rpc::server` while allocations fail.

#include <weft/rpc.hpp>

#include <string>

#include "stress/faults/heap.hpp"
#include "support/channels.hpp"

namespace weft::test {
namespace {

TEST(RpcObserverShortage, EachObserverGetsCallOnceWhicheverAllocationFails) {
  constexpr rpc::method<void()> arm_failure{"arm"};
  constexpr std::size_t entry_size = 3000;  // Each copy of the entry is an allocation that can fail.
  const rpc::call_options options{.metadata = {{"key", std::string(entry_size, 'x')}}};
  channel_loop test_loop;
  rpc::server server(test_loop.fabric, test_loop.get_ephemeral_address());
  int skip_count = 0;
  int first_record_count = 0;
  int second_record_count = 0;
  server.handle(arm_failure, [&](rpc::call& /*call*/) { heap::arm({entry_size, skip_count}); });
  server.add_completion_observer([&](const rpc::call_record& /*record*/) { ++first_record_count; });
  server.add_completion_observer([&](const rpc::call_record& record) {
    heap::disarm();
    EXPECT_EQ(record.metadata, options.metadata);
    ++second_record_count;
  });
  const auto running = server.async_run(as_pending);
  do {
    rpc::client client(test_loop.fabric, server.local_address());
    test_loop.wait(client.async_call(arm_failure, options, as_pending));
    test_loop.run_until([&] { return second_record_count > skip_count; });
    ASSERT_EQ(first_record_count, ++skip_count);
  } while (heap::get_failure_count() > 0);
  EXPECT_GT(skip_count, 2);
  server.close();
  test_loop.wait(running);
}

}  // namespace
}  // namespace weft::test
