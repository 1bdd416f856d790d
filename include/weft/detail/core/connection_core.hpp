#pragma once

#include <weft/detail/core/memory_core.hpp>
#include <weft/detail/core/object_core.hpp>
#include <weft/limits.hpp>
#include <weft/stats.hpp>

#include <string>

namespace weft::detail {

/// The properties of a connection. They remain readable after it has closed.
struct connection_info {
  location local;
  location remote;
  std::string provider;
  std::string nic;
  std::string error_text;
  weft::limits limits;
  std::string peer_identity;  ///< From the peer's certificate, if it has one.
};

/// The compiled implementation of a connected I/O object.
class connection_core : public object_core {
 public:
  virtual void bind(const location& source) = 0;
  virtual connection_info get_connection_info() = 0;
  virtual traffic_stats stats() = 0;

  /// Throws `failure`.
  virtual std::shared_ptr<grant_core> expose(segment memory, remote_access rights) = 0;
  virtual void start_access(remote_transfer& op) = 0;
};

}  // namespace weft::detail
