// Errors of individual calls. Errors that require inspecting the host are in lib/diagnosis.

#pragma once

#include <weft/detail/core/status.hpp>
#include <weft/diagnosis.hpp>
#include <weft/survey.hpp>

#include <optional>
#include <string>

namespace weft::detail::ofi {

using cause = diagnosis::cause;
using finding = diagnosis::finding;
using verdict = diagnosis::verdict;
using notice = survey::notice;

/// Removes a trailing full stop from `text`, as in all other error texts.
failure make_failure(status code, std::string text, const diagnosis& report);
failure make_failure(status code, const std::string& provider, const finding& reason);

finding make_unexplained_finding(std::string problem);
finding make_unknown_host_finding(const std::string& name);

/// Returns the failure if descriptor or locked-memory exhaustion caused `code`. Without descriptors, libfabric returns
/// arbitrary errors and the host appears to have no ports.
std::optional<failure> explain_resource_exhaustion(status code, const std::string& provider = {});

/// Explains a failure to pin memory. Returns nullopt if RLIMIT_MEMLOCK does not apply, or if `bytes` more would fit.
/// @param bytes Zero if unknown.
std::optional<finding> explain_memlock_limit(std::uint64_t bytes);

finding make_descriptor_limit_finding();

inline constexpr const char* memlock_remedy =
    "Raise it with ulimit -l, memlock in /etc/security/limits.conf or LimitMEMLOCK= in a systemd unit";

/// Explains any failed libfabric call. The text begins with "cannot " + `action`.
failure explain_call_failure(long result, std::string_view action);

/// Explains a failed registration of `size` bytes. `result` is the return value of `fi_mr_reg`.
failure explain_registration_failure(int result, std::size_t size);

}  // namespace weft::detail::ofi
