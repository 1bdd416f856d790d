#pragma once

#include "transport/rdm_rail/peer_path.hpp"
#include "transport/work_queue.hpp"

namespace weft::detail::rdm {

/// A bulk rail on which the provider accesses user memory directly. It has a dedicated endpoint, because closing the
/// endpoint is the only way to reclaim buffers from a connectionless provider, and that must not affect other channels.
class direct_rail final : public access_only_rail,
                          private peer_path::owner,
                          private work_queue::destination,
                          private work_queue::owner {
 public:
  /// The main rail that this bulk rail belongs to.
  class link {
   public:
    [[nodiscard]] virtual bool is_peer_connected() const noexcept = 0;
    virtual void on_bulk_connected() = 0;
    /// Wakes the peer, so that it polls its provider.
    virtual void ring_doorbell() = 0;
    virtual void on_bulk_closed(const direct_rail& bulk) noexcept = 0;

   protected:
    ~link() = default;
  };

  /// Throws `failure`.
  direct_rail(engine& io_engine, ofi::rdm_candidate candidate, link& main, connection_info info);
  ~direct_rail() override { close(); }

  [[nodiscard]] engine& get_engine() const noexcept { return engine_; }
  [[nodiscard]] rdm_ep& get_ep() noexcept { return endpoint_.get_ep(); }
  [[nodiscard]] peer_path& get_path() noexcept { return path_; }

  void start_access(rma_transfer& op) override { accesses_.push(op); }
  std::optional<registered_memory> register_memory(segment required, segment buffer,
                                                   registration_purpose purpose) override;
  rma_address expose(const persistent_memory& grant) override { return get_ep().get_registrar().expose(grant); }

  void close() noexcept override;
  [[nodiscard]] bool is_closed() const noexcept override { return link_ == nullptr; }
  [[nodiscard]] const connection_info& get_connection_info() const noexcept override { return info_; }
  [[nodiscard]] traffic_stats& get_counters() noexcept override { return get_ep().get_counters(); }

 private:
  [[nodiscard]] bool is_peer_connected() const noexcept override { return link_->is_peer_connected(); }
  void on_connected() override { link_->on_bulk_connected(); }
  void on_failure(const failure& /*cause*/) override { engine_.defer(failure_task_); }

  bool is_ready(const work_queue& /*queue*/, const transfer& /*op*/) override { return !failure_task_.is_linked(); }
  bool post(const work_queue& queue, work_request& request) override;
  bool may_wait(const work_queue& queue, const transfer& op, const failure& cause) override;
  void on_failed(work_queue& queue, transfer& op, const completion& entry) override;
  void on_transferred(transfer& op) override { report_transfer(op); }
  /// Returns false, without scheduling a retry, if posts have failed for longer than `max_retry_duration`.
  bool schedule_retry();

  engine& engine_;
  link* link_;
  connection_info info_;
  rail_endpoint endpoint_;
  peer_path path_{endpoint_, *this};
  work_queue accesses_;
  std::optional<clock::time_point> blocked_since_;
  clock::duration retry_delay_{};
  timer retry_timer_;
  task failure_task_;
};

}  // namespace weft::detail::rdm
