#include "rpc/channel_link.hpp"

#include "memory/device_staging.hpp"
#include "memory/handler_deferral.hpp"
#include "memory/range_check.hpp"

namespace weft::detail::calls {
namespace {

/// It destroys itself immediately before the handler of its put or get runs.
struct mirrored_access final : result_source {
  mirrored_access(transfer& op, device_usage usage) : mirror(op, std::move(usage), op.size, true) {}
  void take_result(operation& op) override { abandon(op); }
  void abandon(operation& op) noexcept override {
    op.source = nullptr;
    delete this;
  }

  host_mirror mirror;
  std::unique_ptr<device_copy> copy;
};

}  // namespace

channel_options channel_link::make_channel_options(std::chrono::milliseconds peer_timeout) {
  if (peer_timeout.count() != 0 && peer_timeout < protocol::min_timeout) {
    throw failure(status::invalid_argument,
                  format_text("peer_timeout {} ms must be zero or at least 20 ms", peer_timeout.count()));
  }
  // The window is small because a short call queues behind up to `receive_window` bytes of a long one.
  return {.peer_timeout = peer_timeout,
          .max_message_size = frame_batch::max_size,
          .receive_window = std::size_t{256} << 10U,
          .linger = std::chrono::seconds(2)};
}

// The first frames of a burst never wait, so a lone call or value has no added latency.
[[gnu::always_inline]] inline bool channel_link::try_defer_frame(std::span<const segment> parts,
                                                                 std::size_t size) noexcept {
  constexpr std::uint8_t max_unbatched_value_count = 8;
  if (size > max_header_size) return false;
  const auto type = static_cast<frame_type>(parts.front().front());
  if (type == frame_type::value) {
    owner_engine_.defer_after_handlers(flush_task_);
    if (unbatched_value_count_ == max_unbatched_value_count) return true;
    ++unbatched_value_count_;
    return false;
  }
  // The handlers that are ready will probably send frames too.
  if (!owner_engine_.has_handlers_ready() || (type != frame_type::call && type != frame_type::reply)) return false;
  const bool is_first = !flush_task_.is_linked();
  owner_engine_.defer_after_handlers(flush_task_);
  return !is_first;
}

void channel_link::send(std::span<const segment> parts, std::size_t size) {
  WEFT_ASSERT(size <= max_frame_size);
  const bool may_wait = try_defer_frame(parts, size);
  if (batch_.empty() && !may_wait) return send_message(parts, size);
  try {
    batch_.add_frame(parts, size);
  } catch (const std::bad_alloc&) {
    is_writable_ = false;
    return get_session().fail(status::no_memory, "out of memory for a frame");
  }
  has_batched_frames_ = true;
  if (!may_wait || batch_.is_full()) flush_batch();
}

// A link with a batch becomes unwritable only by failing.
void channel_link::flush_batch() {
  frame_batch batch = std::exchange(batch_, {});
  has_batched_frames_ = false;
  if (batch.empty() || !is_writable_) return;
  const segment message = batch.get_message();
  send_message({&message, 1}, message.size());
}

void channel_link::send_message(std::span<const segment> parts, std::size_t size) {
  if (!get_session().try_send(parts, size)) send_when_possible(parts, size);
}

void channel_link::send_when_possible(std::span<const segment> parts, std::size_t size) {
  is_writable_ = false;
  // A rendezvous would reference `parts` after this call.
  if (const std::uint64_t window = get_session().get_parameters().peer.window; size > window) {
    return get_session().fail(status::malformed_frame,
                              format_text("a frame of {} bytes exceeds the peer's receive_window {}", size, window));
  }
  send_.buffers = parts;
  send_.size = size;
  is_sending_ = true;
  get_session().send(send_);
  is_sending_ = false;
  if (is_writable_ || !send_.is_linked()) return;
  try {
    blocked_frame_ = {static_cast<std::byte*>(allocate_node(size)), node_deleter{size}};
  } catch (const std::bad_alloc&) {
    return get_session().fail(status::no_memory, "out of memory for a frame");
  }
  blocked_segment_ = {blocked_frame_.get(), size};
  position start;
  gather(parts, start, blocked_segment_);
  send_.buffers = {&blocked_segment_, 1};
}

status channel_link::check_buffers(const transfer& op) {
  const auto error = find_bad_buffer(owner_engine_, op);
  return error ? error->get_code() : status::ok;
}

void channel_link::close() {
  is_closing_ = true;
  schedule_processing();
}

void channel_link::complete(operation& op, status result) {
  if (record_result(op, result)) return schedule_processing();
  if (&op == &send_) {
    // After a failure nothing more is sent, and `receive_` reports the error.
    is_writable_ = result == status::ok;
    if (is_sending_ && is_writable_) return;
  } else {
    transferred_.append(op);
  }
  schedule_processing();
}

void channel_link::process_events() {
  while (operation* op = transferred_.pop_front()) on_transferred(static_cast<remote_transfer&>(*op));
  on_frames_begin();
  receive_messages(*this);
  if (is_closing_ && !is_lost()) {
    flush_batch();
    if (is_writable_ || send_.result != status::ok) {
      get_session().close();
      report_loss(status::aborted, "the connection has been closed");
    }
  }
  on_progress();
  if (!is_finished() || !transferred_.empty()) return;
  flush_task_.cancel();
  release_if_finished();
}

void channel_link::take_message(std::size_t size) {
  message_bytes message(static_cast<std::byte*>(allocate_node(size)), node_deleter{size});
  copy_message({message.get(), size});
  deliver_message(std::move(message));
}

void channel_link::deliver_message(message_bytes&& message) {
  const auto deliver_frame = [this](message_bytes&& frame) {
    frame_size_ = frame.get_deleter().size;
    on_frame(std::move(frame));
  };
  // The first message of a peer with another protocol must be reported as such, whatever its first byte.
  if (!std::exchange(has_handshake_, true)) return deliver_frame(std::move(message));
  frame_batch::unpack_message(std::move(message), deliver_frame);
}

grant_key channel_link::expose(segment memory, remote_access rights) {
  if (get_session().has_ended()) return {};
  const auto keep_grant = [&](std::shared_ptr<grant_record> record) {
    const grant_id grant = record->get_id();
    attachment_grants_.emplace(grant, std::move(record));
    return grant;
  };
  try {
    const grant_id grant = keep_grant(expose_to_peer(memory, rights));
    const auto key = get_session().export_key(grant);
    return key ? grant_key{grant, static_cast<std::uint32_t>(key->rail), key->remote_address} : grant_key{grant};
  } catch (const failure&) {
    return {keep_grant(expose_unregistered(memory, rights)), grant_key::unregistered};
  }
}

void channel_link::drop_grant(grant_id grant, bool is_released) noexcept {
  if (is_released) get_session().release_exported_key(grant);
  attachment_grants_.extract(grant).mapped()->close_locked();
}

void channel_link::adopt_key(const attachment_entry& entry) {
  if (entry.key.rail == grant_key::unregistered) return get_session().adopt_unregistered_grant(entry.key.grant);
  get_session().adopt_key({entry.key.grant, protocol::rail_id{entry.key.rail}, protocol::frame::result_code::ok,
                           entry.rights, entry.size, entry.key.remote_address});
}

status channel_link::mirror_buffers(remote_transfer& op) {
  if (!*get_session().get_context().has_device_memory) return status::ok;
  try {
    if (device_usage usage = owner_engine_.use_service<memory_table>().get_devices().find_usage(op.buffers))
      op.source = std::make_unique<mirrored_access>(op, std::move(usage)).release();
    return status::ok;
  } catch (const failure& cause) {
    return cause.get_code();
  }
}

void channel_link::copy_mirror(remote_transfer& op) {
  auto& mirrored = static_cast<mirrored_access&>(*op.source);
  const auto direction = op.kind == transfer::opcode::put ? copy_direction::from_user : copy_direction::to_user;
  mirrored.copy = mirrored.mirror.start_copy(owner_engine_, direction, op.size, [this, &op, &mirrored] {
    const std::optional<failure> error = std::exchange(mirrored.copy, nullptr)->get_error();
    complete(op, error ? error->get_code() : status::ok);
  });
}

// An `op` in `transferred_` has already completed.
void channel_link::cancel(remote_transfer& op) {
  for (const operation& completed : transferred_) {
    if (&completed == &op) return;
  }
  if (!op.source) return get_session().cancel(operation_id::none, &op);
  auto& mirrored = static_cast<mirrored_access&>(*op.source);
  device_copy::detach(std::move(mirrored.copy), defer_handler(owner_engine_, op));
  complete(op, status::aborted);
}

}  // namespace weft::detail::calls
