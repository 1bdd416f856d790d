// Runs coroutines as the server and client of an implementation.

#pragma once

#include <weft/fabric.hpp>

#include <boost/asio/any_io_executor.hpp>
#include <boost/asio/awaitable.hpp>
#include <boost/asio/io_context.hpp>

#include <functional>
#include <optional>

#include "harness/session.hpp"
#include "on_asio/implementations.hpp"

namespace bench::on_asio {

namespace asio = boost::asio;

/// The context of a coroutine. Everything that it refers to outlives every coroutine.
struct environment {
  session& run;
  const configuration& config;
  asio::io_context& context;
  const std::optional<weft::fabric>& fabric;  ///< None for a TCP socket.

  /// Starts `coroutine` concurrently. Its exception fails the run, unless the run is finished.
  void spawn(asio::awaitable<void> coroutine) const { spawn(std::move(coroutine), context.get_executor()); }
  void spawn(asio::awaitable<void> coroutine, const asio::any_io_executor& executor) const;
};

using entry_point = std::function<asio::awaitable<void>(environment)>;

/// Each side stops when its coroutine returns or the run is finished.
implementation make_implementation(const configuration& config, const entry_point& server, const entry_point& client);

}  // namespace bench::on_asio
