#pragma once

#include <weft/detail/check_toolchain.hpp>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

struct fi_info;

namespace weft {

/// A report on which providers can serve a request, and why each of the others cannot.
struct diagnosis {
  /// A reason why a provider cannot serve the request. docs/troubleshooting.md has a section on each reason.
  enum class cause {
    unknown_provider,   ///< No provider has the requested name.
    not_built_in,       ///< The provider exists, but not in this libfabric.
    filtered_out,       ///< `FI_PROVIDER` or a provider's own variable hides the provider.
    no_device,          ///< The hardware, or its device file, is missing.
    no_driver,          ///< libibverbs has no driver for the RDMA device.
    no_permission,      ///< This user may not open the device, or bind the port number.
    port_down,          ///< The NIC port has no link, or is disabled.
    no_ip_address,      ///< The NIC port has no IP address.
    unknown_interface,  ///< The provider has no interface or domain with the requested name.
    host_not_found,     ///< The host name has no address.
    address_not_local,  ///< The source address is not this machine's, or not on a port of the provider's.
    address_in_use,     ///< The port number is already bound.
    no_route,           ///< No route leads to the destination, or none through a port of the provider's.
    endpoint_type,      ///< The provider lacks the endpoint type in `ep_attr->type`.
    capability,         ///< The provider lacks some bits of `caps`.
    mode,               ///< The provider requires bits that `mode` lacks.
    mr_mode,            ///< The provider requires bits that `mr_mode` lacks, or rejects a legacy mode.
    attribute,          ///< The provider cannot meet a hint such as progress, threading or ordering.
    size_limit,         ///< A size or count exceeds the provider's or the device's limit.
    memlock_limit,      ///< The limit on locked memory, `RLIMIT_MEMLOCK`, is too low.
    descriptor_limit,   ///< The limit on open files, `RLIMIT_NOFILE`, is too low.
    api_version,        ///< The loaded libfabric is older than the requested version.
    unexplained,        ///< No other cause applies. The text of the finding has the details.
  };

  /// One problem that prevents a provider from serving a request.
  struct finding {
    /// The cause of the problem, as a value that a program can test.
    cause kind = cause::unexplained;
    /// The subjects of the finding, as libfabric or the system names them, such as `FI_TAGGED`, `tx_attr.size`,
    /// `mlx5_0` and `FI_PROVIDER`.
    std::vector<std::string> subjects;
    std::string problem;  ///< The problem, as a sentence without a final period.
    std::string cure;     ///< The fix, as a sentence without a final period. It may be empty.

    /// Returns `problem` followed by `cure`, on one line.
    [[nodiscard]] std::string text() const;

    bool operator==(const finding&) const = default;
  };

  /// The result for one provider: whether it can serve a request. A layered provider, such as `verbs;ofi_rxm`, counts
  /// as a separate provider.
  struct verdict {
    std::string provider;
    /// Everything that must change for the provider to serve the request. The findings name a minimal set of
    /// `fi_getinfo` hints.
    std::vector<finding> findings;
    /// The domains that serve the request, if the verdict has no findings.
    std::vector<std::string> domains;

    /// Returns whether the provider can serve the request.
    [[nodiscard]] bool matches() const noexcept { return findings.empty(); }
  };

  /// One verdict for each provider. The matching providers come first, best first. The others follow, starting with the
  /// one that the caller most likely intended.
  std::vector<verdict> verdicts;

  /// Returns whether any provider can serve the request.
  [[nodiscard]] bool satisfied() const noexcept { return !verdicts.empty() && verdicts.front().matches(); }

  /// Returns the verdict on one provider. If that provider was not considered, the result is null.
  [[nodiscard]] const verdict* find(std::string_view provider) const noexcept;

  /// Returns one line on the first provider in `verdicts`. The line gives the cause and how to fix it, or says that the
  /// provider matches.
  [[nodiscard]] std::string summary() const;

  /// Returns one line for each provider. The line gives the cause and how to fix it, or says that the provider matches.
  /// Providers with the same findings share a line.
  [[nodiscard]] std::string text() const;
};

/// Returns the name of a `diagnosis::cause` as text, such as `port_down`.
std::string_view to_string(diagnosis::cause value) noexcept;

/// Explains the result of `fi_getinfo` for the same arguments. The function needs neither a `fabric` nor Boost.
///
/// It repeats the query with fewer hints, and inspects the machine's devices, addresses, routes and limits. It is
/// stricter than `fi_getinfo`: an `fi_info` entry that could not be opened, or could not reach an IP address, is not a
/// match. It sends nothing to the destination, so it does not detect whether a peer is up.
///
/// The call blocks for less than a second, plus name resolution if `node` is a host name. It is thread-safe, and
/// modifies neither `hints` nor the environment. `hints` may be null.
diagnosis diagnose(std::uint32_t version, const char* node, const char* service, std::uint64_t flags,
                   const fi_info* hints);

/// Explains the result of `fi_getinfo` for `hints`, with no node or service, for the API version that weft uses. The
/// function needs neither a `fabric` nor Boost.
///
/// The call blocks for less than a second. It is thread-safe, and modifies neither `hints` nor the environment. `hints`
/// may be null.
diagnosis diagnose(const fi_info* hints);

}  // namespace weft
