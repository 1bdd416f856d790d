#pragma once

#include <functional>

#include "channel/connection.hpp"

namespace weft::detail {

/// Creates a connection of a derived class. Called under the lock of the fabric that will own the connection.
using connection_factory = std::function<std::shared_ptr<connection>(engine&, const protocol::negotiated_parameters&)>;

/// Creates a listener whose connections bypass the accept queue: each manages itself from `connection::on_established`
/// on. Throws `failure`.
std::shared_ptr<listener_core> listen_for_connections(const std::shared_ptr<engine>& io_engine,
                                                      const location& listen_address, const channel_options& options,
                                                      connection_factory factory);

}  // namespace weft::detail
