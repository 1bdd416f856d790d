#pragma once

#include <weft/basic_listener.hpp>
#include <weft/channel_options.hpp>
#include <weft/detail/default_fabric.hpp>
#include <weft/detail/rebound.hpp>
#include <weft/stream.hpp>

#include <memory>
#include <utility>

namespace weft {

/// Accepts connections as `stream` objects. If its address is `0.0.0.0` or `::`, the listener serves every NIC port.
/// It inherits its operations from `basic_listener`.
///
/// Up to 256 handshakes run in the background, each with a ten-second timeout, so a client that is silent or does not
/// use weft delays no other client. Up to 4096 connections wait for an accept.
///
/// @par Thread safety
/// Distinct objects: safe. Shared objects: unsafe.
class stream_listener : public basic_listener<stream> {
 public:
  /// Lets `as_default_on` change the listener's default completion token.
  template <class Executor>
  struct rebind_executor {
    /// A `stream_listener` whose executor has the type `Executor`, which must be constructible from `any_io_executor`.
    using other = detail::rebound_listener<stream_listener, Executor>;
  };

  /// Listens on `endpoint`. Port 0 selects a free port, which `local_address()` returns. Accepted streams use
  /// `options`.
  /// @throws setup_error The code is one of these:
  /// - `address_in_use`: the port is already bound.
  /// - `EADDRNOTAVAIL`: the address is not local.
  /// - `host_not_found`: the host name is unknown.
  /// - `invalid_argument`: an option is out of range.
  stream_listener(const fabric& fabric, const address& endpoint, const channel_options& options = {})
      : stream_listener(fabric, fabric.get_executor(), endpoint, options) {}

  /// Listens on `endpoint`, like a `tcp::acceptor` that is constructed from an executor. All objects that are
  /// constructed from an executor of one `io_context` share a fabric with the default options. Handlers with no
  /// associated executor run on `executor`.
  /// @throws setup_error The fabric cannot be opened, the port is already bound, the address is not local, or an option
  /// is out of range.
  template <class = void>  // Defers the instantiation of `asio_reactor`.
  stream_listener(const executor_type& executor, const address& endpoint, const channel_options& options = {})
      : stream_listener(detail::default_fabric::get_or_create(executor), executor, endpoint, options) {}

  /// Listens on `endpoint`. Port 0 selects a free port, which `local_address()` returns. Accepted streams use
  /// `options`.
  /// @param[out] ec On a failure, the listener is closed, and `ec` is one of these:
  /// - `address_in_use`: the port is already bound.
  /// - `EADDRNOTAVAIL`: the address is not local.
  /// - `host_not_found`: the host name is unknown.
  /// - `invalid_argument`: an option is out of range.
  stream_listener(const fabric& fabric, const address& endpoint, const channel_options& options, error_code& ec)
      : basic_listener(fabric, fabric.get_executor(),
                       detail::invoke_or_set_error(ec, [&] { return make_core(fabric, endpoint, options); })) {}

  /// Listens on `endpoint`. Port 0 selects a free port, which `local_address()` returns. Accepted streams use the
  /// default options.
  /// @param[out] ec On a failure, the listener is closed, and `ec` is one of these:
  /// - `address_in_use`: the port is already bound.
  /// - `EADDRNOTAVAIL`: the address is not local.
  /// - `host_not_found`: the host name is unknown.
  stream_listener(const fabric& fabric, const address& endpoint, error_code& ec)
      : stream_listener(fabric, endpoint, channel_options(), ec) {}

 private:
  stream_listener(const fabric& fabric, executor_type executor, const address& endpoint, const channel_options& options)
      : basic_listener(fabric, std::move(executor),
                       detail::invoke_or_throw([&] { return make_core(fabric, endpoint, options); })) {}

  static std::shared_ptr<detail::listener_core> make_core(const fabric& fabric, const address& endpoint,
                                                          const channel_options& options) {
    return detail::make_channel_listener_core(detail::access::core(fabric), detail::access::value(endpoint),
                                              detail::framing::bytes, options);
  }
};

}  // namespace weft
