#pragma once

#include <cstddef>

#include "on_asio/implementations.hpp"

namespace bench::on_asio {

/// A Beast server with a time limit on each request, and a client that only writes and reads fixed texts.
/// Each response has a body of `session::size()` bytes. On a `stream` or a TCP socket.
implementation http_requests(const configuration& config, std::size_t connections);

}  // namespace bench::on_asio
