#pragma once

#include <weft/basic_listener.hpp>
#include <weft/channel.hpp>
#include <weft/channel_options.hpp>

#include <memory>

namespace weft {

/// Accepts connections as `channel` objects. If its address is `0.0.0.0` or `::`, the listener serves every NIC port.
/// It inherits its operations from `basic_listener`.
///
/// Up to 256 handshakes run in the background, each with a ten-second timeout, so a client that is silent or does not
/// use weft delays no other client. Up to 4096 connections wait for an accept.
///
/// @par Thread safety
/// Distinct objects: safe. Shared objects: unsafe.
class channel_listener : public basic_listener<channel> {
 public:
  /// Listens on `endpoint`. Port 0 selects a free port, which `local_address()` returns. Accepted channels use
  /// `options`.
  /// @throws setup_error The code is one of these:
  /// - `address_in_use`: the port is already bound.
  /// - `EADDRNOTAVAIL`: the address is not local.
  /// - `host_not_found`: the host name is unknown.
  /// - `invalid_argument`: an option is out of range.
  channel_listener(const fabric& fabric, const address& endpoint, const channel_options& options = {})
      : basic_listener(fabric, fabric.get_executor(),
                       detail::invoke_or_throw([&] { return make_core(fabric, endpoint, options); })) {}

  /// Listens on `endpoint`. Port 0 selects a free port, which `local_address()` returns. Accepted channels use
  /// `options`.
  /// @param[out] ec On a failure, the listener is closed, and `ec` is one of these:
  /// - `address_in_use`: the port is already bound.
  /// - `EADDRNOTAVAIL`: the address is not local.
  /// - `host_not_found`: the host name is unknown.
  /// - `invalid_argument`: an option is out of range.
  channel_listener(const fabric& fabric, const address& endpoint, const channel_options& options, error_code& ec)
      : basic_listener(fabric, fabric.get_executor(),
                       detail::invoke_or_set_error(ec, [&] { return make_core(fabric, endpoint, options); })) {}

  /// Listens on `endpoint`. Port 0 selects a free port, which `local_address()` returns. Accepted channels use the
  /// default options.
  /// @param[out] ec On a failure, the listener is closed, and `ec` is one of these:
  /// - `address_in_use`: the port is already bound.
  /// - `EADDRNOTAVAIL`: the address is not local.
  /// - `host_not_found`: the host name is unknown.
  channel_listener(const fabric& fabric, const address& endpoint, error_code& ec)
      : channel_listener(fabric, endpoint, channel_options(), ec) {}

 private:
  static std::shared_ptr<detail::listener_core> make_core(const fabric& fabric, const address& endpoint,
                                                          const channel_options& options) {
    return detail::make_channel_listener_core(detail::access::core(fabric), detail::access::value(endpoint),
                                              detail::framing::messages, options);
  }
};

}  // namespace weft
