// Connected shm endpoints of one process share one mapping, and closing either would unmap it for the other. So the
// resources of a closed endpoint are retained until no open endpoint in the process is linked to it. Thread-safe.
//
// shm, 1.17 to 2.6. No upstream report is known.

#pragma once

#include <memory>
#include <string>
#include <vector>

namespace weft::detail::rdm::shared_mappings {

/// Must be destroyed without holding any fabric's lock.
using resource_list = std::vector<std::shared_ptr<void>>;

void add_endpoint(const std::string& name);

/// Does nothing unless `peer_name` is an endpoint of this process.
void link_endpoints(const std::string& name, const std::string& peer_name);

[[nodiscard]] resource_list unlink_endpoints(const std::string& name, const std::string& peer_name);
[[nodiscard]] resource_list close_endpoint(const std::string& name, std::shared_ptr<void> resources);

}  // namespace weft::detail::rdm::shared_mappings
