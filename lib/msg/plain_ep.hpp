#pragma once

#include "transport/msg/msg_ep.hpp"

namespace weft::detail {

/// A connection that posts the application's sends and receives directly.
class plain_ep final : public msg_ep {
 public:
  /// An endpoint that a listener accepts in the background initially has no transfer owner.
  struct transfer_owner {
    work_queue::owner& owner;
    list<operation>& unfinished;  ///< On close, the endpoint's transfers are inserted at its front.
  };

  /// Throws `failure`.
  plain_ep(engine& owner_engine, const ofi::provider& provider, const fi_info& entry, std::string local_private_data,
           std::optional<transfer_owner> client)
      : msg_ep(owner_engine, provider, entry, std::move(local_private_data), ofi::queue_depth),
        transfer_owner_(client) {}

  void set_transfer_owner(const transfer_owner& client) noexcept {
    transfer_owner_.emplace(client);
    transmit_queue_.open(client.owner);
    receives_.open(client.owner);
  }

  /// Whether receives must be posted during the handshake, so that the peer's first message finds one.
  [[nodiscard]] bool needs_early_receives() const noexcept { return get_traits().needs_posted_receives; }

  [[nodiscard]] work_queue& get_queue(transfer::opcode kind) noexcept {
    return kind == transfer::opcode::receive ? receives_ : transmit_queue_;
  }
  void set_direct_completion(bool enabled) noexcept {
    transmit_queue_.set_direct_completion(enabled);
    receives_.set_direct_completion(enabled);
  }
  [[nodiscard]] bool is_sending() const noexcept { return !transmit_queue_.is_empty(); }
  [[nodiscard]] bool is_idle() const noexcept { return !is_sending() && receives_.is_empty(); }

 private:
  void on_opened() override {
    if (!transfer_owner_) return;
    set_transfer_owner(transfer_owner(*transfer_owner_));
    if (!needs_early_receives()) return;
    for (operation& queued : transfer_owner_->unfinished) {
      if (auto& op = static_cast<transfer&>(queued); op.kind == transfer::opcode::receive) {
        op.unlink();
        receives_.push(op);
      }
    }
  }

  void on_closing() noexcept override {
    if (!transfer_owner_) return;
    list<operation> abandoned;
    transmit_queue_.abandon(abandoned);
    receives_.abandon(abandoned);
    abandoned.splice_back(transfer_owner_->unfinished);
    transfer_owner_->unfinished.splice_back(abandoned);
  }

  void retry_posts() override {
    transmit_queue_.post_waiting();
    receives_.post_waiting();
  }

  std::optional<transfer_owner> transfer_owner_;
  work_queue receives_{*this, *this, {ofi::queue_depth}};
};

}  // namespace weft::detail
