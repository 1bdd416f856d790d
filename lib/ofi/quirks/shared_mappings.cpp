#include "ofi/quirks/shared_mappings.hpp"

#include <map>
#include <mutex>
#include <set>

#include "base/assert.hpp"

namespace weft::detail::rdm::shared_mappings {
namespace {

struct endpoint_entry {
  std::shared_ptr<void> resources;  // Null while the endpoint is open.
  std::set<std::string> linked_peers;
};

struct endpoint_registry {
  void remove_link(const std::string& name, const std::string& peer_name, resource_list& released) {
    for (const auto& [endpoint_name, linked_name] : {std::pair(name, peer_name), std::pair(peer_name, name)}) {
      const auto entry = endpoints.find(endpoint_name);
      if (entry == endpoints.end()) continue;
      entry->second.linked_peers.erase(linked_name);
      if (!entry->second.resources || !entry->second.linked_peers.empty()) continue;
      released.push_back(std::move(entry->second.resources));
      endpoints.erase(entry);
    }
  }

  std::mutex mutex;
  std::map<std::string, endpoint_entry> endpoints;
};

// Never destroyed, since an endpoint may be a static object too.
endpoint_registry& get_registry() {
  static endpoint_registry& registry = *new endpoint_registry;
  return registry;
}

}  // namespace

void add_endpoint(const std::string& name) {
  const std::lock_guard lock(get_registry().mutex);
  get_registry().endpoints.try_emplace(name);
}

void link_endpoints(const std::string& name, const std::string& peer_name) {
  const std::lock_guard lock(get_registry().mutex);
  auto& endpoints = get_registry().endpoints;
  if (name == peer_name || !endpoints.contains(peer_name)) return;
  endpoints[name].linked_peers.insert(peer_name);
  endpoints[peer_name].linked_peers.insert(name);
}

resource_list unlink_endpoints(const std::string& name, const std::string& peer_name) {
  const std::lock_guard lock(get_registry().mutex);
  resource_list released;
  get_registry().remove_link(name, peer_name, released);
  return released;
}

resource_list close_endpoint(const std::string& name, std::shared_ptr<void> resources) {
  const std::lock_guard lock(get_registry().mutex);
  auto& endpoints = get_registry().endpoints;
  resource_list released;
  WEFT_ASSERT(resources != nullptr);
  endpoints[name].resources = std::move(resources);
  for (const std::string& peer_name : std::set(endpoints[name].linked_peers)) {
    if (endpoints.at(peer_name).resources) get_registry().remove_link(name, peer_name, released);
  }
  get_registry().remove_link(name, name, released);
  return released;
}

}  // namespace weft::detail::rdm::shared_mappings
