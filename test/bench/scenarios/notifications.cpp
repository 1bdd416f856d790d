// Two ways to tell a grant's owner that a put has arrived.

#include "on_asio/links.hpp"

namespace bench::notifications {
namespace {

namespace asio = boost::asio;
using on_asio::environment;
using channel_link = on_asio::connected_link<on_asio::channel_connections>;

enum class signal_kind { notification, message, none };

asio::awaitable<void> receive_signals(environment env, signal_kind kind) {
  const auto client = co_await channel_link::open(env, side::accepting);
  weft::grant grant = client->socket.expose(asio::buffer(client->data), weft::remote_access::write);
  env.run.send_text(grant.ticket().to_string());
  for (std::uint64_t value = 0;;) {
    if (kind == signal_kind::notification) {
      value = co_await grant.async_wait_notification();
    } else {
      co_await client->socket.async_receive(asio::buffer(&value, sizeof value));
    }
  }
}

asio::awaitable<void> put_and_signal(environment env, signal_kind kind) {
  const auto server = co_await channel_link::open(env, side::connecting);
  const weft::ticket ticket = weft::ticket::parse(env.run.receive_text());
  const std::size_t batch_size = get_batch_size(env.run.size());
  while (env.run.next_batch(batch_size)) {
    for (std::uint64_t value = 0; value < batch_size; ++value) {
      if (kind == signal_kind::notification) {
        co_await server->socket.async_put(asio::buffer(server->data), ticket, 0, weft::put_notification{value});
      } else {
        co_await server->put(ticket);
      }
      if (kind == signal_kind::message) co_await server->socket.async_send(asio::buffer(&value, sizeof value));
    }
  }
}

scenario make_notification_scenario(const std::string& name, bool use_shared_memory) {
  const auto make_row = [use_shared_memory](const char* label, signal_kind kind) {
    return on_asio::make_implementation(
        {.transport_type = on_asio::transport::channel, .name = label, .use_shared_memory = use_shared_memory},
        [kind](environment env) { return receive_signals(env, kind); },
        [kind](environment env) { return put_and_signal(env, kind); });
  };
  return {.name = name,
          .title = "puts of 4 KiB, each awaited and reported to the owner",
          .reported_metric = thousands_per_second(),
          .entries = {{make_row("with a notification", signal_kind::notification)},
                      {make_row("then a send", signal_kind::message)},
                      {make_row("not reported", signal_kind::none)}},
          .sizes = {4 * kibibyte}};
}

const registration on_one_host(make_notification_scenario("notification/local", true));
const registration on_provider(make_notification_scenario("notification/network", false));

}  // namespace
}  // namespace bench::notifications
