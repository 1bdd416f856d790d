// The upgrade of a rail from its TCP bootstrap connection to a connectionless provider.

#pragma once

#include "channel/rails.hpp"

namespace weft::detail {

/// Makes `local_hello` require an RDM rail, if the fabric's provider is connectionless.
void add_rdm_requirement(const engine& io_engine, protocol::hello& local_hello);

/// `opened` must have finished its handshake.
connected_rail as_rail(protocol::rail_id id, owned<rdm::rdm_rail> opened) noexcept;

/// Runs the server side of the handshake. Calls `on_complete` once, either inline or from the event loop.
void accept_rdm_rail(protocol::rail_id id, msg_ep_ptr bootstrap_connection, const rail_callback& on_complete);

}  // namespace weft::detail
