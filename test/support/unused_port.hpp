#pragma once

#include <cstdint>

namespace weft::test {

/// Returns a port that has no listener, and that neither the kernel nor a test in another process assigns.
///
/// For a server that starts late, restarts or never starts. An ephemeral port is unsuitable: once it is closed, the
/// next socket may get it.
std::uint16_t reserve_unused_port();

}  // namespace weft::test
