#include <boost/asio/steady_timer.hpp>

#include <algorithm>
#include <chrono>

#include "on_asio/idle.hpp"
#include "on_asio/implementations.hpp"
#include "on_asio/links.hpp"

namespace bench::on_asio {
namespace {

using std::chrono::steady_clock;
using channel_link = connected_link<channel_connections>;

// With `one_thread`, `run_both_sides` has already opened the idle connections.
asio::awaitable<idle_set> open_idle_unless_one_thread(environment env, side local_side) {
  if (env.config.one_thread) co_return idle_set();
  co_return co_await open_idle_connections(env, local_side);
}

template <class Link>
asio::awaitable<void> echo(environment env) {
  const idle_set idle = co_await open_idle_unless_one_thread(env, side::accepting);
  const auto client = co_await Link::open(env, side::accepting);
  for (;;) {
    co_await client->receive();
    co_await client->send();
  }
}

asio::awaitable<void> echo_owned(environment env) {
  const auto client = co_await channel_link::open(env, side::accepting);
  for (;;) {
    const weft::message request = co_await client->socket.async_receive();
    co_await client->socket.async_send(request.buffer());
  }
}

template <class Link>
asio::awaitable<void> ping(environment env, std::optional<steady_clock::duration> period) {
  const idle_set idle = co_await open_idle_unless_one_thread(env, side::connecting);
  const auto server = co_await Link::open(env, side::connecting);
  const std::size_t batch = period ? 1 : get_batch_size(env.run.size());
  asio::steady_timer timer(env.context, steady_clock::now());
  while (env.run.next_batch(batch)) {
    if (period) {
      timer.expires_at(timer.expiry() + *period);
      co_await timer.async_wait(asio::deferred);
    }
    for (std::size_t count = 0; count < batch; ++count) {
      co_await server->send();
      co_await server->receive();
    }
  }
}

implementation make_echo_implementation(const configuration& config, std::optional<steady_clock::duration> period) {
  return with_link(config.transport_type, [&]<class Link> {
    return make_implementation(config, config.owned_messages ? echo_owned : echo<Link>,
                               [=](environment env) { return ping<Link>(env, period); });
  });
}

template <class Link>
asio::awaitable<void> send_messages(environment env) {
  const auto client = co_await Link::open(env, side::accepting);
  co_await run_pipeline(env, client, [](Link& link) { return link.send(); }, false);
}

template <class Link>
asio::awaitable<void> receive_messages(environment env) {
  const auto server = co_await Link::open(env, side::connecting);
  co_await run_pipeline(env, server, [](Link& link) { return link.receive(); }, true);
}

asio::awaitable<void> send_immediately(environment env) {
  const auto client = co_await channel_link::open(env, side::accepting);
  for (;;) {
    if (!client->socket.try_send(asio::buffer(client->data))) co_await client->send();
  }
}

asio::awaitable<void> receive_immediately(environment env) {
  const auto server = co_await channel_link::open(env, side::connecting);
  const std::size_t batch = get_batch_size(env.run.size());
  while (env.run.next_batch(batch)) {
    for (std::size_t count = 0; count < batch; ++count) {
      if (!server->socket.try_receive(asio::buffer(server->data))) co_await server->receive();
    }
  }
}

asio::awaitable<void> acknowledge_messages(environment env) {
  const auto client = co_await channel_link::open(env, side::accepting);
  for (;;) {
    co_await client->receive();
    co_await client->socket.async_send(asio::buffer(client->data, 1));
  }
}

asio::awaitable<void> send_across_fault(environment env, std::function<void()> inject_fault) {
  constexpr int messages_per_phase = 10;
  const auto server = co_await channel_link::open(env, side::connecting);
  std::chrono::duration<double> max_duration{};
  for (int count = -messages_per_phase; count < messages_per_phase; ++count) {
    const auto start = steady_clock::now();
    if (count == 0) inject_fault();
    co_await server->send();
    co_await server->receive();
    max_duration = std::max<std::chrono::duration<double>>(max_duration, steady_clock::now() - start);
  }
  env.run.result().operations = 1;
  env.run.result().seconds = max_duration.count();
  env.run.finish();
}

}  // namespace

implementation round_trips(const configuration& config) { return make_echo_implementation(config, std::nullopt); }
implementation light_traffic(const configuration& config) {
  return make_echo_implementation(config, std::chrono::milliseconds(10));
}

implementation messages(const configuration& config) {
  return with_link(config.transport_type, [&]<class Link> {
    return make_implementation(config, send_messages<Link>, receive_messages<Link>);
  });
}

implementation immediate_messages(const configuration& config) {
  return make_implementation(config, send_immediately, receive_immediately);
}

implementation failover(const configuration& config, const std::function<void()>& inject_fault) {
  return make_implementation(config, acknowledge_messages,
                             [=](environment env) { return send_across_fault(env, inject_fault); });
}

}  // namespace bench::on_asio
