#include "on_asio/idle.hpp"

#include <boost/asio/steady_timer.hpp>

#include <array>
#include <chrono>
#include <vector>

#include "on_asio/links.hpp"
#include "support/resources.hpp"

namespace bench::on_asio {
namespace {

template <class Connections>
asio::awaitable<idle_set> open_connections(environment env, side local_side) {
  static std::array<std::byte, small_size> receive_buffer;
  const auto sockets = std::make_shared<std::vector<typename Connections::socket>>();
  std::optional<decltype(Connections::listen(env))> listener;
  if (local_side == side::accepting) listener.emplace(Connections::listen(env));
  const std::uint64_t port = listener ? 0 : env.run.receive_value();
  std::size_t initial_heap = 0;
  while (sockets->size() < env.config.idle_count + warm_up_connections) {
    auto opening = listener ? Connections::accept(env, *listener) : Connections::connect(env, port);
    sockets->push_back(co_await std::move(opening));
    sockets->back().async_receive(asio::buffer(receive_buffer), [](boost::system::error_code, std::size_t) {});
    if (sockets->size() != warm_up_connections) continue;
    initial_heap = weft::test::get_heap_bytes();
    sockets->reserve(env.config.idle_count + warm_up_connections);  // The objects themselves count as weft's.
  }
  idle_set result{sockets, static_cast<double>(weft::test::get_heap_bytes() - initial_heap)};
  env.run.synchronize();
  co_return result;
}

asio::awaitable<void> measure_heap(environment env, side local_side, side measured) {
  const idle_set idle = co_await open_idle_connections(env, local_side);
  if (local_side != measured) co_return env.run.wait_until_finished();
  env.run.result().operations = static_cast<double>(env.config.idle_count);
  env.run.result().heap_bytes = idle.heap_bytes;
  env.run.finish();
}

asio::awaitable<void> run_idle_side(environment env, side local_side) {
  const idle_set idle = co_await open_idle_connections(env, local_side);
  const std::chrono::duration<double> step(env.run.options().seconds / 4);
  asio::steady_timer timer(env.context);
  while (local_side == side::accepting || env.run.next_batch(1)) {
    timer.expires_after(std::chrono::ceil<std::chrono::nanoseconds>(step));
    co_await timer.async_wait(asio::deferred);
  }
}

}  // namespace

asio::awaitable<idle_set> open_idle_connections(environment env, side local_side) {
  if (env.config.idle_count > 0 && env.config.transport_type == transport::msg_endpoint)
    co_return co_await open_connections<msg_connections>(env, local_side);
  if (env.config.idle_count > 0 && env.config.transport_type == transport::channel)
    co_return co_await open_connections<channel_connections>(env, local_side);
  co_return idle_set();
}

implementation connection_memory(const configuration& config, side measured) {
  return make_implementation(
      config, [=](environment env) { return measure_heap(env, side::accepting, measured); },
      [=](environment env) { return measure_heap(env, side::connecting, measured); });
}

implementation idle_connections(const configuration& config) {
  return make_implementation(
      config, [](environment env) { return run_idle_side(env, side::accepting); },
      [](environment env) { return run_idle_side(env, side::connecting); });
}

}  // namespace bench::on_asio
