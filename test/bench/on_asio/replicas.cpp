#include "on_asio/replicas.hpp"

#include <weft/rpc.hpp>

#include <boost/asio/detached.hpp>
#include <boost/asio/steady_timer.hpp>

#include <algorithm>
#include <array>
#include <chrono>
#include <functional>
#include <list>
#include <memory>
#include <vector>

#include "on_asio/links.hpp"

namespace bench::on_asio {
namespace {

using replica_message = std::array<std::byte, small_size>;
constexpr weft::rpc::method<replica_message(replica_message)> replica_echo{"echo"};

asio::awaitable<replica_message> echo_after_delay(std::chrono::microseconds delay, weft::rpc::call& /*call*/,
                                                  replica_message request) {
  asio::steady_timer timer(co_await asio::this_coro::executor, delay);
  co_await timer.async_wait(asio::deferred);
  co_return request;
}

asio::awaitable<void> serve_replicas(environment env, replica_style style) {
  std::list<weft::rpc::server> servers;
  while (servers.size() < style.server_count) {
    weft::rpc::server& server = servers.emplace_back(*env.fabric, weft::address(env.run.options().host, 0));
    if (style.has_slow_server) {
      const std::chrono::microseconds delay(servers.size() == 1 ? 5000 : 500);
      server.handle(replica_echo, std::bind_front(echo_after_delay, delay));
    } else {
      server.handle(replica_echo, [](weft::rpc::call& /*call*/, const replica_message& request) { return request; });
    }
    env.run.send_value(server.local_address().port());
    if (servers.size() > 1) server.async_run(asio::detached);
  }
  co_await servers.front().async_run();
}

/// Has the link interface that `run_pipeline` requires.
struct replica_link {
  replica_link(environment env, replica_style style) : depth(style.depth) {
    std::vector<weft::address> addresses;
    while (addresses.size() < style.server_count) {
      addresses.emplace_back(env.run.options().host, static_cast<std::uint16_t>(env.run.receive_value()));
      if (style.uses_round_robin) clients.emplace_back(*env.fabric, addresses.back());
    }
    if (clients.empty()) clients.emplace_back(*env.fabric, addresses);
  }

  [[nodiscard]] std::size_t get_queue_depth(const configuration& /*config*/) const { return depth; }
  auto start_call() { return clients[call_count++ % clients.size()].async_call(replica_echo, {}); }

  std::size_t depth;
  std::vector<weft::rpc::client> clients;
  std::size_t call_count = 0;
  std::vector<double> latencies;
};

asio::awaitable<void> make_timed_calls(environment env, std::shared_ptr<replica_link> link, bool controls_batches) {
  while (!controls_batches || env.run.next_batch(1)) {
    const auto start_time = std::chrono::steady_clock::now();
    co_await link->start_call();
    if (!env.run.is_measuring()) continue;
    const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start_time).count();
    link->latencies.insert(std::ranges::upper_bound(link->latencies, seconds), seconds);
    env.run.result().p99_seconds = link->latencies[link->latencies.size() * 99 / 100];
  }
}

asio::awaitable<void> call_replicas(environment env, replica_style style) {
  const auto link = std::make_shared<replica_link>(env, style);
  if (!style.has_slow_server) return run_pipeline(env, link, std::mem_fn(&replica_link::start_call), true);
  for (std::size_t count = 1; count < style.depth; ++count) env.spawn(make_timed_calls(env, link, false));
  return make_timed_calls(env, link, true);
}

}  // namespace

implementation replicated_calls(const configuration& config, replica_style style) {
  return make_implementation(
      config, [=](environment env) { return serve_replicas(env, style); },
      [=](environment env) { return call_replicas(env, style); });
}

}  // namespace bench::on_asio
