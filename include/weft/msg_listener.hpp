#pragma once

#include <weft/basic_listener.hpp>
#include <weft/connection_request.hpp>
#include <weft/msg_endpoint.hpp>

#include <memory>
#include <tuple>
#include <utility>

namespace weft {

/// Accepts connections as `msg_endpoint` objects. If its address is `0.0.0.0` or `::`, the listener serves every NIC
/// port, including ports that get an address later. It inherits most of its operations from `basic_listener`.
///
/// The listener responds to requests only while an accept is pending. Up to 4096 requests can wait for an accept. After
/// `close()`, the port can be bound again immediately.
///
/// @par Thread safety
/// Distinct objects: safe. Shared objects: unsafe.
class msg_listener : public basic_listener<msg_endpoint> {
 public:
  /// Listens on `endpoint`. Port 0 selects a free port, which `local_address()` returns.
  /// @throws setup_error The code is one of these:
  /// - `address_in_use`: the port is already bound.
  /// - `EADDRNOTAVAIL`: the address is not local.
  /// - `host_not_found`: the host name is unknown.
  msg_listener(const fabric& fabric, const address& endpoint)
      : basic_listener(fabric, fabric.get_executor(),
                       detail::invoke_or_throw([&] { return make_core(fabric, endpoint); })) {}

  /// Listens on `endpoint`. Port 0 selects a free port, which `local_address()` returns.
  /// @param[out] ec On a failure, the listener is closed, and `ec` is one of these:
  /// - `address_in_use`: the port is already bound.
  /// - `EADDRNOTAVAIL`: the address is not local.
  /// - `host_not_found`: the host name is unknown.
  msg_listener(const fabric& fabric, const address& endpoint, error_code& ec)
      : basic_listener(fabric, fabric.get_executor(),
                       detail::invoke_or_set_error(ec, [&] { return make_core(fabric, endpoint); })) {}

  /// Waits for a connection request, so that the caller can inspect it before accepting or rejecting it.
  ///
  /// @par Completion signature
  /// `void(error_code, connection_request)`
  /// @par Errors
  /// - `operation_aborted`: the operation was cancelled, or the listener was closed meanwhile.
  /// - `bad_descriptor`: the listener was already closed.
  /// - `no_such_device`: the listener has lost its device.
  ///
  /// Descriptor exhaustion is counted in `stats()`, and the wait continues.
  /// @par Cancellation
  /// All cancellation types work. No request is lost.
  template <class Token = boost::asio::deferred_t>
  auto async_next_request(Token&& token = {}) {
    return handle_.launch<request_op>(std::forward<Token>(token),
                                      [](detail::listener_core& core, request_op& op) { core.await_request(op); });
  }

 private:
  struct request_op : detail::listener_wait_op {
    using signature = void(error_code, connection_request);

    std::tuple<error_code, connection_request> make_arguments() {
      const auto owner = std::move(listener);
      auto request = owner ? owner->take_request(*this) : nullptr;
      return {detail::to_error_code(result),
              detail::access::make<connection_request>(detail::access::make<fabric>(listener_fabric), listener_executor,
                                                       std::move(request))};
    }
  };

  static std::shared_ptr<detail::listener_core> make_core(const fabric& fabric, const address& endpoint) {
    return detail::make_msg_listener_core(detail::access::core(fabric), detail::access::value(endpoint));
  }
};

}  // namespace weft
