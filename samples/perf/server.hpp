#pragma once

#include <weft/address.hpp>
#include <weft/fabric_options.hpp>

#include <boost/asio/awaitable.hpp>

#include <cstddef>

namespace perf {

/// Serves clients until it is stopped. Client threads are assigned round-robin to `thread_count` workers.
boost::asio::awaitable<void> run_server(weft::fabric_options options, weft::address address, std::size_t thread_count);

}  // namespace perf
