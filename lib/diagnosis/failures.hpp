#pragma once

#include <weft/detail/core/status.hpp>
#include <weft/diagnosis.hpp>

#include <rdma/fabric.h>

#include <optional>
#include <string>

#include "ofi/discovery.hpp"
#include "ofi/errors.hpp"
#include "ofi/socket_address.hpp"

// Builds set-up errors with their diagnosis. Most functions inspect the machine, which takes milliseconds.
namespace weft::detail::ofi {

class provider_checker;

/// For a provider that does not match weft's hints. An empty `name` means that no provider matched.
failure explain_no_provider(const std::string& name, fi_ep_type type);

/// For an iWARP device, when no provider was named.
failure explain_iwarp();

/// Returns a warning if the machine has RDMA devices that none of `selected_providers` uses.
std::optional<std::string> explain_unused_rdma(const provider_candidates& selected_providers);

/// For a `name` in `fabric_options::interfaces` that matches no usable port.
failure explain_interface(const std::string& name);

/// For an address that `provider` cannot bind. `reason` is the result of the provider's bind, if that was attempted.
failure explain_bind(const std::string& provider, const socket_address& bind_address,
                     std::optional<status> reason = {});

/// For a local address or route that `fabric_options::interfaces` excludes.
failure explain_excluded(status code, const std::string& problem);

/// Returns the entry for an endpoint at `bind_address`. Throws a diagnosed `failure` if the provider has none.
info get_listen_entry(const provider& selected_provider, const socket_address& bind_address);

/// Returns the entry for a connection to `peer`. Throws a diagnosed `failure` if the provider has none.
info get_connect_entry(const provider& selected_provider, const socket_address& peer,
                       const std::optional<socket_address>& source);

/// For a `peer` that `provider` cannot reach. `code` is the provider's error, if it reported one.
failure explain_unreachable(const std::string& provider, const socket_address& peer,
                            const std::optional<socket_address>& source, status code = status::host_unreachable);

/// Throws if `result`, of `fi_endpoint` or `fi_enable`, is an error. Those calls check the entry's sizes against the
/// device's limits.
void check_endpoint(int result, const fi_info& entry);

/// Checks `provider` against weft's own hints, and rewrites each `cure` to one that a user of weft can apply.
verdict check_default_hints(const provider_checker& checker, const std::string& provider, fi_ep_type type);

}  // namespace weft::detail::ofi
