#pragma once

#include <weft/survey.hpp>

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

namespace weft::detail::ofi {

/// A fault of libfabric that a user of weft may notice.
struct known_fault {
  std::string_view provider;
  std::string_view description;
  std::optional<std::uint32_t> fixed_version;  ///< The first `FI_VERSION` that is known not to have the fault.
  std::string_view workaround;
};

/// A test checks that "Faults that you may notice" in docs/providers.md has the same rows.
std::span<const known_fault> get_fault_table() noexcept;

/// Returns the user-visible faults of the `usable` providers in the loaded version of libfabric.
std::vector<survey::notice> get_known_faults(const std::vector<provider_abilities>& usable);

}  // namespace weft::detail::ofi
