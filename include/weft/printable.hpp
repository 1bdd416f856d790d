#pragma once

#include <weft/detail/check_toolchain.hpp>

#include <string>
#include <string_view>

namespace weft {

/// Makes a peer's text safe for a terminal or a log. Each backslash is doubled, and every byte that is not printable
/// ASCII becomes `\xNN`.
std::string printable(std::string_view text);

}  // namespace weft
