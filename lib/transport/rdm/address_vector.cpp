#include "transport/rdm/address_vector.hpp"

#include <rdma/fi_endpoint.h>

#include <algorithm>

#include "ofi/opaque_address.hpp"
#include "ofi/quirks/address_resolution.hpp"
#include "ofi/quirks/shared_mappings.hpp"

namespace weft::detail::rdm {
namespace {

using namespace std::chrono_literals;

constexpr clock::duration initial_cleanup_delay = 20ms;
constexpr clock::duration cleanup_interval = 1s;
// Longer than the retry interval of a post.
constexpr clock::duration probe_lifetime = 500ms;
// Each probe of an unresponsive host blocks a thread for 2 s, and lookups of live hosts need threads too.
constexpr unsigned max_repeated_probes = 8;

std::optional<std::string> to_native_address(const location& address, const ofi::rdm_traits& traits) {
  if (traits.maps_peers) return ofi::is_region_alive(address.host) ? std::optional(address.host) : std::nullopt;
  if (address.is_provider_name()) return ofi::decode_opaque_address(address);
  const auto socket = ofi::socket_address::from_numeric(address);
  if (!socket) throw failure(status::invalid_argument, address.to_string() + " is not a numeric address");
  return std::string(reinterpret_cast<const char*>(socket->data()), socket->size());
}

}  // namespace

address_vector::address_vector(domain& parent_domain, completion_queue& completions, policy settings)
    : engine_(parent_domain.get_engine()),
      completions_(completions),
      settings_(settings),
      cleanup_timer_(engine_, [this] { remove_unused_peers(); }) {
  fi_av_attr attributes{.type = FI_AV_TABLE};
  handle_ = ofi::open_handle<fid_av>("open an address vector", [&](auto out) {
    return fi_av_open(&parent_domain.native_handle(), &attributes, out, nullptr);
  });
}

fi_addr_t address_vector::route::insert_peer() {
  const auto native = to_native_address(address_, table_.settings_.traits);
  if (!native) return FI_ADDR_NOTAVAIL;
  auto peer_entry = table_.entries_.find(*native);
  if (peer_entry == table_.entries_.end()) {
    auto mutex = table_.settings_.local_region ? ofi::open_region_mutex(*native) : nullptr;
    fi_addr_t fabric_address = FI_ADDR_NOTAVAIL;
    if (fi_av_insert(table_.handle_.get(), native->c_str(), 1, &fabric_address, 0, nullptr) != 1) {
      throw failure(status::no_memory, "fi_av_insert failed for the peer " + address_.to_string());
    }
    peer_entry = table_.entries_.try_emplace(*native).first;
    peer_entry->second.fabric_address = fabric_address;
    peer_entry->second.is_in_other_pid_namespace =
        mutex && mutex->get_owner().verify() == ofi::owner_check_result::other_process;
    peer_entry->second.mutex = std::move(mutex);
    if (table_.settings_.local_region)
      shared_mappings::link_endpoints(table_.settings_.local_region->get_native_name(), *native);
  }
  entry_ = &*peer_entry;
  ++entry_->second.reference_count;
  return entry_->second.fabric_address;
}

void address_vector::route::release() noexcept {
  if (!entry_) return;
  WEFT_ASSERT(entry_->second.reference_count > 0);
  const bool unused = --std::exchange(entry_, nullptr)->second.reference_count == 0;
  const ofi::rdm_traits& traits = table_.settings_.traits;
  const bool is_permanent = traits.removal_is_final ||
                            (table_.settings_.is_plain && (!traits.can_reuse_av_slots || traits.crashes_on_idle_peers));
  if (unused && !is_permanent && table_.endpoint_ && !table_.cleanup_timer_.is_set())
    table_.cleanup_timer_.expire_after(initial_cleanup_delay);
}

void address_vector::route::release_if_dead() {
  if (entry_ && table_.settings_.traits.maps_peers && !ofi::is_region_alive(entry_->first)) release();
}

// Inserting an address again and removing it once closes its connection, but keeps the `fi_addr_t` that receives use.
void address_vector::route::reconnect() {
  fi_addr_t duplicate = FI_ADDR_NOTAVAIL;
  if (!entry_ || entry_->second.last_post_failed) return;
  if (fi_av_insert(table_.handle_.get(), entry_->first.c_str(), 1, &duplicate, 0, nullptr) != 1) return;
  fi_av_remove(table_.handle_.get(), &duplicate, 1, 0);
  table_.completions_.wake();
}

bool address_vector::has_pending_connect() const {
  return std::ranges::any_of(entries_, [](const auto& peer) {
    return peer.second.state == connect_state::connecting && ofi::is_region_alive(peer.first);
  });
}

void address_vector::set_state(entry& peer, connect_state state) const noexcept {
  const bool is_connecting = state == connect_state::connecting;
  const bool was_connecting = std::exchange(peer.state, state) == connect_state::connecting;
  if (was_connecting == is_connecting || !settings_.local_region) return;
  auto& count = settings_.local_region->get_mutex()->pending_connect_count;
  is_connecting ? ++count : --count;
}

bool address_vector::can_post_without_blocking(entries::value_type& peer) {
  if (!settings_.traits.connect_blocks) return true;
  std::shared_ptr<host_probe>& probe = peer.second.probe;
  if (!probe) probe = std::make_shared<host_probe>();
  if (clock::now() < probe->valid_until) return true;
  if (probe->is_in_progress || (probe->was_unresponsive && *repeated_probe_count_ == max_repeated_probes)) return false;
  const auto host = ofi::socket_address::from_native(peer.first.data(), peer.first.size());
  const auto source = source_ && !source_->is_wildcard() ? source_ : std::nullopt;
  engine_.start_lookup([probe, host, source, repeated_probe_count = repeated_probe_count_]() -> std::function<void()> {
    return [probe, repeated_probe_count, is_unresponsive = host && ofi::is_host_unresponsive(*host, source)] {
      if (probe->was_unresponsive) --*repeated_probe_count;
      *probe = {.was_unresponsive = is_unresponsive,
                .valid_until = is_unresponsive ? clock::time_point() : clock::now() + probe_lifetime};
    };
  });
  probe->is_in_progress = true;
  if (probe->was_unresponsive) ++*repeated_probe_count_;
  return false;
}

// Removing a peer closes its connection, which crashes rxm if there is none. An empty message
// makes rxm start a new connection if the last attempt failed.
bool address_vector::may_remove(entries::value_type& peer_entry) {
  entry& peer = peer_entry.second;
  if (!settings_.traits.crashes_on_idle_peers) return true;
  try {
    if (peer.last_post_failed && !can_post_without_blocking(peer_entry)) {
      cleanup_timer_.expire_after(probe_lifetime / 2);
      return false;
    }
  } catch (const failure&) {
    return false;
  }
  const long result = peer.last_post_failed ? fi_inject(endpoint_, &peer, 0, peer.fabric_address) : 0;
  return result == 0 || result == -FI_EAGAIN;
}

void address_vector::remove_unused_peers() {
  std::vector<std::string> unused;
  for (const auto& [native, peer] : entries_) {
    if (peer.reference_count > 0) continue;
    // A peer that has mapped this endpoint keeps using its index in this address vector.
    if (settings_.traits.maps_peers && ofi::is_region_alive(native)) {
      cleanup_timer_.expire_after(cleanup_interval);
    } else {
      unused.push_back(native);
    }
  }
  // Their messages must be read before they are removed.
  if (!unused.empty()) completions_.drain();
  for (const std::string& native : unused) {
    const auto found = entries_.find(native);
    if (found->second.reference_count > 0 || !may_remove(*found)) continue;
    fi_av_remove(handle_.get(), &found->second.fabric_address, 1, 0);
    set_state(found->second, connect_state::idle);
    entries_.erase(found);
    if (!settings_.local_region) continue;
    for (auto& closed : shared_mappings::unlink_endpoints(settings_.local_region->get_native_name(), native))
      engine_.destroy_unlocked(std::move(closed));
  }
}

}  // namespace weft::detail::rdm
