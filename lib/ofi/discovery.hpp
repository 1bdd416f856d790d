#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ofi/handle.hpp"
#include "ofi/socket_address.hpp"
#include "ofi/traits.hpp"

namespace weft::detail::ofi {

/// Maximum posted sends, and maximum posted receives, per connected endpoint. weft queues further operations.
inline constexpr std::size_t queue_depth = 64;

inline std::string_view get_domain_name(const fi_info& entry) noexcept { return entry.domain_attr->name; }

/// weft uses an iWARP device only if its provider is named explicitly. `iwarp_limitations` gives the reason.
inline bool is_iwarp(const fi_info& entry) noexcept { return entry.ep_attr->protocol == FI_PROTO_IWARP; }

inline constexpr const char* iwarp_limitations =
    "on iWARP a message without a posted receive terminates the connection, the client must send first, and a put can "
    "complete before it has been transmitted";

/// A provider and the hints that it accepted. Immutable, and therefore thread-safe.
class provider {
 public:
  /// The hints to try in order, most capable first.
  static std::vector<info> make_fallback_hints(const std::string& name, fi_ep_type type);

  /// Returns null if provider `name` has no usable endpoint of `type`.
  static std::shared_ptr<const provider> negotiate(const std::string& name, fi_ep_type type);

  provider(info hints, info entries);

  [[nodiscard]] const std::string& get_name() const noexcept { return name_; }
  [[nodiscard]] const ofi::traits& get_traits() const noexcept { return traits_; }
  [[nodiscard]] const fi_info& get_hints() const noexcept { return *hints_; }

  [[nodiscard]] bool has_only_iwarp() const noexcept;

  /// One entry per domain that existed at discovery.
  [[nodiscard]] std::vector<const fi_info*> get_domains() const;

  /// The addresses that `domain` had at discovery.
  [[nodiscard]] std::vector<socket_address> get_domain_addresses(const std::string& domain) const;

  // Each returns one entry or throws `failure`. The first two return null if the provider has no matching entry.
  [[nodiscard]] info get_listen_info(const socket_address& address) const;
  /// Blocks if `traits::route_lookup_blocks` is set.
  [[nodiscard]] info get_connect_info(const socket_address& peer, const std::optional<socket_address>& source) const;
  /// The entry of the domain that can contain an endpoint created from `entry`.
  [[nodiscard]] info get_domain_info(const fi_info& entry) const;

 private:
  info hints_;
  info entries_;
  std::string name_;
  ofi::traits traits_;
};

using provider_candidates = std::vector<std::shared_ptr<const provider>>;

/// The `FI_EP_MSG` providers, best first: only provider `name`, or verbs and tcp if `name` is empty.
provider_candidates find_connected_providers(const std::string& name);

/// The `FI_EP_RDM` provider `name`, or else ofi_rxm layered on it. Null if neither is usable.
std::shared_ptr<const provider> find_connectionless_provider(const std::string& name);

/// Whether libfabric offers any entry for provider `name`.
bool provider_exists(const std::string& name);

}  // namespace weft::detail::ofi
