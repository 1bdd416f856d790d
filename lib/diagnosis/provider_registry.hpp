#pragma once

#include <weft/diagnosis.hpp>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ofi/errors.hpp"
#include "ofi/library.hpp"

namespace weft::detail::ofi {

inline bool is_verbs(std::string_view provider) noexcept { return get_core_name(provider) == "verbs"; }

/// Whether `name` is a utility provider, which is layered on a core provider, such as `ofi_rxm`.
inline bool is_utility(std::string_view name) noexcept { return name.starts_with("ofi_"); }

/// The providers in the loaded libfabric, whether or not they have found hardware.
class provider_registry {
 public:
  provider_registry();

  /// In libfabric's order.
  [[nodiscard]] std::vector<std::string> get_core_providers() const;
  [[nodiscard]] std::vector<std::string> get_utility_providers() const;

  /// Returns a finding if `name`, a single provider such as `tcp` or `ofi_rxm`, is not in this libfabric.
  [[nodiscard]] std::optional<finding> explain_missing(const std::string& name) const;

  /// Returns a finding if `FI_PROVIDER` excludes `provider`, which may be layered.
  [[nodiscard]] std::optional<finding> explain_filtered(const std::string& provider) const;

 private:
  [[nodiscard]] std::string suggest_name(const std::string& name) const;

  std::vector<std::string> names_;
};

}  // namespace weft::detail::ofi
