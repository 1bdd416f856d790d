#include "on_asio/implementations.hpp"
#include "on_asio/links.hpp"

namespace bench::on_asio {
namespace {

template <class Link>
asio::awaitable<void> expose_memory(environment env) {
  const auto client = co_await Link::open(env, side::accepting);
  const weft::grant grant = client->socket.expose(asio::buffer(client->data), weft::remote_access::read_write);
  env.run.send_text(grant.ticket().to_string());
  co_await client->receive();  // No message arrives: the pending receive drives the remote accesses.
}

template <class Link, class Access>
asio::awaitable<void> access_memory(environment env, Access access) {
  const auto server = co_await Link::open(env, side::connecting);
  server->region.emplace(*env.fabric, asio::buffer(server->data));
  const auto start = [access, ticket = weft::ticket::parse(env.run.receive_text())](Link& link) {
    return access(link, ticket);
  };
  co_await run_pipeline(env, server, start, true);
}

implementation make_access_implementation(const configuration& config, auto access) {
  const auto make_for_link = [&]<class Link> {
    return make_implementation(config, expose_memory<Link>,
                               [=](environment env) { return access_memory<Link>(env, access); });
  };
  if (config.transport_type == transport::msg_endpoint)
    return make_for_link.template operator()<connected_link<msg_connections>>();
  if (config.transport_type == transport::channel)
    return make_for_link.template operator()<connected_link<channel_connections>>();
  return make_for_link.template operator()<rdm_link>();
}

}  // namespace

implementation puts(const configuration& config) {
  return make_access_implementation(config, [](auto& link, const weft::ticket& ticket) { return link.put(ticket); });
}

implementation gets(const configuration& config) {
  return make_access_implementation(config, [](auto& link, const weft::ticket& ticket) { return link.get(ticket); });
}

}  // namespace bench::on_asio
