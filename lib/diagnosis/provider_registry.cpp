#include "diagnosis/provider_registry.hpp"

#include <rdma/fabric.h>

#include <algorithm>
#include <array>
#include <functional>
#include <ranges>
#include <span>

#include "base/text.hpp"
#include "diagnosis/machine.hpp"
#include "diagnosis/messages.hpp"
#include "diagnosis/probe.hpp"

namespace weft::detail::ofi {
namespace {

// The providers of all libfabric releases.
constexpr std::array released_providers = {"verbs", "tcp", "efa",     "cxi",     "opx",     "psm",      "psm2", "psm3",
                                           "usnic", "gni", "bgq",     "ucx",     "lpp",     "lnx",      "shm",  "sm2",
                                           "udp",   "net", "sockets", "ofi_rxm", "ofi_rxd", "ofi_mrail"};

// Common informal names for the verbs provider.
constexpr std::array verbs_aliases = {"ib", "ibverbs", "infiniband", "rdma", "roce", "iwarp"};

using std::ranges::contains;

// Returns the X of every variable FI_X_*. libfabric 1.17 does not list a provider that finds no device, so only its
// variables show that it is built in.
std::vector<std::string> get_variable_prefixes() {
  std::vector<std::string> prefixes;
  fi_param* variables = nullptr;
  int count = 0;
  if (fi_getparams(&variables, &count) != 0) return prefixes;
  for (const fi_param& parameter : std::span(variables, static_cast<std::size_t>(count))) {
    if (const auto words = split(to_lower_case(parameter.name), "_"); words.size() > 2) prefixes.push_back(words[1]);
  }
  fi_freeparams(variables);
  return prefixes;
}

bool is_filtered_out(const std::vector<std::string>& names, bool is_negated, const std::string& provider) {
  const bool is_listed = contains(names, provider) || contains(names, get_core_name(provider));
  if (!is_negated) return !is_listed;
  return is_listed ||
         std::ranges::any_of(split(provider, ";"), [&](const auto& part) { return contains(names, part); });
}

}  // namespace

provider_registry::provider_registry() {
  const auto list = query_info(api_version, nullptr, nullptr, FI_PROV_ATTR_ONLY, nullptr);
  for (const fi_info* entry = list.get(); entry != nullptr; entry = entry->next) {
    const std::string name = to_lower_case(entry->fabric_attr->prov_name);
    if (!name.starts_with("ofi_hook_") && !name.starts_with("off_") && !contains(names_, name)) names_.push_back(name);
  }
  for (const auto& name : get_variable_prefixes()) {
    if (contains(released_providers, name) && !contains(names_, name)) names_.insert(names_.begin(), name);
  }
}

std::vector<std::string> provider_registry::get_core_providers() const {
  return {std::from_range, names_ | std::views::filter(std::not_fn(is_utility))};
}

std::vector<std::string> provider_registry::get_utility_providers() const {
  return {std::from_range, names_ | std::views::filter(is_utility)};
}

std::string provider_registry::suggest_name(const std::string& name) const {
  if (contains(verbs_aliases, name)) return "verbs";
  if (contains(released_providers, "ofi_" + name)) return "ofi_" + name;
  if (auto closest_name = find_closest_match(name, names_); !closest_name.empty()) return closest_name;
  return find_closest_match(name, {released_providers.begin(), released_providers.end()});
}

std::optional<finding> provider_registry::explain_missing(const std::string& name) const {
  if (contains(names_, name)) return std::nullopt;
  if (contains(released_providers, name)) {
    return finding{
        cause::not_built_in,
        {name},
        "libfabric " + format_version(fi_version()) + " was built without " + name,
        "Install a build that has it, or add the directory of its plug-in to FI_PROVIDER_PATH. This build has " +
            format_list(get_core_providers())};
  }
  const std::string suggestion = suggest_name(name);
  if (suggestion.empty()) {
    return finding{cause::unknown_provider,
                   {name},
                   "there is no provider " + quoted(name),
                   "Choose from " + format_list(get_core_providers(), "or")};
  }
  return finding{cause::unknown_provider,
                 {name, suggestion},
                 "there is no provider " + quoted(name),
                 "Write " + quoted(suggestion) + " if that is what you meant"};
}

std::optional<finding> provider_registry::explain_filtered(const std::string& provider) const {
  const std::string filter = get_environment_variable("FI_PROVIDER").value_or("");
  const bool is_negated = filter.starts_with('^');
  const auto names = split(to_lower_case(filter.substr(is_negated ? 1 : 0)), ",");
  if (names.empty() || !is_filtered_out(names, is_negated, provider)) return std::nullopt;

  finding result{cause::filtered_out,
                 {"FI_PROVIDER"},
                 "hidden by FI_PROVIDER=" + quoted(filter) + " in the environment",
                 is_negated ? "Unset it, or remove the provider from it" : "Unset it, or add the provider to it"};
  for (const auto& part : split(join(names, ";"), ";")) {
    if (contains(names_, part) || contains(released_providers, part)) continue;
    if (const auto suggestion = suggest_name(part); !suggestion.empty()) {
      result.cure = "Unset it, or write " + quoted(suggestion) + " for " + quoted(part);
    }
  }
  return result;
}

}  // namespace weft::detail::ofi
