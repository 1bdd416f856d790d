#pragma once

#include <functional>
#include <optional>
#include <tuple>

#include "channel/protocol/hello.hpp"
#include "channel/protocol/packed_access.hpp"
#include "channel/protocol/session.hpp"
#include "transport/msg/msg_rail.hpp"
#include "transport/overflow_rail.hpp"
#include "transport/rdm_rail/rdm_rail.hpp"
#include "transport/shm/shm_rail.hpp"
#include "transport/tls_rail.hpp"

namespace weft::detail {

/// Closes a rail immediately, and defers its destruction until the call stack has unwound.
struct rail_deleter {
  void operator()(rail* closed_rail) const noexcept {
    closed_rail->close();
    owner_engine->destroy_later(std::unique_ptr<rail>(closed_rail));
  }

  engine* owner_engine = nullptr;
};

/// The result of a main rail's TLS handshake.
struct rail_security {
  [[nodiscard]] std::string get_peer_identity() const { return records ? records->get_peer_identity() : std::string(); }

  std::shared_ptr<tls::session> records;  ///< Null without credentials.
  bool is_encrypted = false;
};

/// A rail whose handshake has succeeded.
struct connected_rail {
  protocol::rail_id id;
  std::unique_ptr<rail, rail_deleter> transport;
  std::uint8_t peer_receive_count = 0;
  // For a main rail on shared memory: the rail, and the registrar of the connection that it replaced.
  shm::shm_rail* shm_link = nullptr;
  registrar* network_memory = nullptr;
  rdm::rdm_rail* rdm_link = nullptr;  ///< The rail, if it is a main rail on a connectionless provider.
  rail_security security{};
};

/// Whether the connection of a TLS handshake outlives it, as the overflow connection of the rail on `rail_connection`.
inline bool needs_overflow_connection(const rail_security& security, const msg_ep_ptr& rail_connection) noexcept {
  return security.is_encrypted && rail_connection && rail_connection->get_traits().needs_posted_receives;
}

/// Replaces the transport of `new_rail` with `wrapper`, which has taken ownership of it.
inline void wrap_transport(connected_rail& new_rail, std::unique_ptr<rail> wrapper) noexcept {
  std::ignore = new_rail.transport.release();
  new_rail.transport.reset(wrapper.release());
}

/// Applies `security` to a main rail that has not started. Shared memory is never encrypted.
inline void secure_rail(connected_rail& new_rail, rail_security security, owned<msg_rail> overflow_connection,
                        tls::session::side local_side) {
  if (!security.records) return;
  new_rail.security = {security.records, security.is_encrypted && !new_rail.shm_link};
  new_rail.network_memory = nullptr;  // No raw peer can connect.
  if (!new_rail.security.is_encrypted) return;
  if (new_rail.rdm_link) new_rail.rdm_link->refuse_accesses();
  if (new_rail.transport->get_capabilities().initial_receives > 0) {
    auto& nic_rail = static_cast<msg_rail&>(*new_rail.transport);
    wrap_transport(new_rail, std::make_unique<overflow_rail>(
                                 nic_rail.get_engine(), nic_rail, msg_rail::get_packet_size(nic_rail.get_traits()),
                                 std::move(overflow_connection), local_side == tls::session::side::client));
  }
  wrap_transport(new_rail, std::make_unique<tls_rail>(*new_rail.transport, std::move(security.records)));
}

/// The zone of a link-local address has a meaning only on its own host.
inline std::string remove_zone(const std::string& host) { return host.substr(0, host.find('%')); }

/// The one-time secrets in the hellos of a bulk rail. Without credentials, the server's is zero.
struct bulk_secrets {
  std::uint64_t client = 0;
  std::uint64_t server = 0;
};

/// Receives a rail, or nullopt and the error text.
using rail_callback = std::function<void(std::optional<connected_rail>, const std::string& error_text)>;

/// Derives a channel's parameters from its first rail and the hellos.
inline protocol::negotiated_parameters negotiate_for_rail(const connected_rail& first_rail,
                                                          const protocol::hello& local_hello,
                                                          const protocol::hello& peer, std::size_t packet_size,
                                                          protocol::duration linger) {
  const bool is_client = local_hello.type != protocol::hello::hello_type::accepted;
  const bool is_multi_rail =
      !first_rail.shm_link && (is_client ? local_hello : peer).type != protocol::hello::hello_type::single_rail;
  if (first_rail.shm_link) packet_size = shm::shm_rail::packet_size;
  if (first_rail.rdm_link) packet_size = rdm::rail_packet_size;
  if (first_rail.security.is_encrypted) packet_size = tls_rail::get_packet_size(packet_size);
  auto parameters = protocol::negotiate(local_hello, peer, packet_size, is_multi_rail, linger);
  parameters.is_client = is_client;
  parameters.is_encrypted = first_rail.security.is_encrypted;
  return parameters;
}

/// Returns the hello for a main rail on a provider with `traits`. That limits the packet size, unless the hello is an
/// acceptance, which has the negotiated size.
inline protocol::hello adapt_hello(protocol::hello local_hello, const ofi::traits& traits) {
  if (local_hello.upgrade == protocol::hello::transport_upgrade::rdm) return local_hello;
  if (local_hello.type != protocol::hello::hello_type::accepted)
    local_hello.packet_size = std::min(local_hello.packet_size, msg_rail::get_packet_size(traits));
  local_hello.receive_count = msg_rail::get_initial_receive_count(traits);
  return local_hello;
}

/// Returns a factory of MSG rails that send `base_hello`.
inline msg_ep::factory make_msg_rail_factory(engine& io_engine, const protocol::hello& base_hello) {
  return [&io_engine, base_hello](const ofi::provider& provider, const fi_info& entry) {
    if (is_bulk(base_hello.rail)) {
      return make_owned<msg_rail>(io_engine, provider, entry, base_hello.encode(),
                                  protocol::packed_access::max_packet_size, msg_rail::rail_kind::bulk);
    }
    const protocol::hello local_hello = adapt_hello(base_hello, provider.get_traits());
    if (local_hello.upgrade == protocol::hello::transport_upgrade::rdm) {
      return make_owned<msg_rail>(io_engine, provider, entry, local_hello.encode(), rdm::control_message::max_size,
                                  msg_rail::rail_kind::bootstrap);
    }
    return make_owned<msg_rail>(io_engine, provider, entry, local_hello.encode(), local_hello.packet_size);
  };
}

/// `endpoint` must be a `msg_rail`.
inline connected_rail as_rail(protocol::rail_id id, msg_ep_ptr endpoint, const protocol::hello& peer) noexcept {
  engine& io_engine = endpoint->get_engine();
  return {id, {static_cast<msg_rail*>(endpoint.release()), rail_deleter{&io_engine}}, peer.receive_count};
}

}  // namespace weft::detail
