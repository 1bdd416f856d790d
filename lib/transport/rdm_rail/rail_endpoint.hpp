#pragma once

#include <list>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "transport/rdm/rdm_ep.hpp"
#include "transport/rdm_rail/wire.hpp"

namespace weft::detail::rdm {

class peer_path;

/// An RDM endpoint for rails. It keeps receives posted, and dispatches each message to the member path with its token.
///
/// A send to a stopped or dead peer may never complete. Each member therefore has one reserved slot in the provider's
/// send queue, and gets more only while slots are free.
class rail_endpoint final : private rdm_ep::owner {
 public:
  /// `packets`: shared by the packets of many rails. `access`: the remote access of one bulk rail.
  enum class purpose { packets, access };

  /// Throws `failure`.
  rail_endpoint(engine& io_engine, ofi::rdm_candidate candidate, purpose endpoint_purpose);
  ~rail_endpoint() { close(); }

  /// After this returns, the provider accesses no memory through this endpoint.
  void close() noexcept;

  [[nodiscard]] rdm_ep& get_ep() noexcept { return ep_; }
  /// Excludes the trailer.
  [[nodiscard]] std::size_t get_max_message_size() const noexcept {
    return candidate_.traits.has_long_eager_messages ? long_message_size : rail_packet_size;
  }
  /// A candidate for opening another endpoint on the same NIC.
  [[nodiscard]] ofi::rdm_candidate duplicate_candidate() const { return candidate_.duplicate(); }

  [[nodiscard]] bool can_add_member() const noexcept {
    return !is_retired_ && member_count_ + orphaned_count_ < send_slot_count_ / 2 && has_free_send_slot() &&
           partial_receive_count_ < ep_.get_max_receives() / 2;
  }
  /// Distinguishes this endpoint from earlier ones that had its address.
  [[nodiscard]] std::uint64_t get_instance_id() const noexcept { return instance_id_; }
  /// Records a peer. Returns false if this endpoint cannot reach it, because it has known another instance at
  /// `address`. The endpoint is then retired: it serves its members, but gets no new ones.
  [[nodiscard]] bool try_add_peer(const location& address, std::uint64_t instance_id);
  [[nodiscard]] bool is_retired() const noexcept { return is_retired_; }
  [[nodiscard]] bool has_members() const noexcept { return member_count_ > 0; }
  rail_token add_member(peer_path& member);
  void remove_member(rail_token token) noexcept;
  /// Takes over `posted`, all of a member's incomplete sends.
  void orphan_sends(packet_list& posted) noexcept;

  // Each of a member's concurrent sends after the first needs a slot.
  [[nodiscard]] bool has_free_send_slot() const noexcept {
    return member_count_ + orphaned_count_ + extra_sends_ < send_slot_count_;
  }
  void acquire_send_slot() noexcept { ++extra_sends_; }
  void release_send_slot() noexcept { --extra_sends_; }

 private:
  template <void (rail_endpoint::*Function)(packet&, const completion&)>
  using handler = member_handler<rail_endpoint, packet, Function>;

  void refill_receives() override;
  void on_queue_deadlocked() noexcept override {}
  packet_ptr try_allocate_slot() noexcept;
  void on_received(packet& slot, const completion& entry);
  void on_orphaned_send(packet& slot, const completion& entry);

  ofi::rdm_candidate candidate_;
  rdm_ep ep_;
  const std::size_t slot_size_;
  const std::size_t min_receives_;
  const std::size_t send_slot_count_;
  const std::uint64_t instance_id_;
  handler<&rail_endpoint::on_received> receive_handler_{*this};
  handler<&rail_endpoint::on_orphaned_send> orphaned_send_handler_{*this};

  std::vector<peer_path*> member_slots_;  // Null if free. The size is the peak number of members.
  std::vector<std::uint32_t> free_member_slots_;
  std::size_t member_count_ = 0;
  std::size_t extra_sends_ = 0;
  std::size_t orphaned_count_ = 0;  // Incomplete sends that no member waits for.

  packet_list orphaned_sends_;
  packet_list posted_;                     // The posted receives.
  std::size_t partial_receive_count_ = 0;  // Receives that a peer has partly filled. A dead peer never completes them.
  packet_list unposted_;
  std::size_t receive_count_ = 0;                                  // The total of `posted_` and `unposted_`.
  std::unordered_map<std::string, std::uint64_t> peer_instances_;  // By address, if the provider keeps packet numbers.
  bool is_retired_ = false;
  bool is_closed_ = false;
};

/// A fabric's endpoints for rails.
class rail_endpoints {
 public:
  explicit rail_endpoints(engine& io_engine) noexcept : engine_(io_engine) {}

  /// Finds or opens an endpoint with capacity for a rail on `path`, whose bootstrap connection is bound to
  /// `local_address`. Throws `failure`.
  rail_endpoint& get_shared_endpoint(const location& local_address, std::size_t path);

  /// The number of bulk rails that have a dedicated endpoint.
  std::size_t dedicated_count = 0;

 private:
  struct shared_entry {
    std::string host;
    std::size_t path;
    std::string nic;
    std::shared_ptr<rail_endpoint> endpoint;
  };

  engine& engine_;
  std::list<shared_entry> shared_entries_;
};

}  // namespace weft::detail::rdm
