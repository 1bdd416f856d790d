#include "memory/device_staging.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "memory/grant.hpp"
#include "memory/handler_deferral.hpp"
#include "memory/range_check.hpp"

namespace weft::detail {
namespace {

// Further sends are not staged while the staged ones hold this much.
constexpr std::size_t max_total_staged_size = std::size_t{16} << 20U;

}  // namespace

message_bytes allocate_staging_buffer(std::size_t size) {
  try {
    return {static_cast<std::byte*>(allocate_node(size)), node_deleter{size}};
  } catch (const std::bad_alloc&) {
    throw failure(status::no_memory, "cannot allocate " + format_byte_count(size) + " to stage device memory");
  }
}

host_mirror::host_mirror(transfer& op, device_usage usage, std::size_t size, bool keeps_boundaries)
    : usage_(std::move(usage)), original_buffers_(op.buffers), bytes_(allocate_staging_buffer(size)) {
  std::byte* next = bytes_.get();
  if (keeps_boundaries) {
    for (const segment buffer : op.buffers)
      buffers_.emplace_back(std::exchange(next, next + buffer.size()), buffer.size());
  } else {
    buffers_.emplace_back(next, size);
  }
  op.buffers = buffers_;
  op.size = size;
}

std::unique_ptr<device_copy> host_mirror::start_copy(engine& owner, copy_direction direction, std::size_t size,
                                                     std::function<void()> on_finished) const {
  return std::make_unique<device_copy>(
      owner, make_copy_request(usage_, direction, original_buffers_, {bytes_.get(), size}), std::move(on_finished));
}

/// The mirror or the grant of a send. It destroys itself immediately before the send's handler runs.
class device_send_queue::staged_send final : public result_source, public list_hook<staged_send> {
 public:
  explicit staged_send(device_send_queue& parent) noexcept : queue(&parent) {}

  void take_result(operation& op) override {
    if (op.result == status::aborted && error) op.result = *error;
    abandon(op);
  }

  void abandon(operation& op) noexcept override {
    const std::unique_ptr<staged_send> self(this);
    op.source = nullptr;
    if (grant) {
      grant->defer_for_copies(op);
      grant->close_locked();
    }
    if (!queue) return;
    queue->staged_size_ -= staged_size;
    if (!queue->empty()) queue->engine_.defer(queue->submit_task_);
  }

  device_send_queue* queue;  // Null once it has closed.
  std::optional<host_mirror> mirror;
  std::size_t staged_size = 0;
  std::shared_ptr<grant_record> grant;
  granted_message message;
  std::optional<status> error;
};

device_send_queue::device_send_queue(engine& io_engine, consumer& next, settings limits)
    : engine_(io_engine),
      consumer_(next),
      settings_(limits),
      devices_(io_engine.use_service<memory_table>().get_devices()) {
  if (!io_engine.is_stopped()) io_engine.register_closable(*this);
}

device_send_queue::~device_send_queue() = default;

void device_send_queue::push(transfer& op) {
  waiting_.push_back(op);
  submit_waiting();
}

void device_send_queue::submit_waiting() {
  while (!waiting_.empty() && !copy_) {
    auto& op = static_cast<transfer&>(waiting_.first());
    if (device_usage usage = op.source ? device_usage() : devices_.find_usage(op.buffers)) {
      if (staged_size_ >= max_total_staged_size) return;
      try {
        stage_first(op, std::move(usage));
      } catch (const failure& cause) {
        op.unlink();
        consumer_.fail_send(op, cause);
      }
    } else {
      op.unlink();
      consumer_.submit_send(op);
    }
  }
  if (waiting_.empty()) consumer_.on_sends_submitted();
}

void device_send_queue::stage_first(transfer& op, device_usage usage) {
  if (const auto error = find_bad_buffer(engine_, op)) throw failure(*error);
  auto staged = std::make_unique<staged_send>(*this);
  if (op.size > settings_.max_copied_size) {
    const segment device_buffer =
        *std::ranges::find_if(op.buffers, [&](segment buffer) { return devices_.find_memory(buffer) != nullptr; });
    staged->grant = std::make_shared<grant_record>(engine_, device_buffer, remote_access::read, location(),
                                                   incarnation::unknown, [](const auto&) { return rma_address(); });
    const auto on_copy_error = [&op, &self = *staged](const failure& cause) {
      self.error = cause.get_code();
      if (self.queue) self.queue->consumer_.cancel_send(op);
    };
    staged->message = {op.buffers, op.size, std::move(usage), on_copy_error};
    staged->grant->message = &staged->message;
    op.remote = {device_buffer.size() == op.size ? 0U : 1U, std::to_underlying(staged->grant->get_id())};
  } else {
    staged->staged_size = std::min(op.size, settings_.max_staged_size);
    copy_ = staged->mirror.emplace(op, std::move(usage), staged->staged_size)
                .start_copy(engine_, copy_direction::from_user, op.size, [this] { on_copied(); });
    staged_size_ += staged->staged_size;
  }
  staged_sends_.push_back(*staged);
  op.source = staged.release();
}

void device_send_queue::on_copied() {
  const std::optional<failure> error = std::exchange(copy_, nullptr)->get_error();
  if (std::exchange(is_first_cancelled_, false)) {
    engine_.complete(waiting_.first(), status::aborted);
  } else if (error) {
    consumer_.fail_send(static_cast<transfer&>(*waiting_.pop_front()), *error);
  }
  submit_waiting();
}

bool device_send_queue::cancel(operation& op) {
  if (&op != waiting_.front()) return false;
  is_first_cancelled_ = copy_ && !copy_->try_cancel();
  if (is_first_cancelled_) return true;
  copy_.reset();
  engine_.complete(op, status::aborted);
  engine_.defer(submit_task_);
  return true;
}

void device_send_queue::cancel_all() noexcept {
  for (operation& op : waiting_) {
    if (&op != waiting_.front()) engine_.complete(op, status::aborted);
  }
  if (!waiting_.empty()) cancel(waiting_.first());
}

void device_send_queue::close() noexcept {
  if (copy_) device_copy::detach(std::move(copy_), defer_handler(engine_, waiting_.first()));
  engine_.complete_all(waiting_, status::aborted);
  while (staged_send* staged = staged_sends_.pop_front()) staged->queue = nullptr;
  submit_task_.cancel();
  unlink();
}

}  // namespace weft::detail
