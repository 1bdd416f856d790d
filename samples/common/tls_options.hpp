#pragma once

#include <weft/fabric_options.hpp>

#include "common/command_line.hpp"

namespace sample {

/// Adds a group with an option for each field of `options`.
void add_tls_options(command& command_line, weft::tls_options& options);

}  // namespace sample
