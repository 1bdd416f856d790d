#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ofi/discovery.hpp"
#include "ofi/socket_address.hpp"

namespace weft::detail::ofi {

/// The NIC ports that a fabric may use. An empty filter allows all.
class port_filter {
 public:
  port_filter() = default;

  /// Each of `names` must be an interface, a provider's domain or a local address; otherwise throws `failure`. A domain
  /// of `connectionless`, which may be null, restricts IP addresses only if it has some.
  port_filter(const std::vector<std::string>& names, const provider_candidates& connected,
              const provider* connectionless = nullptr);

  /// The allowed entries of a provider that has no IP addresses.
  [[nodiscard]] std::vector<const fi_info*> get_allowed_domains(const provider& source) const;

  /// The first throws `failure`.
  [[nodiscard]] bool allows(const socket_address& local) const;
  [[nodiscard]] bool allows(const interface_address& port) const noexcept;

  /// The source address for connecting to `peer`, or `std::nullopt` to let the kernel choose. Throws `failure`.
  [[nodiscard]] std::optional<socket_address> select_source_address(const socket_address& peer) const;

 private:
  std::vector<std::string> interfaces_;
  std::vector<socket_address> addresses_;
  std::vector<std::string> domains_;
};

/// Whether `domain` is the network interface `interface`, or its RDMA device.
bool domain_matches_interface(const fi_info& domain, const std::string& interface);

}  // namespace weft::detail::ofi
