// Receiving rendezvous messages. The nth announced message is pulled into the nth waiting receive. When a cancellation
// on either side shifts that matching, pulls into the wrong buffers are stopped and restarted. A pushed message cannot
// be restarted, so it is matched only when it is the next one.

#include "channel/protocol/receiver.hpp"

namespace weft::detail::protocol {
namespace {

bool can_pull_to_device(const receive_operation& reader, const frame::rendezvous_request& request) noexcept {
  return reader.is_overhead && !is_claimed_early(request.size) &&
         static_cast<const internal_receive&>(reader).capacity >= request.size;
}

}  // namespace

void receiver::advance_rendezvous() {
  do {
    process_finished_pulls();
    match_receives();
  } while (assign_pulls());
  send_early_claims();
}

void receiver::process_finished_pulls() {
  while (!announced_.empty() && announced_.front()->has_late_claim() && process_claimed(*announced_.front())) {
  }
  for (std::size_t index = 0; index < announced_.size(); ++index) {
    rendezvous& message = *announced_[index];
    if (message.has_late_claim()) continue;
    if (message.active_pull) {
      if (!message.active_pull->is_finished() || (ready_receive_ && ready_receive_ == message.destination)) continue;
      if (message.active_pull->get_result() == status::ok && !message.is_stopping) {
        if (index > 0 || (staged_message_ && !message.is_forced)) continue;
        if (!is_claimed_early(message.request.size)) {
          // Otherwise it is in the wrong receive's buffers, and will be pulled again.
          if (!message.destination || message.destination == waiting_.front()) send_claim(message);
        } else if (message.claim == claim_state::committed && !message.destination) {
          stage_message(message);
          --index;
        }
        continue;
      }
      end_pull(message);
    }
    // A closed receiver discards a message whose send has succeeded, as it does an eager one.
    if (message.is_withdrawn || (message.is_forced && is_closed_)) finish_rendezvous(index--, !message.is_withdrawn);
  }
}

void receiver::stage_message(rendezvous& message) {
  WEFT_ASSERT(&message == announced_.front().get() && !message.destination);
  if (staged_message_) {
    staged_backlog_.push_back(std::move(message.staging_buffer));
  } else if (!is_closed_) {
    staged_message_ = std::move(message.staging_buffer);
    staged_unread_ = message.staging_view;
  }
  finish_rendezvous(0, true);
}

void receiver::send_claim(rendezvous& message) {
  WEFT_ASSERT(message.claim == claim_state::none);
  message.claim = claim_state::sent;
  if (message.has_late_claim()) std::exchange(message.active_pull, nullptr)->record_stats();
  context_.packets.write(frame::rendezvous_claim{message.request.id});
}

void receiver::claim_push(rendezvous& message, std::span<const segment> buffers) {
  if (message.push->received_size > 0) message.push->unclaimed_bytes.take(message.push->received_size, buffers);
  message.claim = claim_state::sent;
  context_.packets.write(frame::rendezvous_claim{message.request.id});
}

receiver::rendezvous* receiver::find_incomplete_push() const noexcept {
  rendezvous* latest = announced_.empty() ? nullptr : announced_.back().get();
  return latest && latest->push && latest->claim != claim_state::committed && !latest->is_withdrawn ? latest : nullptr;
}

void receiver::send_early_claims() {
  for (const auto& entry : announced_) {
    if (entry->claim != claim_state::none || entry->is_withdrawn) continue;
    if (!entry->active_pull || entry->is_stopping || !is_claimed_early(entry->request.size)) return;
    send_claim(*entry);
  }
}

// Returns whether the rendezvous has finished.
bool receiver::process_claimed(rendezvous& message) {
  if (message.is_withdrawn) {
    if (receive_operation* const reader = message.destination) {
      reader->is_in_progress = false;
      if (reader->is_overhead && static_cast<internal_receive*>(reader)->claimed_size > 0)
        context_.complete(*reader, status::aborted);
    }
    finish_rendezvous(0, false);
    return true;
  }
  if (message.claim != claim_state::committed || message.destination) return false;
  stage_message(message);
  return true;
}

// Copies a claimed message out of its cancelled receive, whose buffers hold the only copy.
void receiver::stage_claimed(rendezvous& message) {
  receive_operation& reader = *std::exchange(message.destination, nullptr);
  if (is_closed_) return;
  if (reader.is_overhead) {  // See `internal_receive`. It is ready.
    reader.result = status::ok;
    return take_rendezvous(reader);
  }
  message.staging_buffer = allocate_buffer(message.request.size);
  if (!message.staging_buffer) {
    message.is_withdrawn = true;
    throw std::bad_alloc();
  }
  message.staging_view = {message.staging_buffer.get(), message.request.size};
  position start;
  const std::size_t size = message.push ? message.push->received_size : message.request.size;
  gather(reader.buffers, start, message.staging_view.first(size));
  context_.packets.get_stats().bytes_copied += size;
}

// Returns true if a pull or a receive has ended, which requires another iteration.
bool receiver::assign_pulls() {
  bool has_ended_pull = false;
  bool is_matched = !has_eager() && (!staged_message_ || (ready_receive_ && !is_stream_ && staged_backlog_.empty()));
  auto next = waiting_.begin();
  for (const auto& entry : announced_) {
    rendezvous& message = *entry;
    if (ready_receive_ && ready_receive_ == message.destination) continue;
    auto* reader = is_matched && next != waiting_.end() ? &static_cast<receive_operation&>(*next) : nullptr;
    if (message.destination && message.destination != reader && !message.is_stopping && !message.has_late_claim()) {
      stop_pull(message, status::aborted);
      has_ended_pull = has_ended_pull || message.active_pull->is_finished();
    }
    is_matched = reader && reader->mode != receive_mode::next_size && can_hold(*reader, message.request.size) &&
                 !message.is_withdrawn && !message.is_stopping;
    if (message.push && !message.has_late_claim())
      is_matched = is_matched && entry == announced_.front() && !ready_receive_ && !staged_message_;
    if (is_matched && !message.active_pull && !message.has_late_claim()) {
      is_matched = !reader->is_in_progress && start_pull(message, reader);
      if (!is_matched && !reader->is_in_progress && reader == waiting_.front() && !ready_receive_) {
        context_.complete(*reader, status::no_memory);
        return true;
      }
    }
    if (message.is_forced && !message.active_pull && !message.is_withdrawn && !is_closed_) start_pull(message, nullptr);
    if (is_matched) ++next;
  }
  return has_ended_pull;
}

// `reader` is null if no receive is matched. Returns false if the staging buffer cannot be allocated.
bool receiver::start_pull(rendezvous& message, receive_operation* reader) {
  const std::size_t size = message.request.size;
  // A receive with a bad buffer fails when it takes the staged message, which stays queued.
  const bool is_zero_copy =
      reader && !message.was_interrupted &&
      (reader->mode != receive_mode::fill_buffers ? can_pull_to_device(*reader, message.request)
                                                  : reader->size >= size && can_write(reader->buffers, size) &&
                                                        !(message.push && context_.host.may_map_file(reader->buffers)));
  if (!is_zero_copy) {
    message.staging_buffer = allocate_buffer(size);
    if (!message.staging_buffer) return false;
    message.staging_view = {message.staging_buffer.get(), size};
  }
  const auto* device_reader = is_zero_copy && reader->is_overhead ? static_cast<internal_receive*>(reader) : nullptr;
  std::span<const segment> buffers(&message.staging_view, 1);
  if (is_zero_copy) buffers = device_reader ? device_reader->device_buffers : reader->buffers;
  if (message.push) {
    claim_push(message, buffers);
  } else {
    message.active_pull = std::make_unique<pull>(context_, message.request, buffers, key_request_count_, device_reader);
  }
  message.was_pulled = true;
  if (is_zero_copy) {
    message.destination = reader;
    reader->is_in_progress = true;
  }
  return true;
}

void receiver::stop_pull(rendezvous& message, status error) noexcept {
  if (!message.active_pull) return;
  message.is_stopping = true;
  context_.chunks.stop(*message.active_pull, error);
}

// Releases a pull that was stopped or has failed.
void receiver::end_pull(rendezvous& message) {
  const status cause = std::exchange(message.active_pull, nullptr)->get_result();
  message.staging_buffer.reset();
  operation* reader = std::exchange(message.destination, nullptr);
  if (reader) reader->is_in_progress = false;
  message.reclaim_time = never;
  const bool has_failed = !std::exchange(message.is_stopping, false);
  if (has_failed) message.is_forced = false;  // Otherwise the pull would be repeated indefinitely.
  if (std::exchange(message.is_cancelling, false)) return context_.complete(*reader, status::aborted);
  if (!reader && &message == announced_.front().get() && !staged_message_) reader = waiting_.front();
  if (has_failed && reader && !reader->is_in_progress) context_.complete(*reader, cause);
}

void receiver::cancel_destination(rendezvous& message) {
  if (message.has_late_claim()) {
    if (message.destination->is_overhead && !is_closed_) {
      static_cast<internal_receive*>(message.destination)->claimed_size = message.request.size;
      return;
    }
    // The handler runs later, from the event loop, so the buffers are still valid below.
    message.destination->is_in_progress = false;
    context_.complete(*message.destination, status::aborted);
    return stage_claimed(message);
  }
  if (std::exchange(message.is_cancelling, true)) return;
  message.was_interrupted = true;
  message.reclaim_time = context_.schedule_reclaim();
  stop_pull(message, status::aborted);
}

// A message that is committed after a late claim, or whose receive is ready, counts as delivered.
void receiver::withdraw_message(rendezvous& message, status error) noexcept {
  if (message.claim == claim_state::committed && message.has_late_claim()) return;
  message.is_withdrawn = true;
  if (!ready_receive_ || ready_receive_ != message.destination) stop_pull(message, error);
}

void receiver::finish_rendezvous(std::size_t index, bool is_delivered) {
  // Remove the entry before writing frames, which may throw `std::bad_alloc`.
  const std::unique_ptr<rendezvous> ended = std::move(announced_[index]);
  announced_.erase(announced_.begin() + static_cast<std::ptrdiff_t>(index));
  if (is_delivered && ended->active_pull) ended->active_pull->record_stats();
  // A sender that has issued no key does not wait after a cancellation, so responses to those would be unbounded.
  const bool is_awaited =
      ended->was_pulled || ended->request.rail != rail_id::none || ended->request.get_device_grant() != grant_id::none;
  if (!is_connected_ || !is_awaited) return;
  context_.packets.write_response(frame::rendezvous_done{ended->request.id, static_cast<std::uint8_t>(is_delivered)});
  last_done_packet_ = context_.packets.get_written_sequence();
}

bool receiver::is_pulling() const noexcept {
  return std::ranges::any_of(announced_, [](const auto& entry) { return entry->active_pull != nullptr; });
}

void receiver::collect_overdue_rails(time_point now, std::vector<rail_id>& rails) {
  for (const auto& entry : announced_) {
    if (context_.consume_if_expired(entry->reclaim_time, now)) entry->active_pull->collect_rails(rails);
  }
}

void receiver::on(const frame::rendezvous_commit& commit) {
  const auto found = std::ranges::find(announced_, commit.id, [](const auto& entry) { return entry->request.id; });
  rendezvous* message = found == announced_.end() ? nullptr : found->get();
  if (!message || message->claim != claim_state::sent || message->is_withdrawn || message->push) {
    throw_malformed("rendezvous_commit names message {}, which is not claimed, or is pushed",
                    std::to_underlying(commit.id));
  }
  message->claim = claim_state::committed;
  if (!message->has_late_claim()) return;
  last_message_packet_ = context_.packets.get_received_sequence();
  context_.packets.report_soon();
}

void receiver::on(const frame::rendezvous_request& request) {
  check_not_ended();
  if (announced_.size() >= get_max_rendezvous(context_.parameters.kind))
    throw_malformed("in-flight rendezvous count exceeds limit {}", announced_.size());
  if (partial_message_size_ > 0) throw_malformed("a rendezvous message interrupts an eager message");
  if (const rendezvous* pushed = find_incomplete_push())
    throw_malformed("a rendezvous message interrupts pushed message {}", std::to_underlying(pushed->request.id));
  if (request.size == 0 || request.size > context_.parameters.local.max_message_size) {
    throw_malformed("rendezvous size {} is zero, or exceeds max_message_size {}", request.size,
                    context_.parameters.local.max_message_size);
  }
  if (request.rail != rail_id::none && !is_bulk(request.rail))
    throw_malformed("rendezvous_request gives a key for main rail {}", std::to_underlying(request.rail));
  if (const grant_id grant = request.get_device_grant();
      grant != grant_id::none &&
      (!is_device_grant(grant) || is_claimed_early(request.size) || !context_.host.get_device_transport())) {
    throw_malformed("a message of {} bytes cannot be read from grant {}", request.size, std::to_underlying(grant));
  }
  poll_queue();
  announced_.push_back(std::make_unique<rendezvous>(request));
}

void receiver::on(const frame::rendezvous_push& announcement) {
  if (announcement.size > max_pushed_size)
    throw_malformed("rendezvous_push size {} exceeds limit {}", announcement.size, max_pushed_size);
  if (announcement.size <= context_.parameters.local.window)
    throw_malformed("rendezvous_push size {} fits receive_window {}", announcement.size,
                    context_.parameters.local.window);
  on(frame::rendezvous_request{announcement.id, announcement.size});
  announced_.back()->push = push_state{};
  advance_rendezvous();  // A claim now saves retaining the packet.
}

void receiver::on_pushed_bytes(packet* source_packet, const_segment bytes) {
  rendezvous* message = find_incomplete_push();
  if (!message || !is_nonzero_up_to(bytes.size(), message->request.size - message->push->received_size))
    throw_malformed("rendezvous_data of {} bytes is empty, or is not part of a pushed message", bytes.size());
  packetiser& packets = context_.packets;
  traffic_stats& counts = packets.get_stats();
  const std::uint64_t offset = message->push->received_size;
  if (message->claim == claim_state::none) {
    const std::uint64_t unread = used_credit_ - packets.get_returned_credit() + offset + bytes.size();
    if (unread > context_.parameters.local.window)
      throw failure(status::credit_overrun, format_text("{} unread and unclaimed bytes exceed receive_window {}",
                                                        unread, context_.parameters.local.window));
    if (message->push->unclaimed_bytes.append(source_packet, bytes, offset == 0)) counts.bytes_copied += bytes.size();
  } else if (message->destination) {
    position start = buffer_cursor().seek(message->destination->buffers, offset);
    scatter(bytes, message->destination->buffers, start);
  } else if (message->staging_buffer) {  // Otherwise this side has closed.
    std::ranges::copy(bytes, message->staging_view.subspan(offset).begin());
  }
  message->push->received_size += bytes.size();
  if (message->push->received_size < message->request.size) return;
  message->claim = claim_state::committed;
  counts.bytes_received += message->request.size;
  counts.bytes_copied += message->request.size;
  last_message_packet_ = packets.get_received_sequence();
  packets.report_soon();
}

void receiver::on(const frame::rendezvous_cancel& cancellation) {
  const auto found =
      std::ranges::find(announced_, cancellation.id, [](const auto& entry) { return entry->request.id; });
  if (found == announced_.end()) return;  // Already delivered.
  rendezvous& message = **found;
  message.is_forced = message.claim == claim_state::committed && !message.has_late_claim();
  if (!message.is_forced) withdraw_message(message, status::aborted);
  // The sender's next message may be in the same packet.
  process_finished_pulls();
}

void receiver::on(const frame::rendezvous_abort& withdrawal) {
  const auto found = std::ranges::find(announced_, withdrawal.id, [](const auto& entry) { return entry->request.id; });
  if (found == announced_.end()) return;  // Already delivered.
  withdraw_message(**found, status::aborted);
  process_finished_pulls();
}

void receiver::on(const frame::key_reply& reply) {
  const bool is_used = std::ranges::any_of(
      announced_, [&](const auto& entry) { return entry->active_pull && entry->active_pull->on(reply); });
  if (!is_used && reply.size > 0) context_.packets.write_response(frame::key_release{reply.id});
}

void receiver::on(const frame::inline_data& response, const_segment bytes) {
  for (const auto& entry : announced_) {
    if (entry->active_pull && entry->active_pull->on(response, bytes)) return;
  }
}

}  // namespace weft::detail::protocol
