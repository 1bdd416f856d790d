#pragma once

#include <weft/detail/core/connection_core.hpp>

#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace weft::detail {

/// A connection request that has been neither accepted nor rejected. Thread-safe. The destructor rejects it.
class request_core {
 public:
  virtual ~request_core() = default;
  /// Throws `failure` if `reply` exceeds the provider's private data limit.
  virtual void reject(std::string_view reply) = 0;

  location local;
  location remote;
  std::string private_data;
  std::shared_ptr<fabric_core> destination;  ///< The fabric that will own the connection.
};

struct accept_operation;

/// The compiled implementation of a listener.
///
/// An accept becomes ready when a connection is available, but dequeues it only immediately before its handler runs, so
/// a cancellation in between loses no connection.
class listener_core : public object_core {
 public:
  virtual void await_connection(accept_operation& op) = 0;
  virtual void await_request(accept_operation& op) = 0;

  /// Both return null, with the error in `op.result`, if the operation failed or was cancelled.
  virtual std::shared_ptr<connection_core> take_connection(accept_operation& op) = 0;
  virtual std::shared_ptr<request_core> take_request(accept_operation& op) = 0;
  /// Releases an operation that is destroyed before it has taken its result.
  virtual void abandon(accept_operation& op) noexcept = 0;

  virtual void spread_over(std::vector<std::shared_ptr<fabric_core>> fabrics) = 0;
  virtual std::vector<std::string> providers() = 0;
  virtual listener_stats stats() = 0;
};

struct accept_operation : operation {
  accept_operation() = default;
  ~accept_operation() {
    if (listener) listener->abandon(*this);
  }

  std::shared_ptr<listener_core> listener;  ///< Set from initiation until the result is taken.
};

}  // namespace weft::detail
