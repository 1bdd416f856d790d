#include "transport/msg/address_probe.hpp"

#include <poll.h>
#include <sys/socket.h>

namespace weft::detail {
namespace {

address_probe::state probe_route(const ofi::provider& provider, const ofi::socket_address& peer,
                                 const std::optional<ofi::socket_address>& source) {
  try {
    return provider.get_connect_info(peer, source) ? address_probe::state::reachable : address_probe::state::failed;
  } catch (const failure&) {
    return address_probe::state::failed;
  }
}

}  // namespace

bool is_tcp_handshake_pending(int socket) noexcept {
  pollfd request{.fd = socket, .events = POLLOUT};
  return socket >= 0 && ::poll(&request, 1, 0) == 0;
}

address_probe::address_probe(engine& owner, std::shared_ptr<const ofi::provider> provider,
                             const ofi::socket_address& peer, const std::optional<ofi::socket_address>& source) {
  // The connection itself needs the source port.
  const auto local = source.transform([](const ofi::socket_address& address) { return address.with_port(0); });
  if (provider->get_traits().route_lookup_blocks) {
    route_state_ = std::make_shared<state>(state::pending);
    owner.start_lookup([weak_state = std::weak_ptr(route_state_), provider = std::move(provider), peer, local] {
      return [weak_state, result = weak_state.expired() ? state::failed : probe_route(*provider, peer, local)] {
        if (const auto route_state = weak_state.lock()) *route_state = result;
      };
    });
    return;
  }
  socket_ = descriptor(::socket(peer.data()->sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!socket_ || (local && ::bind(socket_.get(), local->data(), local->size()) != 0) ||
      (::connect(socket_.get(), peer.data(), peer.size()) != 0 && errno != EINPROGRESS)) {
    throw make_system_failure("cannot probe the address");
  }
}

address_probe::state address_probe::get_state() const noexcept {
  if (route_state_) return *route_state_;
  if (is_tcp_handshake_pending(socket_.get())) return state::pending;
  return ofi::get_socket_address(socket_.get(), ::getpeername) ? state::reachable : state::failed;
}

}  // namespace weft::detail
