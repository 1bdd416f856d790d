// Where an endpoint with introductions listens, and which address identifies each peer.

#include "base/text.hpp"
#include "channel/channel_admission.hpp"
#include "tagged/introduced_endpoint.hpp"
#include "transport/rdm/rdm_ep.hpp"

namespace weft::detail::tagged {

void introduced_endpoint::open(const std::optional<location>& address) {
  const bool is_named = address && address->is_provider_name();
  if (is_named) check_name(*address);
  is_address_fixed_ = address.has_value();
  listen(address && !is_named ? *address : select_default_address(is_named || engine_->requires_shared_memory()));
  try {
    const engine::guard lock(*engine_);
    engine_->register_closable(*this);
    if (!is_named) return;
    name_socket_.emplace(*engine_, *address, listen_address_);
    info_.local = *address;
    info_.provider = info_.nic = shm::provider_name;
  } catch (...) {
    close();
    throw;
  }
}

void introduced_endpoint::check_name(const location& address) const {
  if (name_socket::is_name(address) && engine_->allows_shared_memory()) return name_socket::check_name(address);
  throw failure(status::invalid_argument,
                format_text("with introductions, {} is not an address: use HOST:PORT, as local_address() returns it, "
                            "or fi_ns://NAME if the fabric allows shared memory",
                            quoted(address.host)));
}

location introduced_endpoint::select_default_address(bool prefers_loopback) const {
  location loopback{"127.0.0.1", 0};
  const ofi::port_filter& allowed = engine_->get_allowed_ports();
  if (prefers_loopback && allowed.allows(*ofi::socket_address::from_numeric(loopback))) return loopback;
  for (const auto& provider : engine_->get_connected_providers()) {
    const auto usable = ofi::get_usable_addresses(*provider, allowed, engine_->get_options().interfaces);
    if (!usable.empty()) return usable.front().to_location();
  }
  throw failure(status::address_not_available, "cannot open an endpoint: the fabric has no usable NIC port");
}

void introduced_endpoint::listen(const location& address) {
  const auto listener = listen_for_connections(
      engine_, address, channel_options_,
      [self = shared_from_this()](engine& /*owner*/, const auto& parameters) { return self->make_link(parameters); });
  const std::string provider = engine_->requires_shared_memory() ? shm::provider_name : listener->providers().front();
  if (const auto previous = exchange_listener(listener)) previous->close();
  const engine::guard lock(*engine_);
  is_open_ = true;
  info_.local = listen_address_ = listener->local_address();
  info_.provider = provider;
  info_.nic = ofi::find_interface(*ofi::socket_address::from_numeric(listen_address_));
}

std::shared_ptr<listener_core> introduced_endpoint::exchange_listener(std::shared_ptr<listener_core> listener) {
  const engine::guard lock(*engine_);
  return std::exchange(listener_, std::move(listener));
}

std::optional<location> introduced_endpoint::get_source_address() const {
  if (info_.local.is_provider_name()) return std::nullopt;
  return location{listen_address_.host, 0};
}

location introduced_endpoint::resolve_peer(const location& address) {
  if (address.is_provider_name()) check_name(address);
  const auto [may_move, current] = [&] {
    const engine::guard lock(*engine_);
    return std::pair(is_open_ && !is_address_fixed_ && !address.is_provider_name(), listen_address_);
  }();
  // If the address is invalid, the next call may still move the endpoint.
  const auto routed =
      may_move ? ofi::find_routed_address(current, address, engine_->get_allowed_ports()) : std::nullopt;
  const auto canonicalize = [&](const location& local) {
    return address.is_provider_name() ? address : rdm::rdm_ep::canonicalize_address(address, local);
  };
  const location result = canonicalize(routed.value_or(current));
  const bool was_fixed = [&] {
    const engine::guard lock(*engine_);
    return std::exchange(is_address_fixed_, true);
  }();
  return !routed || (!was_fixed && try_move(*routed)) ? result : canonicalize(current);
}

// The current address may still reach the peer, so a failure is only reported.
bool introduced_endpoint::try_move(const location& address) {
  try {
    listen(address);
    return true;
  } catch (const failure& cause) {
    const engine::guard lock(*engine_);
    report(format_text("the endpoint stays at {}, since it cannot move to {}: {}", listen_address_.to_string(),
                       address.host, cause.what()));
    return false;
  }
}

// A client that this side sees at another address than its own is behind NAT. Only its connection identifies it.
location introduced_endpoint::identify_client(const location& remote, const location& claimed) {
  const auto socket = ofi::socket_address::from_numeric(remote);
  if (name_socket::is_name(claimed) && socket && ofi::is_local(*socket)) return claimed;
  return claimed.host == strip_zone(remote.host) ? location{remote.host, claimed.port} : remote;
}

}  // namespace weft::detail::tagged
