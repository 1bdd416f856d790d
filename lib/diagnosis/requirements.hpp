#pragma once

#include <weft/diagnosis.hpp>

#include <rdma/fabric.h>

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "ofi/errors.hpp"
#include "ofi/legacy.hpp"

namespace weft::detail::ofi {

inline constexpr int legacy_mr_modes = legacy::mr_basic | legacy::mr_scalable;
inline constexpr int all_mr_modes = 0xffff & ~legacy_mr_modes;

/// One requirement that hints impose on a provider. An absent mode bit is a requirement not to need that mode.
struct requirement {
  cause kind;
  std::string subject;  ///< The name of the bit or field.
  std::string requested_value;
  std::function<void(fi_info&)> relax;
  /// For an attribute: formats its value in a provider's entry.
  std::function<std::string(const fi_info&)> format_offered_value;
  std::function<std::size_t&(const fi_info&)> get_size_field;  ///< For a size: returns a reference to the field.
};

/// Returns every requirement of `hints` except the provider, the endpoint type and the addresses. They are grouped by
/// `kind`, with the most essential first.
std::vector<requirement> collect_requirements(const fi_info& hints);

}  // namespace weft::detail::ofi
