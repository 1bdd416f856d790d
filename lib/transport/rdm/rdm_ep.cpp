#include "transport/rdm/rdm_ep.hpp"

#include <bit>

#include "base/format.hpp"
#include "base/text.hpp"
#include "diagnosis/failures.hpp"
#include "ofi/opaque_address.hpp"
#include "ofi/quirks/provider_sockets.hpp"
#include "ofi/quirks/shared_mappings.hpp"
#include "ofi/quirks/shared_receives.hpp"
#include "ofi/quirks/signal_handler_guard.hpp"

namespace weft::detail::rdm {
namespace {

// Connectionless providers buffer the completions that exceed this size.
constexpr std::size_t queue_size = 2048;
constexpr unsigned polls_per_error_check = 64;

std::optional<ofi::socket_address> get_source_address(const fi_info& entry) {
  if (entry.addr_format == FI_ADDR_STR || ofi::get_entry_traits(entry).has_opaque_addresses) return std::nullopt;
  return ofi::socket_address::from_native(entry.src_addr, entry.src_addrlen);
}

domain& open_domain(engine& owner_engine, const ofi::rdm_candidate& candidate) {
  owner_engine.get_job_key().apply(*candidate.entry);
  // The domain outlives the endpoint, and verbs would keep the port bound for it.
  const ofi::info entry = ofi::duplicate_info(candidate.entry.get());
  if (const auto source = get_source_address(*entry)) ofi::set_source(*entry, source->with_port(0));
  const auto sharing =
      candidate.traits.shares_unexpected_queue ? engine::domain_sharing::exclusive : engine::domain_sharing::shared;
  return owner_engine.get_domain(*candidate.source, *entry, sharing);
}

}  // namespace

rdm_ep::rdm_ep(engine& owner_engine, owner& endpoint_owner, ofi::rdm_candidate candidate, usage purpose)
    : fabric_ep(owner_engine, open_domain(owner_engine, candidate)),
      owner_(endpoint_owner),
      candidate_(std::move(candidate)),
      region_(candidate_.traits.maps_peers ? std::make_optional<ofi::region_name>() : std::nullopt),
      queue_(owner_engine, domain_, queue_size),
      addresses_(domain_, queue_, {candidate_.traits, region_ ? &*region_ : nullptr, purpose == usage::plain}),
      overflow_(candidate_.traits.mishandles_truncation && purpose == usage::plain ? std::make_unique<overflow_buffer>()
                                                                                   : nullptr),
      close_on_exec_timer_(owner_engine, [this] { set_close_on_exec(); }) {
  completions_ = &queue_;
  queue_.reserve(queue_size);
  try {
    open(purpose);
  } catch (...) {
    close_handle();  // Before the queue and the address vector that it is bound to.
    throw;
  }
}

void rdm_ep::open(usage purpose) {
  open_endpoint(purpose);
  on_enabled(*candidate_.entry);
  const auto socket =
      region_ || get_traits().has_opaque_addresses ? std::nullopt : ofi::get_bound_address(handle_->fid);
  if (region_) {
    local_ = {region_->get_native_name()};
  } else if (socket || get_traits().has_opaque_addresses) {
    local_ = socket ? socket->to_location() : ofi::get_opaque_address(handle_->fid, get_provider_name());
  } else {
    throw failure(status::not_supported, "weft does not support the address format of provider " + get_provider_name());
  }
  nic_ = domain_.get_port_name(socket);
  meter_.attach(get_port_totals());
  queue_.set_read_guard(*this);
  addresses_.set_endpoint(*handle_);
  if (candidate_.traits.has_sockets) set_close_on_exec();
  if (socket && get_traits().leaks_pending_client_sockets) {
    silent_client_monitor_.emplace(engine_, queue_, *socket, [this](std::size_t count, const std::string& text) {
      meter_.errors += count;
      engine_.log(log_level::warning, "the endpoint at " + local_.to_string() + " " + text);
    });
  }
  if (!region_) return;
  region_->publish();
  region_mutex_ = region_->get_mutex();
  shared_mappings::add_endpoint(region_->get_native_name());
}

void rdm_ep::open_endpoint(usage purpose) {
  fi_info& entry = *candidate_.entry;
  const auto source = get_source_address(entry);
  if (region_) {
    const std::string& name = region_->get_native_name();
    ofi::replace_field(entry.src_addr, entry.src_addrlen, name.c_str(), name.size() + 1);
  }
  // To report the source of an unexpected message, rxm reads a connection that may have been freed.
  if (purpose == usage::rail) {
    for (std::uint64_t* caps : {&entry.caps, &entry.rx_attr->caps, &entry.tx_attr->caps})
      *caps &= ~(FI_SOURCE | FI_DIRECTED_RECV);
  } else {
    queue_.enable_source_addresses();
  }
  if (source && source->is_wildcard() && candidate_.traits.one_connection_per_source) {
    throw failure(status::not_supported,
                  format_text("without introductions, provider {} cannot serve every interface: a peer's sends to a "
                              "second address would block indefinitely or be lost, in libfabric 1.17 to 2.6; use "
                              "introductions, or one endpoint for each address",
                              get_provider_name()));
  }
  const auto check = [&](int result) {
    // verbs binds the address to find its device, so a port in use looks like a missing provider.
    if (source && source->port() != 0 && (result == -FI_EADDRINUSE || result == -FI_EACCES || result == -FI_ENODATA)) {
      throw ofi::explain_bind(get_provider_name(), *source,
                              result == -FI_EACCES ? status::access_denied : status::address_in_use)
          .with_context("cannot open an endpoint at " + source->to_location().to_string());
    }
    ofi::check_endpoint(result == -FI_EBUSY ? -FI_EADDRINUSE : result, entry);
  };
  std::optional<ofi::signal_handler_guard> signals;
  if (region_) signals.emplace();
  fid_ep* endpoint = nullptr;
  const ofi::info adjusted_entry =
      candidate_.traits.needs_shared_receives ? ofi::make_shared_receive_entry(entry) : nullptr;
  check(fi_endpoint(&domain_.native_handle(), adjusted_entry ? adjusted_entry.get() : &entry, &endpoint, nullptr));
  handle_.reset(endpoint);
  ofi::check_result(fi_ep_bind(endpoint, &addresses_.native_handle(), 0), "bind an endpoint to its address vector");
  ofi::check_result(fi_ep_bind(endpoint, &queue_.native_handle(), FI_TRANSMIT | FI_RECV),
                    "bind an endpoint to its queue");
  if (candidate_.traits.needs_event_queue) internal_errors_.emplace(domain_.get_fabric()).bind_endpoint(*endpoint);
  check(fi_enable(endpoint));
}

void rdm_ep::shut_down_sockets() noexcept {
  if (get_traits().frees_reads_twice)
    return queue_.make_progress(ofi::shut_down_epoll_sockets(queue_.get_descriptor()));
  // Only this endpoint's: in these versions, the descriptor also watches the sockets of the domain's other endpoints.
  if (const auto local =
          get_traits().leaks_pending_client_sockets ? ofi::get_bound_address(handle_->fid) : std::nullopt) {
    queue_.make_progress(ofi::shut_down_epoll_sockets(queue_.get_descriptor(), local));
  }
}

void rdm_ep::close_endpoint() noexcept {
  if (!handle_) return;
  silent_client_monitor_.reset();
  close_on_exec_timer_.cancel();
  shut_down_sockets();
  addresses_.stop();
  closed_orphans_ = close_handle();
  queue_.disable();
  meter_.detach();
}

std::uint64_t rdm_ep::get_max_tag() const noexcept {
  const std::uint64_t format = candidate_.entry->ep_attr->mem_tag_format;
  return format == 0 ? UINT64_MAX : UINT64_MAX >> std::countl_zero(format);
}

void rdm_ep::check_tag(std::uint64_t tag) const {
  if (tag <= get_max_tag()) return;
  throw failure(status::invalid_argument, format_text("tag {:#x} exceeds the {} bits of provider {}", tag,
                                                      std::popcount(get_max_tag()), get_provider_name()));
}

void rdm_ep::count_as_auxiliary() noexcept {
  meter_.detach();
  meter_.attach(get_port_totals(), traffic_meter::kind::auxiliary);
}

void rdm_ep::close(std::unique_ptr<rdm_ep> endpoint) {
  if (!endpoint->region_) return;
  endpoint->queue_.disable();
  endpoint->addresses_.stop();
  endpoint->meter_.detach();
  if (endpoint->addresses_.has_pending_connect()) endpoint->region_->preserve_file();
  endpoint->region_->unpublish();

  engine& owner_engine = endpoint->engine_;
  const std::string name = endpoint->region_->get_native_name();
  const std::shared_ptr<rdm_ep> closed_endpoint(endpoint.release(),
                                                [shared_engine = owner_engine.get_shared()](rdm_ep* closed) {
                                                  const engine::guard lock(*shared_engine);
                                                  delete closed;
                                                });
  for (auto& released : shared_mappings::close_endpoint(name, closed_endpoint))
    owner_engine.destroy_unlocked(std::move(released));
  owner_engine.destroy_unlocked(closed_endpoint);
}

bool rdm_ep::before_read() {
  if (region_mutex_ && !holds_region_mutex_ && !region_mutex_->try_lock()) {
    if (region_mutex_->is_poisoned()) owner_.on_queue_deadlocked();
    return false;
  }
  if (std::exchange(needs_refill_, false)) owner_.refill_receives();
  if (internal_errors_ && ++read_count_ % polls_per_error_check == 0) log_internal_errors();
  return true;
}

void rdm_ep::log_internal_errors() {
  while (const auto text = internal_errors_->read_error()) {
    ++meter_.errors;
    engine_.log(log_level::warning, "provider " + get_provider_name() + " reports an internal error: " + *text);
  }
}

void rdm_ep::after_read() noexcept {
  if (region_mutex_ && !holds_region_mutex_) region_mutex_->unlock();
}

void rdm_ep::on_connection() {
  if (candidate_.traits.has_sockets && !close_on_exec_timer_.is_set())
    close_on_exec_timer_.expire_at(next_close_on_exec_time_);
}

// The provider does not report new sockets, so all are scanned. `interval_factor` limits that to 2% of the time.
void rdm_ep::set_close_on_exec() {
  constexpr int interval_factor = 50;
  const auto start = clock::now();
  ofi::set_epoll_sockets_close_on_exec(queue_.get_descriptor());
  next_close_on_exec_time_ = start + interval_factor * (clock::now() - start);
}

location rdm_ep::canonicalize_address(const location& peer, const location& local) {
  if (ofi::is_region_address(local)) return ofi::canonicalize_region_address(peer);
  if (local.is_provider_name()) return ofi::canonicalize_opaque_address(peer, local);
  if (peer.port == 0) {
    throw failure(status::invalid_argument,
                  quoted(peer.to_string()) + " is not a peer: write HOST:PORT, with its port");
  }
  const bool ipv6 = local.host.contains(':');
  for (const auto& address : ofi::resolve(peer)) {
    if (address.is_ipv6() != ipv6) continue;
    // As for a socket, the wildcard means the local host.
    return address.is_wildcard() ? location{ipv6 ? "::1" : "127.0.0.1", peer.port} : address.to_location();
  }
  throw failure(status::invalid_argument,
                format_text("an endpoint at {} cannot reach {}: both must have IPv4 addresses, or both IPv6",
                            local.to_string(), peer.to_string()));
}

}  // namespace weft::detail::rdm
