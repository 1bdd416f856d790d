#pragma once

#include <weft/detail/core/channel_core.hpp>
#include <weft/peer_change.hpp>
#include <weft/rdm_options.hpp>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

struct fid_ep;

namespace weft::detail {

/// The representation of a `peer`.
struct peer_identity {
  location address;
  incarnation endpoint = incarnation::unknown;  ///< The endpoint that created this identity.

  // Only that endpoint accesses these.
  std::uint32_t slot = 0;  ///< A hint: the peer's last known index.
  bool is_removed = false;
  std::optional<std::string> authenticated_name{};  ///< The TLS identity of the peer's first link.
};

using peer_handle = std::shared_ptr<peer_identity>;

inline bool is_same_peer(const peer_handle& a, const peer_handle& b) noexcept {
  return a == b || (a && b && a->address == b->address);
}

/// A tagged send or receive, or a flush, whose `kind` is `fence`. A receive matches on `tag` and `peer`, and on
/// completion they hold the message's values.
struct tagged_transfer : transfer {
  std::uint64_t tag = 0;
  std::uint64_t ignored_bits = 0;
  peer_handle peer;
  std::int64_t sequence = 0;   ///< Belongs to the queue that holds the operation.
  bool is_allocating = false;  ///< Whether a receive returns its message in `bytes`.
  message_bytes bytes;
};

struct event_operation : transfer {
  peer_handle peer;
  peer_change change = peer_change::joined;
};

/// The properties of an endpoint. They remain readable after it has closed.
struct rdm_info {
  location local;
  std::string provider;
  std::string nic;
  std::string error_text;
  weft::limits limits;
  std::size_t peer_count = 0;
};

/// The compiled implementation of an `rdm_endpoint`.
class rdm_core : public object_core {
 public:
  /// Throws `failure`.
  virtual peer_handle add_peer(const location& address) = 0;
  virtual void remove_peer(const peer_handle& peer) = 0;

  /// Also takes a flush.
  virtual void send(tagged_transfer& op) = 0;
  virtual void receive(tagged_transfer& op) = 0;
  virtual void start_access(remote_transfer& op, const peer_handle& peer) = 0;
  virtual void await_event(event_operation& op) = 0;

  /// Throws `failure`.
  virtual std::shared_ptr<grant_core> expose(segment memory, remote_access rights) = 0;

  virtual std::string get_peer_identity(const peer_handle& peer) = 0;
  virtual rdm_info get_info() = 0;
  virtual traffic_stats stats() = 0;
  virtual fid_ep* native_handle() = 0;
};

/// Throws `failure`.
std::shared_ptr<rdm_core> make_rdm_core(const std::shared_ptr<fabric_core>& fabric,
                                        const std::optional<location>& local_address, const rdm_options& options);

}  // namespace weft::detail
