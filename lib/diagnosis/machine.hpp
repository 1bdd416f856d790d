#pragma once

#include <weft/survey.hpp>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

// Reads the state of this machine and process, without caching and without libfabric.
namespace weft::detail::ofi {

/// Returns the RDMA ports, once for each of their interfaces, followed by the other interfaces.
std::vector<nic_port> get_nic_ports();

/// Such as "port 1 of mlx5_0 (ib0)" or "eth0".
std::string format_port_name(const nic_port& port);

struct device_file {
  std::string path;
  int error = 0;  ///< The `errno` of `open`.
};

/// Returns the first device file that verbs needs for `device` and that this process cannot open.
std::optional<device_file> find_unusable_device_file(const std::string& device);

/// Whether libibverbs has loaded a driver for any device.
bool is_verbs_driver_loaded();

/// Whether the kernel's ARP request for the IPv4 `address` has had no response.
bool is_neighbour_unresolved(const std::string& address);

/// Returns the file name of the library or program that is mapped at `address`.
std::string find_mapped_file(std::uintptr_t address);

/// Returns `nullopt` if the variable is not set.
std::optional<std::string> get_environment_variable(const char* name);

}  // namespace weft::detail::ofi
