#include "transport/rdm_rail/rail_endpoint.hpp"

#include <algorithm>

#include "base/assert.hpp"
#include "base/format.hpp"
#include "base/random.hpp"
#include "transport/rdm_rail/peer_path.hpp"

namespace weft::detail::rdm {
namespace {

constexpr std::size_t receives_for_packets = 32;
constexpr std::size_t receives_for_probes = 2;
// Some providers report no send queue limit but have one.
constexpr std::size_t max_send_slots = 4096;
constexpr std::size_t max_peer_instances = 65'536;
// Closing one blocks, but each holds a hardware context.
constexpr std::ptrdiff_t max_idle_retired_endpoints = 8;

std::uint32_t get_member_index(rail_token token) noexcept { return static_cast<std::uint32_t>(token); }

}  // namespace

rail_endpoint::rail_endpoint(engine& io_engine, ofi::rdm_candidate candidate, purpose endpoint_purpose)
    : candidate_(std::move(candidate)),
      ep_(io_engine, *this, candidate_.duplicate(), rdm_ep::usage::rail),
      slot_size_(endpoint_purpose == purpose::packets ? get_max_message_size() + trailer::size
                                                      : packet_pool::min_slot_size),
      min_receives_(endpoint_purpose == purpose::packets ? receives_for_packets : receives_for_probes),
      send_slot_count_(std::min(ep_.get_max_sends(), max_send_slots)),
      instance_id_(generate_secret()) {
  ep_.count_as_auxiliary();
  try {
    for (; receive_count_ < min_receives_; ++receive_count_)
      unposted_.push_back(ep_.get_packet_pool().acquire(slot_size_, packet_pool::slot_usage::packet));
  } catch (const std::bad_alloc&) {
    throw failure(status::no_memory,
                  format_text("cannot allocate {} receive buffers of {} bytes", min_receives_, slot_size_));
  }
  ep_.get_packet_pool().increase_packet_quota(slot_size_, min_receives_);
  ep_.request_refill();
}

void rail_endpoint::close() noexcept {
  if (std::exchange(is_closed_, true)) return;
  for (packet_list* packets : {&posted_, &orphaned_sends_}) {
    while (!packets->empty()) ep_.orphan(packets->pop_front());
  }
  unposted_.clear();
  ep_.get_packet_pool().decrease_packet_quota(slot_size_, min_receives_);
  ep_.close_endpoint();
}

bool rail_endpoint::try_add_peer(const location& address, std::uint64_t instance_id) {
  if (!candidate_.traits.keeps_packet_numbers) return true;
  const bool is_reachable = peer_instances_.try_emplace(address.to_string(), instance_id).first->second == instance_id;
  if (!is_reachable || peer_instances_.size() >= max_peer_instances) is_retired_ = true;
  return is_reachable;
}

rail_token rail_endpoint::add_member(peer_path& member) {
  if (free_member_slots_.empty()) {
    free_member_slots_.reserve(2 * member_slots_.size() + 1);  // So that `remove_member` does not allocate.
    member_slots_.emplace_back();
    free_member_slots_.push_back(static_cast<std::uint32_t>(member_slots_.size() - 1));
  }
  const rail_token token{(generate_secret() | 1U) << 32U | free_member_slots_.back()};
  free_member_slots_.pop_back();
  member_slots_[get_member_index(token)] = &member;
  ++member_count_;
  return token;
}

void rail_endpoint::remove_member(rail_token token) noexcept {
  member_slots_[get_member_index(token)] = nullptr;
  free_member_slots_.push_back(get_member_index(token));
  WEFT_ASSERT(member_count_ > 0);
  --member_count_;
}

void rail_endpoint::orphan_sends(packet_list& posted) noexcept {
  for (bool is_first = true; !posted.empty(); ++orphaned_count_) {
    if (!std::exchange(is_first, false)) release_send_slot();
    posted.front().handler = &orphaned_send_handler_;
    orphaned_sends_.push_back(posted.pop_front());
  }
}

void rail_endpoint::on_orphaned_send(packet& slot, const completion& /*entry*/) {
  packet_list::remove(slot);
  --orphaned_count_;
}

packet_ptr rail_endpoint::try_allocate_slot() noexcept {
  try {
    return ep_.get_packet_pool().is_registered() ? ep_.get_packet_pool().try_acquire(slot_size_)
                                                 : packet_ptr::allocate_on_heap(slot_size_);
  } catch (const std::bad_alloc&) {
    return {};
  }
}

void rail_endpoint::refill_receives() {
  // A peer that stops in the middle of a message may occupy the matched receive indefinitely.
  const std::size_t target_count =
      std::min(min_receives_ + member_slots_.size() + partial_receive_count_, ep_.get_max_receives());
  for (; receive_count_ < target_count; ++receive_count_) {
    packet_ptr slot = try_allocate_slot();
    if (!slot) break;
    unposted_.push_back(std::move(slot));
  }
  for (; !unposted_.empty(); posted_.push_back(unposted_.pop_front())) {
    packet& slot = unposted_.front();
    slot.handler = &receive_handler_;
    const long result = fi_recv(&ep_.native_handle(), slot.data, slot_size_, slot.descriptor, FI_ADDR_UNSPEC,
                                static_cast<completion_context*>(&slot));
    if (result != 0) return ep_.request_refill();
  }
}

void rail_endpoint::on_received(packet& slot, const completion& entry) {
  // Receives match in posting order, so every receive before `slot` is partly filled.
  partial_receive_count_ = posted_.get_index(slot);
  const packet_ptr incoming = packet_list::remove(slot);
  packet_ptr next = try_allocate_slot();
  const bool may_retain = static_cast<bool>(next);
  unposted_.push_back(may_retain ? std::move(next) : packet_ptr::share(slot));
  ep_.request_refill();
  if (entry.result != status::ok || entry.size < trailer::size || entry.size > slot_size_) return;

  slot.size = static_cast<std::uint32_t>(entry.size - trailer::size);
  const trailer message_trailer = trailer::read_after(slot);
  // The destination rail may have closed.
  const std::uint32_t index = get_member_index(message_trailer.receiver);
  peer_path* const member = index < member_slots_.size() ? member_slots_[index] : nullptr;
  if (member && member->get_token() == message_trailer.receiver) member->on_message(slot, message_trailer, may_retain);
}

rail_endpoint& rail_endpoints::get_shared_endpoint(const location& local_address, std::size_t path) {
  std::ptrdiff_t idle_retired_count = std::ranges::count_if(shared_entries_, [](const shared_entry& entry) {
    return entry.endpoint->is_retired() && !entry.endpoint->has_members();
  });
  // Close endpoints that have no members, and that are retired or whose slots are exhausted by dead peers.
  shared_entries_.remove_if([&](const shared_entry& entry) {
    rail_endpoint& endpoint = *entry.endpoint;
    if (endpoint.has_members() || endpoint.can_add_member()) return false;
    if (endpoint.is_retired() ? idle_retired_count-- <= max_idle_retired_endpoints
                              : endpoint.get_ep().get_rdm_traits().close_blocks)
      return false;
    endpoint.close();
    engine_.destroy_later(entry.endpoint);
    return true;
  });
  for (const shared_entry& entry : shared_entries_) {
    if (entry.host == local_address.host && entry.path == path && entry.endpoint->can_add_member())
      return *entry.endpoint;
  }

  const auto local = ofi::socket_address::from_numeric(local_address);
  if (!local)
    throw failure(status::address_not_available,
                  "the bootstrap connection's local address " + local_address.to_string() + " is not numeric");
  ofi::rdm_candidate candidate =
      ofi::select_rail_candidate(engine_.get_rail_provider(), *local, path, engine_.get_allowed_ports());
  const bool is_opaque = candidate.source->get_traits().has_opaque_addresses;
  shared_entry new_entry{local_address.host, path, is_opaque ? candidate.entry->domain_attr->name : local_address.host,
                         nullptr};
  const auto same_nic = std::ranges::find_if(shared_entries_, [&](const shared_entry& entry) {
    return entry.nic == new_entry.nic && entry.endpoint->can_add_member();
  });
  new_entry.endpoint =
      same_nic != shared_entries_.end()
          ? same_nic->endpoint
          : std::make_shared<rail_endpoint>(engine_, std::move(candidate), rail_endpoint::purpose::packets);
  return *shared_entries_.emplace_back(std::move(new_entry)).endpoint;
}

}  // namespace weft::detail::rdm
