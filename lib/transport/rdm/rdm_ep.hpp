#pragma once

#include <rdma/fi_endpoint.h>

#include <memory>
#include <optional>

#include "ofi/quirks/internal_error_queue.hpp"
#include "ofi/quirks/overflow_buffer.hpp"
#include "ofi/quirks/region_name.hpp"
#include "transport/fabric_ep.hpp"
#include "transport/rdm/address_vector.hpp"
#include "transport/rdm/discovery.hpp"
#include "transport/silent_client_monitor.hpp"

namespace weft::detail::rdm {

/// A connectionless libfabric endpoint with its address vector. It has a dedicated completion queue, because rxm leaves
/// pointers to a closed endpoint in its queue.
class rdm_ep final : public fabric_ep, private completion_queue::read_guard {
 public:
  class owner {
   public:
    /// Posts receives. Called after `request_refill`.
    virtual void refill_receives() {}
    /// A process died while holding the provider's queue lock, so the queue is unusable. Called inside a poll.
    virtual void on_queue_deadlocked() noexcept = 0;

   protected:
    ~owner() = default;
  };

  /// A plain endpoint matches tags and senders. A rail's endpoint receives untagged packets.
  enum class usage { plain, rail };

  /// Throws `failure`.
  rdm_ep(engine& owner_engine, owner& endpoint_owner, ofi::rdm_candidate candidate, usage purpose);
  ~rdm_ep() { close_endpoint(); }

  /// Closes the handle, so that the provider accesses no more memory. The object must outlive any completion that is
  /// being dispatched. Not for shm.
  void close_endpoint() noexcept;

  /// On return, the provider accesses no more application memory. Do not call from a completion handler.
  static void close(std::unique_ptr<rdm_ep> endpoint);

  [[nodiscard]] const ofi::rdm_traits& get_rdm_traits() const noexcept { return candidate_.traits; }
  [[nodiscard]] const std::string& get_provider_name() const noexcept { return candidate_.source->get_name(); }

  [[nodiscard]] address_vector& get_address_vector() noexcept { return addresses_; }
  [[nodiscard]] std::size_t get_max_receives() const noexcept { return candidate_.entry->rx_attr->size; }
  [[nodiscard]] std::size_t get_max_sends() const noexcept { return candidate_.entry->tx_attr->size; }
  /// Has every bit that the provider accepts in a tag or in an ignore mask.
  [[nodiscard]] std::uint64_t get_max_tag() const noexcept;
  /// Throws `failure` if `tag` exceeds `get_max_tag()`.
  void check_tag(std::uint64_t tag) const;
  /// Must be held while posting a receive. This and `get_overflow` are null if the provider needs none.
  [[nodiscard]] ofi::region_mutex* get_region_mutex() const noexcept { return region_mutex_; }
  [[nodiscard]] overflow_buffer* get_overflow() const noexcept { return overflow_.get(); }
  [[nodiscard]] const std::string& get_nic() const noexcept { return nic_; }

  [[nodiscard]] port_totals& get_port_totals() const { return domain_.get_port_totals(nic_); }
  /// For an endpoint that only carries connections, which have their own meters.
  void count_as_auxiliary() noexcept;

  [[nodiscard]] const location& local_address() const noexcept { return local_; }
  /// The canonical form of `peer`. Needs no lock, and blocks to resolve a host name. Throws `failure`.
  static location canonicalize_address(const location& peer, const location& local);

  /// Schedules `refill_receives` before the next poll, which follows the ready handlers.
  void request_refill() noexcept { needs_refill_ = true; }

  /// Calls `function`, which may drain the queue, unless a peer holds the region mutex. Returns whether it was called.
  template <class Function>
  bool try_run_exclusive(Function function) {
    const ofi::region_mutex::guard lock(region_mutex_);
    if (!lock) return false;
    holds_region_mutex_ = true;
    function();
    holds_region_mutex_ = false;
    return true;
  }

  /// Call when the provider may have opened a socket, which child processes must not inherit.
  void on_connection();

 private:
  void open(usage purpose);
  void open_endpoint(usage purpose);
  void set_close_on_exec();
  void log_internal_errors();
  /// Shuts down the sockets that the provider's own close would mishandle, and lets it process that.
  void shut_down_sockets() noexcept;
  bool before_read() override;
  void after_read() noexcept override;

  owner& owner_;
  ofi::rdm_candidate candidate_;
  std::optional<ofi::region_name> region_;
  completion_queue queue_;
  std::optional<ofi::internal_error_queue> internal_errors_;
  address_vector addresses_;
  std::unique_ptr<overflow_buffer> overflow_;
  location local_;
  std::string nic_;

  ofi::region_mutex* region_mutex_ = nullptr;
  bool holds_region_mutex_ = false;
  unsigned read_count_ = 0;  // Paces the checks of `internal_errors_`.
  bool needs_refill_ = false;
  clock::time_point next_close_on_exec_time_;
  timer close_on_exec_timer_;
  std::optional<silent_client_monitor> silent_client_monitor_;
  std::shared_ptr<orphaned_posts> closed_orphans_;
};

}  // namespace weft::detail::rdm
