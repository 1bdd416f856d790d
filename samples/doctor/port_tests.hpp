#pragma once

#include <string>
#include <vector>

#include "report.hpp"

namespace doctor {

/// Tests a local connection and transfer for each connected provider on each usable port.
/// @param filter Comma-separated interfaces, devices or addresses. Empty selects all.
std::vector<port_test> test_ports(const weft::survey& machine, const std::string& filter);

}  // namespace doctor
