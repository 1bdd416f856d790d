#include "tagged/endpoint.hpp"

#include "base/format.hpp"
#include "base/random.hpp"
#include "base/text.hpp"
#include "memory/range_check.hpp"
#include "memory/ticket.hpp"
#include "tagged/staged_receive.hpp"
#include "transport/fabric_ep.hpp"

namespace weft::detail {

std::shared_ptr<rdm_core> make_rdm_core(const std::shared_ptr<fabric_core>& fabric,
                                        const std::optional<location>& local_address, const rdm_options& options) {
  const auto require = [](bool condition, const char* rule, auto value) {
    if (!condition) throw failure(status::invalid_argument, format_text("rdm_options: {}, but is {}", rule, value));
  };
  require(options.receive_window >= tagged::min_window && options.receive_window <= tagged::max_window,
          "receive_window must be from 4 KiB to 1 GiB", options.receive_window);
  require(options.peer_timeout.count() >= 0, "peer_timeout must not be negative", options.peer_timeout.count());
  require(options.linger.count() >= 0, "linger must not be negative", options.linger.count());
  require(options.max_peers > 0, "max_peers must be at least 1", options.max_peers);
  if (!options.introductions) engine::from(fabric)->require_no_credentials("an rdm_endpoint without introductions");
  const auto make_endpoint = options.introductions ? tagged::make_introduced_endpoint : tagged::make_plain_endpoint;
  return make_endpoint(engine::from(fabric), local_address, options);
}

namespace tagged {
namespace {

// The `peer_slot` of a send in `staged_sends_`.
constexpr std::uint32_t staged_send_slot = UINT32_MAX - 1;

// For a wildcard, the address that most peers can reach.
location get_reachable_address(const location& local) {
  const auto wildcard = ofi::socket_address::from_numeric(local);
  if (!wildcard || !wildcard->is_wildcard()) return local;
  std::vector<ofi::socket_address> candidates;
  for (const auto& port : ofi::get_local_addresses()) {
    if (port.address.is_ipv6() == wildcard->is_ipv6() && !port.address.is_link_local())
      candidates.push_back(port.address);
  }
  ofi::sort_by_reachability(candidates);
  return candidates.empty() ? local : location{candidates.front().host(), local.port};
}

}  // namespace

endpoint::endpoint(std::shared_ptr<engine> io_engine, const rdm_options& options)
    : engine_(std::move(io_engine)), options_(options), incarnation_(incarnation{generate_secret()}) {
  options_.peer_timeout = std::min<std::chrono::milliseconds>(options_.peer_timeout, std::chrono::years(1));
}

peer_handle endpoint::add_peer(const location& address) {
  const location canonical_address = resolve_peer(address);
  const engine::guard lock(*engine_);
  if (!is_open_) throw failure(status::bad_descriptor, "cannot add a peer: the endpoint is closed");
  const auto known = find_peers(canonical_address);
  peer_entry& peer = known.empty() ? insert_peer(canonical_address) : *known.front();
  on_added(peer);
  peer.is_added = true;
  peer.identity->is_removed = false;
  return peer.identity;
}

void endpoint::remove_peer(const peer_handle& peer) {
  const engine::guard lock(*engine_);
  if (!is_open_ || !peer || peer->endpoint != incarnation_) return;
  peer->is_removed = true;
  cancel_receives(peer);
  for (peer_entry* entry : find_peers(peer->address)) {
    entry->is_added = false;
    entry->identity->is_removed = true;
    entry->on_removed();
    schedule_removal(*entry);
  }
  remove_idle_peers();
}

peer_entry& endpoint::insert_peer(const location& address) {
  if (free_slots_.empty()) {
    free_slots_.push_back(static_cast<std::uint32_t>(slots_.size()));
    slots_.emplace_back();
  }
  auto peer = make_peer(std::make_shared<peer_identity>(address, incarnation_, free_slots_.back()));
  by_address_.emplace(address, peer.get());
  free_slots_.pop_back();
  schedule_removal(*peer);
  auto& slot = slots_[peer->identity->slot];
  return *(slot = std::move(peer));
}

peer_entry* endpoint::find_peer(const peer_handle& peer) const {
  if (peer_entry* hint = slots_[peer->slot].get(); hint && hint->identity == peer) return hint;
  const auto known = find_peers(peer->address);
  return known.empty() ? nullptr : known.front();
}

void endpoint::schedule_removal(peer_entry& peer) noexcept {
  if (peer.is_added) return;
  removal_candidates_.push_back(peer);
  engine_->defer(removal_task_);
}

void endpoint::remove_idle_peers() {
  while (peer_entry* peer = removal_candidates_.pop_front()) {
    if (peer->is_added || !peer->is_idle()) continue;
    const auto known = find_peers(peer->identity->address);
    by_address_.erase(std::ranges::find(known, peer).base());
    free_slots_.push_back(peer->identity->slot);
    slots_[peer->identity->slot].reset();
  }
}

[[gnu::always_inline]] inline bool endpoint::check_open(transfer& op) {
  if (!is_open_) engine_->complete(op, status::bad_descriptor);
  return is_open_;
}

// Only a receive may have an empty `peer`.
[[gnu::always_inline]] inline bool endpoint::check_peer(transfer& op, const peer_handle& peer) {
  if (peer ? peer->endpoint != incarnation_ : op.kind != transfer::opcode::receive) {
    reject(op, status::invalid_argument, "the peer is empty, or belongs to another endpoint");
  } else if (const peer_entry* known = peer && peer->is_removed ? find_peer(peer) : nullptr;
             peer && peer->is_removed && (!known || known->identity->is_removed)) {
    reject(op, status::not_connected, "the peer " + peer->address.to_string() + " has been removed");
  } else {
    return true;
  }
  return false;
}

[[gnu::always_inline]] inline void endpoint::submit(transfer& op, const peer_handle& peer) {
  if (const auto error = find_bad_buffer(*engine_, op)) return reject(op, error->get_code(), error->what());
  peer_entry* const known = find_peer(peer);
  peer_entry& entry = known ? *known : insert_peer(peer->address);
  op.peer_slot = entry.identity->slot;
  entry.submit(op);
}

[[gnu::always_inline]] inline void endpoint::start_send(tagged_transfer& op) {
  if (!check_peer(op, op.peer)) return;
  if (op.size <= info_.limits.max_message_size) return submit(op, op.peer);
  reject(op, status::message_size,
         format_text("provider {} sends at most {}{}", info_.provider, format_byte_count(info_.limits.max_message_size),
                     size_limit_reason_));
}

void endpoint::send(tagged_transfer& op) {
  const engine::guard lock(*engine_);
  begin_send(op);
}

void endpoint::begin_send(tagged_transfer& op) {
  engine_->start(op);
  has_short_path_ ? start_send(op) : start_slow_path(op);
}

void endpoint::receive(tagged_transfer& op) {
  const engine::guard lock(*engine_);
  begin_receive(op);
}

void endpoint::begin_receive(tagged_transfer& op) {
  engine_->start(op);
  if (!has_short_path_) return start_slow_path(op);
  if (check_peer(op, op.peer)) start_receive(op);
}

void endpoint::start_slow_path(tagged_transfer& op) {
  if (!check_open(op) || !check_peer(op, op.peer)) return;
  device_table& devices = engine_->use_service<memory_table>().get_devices();
  has_short_path_ = true;
  devices.add_observer(*this);
  if (op.kind == transfer::opcode::receive) {
    try {
      if (device_usage usage = devices.find_usage(op.buffers)) {
        stage_receive(*engine_, op, std::move(usage), options_.introductions,
                      [token = std::weak_ptr(open_token_)](std::size_t size) {
                        if (const auto self = token.lock()) (*self)->count_staged(size);
                      });
      }
    } catch (const failure& cause) {
      return reject(op, cause.get_code(), cause.what());
    }
    return start_receive(op);
  }
  if (has_short_path_ || options_.introductions) return start_send(op);  // A link stages its own sends.
  if (!staged_sends_) {
    staged_sends_ = std::make_unique<device_send_queue>(*engine_, static_cast<device_send_queue::consumer&>(*this),
                                                        device_send_queue::settings());
  }
  op.peer_slot = staged_send_slot;
  staged_sends_->push(op);
}

void endpoint::submit_send(transfer& op) {
  op.peer_slot = 0;
  if (op.source) count_staged(op.size);
  start_send(static_cast<tagged_transfer&>(op));
}

void endpoint::count_staged(std::size_t size) {
  if (meter_->device_bytes_staged == 0) {
    engine_->log(log_level::info,
                 format_text("CUDA messages at {} are staged whole in host memory, {}", info_.local.to_string(),
                             options_.introductions ? "if they are short or their first receive was cancelled"
                                                    : "because rdm_options::introductions is false"));
  }
  meter_->device_bytes_staged += size;
}

bool endpoint::try_cancel_staged(transfer& op) {
  if (op.peer_slot != staged_send_slot) return false;
  if (!staged_sends_->cancel(op)) engine_->complete(op, status::aborted);
  return true;
}

void endpoint::cancel_staged_sends() noexcept {
  if (staged_sends_) staged_sends_->cancel_all();
}

void endpoint::start_access(remote_transfer& op, const peer_handle& peer) {
  const engine::guard lock(*engine_);
  engine_->start(op);
  if (!check_open(op) || !check_peer(op, peer)) return;
  if (const status error = check_access(op); error != status::ok) return reject(op, error, describe_access_error(op));
  if (is_atomic(op) && !info_.limits.atomics)
    return reject(op, status::not_supported, describe_missing_atomics(info_.provider));
  if (op.notification && !options_.introductions)
    return reject(op, status::not_supported, "a put with a notification needs rdm_options::introductions");
  op.size == 0 && !op.notification ? complete(op, status::ok) : submit(op, peer);
}

void endpoint::reject(transfer& op, status error, std::string text) {
  complete(op, error);
  info_.error_text = std::move(text);
}

void endpoint::complete(transfer& op, status result) {
  if (result == status::ok) {
    count_transfer(op.kind, op.transferred, *meter_);
    return engine_->complete(op, result);
  }
  if (result != status::aborted) ++meter_->errors;
  if (result == status::access_denied) {
    info_.error_text =
        "the peer has no such grant: it has been revoked, or is from another endpoint or before a restart";
  } else if (result == status::message_size) {
    info_.error_text = format_text("a message of {} bytes exceeds the receive's size of {}", op.transferred, op.size);
  } else if (result == status::connection_reset) {
    info_.error_text = describe(result);
  }
  if (op.kind != transfer::opcode::receive || result != status::message_size) op.transferred = 0;
  engine_->complete(op, result);
}

status endpoint::copy_message(const_segment bytes, transfer& op) {
  if (const auto error =
          bytes.size() < min_checked_size ? std::nullopt : find_bad_range(*engine_, op.buffers, remote_access::write)) {
    info_.error_text = error->what();
    return error->get_code();
  }
  position start;
  scatter(bytes, op.buffers, start);
  meter_->bytes_copied += bytes.size();
  return status::ok;
}

void endpoint::report(const std::string& text) {
  info_.error_text = text;
  engine_->log(log_level::warning, text);
}

std::shared_ptr<grant_core> endpoint::expose(segment memory, remote_access rights) {
  const location owner = get_reachable_address(local_address());
  const engine::guard lock(*engine_);
  if (!is_open_) throw failure(status::bad_descriptor, "cannot expose memory: the endpoint is closed");
  check_exposed_range(*engine_, memory, rights);
  auto grant = std::make_shared<grant_record>(*engine_, memory, rights, owner, incarnation_,
                                              std::bind_front(&endpoint::register_grant, this));
  grant->add_user(*this);
  grants_.insert(grant.get());
  return grant;
}

void endpoint::begin_revoke(grant_record& grant) {
  force_revoke(grant);
  grant.release(*this);
}

void endpoint::force_revoke(grant_record& grant) noexcept {
  grants_.erase(&grant);
  on_grant_ended();
}

void endpoint::close() noexcept {
  const engine::guard lock(*engine_);
  force_close();
}

void endpoint::force_close() noexcept {
  if (!std::exchange(is_open_, false)) return;
  closable::unlink();
  device_table::observer::unlink();
  has_short_path_ = false;
  open_token_.reset();
  if (staged_sends_) staged_sends_->close();
  cancel_receives(nullptr);
  for (const auto& [address, peer] : by_address_) peer->on_removed();
  by_address_.clear();
  for (auto& slot : slots_) slot.reset();
  on_close();
  // A channel that lingers would still serve the grants.
  while (!grants_.empty()) (*grants_.begin())->close_locked();
  removal_task_.cancel();
}

bool endpoint::is_open() {
  const engine::guard lock(*engine_);
  return is_open_;
}

rdm_info endpoint::get_info() {
  const engine::guard lock(*engine_);
  info_.peer_count = by_address_.size();
  return info_;
}

location endpoint::local_address() {
  const engine::guard lock(*engine_);
  is_address_fixed_ = true;
  return info_.local;
}

}  // namespace tagged
}  // namespace weft::detail
