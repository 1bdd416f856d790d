#pragma once

#include <weft/survey.hpp>

#include <optional>
#include <string>
#include <vector>

#include "ofi/errors.hpp"

namespace weft::detail::ofi {

/// Whether a port must have an IP address. On verbs, only `FI_EP_DGRAM` endpoints work without one.
enum class addressing { any, ip };

/// Returns a finding if `port` is unusable.
std::optional<finding> explain_port(const nic_port& port, addressing addressing_mode);

/// Returns one finding per cause for the unusable `ports`, the least severe first.
std::vector<finding> explain_ports(const std::vector<nic_port>& ports, addressing addressing_mode);

/// Explains why verbs has no entry for any of the RDMA `ports`.
std::vector<finding> explain_verbs_absence(std::vector<nic_port> ports, addressing addressing_mode);

/// Returns the `ports` that match `name`: a domain, an interface, a device or an IP address.
std::vector<nic_port> filter_ports_by_name(std::vector<nic_port> ports, const std::string& name);

std::vector<nic_port> filter_rdma_ports(std::vector<nic_port> ports);

}  // namespace weft::detail::ofi
