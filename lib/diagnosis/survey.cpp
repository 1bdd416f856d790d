#include <weft/survey.hpp>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <map>

#include "base/text.hpp"
#include "diagnosis/failures.hpp"
#include "diagnosis/known_faults.hpp"
#include "diagnosis/machine.hpp"
#include "diagnosis/messages.hpp"
#include "diagnosis/ports.hpp"
#include "diagnosis/provider_checker.hpp"
#include "ofi/discovery.hpp"
#include "ofi/nvidia_driver.hpp"
#include "ofi/resources.hpp"

namespace weft {
namespace detail::ofi {
namespace {

void add_signal_warnings(std::vector<notice>& warnings) {
  std::map<std::string, std::vector<std::string>> signals_by_owner;
  for (const int number : {SIGINT, SIGTERM, SIGSEGV, SIGBUS, SIGILL, SIGABRT}) {
    struct sigaction action{};
    if (::sigaction(number, nullptr, &action) != 0 || action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN)
      continue;
    const std::string owner = find_mapped_file(reinterpret_cast<std::uintptr_t>(action.sa_handler));
    signals_by_owner[owner].push_back(std::string("SIG") + ::sigabbrev_np(number));
  }
  for (const auto& [owner, names] : signals_by_owner) {
    std::string text = owner + " has installed handlers for " + format_list(names) + '.';
    if (owner.contains("infinipath")) {
      text += " libfabric loads it, and it turns a crash into a plain exit. Set IPATH_NO_BACKTRACE=1.";
    }
    warnings.push_back({"signals", text});
  }
}

std::vector<notice> get_environment_warnings(const std::vector<nic_port>& ports) {
  std::vector<notice> warnings;
  if (const auto limit = get_memlock_limit()) {
    std::string text =
        "a process may pin only " + format_byte_count(*limit) + ", which bounds what RDMA can register. ";
    if (is_exempt_from_memlock()) text += "This user is exempt, but others are not. ";
    if (filter_rdma_ports(ports).empty()) text += "tcp is not affected. ";
    warnings.push_back({"memlock", text + memlock_remedy + '.'});
  }
  add_signal_warnings(warnings);
  for (const char* name :
       {"FI_PROVIDER", "FI_VERBS_IFACE", "FI_VERBS_DEVICE_NAME", "FI_TCP_IFACE", "WEFT_PROVIDER", "WEFT_INTERFACES"}) {
    const std::string value = get_environment_variable(name).value_or("");
    if (!value.empty())
      warnings.push_back({name, "set to " + quoted(value) + ", which restricts the providers or ports."});
  }
  return warnings;
}

void add_untested_provider_warnings(const std::string& requested_provider, survey& report) {
  for (const std::string name : {"efa", "cxi", "opx"}) {
    if (to_lower_case(trim(requested_provider)) != name &&
        !std::ranges::contains(report.usable, name, &provider_abilities::provider))
      continue;
    report.warnings.push_back({name,
                               "weft has never run on this hardware, only on an emulation of its provider, and "
                               "uses it only when it is named. Try it with weft-doctor --serve and --peer."});
  }
}

// Only a registration shows whether GPUDirect RDMA works, so this names what is known to be missing.
void add_cuda_warning(survey& report) {
  if (!has_nvidia_driver()) return;
  const auto verbs = provider::negotiate("verbs", FI_EP_MSG);
  std::string remedy;
  if (!verbs) {
    remedy = "No RDMA NIC is usable with provider verbs";
  } else if ((verbs->get_domains().front()->caps & FI_HMEM) == 0) {
    remedy = "Provider verbs offers no FI_HMEM. Load nvidia-peermem, and use a libfabric that is built with CUDA";
  } else if (::access("/sys/module/nvidia_peermem", F_OK) != 0) {
    remedy = "The kernel module nvidia-peermem is not loaded";
  }
  std::string text =
      remedy.empty() ? "The NIC may access GPU memory if libfabric is built with CUDA; the log says whether it does. "
                     : "GPU memory is staged in host memory on the network. " + remedy + ". ";
  text +=
      "On one host, CUDA IPC is fastest from a memory_region with remote_access::read_write that covers a whole "
      "allocation of cudaMalloc, in multiples of 2 MiB.";
  report.warnings.push_back({"cuda", text});
}

// Adds a row to `report.usable`, or returns the findings that prevent it.
verdict check_endpoint_type(const provider_checker& checker, const std::string& name, fi_ep_type type, survey& report) {
  const probe provider_probe(checker.get_providers(), name, api_version);
  for (const info& hints : provider::make_fallback_hints(name, type)) {
    const query_result matching = provider_probe.query_entries(*hints);
    if (!matching) continue;
    verdict result = checker.check_provider(name, *hints);
    if (!result.matches()) return result;
    const fi_info& entry = *matching.entries.front();
    const traits provider_traits = get_entry_traits(entry);
    report.usable.push_back({name, type == FI_EP_MSG, (entry.caps & FI_RMA) != 0, provider_traits.atomics,
                             provider_traits.can_sleep, result.domains});
    return result;
  }
  return check_default_hints(checker, name, type);
}

}  // namespace
}  // namespace detail::ofi

survey survey_machine(const std::string& provider) {
  using namespace detail::ofi;
  prepare_environment(detail::to_lower_case(detail::trim(provider)), true);
  const provider_checker checker;
  survey report{.libfabric_version = format_version(fi_version()),
                .ports = checker.get_ports(),
                .port_findings = explain_ports(filter_rdma_ports(checker.get_ports()), addressing::ip),
                .warnings = get_environment_warnings(checker.get_ports())};
  for (const auto& name : checker.get_candidates(provider)) {
    const bool is_layered = name.contains(';');
    const verdict first = check_endpoint_type(checker, name, is_layered ? FI_EP_RDM : FI_EP_MSG, report);
    const verdict second = is_layered ? first : check_endpoint_type(checker, name, FI_EP_RDM, report);
    if (first.matches() || second.matches()) continue;
    report.unusable.verdicts.push_back(first.findings.front().kind == cause::endpoint_type ? second : first);
  }
  report.known_faults = get_known_faults(report.usable);
  add_untested_provider_warnings(provider, report);
  add_cuda_warning(report);
  return report;
}

}  // namespace weft
