#pragma once

#include <sys/random.h>

#include <cerrno>
#include <cstdint>

#include "base/descriptor.hpp"

namespace weft::detail {

/// A cryptographically random, nonzero number.
inline std::uint64_t generate_secret() {
  std::uint64_t value = 0;
  while (value == 0) {
    if (::getrandom(&value, sizeof value, 0) < 0 && errno != EINTR) throw make_system_failure("getrandom failed");
  }
  return value;
}

}  // namespace weft::detail
