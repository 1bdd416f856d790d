#pragma once

#include <rdma/fabric.h>

#include <cstdint>
#include <string_view>

namespace weft::detail::ofi {

/// The libfabric API version that weft is written against.
inline constexpr std::uint32_t api_version = FI_VERSION(1, 17);

/// Whether the loaded libfabric is version `major`.`minor` or later.
inline bool is_libfabric_at_least(unsigned major, unsigned minor) noexcept {
  return fi_version() >= FI_VERSION(major, minor);
}

/// `provider` without its utility provider: "tcp" for "tcp;ofi_rxm".
inline std::string_view get_core_name(std::string_view provider) noexcept {
  return provider.substr(0, provider.find(';'));
}

/// The API version to request from `provider`.
std::uint32_t get_api_version(std::string_view provider) noexcept;

/// Sets defaults for the environment variables that `provider` needs. If `provider` is empty or `include_defaults` is
/// set, also does so for the default providers. Most variables take effect only before libfabric is initialized.
void prepare_environment(std::string_view provider, bool include_defaults = false);

}  // namespace weft::detail::ofi
