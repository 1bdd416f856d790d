// with_timeout on Asio's operations. The tests of each I/O object cover it on weft's.

#include <weft/with_timeout.hpp>

#include <boost/asio/experimental/awaitable_operators.hpp>
#include <boost/asio/thread_pool.hpp>

#include <array>
#include <future>
#include <optional>
#include <string>
#include <thread>

#include "support/counting_allocator.hpp"
#include "support/loop.hpp"

namespace weft::test {
namespace {

using asio::error::operation_aborted;
using asio::error::timed_out;

class WithTimeout : public testing::Test, public loop {
 protected:
  /// An operation without an executor that completes with `result_code` when it is cancelled.
  template <class Token>
  auto async_wait_for_cancellation(error_code result_code, Token&& token) {
    auto initiation = [this, result_code](auto handler) {
      auto slot = asio::get_associated_cancellation_slot(handler);
      slot.assign([this, result_code,
                   stored_handler = std::optional(std::move(handler))](asio::cancellation_type type) mutable {
        cancelled_with = type;
        if (stored_handler) asio::post(context, asio::append(std::move(*stored_handler), result_code, 7));
        stored_handler.reset();
      });
    };
    return asio::async_initiate<Token, void(error_code, int)>(initiation, token);
  }

  asio::awaitable<void> wait_forever() {
    asio::steady_timer timer(context, 1h);
    co_await timer.async_wait(asio::use_awaitable);
  }

  static error_code get_error_code(const std::exception_ptr& exception) {
    try {
      if (exception) std::rethrow_exception(exception);
      return {};
    } catch (const boost::system::system_error& failure) {
      return failure.code();
    }
  }

  asio::steady_timer unexpired_timer{context, 1h};
  asio::steady_timer expired_timer{context, 0s};
  asio::cancellation_type cancelled_with = asio::cancellation_type::none;
};

TEST_F(WithTimeout, DoesNotExpireEarly) {
  const auto start = std::chrono::steady_clock::now();
  EXPECT_THAT(wait(unexpired_timer.async_wait(with_timeout(20ms, as_pending))), Is(timed_out));
  EXPECT_GE(std::chrono::steady_clock::now() - start, 20ms);
}

TEST_F(WithTimeout, LeavesNoPendingTimer) {
  const auto waited = expired_timer.async_wait(with_timeout(1h, as_pending));
  run_to_completion();
  EXPECT_THAT(waited.error(), Is(success));
}

TEST_F(WithTimeout, TimeoutsOfOneContextExpireIndependently) {
  asio::steady_timer other_timer(context, 1h);
  const auto latest = other_timer.async_wait(with_timeout(1h, as_pending));
  // This leaves the shared timer set for an operation that has completed.
  asio::steady_timer cancelled_timer(context, 1h);
  const auto cancelled = cancelled_timer.async_wait(with_timeout(10ms, as_pending));
  cancelled.cancel();
  EXPECT_THAT(wait(cancelled), Is(operation_aborted));
  const auto start = std::chrono::steady_clock::now();
  const auto later = unexpired_timer.async_wait(with_timeout(30ms, as_pending));
  EXPECT_THAT(wait(unexpired_timer.async_wait(with_timeout(1ms, as_pending))), Is(timed_out));
  EXPECT_THAT(wait(later), Is(timed_out));
  EXPECT_GE(std::chrono::steady_clock::now() - start, 30ms);
  other_timer.cancel();
  run_to_completion();
  EXPECT_THAT(latest.error(), Is(operation_aborted));
}

TEST_F(WithTimeout, BlockedStrandDelaysNoOtherTimeout) {
  const auto strand = asio::make_strand(context);
  asio::steady_timer strand_timer(strand, 1h);
  strand_timer.async_wait(with_timeout(1h, asio::detached));
  asio::post(strand, [&] {
    auto result = unexpired_timer.async_wait(with_timeout(1ms, asio::use_future));
    EXPECT_EQ(result.wait_for(10s), std::future_status::ready);
    strand_timer.cancel();
  });
  const std::jthread second_thread([&] { context.run(); });
  context.run();
}

TEST_F(WithTimeout, NewContextAtSameAddressHasItsOwnTimer) {
  std::optional<asio::io_context> other;
  for (int round = 0; round < 2; ++round) {
    asio::steady_timer timer(other.emplace(), 1h);
    const auto waited = timer.async_wait(with_timeout(1ms, as_pending));
    other->run_for(10s);
    EXPECT_THAT(waited.error(), Is(timed_out));
  }
}

// Each handler runs exactly once, and `join` does not wait for the one-hour timeouts.
TEST_F(WithTimeout, ExpiryCancellationAndCompletionMayRaceOnThreadPool) {
  struct racing_wait {
    asio::steady_timer timer;
    asio::cancellation_signal signal{};
    int completion_count = 0;
  };
  asio::thread_pool pool(3);
  std::array<std::optional<racing_wait>, 600> waits;
  for (std::size_t index = 0; index < waits.size(); ++index) {
    racing_wait& entry = waits[index].emplace(asio::steady_timer(pool));
    const std::chrono::microseconds timeout = index % 5 == 0 ? 1h : std::chrono::microseconds(index % 7 * 10);
    const bool is_cancelled = index % 3 == 0;
    const auto on_completion = [&entry, timeout, is_cancelled](error_code ec) {
      ++entry.completion_count;
      EXPECT_TRUE(!ec || (ec == timed_out && timeout < 1h) || (ec == operation_aborted && is_cancelled)) << ec;
    };
    entry.timer.expires_after(30us);
    entry.timer.async_wait(with_timeout(timeout, asio::bind_cancellation_slot(entry.signal.slot(), on_completion)));
    if (is_cancelled) entry.signal.emit(asio::cancellation_type::terminal);
  }
  pool.join();
  for (const auto& entry : waits) EXPECT_EQ(entry->completion_count, 1);
}

TEST_F(WithTimeout, AcceptsAnyDuration) {
  EXPECT_THAT(wait(unexpired_timer.async_wait(with_timeout(0s, as_pending))), Is(timed_out));
  EXPECT_THAT(wait(unexpired_timer.async_wait(with_timeout(std::chrono::hours::min(), as_pending))), Is(timed_out));
  EXPECT_THAT(wait(unexpired_timer.async_wait(with_timeout(0.001s, as_pending))), Is(timed_out));
  asio::steady_timer short_timer(context, 20ms);
  EXPECT_THAT(wait(short_timer.async_wait(with_timeout(std::chrono::hours::max(), as_pending))), Is(success));
}

TEST_F(WithTimeout, PreservesOtherResultsAfterCancellation) {
  for (const error_code result_code : {success, error_code(asio::error::eof)}) {
    const auto operation =
        async_wait_for_cancellation(result_code, with_timeout(context.get_executor(), 0s, as_pending));
    EXPECT_THAT(wait(operation), Is(result_code));
    EXPECT_EQ(operation.value(), 7);
    EXPECT_EQ(cancelled_with, asio::cancellation_type::terminal);
  }
}

TEST_F(WithTimeout, ForwardsCallerCancellation) {
  const auto operation =
      async_wait_for_cancellation(operation_aborted, with_timeout(context.get_executor(), 1h, as_pending));
  operation.cancel(asio::cancellation_type::total);
  EXPECT_THAT(wait(operation), Is(operation_aborted));
  EXPECT_EQ(cancelled_with, asio::cancellation_type::total);
  run_to_completion();
  operation.cancel();
  EXPECT_EQ(cancelled_with, asio::cancellation_type::total);
}

TEST_F(WithTimeout, EarlierAbortIsNotReportedAsTimeout) {
  const auto waited = unexpired_timer.async_wait(with_timeout(0s, as_pending));
  waited.cancel();
  EXPECT_THAT(wait(waited), Is(operation_aborted));

  const auto other = unexpired_timer.async_wait(with_timeout(1h, as_pending));
  unexpired_timer.cancel();
  EXPECT_THAT(wait(other), Is(operation_aborted));
}

TEST_F(WithTimeout, IsDeferredByDefaultAndStartsTimerAtInitiation) {
  auto operation = unexpired_timer.async_wait(with_timeout(10ms));
  run_for(20ms);
  const auto start = std::chrono::steady_clock::now();
  EXPECT_THAT(wait(std::move(operation)(as_pending)), Is(timed_out));
  EXPECT_GE(std::chrono::steady_clock::now() - start, 10ms);
}

TEST_F(WithTimeout, WorksInCoroutines) {
  run([](asio::steady_timer& timer) -> asio::awaitable<void> {
    EXPECT_THROW(co_await timer.async_wait(with_timeout(1ms)), boost::system::system_error);
    const auto [inside] = co_await timer.async_wait(with_timeout(1ms, asio::as_tuple(asio::use_awaitable)));
    EXPECT_THAT(inside, Is(timed_out));
    const auto [outside] = co_await timer.async_wait(asio::as_tuple(with_timeout(1ms)));
    EXPECT_THAT(outside, Is(timed_out));
    co_await asio::post(with_timeout(1h));
  }(unexpired_timer));
}

TEST_F(WithTimeout, WorksWithFuturesAndErasedHandlers) {
  auto future = unexpired_timer.async_wait(with_timeout(1ms, asio::use_future));
  error_code erased;
  asio::any_completion_handler<void(error_code)> handler([&](error_code ec) { erased = ec; });
  unexpired_timer.async_wait(with_timeout(1ms, std::move(handler)));
  run_to_completion();
  EXPECT_THROW(future.get(), boost::system::system_error);
  EXPECT_THAT(erased, Is(timed_out));
}

TEST_F(WithTimeout, NestsInEitherOrder) {
  EXPECT_THAT(wait(unexpired_timer.async_wait(with_timeout(1ms, with_timeout(1h, as_pending)))), Is(timed_out));
  EXPECT_THAT(wait(unexpired_timer.async_wait(with_timeout(1h, with_timeout(1ms, as_pending)))), Is(timed_out));
  run_to_completion();
}

TEST_F(WithTimeout, LimitsEntireCoroutine) {
  using namespace asio::experimental::awaitable_operators;
  auto run_with_timeout = [&](asio::awaitable<void> coroutine) {
    return wait(asio::co_spawn(context, std::move(coroutine), with_timeout(1ms, as_pending)));
  };
  EXPECT_THAT(get_error_code(run_with_timeout(wait_forever())), Is(timed_out));
  EXPECT_THAT(get_error_code(run_with_timeout(wait_forever() && wait_forever())), Is(timed_out));

  const std::exception_ptr user_exception = run_with_timeout([](asio::steady_timer& timer) -> asio::awaitable<void> {
    co_await asio::this_coro::throw_if_cancelled(false);
    co_await timer.async_wait(asio::as_tuple(asio::use_awaitable));
    throw std::domain_error("user exception");
  }(unexpired_timer));
  EXPECT_THROW(std::rethrow_exception(user_exception), std::domain_error);
}

TEST_F(WithTimeout, ComposedReadKeepsByteCount) {
  asio::local::stream_protocol::socket local(context);
  asio::local::stream_protocol::socket remote(context);
  asio::local::connect_pair(local, remote);
  asio::write(remote, asio::buffer("abc", 3));
  std::array<char, 8> bytes{};
  const auto read = asio::async_read(local, asio::buffer(bytes), with_timeout(5ms, as_pending));
  EXPECT_THAT(wait(read), Is(timed_out));
  EXPECT_EQ(read.value(), 3);
}

TEST_F(WithTimeout, KeepsAssociatedExecutorAndAllocator) {
  const auto strand = asio::make_strand(context);
  asio::io_context::strand old_strand(context);
  allocation_counts counts;
  int calls = 0;
  auto handler = [&](error_code ec) {
    EXPECT_THAT(ec, Is(timed_out));
    EXPECT_TRUE(strand.running_in_this_thread());
    EXPECT_EQ(counts.live, 0);
    ++calls;
  };
  unexpired_timer.async_wait(
      with_timeout(1ms, bind_executor(strand, asio::bind_allocator(counting_allocator(counts), handler))));
  unexpired_timer.async_wait(with_timeout(1ms, bind_executor(old_strand, [&](error_code /*ec*/) {
                                            calls += old_strand.running_in_this_thread() ? 1 : 0;
                                          })));
  run_to_completion();
  EXPECT_EQ(calls, 2);
  EXPECT_GT(counts.total, 0);
}

TEST_F(WithTimeout, ContextMayBeDestroyedFirst) {
  auto other = std::make_unique<asio::io_context>();
  const auto operation = asio::co_spawn(
      *other,
      [](asio::io_context& owner_context) -> asio::awaitable<void> {
        asio::steady_timer timer(owner_context, 1h);
        co_await timer.async_wait(with_timeout(1h));
      }(*other),
      with_timeout(1h, as_pending));
  other->poll();
  other.reset();
  EXPECT_TRUE(operation.is_abandoned());
}

}  // namespace
}  // namespace weft::test
