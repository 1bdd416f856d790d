#pragma once

#include <cstddef>
#include <string>

#include "kv/service.hpp"

namespace kv {

struct server_settings {
  std::string metrics_address;  ///< Empty for none.
  std::size_t capacity = std::size_t{4} << 30U;
};

/// Returns after SIGINT or SIGTERM once in-flight calls have completed, or on a second signal.
asio::awaitable<void> serve(weft::fabric fabric, weft::address address, server_settings settings);

}  // namespace kv
