#include "transport/work_queue.hpp"

#include "memory/ticket.hpp"

namespace weft::detail {
namespace {

using opcode = transfer::opcode;

// Limits memory that is registered for single posts. One larger message may still be posted alone.
constexpr std::size_t max_pinned_bytes = std::size_t{1} << 20U;

}  // namespace

void work_queue::open(owner& queue_owner) noexcept {
  owner_ = &queue_owner;
  is_registered_ = ep_.get_packet_pool().is_registered();
  if (!settings_.is_connected) return;
  max_direct_size_ = ep_.get_limits().size;
  ep_.get_registrar().get_devices().add_observer(*this);
}

bool work_queue::take_slot(work_request& request, const transfer& op) {
  const auto usage =
      op.kind == opcode::receive ? packet_pool::slot_usage::posted_receive : packet_pool::slot_usage::transient;
  if (!ep_.get_packet_pool().has_slot_capacity(op.size, usage) || is_over_memory_quota(op)) return false;
  request.bounce_buffer = ep_.get_packet_pool().acquire(op.size, usage);
  return true;
}

void work_queue::push(transfer& op) {
  if (op.kind == opcode::send ? try_push<opcode::send>(op)
                              : op.kind == opcode::receive && try_push<opcode::receive>(op))
    return;
  if (is_divisible(op) && op.size == 0) return complete_deferred(op);
  const bool was_empty = waiting_.empty();
  waiting_.push_back(op);
  if (was_empty) post_waiting();
}

void work_queue::post_waiting() {
  while (!waiting_.empty() && post_count_ < settings_.depth) {
    auto& op = static_cast<transfer&>(*waiting_.front());
    if (is_over_memory_quota(op) || !destination_.is_ready(*this, op)) return;
    try {
      if (!post_next(op)) return;
    } catch (const failure& cause) {
      // This queue's own posts will release memory soon.
      if ((cause.get_code() == status::no_memory && post_count_ > 0) || destination_.may_wait(*this, op, cause)) return;
      fail(op, cause.get_code());
    }
  }
}

// True only while a post is in flight, whose completion triggers a retry.
bool work_queue::is_over_memory_quota(const transfer& op) const noexcept {
  if (post_count_ == 0) return false;
  if (op.kind != opcode::receive) return pinned_bytes_ >= max_pinned_bytes;
  const work_request& oldest = requests_.first();
  return (oldest.bounce_buffer || (oldest.staged && oldest.staged->is_copy())) &&
         ep_.get_packet_pool().is_receive_quota_exhausted();
}

bool work_queue::post_next(transfer& op) {
  std::unique_ptr<work_request> request = std::move(retry_request_);
  if (!request) {
    request = std::make_unique<work_request>(staged_handler_, op);
    const buffer_mode mode = is_atomic(op) && !settings_.is_connected ? buffer_mode::copied : settings_.mode;
    request->staged = std::make_unique<staging>(ep_.get_packet_pool(), op, ep_.get_limits(), mode);
  }
  const bool posted = destination_.post(*this, *request);
  ep_.get_completion_queue().wake();
  if (!posted) {
    // A post to an absent peer is retried many times, and the copy may be large. Registered memory is too scarce to
    // keep.
    if (!settings_.is_connected && !ep_.get_packet_pool().is_registered()) retry_request_ = std::move(request);
    return false;
  }
  request->staged->commit(op, ep_.get_counters());
  ++op.in_flight_posts;
  ++post_count_;
  pinned_bytes_ += request->staged->get_pinned_bytes();
  requests_.push_back(*request.release());
  if (!is_divisible(op) || op.posted == op.size) active_.push_back(op);
  return true;
}

template <transfer::opcode Kind>
void work_queue::finish_direct(work_request& request, const completion& entry) {
  if (entry.result != status::ok) return fail_direct(request, entry);
  transfer& op = *request.op;
  op.transferred = Kind == opcode::receive ? std::min(entry.size, op.size) : op.size;
  if (is_registered_) return finish_registered<Kind>(request);
  ep_.get_counters().bytes_zero_copy += op.transferred;
  report_completion<Kind>(request);
}

template <transfer::opcode Kind>
void work_queue::finish_in_region(work_request& request) {
  ep_.get_counters().bytes_zero_copy += request.op->transferred;
  request.region.reset();
  report_completion<Kind>(request);
}

template <transfer::opcode Kind>
void work_queue::finish_in_slot(work_request& request) {
  const transfer& op = *request.op;
  if (Kind == opcode::receive) std::memcpy(op.buffers.front().data(), request.bounce_buffer->data, op.transferred);
  request.bounce_buffer = {};
  ++ep_.get_registrar().release_count;
  report_completion<Kind>(request);
}

template <transfer::opcode Kind>
[[gnu::always_inline]] inline void work_queue::finish_registered(work_request& request) {
  const transfer& op = *request.op;
  if (request.region) return finish_in_region<Kind>(request);
  ep_.get_counters().bytes_copied += op.transferred;
  if (request.bounce_buffer && (Kind == opcode::send || request.bounce_buffer->capacity > packet_pool::min_slot_size)) {
    return finish_in_slot<Kind>(request);
  }
  if (Kind == opcode::receive) std::memcpy(op.buffers.front().data(), request.bounce_buffer->data, op.transferred);
  report_completion<Kind>(request);
}

template <transfer::opcode Kind>
[[gnu::always_inline]] inline void work_queue::report_completion(work_request& request) {
  transfer& op = *request.op;
  --post_count_;
  if (spare_request_ || !completes_messages_ || !waiting_.empty()) return report_slow_path(request);
  list<work_request, work_request>::erase(request);
  spare_request_.reset(&request);
  count_transfer(Kind, op.transferred, ep_.get_counters());
  ep_.get_engine().complete_unlinked(op, status::ok);
}

// Only the request, which is about to be deleted, refers to the transfer.
void work_queue::fail_direct(work_request& request, const completion& entry) {
  active_.push_back(*request.op);
  finish_staged(request, entry);
}

void work_queue::report_slow_path(work_request& request) {
  transfer& op = *request.op;
  op.in_flight_posts = 0;
  delete &request;
  if (!waiting_.empty()) post_waiting();
  owner_->on_transferred(op);
}

template void work_queue::finish_direct<opcode::send>(work_request&, const completion&);
template void work_queue::finish_direct<opcode::receive>(work_request&, const completion&);

void work_queue::finish_staged(work_request& request, const completion& entry) {
  transfer& op = *request.op;
  if (entry.result == status::ok) request.staged->deliver(op, entry.size, ep_.get_counters());
  remove_post(request);
  delete &request;
  ++ep_.get_registrar().release_count;
  if (entry.result != status::ok) return destination_.on_failed(*this, op, entry);
  const bool done = op.in_flight_posts == 0 && (!is_divisible(op) || op.posted == op.size);
  if (done) op.unlink();
  post_waiting();
  if (done) owner_->on_transferred(op);
}

void work_queue::remove_post(work_request& request) noexcept {
  WEFT_ASSERT(post_count_ > 0 && request.op->in_flight_posts > 0);
  --request.op->in_flight_posts;
  --post_count_;
  if (request.staged) pinned_bytes_ -= request.staged->get_pinned_bytes();
}

bool work_queue::try_remove(transfer& op) noexcept {
  if (retry_request_ && retry_request_->op == &op) retry_request_.reset();
  if (op.in_flight_posts > 0) {
    for (const work_request& request : requests_) {
      if (request.op == &op && !(request.staged && request.staged->is_copy())) return false;
    }
    // The post of a copy may never complete, and must not block transfers to a restarted peer.
    for (work_request& request : requests_) {
      if (request.op != &op) continue;
      remove_post(request);
      ep_.orphan(request);
    }
  }
  op.unlink();
  return true;
}

void work_queue::fail(transfer& op, status error) {
  if (op.result == status::ok) op.result = error;
  if ((op.in_flight_posts == 0 || !settings_.is_connected) && try_remove(op)) return complete_deferred(op);
  op.posted = op.size;  // Prevents further chunks.
  active_.push_back(op);
}

void work_queue::complete_deferred(transfer& op) {
  finished_.push_back(op);
  ep_.get_engine().defer(report_task_);
}

bool work_queue::has_posted_get() const noexcept {
  for (const work_request& request : requests_) {
    if (request.op->kind == opcode::get) return true;
  }
  return false;
}

void work_queue::abandon(list<operation>& unfinished) noexcept {
  stop();
  device_table::observer::unlink();
  report_task_.cancel();
  retry_request_.reset();
  spare_request_.reset();
  unfinished.splice_back(finished_);
  // Transfers whose post has failed are older than those that are still posted.
  for (operation& op : active_) {
    if (static_cast<transfer&>(op).in_flight_posts == 0) unfinished.push_back(op);
  }
  while (work_request* request = requests_.front()) {
    unfinished.push_back(*request->op);
    remove_post(*request);
    ep_.orphan(*request);
  }
  unfinished.splice_back(waiting_);
  WEFT_ASSERT(post_count_ == 0 && pinned_bytes_ == 0);
}

}  // namespace weft::detail
