#pragma once

#include <weft/stats.hpp>

#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/completion_queue.hpp"
#include "engine/event_queue.hpp"
#include "engine/service_registry.hpp"
#include "engine/traffic_meter.hpp"
#include "ofi/handle.hpp"
#include "ofi/quirks/registration_cache.hpp"
#include "ofi/socket_address.hpp"
#include "ofi/traits.hpp"

namespace weft::detail {

/// An open libfabric domain and its queues: one NIC port, or all ports if the provider does not distinguish them. It
/// stays open for the lifetime of its fabric.
class domain {
 public:
  /// Throws `failure`, as do the functions that open queues.
  domain(engine& owner, ofi::info info, bool allows_remote_access);

  [[nodiscard]] engine& get_engine() const noexcept { return engine_; }
  [[nodiscard]] const fi_info& get_info() const noexcept { return *info_; }
  [[nodiscard]] const ofi::traits& get_traits() const noexcept { return traits_; }
  [[nodiscard]] fid_fabric& get_fabric() const noexcept { return *fabric_; }
  [[nodiscard]] fid_domain& native_handle() const noexcept { return *handle_; }

  /// False if unauthenticated peers can connect to it, or if data must be encrypted. Memory is then registered only for
  /// local access.
  [[nodiscard]] bool allows_remote_access() const noexcept { return allows_remote_access_; }

  event_queue& get_event_queue();

  /// Reserves `entries` in a completion queue. Opens a new queue only if no existing one has the capacity.
  completion_queue& reserve_completions(std::size_t entries);

  /// The name of the NIC port that an endpoint bound to `local` uses.
  std::string get_port_name(const std::optional<ofi::socket_address>& local);
  port_totals& get_port_totals(const std::string& name) { return ports_[name]; }

  template <class Service>
  Service& use_service() {
    return services_.use_service<Service>(*this);
  }

  /// Whether it has an open connection or endpoint.
  [[nodiscard]] bool is_in_use() const noexcept;

  void add_stats_to(fabric_stats& stats) const;

  std::uint64_t registered_bytes = 0;  ///< Maintained by the memory layer.

 private:
  [[nodiscard]] std::string get_default_port_name() const {
    return traits_.domain_per_port ? info_->domain_attr->name : "*";
  }

  engine& engine_;
  bool allows_remote_access_;
  ofi::info info_;
  ofi::traits traits_;
  ofi::handle<fid_fabric> fabric_;
  ofi::handle<fid_pep> anchor_;
  ofi::handle<fid_domain> handle_;
  ofi::registration_cache_bypass cache_bypass_{*handle_, *info_, traits_};
  service_registry<domain> services_;  // Outlives the queues, which may still hold slots of a pool.
  std::unique_ptr<event_queue> events_;
  std::vector<std::unique_ptr<completion_queue>> queues_;
  std::map<std::string, port_totals> ports_;
  std::map<std::string, std::string> interface_by_host_;
};

}  // namespace weft::detail
