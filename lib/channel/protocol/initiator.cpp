#include "channel/protocol/initiator.hpp"

#include <algorithm>

#include "base/assert.hpp"
#include "base/format.hpp"
#include "memory/ticket.hpp"

namespace weft::detail::protocol {
namespace {

// Applies separately to transfers, atomics and lookups, and bounds the responses that the peer must queue.
constexpr std::size_t max_in_flight = 64;

bool is_raw(const remote_transfer& op) noexcept { return op.target.grant == grant_id::none; }

// The start order of `op`, which the initiator stores in the otherwise unused field `posted`.
std::size_t get_sequence(const operation& op) noexcept { return static_cast<const transfer&>(op).posted; }

// The offset in the grant that corresponds to the chunk's `remote`.
std::uint64_t get_grant_offset(const remote_transfer& op, const chunk& data_chunk) noexcept {
  return op.target.offset + op.offset + (op.offsets.empty() ? data_chunk.offset : 0);
}

bool is_allowed(const remote_transfer& op, const frame::key& key_frame) noexcept {
  return is_access_allowed(key_frame.rights, key_frame.size, get_required_rights(op.kind), op.target.offset + op.offset,
                           get_end_offset(op));
}

// A later message uses a main rail, and may overtake put data that is still in the target's NIC.
bool needs_flush(const remote_transfer& op, const rail_state& bulk) noexcept {
  return op.kind == transfer::opcode::put && bulk.transport.get_capabilities().completes_writes_early;
}

}  // namespace

// A raw key names no grant that could be looked up for a bulk rail.
const rail_state* initiator::select_rail(const remote_transfer& op, rail_state& main) {
  if (is_raw(op) || is_unregistered(op.target.grant)) return context_.bulk.select_for_copying(main);
  const rail_state* candidate = context_.bulk.select_rail(main);
  if (!candidate || !is_bulk(candidate->id) || !needs_flush(op, *candidate)) return candidate;
  if (flush_keys_.empty() || flush_keys_[get_path_index(main.id)].rail != candidate->id) return nullptr;
  const bool can_flush =
      find_flush_key(candidate->id) || (op.target.rights & remote_access::read) != remote_access::none;
  return can_flush ? candidate : context_.bulk.select_for_copying(main);
}

bool initiator::is_unregistered(grant_id grant) const noexcept {
  const auto entry = keys_.find(grant);
  return entry != keys_.end() && std::ranges::contains(entry->second.by_rail, rail_id::none, &frame::key::rail);
}

std::optional<rma_address> initiator::find_flush_key(rail_id rail) const noexcept {
  if (flush_keys_.empty()) return std::nullopt;
  const frame::flush_key& key_frame = flush_keys_[get_path_index(rail)];
  if (key_frame.rail != rail || key_frame.outcome != frame::result_code::ok) return std::nullopt;
  return key_frame.remote_address;
}

void initiator::on(const frame::flush_key& notification) {
  flush_keys_.resize(max_paths);
  frame::flush_key& key_frame = flush_keys_[get_path_index(notification.rail)];
  if (key_frame.rail < notification.rail) key_frame = notification;
}

void initiator::access::on_chunk_transferred(const chunk& data_chunk) {
  if (op.is_overhead) return;
  traffic_stats& stats = owner_.context_.packets.get_stats(data_chunk.rail);
  (op.kind == transfer::opcode::put ? stats.bytes_put : stats.bytes_got) += data_chunk.size;
}

void initiator::access::on_chunk_dropped(const chunk& data_chunk) noexcept {
  is_launched_whole = owner_.is_idle_ = false;
  if (data_chunk.launch_time && !is_bulk(data_chunk.rail)) owner_.framed_.cancel(data_chunk, is_raw(op));
}

void initiator::device_access::resolve_chunk(chunk& data_chunk) {
  stripe_scheduler& chunks = owner_.context_.chunks;
  chunks.try_use_device_region(data_chunk) ? access::resolve_chunk(data_chunk)
                                           : chunks.stop(*this, status::not_supported);
}

void initiator::start(remote_transfer& op) {
  if (stop_status_ != status::ok) return context_.complete(op, stop_status_);
  if (is_atomic(op) && is_raw(op)) return context_.complete(op, status::not_supported);
  op.posted = ++last_sequence_;
  // Queued first, so that it is completed if an allocation fails.
  (op.kind == transfer::opcode::fence ? fences_ : get_queue(op).waiting).push_back(op);
  if (std::exchange(is_idle_, false)) is_idle_ = try_launch_whole(op);
}

void initiator::advance() {
  // The scheduler may finish a job as soon as it starts, if the job is empty or outside its grant.
  for (bool repeat = true; std::exchange(repeat, false);) {
    for (queue& access_queue : queues_) {
      while (!access_queue.waiting.empty() && try_start(static_cast<remote_transfer&>(access_queue.waiting.first()))) {
      }
    }
    context_.chunks.schedule_chunks();
    while (complete_next()) repeat = true;
  }
  acknowledge_revokes();
  // A cancelled put may still write to the peer's memory until the peer has closed the rail, or replied to its frames.
  if (!fences_.empty() && !context_.chunks.is_fenced()) complete_fences();
  is_idle_ = fences_.empty() && queues_[0].waiting.empty() && queues_[1].waiting.empty() &&
             queues_[2].waiting.empty() &&
             std::ranges::all_of(active_, [](const auto& access_job) { return access_job->is_launched_whole; });
}

void initiator::on_chunk_ended(access& access_job) {
  if (is_idle_ && access_job.get_result() == status::ok) {
    WEFT_ASSERT(access_job.is_finished());
    return complete_access(
        std::ranges::find_if(active_, [&](const auto& entry) { return entry.get() == &access_job; }));
  }
  is_idle_ = false;
}

bool initiator::complete_next() {
  const auto finished = std::ranges::find_if(active_, [](const auto& access_job) { return access_job->is_finished(); });
  if (finished == active_.end()) return false;
  complete_access(finished);
  return true;
}

void initiator::complete_access(std::vector<std::unique_ptr<access>>::iterator finished) {
  remote_transfer& op = (*finished)->op;
  const status result = (*finished)->get_result();
  const grant_id grant = op.target.grant;
  active_.erase(finished);
  WEFT_ASSERT(get_queue(op).active_count > 0);
  --get_queue(op).active_count;
  if (result != status::ok) {
    complete(op, result);
  } else if (!op.notification) {
    op.transferred = op.size;
    complete(op, result);
  } else {
    stop_status_ == status::ok ? notifications_.send(op) : complete(op, stop_status_);
  }
  release_if_idle(grant);
}

void initiator::complete_fences() {
  std::size_t oldest = last_sequence_ + 1;
  for (const auto& access_job : active_) oldest = std::min(oldest, get_sequence(access_job->op));
  for (const queue& access_queue : queues_) {
    if (!access_queue.waiting.empty()) oldest = std::min(oldest, get_sequence(access_queue.waiting.first()));
  }
  for (std::size_t index = 0; index < atomics_.size(); ++index) {
    if (atomics_[index]) oldest = std::min(oldest, get_sequence(*atomics_[index]));
  }
  const auto is_earlier = [&](const operation& put) { return get_sequence(put) < get_sequence(fences_.first()); };
  while (!fences_.empty() && get_sequence(fences_.first()) < oldest && !notifications_.has_waiting(is_earlier))
    context_.complete(fences_.first(), status::ok);
}

void initiator::complete(remote_transfer& op, status result) {
  if (result == status::access_denied && stop_status_ == status::ok) context_.host.set_error_text(unknown_grant_text);
  if (result == status::bad_address && !context_.host.has_memory_fault(op.buffers, op.kind == transfer::opcode::get))
    context_.host.set_error_text("the memory of the peer's grant is not accessible: its file may have been truncated");
  context_.complete(op, result);
}

initiator::access& initiator::add_access(remote_transfer& op) {
  if (op.notification) notifications_.prepare(op.target.grant);
  access& added = *active_.emplace_back(std::make_unique<access>(*this, op));
  ++get_queue(op).active_count;
  return added;
}

// The short path for a small put or get whose key is cached. No earlier access is waiting, so it overtakes none.
bool initiator::try_launch_whole(remote_transfer& op) {
  const bool is_put_or_get = op.kind == transfer::opcode::put || op.kind == transfer::opcode::get;
  if (!is_put_or_get || op.size == 0 || op.buffers.size() != 1 || !op.offsets.empty() || op.is_overhead ||
      context_.may_use_device(op.target.grant)) {
    return false;
  }
  const rail_state* const bulk = context_.chunks.find_rail_for_whole(op.size);
  const auto entry = keys_.find(op.target.grant);
  if (!bulk || is_raw(op) || needs_flush(op, *bulk) || entry == keys_.end() || entry->second.by_rail.size() != 1)
    return false;
  const frame::key& key_frame = entry->second.by_rail.front();
  if (key_frame.rail != bulk->id || key_frame.outcome != frame::result_code::ok || !is_allowed(op, key_frame))
    return false;

  access& access_job = add_access(op);
  op.unlink();
  op.is_in_progress = true;
  const rma_address& base = key_frame.remote_address;
  context_.chunks.start_whole(access_job, *bulk, {base.address + op.target.offset + op.offset, base.key});
  access_job.is_launched_whole = true;
  return true;
}

bool initiator::try_start(remote_transfer& op) {
  access* access_job = nullptr;
  if (!is_atomic(op)) {
    if (get_queue(op).active_count >= max_in_flight || pending_lookups_ >= max_in_flight) return false;
    access_job = &add_access(op);
  } else {
    if (atomics_.size() >= max_in_flight) return false;
    auto& atomic = static_cast<atomic_transfer&>(op);
    context_.packets.write(frame::atomic{op.target.grant, op.target.offset + op.offset,
                                         static_cast<std::uint8_t>(op.kind == transfer::opcode::compare_swap),
                                         atomic.words[atomic_transfer::operand],
                                         atomic.words[atomic_transfer::expected]});
    atomics_.push_back(&atomic);
  }
  op.unlink();
  op.is_in_progress = true;
  // Last, since it may throw `std::bad_alloc`.
  if (access_job && !(context_.may_use_device(op.target.grant) && try_delegate(*access_job)))
    context_.chunks.start(*access_job);
  return true;
}

bool initiator::try_delegate(access& access_job) {
  remote_transfer& op = access_job.op;
  if (op.is_overhead) {
    if (!static_cast<const internal_access&>(op).has_device_buffers) return false;
    active_.back() = std::make_unique<device_access>(*this, op);  // Replaces `access_job`.
    context_.chunks.start(*active_.back());
    return true;
  }
  device_transport* const transport = context_.host.get_device_transport();
  return transport && transport->try_start(access_job, op.target, op.offset);
}

void initiator::resolve_address(access& access_job, chunk& data_chunk) {
  const remote_range& target = access_job.op.target;
  const std::uint64_t start = get_grant_offset(access_job.op, data_chunk);
  if (is_raw(access_job.op)) return framed_.launch(data_chunk, {target.base.address + start, target.base.key}, true);
  if (!is_bulk(data_chunk.rail)) return framed_.launch(data_chunk, {start, std::to_underlying(target.grant)}, false);
  if (data_chunk.is_packed) return packed_.launch(data_chunk, target.grant, start);

  std::vector<frame::key>& rail_keys = keys_[target.grant].by_rail;
  const auto key_frame = std::ranges::find(rail_keys, data_chunk.rail, &frame::key::rail);
  if (key_frame == rail_keys.end()) {
    rail_keys.push_back({target.grant, data_chunk.rail});
    context_.packets.write(frame::lookup{target.grant, data_chunk.rail});
    ++pending_lookups_;
  } else if (key_frame->outcome == frame::result_code::ok) {
    launch(access_job, data_chunk, *key_frame);
  }
}

void initiator::launch(access& access_job, chunk& data_chunk, const frame::key& key_frame) {
  // The target's provider would also reject the access, but by failing the rail.
  const remote_transfer& op = access_job.op;
  if (!is_allowed(op, key_frame)) return context_.chunks.stop(access_job, status::access_denied);
  access_job.is_launched_whole = data_chunk.size == op.size && is_small(op) && !op.is_overhead;
  const rma_address remote_address{key_frame.remote_address.address + get_grant_offset(op, data_chunk),
                                   key_frame.remote_address.key};
  if (!needs_flush(op, *context_.bulk.find(data_chunk.rail)))
    return context_.chunks.launch_chunk(data_chunk, remote_address);
  const bool is_readable = (key_frame.rights & remote_access::read) != remote_access::none;
  const std::optional<rma_address> key = find_flush_key(data_chunk.rail);
  context_.chunks.launch_chunk(data_chunk, remote_address, !key && is_readable ? remote_address : key);
}

void initiator::on_key(const frame::key& response, bool is_transient) {
  if (pending_lookups_ == 0)
    throw_malformed("the key of grant {} matches no lookup", std::to_underlying(response.grant));
  --pending_lookups_;
  const status outcome = to_status(response.outcome);
  const auto entry = keys_.find(response.grant);
  if (entry == keys_.end()) return;
  std::vector<frame::key>& rail_keys = entry->second.by_rail;
  const auto pending_key = std::ranges::find(rail_keys, response.rail, &frame::key::rail);
  if (pending_key == rail_keys.end()) return;
  if (outcome == status::ok) {
    *pending_key = response;
    entry->second.is_transient |= is_transient;
  } else {
    rail_keys.erase(pending_key);
    if (rail_keys.empty()) keys_.erase(entry);
  }

  for (const auto& access_job : active_) {
    if (access_job->op.target.grant != response.grant) continue;
    for (chunk& data_chunk : access_job->get_chunks()) {
      if (data_chunk.rail != response.rail || data_chunk.launch_time) continue;
      outcome == status::ok ? launch(*access_job, data_chunk, response) : context_.chunks.stop(*access_job, outcome);
      if (access_job->get_result() != status::ok) break;  // `stop` has destroyed the job's unlaunched chunks.
    }
  }
  release_if_idle(response.grant);
}

// Most grants serve one request. After the key is released, the peer can revoke without a frame or closing a rail.
void initiator::release_if_idle(grant_id grant) {
  const auto entry = keys_.find(grant);
  if (entry == keys_.end() || !entry->second.is_transient) return;
  if (std::ranges::any_of(entry->second.by_rail,
                          [](const frame::key& key_frame) { return key_frame.outcome != frame::result_code::ok; }) ||
      std::ranges::any_of(active_, [&](const auto& access_job) { return access_job->op.target.grant == grant; })) {
    return;
  }
  keys_.erase(entry);
  context_.packets.write(frame::grant_release{grant});
}

void initiator::on_rail_lost(rail_id id) noexcept {
  for (auto entry = keys_.begin(); entry != keys_.end();) {
    std::erase_if(entry->second.by_rail, [&](const frame::key& key_frame) { return key_frame.rail == id; });
    entry = entry->second.by_rail.empty() ? keys_.erase(entry) : std::next(entry);
  }
}

void initiator::on(const frame::result& response) {
  if (atomics_.empty()) throw_malformed("a result frame arrived with no atomic in flight");
  const status outcome = to_status(response.outcome);
  atomic_transfer* op = atomics_.pop_front();
  if (!op) return;
  op->words[atomic_transfer::previous] = response.previous_value;
  if (outcome == status::ok) ++context_.packets.get_stats().atomics;
  complete(*op, outcome);
}

void initiator::on(const frame::revoke& request) {
  if (revoking_.size() >= max_pending_revocations)
    throw failure(status::credit_overrun,
                  format_text("pending revocation count exceeds limit {}", max_pending_revocations));
  keys_.erase(request.grant);
  for (const auto& access_job : active_) {
    if (access_job->op.target.grant == request.grant && !access_job->is_finished())
      context_.chunks.stop(*access_job, status::access_denied);
  }
  revoking_.push_back(request.grant);
  acknowledge_revokes();
}

void initiator::acknowledge_revokes() {
  std::erase_if(revoking_, [&](grant_id grant) {
    const bool in_use = std::ranges::any_of(active_, [&](const auto& access_job) {
      return access_job->op.target.grant == grant && !access_job->is_finished();
    });
    if (!in_use) context_.packets.write_response(frame::revoked{grant});
    return !in_use;
  });
}

void initiator::cancel_in_flight(const operation* op, status error) {
  for (const auto& access_job : active_) {
    if ((op && op != &access_job->op) || access_job->is_finished() || access_job->reclaim_time != never) continue;
    context_.chunks.stop(*access_job, error);
    access_job->reclaim_time = context_.schedule_reclaim();
  }
  for (std::size_t index = 0; index < atomics_.size(); ++index) {
    atomic_transfer*& atomic = atomics_[index];
    if (atomic && (!op || op == atomic)) context_.complete(*std::exchange(atomic, nullptr), error);
  }
}

void initiator::cancel_all(status error) {
  cancel_in_flight(nullptr, error);
  notifications_.cancel_all(error);
  for (queue& access_queue : queues_) context_.complete_all(access_queue.waiting, error);
  context_.complete_all(fences_, error);
}

void initiator::stop(status error) {
  cancel_all(error);
  stop_status_ = error;
}

void initiator::collect_overdue_rails(time_point now, std::vector<rail_id>& rails) {
  for (const auto& access_job : active_) {
    if (context_.consume_if_expired(access_job->reclaim_time, now)) access_job->collect_rails(rails);
  }
}

}  // namespace weft::detail::protocol
