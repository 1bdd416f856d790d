#include "stress/strict_nic/provider/rules.hpp"

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "stress/strict_nic/provider/emulated_provider.hpp"
#include "stress/strict_nic/provider/interposer.hpp"

namespace weft::test::strict_nic {
namespace {

constexpr int basic_bits = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
constexpr memory_requirements nic_requirements{.mr_mode = FI_MR_LOCAL | basic_bits, .key_size = 4};

bool is_variable_enabled(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr && value == std::string_view("1");
}

}  // namespace

rule_set::rule_set()
    : memory(nic_requirements),
      nic({.late_writes = is_variable_enabled("WEFT_NIC_LATE_WRITES"),
           .count_all_receives = is_variable_enabled("WEFT_NIC_COUNT_ALL_RECEIVES"),
           .iwarp = is_variable_enabled("WEFT_NIC_IWARP")}) {
  if (!get_emulated_provider()) return;
  memory = get_emulated_provider()->memory;
  nic.reset();
}

bool rule_set::has_mr_mode(int bits) const {
  const int mode = memory.mr_mode == mr_basic ? basic_bits : memory.mr_mode;
  return ((mode | (memory.legacy_local ? FI_MR_LOCAL : 0)) & bits) != 0;
}

rule_set& get_rules() { return get_singleton<rule_set>(); }

void report_violation(std::string_view description) {
  if (const auto& handler = get_singleton<violation_handler>()) return handler(description);
  std::fprintf(stderr, "strict NIC: %.*s\n", static_cast<int>(description.size()), description.data());
  // Debian's libfabric loads a library that turns an abort into an exit and a file in the current directory.
  std::signal(SIGABRT, SIG_DFL);
  std::abort();
}

violation_handler set_violation_handler(violation_handler handler) {
  const global_lock lock;
  return std::exchange(get_singleton<violation_handler>(), std::move(handler));
}

void emulate_nic(const settings& nic_settings) {
  const global_lock lock;
  get_rules().memory = nic_requirements;
  get_rules().nic = nic_settings;
}

void set_requirements(const memory_requirements& requirements) {
  const global_lock lock;
  get_rules().memory = requirements;
  get_rules().nic.reset();
  get_rules().requested_keys.clear();
}

std::vector<std::uint64_t> get_requested_keys() {
  const global_lock lock;
  return get_rules().requested_keys;
}

}  // namespace weft::test::strict_nic
