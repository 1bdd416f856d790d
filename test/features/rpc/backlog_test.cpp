// The memory that a server holds for clients that do not read, and the handlers that it pauses to limit that memory.

#include <future>
#include <list>
#include <thread>

#include "features/rpc/service.hpp"
#include "support/resources.hpp"

namespace weft::test {
namespace {

using namespace std::string_literals;

constexpr std::size_t backlog_limit = std::size_t{2} << 20U;
constexpr std::size_t payload_size = std::size_t{1} << 20U;
constexpr int gated_call_count = 32;

constexpr rpc::method<std::string(int)> gated_reply{"gated reply"};
constexpr rpc::method<rpc::stream<std::string>(int)> gated_stream{"gated stream"};
constexpr rpc::method<void(rpc::writable)> gated_put{"gated put"};
constexpr rpc::method<int(int)> gated_number{"gated number"};

/// A client on its own event loop, which is stopped unless the test polls it.
struct stoppable_client : fabric_loop {
  explicit stoppable_client(const address& server) : client(fabric, server, {.peer_timeout = 0s}) {}

  rpc::client client;
};

/// Each handler waits until `open_gate` is called, and then produces its payload.
class RpcBacklog : public testing::Test, public log_capture, public channel_loop {
 protected:
  explicit RpcBacklog(std::chrono::milliseconds peer_timeout = 0s)
      : channel_loop(make_options()),
        server(fabric, get_ephemeral_address(), {.max_message_size = backlog_limit, .peer_timeout = peer_timeout}) {
    server.handle(gated_reply, std::bind_front(&RpcBacklog::on_reply, this));
    server.handle(gated_stream, std::bind_front(&RpcBacklog::on_stream, this));
    server.handle(gated_put, std::bind_front(&RpcBacklog::on_put, this));
    server.handle(gated_number, std::bind_front(&RpcBacklog::on_number, this));
  }

  /// Runs the server and all `clients` until `condition` is true.
  void run_with_clients(const std::function<bool()>& condition) {
    const auto deadline = std::chrono::steady_clock::now() + process::default_timeout;
    while (!condition()) {
      if (std::chrono::steady_clock::now() > deadline) throw std::runtime_error("run_with_clients has timed out");
      poll(context);
      for (stoppable_client& peer : clients) poll(peer.context);
    }
  }

  rpc::client& add_client() { return clients.emplace_back(server.local_address()).client; }

  /// Waits until `count` handlers are at the gate, and then lets them continue while the clients are stopped.
  /// Exactly `expected_payload_count` of them must produce their payload.
  void open_gate(int count, int expected_payload_count) {
    run_with_clients([&] { return waiting_count == count; });
    gate.cancel();
    run_until([&] { return payload_count >= expected_payload_count; });
    run_for(50ms);
    EXPECT_EQ(payload_count, expected_payload_count);
  }

  std::list<pending<error_code, std::string>> start_calls(rpc::client& client, int count) {
    std::list<pending<error_code, std::string>> calls;
    while (count-- > 0) calls.push_back(client.async_call(gated_reply, 0, as_pending));
    return calls;
  }

  template <class Pending>
  auto get_result(const Pending& operation) {
    run_with_clients([&] { return operation.is_done(); });
    return wait_for_result(operation);
  }

  awaitable<void> wait_at_gate() {
    ++waiting_count;
    co_await gate.async_wait(as_tuple_awaitable);
    --waiting_count;
  }

  awaitable<std::string> on_reply(rpc::call& /*call*/, int /*unused*/) {
    co_await wait_at_gate();
    ++payload_count;
    co_return payload;
  }

  awaitable<void> on_stream(rpc::call& /*call*/, int initial_value_count, rpc::writer<std::string> out) {
    while (initial_value_count-- > 0) co_await out.async_write(payload);
    co_await wait_at_gate();
    ++payload_count;
    co_await out.async_write(payload);
  }

  awaitable<void> on_put(rpc::call& call, rpc::writable destination) {
    co_await wait_at_gate();
    ++payload_count;
    co_await call.async_put(asio::buffer(payload, destination.size()), destination, 0);
  }

  awaitable<int> on_number(rpc::call& /*call*/, int number) {
    co_await wait_at_gate();
    ++number_count;
    co_return number;
  }

  static void poll(asio::io_context& target) {
    target.restart();
    target.poll_one();
  }

  const std::string payload = make_long_pattern(payload_size);
  asio::steady_timer gate{context, asio::steady_timer::time_point::max()};
  int waiting_count = 0;
  int payload_count = 0;
  int number_count = 0;
  rpc::server server;
  pending<error_code> running = server.async_run(as_pending);
  std::list<stoppable_client> clients;
};

TEST_F(RpcBacklog, StoppedClientPausesHandlersAndGetsEveryReplyAfterResuming) {
  rpc::client& client = add_client();
  const auto calls = start_calls(client, gated_call_count);
  run_with_clients([&] { return waiting_count == gated_call_count; });
  const auto number = client.async_call(gated_number, 7, as_pending);
  open_gate(gated_call_count + 1, 2);
  run_until([&] { return number_count == 1; });  // A method with only short replies is not paused.
  for (const auto& pending_call : calls) EXPECT_TRUE(get_result(pending_call) == payload);
  EXPECT_EQ(get_result(number), 7);
}

TEST_F(RpcBacklog, RssStaysBelow512MibWithDefaultLimitsForStoppedAndReadingClient) {
#ifdef WEFT_SANITIZED
  GTEST_SKIP() << "a sanitizer's shadow memory and quarantine count towards the RSS";
#endif
  constexpr int call_count = 1024;
  constexpr std::size_t reply_size = std::size_t{4} << 20U;
  constexpr std::size_t rss_limit = std::size_t{512} << 20U;
  const std::size_t initial_rss = get_rss_bytes();
  std::size_t peak_rss = initial_rss;
  bool is_closed = false;
  const auto has_exceeded_limit = [&] { return peak_rss - initial_rss >= rss_limit; };
  rpc::server default_server(fabric, get_ephemeral_address(), {.peer_timeout = 0s});
  // NOLINTNEXTLINE(cppcoreguidelines-avoid-capturing-lambda-coroutines): the server keeps it.
  default_server.handle(gated_reply, [&](rpc::call& /*call*/, int /*unused*/) -> awaitable<std::string> {
    co_await wait_at_gate();
    ++payload_count;
    peak_rss = std::max(peak_rss, get_rss_bytes());
    // Keeps a failing test from allocating 4 GiB.
    co_return std::string(is_closed || has_exceeded_limit() ? 0 : reply_size, 'x');
  });
  const auto default_run = default_server.async_run(as_pending);
  rpc::client& client = clients.emplace_back(default_server.local_address()).client;
  const auto reply_count = std::make_shared<int>();
  for (int index = 0; index < call_count; ++index) {
    client.async_call(gated_reply, 0, [reply_count](error_code ec, const std::string& reply) {
      if (!ec && reply.size() == reply_size) ++*reply_count;
    });
  }
  open_gate(call_count, 16);
  run_with_clients([&] { return *reply_count >= 32 || has_exceeded_limit(); });
  EXPECT_LT(peak_rss - initial_rss, rss_limit);
  is_closed = true;
  default_server.close();
  EXPECT_THAT(wait(default_run), Is(asio::error::operation_aborted));
}

TEST_F(RpcBacklog, StoppedClientPausesStreamWriters) {
  rpc::client& client = add_client();
  std::list<pending<error_code, rpc::reader<std::string>>> streams;
  while (streams.size() < gated_call_count) streams.push_back(client.async_open(gated_stream, 0, as_pending));
  open_gate(gated_call_count, 2);
  for (const auto& stream : streams) {
    rpc::reader<std::string> values = get_result(stream);
    EXPECT_TRUE(get_result(values.async_read(as_pending)) == payload);
  }
}

TEST_F(RpcBacklog, UnreadStreamsPauseOnlyTheirOwnWriters) {
  rpc::client& client = add_client();
  std::list<rpc::reader<std::string>> streams;
  while (streams.size() < 8) streams.push_back(get_result(client.async_open(gated_stream, 1, as_pending)));
  const auto calls = start_calls(client, 1);
  open_gate(9, 3);
  EXPECT_TRUE(get_result(calls.front()) == payload);
  // The last stream is paused, and the values of the first two keep the backlog full.
  for (auto values = streams.rbegin(); values != streams.rend(); ++values) {
    for (int index = 0; index < 2; ++index) EXPECT_TRUE(get_result(values->async_read(as_pending)) == payload);
  }
}

TEST_F(RpcBacklog, PendingPutsPauseHandlers) {
  rpc::client& client = add_client();
  std::vector<std::string> pages(gated_call_count, std::string(backlog_limit / 16, '.'));
  std::list<pending<error_code>> calls;
  for (std::string& page : pages)
    calls.push_back(client.async_call(gated_put, rpc::writable(asio::buffer(page)), as_pending));
  run_with_clients([&] { return waiting_count == gated_call_count; });
  gate.cancel();
  // A NIC completes puts without the client's event loop, so count the puts before any has completed.
  int max_pending_count = 0;
  run_with_clients([&] {
    const auto completed_count = static_cast<int>(server.stats().methods.at("gated put").calls);
    if (completed_count == 0) max_pending_count = payload_count;
    return completed_count == gated_call_count;
  });
  EXPECT_LE(max_pending_count, 17);
  for (const auto& pending_call : calls) get_result(pending_call);
  for (const std::string& page : pages) EXPECT_TRUE(payload.starts_with(page));
}

TEST_F(RpcBacklog, StoppedClientsShareOneLimitAndDoNotPauseOtherClients) {
  constexpr int client_count = 8;
  std::list<pending<error_code, std::string>> calls;
  for (int index = 1; index <= client_count; ++index) {
    calls.splice(calls.end(), start_calls(add_client(), 3));
    run_with_clients([&] { return waiting_count == 3 * index; });
  }
  // Two replies for each of the first four clients fill the server's limit. The others get one each.
  open_gate(3 * client_count, 12);

  gate.expires_after(0s);
  rpc::client reading_client(fabric, server.local_address());
  for (const auto& pending_call : start_calls(reading_client, 4)) EXPECT_TRUE(wait_for_result(pending_call) == payload);
  for (const auto& pending_call : calls) EXPECT_TRUE(get_result(pending_call) == payload);
}

TEST_F(RpcBacklog, DeadlineAndCloseResumePausedHandlers) {
  rpc::client& client = add_client();
  const auto calls = start_calls(client, 4);
  run_with_clients([&] { return waiting_count == 4; });
  const auto timed_call = client.async_call(gated_reply, 0, with_timeout(get_short_timeout(), as_pending));
  run_with_clients([&] { return waiting_count == 5; });
  gate.cancel();
  run_until([&] { return waiting_count == 2; });
  server.close();
  EXPECT_THAT(wait(running), Is(asio::error::operation_aborted));
  EXPECT_EQ(waiting_count, 0);
}

TEST_F(RpcBacklog, PlainHandlersThatWaitForTheStrandOfTheirFabricArePaused) {
  loop server_loop;
  const auto strand = asio::make_strand(server_loop.context);
  std::promise<void> strand_is_busy;
  std::promise<void> may_release_strand;
  asio::post(strand, [&] {
    strand_is_busy.set_value();
    may_release_strand.get_future().wait_for(process::default_timeout);
  });
  std::jthread strand_thread([&] { server_loop.context.run_one(); });
  strand_is_busy.get_future().wait();

  const weft::fabric strand_fabric(strand, make_test_options());
  rpc::server local_server(strand_fabric, get_ephemeral_address(),
                           {.max_message_size = backlog_limit, .peer_timeout = 0s});
  local_server.handle(gated_reply, [this](rpc::call& /*call*/, int /*unused*/) {
    ++payload_count;
    return payload;
  });
  local_server.async_run(asio::detached);
  const auto calls = start_calls(clients.emplace_back(local_server.local_address()).client, 8);
  run_with_clients([&] {
    server_loop.context.poll_one();
    return local_server.stats().calls_under_way == calls.size();
  });
  server_loop.run_for(10ms);
  may_release_strand.set_value();
  strand_thread.join();
  server_loop.run_until([&] { return payload_count >= 2; });
  server_loop.run_for(50ms);
  EXPECT_EQ(payload_count, 2);
}

awaitable<std::string> wait_and_reply(asio::steady_timer& gate, std::shared_ptr<int> frame_token, rpc::call& /*call*/,
                                      int /*unused*/) {
  co_await gate.async_wait(as_tuple_awaitable);
  ++*frame_token;
  co_return std::string(payload_size, 'x');
}

TEST_F(RpcBacklog, DestroyingContextDestroysPausedHandlers) {
  const auto frame_token = std::make_shared<int>();
  std::optional<fabric_loop> server_loop(std::in_place);
  {
    asio::steady_timer local_gate(server_loop->context, 1h);
    rpc::server local_server(server_loop->fabric, get_ephemeral_address(),
                             {.max_message_size = backlog_limit, .peer_timeout = 0s});
    local_server.handle(gated_reply, std::bind_front(wait_and_reply, std::ref(local_gate), frame_token));
    local_server.async_run(asio::detached);
    const auto calls = start_calls(clients.emplace_back(local_server.local_address()).client, 4);
    run_with_clients([&] {
      poll(server_loop->context);
      return frame_token.use_count() == 2 + 4;
    });
    local_gate.cancel();
    server_loop->run_until([&] { return *frame_token >= 2; });
    server_loop->run_for(50ms);
    EXPECT_EQ(*frame_token, 2);
  }
  server_loop.reset();
  EXPECT_EQ(frame_token.use_count(), 1);
}

class RpcBacklogTimeout : public RpcBacklog {
 protected:
  RpcBacklogTimeout() : RpcBacklog(get_short_timeout()) {}

  channel connect_raw_client() {
    channel raw(fabric);
    wait_for_result(raw.async_connect(server.local_address(), as_pending));
    send(raw, "\1wrpc\2\0\0\0\0\1"s + std::string(8, '\0'));
    receive(raw);
    return raw;
  }
};

TEST_F(RpcBacklogTimeout, ClientThatSendsHeartbeatsButNeverReadsIsDisconnected) {
  channel raw = connect_raw_client();
  for (char slot = 0; slot < 8; ++slot) send(raw, "\2"s + slot + "\0\0\0\0\13gated reply\0\0\0\0\0\0"s);
  run_until([&] { return waiting_count == 8; });
  gate.cancel();
  run_until([&] { return waiting_count == 0 && server.stats().connections == 0; });
  run_until([&] { return log_contains("has read no reply"); });
}

}  // namespace
}  // namespace weft::test
