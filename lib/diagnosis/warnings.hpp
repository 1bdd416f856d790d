// Detects configurations that would fail silently or with a misleading error. Each function returns `nullopt` if it
// finds no problem.

#pragma once

#include <weft/detail/core/location.hpp>
#include <weft/detail/core/status.hpp>

#include <optional>
#include <string>
#include <vector>

#include "ofi/errors.hpp"

namespace weft::detail::ofi {

/// Returns a warning if the host name in `requested` resolved to a loopback address, as Debian's own host name does.
std::optional<std::string> explain_loopback_name(const location& requested, const location& bound);

/// Returns a warning if the local addresses of two rails are in a subnet that several interfaces share.
std::optional<std::string> explain_shared_subnet(const location& first_location, const location& second_location);

/// Call when provider shm has no entry.
std::optional<finding> explain_full_shm();

/// Call before opening a connectionless endpoint.
std::optional<failure> explain_rdm_memlock(const std::string& provider);

/// Returns a finding if `verbs;ofi_rxm` cannot enable an endpoint on any of `domains`, because of a queue size limit
/// that `fi_getinfo` does not check. Opens their devices to test it.
std::optional<finding> explain_rxm_queue(const std::vector<std::string>& domains);

/// Call when provider verbs has no entry.
std::optional<finding> explain_forked_verbs();

}  // namespace weft::detail::ofi
