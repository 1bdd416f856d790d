#include "diagnosis/machine.hpp"

#include <fcntl.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <set>

#include "base/kernel_file.hpp"
#include "base/text.hpp"
#include "ofi/socket_address.hpp"

namespace weft::detail::ofi {
namespace {

namespace fs = std::filesystem;

std::vector<std::string> read_lines(const fs::path& file) {
  std::vector<std::string> lines;
  kernel_file opened(file);
  std::istream& in = opened.get_stream();
  for (std::string line; std::getline(in, line);) lines.push_back(line);
  return lines;
}

std::string read_first_line(const fs::path& file) {
  const auto lines = read_lines(file);
  return lines.empty() ? std::string() : lines.front();
}

std::set<std::string> list_directory(const fs::path& directory) {
  std::set<std::string> names;
  std::error_code ignored_error;
  for (const auto& entry : fs::directory_iterator(directory, ignored_error))
    names.insert(entry.path().filename().string());
  return names;
}

std::uint64_t parse_number(const std::string& text, int base = 10) {
  return std::strtoull(text.c_str(), nullptr, base);
}

std::vector<nic_port> get_network_interfaces() {
  std::vector<nic_port> found;
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return found;
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> list(first, freeifaddrs);
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    std::string name = entry->ifa_name;
    name.resize(std::min(name.find(':'), name.size()));  // An alias, such as ib0:1.
    auto port = std::ranges::find(found, name, &nic_port::interface);
    if (port == found.end()) {
      const bool is_up = (entry->ifa_flags & IFF_UP) != 0 && (entry->ifa_flags & IFF_RUNNING) != 0;
      port = found.insert(port, {.interface = name, .state = is_up ? "up" : "down"});
    }
    if (const auto address = socket_address::from_native(entry->ifa_addr, sizeof(sockaddr_in6))) {
      port->addresses.push_back(address->host());
    }
  }
  return found;
}

// RoCE names its interfaces in the GID table, software devices have a parent, and IPoIB shares the PCI device.
std::set<std::string> get_port_interfaces(const fs::path& device, unsigned port) {
  std::set<std::string> names{read_first_line(device / "parent")};
  // The table has up to about 1,000 entries and is filled from index 0, so stop after `max_gap` empty ones.
  constexpr int max_gap = 16;
  const fs::path table = device / "ports" / std::to_string(port) / "gid_attrs/ndevs";
  for (int index = 0, gap = 0; gap < max_gap; ++index) {
    const std::string name = read_first_line(table / std::to_string(index));
    names.insert(name);
    gap = name.empty() ? gap + 1 : 0;
  }
  for (const auto& name : list_directory(device / "device/net")) {
    if (parse_number(read_first_line(device / "device/net" / name / "dev_port")) + 1 == port) names.insert(name);
  }
  return names;
}

// Parses a line such as "4: ACTIVE".
std::string read_port_state(const fs::path& port) {
  const auto words = split(to_lower_case(read_first_line(port / "state")), ": ");
  if (words.empty()) return "down";
  return words.back().starts_with("active") ? "up" : words.back();
}

}  // namespace

std::vector<nic_port> get_nic_ports() {
  const fs::path devices = "/sys/class/infiniband";
  const auto interfaces = get_network_interfaces();
  std::vector<nic_port> ports;
  for (const auto& device : list_directory(devices)) {
    for (const auto& number : list_directory(devices / device / "ports")) {
      const fs::path directory = devices / device / "ports" / number;
      const nic_port rdma_port{.device = device,
                               .number = static_cast<unsigned>(parse_number(number)),
                               .link = read_first_line(directory / "link_layer"),
                               .state = read_port_state(directory)};
      const std::size_t initial_count = ports.size();
      for (const auto& name : get_port_interfaces(devices / device, rdma_port.number)) {
        const auto found = std::ranges::find(interfaces, name, &nic_port::interface);
        if (found == interfaces.end()) continue;
        nic_port& port = ports.emplace_back(rdma_port);
        port.interface = name;
        port.addresses = found->addresses;
        if (port.is_up()) port.state = found->state;
      }
      if (ports.size() == initial_count) ports.push_back(rdma_port);
    }
  }
  for (const auto& interface_port : interfaces) {
    if (!std::ranges::contains(ports, interface_port.interface, &nic_port::interface)) ports.push_back(interface_port);
  }
  return ports;
}

std::string format_port_name(const nic_port& port) {
  if (port.device.empty()) return port.interface;
  return "port " + std::to_string(port.number) + " of " + port.device +
         (port.interface.empty() ? "" : " (" + port.interface + ')');
}

std::optional<device_file> find_unusable_device_file(const std::string& device) {
  const fs::path nodes = "/sys/class/infiniband_verbs";
  std::string uverbs_name = "uverbs*";
  for (const auto& name : list_directory(nodes)) {
    if (read_first_line(nodes / name / "ibdev") == device) uverbs_name = name;
  }
  for (const auto& name : {uverbs_name, std::string("rdma_cm")}) {
    const std::string path = "/dev/infiniband/" + name;
    // Unlike access(), open() is also subject to a container's device rules.
    const int file = ::open(path.c_str(), O_RDWR | O_CLOEXEC);
    if (file < 0) return device_file{path, errno};
    close(file);
  }
  return std::nullopt;
}

bool is_verbs_driver_loaded() {
  // Drivers are named like librxe-rdmav34.so. Mellanox's are named libmlx*, and may be the only ones installed.
  return std::ranges::any_of(read_lines("/proc/self/maps"), [](const std::string& line) {
    return line.contains("-rdmav") || line.contains("/libmlx");
  });
}

std::string find_mapped_file(std::uintptr_t address) {
  for (const auto& line : read_lines("/proc/self/maps")) {
    const bool is_in_range =
        address >= parse_number(line, 16) && address < parse_number(line.substr(line.find('-') + 1), 16);
    if (is_in_range && line.contains('/')) return line.substr(line.rfind('/') + 1);
  }
  return {};
}

bool is_neighbour_unresolved(const std::string& address) {
  return std::ranges::any_of(read_lines("/proc/thread-self/net/arp"), [&](const std::string& line) {
    const auto columns = split(line, " ");
    return columns.size() > 2 && columns[0] == address && columns[2] == "0x0";
  });
}

std::optional<std::string> get_environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? std::optional<std::string>(value) : std::nullopt;
}

}  // namespace weft::detail::ofi
