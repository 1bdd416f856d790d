// The client's side of each test.

#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <limits>

#include "perf/calls.hpp"
#include "perf/histogram.hpp"
#include "perf/links.hpp"
#include "perf/payload.hpp"
#include "perf/stopwatch.hpp"
#include "perf/task_group.hpp"

namespace perf {

/// The length of a run, in operations per connection or in seconds.
struct run_length {
  std::uint64_t iterations = std::numeric_limits<std::uint64_t>::max();
  double seconds = std::numeric_limits<double>::infinity();
};

/// Counters of one thread's connections. Only `operations` may be read during a run.
struct counters {
  std::atomic<std::uint64_t> operations = 0;
  histogram latency;
};

/// One run on one connection.
template <class Link>
class driver {
 public:
  static asio::awaitable<void> run(buffered_link<Link>& connection, const plan& test_plan, run_length length,
                                   counters& totals) {
    driver self(connection, test_plan, length, totals);
    coroutines slots;
    for (std::size_t index = 0; index < test_plan.get_queue_depth(); ++index) slots.push_back(self.run_slot(index));
    co_await wait_for_all_tasks(std::move(slots));
    if constexpr (!is_rpc) {
      if (test_plan.get_test() == test{operation_type::send, false}) co_await self.send_final_message();
    }
  }

 private:
  using clock = std::chrono::steady_clock;
  static constexpr bool is_rpc = std::is_same_v<Link, call_link>;

  driver(buffered_link<Link>& connection, const plan& test_plan, run_length length, counters& totals)
      : connection_(connection),
        test_(test_plan.get_test()),
        check_(test_plan.check),
        length_(length),
        totals_(totals) {}

  // In a send_bw test, `send_final_message` performs the last iteration.
  bool has_next() {
    const bool should_read_clock = test_.is_latency || connection_.size >= 16'384 || started_count_ % 32 == 0;
    if (started_count_ > 0 && should_read_clock && watch_.get_elapsed_seconds() >= length_.seconds)
      length_.iterations = 0;
    return started_count_++ + (test_ == test{operation_type::send, false} ? 1 : 0) < length_.iterations;
  }

  asio::awaitable<void> run_slot(std::size_t index)
    requires is_rpc
  {
    const bytes slot = connection_.get_slot(index);
    while (has_next()) {
      const delivery request{index, connection_.sequence++, weft::rpc::readable(to_buffer(slot))};
      if (check_) fill_pattern(slot, request.sequence);
      const auto start = test_.is_latency ? clock::now() : clock::time_point();
      co_await connection_.link.socket.async_call(deliver, request);
      if (test_.is_latency) totals_.latency.add(clock::now() - start);
      count_operation();
    }
  }

  asio::awaitable<void> run_slot(std::size_t index) {
    const bytes slot = connection_.get_slot(index);
    [[maybe_unused]] const std::size_t offset = index * connection_.size;
    const std::span<const weft::extent> pages = connection_.pages;
    [[maybe_unused]] const weft::ticket slot_ticket =
        pages.empty() ? weft::ticket() : connection_.ticket.slice(offset, connection_.size);
    slot[0] = intermediate_message_flag;
    while (has_next()) {
      const std::uint64_t sequence = connection_.sequence++;
      if (check_) fill_pattern(slot, test_.operation == operation_type::get ? ~index : sequence);
      const auto start = test_.is_latency ? clock::now() : clock::time_point();
      if (test_.operation == operation_type::send) {
        co_await connection_.link.send(slot);
        if (check_) fill_pattern(slot, ~sequence);
        if (test_.is_latency) co_await connection_.link.receive(slot);
      } else if constexpr (has_remote_access<Link>) {
        if (!pages.empty() && test_.operation == operation_type::put) {
          co_await connection_.link.put(slot, slot_ticket, pages);
        } else if (!pages.empty()) {
          co_await connection_.link.get(slot, slot_ticket, pages);
        } else if (test_.operation == operation_type::put) {
          co_await connection_.link.put(slot, connection_.ticket, offset);
        } else {
          co_await connection_.link.get(slot, connection_.ticket, offset);
        }
      }
      // Message latency is half the round trip, as other tools report it.
      if (test_.is_latency)
        totals_.latency.add((clock::now() - start) / (test_.operation == operation_type::send ? 2 : 1));
      count_operation();

      if (!check_ || test_ == test{operation_type::send, false}) continue;
      if (test_.operation == operation_type::put) {
        fill_pattern(slot, ~sequence);
        if constexpr (has_remote_access<Link>) co_await connection_.link.get(slot, connection_.ticket, offset);
      }
      verify_pattern(slot, test_.operation == operation_type::get ? index : sequence);
    }
  }

  // A send can complete long before delivery, so the run ends when the server acknowledges the final message.
  asio::awaitable<void> send_final_message() {
    const bytes slot = connection_.get_slot(0);
    slot[0] = final_message_flag;
    fill_pattern(slot.first(check_ ? slot.size() : 0), connection_.sequence++);
    co_await connection_.link.send(slot);
    co_await connection_.link.receive(slot.first(1));
    count_operation();
  }

  // This thread is the only writer, so no locked read-modify-write is needed.
  void count_operation() {
    totals_.operations.store(totals_.operations.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  }

  buffered_link<Link>& connection_;
  test test_;
  bool check_;
  run_length length_;
  counters& totals_;
  stopwatch watch_;
  std::uint64_t started_count_ = 0;
};

}  // namespace perf
