#pragma once

#include <memory>
#include <optional>

#include "base/descriptor.hpp"
#include "engine/engine.hpp"

namespace weft::detail {

/// Whether a non-blocking `socket` still waits for the response to its SYN.
bool is_tcp_handshake_pending(int socket) noexcept;

/// Tests whether an address responds, without sending a connection request that the server's application could see. It
/// looks up the route if that involves the peer, as on verbs. Otherwise it opens a TCP connection and sends nothing.
class address_probe {
 public:
  enum class state { pending, reachable, failed };

  /// Throws `failure`.
  address_probe(engine& owner, std::shared_ptr<const ofi::provider> provider, const ofi::socket_address& peer,
                const std::optional<ofi::socket_address>& source);

  [[nodiscard]] state get_state() const noexcept;

 private:
  std::shared_ptr<state> route_state_;  // Null for a TCP probe.
  descriptor socket_;
};

}  // namespace weft::detail
