#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "channel/rails.hpp"

namespace weft::detail {

/// Accepts the bulk rails of a server's channel whose listener has closed.
///
/// It listens on an ephemeral port from an invitation until the rail arrives or `handshake_timeout` expires. The
/// channels of a fabric share one such port for each local address, which accepts only the rails that they have
/// invited.
class bulk_acceptor {
 public:
  using rail_handler = std::function<void(connected_rail)>;
  /// Returns the secret for the acceptance of a request, or nullopt if the request's own is wrong.
  using authorizer = std::function<std::optional<std::uint64_t>(const protocol::hello&, const location& client)>;

  /// `local_hello` is an acceptance with the server's channel id.
  bulk_acceptor(engine& io_engine, protocol::hello local_hello, authorizer authorize, rail_handler on_rail);

  /// Accepts one rail on `path`, at the local address of its main rail. Returns the port. Throws `failure`.
  std::uint16_t listen_for_rail(std::size_t path, const connection_info& main_rail_info);

  void close() noexcept;
  [[nodiscard]] engine& get_engine() const noexcept { return engine_; }

 private:
  class shared_port;
  struct registry;

  void accept_rail(request& incoming, const protocol::hello& client);
  void release_ports() noexcept;

  engine& engine_;
  registry& registry_;
  protocol::hello hello_;
  authorizer authorize_;
  rail_handler on_rail_;
  std::map<std::size_t, std::shared_ptr<shared_port>> ports_;  // By path index, while an invitation is open.
  timer deadline_;
};

}  // namespace weft::detail
