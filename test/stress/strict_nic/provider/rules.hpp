// The requirements on the application, and the reporting of violations. Use these only under a `global_lock`.

#pragma once

#include <rdma/fabric.h>

#include <optional>
#include <string_view>

#include "stress/strict_nic/strict_nic.hpp"

namespace weft::test::strict_nic {

// Newer headers deprecate the names of these.
inline constexpr int mr_basic = 1;
inline constexpr int mr_scalable = 2;
inline constexpr std::uint64_t local_mr = std::uint64_t{1} << 55U;

struct rule_set {
  /// Initializes a NIC's rules, with settings from the environment.
  rule_set();

  /// Whether any of `bits` is in the effective `mr_mode`.
  [[nodiscard]] bool has_mr_mode(int bits) const;

  memory_requirements memory;
  std::optional<settings> nic;
  std::vector<std::uint64_t> requested_keys;
};

rule_set& get_rules();

void report_violation(std::string_view description);

}  // namespace weft::test::strict_nic
