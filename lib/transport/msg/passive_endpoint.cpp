#include "transport/msg/passive_endpoint.hpp"

#include <rdma/fi_cm.h>

#include "diagnosis/failures.hpp"
#include "ofi/quirks/close_on_exec.hpp"
#include "ofi/quirks/provider_sockets.hpp"
#include "ofi/quirks/verbs_devices.hpp"

namespace weft::detail {
namespace {

using endpoints = std::vector<std::unique_ptr<passive_endpoint>>;

constexpr std::chrono::seconds rescan_interval{2};

void check_address(const engine& parent_engine, const ofi::socket_address& local_address) {
  if (local_address.is_wildcard()) return;
  if (!ofi::is_local(local_address))
    throw ofi::explain_bind(parent_engine.get_connected_providers().back()->get_name(), local_address);
  if (!parent_engine.get_allowed_ports().allows(local_address)) {
    throw ofi::explain_excluded(status::address_not_available,
                                local_address.host() + " is not on one of the fabric's interfaces");
  }
}

endpoints open_for_each_provider(engine& parent_engine, ofi::socket_address local_address,
                                 passive_endpoint::owner& listener) {
  endpoints opened;
  std::optional<failure> last_error;
  for (const auto& provider : parent_engine.get_connected_providers()) {
    try {
      opened.push_back(std::make_unique<passive_endpoint>(parent_engine, provider, local_address, listener));
      local_address = local_address.with_port(opened.back()->get_address().port());
    } catch (const failure& cause) {
      // A provider may lack the address. But if the port is in use on one provider, clients would reach two servers.
      if (cause.get_code() == status::address_in_use) throw;
      last_error = cause;
    }
  }
  if (opened.empty()) throw failure(*last_error);
  if (const auto& provider = parent_engine.get_authentication_provider();
      provider && !has_connected_provider(parent_engine, provider->get_name()))
    opened.push_back(std::make_unique<passive_endpoint>(parent_engine, provider, local_address, listener));
  if (last_error && local_address.is_wildcard())
    parent_engine.log(log_level::warning, std::string("a provider is skipped: ") + last_error->what());
  return opened;
}

}  // namespace

endpoints passive_endpoint::open_all(engine& parent_engine, const ofi::socket_address& local_address, owner& listener) {
  check_address(parent_engine, local_address);
  // The port that the first provider selects may be in use on the second.
  constexpr int max_attempts = 32;
  for (int attempt = 1;; ++attempt) {
    try {
      return open_for_each_provider(parent_engine, local_address, listener);
    } catch (const failure& cause) {
      if (cause.get_code() != status::address_in_use || local_address.port() != 0 || attempt == max_attempts) throw;
    }
  }
}

passive_endpoint::passive_endpoint(engine& parent_engine, std::shared_ptr<const ofi::provider> provider,
                                   const ofi::socket_address& local_address, owner& listener)
    : owner_(&listener),
      registry_(std::make_shared<request_registry>()),
      entry_(ofi::get_listen_entry(*provider, local_address)),
      fabric_(ofi::open_fabric(*entry_)),
      events_(parent_engine, *fabric_, provider->get_traits()) {
  const auto check_bind = [&](int result) {
    if (result != 0) throw ofi::explain_bind(provider->get_name(), local_address, ofi::to_status(result));
  };
  fid_pep* endpoint = nullptr;
  check_bind(fi_passive_ep(fabric_.get(), entry_.get(), &endpoint, nullptr));
  handle_.reset(endpoint);
  check_bind(fi_pep_bind(endpoint, &events_.native_handle(), 0));
  check_bind(fi_listen(endpoint));
  if (provider->get_traits().has_inheritable_sockets) ofi::set_close_on_exec(endpoint->fid);
  address_ = local_address.with_port(ofi::get_bound_address(endpoint->fid).value_or(local_address).port());
  registry_->listener = endpoint;
  registry_->provider = std::move(provider);
  registry_->max_private_data = query_max_private_data(endpoint->fid);
  events_.subscribe(endpoint->fid, *this);
  if (registry_->provider->get_traits().leaks_pending_client_sockets) {
    silent_client_monitor_.emplace(parent_engine, events_, address_,
                                   std::bind_front(&owner::on_silent_clients, owner_));
  }
  if (local_address.is_wildcard() && registry_->provider->get_traits().lists_ports_once && ofi::rescan_ports()) {
    rescan_timer_ =
        std::make_shared<timer>(parent_engine, [this, &parent_engine] { start_port_rescan(parent_engine); });
    rescan_timer_->expire_after(rescan_interval);
  }
}

// The provider silently drops the requests of a device that it has not enumerated.
void passive_endpoint::start_port_rescan(engine& parent_engine) {
  try {
    parent_engine.start_lookup([weak_timer = std::weak_ptr(rescan_timer_)]() -> std::function<void()> {
      return [weak_timer, has_inactive_ports = ofi::rescan_ports()] {
        if (const auto rescan_timer = weak_timer.lock(); rescan_timer && has_inactive_ports)
          rescan_timer->expire_after(rescan_interval);
      };
    });
  } catch (const failure&) {
    rescan_timer_->expire_after(rescan_interval);
  }
}

passive_endpoint::~passive_endpoint() {
  // Read the queued requests, so that they are rejected and not left without a response.
  constexpr int max_batches = 256;
  owner_ = nullptr;
  silent_client_monitor_.reset();
  for (int batch = 0; batch < max_batches && events_.read(); ++batch) {
  }
  if (registry_->provider->get_traits().leaks_pending_client_sockets) {
    for (auto remaining = ofi::shut_down_epoll_sockets(events_.get_descriptor()); remaining > 0; --remaining)
      events_.read();
  }
  registry_->close();
}

void passive_endpoint::on_event(connection_event& event) {
  if (event.kind == connection_event::type::request) {
    auto incoming =
        std::make_shared<request>(registry_, std::move(event.request), event.private_data, address_.to_location());
    if (owner_) owner_->on_request(std::move(incoming));
  } else if (event.kind == connection_event::type::error && owner_) {
    // On a wildcard address, the removal of a device affects only its own requests.
    if (event.error == status::no_such_device && !address_.is_wildcard()) return owner_->on_lost(*this);
    owner_->on_request_failed(event.error);
  }
}

}  // namespace weft::detail
