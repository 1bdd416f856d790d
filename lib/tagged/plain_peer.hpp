#pragma once

#include "tagged/endpoint.hpp"
#include "transport/rdm/rdm_ep.hpp"
#include "transport/work_queue.hpp"

namespace weft::detail::tagged {

/// Posts the sends and remote accesses of an endpoint without introductions to one peer.
///
/// While the peer is absent or connecting, every post fails with `FI_EAGAIN`, and no event reports the end of that. So
/// posts are retried with a back-off. Few are in flight, because all peers share the provider's queue.
class plain_peer final : public peer_entry, private work_queue::destination, private work_queue::owner {
 public:
  plain_peer(endpoint& parent, rdm::rdm_ep& ep, peer_handle handle);
  ~plain_peer() override;

  void submit(transfer& op) override;
  void on_removed() override { try_cancel_all(); }
  [[nodiscard]] bool is_idle() const override { return transfers_.is_empty(); }

  /// These return false if the provider holds the buffers of a transfer that they should cancel.
  bool try_cancel(transfer& op, cancel_mode mode);
  bool try_cancel_all();

  /// `FI_ADDR_NOTAVAIL` if the peer has not started. Throws `failure`.
  fi_addr_t get_fabric_address() { return route_.get_fabric_address(); }
  /// The peer has sent a message, so it is reading its queue.
  void on_receive() noexcept { injection_count_ = 0; }

 private:
  long try_post(const auto& post) { return is_broken_ ? -FI_EAGAIN : route_.try_post(post); }
  bool try_inject(tagged_transfer& op);
  bool record_result(long result);
  void schedule_retry();
  void retry_posts();
  void complete(transfer& op, status result);

  bool is_ready(const work_queue& queue, const transfer& op) override;
  bool post(const work_queue& queue, work_request& request) override;
  bool may_wait(const work_queue& queue, const transfer& op, const failure& cause) override;
  void on_failed(work_queue& queue, transfer& op, const completion& entry) override;
  void on_transferred(transfer& op) override { complete(op, op.result); }

  endpoint& parent_;
  rdm::rdm_ep& ep_;
  rdm::address_vector::route route_;
  work_queue transfers_;
  std::size_t injection_count_ = 0;
  bool is_broken_ = false;  // A broken connection accepts posts, and loses them.
  bool has_warned_ = false;
  std::optional<clock::time_point> blocked_since_;
  clock::duration retry_delay_{};
  timer retry_timer_;
};

}  // namespace weft::detail::tagged
