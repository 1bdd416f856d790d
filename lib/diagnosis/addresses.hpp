#pragma once

#include <weft/survey.hpp>

#include <optional>
#include <string_view>
#include <vector>

#include "ofi/errors.hpp"
#include "ofi/socket_address.hpp"

namespace weft::detail::ofi {

/// The ports through which a provider would use an address, or the `error` that prevents it.
struct port_selection {
  std::vector<nic_port> ports;  ///< Empty if any port is acceptable.
  std::optional<finding> error;
};

port_selection select_source_ports(std::string_view provider, const socket_address& source,
                                   const std::vector<nic_port>& ports);

/// Sends no packets.
port_selection select_destination_ports(std::string_view provider, const socket_address& peer,
                                        const std::optional<socket_address>& source,
                                        const std::vector<nic_port>& ports);

finding explain_port_in_use(std::uint16_t port);
finding explain_privileged_port(std::uint16_t port);
/// Selects one of the two findings above, for a `service` that the provider rejected without a reason.
finding explain_rejected_port(const char* service);

/// Lists the addresses of the ports that are up, such as "192.0.2.1 (eth0) and 192.0.2.2 (ib0, mlx5_0)".
std::string format_addresses(const std::vector<nic_port>& ports);

}  // namespace weft::detail::ofi
