// The parts of a transfer, and their steps.

#include <weft/printable.hpp>

#include <limits>

#include "channel/device/device_initiator.hpp"
#include "memory/ticket.hpp"

namespace weft::detail::device {
namespace {

constexpr std::size_t max_part_count = max_open_requests / 2;
// Bounds the work of one step for a part that sends no ranges to the peer.
constexpr std::size_t max_local_range_count = 4096;

}  // namespace

std::span<const device_initiator::step> device_initiator::get_steps(const transfer_state& state) noexcept {
  using enum step;
  static constexpr std::array staged_put{copy, access, request};
  static constexpr std::array staged_get{request, access, copy};
  static constexpr std::array buffered_put{copy, request};
  static constexpr std::array borrowed_get{request, copy, release};
  if (state.path == transfer_path::ipc_direct) return state.is_put ? std::span(buffered_put).last(1) : borrowed_get;
  if (state.path == transfer_path::ipc_buffered) return state.is_put ? buffered_put : std::span(borrowed_get).first(2);
  // A side needs its step only if it has device memory. With RDMA, only the destination does, to flush the writes.
  const bool has_local_step = state.usage && (state.path == transfer_path::staged || !state.is_put);
  const bool has_remote_step = state.is_remote_device() && (state.path == transfer_path::staged || state.is_put);
  const std::size_t first = (state.is_put ? has_local_step : has_remote_step) ? 0 : 1;
  const std::size_t end = (state.is_put ? has_remote_step : has_local_step) ? 3 : 2;
  return std::span(state.is_put ? staged_put : staged_get).subspan(first, end - first);
}

bool device_initiator::try_add_part(transfer_state& state) {
  const bool needs_slot = state.path == transfer_path::staged || state.path == transfer_path::ipc_buffered;
  const auto slots = std::span(is_slot_used_).subspan(state.is_put ? 0 : slots_per_direction, slots_per_direction);
  const auto free_slot = std::ranges::find(slots, false);
  if (has_slice_expired_ || (state.is_put && has_fence_) || part_count_ >= max_part_count ||
      (needs_slot && free_slot == slots.end()))
    return false;
  try {
    if (!try_open_windows(state)) return false;
  } catch (const failure& cause) {
    fail_transfer(state, cause.get_code(), cause.what());
    return true;
  }

  part& added = state.parts.emplace_back(state);
  ++part_count_;
  added.steps = get_steps(state);
  ready_parts_.push_back(added);
  const std::size_t max_entries = context_.get_max_trailer_size() / range_entry::encoded_size;
  if (needs_slot) {
    *free_slot = true;
    added.slot = static_cast<std::size_t>(&*free_slot - is_slot_used_.data());
    assign_ranges(added, get_part_size(state), state.is_remote_device() ? max_entries : max_local_range_count);
  } else if (state.path == transfer_path::ipc_direct) {
    assign_ranges(added, state.job->get_size(), state.is_put ? max_entries : std::numeric_limits<std::size_t>::max());
  } else {
    state.assigned_bytes = added.byte_count = state.job->get_size();
  }
  if (state.assigned_bytes == state.job->get_size()) state.unlink();
  return true;
}

void device_initiator::assign_ranges(part& added, std::uint64_t max_size, std::size_t max_count) {
  transfer_state& state = added.parent;
  const std::span<const segment> buffers = state.job->get_buffers();
  const std::span<const std::uint64_t> offsets = state.job->get_offsets();
  max_size = std::min(max_size, state.job->get_size() - state.assigned_bytes);
  const std::uint64_t base = state.target.offset + state.offset;
  added.ranges.reserve(std::min(max_count, buffers.size() - state.cursor.index));
  while (added.byte_count < max_size && added.ranges.size() < max_count) {
    const segment bytes = take_segment(buffers, state.cursor,
                                       std::min<std::uint64_t>(max_size - added.byte_count, range_entry::max_size));
    const std::uint64_t offset = offsets.empty() ? state.assigned_bytes + added.byte_count
                                                 : offsets[state.cursor.index] + state.cursor.offset - bytes.size();
    added.ranges.push_back({bytes.data(), base + offset, bytes.size()});
    added.byte_count += bytes.size();
  }
  state.assigned_bytes += added.byte_count;
}

// Throws `failure`.
bool device_initiator::try_open_windows(transfer_state& state) {
  if (state.path == transfer_path::ipc_buffered && state.is_put && !device_window_)
    device_window_ = std::make_shared<cuda::exported_buffer>(device_window_size);
  if (state.path != transfer_path::staged) return true;
  if (state.usage && !host_window_) {
    host_window_ = allocator_.try_allocate();
    if (!host_window_) return false;
    start_time_slice();
    try {
      if (host_window_->may_pin())
        context_.owner_engine.use_service<memory_table>().add_region(host_region_.emplace(host_window_->get_bytes()));
    } catch (const failure&) {
      host_region_.reset();  // Each access then registers or copies its part.
    }
  }
  if (!state.is_remote_device() || remote_window_ != grant_id::none) return true;
  if (!window_request_id_) {
    window_request_id_ = ++last_request_id_;
    context_.defer_message({.type = message_type::open_window, .id = *window_request_id_});
  }
  return false;
}

void device_initiator::on_window_reply(const message_header& reply, std::string_view text) {
  window_request_id_.reset();
  context_.schedule_progress();
  if (reply.code == reply_code::ok || reply.code == reply_code::unregistered) {
    if (reply.grant == grant_id::none || is_device_grant(reply.grant))
      protocol::throw_malformed("window grant {} is not one of host memory", std::to_underlying(reply.grant));
    if (reply.offset != host_window_size && reply.offset != small_window_size)
      protocol::throw_malformed("window size {} is neither {} nor {}", reply.offset, host_window_size,
                                small_window_size);
    remote_window_ = reply.grant;
    remote_window_size_ = reply.offset;
    if (reply.code == reply_code::unregistered) context_.session.adopt_unregistered_grant(reply.grant);
    return start_time_slice();
  }
  start_time_slice();
  for (auto& queue : queues_) {
    for (transfer_state& state : queue) {
      if (state.path != transfer_path::staged || !state.is_remote_device()) continue;
      fail_transfer(state, reply.code == reply_code::denied ? status::access_denied : status::no_memory,
                    "the peer cannot stage device memory: " + printable(text));
    }
  }
}

// A part must fit a slot of each window that it uses.
std::uint64_t device_initiator::get_part_size(const transfer_state& state) const noexcept {
  if (state.path != transfer_path::staged) return device_slot_size;
  return std::min(state.usage ? get_local_window_size() : host_window_size,
                  state.is_remote_device() ? remote_window_size_ : host_window_size) /
         host_slot_count;
}

// `window_size` is that of the host window, if the part uses one.
std::uint64_t device_initiator::get_slot_offset(const part& current, std::size_t window_size) noexcept {
  return current.parent.path == transfer_path::staged ? *current.slot * (window_size / host_slot_count)
                                                      : *current.slot % slots_per_direction * device_slot_size;
}

void device_initiator::start_step(part& current) {
  if (current.parent.is_draining()) current.steps = current.steps.last(current.needs_last_step ? 1 : 0);
  if (current.steps.empty()) return remove_part(current);
  if (current.steps.front() == step::access) return start_access(current);
  current.steps.front() == step::copy ? start_copy(current) : send_request(current);
}

void device_initiator::send_request(part& current) {
  const transfer_state& state = current.parent;
  message_header request{.id = current.request_id, .grant = state.target.grant};
  std::span<const cuda::copy_range> ranges = current.ranges;
  current.needs_last_step = false;
  if (current.steps.front() == step::release) {
    request.type = message_type::release;
    ranges = {};
  } else if (current.steps.front() == step::clear) {
    request.type = message_type::clear;
  } else if (state.path == transfer_path::rdma) {
    request.type = message_type::flush;
  } else if (state.path == transfer_path::staged) {
    request.type = state.is_put ? message_type::write_from_window : message_type::read_to_window;
  } else if (state.is_put) {
    request.type = message_type::write_from_handle;
    request.handle = context_.export_handle(current.slot ? device_window_->get_handle() : *state.usage.memory->handle);
  } else if (current.slot) {
    request.type = message_type::read_to_handle;
  } else {
    request.type = message_type::borrow;
    for (const cuda::copy_range& range : std::exchange(ranges, {})) {
      if (!is_in_bounds(range.offset, range.size, std::numeric_limits<std::uint64_t>::max()))
        request.offset = std::numeric_limits<std::uint64_t>::max();
      request.offset = std::max(request.offset, range.offset + range.size);
    }
  }
  if (request.type != message_type::release) request.id = current.request_id = ++last_request_id_;
  pending_requests_.emplace(request.id, &current);
  current.is_waiting = true;
  if (state.path != transfer_path::staged && context_.is_same_host) expect_device_copy(context_.owner_engine);

  // Each request leaves at once, so that the peer copies while the next one is built.
  context_.session.run_device_action([&] {
    context_.send_deferred();
    byte_writer out(context_.write_message(request, ranges.size() * range_entry::encoded_size).data());
    std::uint64_t slot_offset = current.slot ? get_slot_offset(current, remote_window_size_) : 0;
    for (const cuda::copy_range& range : ranges) {
      const std::uint64_t buffer_offset =
          current.slot ? std::exchange(slot_offset, slot_offset + range.size)
                       : static_cast<std::uint64_t>(range.user - state.usage.memory->bytes.data());
      range_entry{range.offset, buffer_offset, static_cast<std::uint32_t>(range.size)}.fields(out);
    }
  });
}

void device_initiator::on_reply(const message_header& reply, std::string_view text) {
  if (reply.id == window_request_id_) return on_window_reply(reply, text);
  const auto request = pending_requests_.extract(reply.id);
  if (!request) protocol::throw_malformed("device reply {} matches no request", reply.id);
  part& current = *request.mapped();
  transfer_state& state = current.parent;
  current.reply = reply;
  const step finished_step = current.steps.front();
  end_step(current);
  if (reply.code == reply_code::ok && !current.steps.empty() && current.steps.back() == step::release)
    current.needs_last_step = true;
  if (reply.code == reply_code::ok && finished_step == step::release) state.has_unconfirmed_data = false;
  if (!state.job && state.is_put && state.path == transfer_path::ipc_direct && finished_step == step::request &&
      reply.offset != 0) {
    static constexpr step clear_step = step::clear;
    current.steps = {&clear_step, 1};
    current.needs_last_step = true;
  }
  if (has_fence_) update_fence();
  if (state.is_draining()) return settle_transfer(state);
  if (reply.code == reply_code::ok) return;
  const bool uses_ipc = state.path == transfer_path::ipc_direct || state.path == transfer_path::ipc_buffered;
  if (reply.code == reply_code::ipc_unavailable && uses_ipc)
    return restart_without_ipc(state, "at the peer: " + printable(text));
  if (reply.code == reply_code::not_exported && state.path == transfer_path::ipc_direct) {
    context_.log_once(log_level::info,
                      "go through a device buffer, because the source is not exported: " + printable(text));
    return restart_transfer(state, select_buffered_path());
  }
  if (reply.code == reply_code::denied) return stop_transfer(state, status::access_denied);
  fail_transfer(state, reply.code == reply_code::no_memory ? status::no_memory : status::io_error,
                "a device copy has failed at the peer: " + printable(text));
}

void device_initiator::start_access(part& current) {
  const transfer_state& state = current.parent;
  current.kind = state.job->get_direction();
  current.size = current.byte_count;
  current.target = state.target;
  if (state.path == transfer_path::rdma) {
    current.has_device_buffers = static_cast<bool>(state.usage);
    current.offset = state.offset;
    current.buffers = state.job->get_buffers();
    current.offsets = state.job->get_offsets();
  } else if (state.is_remote_device()) {
    current.target = {.grant = remote_window_, .size = remote_window_size_, .rights = remote_access::read_write};
    current.offset = get_slot_offset(current, remote_window_size_);
  } else {
    current.target.offset = 0;
    current.offset = current.ranges.front().offset;
  }

  if (state.path == transfer_path::staged) {
    const bool is_scattered = !state.is_remote_device() && !state.job->get_offsets().empty();
    segment slot =
        state.usage ? host_window_->get_bytes().subspan(get_slot_offset(current, get_local_window_size()), current.size)
                    : segment();
    if (state.usage && !is_scattered) current.access_buffers.push_back(slot);
    for (const cuda::copy_range& range : current.ranges) {
      if (!state.usage) current.access_buffers.emplace_back(range.user, range.size);
      if (!is_scattered) continue;
      current.access_buffers.push_back(std::exchange(slot, slot.subspan(range.size)).first(range.size));
      current.access_offsets.push_back(range.offset);
    }
    if (is_scattered) current.offset = 0;
    current.buffers = current.access_buffers;
    current.offsets = current.access_offsets;
  }
  if (!current.offsets.empty()) {
    current.plan = std::make_unique<extent_plan>();
    for (std::size_t index = 0; index < current.offsets.size(); ++index)
      current.plan->end_offset =
          std::max(current.plan->end_offset, current.offsets[index] + current.buffers[index].size());
  }
  current.is_waiting = true;
  if (!state.is_host_message()) return context_.session.access(current);
  current.partial_pull = std::make_unique<protocol::partial_pull>(static_cast<protocol::pull&>(*state.job),
                                                                  current.buffers, current.offset, current.size);
}

void device_initiator::on_access_complete(protocol::internal_access& op, status result) {
  auto& current = static_cast<part&>(op);
  transfer_state& state = current.parent;
  end_step(current);
  if (context_.session.has_ended()) return remove_part(current);
  if (state.is_draining()) return settle_transfer(state);
  if (result == status::ok) return;
  if (state.path != transfer_path::rdma) return stop_transfer(state, result);
  state.path_error = format_text("{} cannot register the memory with FI_HMEM; weft-doctor may say why",
                                 result == status::not_supported ? "this side" : "the peer");
  restart_transfer(state, transfer_path::staged);
}

void device_initiator::start_copy(part& current) {
  transfer_state& state = current.parent;
  if (state.path == transfer_path::ipc_direct) state.has_unconfirmed_data = true;
  cuda::copy_request request =
      make_copy_request(state.usage, state.is_put ? copy_direction::from_user : copy_direction::to_user);
  if (state.path == transfer_path::staged) {
    request.buffer = host_window_;
  } else if (state.path != transfer_path::rdma) {
    request.buffer = state.is_put ? std::shared_ptr<cuda::copy_buffer>(device_window_)
                                  : context_.import_handle(current.reply.handle);
  }
  request.ranges = state.is_put ? current.ranges : std::move(current.ranges);
  std::uint64_t slot_offset = current.slot ? get_slot_offset(current, get_local_window_size()) : 0;
  for (cuda::copy_range& range : request.ranges)
    range.offset =
        current.slot ? std::exchange(slot_offset, slot_offset + range.size) : range.offset + current.reply.offset;
  current.copy = std::make_unique<device_copy>(context_.owner_engine, std::move(request),
                                               [this, &current] { on_copied(current); });
  current.is_waiting = true;
}

void device_initiator::on_copied(part& current) {
  transfer_state& state = current.parent;
  const std::optional<failure> error = current.copy->get_error();
  end_step(current);
  if (context_.session.has_ended()) return remove_part(current);
  if (state.is_draining()) return settle_transfer(state);
  if (!error) return;
  if (error->get_code() == status::not_supported) return restart_without_ipc(state, error->what());
  context_.log_once(log_level::warning, std::string("have failed: ") + error->what());
  fail_transfer(state, error->get_code(), error->what());
}

void device_initiator::end_step(part& current) noexcept {
  current.copy.reset();
  current.partial_pull.reset();
  current.is_waiting = false;
  current.steps = current.steps.subspan(1);
  ready_parts_.push_back(current);
  context_.schedule_progress();
}

void device_initiator::remove_part(part& current) noexcept {
  transfer_state& state = current.parent;
  if (current.slot) is_slot_used_[*current.slot] = false;
  --part_count_;
  state.parts.erase(std::ranges::find(state.parts, &current, [](const part& candidate) { return &candidate; }));
  settle_transfer(state);
}

}  // namespace weft::detail::device
