// Publishers and subscribers, against the programs in pubsub_peers.

#include <weft/pubsub.hpp>

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/detached.hpp>

#include <unistd.h>

#include <csignal>
#include <cstring>
#include <deque>
#include <limits>
#include <sstream>
#include <thread>

#include "on_asio/environment.hpp"
#include "support/process.hpp"

namespace bench::pubsub {
namespace {

namespace asio = boost::asio;
using on_asio::environment;
using weft::test::process;

enum class payload_source { buffer, lease };

struct workload {
  bool is_local = false;
  std::size_t subscriber_count = 1;
  payload_source source = payload_source::buffer;
  std::uint64_t topic_count = 1;
  std::size_t idle_subscriber_count = 0;
  std::size_t block_count = 4;
  bool is_sleeping = false;  ///< Nobody polls, and each subscriber has a thread and a fabric of its own.
};

on_asio::configuration make_configuration(std::string name, const workload& work) {
  return {.transport_type = on_asio::transport::channel,
          .name = std::move(name),
          .use_shared_memory = work.is_local,
          .sleeping = work.is_sleeping};
}

weft::publisher open_publisher(environment env) {
  weft::publisher source(*env.fabric, weft::address(env.run.options().host, 0));
  env.run.send_text(source.local_address().to_string());
  return source;
}

weft::buffer_pool make_filled_pool(environment env, std::size_t block_count, std::size_t size) {
  weft::buffer_pool pool(*env.fabric, block_count, size, weft::remote_access::read);
  std::memset(pool.buffer().data(), 1, pool.buffer().size());
  return pool;
}

asio::awaitable<void> publish_forever(environment env, workload work) {
  weft::publisher source = open_publisher(env);
  weft::buffer_pool pool = make_filled_pool(env, work.block_count, env.run.size());
  const std::vector payload(env.run.size(), std::byte{1});
  co_await source.async_wait_for_subscribers(work.subscriber_count + work.idle_subscriber_count);
  for (std::uint64_t topic = 0;; topic = topic + 1 == work.topic_count ? 0 : topic + 1) {
    if (work.source == payload_source::lease) {
      weft::lease block = co_await pool.async_acquire();
      co_await source.async_publish(topic, std::move(block), payload.size());
    } else if (!source.try_publish(topic, asio::buffer(payload))) {
      co_await source.async_publish(topic, asio::buffer(payload));
    }
  }
}

asio::awaitable<void> receive_forever(weft::fabric fabric, weft::address source) {
  weft::subscriber sink(fabric, source);
  co_await sink.async_subscribe(0, UINT32_MAX);
  for (;;) co_await sink.async_receive();
}

void run_subscriber_thread(const std::stop_token& stop, const weft::address& source) {
  asio::io_context context(1);
  const std::stop_callback on_stop(stop, [&] { context.stop(); });
  asio::co_spawn(context, receive_forever(weft::fabric(context.get_executor(), {.busy_poll = {}}), source),
                 asio::detached);
  context.run();
}

// Like ZeroMQ's program, it receives a batch from each subscriber in turn.
asio::awaitable<void> receive_batches(environment env, workload work) {
  const auto source = weft::address::parse(env.run.receive_text());
  std::deque<weft::subscriber> idle_sinks;
  while (idle_sinks.size() < work.idle_subscriber_count) {
    const std::uint64_t topic = std::uint64_t{UINT32_MAX} + 1 + idle_sinks.size();
    co_await idle_sinks.emplace_back(*env.fabric, source).async_subscribe(topic, topic);
  }
  std::vector<std::jthread> threads;
  while (work.is_sleeping && threads.size() + 1 < work.subscriber_count)
    threads.emplace_back(run_subscriber_thread, source);
  std::deque<weft::subscriber> sinks;
  while (threads.size() + sinks.size() < work.subscriber_count)
    co_await sinks.emplace_back(*env.fabric, source).async_subscribe(0, UINT32_MAX);
  for (const std::size_t batch_size = get_batch_size(env.run.size()); env.run.next_batch(batch_size);) {
    for (weft::subscriber& sink : sinks) {
      for (std::size_t index = 0; index < batch_size; ++index) {
        if (!sink.try_receive()) co_await sink.async_receive();
      }
    }
  }
}

implementation make_stream(std::string name, const workload& work) {
  return on_asio::make_implementation(
      make_configuration(std::move(name), work), [work](environment env) { return publish_forever(env, work); },
      [work](environment env) { return receive_batches(env, work); });
}

implementation make_lease_fan_out(std::string name, std::size_t block_count) {
  return make_stream(std::move(name), {.is_local = true,
                                       .subscriber_count = 8,
                                       .source = payload_source::lease,
                                       .block_count = block_count,
                                       .is_sleeping = true});
}

asio::awaitable<void> exchange_leases(environment env, std::size_t size, bool is_client) {
  constexpr std::size_t batch_size = 32;
  weft::publisher source = open_publisher(env);
  weft::subscriber sink(*env.fabric, weft::address::parse(env.run.receive_text()));
  weft::buffer_pool pool = make_filled_pool(env, 4, size);
  co_await sink.async_subscribe(0, 0);
  co_await source.async_wait_for_subscribers(1);
  if (!is_client) co_await sink.async_receive();
  for (std::size_t index = 0; !is_client || index % batch_size != 0 || env.run.next_batch(2 * batch_size); ++index) {
    weft::lease block = pool.try_acquire();
    if (!block) block = co_await pool.async_acquire();
    *block.data() = std::byte{1};
    co_await source.async_publish(0, std::move(block), size);
    const weft::publication reply = co_await sink.async_receive();
    if (*static_cast<const char*>(reply.payload.data()) != 1) throw std::runtime_error("a lease's first byte is not 1");
  }
}

implementation make_lease_exchange(std::string name, std::size_t size) {
  return on_asio::make_implementation(
      make_configuration(std::move(name), {.is_local = true}),
      [size](environment env) { return exchange_leases(env, size, false); },
      [size](environment env) { return exchange_leases(env, size, true); });
}

/// Runs `program ARGUMENT SIZE extra_arguments...` as the server, and again as the client, with the line that the
/// server prints as its argument.
implementation make_peer(std::string name, const std::string& program,
                         const std::function<std::string(const settings&)>& get_argument,
                         const std::vector<std::string>& extra_arguments, const std::string& daemon = {}) {
  const std::string path = WEFT_PROGRAM_DIRECTORY "/" + program;
  const auto make_command = [=](session& run, const std::string& argument) {
    std::vector<std::string> command{path, argument, std::to_string(run.size())};
    command.append_range(extra_arguments);
    return command;
  };
  const auto serve = [=](session& run) {
    std::optional<process> daemon_process;
    if (!daemon.empty()) daemon_process.emplace(std::vector{daemon});
    process server(make_command(run, get_argument(run.options())));
    run.send_text(server.read_line());
    run.wait_until_finished();
    server.signal(SIGTERM);
    server.wait();
    if (!daemon_process) return;
    daemon_process->signal(SIGTERM);
    daemon_process->wait();
  };
  const auto measure = [=](session& run) {
    std::vector<std::string> command = make_command(run, run.receive_text());
    command.push_back(std::to_string(run.options().seconds));
    const weft::test::process_result output = process(command).wait();
    measurement& result = run.result();
    if (std::istringstream fields(output.out); !(fields >> result.operations >> result.seconds))
      throw std::runtime_error(path + " failed: " + output.err);
    result.cpu_seconds.server = result.cpu_seconds.client = std::numeric_limits<double>::quiet_NaN();
  };
  return {std::move(name), serve, measure, [=](const settings& options) {
            return options.provider == "tcp" ? check_program_installed(path) : "is compared only with the tcp provider";
          }};
}

implementation make_zeromq(const workload& work) {
  const auto get_endpoint = [work](const settings& options) {
    return work.is_local ? "ipc://@weft-bench-" + std::to_string(::getpid()) : "tcp://" + options.host + ":*";
  };
  return make_peer("ZeroMQ", "weft-bench-zeromq", get_endpoint, {std::to_string(work.subscriber_count)});
}

implementation make_iceoryx(std::string name, const std::string& mode) {
  return make_peer(std::move(name), "weft-bench-iceoryx", [mode](const settings&) { return mode; }, {}, "iox-roudi");
}

implementation make_memcpy() {
  const auto copy = [](session& run) {
    std::vector source(run.size(), std::byte{1});
    std::vector destination(run.size(), std::byte{2});
    while (run.next_batch(1)) {
      std::memcpy(destination.data(), source.data(), source.size());
      asm volatile("" : : "r"(destination.data()) : "memory");
    }
    run.result().cpu_seconds.server = run.result().cpu_seconds.client;
  };
  return {"memcpy", [](session& /*run*/) {}, copy};
}

scenario make_small_scenario(const std::string& name, const workload& work, double min_ratio) {
  return {.name = "pubsub/" + name,
          .title = "100-byte publications, subscriber count " + std::to_string(work.subscriber_count),
          .reported_metric = thousands_per_second(),
          .entries = {{make_stream("weft", work)}, {make_zeromq(work), at_least(min_ratio)}},
          .sizes = {100}};
}

scenario make_large_scenario(const std::string& name, std::size_t size) {
  return {.name = "pubsub/" + name,
          .title = "large publications to one subscriber",
          .reported_metric = mebibytes_per_second(),
          .entries = {{make_stream("weft", {})},
                      {make_zeromq({}), at_least(1.2)},
                      {make_stream("weft, leases", {.source = payload_source::lease})}},
          .sizes = {size}};
}

const registration small_to_one(make_small_scenario("small-1", {}, 2));
const registration small_to_four(make_small_scenario("small-4", {.subscriber_count = 4}, 2));
const registration local_to_one(make_small_scenario("local-1", {.is_local = true}, 3));
const registration local_to_four(make_small_scenario("local-4", {.is_local = true, .subscriber_count = 4}, 3));
const registration medium_publications(make_large_scenario("64K", 64 * kibibyte));
const registration large_publications(make_large_scenario("4M", 4 * mebibyte));

const registration topics({
    .name = "pubsub/topics",
    .title = "100-byte publications to one subscriber on this host",
    .reported_metric = thousands_per_second(),
    .entries = {{make_stream("one topic", {.is_local = true})},
                {make_stream("a million topics, 100 other subscribers",
                             {.is_local = true, .topic_count = 1'000'000, .idle_subscriber_count = 100})}},
    .sizes = {100},
});

const registration lease_latency({
    .name = "pubsub/lease-latency",
    .title = "half a round trip of a lease on this host",
    .reported_metric = microseconds_per_operation(),
    .entries = {{make_lease_exchange("weft", 4 * mebibyte)},
                {make_lease_exchange("weft, 64 bytes", small_size), at_most(1.5)},
                {make_iceoryx("iceoryx, polled", "poll"), at_most(0.5)},
                {make_iceoryx("iceoryx, wait set", "wait")}},
    .sizes = {4 * mebibyte},
});

const registration lease_cpu({
    .name = "pubsub/lease-cpu",
    .title = "the publisher's CPU time for a lease with 8 subscribers on this host",
    .reported_metric = {metric::kind::time,
                        {"µs", [](const measurement& run) { return run.cpu_seconds.server / run.operations * 1e6; }}},
    .entries = {{make_lease_fan_out("weft", 32)},
                {make_memcpy(), at_most(0.1)},
                {make_lease_fan_out("weft, 4 blocks", 4)}},
    .sizes = {4 * mebibyte},
});

}  // namespace
}  // namespace bench::pubsub
