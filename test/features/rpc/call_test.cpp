#include <algorithm>
#include <functional>
#include <list>
#include <optional>
#include <tuple>

#include "features/rpc/service.hpp"

namespace weft::test {
namespace {

using testing::HasSubstr;

class RpcCalls : public testing::Test, public rpc_loop {};

TEST_F(RpcCalls, UseProviderUnderTest) {
  EXPECT_EQ(call(add, {2, -5}), -3);
  EXPECT_EQ(client.provider(), get_channel_provider());
}

TEST_F(RpcCalls, TransferMessagesOfEverySize) {
  for (const std::size_t size : {0U, 1U, 250U, 16'380U, 16'381U, 16'382U, 40'000U, 3'000'000U}) {
    EXPECT_TRUE(call(echo_text, make_long_pattern(size)) == make_long_pattern(size)) << size;
  }
}

TEST_F(RpcCalls, CompleteInAnyOrder) {
  const auto first = client.async_call(block, 1, as_pending);
  const auto second = client.async_call(block, 2, as_pending);
  run_until([&] { return local_service.blocked_calls.size() == 2; });
  local_service.unblock(2);
  EXPECT_EQ(wait_for_result(second), 2);
  EXPECT_FALSE(first.is_done());
  local_service.unblock(1);
  EXPECT_EQ(wait_for_result(first), 1);
}

TEST_F(RpcCalls, LongMessageDoesNotDelayShortCall) {
  const std::uint32_t size = uses_verbs() ? 3'000'000 : 30'000'000;
  const std::string bytes = make_long_pattern(size);
  const auto long_request = client.async_call(echo_text, bytes, as_pending);
  const auto long_reply = client.async_call(make_text, size, as_pending);
  run_until([&] { return local_service.make_text_count == 1; });
  EXPECT_EQ(call(add, {1, 1}), 2);
  EXPECT_LT(client.stats().bytes_sent + client.stats().bytes_received, size);
  EXPECT_TRUE(wait_for_result(long_request) == bytes);
  EXPECT_TRUE(wait_for_result(long_reply) == bytes);
}

TEST_F(RpcCalls, FailureReportsCodeAndEscapedText) {
  constexpr rpc::method<void(int)> fail{"fail"};
  local_service.server.handle(
      fail, [](rpc::call& /*call*/, int code) { throw rpc::failure(code, "no\x1b" + std::to_string(code)); });
  const error_code first = get_call_error(fail, 404);
  const error_code second = get_call_error(fail, 0);
  EXPECT_EQ(first, error_code(404, rpc::failure_category()));
  EXPECT_EQ(first.message(), printable("no\x1b"
                                       "404"));
  EXPECT_TRUE(second);
  EXPECT_EQ(second.message(), printable("no\x1b"
                                        "0"));
}

TEST_F(RpcCalls, HandlerExceptionFailsOnlyItsCall) {
  constexpr rpc::method<int(int)> broken{"broken"};
  local_service.server.handle(broken, [](rpc::call& /*call*/, int /*in*/) -> awaitable<int> {
    throw boost::system::system_error(asio::error::timed_out, "a secret");
    co_return 0;
  });
  const auto other = client.async_call(block, 1, as_pending);
  EXPECT_THAT(get_call_error(broken, 0), Is(rpc::error::handler_failed));
  run_until([&] { return log_contains("a secret"); });
  local_service.unblock(1);
  EXPECT_EQ(wait_for_result(other), 1);
}

TEST_F(RpcCalls, UnknownMethodOrWrongTypeFailsOneCall) {
  EXPECT_THAT(get_call_error(rpc::method<int(int)>{"absent"}, 0), Is(rpc::error::unknown_method));
  EXPECT_THAT(client.error_text(), HasSubstr("\"absent\""));
  EXPECT_THAT(get_call_error(rpc::method<int(int)>{"count"}, 0), Is(rpc::error::unknown_method));
  EXPECT_THAT(get_call_error(rpc::method<void(int)>{"copy"}, 1), Is(rpc::error::bad_message));
  EXPECT_THAT(get_call_error(rpc::method<std::int8_t(operands)>{"add"}, {100, 100}), Is(rpc::error::bad_reply));
  EXPECT_THAT(get_call_error(rpc::method<int(int)>{""}, 0), Is(asio::error::invalid_argument));
  EXPECT_EQ(call(add, {1, 2}), 3);
  EXPECT_THROW(local_service.server.handle(add, [](rpc::call& /*call*/, operands /*in*/) { return 0; }), setup_error);
}

TEST_F(RpcCalls, DeadlinePropagatesAndCancelsHandler) {
  call(add, {});
  const auto start_time = std::chrono::steady_clock::now();
  const auto surviving_call = client.async_call(block, 1, with_timeout(1h, as_pending));
  run_until([&] { return local_service.blocked_calls.contains(1); });
  EXPECT_GE(local_service.latest_deadline, start_time + 1h);
  EXPECT_LE(local_service.latest_deadline, std::chrono::steady_clock::now() + 1h);

  const auto adapted = client.async_call(block, 2, asio::as_tuple(with_timeout(fabric.get_executor(), 2h, as_pending)));
  run_until([&] { return local_service.blocked_calls.contains(2); });
  EXPECT_GE(local_service.latest_deadline, start_time + 119min);

  EXPECT_THAT(wait(client.async_call(block, 3, with_timeout(50ms, as_pending))), Is(asio::error::timed_out));
  call(add, {});
  run_until([&] { return !local_service.blocked_calls.contains(3); });
  EXPECT_EQ(local_service.blocked_calls.size(), 2U);
  EXPECT_FALSE(log_contains("has failed"));
}

TEST_F(RpcCalls, CancellationAffectsOnlyItsHandler) {
  const auto surviving_call = client.async_call(block, 1, as_pending);
  const auto cancelled_call = client.async_call(block, 2, as_pending);
  run_until([&] { return local_service.blocked_calls.size() == 2; });
  EXPECT_EQ(local_service.latest_deadline, std::nullopt);
  // The request has been sent, so total cancellation has no effect.
  surviving_call.cancel(asio::cancellation_type::total);
  cancelled_call.cancel();
  EXPECT_THAT(wait(cancelled_call), Is(asio::error::operation_aborted));
  run_until([&] { return !local_service.blocked_calls.contains(2); });
  local_service.unblock(1);
  EXPECT_EQ(wait_for_result(surviving_call), 1);
}

TEST_F(RpcCalls, CancellationAtAnyStageKeepsConnectionUsable) {
  const std::string bytes = make_long_pattern(300'000);
  for (int steps = 0;; steps += 1 + steps / 8) {
    const auto long_call = client.async_call(echo_text, bytes, as_pending);
    if (run_steps(steps, long_call)) break;
    long_call.cancel();
    EXPECT_THAT(wait(long_call), testing::AnyOf(Is(success), Is(asio::error::operation_aborted)));
    EXPECT_EQ(call(add, {steps, 1}), steps + 1);
  }
  run_until([&] { return local_service.server.stats().calls_under_way == 0; });
  EXPECT_EQ(client.stats().errors, 0U);
}

TEST_F(RpcCalls, ClosingClientCancelsItsHandlers) {
  const auto waiting = client.async_call(block, 1, as_pending);
  run_until([&] { return local_service.blocked_calls.contains(1); });
  client.close();
  EXPECT_THAT(wait(waiting), Is(asio::error::operation_aborted));
  run_until([&] { return local_service.blocked_calls.empty() && local_service.server.stats().connections == 0; });
  EXPECT_THAT(get_call_error(add, {}), Is(asio::error::bad_descriptor));
}

awaitable<int> relay(rpc::client& next, rpc::call& call, int number) {
  co_return co_await next.async_call(block, number, with_timeout(call.time_left()));
}

TEST_F(RpcCalls, HandlerPropagatesDeadlineAndCancellation) {
  rpc::server front_server(fabric, get_ephemeral_address());
  front_server.handle(block, std::bind_front(relay, std::ref(client)));
  front_server.async_run(asio::detached);
  rpc::client outer(fabric, front_server.local_address());
  const auto nested = outer.async_call(block, 1, with_timeout(1h, as_pending));
  run_until([&] { return local_service.blocked_calls.contains(1); });
  EXPECT_GT(local_service.latest_deadline, std::chrono::steady_clock::now() + 59min);
  nested.cancel();
  run_until([&] { return local_service.blocked_calls.empty(); });

  outer.async_call(block, 2, asio::detached);
  run_until([&] { return local_service.blocked_calls.contains(2); });
  EXPECT_EQ(local_service.latest_deadline, std::nullopt);
}

awaitable<std::int64_t> add_twice(rpc::client& client) {
  const std::int64_t first = co_await client.async_call(add, {1, 2});
  const auto [ec, second] = co_await client.async_call(add, {first, 4}, with_timeout(1h, as_tuple_awaitable));
  co_return second;
}

TEST_F(RpcCalls, AcceptAnyCompletionToken) {
  EXPECT_EQ(run(add_twice(client)), 7);
  auto deferred_call = client.async_call(add, {4, 5}, asio::deferred);
  EXPECT_EQ(wait_for_result(std::move(deferred_call)(as_pending)), 9);
  auto future = client.async_call(add, {5, 6}, asio::use_future);
  EXPECT_EQ(run_blocking([&] { return future.get(); }), 11);

  const auto strand = asio::make_strand(context);
  bool was_in_strand = false;
  client.async_call(add, {}, asio::bind_executor(strand, [&](error_code /*ec*/, std::int64_t /*sum*/) {
                      was_in_strand = strand.running_in_this_thread();
                    }));
  run_until([&] { return was_in_strand; });
}

/// Counts its live instances, so that a missing or repeated destruction shows without a sanitizer.
struct counting_comparator : std::less<std::string> {
  counting_comparator() { ++instance_count; }
  counting_comparator(const counting_comparator& /*other*/) { ++instance_count; }
  counting_comparator& operator=(const counting_comparator&) = default;
  ~counting_comparator() { --instance_count; }

  static inline int instance_count = 0;
};

struct record {
  std::string name;
  std::vector<std::string> tags;
  std::map<std::string, int, counting_comparator> counters;
  bool operator==(const record&) const = default;
};

constexpr rpc::method<record(record)> echo_record{"echo record"};
constexpr rpc::method<rpc::stream<record>(record)> stream_record{"stream record"};

awaitable<void> write_temporary(rpc::call& /*call*/, record request, rpc::writer<record> out) {
  co_await out.async_write({request.name, {request.tags.at(0), request.tags.at(1)}, {{"count", 1}}});
}

awaitable<void> call_with_temporaries(rpc::client& client) {
  // One string is in the small-string buffer, and the others are on the heap.
  const std::string text(100, 'x');
  const record expected{text, {"short", text}, {{"count", 1}}};

  const record from_braces = co_await client.async_call(echo_record, {text, {"short", text}, {{"count", 1}}});
  EXPECT_TRUE(from_braces == expected);

  const auto [ec, from_designators] = co_await client.async_call(
      echo_record, record{.name = std::string(100, 'x'), .tags = {"short", text}, .counters = {{"count", 1}}},
      with_timeout(1h, as_tuple_awaitable));
  EXPECT_THAT(ec, Is(success));
  EXPECT_TRUE(from_designators == expected);

  rpc::reader<record> values = co_await client.async_open(stream_record, {text, {"short", text}, {}});
  const record from_stream = co_await values.async_read();
  EXPECT_TRUE(from_stream == expected);
}

TEST_F(RpcCalls, AcceptTemporariesInsideCoAwait) {
  local_service.server.handle(echo_record, [](rpc::call& /*call*/, record request) { return request; });
  local_service.server.handle(stream_record, write_temporary);
  run(call_with_temporaries(client));
  run_until([&] { return local_service.server.stats().calls_under_way == 0; });
  context.poll();
  EXPECT_EQ(counting_comparator::instance_count, 0);
}

TEST_F(RpcCalls, IdleClientLetsRunReturn) {
  fabric_loop remote_loop;
  rpc::client other(remote_loop.fabric, local_service.server.local_address());
  const auto sum = other.async_call(add, {1, 2}, as_pending);
  run_blocking([&] { remote_loop.run_to_completion(); });
  EXPECT_EQ(sum.value(), 3);
}

TEST(RpcIdleClient, ReconnectsAfterMissedHeartbeats) {
  rpc_loop remote_loop({.peer_timeout = 400ms});
  fabric_loop local_loop;
  rpc::client client(local_loop.fabric, remote_loop.local_service.server.local_address());
  for (int round = 0; round < 2; ++round) {
    const auto sum = client.async_call(add, {1, 2}, as_pending);
    while (!sum.is_done()) {
      remote_loop.context.poll();
      local_loop.context.restart();
      local_loop.context.poll();
    }
    EXPECT_EQ(local_loop.wait_for_result(sum), 3);
    remote_loop.run_until([&] { return remote_loop.local_service.server.stats().connections == 0; });
  }
}

TEST_F(RpcCalls, BatchedRepliesAreCountedByMethod) {
  call(add, {});
  for (int count = 0; count < 40; ++count) {
    client.async_call(add, {}, asio::detached);
    if (count % 4 == 0) client.async_call(echo_text, "", asio::detached);
  }
  call(add, {});
  const rpc::server_stats stats = local_service.server.stats();
  for (const auto& [name, expected_count] : {std::pair("add", 42U), std::pair("echo", 10U)}) {
    const rpc::method_stats& method = stats.methods.at(name);
    EXPECT_EQ(method.calls, expected_count) << name;
    EXPECT_EQ(std::ranges::fold_left(method.latency.buckets, std::uint64_t{0}, std::plus()), expected_count) << name;
  }
}

TEST_F(RpcCalls, BatchedRepliesAreCountedWhenStreamValueFlushesThem) {
  constexpr rpc::method<rpc::stream<std::string>(int)> subscribe{"subscribe"};
  constexpr rpc::method<void(int)> publish{"publish"};
  asio::steady_timer unexpired_timer(context, 1h);
  std::optional<rpc::writer<std::string>> writer;
  local_service.server.handle(subscribe, [&](rpc::call& /*call*/, int /*request*/, rpc::writer<std::string> out) {
    writer.emplace(std::move(out));
    return unexpired_timer.async_wait(asio::use_awaitable);
  });
  // It sends no reply, so no event of the connection follows its value.
  local_service.server.handle(publish, [&](rpc::call& /*call*/, int /*request*/) {
    std::ignore = writer->try_write("value");
    return unexpired_timer.async_wait(asio::use_awaitable);
  });
  const auto stream = wait_for_result(client.async_open(subscribe, 0, as_pending));
  run_until([&] { return writer.has_value(); });

  for (int count = 0; count < 3; ++count) client.async_call(add, {}, asio::detached);
  const auto last_call = client.async_call(add, {}, as_pending);
  client.async_call(publish, 0, asio::detached);
  EXPECT_THAT(wait(last_call), Is(success));
  EXPECT_EQ(local_service.server.stats().methods.at("add").calls, 4U);
}

TEST_F(RpcCalls, AreCountedByMethod) {
  call(copy, {});
  call(copy, {});
  get_call_error(rpc::method<void(int)>{"copy"}, 1);
  get_call_error(rpc::method<int(int)>{"absent"}, 0);
  const rpc::server_stats counts = local_service.server.stats();
  EXPECT_EQ(counts.methods.at("copy").calls, 3U);
  EXPECT_EQ(counts.methods.at("copy").errors, 1U);
  EXPECT_EQ(counts.methods.at("echo").calls, 0U);
  EXPECT_EQ(counts.unknown_methods, 1U);
  EXPECT_EQ(counts.connections, 1U);
  EXPECT_THAT(to_prometheus(counts), testing::AllOf(HasSubstr("weft_rpc_errors_total{method=\"copy\"} 1\n"),
                                                    HasSubstr("_seconds_bucket{method=\"copy\",le=\"+Inf\"} 3\n"),
                                                    HasSubstr("_seconds_bucket{method=\"echo\",le=\"4e-06\"} 0\n")));
}

TEST(RpcLifetime, ContextCanBeDestroyedAtAnyStage) {
  std::string memory(100'000, '.');
  const transfer_request request{rpc::readable(asio::buffer(memory)), rpc::writable(asio::buffer(memory)), 0};
  for (int steps = 0; steps < 200; steps += 1 + steps / 4) {
    std::optional<fabric_loop> local_loop(std::in_place);
    service local_service(local_loop->fabric, fabric_loop::get_ephemeral_address());
    rpc::client client(local_loop->fabric, local_service.server.local_address());
    const auto running = local_service.server.async_run(as_pending);
    const auto blocked_call = client.async_call(block, 1, as_pending);
    const auto transferring_call = client.async_call(transfer_forever, request, as_pending);
    client.async_open(count_up, {1'000'000, 1000, false}, asio::detached);
    local_loop->run_steps(steps, blocked_call);
    local_loop.reset();
    EXPECT_TRUE(running.is_abandoned() && blocked_call.is_abandoned() && transferring_call.is_abandoned());
    EXPECT_EQ(local_service.open_stream_count, 0);
    EXPECT_EQ(local_service.server.stats().calls_under_way, 0U);
  }
}

}  // namespace
}  // namespace weft::test
