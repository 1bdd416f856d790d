#pragma once

#include <weft/detail/core/location.hpp>
#include <weft/fabric_options.hpp>

#include <cstddef>
#include <memory>
#include <optional>
#include <string>

#include "engine/port_filter.hpp"
#include "ofi/discovery.hpp"
#include "ofi/rdm_traits.hpp"

namespace weft::detail::ofi {

/// A provider and an entry from which to open a connectionless endpoint.
struct rdm_candidate {
  std::shared_ptr<const provider> source;
  info entry;
  rdm_traits traits;
  std::string fallback_reason{};  ///< Why a preferred provider was not used, or empty.

  [[nodiscard]] rdm_candidate duplicate() const { return {source, duplicate_info(entry.get()), traits}; }
};

/// The best candidate that `options` allow, for `local_address` if set. Blocks. Throws `failure`.
rdm_candidate select_rdm_candidate(const fabric_options& options, const std::optional<location>& local_address,
                                   const port_filter& allowed);

/// The allowed addresses of `source`, sorted by how likely other hosts are to reach them.
std::vector<socket_address> get_usable_addresses(const provider& source, const port_filter& allowed,
                                                 const std::vector<std::string>& interfaces);

/// The source address of the route to `peer`, with port 0. Returns `std::nullopt` if `local_address` is suitable or
/// there is no better one. Blocks. Throws `failure` if the peer's host cannot be resolved.
std::optional<location> find_routed_address(const location& local_address, const location& peer,
                                            const port_filter& allowed);

/// The candidate for the RDM rail of a channel's path. It uses the NIC that has `bootstrap_address`. If none has,
/// `path_index` selects a NIC round-robin. Throws `failure`.
rdm_candidate select_rail_candidate(const std::shared_ptr<const provider>& source,
                                    const socket_address& bootstrap_address, std::size_t path_index,
                                    const port_filter& allowed);

}  // namespace weft::detail::ofi
