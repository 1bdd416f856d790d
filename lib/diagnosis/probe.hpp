#pragma once

#include <rdma/fabric.h>

#include <cstdint>
#include <string>
#include <vector>

#include "diagnosis/provider_registry.hpp"
#include "ofi/handle.hpp"

namespace weft::detail::ofi {

/// A mutable shallow copy of a caller's hints. It shares their names, keys and addresses.
class trial_hints {
 public:
  explicit trial_hints(const fi_info& original);
  trial_hints(trial_hints&&) = delete;

  fi_info& operator*() noexcept { return info_; }
  fi_info* operator->() noexcept { return &info_; }

 private:
  fi_info info_;
  fi_tx_attr tx_{};
  fi_rx_attr rx_{};
  fi_ep_attr ep_{};
  fi_domain_attr domain_{};
  fi_fabric_attr fabric_{};
};

/// Entries of one provider.
struct query_result {
  info list;
  std::vector<const fi_info*> entries;

  explicit operator bool() const noexcept { return !entries.empty(); }
  [[nodiscard]] std::vector<std::string> get_domains() const;
  [[nodiscard]] std::vector<fi_ep_type> get_endpoint_types() const;
};

/// Queries libfabric for exactly one provider, excluding the utility providers that could be layered on it.
class probe {
 public:
  probe(const provider_registry& providers, std::string provider, std::uint32_t version);

  /// Ignores the addresses in `hints`.
  [[nodiscard]] query_result query_entries(const fi_info& hints) const;

  [[nodiscard]] query_result query_with_addresses(const fi_info& hints, const char* node, const char* service,
                                                  std::uint64_t flags) const;

 private:
  std::string provider_;
  std::string selector_;
  std::uint32_t version_;
};

/// Calls `fi_getinfo`. Returns null if no entry matches.
info query_info(std::uint32_t version, const char* node, const char* service, std::uint64_t flags,
                const fi_info* hints);

/// Returns hints that match every provider.
info make_wildcard_hints();

}  // namespace weft::detail::ofi
