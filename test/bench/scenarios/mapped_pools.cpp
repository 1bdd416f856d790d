// Large transfers on one host, from a `buffer_pool` that the peer maps into a `std::vector`.

#include "on_asio/implementations.hpp"
#include "on_asio/links.hpp"
#include "raw/ucx.hpp"

namespace bench::mapped_pools {
namespace {

namespace asio = boost::asio;
using on_asio::environment;
using channel_link = on_asio::connected_link<on_asio::channel_connections>;

/// A channel whose data is read from `source`, and written to the vector `data`.
struct pool_link : channel_link {
  static asio::awaitable<std::shared_ptr<pool_link>> open(environment env, side local_side) {
    const auto link = co_await channel_link::open(env, local_side);
    weft::lease block = weft::buffer_pool(*env.fabric, 1, env.run.size(), weft::remote_access::read).try_acquire();
    asio::buffer_copy(block.buffer(), asio::buffer(link->data));
    co_return std::make_shared<pool_link>(std::move(*link), std::move(block));
  }

  weft::lease source;
};

enum class transfer_kind { message, put, get };

asio::awaitable<void> run_server(environment env, transfer_kind kind) {
  const auto client = co_await pool_link::open(env, side::accepting);
  if (kind == transfer_kind::message) {
    const auto send = [](pool_link& link) { return link.socket.async_send(link.source.buffer()); };
    co_return co_await on_asio::run_pipeline(env, client, send, false);
  }
  const weft::grant grant = kind == transfer_kind::put
                                ? client->socket.expose(asio::buffer(client->data), weft::remote_access::write)
                                : client->socket.expose(client->source.buffer(), weft::remote_access::read);
  env.run.send_text(grant.ticket().to_string());
  co_await client->receive();  // No message arrives: the pending receive drives the remote accesses.
}

asio::awaitable<void> run_client(environment env, transfer_kind kind) {
  const auto server = co_await pool_link::open(env, side::connecting);
  const auto run = [&](auto start) { return on_asio::run_pipeline(env, server, start, true); };
  if (kind == transfer_kind::message) co_return co_await run([](pool_link& link) { return link.receive(); });
  const auto ticket = weft::ticket::parse(env.run.receive_text());
  if (kind == transfer_kind::get) co_return co_await run([ticket](pool_link& link) { return link.get(ticket); });
  co_await run([ticket](pool_link& link) { return link.socket.async_put(link.source.buffer(), ticket, 0); });
}

scenario make_pool_scenario(const std::string& name, const std::string& work, transfer_kind kind,
                            implementation (*peer)(ucx::release, ucx::transport)) {
  const auto make_weft = [kind](const char* label, bool is_pipelined) {
    return on_asio::make_implementation(
        {.transport_type = on_asio::transport::channel,
         .name = label,
         .use_shared_memory = true,
         .pipelined = is_pipelined},
        [kind](environment env) { return run_server(env, kind); },
        [kind](environment env) { return run_client(env, kind); });
  };
  return {.name = "local/pool-" + name,
          .title = "1 MiB " + work + " from a pool into a std::vector, 4 outstanding",
          .reported_metric = mebibytes_per_second(),
          .entries = {{make_weft("weft", true)},
                      {peer(ucx::release::newest, ucx::transport::shared_memory), at_least(2)},
                      {make_weft("weft, each awaited", false)}},
          .sizes = {mebibyte}};
}

const registration messages(make_pool_scenario("messages", "messages", transfer_kind::message, ucx::messages));
const registration puts(make_pool_scenario("put", "remote writes", transfer_kind::put, ucx::puts));
const registration gets(make_pool_scenario("get", "remote reads", transfer_kind::get, ucx::gets));

}  // namespace
}  // namespace bench::mapped_pools
