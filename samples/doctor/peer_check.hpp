// The check between two hosts that each run weft-doctor.

#pragma once

#include <weft/address.hpp>
#include <weft/fabric_options.hpp>

#include "report.hpp"

namespace doctor {

/// Serves `weft-doctor --peer` until SIGINT or SIGTERM.
void serve_checks(weft::fabric_options options, const weft::address& address);

/// Tests messages, remote access, cancellation and a reconnect against `weft-doctor --serve` at `server`.
peer_check check_peer(weft::fabric_options options, const weft::address& server);

}  // namespace doctor
