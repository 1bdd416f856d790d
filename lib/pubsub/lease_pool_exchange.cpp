#include "pubsub/lease_pool_exchange.hpp"

namespace weft::detail::pubsub {

void lease_pool_exchange::send_command(command type, std::size_t slot) noexcept {
  unsent_commands_[slot] = type;
  flush_commands();
}

// After any other error the peer has closed its socket, and needs no command.
void lease_pool_exchange::flush_commands() noexcept {
  for (std::size_t slot = 0; slot < slot_count; ++slot) {
    command& unsent = unsent_commands_[slot];
    if (unsent != command::wake && !try_send_command(unsent, slot) && is_transient_socket_error(errno))
      return retry_timer_.expire_after(socket_retry_interval);
    unsent = command::wake;
  }
}

}  // namespace weft::detail::pubsub
