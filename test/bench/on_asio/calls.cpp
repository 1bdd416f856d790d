#include "on_asio/calls.hpp"

#include <weft/rpc.hpp>
#include <weft/weft.hpp>

#include <boost/asio/as_tuple.hpp>
#include <boost/asio/detached.hpp>
#include <boost/asio/steady_timer.hpp>

#include <array>
#include <list>
#include <memory>
#include <string>
#include <thread>

#include "on_asio/links.hpp"
#include "on_asio/operations.hpp"

namespace bench::on_asio {
namespace {

namespace rpc = weft::rpc;

struct small_message_body {
  std::array<std::byte, small_size> bytes{};
};

struct fill_request {
  rpc::writable destination;
};

constexpr rpc::method<small_message_body(small_message_body)> echo_method{"echo"};
constexpr rpc::method<void(fill_request)> fill_method{"fill"};
constexpr rpc::method<std::string(std::string)> echo_text_method{"text"};
constexpr rpc::method<rpc::stream<std::string>(std::string)> repeat_method{"repeat"};
constexpr rpc::method<void(bool, rpc::stream<small_message_body>)> discard_method{"discard"};

constexpr const char* token_key = "token";
constexpr const char* token_value = "0123456789abcdef";

/// A fabric whose `io_context` is run by several threads.
struct threaded_fabric {
  threaded_fabric(const weft::fabric_options& options, std::size_t thread_count)
      : fabric(context.get_executor(), options) {
    while (threads.size() < thread_count) threads.emplace_back([this] { context.run(); });
  }
  threaded_fabric(threaded_fabric&&) = delete;
  ~threaded_fabric() { context.stop(); }

  asio::io_context context;
  asio::executor_work_guard<asio::io_context::executor_type> work{context.get_executor()};
  weft::fabric fabric;
  std::list<std::jthread> threads;
};

/// An RPC client with the link interface that `run_pipeline` requires.
struct calling_link {
  calling_link(environment env, std::size_t calls)
      : outstanding(calls),
        data(env.run.size()),
        client(*env.fabric,
               weft::address(env.run.options().host, static_cast<std::uint16_t>(env.run.receive_value()))) {}

  [[nodiscard]] std::size_t get_queue_depth(const configuration& /*how*/) const { return outstanding; }

  std::size_t outstanding;
  std::vector<std::byte> data;
  std::optional<weft::memory_region> region;
  small_message_body body;
  std::string text = std::string(data.size(), 'x');
  rpc::call_options options{.metadata = {{token_key, token_value}}};
  rpc::client client;
};

asio::awaitable<void> repeat_value(rpc::call& /*call*/, std::string value, rpc::writer<std::string> out) {
  for (;;) co_await out.async_write(value);
}

asio::awaitable<void> discard_values(rpc::call& /*call*/, bool should_try_first, rpc::reader<small_message_body> in) {
  for (;;) {
    if (!should_try_first || !in.try_read()) co_await in.async_read();
  }
}

asio::awaitable<void> serve_calls(environment env, call_style style) {
  std::vector<std::byte> data(env.run.size(), std::byte{1});
  const weft::memory_region region(*env.fabric, asio::buffer(data));
  std::optional<threaded_fabric> handler_fabric;
  rpc::server server(*env.fabric, weft::address(env.run.options().host, 0));
  if (style.server_threads > 0) {
    const weft::fabric_options options{.provider = env.config.use_shared_memory ? "" : env.run.options().provider};
    server.spread_over({handler_fabric.emplace(options, style.server_threads).fabric});
  }
  server.handle(echo_text_method, [](rpc::call& /*call*/, std::string request) { return request; });
  server.handle(repeat_method, repeat_value);
  server.handle(discard_method, discard_values);
  if (style.metadata) {
    server.add_interceptor([](rpc::call& call) {
      if (call.get_metadata(token_key) != token_value) throw rpc::failure(401, "invalid token");
    });
  }
  if (style.coroutine_handler) {
    server.handle(echo_method,
                  [](rpc::call& /*call*/, small_message_body request) -> asio::awaitable<small_message_body> {
                    co_return request;
                  });
  } else {
    server.handle(echo_method, [](rpc::call& /*call*/, const small_message_body& request) { return request; });
  }
  // NOLINTNEXTLINE(cppcoreguidelines-avoid-capturing-lambda-coroutines): the server keeps it.
  server.handle(fill_method, [&](rpc::call& call, fill_request request) -> asio::awaitable<void> {
    co_await call.async_put(asio::buffer(data), request.destination, 0);
  });
  env.run.send_value(server.local_address().port());
  co_await server.async_run();
}

/// The callback of a call, which starts the next one.
struct call_chain {
  void operator()(weft::error_code ec, const small_message_body& /*reply*/) const {
    if (ec && !run->is_finished()) throw boost::system::system_error(ec);
    if (run->is_finished()) return;
    if (--*remaining == 0) {
      *remaining = get_batch_size(small_size);
      if (!run->next_batch(*remaining)) return;
    }
    link->client.async_call(echo_method, link->body, *this);
  }

  session* run;
  calling_link* link;
  std::size_t* remaining;
};

asio::awaitable<void> make_chained_calls(environment env, std::shared_ptr<calling_link> server) {
  std::size_t remaining = 1;
  for (std::size_t count = 0; count < server->outstanding; ++count)
    server->client.async_call(echo_method, server->body, call_chain{&env.run, server.get(), &remaining});
  // The end of the run stops the event loop.
  asio::steady_timer infinite_timer(env.context, asio::steady_timer::time_point::max());
  co_await infinite_timer.async_wait(asio::deferred);
}

asio::awaitable<void> make_sized_calls(environment env, call_style style) {
  const auto start_call = [](calling_link& link) { return link.client.async_call(echo_text_method, link.text); };
  return run_pipeline(env, std::make_shared<calling_link>(env, style.depth), start_call, true);
}

asio::awaitable<void> read_stream_values(environment env) {
  calling_link server(env, 1);
  rpc::reader<std::string> values = co_await server.client.async_open(repeat_method, server.text);
  const std::size_t batch_size = get_batch_size(env.run.size());
  while (env.run.next_batch(batch_size)) {
    for (std::size_t count = 0; count < batch_size; ++count) co_await values.async_read();
  }
}

asio::awaitable<void> write_stream_values(environment env, bool should_try_first) {
  calling_link server(env, 1);
  auto stream = co_await server.client.async_open(discard_method, should_try_first);
  const std::size_t batch_size = get_batch_size(small_size);
  while (env.run.next_batch(batch_size)) {
    for (std::size_t count = 0; count < batch_size; ++count) {
      if (!should_try_first || !stream.try_write(server.body)) co_await stream.async_write(server.body);
    }
  }
}

asio::awaitable<void> make_small_calls(environment env, call_style style) {
  const auto server = std::make_shared<calling_link>(env, style.depth);
  if (style.callbacks) return make_chained_calls(env, server);
  const auto start_call = [](calling_link& link) { return link.client.async_call(echo_method, link.body); };
  const auto start_call_with_deadline = [](calling_link& link) {
    return link.client.async_call(echo_method, link.body, weft::with_timeout(std::chrono::seconds(10)));
  };
  const auto start_call_with_metadata = [](calling_link& link) {
    return link.client.async_call(echo_method, link.body, link.options);
  };
  if (style.metadata) return run_pipeline(env, server, start_call_with_metadata, true);
  return style.deadline ? run_pipeline(env, server, start_call_with_deadline, true)
                        : run_pipeline(env, server, start_call, true);
}

asio::awaitable<void> make_writable_calls(environment env) {
  const auto server = std::make_shared<calling_link>(env, get_pipeline_depth(env.run.size()));
  server->region.emplace(*env.fabric, asio::buffer(server->data));
  const auto start = [](calling_link& link) {
    return link.client.async_call(fill_method, fill_request{rpc::writable(asio::buffer(link.data))});
  };
  return run_pipeline(env, server, start, true);
}

void cancel_calls(session& run, std::size_t length) {
  asio::io_context context(1);
  const weft::fabric fabric(context.get_executor(), {.provider = run.options().provider});
  // Under callgrind a heartbeat could be late.
  rpc::server server(fabric, weft::address(run.options().host, 0), {.peer_timeout = {}});
  std::size_t running_count = 0;
  // NOLINTNEXTLINE(cppcoreguidelines-avoid-capturing-lambda-coroutines): the server keeps it.
  server.handle(fill_method, [&](rpc::call& /*call*/, fill_request /*request*/) -> asio::awaitable<void> {
    asio::steady_timer infinite_timer(context, asio::steady_timer::time_point::max());
    ++running_count;
    co_await infinite_timer.async_wait(asio::as_tuple(asio::deferred));
    --running_count;
  });
  server.async_run(asio::detached);
  rpc::client client(fabric, server.local_address(), {.connect_timeout = std::chrono::minutes(10), .peer_timeout = {}});
  while (run.next_batch(length)) {
    operation_group calls(context);
    for (std::size_t count = 0; count < length; ++count) client.async_call(fill_method, {}, calls.make_token());
    while (running_count < std::min(length, rpc::server_options().max_calls_per_connection)) context.run_one();
    calls.cancel_newest_first(asio::cancellation_type::terminal);
    calls.wait_for_all();
    while (running_count > 0) context.run_one();
  }
}

}  // namespace

implementation small_calls(const configuration& config, call_style style) {
  return make_implementation(
      config, [=](environment env) { return serve_calls(env, style); },
      [=](environment env) { return make_small_calls(env, style); });
}

implementation sized_calls(const configuration& config, call_style style) {
  return make_implementation(
      config, [=](environment env) { return serve_calls(env, style); },
      [=](environment env) { return make_sized_calls(env, style); });
}

implementation stream_values(const configuration& config) {
  return make_implementation(config, [](environment env) { return serve_calls(env, {}); }, read_stream_values);
}

implementation client_stream_values(const configuration& config, bool should_try_first) {
  return make_implementation(
      config, [](environment env) { return serve_calls(env, {}); },
      [=](environment env) { return write_stream_values(env, should_try_first); });
}

implementation writable_calls(const configuration& config) {
  return make_implementation(config, [](environment env) { return serve_calls(env, {}); }, make_writable_calls);
}

implementation cancelled_calls(std::size_t length) {
  return {std::to_string(length), [](session& /*run*/) {}, [=](session& run) { cancel_calls(run, length); }};
}

}  // namespace bench::on_asio
