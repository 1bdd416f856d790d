#pragma once

#include <weft/detail/core/connection_core.hpp>
#include <weft/detail/core/listener_core.hpp>

#include <memory>
#include <string_view>

struct fid_ep;

namespace weft::detail {

/// The compiled implementation of a `msg_endpoint`.
class msg_core : public connection_core {
 public:
  virtual void connect(operation& op, const location& peer, std::string_view private_data) = 0;
  virtual void accept(operation& op, const std::shared_ptr<request_core>& request, std::string_view private_data) = 0;
  /// Accepts after the current handler returns, so that the receives that it starts are posted first.
  virtual void accept_deferred(operation& op, std::shared_ptr<request_core> request, std::string private_data) = 0;
  virtual void send(transfer& op) = 0;
  virtual void receive(transfer& op) = 0;
  virtual void shutdown(operation& op) = 0;

  /// Valid until the next connect.
  virtual std::string_view private_data() = 0;
  virtual fid_ep* native_handle() = 0;
};

std::shared_ptr<msg_core> make_msg_core(const std::shared_ptr<fabric_core>& fabric);

/// Throws `failure`.
std::shared_ptr<listener_core> make_msg_listener_core(const std::shared_ptr<fabric_core>& fabric,
                                                      const location& local_address);

}  // namespace weft::detail
