#include "channel/device/device_messages.hpp"

#include "base/text.hpp"
#include "memory/range_check.hpp"

namespace weft::detail::device {
namespace {

using receive_mode = receive_operation::receive_mode;

constexpr std::size_t max_stream_staging_size = std::size_t{4} << 20U;

// The session reads the buffers of any shorter message with the CPU.
device_send_queue::settings make_send_settings(const protocol::negotiated_parameters& parameters) noexcept {
  if (parameters.kind == framing::bytes) return {.max_staged_size = max_stream_staging_size};
  return {.max_copied_size =
              std::max({parameters.peer.window, protocol::max_pushed_size, protocol::max_early_claim_size})};
}

}  // namespace

device_messages::device_messages(engine& io_engine, std::shared_ptr<connection> connected)
    : engine_(io_engine.get_shared()),
      connection_(std::move(connected)),
      session_(connection_->get_session()),
      devices_(io_engine.use_service<memory_table>().get_devices()),
      is_stream_(session_.get_parameters().kind == framing::bytes),
      sends_(io_engine, *this, make_send_settings(session_.get_parameters())) {
  if (!io_engine.is_stopped()) io_engine.register_closable(*this);
}

void device_messages::send(transfer& op) {
  is_shutdown_pending_ ? engine_->complete(op, status::broken_pipe) : sends_.push(op);
}

void device_messages::submit_send(transfer& op) {
  connection_->fail_if_inherited();
  const auto error = find_bad_buffer(*engine_, op);
  if (error) return fail_send(op, *error);
  if (op.source && op.remote.key == 0) count_staged(op.size);
  session_.send(op);
}

void device_messages::count_staged(std::size_t size) {
  session_.get_context().packets.get_stats().device_bytes_staged += size;
  if (std::exchange(has_logged_staging_, true)) return;
  engine_->log(
      log_level::info,
      format_text(
          "CUDA transfers with {} are staged whole in host memory, {}", connection_->get_info().remote.to_string(),
          is_stream_ ? "because this is a stream" : "if they are short messages or their first receive was cancelled"));
}

void device_messages::fail_send(transfer& op, const failure& cause) {
  connection_->reject_operation(op, cause.get_code(), cause.what());
}

void device_messages::cancel_send(transfer& op) {
  // A send that has completed is still in progress, so the session ignores it. The new id matches no ready receive.
  if (op.is_in_progress) session_.cancel(allocate_operation_id(), &op);
}

void device_messages::shutdown(operation* op) {
  if (op) shutdowns_.push_back(*op);
  is_shutdown_pending_ = true;
  if (sends_.empty()) on_sends_submitted();
}

void device_messages::on_sends_submitted() {
  if (!std::exchange(is_shutdown_pending_, false)) return;
  if (shutdowns_.empty()) session_.shutdown(nullptr);
  while (operation* op = shutdowns_.pop_front()) session_.shutdown(op);
}

void device_messages::receive(receive_operation& op) {
  if (is_stream_ && op.size == 0) return session_.receive(op);
  waiting_.push_back(op);
  match_receives();
}

void device_messages::match_receives() {
  while (!waiting_.empty() && !session_receive_ && !copy_ && !recovery_ && !ready_receive_) {
    auto& op = static_cast<receive_operation&>(waiting_.first());
    try {
      if (held_message_) {
        serve_receive(op);
      } else if (devices_.find_usage(op.buffers)) {
        start_session_receive(op);
      } else {
        op.unlink();
        session_.receive(op);
      }
    } catch (const failure& cause) {
      connection_->reject_operation(op, cause.get_code(), cause.what());
    }
  }
}

void device_messages::start_session_receive(receive_operation& op) {
  if (const auto error =
          op.size < min_checked_size ? std::nullopt : find_bad_range(*engine_, op.buffers, remote_access::write))
    throw failure(*error);
  auto started = std::make_unique<session_receive>();
  if (is_stream_) {
    started->size = std::min(op.size, max_stream_staging_size);
    started->bytes = allocate_staging_buffer(started->size);
    started->host_buffer = {started->bytes.get(), started->size};
    started->buffers = {&started->host_buffer, 1};
  } else {
    started->mode = receive_mode::owned_message;
    started->is_overhead = true;
    started->device_buffers = op.buffers;
    started->capacity = op.size;
  }
  started->kind = transfer::opcode::receive;
  started->id = allocate_operation_id();
  started->finish = &finish_session_receive;
  started->owner = shared_from_this();
  op.is_in_progress = true;
  const auto process_result = [](session_receive* released) {
    const std::unique_ptr<session_receive> finished(released);
    finished->owner->on_session_receive(*finished);
    finished->owner->engine_->destroy_unlocked(finished->owner);
  };
  session_receive_ = started.release();
  session_receive_->lifetime = std::shared_ptr<session_receive>(session_receive_, process_result);
  engine_->start(*session_receive_);
  session_.receive(*session_receive_);
}

void device_messages::finish_session_receive(operation& op, operation::completion_action /*action*/) {
  auto& finished = static_cast<session_receive&>(op);
  operation_started = true;
  const std::shared_ptr<engine> io_engine = finished.owner->engine_;
  const engine::guard lock(*io_engine);
  const std::shared_ptr<void> released = std::move(finished.lifetime);
}

void device_messages::on_session_receive(session_receive& finished) {
  session_receive_ = nullptr;
  if (finished.is_orphaned) {
    finished.result == status::ok ? try_finish_recovery() : discard_recovery();
    return match_receives();
  }
  auto& op = static_cast<receive_operation&>(waiting_.first());
  op.is_in_progress = false;
  const bool is_delivered = finished.result == status::ok && !finished.bytes;
  if (finished.result == status::ok && finished.bytes && !is_closed_) {
    held_message_ = std::move(finished.bytes);
    unread_ = {held_message_.get(), finished.transferred};
  }
  if (std::exchange(is_first_cancelled_, false)) {
    if (is_delivered) start_recovery(op, finished.transferred);
    engine_->complete(op, status::aborted);
  } else if (finished.result != status::ok) {
    engine_->complete(op, finished.result);
  } else if (is_delivered) {
    op.transferred = finished.transferred;
    make_ready(op);
  }
  match_receives();
}

void device_messages::serve_receive(receive_operation& op) {
  if (op.mode == receive_mode::next_size) {
    op.transferred = unread_.size();
    return engine_->complete(op, status::ok);
  }
  if (op.mode == receive_mode::owned_message) return make_ready(op);
  if (!is_stream_ && unread_.size() > op.size) {
    throw failure(status::message_size, format_text("a message of {} exceeds the receive's buffer size of {}",
                                                    format_byte_count(unread_.size()), format_byte_count(op.size)));
  }
  const segment bytes = unread_.first(std::min(unread_.size(), op.size));
  if (const auto error =
          bytes.size() < min_checked_size ? std::nullopt : find_bad_range(*engine_, op.buffers, remote_access::write))
    throw failure(*error);
  if (const device_usage usage = devices_.find_usage(op.buffers); usage && !bytes.empty()) {
    copy_ = std::make_unique<device_copy>(
        *engine_, make_copy_request(usage, copy_direction::to_user, op.buffers, bytes), [this] { on_copied(); });
    return;
  }
  position start;
  scatter(bytes, op.buffers, start);
  make_ready(op);
}

void device_messages::on_copied() {
  const std::optional<failure> error = std::exchange(copy_, nullptr)->get_error();
  auto& op = static_cast<receive_operation&>(waiting_.first());
  if (std::exchange(is_first_cancelled_, false)) {
    engine_->complete(op, status::aborted);
  } else if (error) {
    connection_->reject_operation(op, error->get_code(), error->what());
  } else {
    count_staged(std::min(unread_.size(), op.size));
    make_ready(op);
  }
  match_receives();
}

void device_messages::make_ready(receive_operation& op) {
  ready_receive_ = &op;
  if (!op.needs_dispatch) op.source = this;
  engine_->complete(op, status::ok);
}

bool device_messages::try_take_result(operation& op) {
  if (&op != ready_receive_) return false;
  receive_operation& ready = *std::exchange(ready_receive_, nullptr);
  ready.source = nullptr;
  if (held_message_) {
    const bool is_owned = ready.mode == receive_mode::owned_message;
    ready.transferred = is_owned ? unread_.size() : std::min(unread_.size(), ready.size);
    unread_ = unread_.subspan(ready.transferred);
    if (is_owned) ready.bytes = std::move(held_message_);
    if (unread_.empty()) held_message_.reset();
  }
  match_receives();
  return true;
}

bool device_messages::try_abandon(operation& op) noexcept {
  if (&op != ready_receive_) return false;
  cancel_ready_receive();
  match_receives();
  return true;
}

void device_messages::cancel_ready_receive() noexcept {
  receive_operation& op = *std::exchange(ready_receive_, nullptr);
  op.result = status::aborted;
  op.source = nullptr;
  const std::size_t size = std::exchange(op.transferred, 0);
  if (!held_message_) start_recovery(op, size);
}

void device_messages::start_recovery(receive_operation& op, std::size_t size) noexcept {
  if (is_closed_) return;
  try {
    const auto started = std::make_shared<recovery>(allocate_staging_buffer(size));
    cuda::copy_request request = make_copy_request(devices_.find_usage(op.buffers), copy_direction::from_user,
                                                   op.buffers, {started->bytes.get(), size});
    started->copy = std::make_unique<device_copy>(*engine_, std::move(request), [this] { on_recovered(); });
    started->deferral = op.is_linked() ? defer_handler(*engine_, op)
                                       : defer_dispatched_handler(*engine_, op, started->copy->make_wait_function());
    recovery_ = started;
  } catch (const failure& cause) {
    fail_recovery(cause);
  }
}

void device_messages::on_recovered() {
  const std::optional<failure> error = std::exchange(recovery_->copy, nullptr)->get_error();
  recovery_->deferral.reset();
  error ? fail_recovery(*error) : try_finish_recovery();
  match_receives();
}

void device_messages::try_finish_recovery() noexcept {
  if (!recovery_ || recovery_->copy || session_receive_) return;
  held_message_ = std::move(std::exchange(recovery_, nullptr)->bytes);
  unread_ = {held_message_.get(), held_message_.get_deleter().size};
}

void device_messages::discard_recovery() noexcept {
  if (const auto discarded = std::exchange(recovery_, nullptr); discarded && discarded->copy)
    device_copy::detach(std::move(discarded->copy), discarded);
}

void device_messages::fail_recovery(const failure& cause) noexcept {
  recovery_.reset();
  session_.fail(cause.get_code(), std::string("the message of a cancelled receive is lost: ") + cause.what());
}

void device_messages::cancel_first_receive() {
  auto& op = static_cast<receive_operation&>(waiting_.first());
  if (session_receive_ && !session_receive_->is_orphaned) {
    session_.cancel(session_receive_->id, engine_->find(session_receive_->id));
    session_receive_->is_orphaned = session_receive_->claimed_size > 0;
    is_first_cancelled_ = !session_receive_->is_orphaned;
    if (session_receive_->is_orphaned) start_recovery(op, session_receive_->claimed_size);
  } else {
    is_first_cancelled_ = copy_ && !copy_->try_cancel();
  }
  if (is_first_cancelled_) return;
  copy_.reset();
  engine_->complete(op, status::aborted);
}

bool device_messages::try_cancel(operation_id id, operation* op) {
  if (ready_receive_ && ready_receive_->id == id) {
    cancel_ready_receive();
  } else if (op && op == waiting_.front()) {
    cancel_first_receive();
  } else {
    return op && sends_.cancel(*op);
  }
  match_receives();
  return true;
}

void device_messages::cancel_all() {
  sends_.cancel_all();
  engine_->complete_all(shutdowns_, status::aborted);
  if (ready_receive_) cancel_ready_receive();
  for (operation& op : waiting_) {
    if (&op != waiting_.front()) engine_->complete(op, status::aborted);
  }
  if (!waiting_.empty()) cancel_first_receive();
}

void device_messages::close() noexcept {
  is_closed_ = true;
  if (copy_) {
    device_copy::detach(std::move(copy_), std::make_shared<recovery>(std::move(held_message_),
                                                                     defer_handler(*engine_, waiting_.first())));
  }
  discard_recovery();
  cancel_all();
  sends_.close();
  held_message_.reset();
  unread_ = {};
  closable::unlink();
}

}  // namespace weft::detail::device
