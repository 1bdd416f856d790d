#pragma once

#include <rdma/fi_endpoint.h>

#include <memory>

#include "engine/engine.hpp"
#include "transport/packet_pool.hpp"
#include "transport/staging.hpp"

namespace weft::detail {

/// One post of a transfer, or of a chunk of it.
struct work_request : completion_context, list_hook<work_request>, node_allocated {
  work_request(completion_handler& owner, transfer& op) noexcept : op(&op) { handler = &owner; }

  transfer* op;

  // A contiguous message needs at most one of `bounce_buffer` and `region`. Every other post uses `staged`.
  packet_ptr bounce_buffer;
  shared_registration region;
  std::unique_ptr<staging> staged;
};

/// The base of connected and connectionless endpoints: the handle, its completion queue and memory, and its orphaned
/// posts.
class fabric_ep : private completion_handler {
 public:
  [[nodiscard]] engine& get_engine() const noexcept { return engine_; }
  [[nodiscard]] const ofi::traits& get_traits() const noexcept { return domain_.get_traits(); }
  [[nodiscard]] fid_ep& native_handle() const noexcept { return *handle_; }
  [[nodiscard]] completion_queue& get_completion_queue() const noexcept { return *completions_; }
  [[nodiscard]] packet_pool& get_packet_pool() const noexcept { return *packet_pool_; }
  [[nodiscard]] registrar& get_registrar() const noexcept { return packet_pool_->get_registrar(); }
  [[nodiscard]] traffic_stats& get_counters() noexcept { return meter_; }
  [[nodiscard]] const post_limits& get_limits() const noexcept { return limits_; }

  /// Whether the provider correctly implements the two atomics that weft offers.
  [[nodiscard]] bool has_atomics() const noexcept;

  /// Replaces `outgoing` with a copy in a registered slot, if the provider requires one. The copy includes
  /// `trailing_size` bytes past the packet's end. Throws `failure`, leaving `outgoing` unchanged.
  void make_postable(packet_ptr& outgoing, std::size_t trailing_size = 0);

  /// These own a post until it completes or the endpoint is closed.
  void orphan(work_request& request) noexcept;
  void orphan(packet_ptr posted) noexcept;

 protected:
  /// Posts that no operation waits for. Completion queue entries may point at them even after the endpoint has closed.
  struct orphaned_posts final : completion_handler {
    ~orphaned_posts();
    void on_completion(completion_context& context, const completion& entry) override;

    list<work_request, work_request> requests;
    packet_list packets;
  };

  fabric_ep(engine& owner, domain& parent_domain) : engine_(owner), domain_(parent_domain) {}
  ~fabric_ep() = default;

  /// Call after enabling `handle_`. Throws `failure`.
  void on_enabled(const fi_info& entry);

  /// Closes the handle. Every post must have been orphaned. May return null.
  std::shared_ptr<orphaned_posts> close_handle() noexcept;

  engine& engine_;
  domain& domain_;
  completion_queue* completions_ = nullptr;
  ofi::handle<fid_ep> handle_;
  traffic_meter meter_;

 private:
  void on_completion(completion_context& context, const completion& entry) override;

  orphaned_posts& get_orphans() noexcept;

  packet_pool* packet_pool_ = nullptr;
  post_limits limits_;
  std::unique_ptr<orphaned_posts> orphans_;  // Allocated on first use.
};

/// The error message for an atomic on an endpoint that does not support them.
std::string describe_missing_atomics(const std::string& provider);

}  // namespace weft::detail
