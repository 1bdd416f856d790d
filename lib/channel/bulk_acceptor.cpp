#include "channel/bulk_acceptor.hpp"

#include <unordered_map>

#include "transport/msg/background_accept.hpp"
#include "transport/msg/passive_endpoint.hpp"

namespace weft::detail {

struct bulk_acceptor::registry {
  explicit registry(engine& /*owner*/) noexcept {}

  [[nodiscard]] bulk_acceptor* find_acceptor(std::uint64_t channel) const noexcept {
    const auto found = acceptors.find(channel);
    return found == acceptors.end() ? nullptr : found->second;
  }

  /// A request that no channel expects is rejected when it is destroyed.
  void route_request(request& incoming) const {
    try {
      const auto client = protocol::hello::decode(incoming.private_data);
      if (bulk_acceptor* acceptor = find_acceptor(client.channel)) acceptor->accept_rail(incoming, client);
    } catch (const failure&) {
      incoming.reject({});
    }
  }

  std::unordered_map<std::uint64_t, bulk_acceptor*> acceptors;                      // By the server's channel id.
  std::map<std::pair<std::string, std::string>, std::weak_ptr<shared_port>> ports;  // By provider and host.
};

class bulk_acceptor::shared_port final : private passive_endpoint::owner {
 public:
  shared_port(engine& io_engine, std::shared_ptr<const ofi::provider> provider,
              const ofi::socket_address& local_address)
      : engine_(io_engine), endpoint_(io_engine, std::move(provider), local_address.with_port(0), *this) {}

  [[nodiscard]] std::uint16_t get_number() const noexcept { return endpoint_.get_address().port(); }

 private:
  void on_request(std::shared_ptr<request> incoming) override {
    engine_.run_throttled(
        [&channels = engine_.use_service<registry>(), incoming] { channels.route_request(*incoming); });
  }
  // The client's dial then fails or times out.
  void on_request_failed(status /*cause*/) override {}
  void on_silent_clients(std::size_t /*count*/, const std::string& /*text*/) override {}
  void on_lost(passive_endpoint& /*lost*/) override {}

  engine& engine_;
  passive_endpoint endpoint_;
};

bulk_acceptor::bulk_acceptor(engine& io_engine, protocol::hello local_hello, authorizer authorize, rail_handler on_rail)
    : engine_(io_engine),
      registry_(io_engine.use_service<registry>()),
      hello_(std::move(local_hello)),
      authorize_(std::move(authorize)),
      on_rail_(std::move(on_rail)),
      deadline_(io_engine, [this] { release_ports(); }) {
  registry_.acceptors.emplace(hello_.channel, this);
}

std::uint16_t bulk_acceptor::listen_for_rail(std::size_t path, const connection_info& main_rail_info) {
  std::weak_ptr<shared_port>& cached = registry_.ports[{main_rail_info.provider, main_rail_info.local.host}];
  std::shared_ptr<shared_port> port = cached.lock();
  if (!port) {
    const auto& providers = engine_.get_connected_providers();
    const auto provider = std::ranges::find(providers, main_rail_info.provider, &ofi::provider::get_name);
    const auto local_address = ofi::socket_address::from_numeric(main_rail_info.local);
    if (provider == providers.end() || !local_address)
      throw failure(status::address_not_available, "cannot listen on " + main_rail_info.local.to_string());
    port = std::make_shared<shared_port>(engine_, *provider, *local_address);
    // The closed listener's port must stay free. The first endpoint holds it while the second one binds.
    if (port->get_number() == local_address->port())
      port = std::make_shared<shared_port>(engine_, *provider, *local_address);
    cached = port;
  }
  deadline_.expire_after(handshake_timeout);
  engine_.destroy_later(std::exchange(ports_[path], port));
  return port->get_number();
}

void bulk_acceptor::accept_rail(request& incoming, const protocol::hello& client) {
  const auto invitation = ports_.find(get_path_index(client.rail));
  if (client.type != protocol::hello::hello_type::join || !is_bulk(client.rail) || invitation == ports_.end()) return;
  const auto secret = authorize_(client, incoming.remote);
  if (!secret) return;
  protocol::hello reply = hello_;
  reply.secret = *secret;
  reply.rail = client.rail;
  accept_in_background(engine_, incoming, make_msg_rail_factory(engine_, reply),
                       [&channels = registry_, client](msg_ep_ptr endpoint, status /*cause*/) {
                         const bulk_acceptor* acceptor = endpoint ? channels.find_acceptor(client.channel) : nullptr;
                         if (acceptor) acceptor->on_rail_(as_rail(client.rail, std::move(endpoint), client));
                       });
  engine_.destroy_later(std::move(ports_.extract(invitation).mapped()));
}

// Deferred, because a poll of the event queues may be in progress.
void bulk_acceptor::release_ports() noexcept {
  for (auto& [path, port] : std::exchange(ports_, {})) engine_.destroy_later(std::move(port));
}

void bulk_acceptor::close() noexcept {
  registry_.acceptors.erase(hello_.channel);
  deadline_.cancel();
  release_ports();
}

}  // namespace weft::detail
