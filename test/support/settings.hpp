// Environment variables of the tests and of libfabric.

#pragma once

#include <cstdint>
#include <cstdlib>
#include <string>

namespace weft::test {

inline std::uint64_t get_env_integer(const char* name, std::uint64_t default_value) {
  const char* value = std::getenv(name);
  return value ? std::stoull(value) : default_value;
}

/// By default each ofi_rxm endpoint touches about 70 MB of buffers when it opens. The samples' tests keep the default.
inline bool use_small_rxm_queues() { return ::setenv("FI_OFI_RXM_MSG_RX_SIZE", "128", 0) == 0; }

}  // namespace weft::test
