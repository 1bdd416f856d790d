#pragma once

#include <cstdint>

namespace weft::detail {

/// `high` is for a TLS handshake that will probably succeed. It affects only the order of work.
enum class handshake_priority : std::uint8_t { high, low };

}  // namespace weft::detail
