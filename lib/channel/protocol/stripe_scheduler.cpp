#include "channel/protocol/stripe_scheduler.hpp"

#include <algorithm>
#include <memory>

#include "channel/protocol/packed_access.hpp"

namespace weft::detail::protocol {
namespace {

// Target duration of a chunk, which bounds the delay of a heartbeat or a cancellation.
constexpr double chunk_seconds = 0.004;
constexpr std::size_t min_chunk_size = std::size_t{16} << 10U;
constexpr std::size_t max_pinned_chunk_size = std::size_t{256} << 10U;
constexpr std::size_t full_chunks_per_rail = 4;
constexpr std::array<std::size_t, job::class_count> max_chunks_per_rail{4, 32, 32};
constexpr double decay_factor = 0.9;

// On a socket the event loop copies each chunk, and a message waits behind all chunks in flight. So while messages
// arrive, large accesses are sent in bursts with a pause after each. The path also idles for a round trip, so a burst
// lasts many round trips.
constexpr std::size_t min_burst_size = std::size_t{3} << 20U;
constexpr double round_trips_per_burst = 32;
constexpr duration burst_pause = std::chrono::microseconds(60);
constexpr duration throttle_duration = std::chrono::milliseconds(20);

// Limits for scattered jobs. The first two bound the work of one progress pass.
constexpr std::size_t max_scattered_chunks_per_rail = 8;
constexpr std::size_t max_slices_per_chunk = 1024;
// Above this mean slice size, the two copies of packing cost more than the posts that they save.
constexpr std::size_t max_packed_slice_size = std::size_t{24} << 10U;

}  // namespace

void stripe_scheduler::start(job& transfer_job) {
  // On sockets the first `copy_page_offset` bytes go last, so that the other chunks are not aligned with a socket
  // buffer.
  if (transfer_job.size_ > max_chunk_size && transfer_job.offsets_.empty() &&
      std::ranges::none_of(packets_.get_rails(),
                           [](const auto& candidate) { return candidate->transport.get_capabilities().pins_memory; })) {
    transfer_job.unassigned_ranges_ = {{0, copy_page_offset},
                                       {copy_page_offset, transfer_job.size_ - copy_page_offset}};
    transfer_job.next_offset_ = transfer_job.size_;
  }
  class_queues_[transfer_job.get_class_index()].push_back(transfer_job);
}

const rail_state* stripe_scheduler::find_rail_for_whole(std::size_t size) const noexcept {
  constexpr auto class_index = std::to_underlying(job::traffic_class::small_access);
  const auto& rails = packets_.get_rails();
  if (size >= min_chunk_size || is_fenced() || rails.size() != 1 || !rails.front()->is_confirmed) return nullptr;
  const std::size_t path_index = get_path_index(rails.front()->id);
  const rail_state* const bulk = bulk_.find_on_path(path_index);
  const rate_estimator& path = estimators_[path_index];
  const bool is_below_limits = path.class_chunks[class_index] < max_chunks_per_rail[class_index] &&
                               path.class_bytes[class_index] < full_chunks_per_rail * min_chunk_size;
  return bulk && bulk->is_confirmed && is_below_limits ? bulk : nullptr;
}

void stripe_scheduler::start_whole(job& transfer_job, const rail_state& bulk, rma_address remote_address) {
  WEFT_ASSERT(transfer_job.class_ == job::traffic_class::small_access && transfer_job.offsets_.empty());
  class_queues_[transfer_job.get_class_index()].append(transfer_job);
  chunk& part = *std::make_unique<chunk>(transfer_job, bulk.id, 0).release();
  transfer_job.chunks_.append(part);
  transfer_job.next_offset_ = transfer_job.size_;
  assign_bytes(part, transfer_job.size_);
  part.buffers = transfer_job.buffers_;
  part.remote = remote_address;
  // So short a chunk is not measured. Its launch time only detects a silent connection, which a copying rail is not.
  part.launch_time = bulk.transport.get_capabilities().copies_accesses ? never : time_.now();
  part.pending_post_count = 1;
  bulk.transport.as_access_rail()->start_access(part);
}

void stripe_scheduler::stop(job& transfer_job, status error) noexcept {
  if (transfer_job.delegate_) return transfer_job.delegate_->stop(error);
  if (transfer_job.result_ == status::ok) transfer_job.result_ = error;
  bulk_.reset_failure_counts();
  for (chunk& part : transfer_job.chunks_) {
    if (!part.launch_time || !is_bulk(part.rail)) finish_chunk(part, false);
  }
}

void stripe_scheduler::schedule_chunks(list<job, job>& jobs) {
  for (auto next = jobs.begin(); next != jobs.end();) {
    job& transfer_job = *next;
    if (transfer_job.result_ != status::ok || transfer_job.assigned_bytes_ == transfer_job.size_) {
      ++next;
      continue;
    }
    const rail_assignment assignment = is_fenced() && transfer_job.direction_ == transfer::opcode::put
                                           ? rail_assignment()
                                           : select_assignment(transfer_job);
    if (!assignment.state) return;
    create_chunk(transfer_job, assignment);
  }
}

void stripe_scheduler::throttle_for_messages(const chunk& completed, time_point now) {
  if (completed.priority_credit_at_launch == get_priority_credit()) return;
  const auto round_trip = bulk_.find(completed.rail)->transport.get_min_round_trip();
  if (!round_trip) return;
  rate_estimator& path = get_estimator(completed.rail);
  path.throttle_end_time = now + throttle_duration;
  const double bytes = round_trips_per_burst * path.get_rate() * std::chrono::duration<double>(*round_trip).count();
  path.burst_size = std::max(min_burst_size, static_cast<std::size_t>(bytes));
}

bool stripe_scheduler::is_pausing(rate_estimator& path) {
  if (path.last_completion_time >= path.throttle_end_time) path.burst_bytes_used = 0;
  if (path.burst_bytes_used == 0 || path.burst_bytes_used < path.burst_size) return false;
  if (path.class_chunks[static_cast<std::size_t>(job::traffic_class::large_access)] > 0) return true;
  if (!time_.has_passed(path.last_completion_time + burst_pause, time_.now())) return true;
  path.burst_bytes_used = 0;
  return false;
}

std::size_t stripe_scheduler::get_chunk_size(const rail_state& state) noexcept {
  const double limit = state.transport.get_capabilities().pins_memory ? max_pinned_chunk_size : max_chunk_size;
  const auto size = static_cast<std::size_t>(std::min(get_estimator(state.id).get_rate() * chunk_seconds, limit));
  return std::max(size / min_chunk_size, std::size_t{1}) * min_chunk_size;
}

bool stripe_scheduler::has_capacity(const rail_state& state, const job& transfer_job) {
  rate_estimator& path = get_estimator(state.id);
  const std::size_t class_index = transfer_job.get_class_index();
  if (is_inline_pull(state, transfer_job)) return path.class_chunks[class_index] < packets_.get_max_copy_requests();
  const std::size_t limit =
      transfer_job.offsets_.empty() ? max_chunks_per_rail[class_index] : max_scattered_chunks_per_rail;
  if (transfer_job.class_ == job::traffic_class::large_access && is_pausing(path)) return false;
  const std::size_t in_flight_size = path.class_bytes[class_index];
  return path.class_chunks[class_index] < limit && (in_flight_size < full_chunks_per_rail * min_chunk_size ||
                                                    in_flight_size < full_chunks_per_rail * get_chunk_size(state));
}

// Sizes the shares so that all rails finish together, and a slow rail does not delay the job.
stripe_scheduler::rail_assignment stripe_scheduler::select_assignment(job& transfer_job) {
  const std::uint64_t remaining_size = transfer_job.size_ - transfer_job.assigned_bytes_;
  // One chunk on the only rail needs no rate.
  if (const auto& rails = packets_.get_rails(); rails.size() == 1 && remaining_size <= min_chunk_size &&
                                                transfer_job.class_ == job::traffic_class::small_access) {
    const rail_state* only = rails.front()->is_confirmed ? transfer_job.select_rail(*rails.front()) : nullptr;
    return only && has_capacity(*only, transfer_job) ? rail_assignment{only, remaining_size} : rail_assignment();
  }
  const auto remaining = static_cast<double>(remaining_size);
  std::array<const rail_state*, max_paths> candidates{};
  std::size_t count = 0;
  double total_bytes = remaining;
  double total_rate = 0;
  for (const auto& main : packets_.get_rails()) {
    const rail_state* candidate = main->is_confirmed ? transfer_job.select_rail(*main) : nullptr;
    if (!candidate) continue;
    candidates[count++] = candidate;
    total_bytes += get_estimator(candidate->id).get_in_flight_bytes();
    total_rate += get_estimator(candidate->id).get_rate();
  }

  const rail_state* best = nullptr;
  double best_share = 0;
  for (const rail_state* candidate : std::span(candidates).first(count)) {
    if (!has_capacity(*candidate, transfer_job)) continue;
    const rate_estimator& path = get_estimator(candidate->id);
    double share = total_bytes * path.get_rate() / total_rate - path.get_in_flight_bytes();
    // Probe an idle rail, so that a low rate estimate can recover.
    if (path.get_in_flight_bytes() == 0 && remaining >= max_chunk_size) share = std::max(share, double{min_chunk_size});
    if (share > best_share) std::tie(best, best_share) = std::pair(candidate, share);
  }
  if (!best) return {};
  const bool leaves_small_remainder = remaining - best_share < min_chunk_size;
  const double size = leaves_small_remainder ? remaining : std::max(best_share, double{min_chunk_size});
  const std::size_t max_size = is_inline_pull(*best, transfer_job) ? packets_.get_max_payload() : get_chunk_size(*best);
  return {best, static_cast<std::size_t>(std::min(size, static_cast<double>(max_size)))};
}

void stripe_scheduler::create_chunk(job& transfer_job, rail_assignment assignment) {
  const bool is_reassigned = !transfer_job.unassigned_ranges_.empty();
  const job::range free_range =
      is_reassigned ? transfer_job.unassigned_ranges_.back()
                    : job::range{transfer_job.next_offset_, transfer_job.size_ - transfer_job.next_offset_};
  std::size_t size = std::min<std::uint64_t>(assignment.size, free_range.size);
  chunk& part = *std::make_unique<chunk>(transfer_job, assignment.state->id, free_range.offset).release();
  transfer_job.chunks_.push_back(part);
  if (!transfer_job.offsets_.empty()) size = fit_slices(part, *assignment.state, size);
  if (!is_reassigned) {
    transfer_job.next_offset_ += size;
  } else if (size == free_range.size) {
    transfer_job.unassigned_ranges_.pop_back();
  } else {
    transfer_job.unassigned_ranges_.back() = {free_range.offset + size, free_range.size - size};
  }

  assign_bytes(part, size);
  part.is_fragment = transfer_job.size_ > max_pinned_chunk_size && transfer_job.offsets_.size() <= 1;
  if (transfer_job.class_ == job::traffic_class::large_access) get_estimator(part.rail).burst_bytes_used += size;
  transfer_job.resolve_chunk(part);
}

void stripe_scheduler::assign_bytes(chunk& part, std::size_t size) noexcept {
  job& transfer_job = part.parent_job;
  part.kind = transfer_job.direction_;
  part.size = size;
  transfer_job.assigned_bytes_ += size;
  rate_estimator& path = get_estimator(part.rail);
  path.class_bytes[transfer_job.get_class_index()] += size;
  ++path.class_chunks[transfer_job.get_class_index()];
}

bool stripe_scheduler::try_use_device_region(chunk& part) {
  if (!is_bulk(part.rail) || part.is_packed) return false;
  position start;
  const segment first = take_segment(part.parent_job.buffers_, start, part.parent_job.size_);
  const auto purpose = part.kind == transfer::opcode::get ? rail::registration_purpose::local_sink
                                                          : rail::registration_purpose::local_source;
  auto region = bulk_.find(part.rail)->transport.register_memory(first, first, purpose);
  if (!region || !region->descriptor) return false;
  part.descriptor = region->descriptor;
  part.registration = std::move(region->registration);
  part.is_fragment = false;  // It needs no further registration.
  return true;
}

// Decides whether a chunk of a scattered job is packed, and returns its size.
std::size_t stripe_scheduler::fit_slices(chunk& part, const rail_state& state, std::size_t max_bytes) {
  job& transfer_job = part.parent_job;
  const auto measure = [&](std::size_t byte_limit, std::size_t slice_limit) {
    position cursor = transfer_job.seek(part.offset);
    std::size_t bytes = 0;
    std::size_t slice_count = 0;
    for (; bytes < byte_limit && slice_count < slice_limit; ++slice_count)
      bytes += take_segment(transfer_job.buffers_, cursor, byte_limit - bytes).size();
    return std::pair(bytes, slice_count);
  };
  if (state.packs_extents) {
    const auto [bytes, slice_count] =
        measure(std::min(max_bytes, packed_access::max_data_size), packed_access::max_segments);
    part.is_packed = bytes <= slice_count * max_packed_slice_size;
    if (part.is_packed) return bytes;
  }
  return measure(max_bytes, max_slices_per_chunk).first;
}

void stripe_scheduler::truncate_chunk(chunk& part, std::size_t size) {
  WEFT_ASSERT(!part.launch_time && size <= part.size);
  const std::size_t remainder = part.size - size;
  if (remainder == 0) return;
  part.parent_job.unassigned_ranges_.push_back({part.offset + size, remainder});
  part.parent_job.assigned_bytes_ -= remainder;
  get_estimator(part.rail).class_bytes[part.parent_job.get_class_index()] -= remainder;
  part.size = size;
}

void stripe_scheduler::prepare_chunk(chunk& part) {
  job& transfer_job = part.parent_job;
  position cursor = transfer_job.seek(part.offset);
  for_each_segment(transfer_job.buffers_, cursor, part.size, [&](segment slice) {
    part.slices.push_back(slice);
    if (!transfer_job.offsets_.empty())
      part.slice_offsets.push_back(transfer_job.offsets_[cursor.index] + cursor.offset - slice.size());
  });
  part.buffers = part.slices;
  part.offsets = part.slice_offsets;
  if (part.slices.size() == 1 && part.is_fragment && is_bulk(part.rail))
    use_registration(part, *bulk_.find(part.rail), transfer_job.buffers_[cursor.index]);
  part.launch_time = time_.now();
  part.priority_credit_at_launch = get_priority_credit();
  part.pending_post_count = 1;
}

void stripe_scheduler::launch_chunk(chunk& part, rma_address remote_address, std::optional<rma_address> flush) {
  WEFT_ASSERT(is_bulk(part.rail));
  access_rail& transport = *bulk_.find(part.rail)->transport.as_access_rail();
  prepare_chunk(part);
  part.remote = remote_address;
  if (flush) ++part.pending_post_count;
  transport.start_access(part);
  if (!flush) return;
  flush_read& read = part.flush.emplace();
  read.write = &part;
  read.kind = transfer::opcode::get;
  read.is_overhead = true;
  read.buffers = {&flush_buffer_, 1};
  read.size = flush_buffer_.size();
  read.remote = *flush;
  transport.start_access(read);
}

// Shares one registration among many chunks, if the rail pins memory and agrees to register the range.
void stripe_scheduler::use_registration(chunk& part, rail_state& state, segment buffer) {
  if (!state.transport.get_capabilities().pins_memory) return;
  job& transfer_job = part.parent_job;
  const segment slice = part.slices.front();
  auto cached =
      std::ranges::find(transfer_job.registered_, state.id, [](const auto& candidate) { return candidate.first; });
  if (cached == transfer_job.registered_.end() || !contains(cached->second.bytes, slice)) {
    // A receive's buffer may be far larger than the message.
    const auto before = std::min<std::uint64_t>(static_cast<std::size_t>(slice.data() - buffer.data()), part.offset);
    const auto after = std::min<std::uint64_t>(static_cast<std::size_t>(buffer.data() + buffer.size() - slice.data()),
                                               transfer_job.size_ - part.offset);
    const auto purpose = part.kind == transfer::opcode::get ? rail::registration_purpose::local_sink
                                                            : rail::registration_purpose::local_source;
    auto registration = state.transport.register_memory(slice, {slice.data() - before, before + after}, purpose);
    if (!registration) return;
    if (cached == transfer_job.registered_.end())
      cached = transfer_job.registered_.emplace(cached, state.id, registered_memory());
    cached->second = std::move(*registration);
  }
  part.descriptor = cached->second.descriptor;
  part.registration = cached->second.registration;
}

void stripe_scheduler::fill_chunk(chunk& part, const_segment bytes) {
  truncate_chunk(part, bytes.size());
  position cursor = part.parent_job.seek(part.offset);
  if (host_.is_truncated(part.parent_job.buffers_, cursor, bytes.size()))
    return stop(part.parent_job, status::bad_address);
  scatter(bytes, part.parent_job.buffers_, cursor);
  packets_.get_stats(part.rail).bytes_copied += part.size;
  finish_chunk(part, true);
}

void stripe_scheduler::on_transferred(transfer& op) {
  chunk& part = op.is_overhead ? *static_cast<flush_read&>(op).write : static_cast<chunk&>(op);
  WEFT_ASSERT(part.pending_post_count > 0);
  if (--part.pending_post_count > 0) return;
  if (part.flush && part.result == status::ok) part.result = part.flush->result;
  job& transfer_job = part.parent_job;
  const status result = part.result;
  // A small chunk's duration measures latency, not throughput.
  if (part.size >= min_chunk_size || transfer_job.class_ != job::traffic_class::small_access) measure_chunk(part);
  if (result == status::ok) bulk_.on_success(part.rail);
  finish_chunk(part, result == status::ok);
  if (result != status::ok) stop(transfer_job, result);
  transfer_job.on_chunk_ended();
}

void stripe_scheduler::measure_chunk(const chunk& part) {
  const time_point now = time_.now();
  rate_estimator& path = get_estimator(part.rail);
  if (part.result == status::ok && part.size >= min_chunk_size) {
    const std::chrono::duration<double> elapsed = now - std::max(*part.launch_time, path.last_completion_time);
    path.bytes = path.bytes * decay_factor + static_cast<double>(part.size);
    path.seconds = path.seconds * decay_factor + std::max(elapsed.count(), 1e-7);
  }
  path.last_completion_time = now;
  if (part.parent_job.class_ == job::traffic_class::large_access) throttle_for_messages(part, now);
}

void stripe_scheduler::finish_chunk(chunk& part, bool is_transferred) {
  const std::unique_ptr<chunk> owner(&part);
  job& transfer_job = part.parent_job;
  get_estimator(part.rail).class_bytes[transfer_job.get_class_index()] -= part.size;
  --get_estimator(part.rail).class_chunks[transfer_job.get_class_index()];
  if (!is_transferred) transfer_job.on_chunk_dropped(part);
  if (is_transferred) {
    transfer_job.transferred_bytes_ += part.size;
    transfer_job.on_chunk_transferred(part);
  } else if (transfer_job.result_ == status::ok) {
    transfer_job.unassigned_ranges_.push_back({part.offset, part.size});
    transfer_job.assigned_bytes_ -= part.size;
  }
}

time_point stripe_scheduler::get_oldest_launch_time(rail_id id) const noexcept {
  time_point oldest = never;
  for (const auto& jobs : class_queues_) {
    for (const job& transfer_job : jobs) {
      for (const chunk& part : transfer_job.chunks_) {
        if (part.rail == id) oldest = std::min(oldest, part.launch_time.value_or(never));
      }
    }
  }
  return oldest;
}

bool stripe_scheduler::has_memory_fault(const job& transfer_job, rail_id id) {
  if (transfer_job.has_device_buffers()) return false;
  for (const chunk& part : transfer_job.chunks_) {
    if (part.rail == id && part.launch_time && host_.has_memory_fault(part.buffers, part.kind == transfer::opcode::get))
      return true;
  }
  return false;
}

void stripe_scheduler::on_rail_lost(rail_id id) {
  for (auto& jobs : class_queues_) {
    for (job& transfer_job : jobs) {
      std::erase_if(transfer_job.registered_, [&](const auto& candidate) { return candidate.first == id; });
      if (transfer_job.result_ == status::ok && has_memory_fault(transfer_job, id))
        stop(transfer_job, status::bad_address);
      for (chunk& part : transfer_job.chunks_) {
        if (part.rail != id) continue;
        if (part.launch_time && part.kind == transfer::opcode::put) set_fence(fence_cause::lost_put, true);
        finish_chunk(part, false);
      }
    }
  }
  // The path's bulk rail is closed before its main rail, so no chunk remains.
  if (!is_bulk(id)) get_estimator(id) = {};
}

}  // namespace weft::detail::protocol
