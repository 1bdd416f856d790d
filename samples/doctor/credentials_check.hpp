#pragma once

#include <weft/fabric_options.hpp>

#include <optional>

#include "report.hpp"

namespace doctor {

/// Loads the credentials as a program would, and verifies a certificate as a peer with the same `ca_file` would.
/// Returns nullopt if there are none.
std::optional<credentials_check> check_credentials(const weft::tls_options& options);

}  // namespace doctor
