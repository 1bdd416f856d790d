// The server side of the rail handshake.

#include "channel/channel_admission.hpp"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <set>
#include <unordered_map>

#include "base/random.hpp"
#include "channel/rdm_upgrade.hpp"
#include "channel/shm_upgrade.hpp"
#include "channel/tls_acceptor.hpp"
#include "channel/tls_link.hpp"
#include "transport/msg/listener.hpp"

namespace weft::detail {
namespace {

using protocol::hello;

/// The listener's record of a channel, created by its first request. Other fabrics access only `owner_engine`.
struct channel_slot {
  hello first_hello;
  std::weak_ptr<engine> owner_engine;
  std::uint64_t server_channel_id = generate_secret();
  std::uint16_t packet_size = 0;
  bool is_encrypted = false;
  std::optional<std::weak_ptr<connection>> channel{};
};

/// A weak index of channel slots. Expired entries are removed periodically.
template <class Key>
class slot_index {
 public:
  void add(const Key& key, const std::shared_ptr<channel_slot>& slot) {
    if (slots_.size() >= next_sweep_) {
      std::erase_if(slots_, [](const auto& element) { return element.second.expired(); });
      next_sweep_ = slots_.size() + slots_.size() / 8 + 64;
    }
    slots_.insert_or_assign(key, slot);
  }

  [[nodiscard]] std::shared_ptr<channel_slot> find(const Key& key) const {
    const auto found = slots_.find(key);
    return found == slots_.end() ? nullptr : found->second.lock();
  }

  /// Includes expired entries that have not been removed yet.
  [[nodiscard]] std::size_t size() const noexcept { return slots_.size(); }

 private:
  std::unordered_map<Key, std::weak_ptr<channel_slot>> slots_;
  std::size_t next_sweep_ = 0;
};

/// Advertises one address of each other interface that a wildcard listener serves.
void advertise_ports(const engine& io_engine, connection& channel) {
  const auto connected_address = ofi::socket_address::from_numeric(channel.get_info().local);
  if (!connected_address) return;
  std::set<std::string> seen_interfaces{ofi::find_interface(*connected_address)};
  for (const auto& port : ofi::get_local_addresses()) {
    const std::string host = port.address.host();
    const bool is_link_local = host.contains('%');
    if (port.address.is_ipv6() != connected_address->is_ipv6() || port.address.is_loopback() || is_link_local) continue;
    if (!io_engine.get_allowed_ports().allows(port) || !seen_interfaces.insert(port.name).second) continue;
    channel.get_session().advertise_address(host);
  }
}

class channel_admission final : public accept_policy, public std::enable_shared_from_this<channel_admission> {
 public:
  channel_admission(const engine& io_engine, framing kind, const channel_options& options, bool is_wildcard,
                    connection_factory factory = nullptr)
      : options_(options),
        hello_(hello::from_options(kind, options)),
        is_wildcard_(is_wildcard),
        credentials_kind_(get_credentials_kind(io_engine)),
        factory_(std::move(factory)) {
    hello_.type = hello::hello_type::accepted;
    if (io_engine.get_credentials()) tls_acceptor_ = std::make_shared<tls_acceptor>(hello_);
  }

  [[nodiscard]] bool is_eager() const noexcept override { return true; }
  [[nodiscard]] bool supports_migration() const noexcept override { return true; }

  [[nodiscard]] bool is_auxiliary(const request& incoming) const override {
    try {
      const hello client = hello::decode(incoming.private_data);
      return is_bulk(client.rail) || client.upgrade == hello::transport_upgrade::tls_token;
    } catch (const failure&) {
      return false;
    }
  }

  // `select_engine` has found the handshake or the channel of an auxiliary request.
  std::optional<handshake_priority> classify_request(engine& io_engine, request& incoming) const override {
    return is_auxiliary(incoming) ? handshake_priority::high : tls_acceptor_->classify_request(io_engine, incoming);
  }

  void on_closed() noexcept override { is_open_ = false; }

  std::shared_ptr<engine> select_engine(request& incoming,
                                        const std::function<std::shared_ptr<engine>()>& select_next_engine) override {
    const hello client = decode_request(incoming, incoming.private_data);
    check_credentials_kind(incoming, client);
    if (client.upgrade == hello::transport_upgrade::tls_token) {
      if (auto io_engine = tls_acceptor_->find_engine(client)) return io_engine;
      reject_as_unknown(incoming);
    }
    if (client.type == hello::hello_type::single_rail) return select_next_engine();

    const auto slot = find_slot(client);
    if (!slot && client.type != hello::hello_type::join) {
      if (tls_acceptor_) return route_unauthenticated(client.channel, select_next_engine);
      auto io_engine = select_next_engine();
      find_or_add_slot(client, *io_engine);
      return io_engine;
    }
    if (auto io_engine = slot ? slot->owner_engine.lock() : nullptr) return io_engine;
    reject_as_unknown(incoming);
  }

  void run_handshake(engine& io_engine, request& incoming, callback on_complete) const override {
    const hello client = hello::decode(incoming.private_data);
    if (!tls_acceptor_ || is_bulk(client.rail)) {
      clear_rail_request clear_request(io_engine, incoming);
      return admit_rail(io_engine, clear_request, client, on_complete);
    }
    if (client.upgrade == hello::transport_upgrade::tls_token) {
      if (!tls_acceptor_->accept_token(io_engine, incoming, client)) reject_as_unknown(incoming);
      return on_complete(nullptr, {});
    }
    tls_acceptor_->start_handshake(
        io_engine, incoming,
        [self = shared_from_this(), &io_engine, on_complete](rail_request& authenticated, std::string_view encoded) {
          const hello request_hello = self->decode_request(authenticated, encoded);
          if (is_bulk(request_hello.rail)) self->reject_as_unknown(authenticated);
          self->admit_rail(io_engine, authenticated, request_hello, on_complete);
        },
        [on_complete](const std::string& error_text) { on_complete(nullptr, error_text); });
  }

 private:
  struct entry {
    std::shared_ptr<channel_slot> slot;
    clock::time_point created_at;
  };

  struct route {
    std::uint64_t channel = 0;
    std::weak_ptr<engine> owner_engine;
  };

  // Sends the first rails of a channel to one fabric, before any has created its slot. If a colliding id replaces the
  // route, a rail may be rejected, and then joins the channel with its next attempt.
  std::shared_ptr<engine> route_unauthenticated(std::uint64_t channel,
                                                const std::function<std::shared_ptr<engine>()>& select_next_engine) {
    constexpr std::uint64_t max_routes = 4096;
    route& known = routes_[channel % max_routes];
    if (auto io_engine = known.channel == channel ? known.owner_engine.lock() : nullptr) return io_engine;
    auto io_engine = select_next_engine();
    known = {channel, io_engine};
    return io_engine;
  }

  void admit_rail(engine& io_engine, rail_request& incoming, const hello& client, const callback& on_complete) const {
    const auto slot = client.type == hello::hello_type::single_rail
                          ? std::make_shared<channel_slot>(client, io_engine.get_shared())
                      : client.type == hello::hello_type::join ? find_slot(client)
                                                               : find_or_add_slot(client, io_engine);
    const rail_security security = incoming.get_security();
    const auto secret = slot ? authorize_rail(io_engine, *slot, client, incoming) : std::nullopt;
    if (!secret) reject_as_unknown(incoming);
    if (slot->packet_size == 0) {
      slot->packet_size = std::min(client.packet_size, msg_rail::get_packet_size(incoming.get_traits()));
      slot->is_encrypted = security.is_encrypted;
    }
    if (!is_bulk(client.rail) && security.is_encrypted != slot->is_encrypted) {
      reject_request(incoming, hello::hello_type::unknown_channel,
                     {status::access_denied,
                      "only one of the rail and its channel is encrypted; if a relay or a NAT is on "
                      "the rail's path, set encrypt_data"});
    }
    hello reply = hello_;
    reply.channel = slot->server_channel_id;
    reply.secret = *secret;
    reply.rail = client.rail;
    reply.packet_size = slot->packet_size;
    add_rdm_requirement(io_engine, reply);
    const bool is_rdm = reply.upgrade == hello::transport_upgrade::rdm;
    if (is_rdm != (client.upgrade == hello::transport_upgrade::rdm) || client.rdm_provider != reply.rdm_provider ||
        (is_rdm && is_bulk(client.rail))) {
      reply.type = hello::hello_type::provider_mismatch;
      incoming.reject(reply.encode());
      throw failure(status::connection_refused,
                    "the two sides must name the same provider, and the client has " + client.describe_provider());
    }

    if (client.upgrade != hello::transport_upgrade::none && client.type != hello::hello_type::join &&
        is_address_in_use(incoming.get_remote_address())) {
      reply.type = hello::hello_type::address_in_use;
      incoming.reject(reply.encode());
      return on_complete(nullptr, {});
    }
    std::shared_ptr<shm_upgrade_offer> offer;
    try {
      offer = shm_upgrade_offer::try_create(io_engine, incoming.get_remote_address(), client, security, reply);
    } catch (const failure&) {
      incoming.reject(reply.encode());
      throw;
    }

    auto on_rail = [self = shared_from_this(), &io_engine, slot, security, on_complete,
                    overflow_slot = incoming.get_overflow_slot()](std::optional<connected_rail> new_rail,
                                                                  const std::string& error_text) {
      std::shared_ptr<connection_core> channel;
      owned<msg_rail> overflow_connection = overflow_slot ? std::move(*overflow_slot) : nullptr;
      try {
        if (new_rail) secure_rail(*new_rail, security, std::move(overflow_connection), tls::session::side::server);
        if (new_rail) channel = self->attach_rail(io_engine, slot, std::move(*new_rail));
      } catch (const std::bad_alloc&) {
        return on_complete(nullptr, "no memory is available for the channel");
      }
      on_complete(std::move(channel), error_text);
    };
    auto on_accepted = [client, is_rdm, offer, on_rail](msg_ep_ptr endpoint, status cause) {
      if (!endpoint) return on_rail(std::nullopt, describe(cause));
      if (is_rdm) return accept_rdm_rail(client.rail, std::move(endpoint), on_rail);
      if (offer) return offer->await_response(std::move(endpoint), on_rail);
      on_rail(as_rail(client.rail, std::move(endpoint), client), {});
    };
    incoming.accept(reply, std::move(on_accepted));
  }

  // Returns the secret for the acceptance, or nullopt if the rail may not be part of the channel of `slot`.
  static std::optional<std::uint64_t> authorize_rail(const engine& io_engine, const channel_slot& slot,
                                                     const hello& client, const rail_request& incoming) {
    // The hello inside TLS may name another channel than the one that selected the fabric.
    if (slot.owner_engine.lock().get() != &io_engine || has_ended(slot)) return std::nullopt;
    const auto channel = slot.channel ? slot.channel->lock() : nullptr;
    if (is_bulk(client.rail)) return channel->authorize_bulk_rail(client, incoming.get_remote_address());
    if (slot.first_hello.secret != client.secret ||
        (channel && incoming.get_security().get_peer_identity() != channel->get_info().peer_identity))
      return std::nullopt;
    return 0;
  }

  // `incoming` is a `request` or a `rail_request`.
  [[noreturn]] void reject_request(auto& incoming, hello::hello_type response_type, const failure& cause) const {
    hello reply = hello_;
    reply.type = response_type;
    if (response_type == hello::hello_type::credentials_mismatch) reply.upgrade = credentials_kind_;
    incoming.reject(reply.encode());
    throw cause;
  }

  // The same for a wrong secret as for an unknown id, so that the client cannot distinguish them.
  [[noreturn]] void reject_as_unknown(auto& incoming) const {
    reject_request(
        incoming, hello::hello_type::unknown_channel,
        {status::access_denied, "the rail has an unknown channel id, or the wrong secret for its source address"});
  }

  hello decode_request(auto& incoming, std::string_view encoded) const {
    hello client;
    try {
      client = hello::decode(encoded);
      if (client.type > hello::hello_type::join || client.rail == protocol::rail_id::none ||
          (is_bulk(client.rail) && client.type != hello::hello_type::join)) {
        protocol::throw_malformed("a hello with type {} and rail id {} is not a request",
                                  std::to_underlying(client.type), std::to_underlying(client.rail));
      }
    } catch (const failure& cause) {
      reject_request(incoming, hello::hello_type::wrong_version, cause);
    }
    if (client.kind == hello_.kind) return client;
    reject_request(incoming, hello::hello_type::wrong_framing,
                   {status::connection_refused, "a channel and a stream cannot be connected to each other"});
  }

  // A bulk rail and a token prove an earlier handshake instead.
  void check_credentials_kind(request& incoming, const hello& client) const {
    using enum hello::transport_upgrade;
    const bool uses_tls = client.upgrade == tls_key || client.upgrade == tls_certificate || client.upgrade == tls_token;
    if (tls_acceptor_ && !is_bulk(client.rail) ? client.upgrade == credentials_kind_ || client.upgrade == tls_token
                                               : !uses_tls)
      return;
    reject_request(incoming, hello::hello_type::credentials_mismatch,
                   {status::authentication_failed,
                    format_text("the client has {}, and the listener has {}", client.describe_credentials(),
                                hello{.upgrade = credentials_kind_}.describe_credentials())});
  }

  std::shared_ptr<channel_slot> find_slot(const hello& client) const {
    const std::lock_guard lock(mutex_);
    if (is_bulk(client.rail)) return bulk_slots_.find(client.channel);
    const auto found = channels_.find(client.channel);
    return found == channels_.end() ? nullptr : found->second.slot;
  }

  std::shared_ptr<channel_slot> find_or_add_slot(const hello& client, engine& io_engine) const {
    const std::lock_guard lock(mutex_);
    if (const auto found = channels_.find(client.channel); found != channels_.end()) return found->second.slot;
    remove_ended_channels();
    auto slot = std::make_shared<channel_slot>(client, io_engine.get_shared());
    channels_.emplace(client.channel, entry{slot, clock::now()});
    return slot;
  }

  bool register_for_bulk_rails(const std::shared_ptr<channel_slot>& slot) const {
    const std::lock_guard lock(mutex_);
    bulk_slots_.add(slot->server_channel_id, slot);
    return is_open_;
  }

  // A channel that upgrades to shared memory closes its connection, so the kernel may reuse its source address, by
  // which applications identify clients. Above `max_tracked_addresses`, finding a free port would take too many
  // attempts.
  bool is_address_in_use(const location& client) const {
    constexpr std::size_t max_tracked_addresses = 12'000;
    const std::lock_guard lock(mutex_);
    return upgraded_slots_.size() < max_tracked_addresses && upgraded_slots_.find(client.to_string());
  }

  // Runs whenever `channels_` has doubled. A slot in use is also referenced by a handshake or a connection.
  void remove_ended_channels() const {
    if (channels_.size() < next_sweep_) return;
    const auto expiry_time = clock::now() - handshake_timeout;
    std::erase_if(channels_, [&](const auto& element) {
      return element.second.slot.use_count() == 1 && element.second.created_at < expiry_time;
    });
    next_sweep_ = 2 * channels_.size() + 64;
  }

  static bool has_ended(const channel_slot& slot) {
    const auto channel = slot.channel ? slot.channel->lock() : nullptr;
    return slot.channel && (!channel || channel->get_session().has_ended());
  }

  /// Returns the new channel if `new_rail` is its first rail, otherwise null.
  std::shared_ptr<connection_core> attach_rail(engine& io_engine, const std::shared_ptr<channel_slot>& slot,
                                               connected_rail new_rail) const {
    if (slot->channel) {
      if (const auto channel = slot->channel->lock()) channel->attach(std::move(new_rail));
      return nullptr;
    }
    const auto parameters =
        negotiate_for_rail(new_rail, hello_, slot->first_hello, slot->packet_size, connection::get_linger(options_));
    const auto channel =
        factory_ ? factory_(io_engine, parameters) : std::make_shared<connection>(io_engine, parameters);
    slot->channel = channel;
    if (new_rail.shm_link) {
      const std::lock_guard lock(mutex_);
      upgraded_slots_.add(new_rail.transport->get_connection_info().remote.to_string(), slot);
    }
    hello bulk_acceptance = hello_;
    bulk_acceptance.channel = slot->server_channel_id;
    bulk_acceptance.secret = slot->first_hello.secret;
    channel->set_bulk_admission(
        [weak_self = weak_from_this(), slot] {
          const auto self = weak_self.lock();
          return self && self->register_for_bulk_rails(slot);
        },
        std::move(bulk_acceptance));
    channel->attach(std::move(new_rail));
    if (slot->first_hello.type == hello::hello_type::discover_rails && parameters.is_multi_rail && is_wildcard_)
      advertise_ports(io_engine, *channel);
    if (factory_) return nullptr;
    return make_accepted_channel(io_engine, hello_.kind, options_, channel);
  }

  channel_options options_;
  hello hello_;
  bool is_wildcard_;
  hello::transport_upgrade credentials_kind_;
  std::shared_ptr<tls_acceptor> tls_acceptor_;  // Null without credentials.
  connection_factory factory_;
  std::unordered_map<std::uint64_t, route> routes_;  // Only the listener's fabric uses it.

  mutable std::mutex mutex_;  // Rails are routed on the listener's fabric, but admitted on the channel's fabric.
  mutable std::unordered_map<std::uint64_t, entry> channels_;
  mutable std::size_t next_sweep_ = 0;
  // Channels whose clients have been invited to dial a bulk rail, by server channel id.
  mutable slot_index<std::uint64_t> bulk_slots_;
  mutable slot_index<std::string> upgraded_slots_;  // Channels on shared memory, by client address.

  std::atomic<bool> is_open_ = true;
};

}  // namespace

std::shared_ptr<listener_core> make_channel_listener_core(const std::shared_ptr<fabric_core>& fabric,
                                                          const location& listen_address, framing kind,
                                                          const channel_options& options) {
  const auto numeric = ofi::socket_address::from_numeric(listen_address);
  auto policy =
      std::make_shared<channel_admission>(*engine::from(fabric), kind, options, numeric && numeric->is_wildcard());
  return std::make_shared<listener>(engine::from(fabric), listen_address, std::move(policy));
}

std::shared_ptr<listener_core> listen_for_connections(const std::shared_ptr<engine>& io_engine,
                                                      const location& listen_address, const channel_options& options,
                                                      connection_factory factory) {
  const auto numeric = ofi::socket_address::from_numeric(listen_address);
  auto policy = std::make_shared<channel_admission>(*io_engine, framing::messages, options,
                                                    numeric && numeric->is_wildcard(), std::move(factory));
  return std::make_shared<listener>(io_engine, listen_address, std::move(policy));
}

}  // namespace weft::detail
