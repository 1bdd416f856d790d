#pragma once

#include <weft/detail/core/location.hpp>

#include <rdma/fi_domain.h>

#include <map>
#include <optional>
#include <string>

#include "engine/engine.hpp"
#include "ofi/quirks/region_name.hpp"
#include "ofi/quirks/uninitialized_request.hpp"
#include "transport/rdm/discovery.hpp"

namespace weft::detail::rdm {

/// An endpoint's address vector. Peers are inserted on first use, and removed some time after their last use.
class address_vector {
  /// Tests whether a peer's host responds, for providers whose posts would otherwise block on a dead host.
  struct host_probe {
    bool is_in_progress = false;
    bool was_unresponsive = false;
    clock::time_point valid_until;
  };

  ///     idle       -> connecting   a post is attempted
  ///     connecting -> reached      a post succeeds
  ///     any        -> idle         the entry is being removed
  enum class connect_state : std::uint8_t { idle, connecting, reached };

  struct entry {
    fi_addr_t fabric_address = FI_ADDR_NOTAVAIL;
    ofi::region_mutex::pointer mutex;
    bool is_in_other_pid_namespace = false;
    unsigned reference_count = 0;
    connect_state state = connect_state::idle;
    bool last_post_failed = false;
    bool may_connect = true;  // Whether the next post may have to establish a connection.
    std::shared_ptr<host_probe> probe;
  };
  using entries = std::map<std::string, entry>;  // Keyed by the provider's native address.

 public:
  /// A counted reference to the entry for an address, whichever endpoint is bound there.
  class route {
   public:
    route(address_vector& table, const location& address) noexcept : table_(table), address_(address) {}
    route(const route&) = delete;
    route& operator=(const route&) = delete;
    ~route() { release(); }

    /// Returns `FI_ADDR_NOTAVAIL` if the peer has not started, and so cannot be inserted yet. Throws `failure`.
    fi_addr_t get_fabric_address() { return entry_ ? entry_->second.fabric_address : insert_peer(); }

    /// Calls `post` with the peer's fabric address and returns its result, or `-FI_EAGAIN` if posting is not possible
    /// now. Throws `failure`.
    template <class Post>
    long try_post(Post post) {
      if (get_fabric_address() == FI_ADDR_NOTAVAIL) return -FI_EAGAIN;
      entry& peer = entry_->second;
      if (peer.may_connect && !table_.can_post_without_blocking(*entry_)) return -FI_EAGAIN;
      long result = -FI_EAGAIN;
      if (const ofi::region_mutex::guard lock(peer.mutex.get()); lock) {
        if (peer.state == connect_state::idle) table_.set_state(peer, connect_state::connecting);
        if (table_.settings_.traits.uses_uninitialized_request) ofi::preset_request_pointer();
        result = post(peer.fabric_address);
      }
      peer.last_post_failed = peer.may_connect = result != 0;
      if (result == 0 && peer.state != connect_state::reached) table_.set_state(peer, connect_state::reached);
      return result;
    }

    /// A post has failed, so the connection may have been lost.
    void on_failure() noexcept {
      if (entry_) entry_->second.may_connect = true;
    }

    /// Whether a post to this peer has ever succeeded.
    [[nodiscard]] bool has_been_reached() const noexcept {
      return entry_ && entry_->second.state == connect_state::reached;
    }

    /// Releases the entry if its endpoint is known to be dead.
    void release_if_dead();
    /// Replaces the connection, for providers that keep a broken one. Do not call from a completion handler.
    void reconnect();
    /// Whether the provider would access another process through the peer's process id. Throws `failure`.
    [[nodiscard]] bool is_in_other_pid_namespace() {
      return get_fabric_address() != FI_ADDR_NOTAVAIL && entry_->second.is_in_other_pid_namespace;
    }

   private:
    fi_addr_t insert_peer();
    void release() noexcept;

    address_vector& table_;
    const location& address_;
    entries::value_type* entry_ = nullptr;
  };

  struct policy {
    ofi::rdm_traits traits;
    const ofi::region_name* local_region;  ///< Not null if the provider maps peers' memory.
    /// Whether the provider matches by peer, so that addresses must not be confused.
    bool is_plain = false;
  };

  /// Throws `failure`.
  address_vector(domain& parent_domain, completion_queue& completions, policy settings);

  [[nodiscard]] fid& native_handle() const noexcept { return handle_->fid; }

  /// Sets the endpoint that is bound to this address vector.
  void set_endpoint(fid_ep& endpoint) noexcept {
    endpoint_ = &endpoint;
    source_ = settings_.traits.connect_blocks ? ofi::get_bound_address(endpoint.fid) : std::nullopt;
  }

  /// Whether a live peer has not yet processed this endpoint's first post.
  [[nodiscard]] bool has_pending_connect() const;

  /// Call when the endpoint closes.
  void stop() noexcept {
    cleanup_timer_.cancel();
    endpoint_ = nullptr;
  }

 private:
  /// Also maintains the count of connecting peers in the local region.
  void set_state(entry& peer, connect_state state) const noexcept;
  /// Starts a `host_probe` if one is due. Throws `failure`.
  bool can_post_without_blocking(entries::value_type& peer);
  bool may_remove(entries::value_type& peer_entry);
  void remove_unused_peers();

  engine& engine_;
  completion_queue& completions_;
  policy settings_;
  ofi::handle<fid_av> handle_;
  fid_ep* endpoint_ = nullptr;
  std::optional<ofi::socket_address> source_;
  entries entries_;
  std::shared_ptr<unsigned> repeated_probe_count_ = std::make_shared<unsigned>();  // The number in progress.
  timer cleanup_timer_;
};

}  // namespace weft::detail::rdm
