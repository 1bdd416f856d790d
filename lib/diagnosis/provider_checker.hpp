#pragma once

#include <weft/survey.hpp>

#include <rdma/fabric.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "diagnosis/addresses.hpp"
#include "diagnosis/probe.hpp"
#include "diagnosis/provider_registry.hpp"
#include "ofi/errors.hpp"

namespace weft::detail::ofi {

/// The arguments of `fi_getinfo` other than the hints.
struct query_arguments {
  std::uint32_t version = api_version;
  const char* node = nullptr;
  const char* service = nullptr;
  std::uint64_t flags = 0;
};

/// Combines the results of `fi_getinfo` with the machine's state, which the constructor reads.
class provider_checker {
 public:
  explicit provider_checker(query_arguments arguments = {});

  [[nodiscard]] const provider_registry& get_providers() const noexcept { return providers_; }
  [[nodiscard]] const std::vector<nic_port>& get_ports() const noexcept { return ports_; }

  /// Returns the providers that the `prov_name` `name` selects, including absent ones, in order of preference. An empty
  /// `name` selects all.
  [[nodiscard]] std::vector<std::string> get_candidates(const std::string& name) const;

  /// Ignores the provider name in `hints`.
  [[nodiscard]] verdict check_provider(const std::string& provider, const fi_info& hints) const;

 private:
  [[nodiscard]] std::vector<finding> explain_absence(const std::string& provider, const fi_info& hints) const;
  [[nodiscard]] std::vector<finding> explain_missing_ports(const std::string& provider, const fi_info& hints,
                                                           const query_result& all_entries) const;
  [[nodiscard]] port_selection select_ports(const std::string& provider, const fi_info& hints,
                                            const query_result& all_entries) const;
  void check_addresses(verdict& result, const probe& provider, const fi_info& hints,
                       const port_selection& selection) const;

  query_arguments arguments_;
  provider_registry providers_;
  std::vector<nic_port> ports_;
  std::optional<socket_address> node_;
  std::optional<finding> unknown_host_;
};

/// Sorts `verdicts`, which are in order of provider preference, into the order that `diagnosis` documents.
diagnosis rank_verdicts(std::vector<verdict> verdicts);

}  // namespace weft::detail::ofi
