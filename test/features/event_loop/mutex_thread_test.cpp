#include <gtest/gtest.h>

#include <atomic>
#include <mutex>
#include <thread>

#include "engine/mutex.hpp"

namespace weft::test {
namespace {

TEST(FabricMutex, ExcludesAThreadThatRevokesTheBias) {
  constexpr int revocation_count = 12;
  constexpr std::uint64_t locks_per_bias = 70'000;  // Above the highest threshold.
  detail::fabric_mutex mutex;
  std::uint64_t guarded_count = 0;
  std::atomic<int> holder_count = 0;
  std::atomic<int> overlap_count = 0;
  const auto increment = [&] {
    const std::lock_guard lock(mutex);
    mutex.prefer_this_thread();
    if (holder_count.fetch_add(1, std::memory_order_relaxed) != 0) ++overlap_count;
    ++guarded_count;
    holder_count.fetch_sub(1, std::memory_order_relaxed);
  };
  increment();

  std::atomic<std::uint64_t> preferred_count = 1;
  std::atomic<bool> is_finished = false;
  {
    const std::jthread other_thread([&] {
      for (int round = 0; round < revocation_count; ++round) {
        const std::uint64_t start = preferred_count.load(std::memory_order_relaxed);
        while (preferred_count.load(std::memory_order_relaxed) < start + locks_per_bias) std::this_thread::yield();
        for (int count = 0; count < 1000; ++count) increment();
      }
      is_finished = true;
    });
    for (; !is_finished; preferred_count.fetch_add(1, std::memory_order_relaxed)) increment();
  }
  EXPECT_EQ(overlap_count, 0);
  EXPECT_EQ(guarded_count, preferred_count + revocation_count * std::uint64_t{1000});
}

}  // namespace
}  // namespace weft::test
