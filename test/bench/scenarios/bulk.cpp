// Remote access on a channel: scattered pages, and fairness between bulk transfers and small operations.

#include <boost/asio/detached.hpp>
#include <boost/asio/steady_timer.hpp>

#include <numeric>
#include <random>

#include "harness/statistics.hpp"
#include "on_asio/links.hpp"
#include "raw/ucx.hpp"

namespace bench {
namespace {

using on_asio::environment;
using std::chrono::steady_clock;
namespace asio = boost::asio;

constexpr std::size_t bulk_size = 64 * mebibyte;

double seconds_since(steady_clock::time_point start) {
  return std::chrono::duration<double>(steady_clock::now() - start).count();
}

asio::awaitable<void> expose_and_echo(environment env) {
  std::vector memory(bulk_size, std::byte{1});
  weft::channel_listener listener = on_asio::channel_connections::listen(env);
  weft::channel client = co_await listener.async_accept();
  const weft::grant grant = client.expose(asio::buffer(memory), weft::remote_access::read_write);
  env.run.send_text(grant.ticket().to_string());
  for (std::array<std::byte, small_size> bytes{};;) {
    co_await client.async_receive(asio::buffer(bytes));
    co_await client.async_send(asio::buffer(bytes));
  }
}

struct bulk_client {
  static asio::awaitable<std::shared_ptr<bulk_client>> connect(environment env) {
    weft::channel server = co_await on_asio::channel_connections::connect(env, env.run.receive_value());
    co_return std::make_shared<bulk_client>(std::vector(bulk_size, std::byte{1}), std::move(server),
                                            weft::ticket::parse(env.run.receive_text()));
  }

  auto put(std::size_t size = bulk_size) { return server.async_put(asio::buffer(memory, size), ticket, 0); }

  std::vector<std::byte> memory;
  weft::channel server;
  weft::ticket ticket;
};

implementation with_bulk_server(const std::string& name, const on_asio::entry_point& client) {
  return on_asio::make_implementation({on_asio::transport::channel, name}, expose_and_echo, client);
}

enum class direction { put, get };

asio::awaitable<void> transfer_pages(environment env, direction transfer_direction, std::size_t page_size) {
  const auto self = co_await bulk_client::connect(env);
  std::vector<std::size_t> page_indices(bulk_size / page_size);
  std::iota(page_indices.begin(), page_indices.end(), 0);
  std::ranges::shuffle(page_indices, std::mt19937_64(page_size));
  std::vector<weft::extent> pages;
  pages.reserve(page_indices.size());
  for (const std::size_t page_index : page_indices)
    pages.push_back({pages.size() * page_size, page_index * page_size, page_size});
  std::ranges::shuffle(pages, std::mt19937_64(page_size + 1));

  while (env.run.next_batch(1)) {
    if (transfer_direction == direction::put) {
      co_await self->server.async_put(asio::buffer(self->memory), self->ticket, pages);
    } else {
      co_await self->server.async_get(asio::buffer(self->memory), self->ticket, pages);
    }
  }
}

scenario make_extents_scenario(const std::string& name, direction transfer_direction) {
  const auto with_page_size = [transfer_direction](const char* title, std::size_t page_size) {
    return with_bulk_server(title, [=](environment env) { return transfer_pages(env, transfer_direction, page_size); });
  };
  std::vector<entry> entries{{with_page_size("contiguous", bulk_size)},
                             {with_page_size("65,536 of 1 KiB", kibibyte), at_most(2.5)},
                             {with_page_size("4,096 of 16 KiB", 16 * kibibyte), at_most(1.5)}};
  for (const auto version : {ucx::release::newest, ucx::release::system}) {
    if (transfer_direction != direction::put) break;
    entries.insert(entries.end(),
                   {{ucx::scattered_puts(version, kibibyte)}, {ucx::scattered_puts(version, 16 * kibibyte)}});
  }
  return {.name = "extents/" + name,
          .title = "a " + name + " of 64 MiB, contiguous and in shuffled pages",
          .reported_metric = mebibytes_per_second(),
          .entries = entries,
          .sizes = {bulk_size},
          .duration_factor = 3};
}

const registration scattered_puts(make_extents_scenario("put", direction::put));
const registration scattered_gets(make_extents_scenario("get", direction::get));

asio::awaitable<void> put_repeatedly(std::shared_ptr<bulk_client> self) {
  for (;;) co_await self->put();
}

asio::awaitable<void> round_trip(weft::channel& server) {
  std::array<std::byte, small_size> bytes{};
  co_await server.async_send(asio::buffer(bytes));
  co_await server.async_receive(asio::buffer(bytes));
}

asio::awaitable<void> round_trip_repeatedly(std::shared_ptr<bulk_client> self) {
  for (;;) co_await round_trip(self->server);
}

void report_median(environment env, const series& times) {
  env.run.result().operations = 1;
  env.run.result().seconds = median(times);
}

asio::awaitable<void> time_round_trips(environment env, bool with_bulk, steady_clock::duration gap) {
  const auto self = co_await bulk_client::connect(env);
  co_await self->put();
  if (with_bulk) env.spawn(put_repeatedly(self));
  series times;
  for (asio::steady_timer timer(env.context); env.run.next_batch(1);) {
    if (gap > gap.zero()) {
      timer.expires_after(gap);
      co_await timer.async_wait(asio::deferred);
    }
    const auto start = steady_clock::now();
    co_await round_trip(self->server);
    if (env.run.is_measuring()) times.push_back(seconds_since(start));
  }
  report_median(env, times);
}

asio::awaitable<void> time_bulk(environment env, bool with_messages) {
  const auto self = co_await bulk_client::connect(env);
  if (with_messages) env.spawn(round_trip_repeatedly(self));
  while (env.run.next_batch(1)) co_await self->put();
}

asio::awaitable<void> time_queued_put(environment env, bool until_all) {
  const auto self = co_await bulk_client::connect(env);
  series times;
  while (env.run.next_batch(1)) {
    const auto start = steady_clock::now();
    for (int count = 0; count < 16; ++count) self->put()(asio::detached);
    co_await self->put(4 * kibibyte);
    const double small_put_seconds = seconds_since(start);
    co_await self->server.async_fence();
    times.push_back(until_all ? seconds_since(start) : small_put_seconds);
  }
  report_median(env, times);
}

implementation make_variant(const std::string& name, asio::awaitable<void> (*client)(environment, bool), bool flag) {
  return with_bulk_server(name, [=](environment env) { return client(env, flag); });
}

scenario make_shared_channel_scenario(const std::string& name, const std::string& pace, steady_clock::duration gap) {
  const auto make_timed = [gap](const char* title, bool is_busy) {
    return with_bulk_server(title, [=](environment env) { return time_round_trips(env, is_busy, gap); });
  };
  return {.name = name,
          .title = "the median of 64-byte round trips, " + pace + ", on a channel that also puts 64 MiB repeatedly",
          .reported_metric = microseconds_per_operation(),
          .entries = {{make_timed("beside bulk", true)}, {make_timed("idle", false), at_most(10)}},
          .duration_factor = 3};
}

const registration back_to_back_round_trips(make_shared_channel_scenario("shares/round-trip", "one after another", {}));
const registration paced_round_trips(make_shared_channel_scenario("shares/round-trip-paced", "1 ms apart",
                                                                  std::chrono::milliseconds(1)));

const registration bulk_beside_round_trips({
    .name = "shares/bulk",
    .title = "puts of 64 MiB, on a channel that also makes round trips without a pause",
    .reported_metric = mebibytes_per_second(),
    .entries = {{make_variant("beside messages", time_bulk, true)},
                {make_variant("alone", time_bulk, false), at_least(0.9)}},
    .sizes = {bulk_size},
    .duration_factor = 3,
});

const registration small_behind_large({
    .name = "shares/small-put",
    .title = "a put of 4 KiB that is started behind sixteen of 64 MiB",
    .reported_metric = microseconds_per_operation(),
    .entries = {{make_variant("the small one", time_queued_put, false)},
                {make_variant("all of them", time_queued_put, true), at_most(0.05)}},
    .max_rounds = 3,
});

}  // namespace
}  // namespace bench
