#pragma once

#include <cstddef>
#include <memory>

#include "on_asio/environment.hpp"

namespace bench::on_asio {

/// Open connections, each with a receive posted, as in a server.
struct idle_set {
  std::shared_ptr<void> connections;
  double heap_bytes = 0;  ///< Without the `warm_up_connections`.
};

/// Opens `idle_count` `msg_endpoint`s or `channel`s, and returns when the other process has done so too.
asio::awaitable<idle_set> open_idle_connections(environment env, side local_side);

}  // namespace bench::on_asio
