#pragma once

#include <array>
#include <memory>
#include <unordered_map>
#include <vector>

#include "base/node_allocated.hpp"
#include "base/ring_buffer.hpp"
#include "channel/protocol/framed_access.hpp"
#include "channel/protocol/notification_sender.hpp"
#include "channel/protocol/packed_access.hpp"
#include "channel/protocol/session_context.hpp"

namespace weft::detail::protocol {

/// The initiator side of a session's puts, gets, atomics and fences.
///
/// It looks up a grant's key on each bulk rail before using the grant there. A stale ticket therefore fails only its
/// own operation, and the peer knows whom to notify when it revokes the grant. Atomics are sent as frames and need no
/// provider support.
class initiator {
 public:
  initiator(session_context& context, packed_access& packed, framed_access& framed) noexcept
      : context_(context), packed_(packed), framed_(framed) {}

  /// Queues or launches `op`, whose ticket the caller has validated.
  void start(remote_transfer& op);

  /// Caches a key that arrived without a lookup, until `forget_key`. Ignored if its rail has closed.
  void adopt_key(const frame::key& key_frame) {
    if (is_bulk(key_frame.rail) && context_.bulk.find(key_frame.rail))
      keys_.try_emplace(key_frame.grant, grant_keys{{key_frame}});
  }
  /// Until `forget_key`, accesses to `grant` are copied, because the peer cannot register its memory.
  void adopt_unregistered_grant(grant_id grant) { keys_.try_emplace(grant, grant_keys{{{grant, rail_id::none}}}); }
  void forget_key(grant_id grant) noexcept { keys_.erase(grant); }

  /// Cancels `op`, which must be in flight.
  void cancel(const operation& op) { cancel_in_flight(&op, status::aborted); }
  /// Completes every pending operation with `error` as soon as its buffers are no longer in use.
  void cancel_all(status error);
  /// As `cancel_all`, and also fails later operations with `error`.
  void stop(status error);

  /// Whether `advance` has nothing to do. Accesses that only await their rail's report do not need it.
  [[nodiscard]] bool is_idle() const noexcept { return is_idle_; }
  void advance();

  [[nodiscard]] bool has_active_transfers() const noexcept { return !active_.empty(); }
  [[nodiscard]] notification_sender& get_notifications() noexcept { return notifications_; }
  [[nodiscard]] const notification_sender& get_notifications() const noexcept { return notifications_; }
  /// Appends to `rails` those that still use a cancelled access's buffers after its `reclaim_time`.
  void collect_overdue_rails(time_point now, std::vector<rail_id>& rails);
  void on_rail_lost(rail_id id) noexcept;

  // The frame handlers throw `failure`.
  void on(const frame::key& response) { on_key(response, false); }
  void on(const frame::transient_key& response) { on_key(response, true); }
  void on(const frame::result& response);
  void on(const frame::revoke& request);
  void on(const frame::flush_key& notification);

 private:
  static bool is_small(const transfer& op) noexcept { return op.size <= std::size_t{64} << 10U; }

  class access : public job, public node_allocated {
   public:
    access(initiator& owner, remote_transfer& op) noexcept
        : job(is_small(op) ? traffic_class::small_access : traffic_class::large_access, op.kind, op.buffers, op.size,
              op.offsets),
          op(op),
          owner_(owner) {}

    remote_transfer& op;
    time_point reclaim_time = never;
    bool is_launched_whole = false;  ///< Whether it is in flight as one chunk on a bulk rail.

   protected:
    const rail_state* select_rail(rail_state& main) override { return owner_.select_rail(op, main); }
    void resolve_chunk(chunk& data_chunk) override { owner_.resolve_address(*this, data_chunk); }
    void on_chunk_transferred(const chunk& data_chunk) override;
    void on_chunk_ended() override { owner_.on_chunk_ended(*this); }
    void on_chunk_dropped(const chunk& data_chunk) noexcept override;

    initiator& owner_;
  };

  /// It fails with `not_supported` unless a NIC can access its buffers, which lie in one region of device memory.
  class device_access final : public access {
   public:
    using access::access;

   private:
    void resolve_chunk(chunk& data_chunk) override;
    [[nodiscard]] bool has_device_buffers() const noexcept override { return true; }
  };

  struct grant_keys {
    std::vector<frame::key> by_rail;  // An entry whose outcome is not `ok` has a lookup in flight.
    bool is_transient = false;
  };

  /// Small and large accesses have separate queues, so that large ones never block small ones. Internal accesses have
  /// a third, since the others may be full of transfers that wait for them.
  struct queue {
    list<operation> waiting;
    std::size_t active_count = 0;
  };

  queue& get_queue(const transfer& op) noexcept { return queues_[op.is_overhead ? 2 : is_small(op) ? 0 : 1]; }
  const rail_state* select_rail(const remote_transfer& op, rail_state& main);
  [[nodiscard]] bool is_unregistered(grant_id grant) const noexcept;
  void on_key(const frame::key& response, bool is_transient);
  void release_if_idle(grant_id grant);
  void on_chunk_ended(access& access_job);
  bool complete_next();
  void complete_access(std::vector<std::unique_ptr<access>>::iterator finished);
  void complete_fences();
  void complete(remote_transfer& op, status result);
  bool try_launch_whole(remote_transfer& op);
  bool try_start(remote_transfer& op);
  access& add_access(remote_transfer& op);
  bool try_delegate(access& access_job);
  void resolve_address(access& access_job, chunk& data_chunk);
  void launch(access& access_job, chunk& data_chunk, const frame::key& key_frame);
  [[nodiscard]] std::optional<rma_address> find_flush_key(rail_id rail) const noexcept;
  /// Cancels `op`, or every operation in flight if it is null.
  void cancel_in_flight(const operation* op, status error);
  void acknowledge_revokes();

  session_context& context_;
  packed_access& packed_;
  framed_access& framed_;
  notification_sender notifications_{context_};
  std::array<queue, 3> queues_;
  list<operation> fences_;
  std::size_t last_sequence_ = 0;
  bool is_idle_ = true;
  std::vector<std::unique_ptr<access>> active_;
  ring_buffer<atomic_transfer*> atomics_;  // Null entries are cancelled atomics whose result is still to arrive.
  std::unordered_map<grant_id, grant_keys> keys_;
  std::vector<frame::flush_key> flush_keys_;  // Indexed by path.
  std::size_t pending_lookups_ = 0;
  std::vector<grant_id> revoking_;
  status stop_status_ = status::ok;
};

}  // namespace weft::detail::protocol
