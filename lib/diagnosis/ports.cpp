#include "diagnosis/ports.hpp"

#include <algorithm>
#include <cerrno>
#include <functional>
#include <utility>

#include "base/text.hpp"
#include "diagnosis/machine.hpp"
#include "diagnosis/messages.hpp"

namespace weft::detail::ofi {
namespace {

const std::string& get_subject(const nic_port& port) { return port.device.empty() ? port.interface : port.device; }

finding explain_device_file(const nic_port& port, const device_file& file) {
  if (file.error == EACCES || file.error == EPERM) {
    return {
        cause::no_permission,
        {port.device},
        "this user has no permission to open " + file.path + ", which " + port.device + " needs",
        "Install rdma-core's udev rules or run `chmod a+rw " + file.path + "`; a container must be allowed the device"};
  }
  if (file.error == EMFILE || file.error == ENFILE) return make_descriptor_limit_finding();
  return {cause::no_device,
          {port.device},
          "the kernel has " + port.device + ", but its device file " + file.path + " is missing",
          "Run `modprobe -a ib_uverbs rdma_ucm`; give a container /dev/infiniband"};
}

finding explain_link_down(const nic_port& port) {
  if (port.state == "init" || port.state == "armed") {
    return {cause::port_down,
            {get_subject(port)},
            format_port_name(port) + " has a link but is not active",
            "Start a subnet manager, such as opensm, on its network"};
  }
  return {cause::port_down,
          {get_subject(port)},
          format_port_name(port) + " is down",
          port.interface.empty() ? "Check its cable and switch"
                                 : "Run `ip link set " + port.interface + " up`, and check its cable and switch"};
}

finding explain_missing_address(const nic_port& port) {
  std::string problem = format_port_name(port) + " has no IP address";
  if (!port.device.empty()) problem += ", which verbs needs for FI_EP_MSG and so for ofi_rxm";
  std::string remedy = "Assign one with `ip address add ADDRESS/BITS dev " + port.interface + '`';
  if (port.interface.empty()) {
    remedy = port.link == "InfiniBand" ? "Run `modprobe ib_ipoib`, and give the new interface an address"
                                       : "Run in the network namespace that has its interface";
  }
  return {cause::no_ip_address, {get_subject(port)}, problem, remedy};
}

// Applies the verbs prefix filter in the environment variable `name`. Returns a finding if no port remains.
std::optional<finding> apply_filter(std::vector<nic_port>& ports, const char* name, std::string nic_port::* field) {
  const auto prefix = get_environment_variable(name);
  if (!prefix) return std::nullopt;
  std::vector<std::string> excluded_names;
  std::erase_if(ports, [&](const nic_port& port) {
    if ((port.*field).starts_with(*prefix)) return false;
    excluded_names.push_back(format_port_name(port));
    return true;
  });
  if (!ports.empty()) return std::nullopt;
  return finding{cause::filtered_out,
                 {name},
                 std::string(name) + '=' + quoted(*prefix) + " in the environment hides " + format_list(excluded_names),
                 "Unset it, or correct it"};
}

}  // namespace

std::optional<finding> explain_port(const nic_port& port, addressing addressing_mode) {
  if (!port.device.empty()) {
    if (const auto file = find_unusable_device_file(port.device)) return explain_device_file(port, *file);
  }
  if (!port.is_up()) return explain_link_down(port);
  if (addressing_mode == addressing::ip && port.addresses.empty()) return explain_missing_address(port);
  return std::nullopt;
}

std::vector<finding> explain_ports(const std::vector<nic_port>& ports, addressing addressing_mode) {
  std::vector<finding> findings;
  for (const auto& port : ports) {
    auto found = explain_port(port, addressing_mode);
    if (!found) continue;
    const auto existing = std::ranges::find(findings, found->kind, &finding::kind);
    if (existing == findings.end()) {
      findings.push_back(std::move(*found));
    } else if (!std::ranges::contains(existing->subjects, get_subject(port))) {
      existing->subjects.push_back(get_subject(port));
    }
  }
  for (auto& item : findings) {
    if (item.subjects.size() == 1) continue;
    item.problem += " (likewise " + format_list({item.subjects.begin() + 1, item.subjects.end()}) + ')';
  }
  std::ranges::sort(findings, std::greater(), &finding::kind);
  return findings;
}

std::vector<finding> explain_verbs_absence(std::vector<nic_port> ports, addressing addressing_mode) {
  if (ports.empty()) {
    return {{cause::no_device,
             {},
             "this machine has no RDMA device (/sys/class/infiniband lists none)",
             "Use the tcp provider, load the NIC's kernel driver, or add a software device with "
             "`rdma link add rxe0 type rxe netdev INTERFACE`"}};
  }
  if (auto filter_finding = apply_filter(ports, "FI_VERBS_DEVICE_NAME", &nic_port::device)) return {*filter_finding};
  if (addressing_mode == addressing::ip) {
    if (auto filter_finding = apply_filter(ports, "FI_VERBS_IFACE", &nic_port::interface)) return {*filter_finding};
  }
  const auto usable_port =
      std::ranges::find_if(ports, [&](const nic_port& port) { return !explain_port(port, addressing_mode); });
  if (usable_port == ports.end()) return explain_ports(ports, addressing_mode);
  if (!is_verbs_driver_loaded()) {
    return {{cause::no_driver,
             {usable_port->device},
             "libibverbs has no driver for " + usable_port->device,
             "Install the user-space drivers (Debian: ibverbs-providers)"}};
  }
  return {{cause::unexplained,
           {usable_port->device},
           format_port_name(*usable_port) + " looks usable now, but was not when libfabric enumerated the ports",
           "Restart the program; if that does not help, run with FI_LOG_LEVEL=info FI_LOG_PROV=verbs"}};
}

std::vector<nic_port> filter_ports_by_name(std::vector<nic_port> ports, const std::string& name) {
  std::erase_if(ports, [&](const nic_port& port) {
    const bool matches_device =
        !port.device.empty() && (name == port.device || name == port.device + "-dgram" || name == port.device + "-xrc");
    return name.empty() || (!matches_device && name != port.interface && !std::ranges::contains(port.addresses, name));
  });
  return ports;
}

std::vector<nic_port> filter_rdma_ports(std::vector<nic_port> ports) {
  std::erase_if(ports, [](const nic_port& port) { return port.device.empty(); });
  return ports;
}

}  // namespace weft::detail::ofi
