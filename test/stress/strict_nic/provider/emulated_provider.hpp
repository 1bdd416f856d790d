// Emulates on tcp;ofi_rxm a provider that needs special hardware. strict_nic.hpp describes each emulation.

#pragma once

#include <rdma/fi_domain.h>

#include <optional>
#include <string_view>

#include "stress/strict_nic/provider/discovery.hpp"
#include "stress/strict_nic/provider/endpoint.hpp"

namespace weft::test::strict_nic {

struct emulated_provider {
  std::string_view name;
  std::uint32_t address_format;
  std::size_t address_size;
  memory_requirements memory;
  std::uint64_t mode = 0;
  bool has_descriptor = false;  ///< The wait descriptor is never signalled.
  bool orders_sends = true;
  bool orders_accesses = false;
  bool reports_failures = true;
  bool echoes_hints = false;   ///< Accepts any endpoint type, and sets all capabilities on the transmit side.
  int tolerated_mr_mode = ~0;  ///< Hints with other bits are refused.
  std::uint64_t max_tag = UINT64_MAX;
  bool caches_keys = false;
  bool close_blocks = false;
  bool refuses_stale_keys = true;
};

/// The provider that WEFT_NIC_EMULATED_PROVIDER names, or null.
const emulated_provider* get_emulated_provider();

inline bool is_emulated_provider(const char* provider) {
  return get_emulated_provider() != nullptr && provider != nullptr && get_emulated_provider()->name == provider;
}

/// Replaces fi_getinfo for hints that name the emulated provider.
int get_emulated_info(std::uint32_t version, const fi_info& hints, fi_info** found);

/// The tcp;ofi_rxm entry underlying the domain of `entry`, or the first domain if `entry` is null.
owned_info get_underlying_info(const fi_info* entry);

// Call on newly opened objects.
void install_emulation(domain& opened, const fi_info& entry);
void install_emulation(endpoint& opened, const fi_info& entry);

/// A key that encodes `start`, so that an initiator in any process can compute offsets.
std::uint64_t make_key_from_address(const void* start);

/// Forwards a request immediately, or after later requests if the emulated provider is unordered.
ssize_t submit_emulated(endpoint& from, request post_request);
void close_emulated(const endpoint& closing);

}  // namespace weft::test::strict_nic
