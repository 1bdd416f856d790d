// The life cycle of a transfer. device_steps.cpp has the parts.

#include "channel/device/device_initiator.hpp"

namespace weft::detail::device {
namespace {

// How long a stopped transfer through a handle waits for the reply that shows that nothing was read late.
constexpr std::chrono::milliseconds cancellation_timeout{50};
constexpr std::chrono::seconds window_idle_timeout{2};
constexpr std::chrono::milliseconds buffered_retry_interval{500};
constexpr std::chrono::milliseconds small_window_time_slice{100};
constexpr std::uint64_t max_small_transfer_size = std::uint64_t{64} << 10U;

}  // namespace

device_initiator::transfer_state::transfer_state(device_initiator& owner, protocol::job& transfer_job,
                                                 const remote_range& target, std::uint64_t offset,
                                                 device_usage usage) noexcept
    : owner(owner),
      job(&transfer_job),
      target(target),
      offset(offset),
      usage(std::move(usage)),
      is_put(transfer_job.get_direction() == transfer::opcode::put),
      is_message(transfer_job.is_pull()) {}

void device_initiator::transfer_state::stop(status error) noexcept {
  link_context& context = owner.context_;
  owner.stop_transfer(*this, error);
  try {
    context.send_deferred();  // The cancellations must precede any message that follows the completion.
  } catch (const std::bad_alloc&) {
    // The peer then finishes the requests, and a fence still waits for them.
  }
}

device_initiator::device_initiator(link_context& context)
    : context_(context),
      reply_timer_(context.owner_engine, [this] { on_reply_timer(); }),
      idle_timer_(context.owner_engine, [this] { on_idle_timer(); }),
      slice_timer_(context.owner_engine, [this] { on_slice_timer(); }) {
  if (!context.has_rdma) rdma_error_ = "the transport cannot access device memory";
}

bool device_initiator::try_start(protocol::job& transfer_job, const remote_range& target, std::uint64_t offset) {
  device_usage usage = context_.devices.find_usage(transfer_job.get_buffers());
  if (transfer_job.get_size() == 0 || (!usage && !is_device_grant(target.grant))) return false;
  transfer_state& state = transfers_.emplace_back(*this, transfer_job, target, offset, std::move(usage));
  state.self = std::prev(transfers_.end());
  transfer_job.begin_delegation(state);
  idle_timer_.cancel();
  enqueue_transfer(state, select_path(state));
  return true;
}

transfer_path device_initiator::select_path(const transfer_state& state) {
  const device_usage& usage = state.usage;
  if (context_.is_same_host && usage && state.is_remote_device()) {
    if (ipc_error_) return transfer_path::staged;
    if (!state.is_put || (usage.is_uniform && usage.memory->handle)) return transfer_path::ipc_direct;
    context_.log_once(log_level::info, std::string("go through a device buffer, because the source is not exported: ") +
                                           (usage.is_uniform ? usage.memory->export_error : "it has several regions"));
    return select_buffered_path();
  }
  // A NIC would overtake the detached copy of a withdrawn message into the same buffers. The copy thread does not.
  const auto* reader = state.is_message ? static_cast<protocol::pull*>(state.job)->get_device_reader() : nullptr;
  if (reader && reader->lifetime.use_count() > 1) return transfer_path::staged;
  // The sender of a message in host memory may answer with its bytes instead of a key.
  const bool has_key = !state.is_message || (state.is_remote_device() && state.target.base.address == 0);
  if (!rdma_error_ && has_key && (!usage || usage.is_uniform)) return transfer_path::rdma;
  const std::string reason = context_.is_same_host
                                 ? "one side is host memory"
                                 : rdma_error_.value_or(has_key ? "the buffers are not all in one region"
                                                                : "the message is not one buffer of device memory");
  context_.log_once(log_level::info, "are staged in pinned host memory, because " + reason);
  return transfer_path::staged;
}

transfer_path device_initiator::select_buffered_path() const noexcept {
  return clock::now() < buffered_retry_time_ ? transfer_path::staged : transfer_path::ipc_buffered;
}

void device_initiator::enqueue_transfer(transfer_state& state, transfer_path path) {
  state.path = path;
  state.cursor = {};
  state.assigned_bytes = 0;
  queues_[(state.job->get_size() <= max_small_transfer_size ? 0U : 2U) + (state.is_put ? 0U : 1U)].push_back(state);
  context_.schedule_progress();
}

void device_initiator::advance() {
  if (std::exchange(needs_cancellations_, false)) {
    // A cancellation may complete any access, which only moves its part to `ready_parts_`.
    for (transfer_state& state : transfers_) {
      for (part& current : state.parts) {
        if (state.is_draining() && current.is_waiting && current.steps.front() == step::access &&
            !current.partial_pull && !context_.session.has_ended())
          context_.session.cancel(allocate_operation_id(), &current);
        if (context_.session.has_ended()) return;
      }
    }
  }
  if (std::exchange(has_pull_progress_, false)) finish_partial_pulls();
  for (bool has_progress = true; has_progress && !context_.session.has_ended();) {
    if (part* next = ready_parts_.pop_front()) {
      start_step(*next);
      continue;
    }
    if (has_slice_expired_ && part_count_ == 0) free_small_windows();
    has_progress =
        std::ranges::any_of(queues_, [&](auto& queue) { return !queue.empty() && try_add_part(queue.first()); });
  }
  if (std::ranges::all_of(queues_, [](const auto& queue) { return queue.empty(); })) allocator_.cancel_wait();
  if (transfers_.empty() && !idle_timer_.is_set() && !context_.session.has_ended())
    idle_timer_.expire_after(window_idle_timeout);
}

void device_initiator::on_pull_progress() noexcept {
  has_pull_progress_ = true;
  context_.schedule_progress();
}

void device_initiator::finish_partial_pulls() {
  if (context_.session.has_ended()) return;
  for (transfer_state& state : transfers_) {
    for (part& current : state.parts) {
      if (current.partial_pull && current.partial_pull->is_finished())
        on_access_complete(current, current.partial_pull->get_result());
    }
  }
}

void device_initiator::stop_transfer(transfer_state& state, status error) noexcept {
  if (state.result != status::ok) return;
  state.result = error;
  state.reply_deadline = clock::now() + cancellation_timeout;
  if (!reply_timer_.is_set()) reply_timer_.expire_at(*state.reply_deadline);
  drain_parts(state);
  settle_transfer(state);
}

void device_initiator::fail_transfer(transfer_state& state, status error, const std::string& text) {
  if (state.result == status::ok && !text.empty()) context_.protocol_context.host.set_error_text(text);
  stop_transfer(state, error);
}

void device_initiator::restart_transfer(transfer_state& state, transfer_path path) noexcept {
  if (state.is_draining()) return;
  state.next_path = path;
  drain_parts(state);
}

void device_initiator::restart_without_ipc(transfer_state& state, const std::string& reason) {
  // A lack of device memory is temporary, and does not affect exported sources.
  if (state.path == transfer_path::ipc_buffered) {
    buffered_retry_time_ = clock::now() + buffered_retry_interval;
    context_.log_once(log_level::warning,
                      "are staged in pinned host memory while no device buffer is available: " + reason);
  } else {
    state.path_error = "CUDA IPC has failed: " + reason;
  }
  restart_transfer(state, transfer_path::staged);
}

void device_initiator::drain_parts(transfer_state& state) noexcept {
  state.unlink();
  for (part& current : state.parts) {
    if (!current.is_waiting) continue;
    const step current_step = current.steps.front();
    if (current.partial_pull) {
      context_.protocol_context.chunks.stop(*current.partial_pull, status::aborted);
      on_pull_progress();
    } else if (current_step == step::access) {
      needs_cancellations_ = true;
    } else if (current_step == step::copy && state.is_host_message()) {
      // The sender's next message may follow at once, so only the receive can wait for the chunk, and not the pull.
      device_copy::detach(std::move(current.copy),
                          static_cast<protocol::pull*>(state.job)->get_device_reader()->lifetime);
      end_step(current);
    } else if (current_step == step::copy && current.copy->try_cancel()) {
      end_step(current);
    }
    if (current_step == step::request) context_.defer_message({.type = message_type::cancel, .id = current.request_id});
  }
  update_fence();
  context_.schedule_progress();
}

bool device_initiator::uses_application_memory(const transfer_state& state) noexcept {
  if (state.clearing_copy) return true;
  const bool awaits_replies = state.path == transfer_path::ipc_direct && state.reply_deadline;
  return std::ranges::any_of(state.parts, [&](const part& current) {
    if (awaits_replies && (state.is_put ? current.is_waiting : state.has_unconfirmed_data)) return true;
    return current.copy || (current.is_waiting && current.steps.front() == step::access && !current.partial_pull);
  });
}

bool device_initiator::try_start_clearing(transfer_state& state) noexcept {
  if (!std::exchange(state.has_unconfirmed_data, false) || context_.owner_engine.is_stopped()) return false;
  try {
    cuda::copy_request request = make_clear_request(state.usage);
    position start;
    for_each_segment(state.job->get_buffers(), start, state.job->get_size(),
                     [&](segment bytes) { request.ranges.push_back({bytes.data(), 0, bytes.size()}); });
    state.clearing_copy = std::make_unique<device_copy>(context_.owner_engine, std::move(request), [this, &state] {
      state.clearing_copy.reset();
      settle_transfer(state);
    });
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

// Finishes, restarts or removes the transfer, if its parts allow that. Only `remove_part` leaves none of them.
void device_initiator::settle_transfer(transfer_state& state) noexcept {
  if (state.job && state.result != status::ok) {
    if (!uses_application_memory(state) && !try_start_clearing(state)) finish_transfer(state);
  } else if (state.job && state.parts.empty()) {
    if (state.next_path) return enqueue_transfer(state, *std::exchange(state.next_path, std::nullopt));
    if (state.assigned_bytes == state.job->get_size()) finish_transfer(state);
  }
  if (!state.job && state.parts.empty()) transfers_.erase(state.self);
}

void device_initiator::finish_transfer(transfer_state& state) noexcept {
  protocol::job& finished = *std::exchange(state.job, nullptr);
  finished.end_delegation(state.result);
  context_.schedule_progress();
  if (state.result != status::ok) return;
  traffic_stats& counts = context_.protocol_context.packets.get_stats();
  if (!finished.is_pull()) (state.is_put ? counts.bytes_put : counts.bytes_got) += finished.get_size();
  if (state.path == transfer_path::rdma) {
    counts.device_bytes_rdma += finished.get_size();
    context_.log_once(log_level::info, "use GPUDirect RDMA (FI_HMEM)");
  } else if (state.path != transfer_path::staged) {
    counts.device_bytes_ipc += finished.get_size();
    context_.log_once(log_level::info, "use CUDA IPC");
  } else {
    counts.device_bytes_staged += finished.get_size();
  }
  // Only this success shows that the path was at fault, and not a grant whose memory has been freed.
  if (state.path_error) {
    (context_.is_same_host ? ipc_error_ : rdma_error_) = state.path_error;
    context_.log_once(log_level::warning, "are staged in pinned host memory, because " + *state.path_error);
  }
}

// A fence must wait while the peer may still apply a request of a put that has stopped.
void device_initiator::update_fence() noexcept {
  const auto may_write = [](const part& current) {
    return !current.steps.empty() &&
           (current.steps.front() == step::clear || (current.steps.front() == step::request && current.is_waiting));
  };
  has_fence_ = std::ranges::any_of(transfers_, [&](const transfer_state& state) {
    return state.is_put && state.result != status::ok && std::ranges::any_of(state.parts, may_write);
  });
  context_.session.set_device_fence(has_fence_);
}

void device_initiator::on_reply_timer() {
  const clock::time_point now = clock::now();
  auto next_deadline = clock::time_point::max();
  for (auto next = transfers_.begin(); next != transfers_.end();) {
    transfer_state& state = *next++;
    if (!state.reply_deadline) continue;
    if (*state.reply_deadline > now) {
      next_deadline = std::min(next_deadline, *state.reply_deadline);
    } else {
      state.reply_deadline.reset();
      settle_transfer(state);
    }
  }
  if (next_deadline != clock::time_point::max()) reply_timer_.expire_at(next_deadline);
}

void device_initiator::on_idle_timer() {
  if (window_request_id_) return idle_timer_.expire_after(window_idle_timeout);
  close_remote_windows();
  free_windows();
}

void device_initiator::start_time_slice() {
  if (get_local_window_size() == small_window_size || remote_window_size_ == small_window_size)
    slice_timer_.expire_after(small_window_time_slice);
}

void device_initiator::on_slice_timer() {
  if (window_request_id_) return;  // Its reply starts another time slice.
  has_slice_expired_ = true;
  context_.schedule_progress();
}

// Other connections may be waiting for them, and this one may get pinned windows next.
void device_initiator::free_small_windows() {
  has_slice_expired_ = false;
  if (get_local_window_size() == small_window_size) free_host_window();
  if (remote_window_size_ == small_window_size) close_remote_windows();
}

void device_initiator::close_remote_windows() {
  if (last_request_id_ != std::exchange(last_closed_request_id_, last_request_id_))
    context_.defer_message({.type = message_type::close_windows});
  if (remote_window_ != grant_id::none) context_.session.forget_key(std::exchange(remote_window_, grant_id::none));
  remote_window_size_ = 0;
}

void device_initiator::on_session_ending(status cause) noexcept {
  pending_requests_.clear();
  for (auto next = transfers_.begin(); next != transfers_.end();) {
    transfer_state& state = *next++;
    if (state.result == status::ok) state.result = cause;
    drain_parts(state);
    std::erase_if(state.parts, [](const part& current) {
      return !current.is_waiting || current.partial_pull || (current.steps.front() != step::access && !current.copy);
    });
    if (context_.owner_engine.is_stopped()) state.clearing_copy.reset();
    settle_transfer(state);
  }
  update_fence();
  for (timer* pending : {&reply_timer_, &idle_timer_, &slice_timer_}) pending->cancel();
}

bool device_initiator::has_copies() const noexcept {
  return std::ranges::any_of(transfers_, [](const transfer_state& state) {
    return state.clearing_copy ||
           std::ranges::any_of(state.parts, [](const part& current) { return current.copy != nullptr; });
  });
}

void device_initiator::free_host_window() noexcept {
  if (host_region_) context_.owner_engine.use_service<memory_table>().remove_region(*host_region_);
  host_region_.reset();
  host_window_.reset();
}

void device_initiator::free_windows() noexcept {
  allocator_.cancel_wait();
  free_host_window();
  context_.close_export(device_window_);
}

}  // namespace weft::detail::device
