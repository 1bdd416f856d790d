#include "engine/domain.hpp"

#include <algorithm>

#include "engine/engine.hpp"
#include "ofi/quirks/socket_write_guard.hpp"
#include "ofi/quirks/verbs_devices.hpp"

namespace weft::detail {
namespace {

// Queue entries are pinned memory, so the first queue is small. Devices support at least `max_queue_size`. mlx5 adds
// one entry and rounds up to a power of two, so each size is a power of two minus one.
constexpr std::size_t first_queue_size = 2047;
constexpr std::size_t max_queue_size = 16383;

// Opens an endpoint that is bound to the device and never listens. Without one, closing the domain of a removed device
// crashes.
ofi::handle<fid_pep> open_anchor(fid_fabric& fabric, fi_info& entry) {
  return ofi::open_handle<fid_pep>("bind to the device",
                                   [&](auto out) { return fi_passive_ep(&fabric, &entry, out, nullptr); });
}

}  // namespace

domain::domain(engine& owner, ofi::info info, bool allows_remote_access)
    : engine_(owner),
      allows_remote_access_(allows_remote_access),
      info_(std::move(info)),
      traits_(ofi::get_entry_traits(*info_)),
      fabric_(ofi::open_fabric(*info_)),
      anchor_(traits_.needs_anchor_endpoint ? open_anchor(*fabric_, *info_) : nullptr),
      handle_(ofi::open_handle<fid_domain>("open the domain " + std::string(info_->domain_attr->name), [&](auto out) {
        return fi_domain(fabric_.get(), info_.get(), out, nullptr);
      })) {
  if (traits_.atomics && traits_.ignores_atomic_capability)
    traits_.atomics = ofi::may_have_atomics(get_default_port_name());
  if (traits_.ignores_failed_writes && !ofi::guard_socket_writes()) {
    engine_.log(log_level::warning,
                "cannot wrap the socket writes of libfabric, which must be a shared library: truncating a mapped file "
                "during a transfer can corrupt the connection");
  }
  get_port_totals(get_default_port_name());
}

event_queue& domain::get_event_queue() {
  if (!events_) events_ = std::make_unique<event_queue>(engine_, *fabric_, traits_);
  return *events_;
}

completion_queue& domain::reserve_completions(std::size_t entries) {
  for (const auto& queue : queues_) {
    if (queue->reserve(entries)) return *queue;
  }
  const bool needs_larger_queue = traits_.cq_can_overrun && !queues_.empty();
  const auto size =
      needs_larger_queue ? std::min(2 * queues_.back()->capacity() + 1, max_queue_size) : first_queue_size;
  auto& queue = *queues_.emplace_back(std::make_unique<completion_queue>(engine_, *this, std::max(size, entries)));
  if (traits_.data_wakes_event_queue) get_event_queue().set_linked_source(queue);
  queue.reserve(entries);
  return queue;
}

std::string domain::get_port_name(const std::optional<ofi::socket_address>& local) {
  if (traits_.domain_per_port || !local) return get_default_port_name();
  // Listing the interfaces takes longer than connecting. All loopback addresses share one entry, to bound the map.
  std::string& name = interface_by_host_[local->is_loopback() ? std::string() : local->host()];
  if (name.empty()) name = ofi::find_interface(*local);
  return name.empty() ? get_default_port_name() : name;
}

bool domain::is_in_use() const noexcept {
  return std::ranges::any_of(ports_, [](const auto& port) { return port.second.is_in_use(); });
}

// Several domains may serve one port. They share its entry in `stats.ports`.
void domain::add_stats_to(fabric_stats& stats) const {
  const std::string provider = info_->fabric_attr->prov_name;
  for (const auto& [name, totals] : ports_) {
    auto port = std::ranges::find_if(stats.ports, [&](const port_stats& existing) {
      return existing.provider == provider && existing.domain == name;
    });
    if (port == stats.ports.end()) port = stats.ports.insert(port, {.provider = provider, .domain = name});
    totals.add_stats_to(*port);
    if (name != get_default_port_name()) continue;
    port->completion_queues += queues_.size();
    port->registered_bytes += registered_bytes;
    for (const auto& queue : queues_) port->wakeups += queue->get_wakeup_count();
    if (events_) port->wakeups += events_->get_wakeup_count();
  }
}

}  // namespace weft::detail
