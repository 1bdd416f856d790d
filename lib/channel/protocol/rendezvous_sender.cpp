#include "channel/protocol/rendezvous_sender.hpp"

#include "memory/range_check.hpp"
#include "memory/ticket.hpp"

namespace weft::detail::protocol {
namespace {

constexpr std::size_t max_unreleased_keys = 128;
// At most one message is pushed in each round trip, while the reads of several messages overlap.
constexpr duration max_push_round_trip = std::chrono::microseconds(200);
// With a smaller window, a split write would wait for credit more often than a rendezvous waits for the peer.
constexpr std::uint64_t min_split_window = std::uint64_t{256} << 10U;

}  // namespace

rendezvous_sender::message& rendezvous_sender::add_message(transfer& op, std::uint64_t size) {
  WEFT_ASSERT(has_capacity() && size > 0 && size <= op.size);
  message& added = *messages_.emplace_back(std::make_unique<message>(op, rendezvous_id{++announced_count_}, size));
  is_empty_ = false;
  op.is_in_progress = true;
  max_announced_size_ = std::max(max_announced_size_, size);
  return added;
}

// A truncated file would break the main rail, which cannot be replaced, so only a bulk rail reads mapped files.
bool rendezvous_sender::should_push(const transfer& op) {
  return op.size >= min_checked_size && op.size <= max_pushed_size && !context_.host.may_map_file(op.buffers) &&
         has_fast_main_rail(op);
}

// A short buffer, such as a string literal in a header, is copied at once, so it may be part of a mapped file.
bool rendezvous_sender::should_split_write(const transfer& op) {
  const auto is_long_file_mapping = [&](const segment& buffer) {
    return buffer.size() >= min_checked_size && context_.host.may_map_file({&buffer, 1});
  };
  return context_.parameters.peer.window >= min_split_window && has_fast_main_rail(op) &&
         std::ranges::none_of(op.buffers, is_long_file_mapping);
}

bool rendezvous_sender::has_fast_main_rail(const transfer& op) {
  if (!context_.packets.supports_long_payloads(op.buffers)) return false;
  if (!has_short_round_trip_) {
    const auto round_trip = context_.packets.get_rails().front()->transport.get_min_round_trip();
    has_short_round_trip_ = round_trip && *round_trip <= max_push_round_trip;
  }
  return has_short_round_trip_;
}

void rendezvous_sender::start_push(transfer& op, std::uint64_t free_credit) {
  constexpr std::uint64_t two_pages = 4 * copy_page_offset;
  message& added = add_message(op, op.size);
  added.push = push_state{std::min<std::uint64_t>(free_credit, context_.packets.get_large_packet_size()) / two_pages *
                          two_pages};
  context_.packets.write(frame::rendezvous_push{added.id, added.size});
}

bool rendezvous_sender::push_data() {
  packetiser& packets = context_.packets;
  message& entry = *messages_.back();
  auto& [size_limit, written_size] = *entry.push;
  // With two packets before the claim, the peer answers the first while the second is written.
  const std::uint64_t max_part_size = size_limit < entry.size ? size_limit / 2 : size_limit;
  while (written_size < size_limit && packets.is_ready_for_long_payload()) {
    position cursor = entry.cursor.seek(entry.buffers, written_size);
    segment part = take_segment(entry.buffers, cursor, std::min(max_part_size, size_limit - written_size));
    part = part.first(packets.reserve_long_payload(part.size()));
    entry.copied_bytes +=
        part.size() - packets.write_long_payload(frame::rendezvous_data{static_cast<std::uint32_t>(part.size())}, part);
    written_size += part.size();
  }
  if (written_size < entry.size) return false;
  entry.is_committed = true;
  entry.buffers = {};
  complete_committed(entry);
  return true;
}

void rendezvous_sender::start(transfer& op, std::uint64_t size) {
  message& added = add_message(op, size);
  op.unlink();
  frame::rendezvous_request request{added.id, size};
  // An unsolicited key saves a round trip, but a cancellation must then wait for the peer.
  position start;
  if (op.remote.key != 0) {
    request.remote_address = op.remote;  // A grant of device memory.
  } else if (const segment first_slice = take_segment(op.buffers, start, size);
             was_last_delivered_ && !context_.parameters.is_multi_rail && first_slice.size() == size) {
    const rail_state* state = context_.bulk.select_rail(*context_.packets.get_rails().front());
    if (const registered_memory* memory =
            state && is_bulk(state->id) ? expose_slice(added, *state, first_slice, first_slice) : nullptr) {
      request.rail = state->id;
      request.remote_address = memory->get_remote_address(first_slice.data());
    }
  }
  context_.packets.write(request);
}

rendezvous_sender::message* rendezvous_sender::find(rendezvous_id id) const noexcept {
  const auto found = std::ranges::find(messages_, id, &message::id);
  return found == messages_.end() ? nullptr : found->get();
}

// Caches the latest registration on each rail, since it usually covers the next slice too.
const registered_memory* rendezvous_sender::expose_slice(message& entry, const rail_state& state, segment slice,
                                                         segment buffer) {
  auto cached = std::ranges::find_if(
      entry.exposures, [&](const exposure& candidate) { return !candidate.request && candidate.rail == state.id; });
  if (cached != entry.exposures.end() && contains(cached->memory.bytes, slice)) return &cached->memory;
  if (cached != entry.exposures.end()) entry.exposures.erase(cached);
  entry.is_copied_by_rail = state.transport.get_capabilities().copies_accesses;
  const bool is_next = &entry == messages_[messages_.front()->buffers.empty() ? 1 : 0].get();
  const auto purpose =
      is_next ? rail::registration_purpose::remote_read : rail::registration_purpose::deferred_remote_read;
  auto registration = state.transport.register_memory(slice, buffer, purpose);
  return registration ? &entry.exposures.emplace_back(state.id, std::nullopt, std::move(*registration)).memory
                      : nullptr;
}

void rendezvous_sender::on(const frame::key_request& request) {
  packetiser& packets = context_.packets;
  const rail_state* state = context_.bulk.find(request.rail);
  message* entry = find(request.message);
  // A `rendezvous_cancel` or `close_rail` frame is in flight, and serves as the response.
  if (!entry || entry->buffers.empty() || (entry->cancel_status != status::ok && !entry->is_committed) || !state)
    return;
  if (entry->push || (entry->op && entry->op->remote.key != 0))
    throw_malformed("key_request names message {}, which is pushed or has a grant", std::to_underlying(entry->id));
  if (request.size == 0 || request.size > stripe_scheduler::max_chunk_size ||
      !is_in_bounds(request.offset, request.size, entry->size)) {
    throw_malformed("key_request for {} bytes at offset {} is invalid for a message of {} bytes", request.size,
                    request.offset, entry->size);
  }
  std::size_t unreleased_key_count = 0;
  for (const auto& pending : messages_)
    unreleased_key_count += static_cast<std::size_t>(
        std::ranges::count_if(pending->exposures, [](const exposure& exposed) { return exposed.request.has_value(); }));
  if (unreleased_key_count >= max_unreleased_keys)
    throw failure(status::credit_overrun,
                  format_text("the peer's unreleased key count exceeds limit {}", max_unreleased_keys));

  const auto buffers = entry->buffers;
  position start = entry->cursor.seek(buffers, request.offset);
  position end = start;
  const segment slice = take_segment(buffers, end, request.size);
  // The part of the slice's buffer that belongs to the message. A stream may send only a prefix.
  const std::size_t slice_offset = end.offset - slice.size();
  const segment buffer = buffers[end.index].first(
      std::min<std::uint64_t>(buffers[end.index].size(), slice_offset + entry->size - request.offset));
  const bool is_whole = buffer.size() == entry->size;

  // A key on a main rail could not be reclaimed. Small slices are cheaper to send inline, which needs no registration.
  const bool needs_key = is_bulk(state->id) && (is_whole || slice.size() > packets.get_max_payload());
  const registered_memory* memory = needs_key ? expose_slice(*entry, *state, slice, buffer) : nullptr;
  if (!memory) {
    const auto size = static_cast<std::uint16_t>(std::min<std::size_t>(request.size, packets.get_max_payload()));
    if (entry->op && context_.host.is_truncated(buffers, start, size)) return fail_unreadable(*entry);
    gather(buffers, start, packets.write_response(frame::inline_data{request.id, size}, size));
    entry->copied_bytes += size;
  } else if (is_whole && contains(memory->bytes, buffer)) {
    packets.write_response(frame::key_reply{request.id, 0, memory->get_remote_address(buffer.data())});
  } else {
    packets.write_response(frame::key_reply{request.id, static_cast<std::uint32_t>(slice.size()),
                                            memory->get_remote_address(slice.data())});
    entry->exposures.push_back({state->id, request.id, *memory});
  }
}

void rendezvous_sender::on(const frame::key_release& release) {
  for (const auto& pending : messages_)
    std::erase_if(pending->exposures, [&](const exposure& exposed) { return exposed.request == release.id; });
}

void rendezvous_sender::on_rail_lost(rail_id id) {
  for (const auto& pending : messages_) {
    if (std::ranges::contains(pending->exposures, id, &exposure::rail)) fail_if_unreadable(*pending);
    std::erase_if(pending->exposures, [&](const exposure& exposed) { return exposed.rail == id; });
  }
}

// Requires that `entry` is committed or still exposed, so that `cancel` does not remove it.
void rendezvous_sender::fail_if_unreadable(message& entry) {
  if (entry.op && !entry.buffers.empty() && context_.host.has_memory_fault(entry.buffers, false))
    fail_unreadable(entry);
}

void rendezvous_sender::fail_unreadable(message& entry) {
  context_.bulk.reset_failure_counts();
  if (!entry.is_committed) return cancel(entry, status::bad_address);
  // The peer may have read the whole message before the fault, so its `rendezvous_done` decides.
  context_.packets.write(frame::rendezvous_abort{entry.id});
  entry.cancel_status = status::bad_address;
  entry.buffers = {};
}

void rendezvous_sender::on(const frame::rail_bytes& rail_count) {
  // The message may be cancelled and already removed, so only an upper bound is checked.
  if (rail_byte_counts_.size() == max_paths || rail_count.bytes > max_announced_size_)
    throw_malformed("rail_bytes {} exceeds the largest announced size {}, or is sent for more than {} rails",
                    rail_count.bytes, max_announced_size_, max_paths);
  rail_byte_counts_.push_back(rail_count);
}

void rendezvous_sender::on(const frame::rendezvous_done& outcome) {
  if (message* entry = find(outcome.id)) {  // Otherwise it was cancelled, and is no longer exposed.
    const bool is_delivered = outcome.is_delivered != 0;
    if (!is_delivered && !entry->may_be_dropped())
      throw_malformed("rendezvous_done drops message {}, which is not withdrawn", std::to_underlying(outcome.id));
    if (is_delivered && !entry->is_committed)
      throw_malformed("rendezvous_done delivers message {}, which is not committed", std::to_underlying(outcome.id));
    was_last_delivered_ = is_delivered;
    if (entry->private_copy) --unread_copy_count_;
    finish_message(*entry, is_delivered ? status::ok : entry->cancel_status);
  }
  rail_byte_counts_.clear();
}

// An early claim follows the claims of all earlier messages that are not cancelled, and a late one their completion.
bool rendezvous_sender::may_be_claimed(const message& entry) const noexcept {
  for (const auto& earlier : messages_) {
    if (earlier.get() == &entry) break;
    if (entry.push || !is_claimed_early(entry.size) || (!earlier->is_committed && earlier->cancel_status == status::ok))
      return false;
  }
  return !entry.is_committed;
}

bool rendezvous_sender::on(const frame::rendezvous_claim& claim) {
  message* entry = find(claim.id);
  const bool is_early = entry && is_claimed_early(entry->size);
  if (entry && !may_be_claimed(*entry))
    throw_malformed("the claim of message {} is out of order or repeated", std::to_underlying(claim.id));
  if (entry && entry->push) {
    entry->push->size_limit = entry->size;
    return false;
  }
  const bool should_commit = entry && entry->cancel_status == status::ok;
  if (should_commit) {
    context_.packets.write(frame::rendezvous_commit{claim.id});
    entry->is_committed = true;
  }
  if (is_early) return false;

  // The peer has read the whole message.
  if (should_commit) {
    was_last_delivered_ = true;
    entry->exposures.clear();
    entry->buffers = {};
    complete_committed(*entry);
  } else if (entry) {
    finish_message(*entry, entry->cancel_status);
  }
  rail_byte_counts_.clear();
  return should_commit;
}

void rendezvous_sender::complete_committed(message& entry) {
  record_stats(entry);
  context_.complete(*std::exchange(entry.op, nullptr), status::ok);
}

void rendezvous_sender::record_stats(const message& entry) {
  entry.op->transferred = entry.size;
  std::uint64_t remaining = entry.size;
  for (const frame::rail_bytes& rail_count : rail_byte_counts_) {
    const std::uint64_t bytes = std::min(rail_count.bytes, remaining);
    context_.packets.get_stats(rail_count.rail).bytes_sent += bytes;
    remaining -= bytes;
  }
  traffic_stats& counts = context_.packets.get_stats();
  const std::uint64_t copied = std::min(entry.copied_bytes, entry.size);
  ++counts.messages_sent;
  counts.bytes_sent += remaining;
  counts.bytes_copied += copied;
  if (!entry.is_copied_by_rail) counts.bytes_zero_copy += entry.size - copied;
}

void rendezvous_sender::finish_message(message& entry, status result) {
  transfer* const op = entry.op;
  if (op && result == status::ok) record_stats(entry);
  messages_.erase(std::ranges::find(messages_, &entry, &std::unique_ptr<message>::get));
  update_is_empty();
  if (op) context_.complete(*op, result);
}

void rendezvous_sender::cancel(message& entry, status error) {
  // Committed sends succeed in order, and the peer stages their messages in order.
  for (std::size_t index = 0; entry.is_committed && messages_[index].get() != &entry; ++index) {
    if (messages_[index]->is_committed) begin_cancel(*messages_[index], error);
  }
  begin_cancel(entry, error);
}

void rendezvous_sender::begin_cancel(message& entry, status error) {
  if (!entry.op || entry.cancel_status != status::ok) return;
  context_.packets.write(frame::rendezvous_cancel{entry.id});
  entry.cancel_status = error;
  if (entry.op->remote.key != 0) {
    // Its grant ends with the send. Later messages wait until the peer's device copy has stopped.
    entry.buffers = {};
    return context_.complete(*std::exchange(entry.op, nullptr), error);
  }
  if (!entry.is_committed && entry.exposures.empty()) return finish_message(entry, error);
  entry.reclaim_time = context_.schedule_reclaim();
}

// The peer may already have delivered the message, so the send has to succeed.
void rendezvous_sender::complete_from_copy(message& entry) {
  entry.private_copy = {static_cast<std::byte*>(allocate_node(entry.size)), node_deleter{entry.size}};
  entry.private_view = {entry.private_copy.get(), entry.size};
  position start;
  gather(entry.buffers, start, entry.private_view);
  entry.buffers = {&entry.private_view, 1};
  entry.cursor = {};
  entry.copied_bytes = entry.size;
  entry.reclaim_time = never;
  ++unread_copy_count_;
  complete_committed(entry);
}

void rendezvous_sender::collect_overdue_rails(time_point now, std::vector<rail_id>& rails) {
  for (const auto& pending : messages_) {
    if (!context_.consume_if_expired(pending->reclaim_time, now)) continue;
    for (const exposure& exposed : pending->exposures) rails.push_back(exposed.rail);
  }
}

void rendezvous_sender::finish_released() {
  bool follows_pending_commit = false;
  for (std::size_t index = 0; index < messages_.size(); ++index) {
    message& pending = *messages_[index];
    if (!pending.op || pending.buffers.empty()) continue;
    if (pending.cancel_status == status::ok || !pending.exposures.empty()) {
      follows_pending_commit |= pending.is_committed;
    } else if (!pending.is_committed) {
      finish_message(*messages_[index--], pending.cancel_status);
    } else if (!follows_pending_commit) {
      fail_if_unreadable(pending);
      if (!pending.buffers.empty()) complete_from_copy(pending);
    }
  }
}

void rendezvous_sender::cancel(const operation& op) {
  const auto found =
      std::ranges::find(messages_, &op, [](const auto& pending) -> const operation* { return pending->op; });
  if (found != messages_.end()) cancel(**found, status::aborted);
}

// Newest first, so that the peer cannot deliver a message after dropping its predecessor.
void rendezvous_sender::cancel_all(status error) {
  for (std::size_t index = messages_.size(); index-- > 0;) cancel(*messages_[index], error);
}

void rendezvous_sender::end(status error) {
  while (!messages_.empty()) {
    message& first = *messages_.front();
    if (first.op && first.cancel_status == status::ok) context_.packets.write(frame::rendezvous_cancel{first.id});
    finish_message(first, first.cancel_status == status::ok ? error : first.cancel_status);
  }
}

}  // namespace weft::detail::protocol
