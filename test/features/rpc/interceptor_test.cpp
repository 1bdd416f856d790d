// Metadata, interceptors, completion observers and blocking handlers.

#include <boost/asio/thread_pool.hpp>

#include <atomic>
#include <semaphore>
#include <thread>

#include "features/rpc/service.hpp"

namespace weft::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr rpc::method<void()> ping_method{"ping"};
constexpr rpc::method<std::string(std::string)> find_entry{"find entry"};

class RpcInterceptors : public testing::Test, public rpc_loop {
 protected:
  RpcInterceptors() {
    server.add_completion_observer([this](const rpc::call_record& record) { records.push_back(record); });
  }
  ~RpcInterceptors() override {
    server.close();
    wait(running);
  }

  rpc::call_record take_record() {
    run_until([&] { return !records.empty(); });
    EXPECT_EQ(records.size(), 1U);
    return std::exchange(records, {}).front();
  }

  rpc::server& server = local_service.server;
  std::vector<rpc::call_record> records;
};

TEST_F(RpcInterceptors, MetadataReachesHandlerWithinItsLimits) {
  server.handle(find_entry, [](rpc::call& served, const std::string& key) {
    return std::string(served.get_metadata(key).value_or("none"));
  });
  const auto start_call = [&](const std::string& key, const rpc::call_options& options) {
    return client.async_call(find_entry, key, options, as_pending);
  };
  const std::string binary_value = make_pattern(8192 - 4);
  EXPECT_EQ(wait_for_result(start_call("k", {.metadata = {{"k", binary_value}}})), binary_value);
  EXPECT_EQ(wait_for_result(start_call("b", {.metadata = {{"a", "1"}, {"b", ""}}})), "");
  EXPECT_EQ(wait_for_result(start_call(std::string(50'000, 'k'), {.metadata = {{"k", "1"}}})), "none");
  EXPECT_EQ(call(find_entry, "k"), "none");
  EXPECT_THAT(wait(start_call("k", {.metadata = {{"k", binary_value + '!'}}})), Is(asio::error::message_size));
  EXPECT_THAT(client.error_text(), HasSubstr("metadata size 8193 exceeds limit 8192"));
  for (const std::size_t key_size : {0U, 256U})
    EXPECT_THAT(wait(start_call("k", {.metadata = {{std::string(key_size, 'k'), ""}}})),
                Is(asio::error::invalid_argument));
}

TEST_F(RpcInterceptors, RunInOrderBeforeDecodingForCallsAndStreams) {
  std::vector<std::string> accepted_names;
  server.add_interceptor([](rpc::call& served) {
    if (served.get_metadata("token") != "secret") throw rpc::failure(401, "no token");
  });
  server.add_interceptor([&](rpc::call& served) { accepted_names.emplace_back(served.get_method_name()); });
  const rpc::call_options options{.metadata = {{"token", "secret"}}};
  // The array of "layers" cannot hold the request.
  server.handle(rpc::method<void(std::array<char, 1>)>{"layers"},
                [](rpc::call& /*call*/, std::array<char, 1> /*in*/) {});
  constexpr rpc::method<std::string(std::string)> undecodable{"layers"};
  EXPECT_EQ(get_call_error(undecodable, "long").message(), "no token");
  EXPECT_EQ(wait(client.async_open(count_up, {}, as_pending)).value(), 401);
  EXPECT_THAT(wait(client.async_call(undecodable, "long", options, as_pending)), Is(rpc::error::bad_message));
  EXPECT_THAT(wait(client.async_open(count_up, {}, options, with_timeout(10s, as_pending))), Is(success));
  std::string source = "in";
  std::string destination = "??";
  const transfer_request request{rpc::readable(asio::buffer(source)), rpc::writable(asio::buffer(destination)), 0};
  wait_for_result(client.async_call(copy, request, options, as_pending));
  EXPECT_EQ(destination, source);
  EXPECT_THAT(accepted_names, ElementsAre("layers", "count", "copy"));
}

TEST_F(RpcInterceptors, CloseConnectionCancelsCallsAndSkipsHandler) {
  const auto blocked = client.async_call(block, 1, as_pending);
  run_until([&] { return local_service.blocked_calls.contains(1); });
  server.add_interceptor([](rpc::call& served) { served.close_connection(); });
  EXPECT_THAT(get_call_error(add, {}), Is(rpc::error::connection_lost));
  EXPECT_THAT(wait(blocked), Is(rpc::error::connection_lost));
  EXPECT_EQ(local_service.add_count, 0);
  run_until([&] { return records.size() == 2; });
  for (const rpc::call_record& record : records) EXPECT_THAT(record.error, Is(rpc::error::connection_lost));
}

TEST_F(RpcInterceptors, ObserverGetsEveryOutcome) {
  server.handle(ping_method, [](rpc::call& /*call*/) { throw rpc::failure(404, "missing"); });
  server.add_completion_observer([](const rpc::call_record& /*record*/) { throw std::runtime_error("observer bug"); });
  const rpc::call_options options{.metadata = {{"trace-id", "7f"}}};
  const auto expect_record = [&](std::string_view name, error_code ec) {
    const rpc::call_record record = take_record();
    EXPECT_EQ(record.method_name, name);
    EXPECT_THAT(record.error, Is(ec));
    EXPECT_EQ(record.error.message(), ec.message());
    return record;
  };
  EXPECT_NE(expect_record("add", get_call_error(add, {})).remote_address.port(), 0);
  EXPECT_EQ(expect_record("ping", wait(client.async_call(ping_method, as_pending))).error.value(), 404);
  const error_code unknown_error = wait(client.async_call(rpc::method<void()>{"none"}, options, as_pending));
  EXPECT_EQ(expect_record("none", unknown_error).metadata, options.metadata);
  EXPECT_THAT(wait(client.async_call(block, 1, with_timeout(50ms, as_pending))), Is(asio::error::timed_out));
  EXPECT_GT(expect_record("block", asio::error::timed_out).call_duration, 0ms);
  wait_for_result(client.async_open(count_up, {1'000'000, 10'000, false}, as_pending));
  expect_record("count", asio::error::operation_aborted);
  run_until([&] { return log_contains("observer bug"); });
}

TEST_F(RpcInterceptors, RunCompletesAfterLastObserver) {
  client.async_call(block, 1, asio::detached);
  run_until([&] { return local_service.blocked_calls.contains(1); });
  server.close();
  wait(running);
  EXPECT_EQ(records.size(), 1U);
}

using RpcBlockingHandlers = RpcInterceptors;

TEST_F(RpcBlockingHandlers, StopTokenFiresAndExpiredCallsDoNotStart) {
  std::atomic<int> start_count = 0;
  int intercept_count = 0;
  asio::thread_pool pool(1);
  server.add_interceptor([&](rpc::call& /*call*/) { ++intercept_count; });
  server.handle(ping_method, pool.get_executor(), [&](rpc::call& served) {
    ++start_count;
    std::binary_semaphore stopped(0);
    const std::stop_callback on_stop(served.get_stop_token(), [&] { stopped.release(); });
    asio::post(context, [] {});  // Wakes `run_until`.
    EXPECT_TRUE(stopped.try_acquire_for(process::default_timeout));
  });
  server.handle(find_entry, pool.get_executor(), [&](rpc::call& /*call*/, std::string text) {
    if (!pool.get_executor().running_in_this_thread()) throw rpc::failure(1, "wrong thread");
    return text;
  });

  asio::cancellation_signal signal;
  const auto first = client.async_call(ping_method, asio::bind_cancellation_slot(signal.slot(), as_pending));
  run_until([&] { return start_count == 1; });
  const auto expiring = client.async_call(ping_method, with_timeout(100ms, as_pending));
  EXPECT_EQ(call(add, {1, 2}), 3);
  EXPECT_THAT(wait(expiring), Is(asio::error::timed_out));
  signal.emit(asio::cancellation_type::terminal);
  EXPECT_THAT(wait(first), Is(asio::error::operation_aborted));
  EXPECT_EQ(call(find_entry, "text"), "text");
  EXPECT_EQ(start_count, 1);
  EXPECT_LE(intercept_count, 4);
  pool.join();
}

TEST_F(RpcBlockingHandlers, HeartbeatsContinueBeyondPeerTimeout) {
  constexpr auto peer_timeout = 400ms;
  asio::thread_pool pool(1);
  rpc_loop strict({.peer_timeout = peer_timeout});
  strict.local_service.server.handle(ping_method, pool.get_executor(),
                                     [=](rpc::call& /*call*/) { std::this_thread::sleep_for(3 * peer_timeout); });
  rpc::client strict_client(strict.fabric, strict.local_service.server.local_address(), {.peer_timeout = peer_timeout});
  EXPECT_THAT(strict.wait(strict_client.async_call(ping_method, as_pending)), Is(success));
  pool.join();
}

TEST_F(RpcBlockingHandlers, ArePausedByBacklog) {
  rpc_loop limited({.max_message_size = 100'000});
  asio::io_context job_queue;
  int run_count = 0;
  int intercept_count = 0;
  limited.local_service.server.add_interceptor([&](rpc::call& /*call*/) { ++intercept_count; });
  limited.local_service.server.handle(find_entry, job_queue.get_executor(),
                                      [&](rpc::call& /*call*/, std::string /*in*/) {
                                        ++run_count;
                                        return std::string(1'000'000, 'x');
                                      });
  constexpr int call_count = 5;
  int reply_count = 0;
  for (int index = 0; index < call_count; ++index)
    limited.client.async_call(find_entry, "",
                              [&](error_code ec, const std::string& /*reply*/) { reply_count += ec ? 0 : 1; });
  limited.run_until([&] { return intercept_count == call_count; });
  job_queue.poll();
  EXPECT_EQ(run_count, 1);
  limited.run_until([&] {
    job_queue.restart();
    job_queue.poll();
    return reply_count == call_count;
  });
  EXPECT_EQ(intercept_count, call_count);
}

}  // namespace
}  // namespace weft::test
