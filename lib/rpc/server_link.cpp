#include "rpc/server_link.hpp"

#include "base/text.hpp"
#include "rpc/completion_report.hpp"

namespace weft::detail::calls {
namespace {

using phase = server_state::phase;

// A stall is measured in several intervals, so that a stall of this process itself counts as only one.
constexpr unsigned stall_checks_per_timeout = 4;
// The channel may need twice `peer_timeout` to give up on its bulk rails, and 1 s to open one.
constexpr unsigned max_access_stall_count = 3;
constexpr std::chrono::milliseconds min_access_check_interval = std::chrono::seconds(1);
constexpr std::chrono::milliseconds max_check_interval = std::chrono::years(10);
// For each method on each fabric.
constexpr std::size_t max_idle_workers = 128;
constexpr std::size_t max_worker_candidates = 8;

// Stops a handler's token and emits its cancellation signal, from the event loop and without the fabric's lock.
struct cancellation final : operation {
  explicit cancellation(const server_call& call) : worker(call.worker), stop_source(call.stop_source) {
    finish = [](operation& op, completion_action action) {
      const std::unique_ptr<cancellation> self(static_cast<cancellation*>(&op));
      self->stop_source.request_stop();
      if (action == completion_action::invoke && self->worker) self->worker->cancel();
    };
  }

  std::shared_ptr<handler_worker> worker;
  std::stop_source stop_source;
};

outcome convert_to_outcome(status result) noexcept {
  if (result == status::ok) return outcome::ok;
  if (result == status::call_failure) return outcome::failure;
  if (result == status::bad_reply) return outcome::bad_reply;
  if (result == status::aborted) return outcome::cancelled;
  return result == status::bad_message ? outcome::bad_message : outcome::handler_failed;
}

void destroy_idle_workers(server_shard& shard) {
  for (auto& [name, method] : shard.methods) {
    for (auto& worker : std::exchange(method.idle_workers, {})) shard.owner_engine->destroy_unlocked(std::move(worker));
  }
}

}  // namespace

server_link::server_link(engine& owner_engine, const protocol::negotiated_parameters& parameters,
                         std::shared_ptr<server_state> server)
    : channel_link(owner_engine, parameters),
      fabric_(owner_engine.get_shared()),
      server_(std::move(server)),
      shard_(server_->get_shard(owner_engine)),
      call_session_(*this, *this, server_->options),
      timer_(owner_engine, [this] {
        call_session_.on_timer();
        on_progress();
      }) {}

void server_link::on_established() {
  channel_link::on_established();
  remote_ = get_info().remote;
  idle_self_reference_ = shared_from_this();
  shard_.links.append(*this);
  ++server_->link_count;
  ++server_->serving_link_count;
  is_serving_ = true;
  apply_server_phase();
}

void server_link::apply_server_phase() {
  const phase current_phase = server_->current_phase;
  if (current_phase == phase::running) call_session_.send_welcome(server_->id);
  if (current_phase == phase::shutting_down) call_session_.shut_down();
  if (current_phase == phase::closed) call_session_.end();
  on_progress();
}

void server_link::on_progress() {
  if (is_writable()) stall_count_ = 0;
  call_session_.process_send_queue();
  may_pause_handlers_.store(call_session_.may_pause_handlers(), std::memory_order_relaxed);
  if (!is_writable() && !stall_timer_.is_set()) check_for_stall();
  if (!call_session_.is_open() && !call_session_.has_calls() && pending_report_count_ == 0) release_if_ended();
}

// The channel detects only a silent client. One that sends heartbeats but never reads would keep its handlers paused.
void server_link::check_for_stall() {
  const std::chrono::milliseconds timeout = server_->options.peer_timeout;
  if (timeout.count() == 0 || get_session().has_ended() || is_writable()) return;
  if (++stall_count_ <= stall_checks_per_timeout + 1) {
    return stall_timer_.expire_after(std::min(timeout, max_check_interval) / stall_checks_per_timeout);
  }
  get_session().fail(status::timed_out,
                     format_text("the client has read no reply for the peer_timeout of {} ms", timeout.count()));
}

void server_link::access(remote_transfer& op) {
  ++pending_access_count_;
  if (!access_timer_.is_set()) check_access_progress();
  channel_link::access(op);
}

void server_link::on_transferred(remote_transfer& op) {
  --pending_access_count_;
  access_stall_count_ = 0;
  call_session_.on_transferred(static_cast<call_transfer&>(op));
}

// A client that sends heartbeats but serves no put or get would keep its handlers, and a shutdown, waiting.
void server_link::check_access_progress() {
  const std::chrono::milliseconds timeout = server_->options.peer_timeout;
  if (timeout.count() == 0 || pending_access_count_ == 0 || get_session().has_ended()) return;
  const traffic_stats stats = get_stats();
  const std::uint64_t bytes = stats.bytes_put + stats.bytes_got;
  if (std::exchange(accessed_bytes_, bytes) != bytes) access_stall_count_ = 0;
  const auto interval = std::clamp(timeout, min_access_check_interval, max_check_interval);
  if (++access_stall_count_ <= max_access_stall_count) return access_timer_.expire_after(interval);
  get_session().fail(status::timed_out, format_text("the client has served no put or get for {} ms",
                                                    max_access_stall_count * interval.count()));
}

void server_link::release_if_ended() {
  bool was_last = std::exchange(is_serving_, false) && --server_->serving_link_count == 0;
  if (get_session().has_ended() && idle_self_reference_) {
    timer_.cancel();
    stall_timer_.cancel();
    access_timer_.cancel();
    list_hook<server_link>::unlink();
    // A worker must not outlive the event loop, whose destruction ends every link.
    if (shard_.links.empty()) destroy_idle_workers(shard_);
    owner_engine_.destroy_unlocked(std::move(idle_self_reference_));
    if (--server_->link_count == 0) was_last = true;
  }
  if (was_last && server_->is_drained()) server_->on_drained(owner_engine_);
}

method_record* server_link::find_method(std::string_view name) {
  if (!cached_method_ || !std::ranges::equal(cached_method_->method->name, name)) {
    auto existing = shard_.methods.find(name);
    if (existing == shard_.methods.end()) {
      if (method_core* method = server_->find_method(name))
        existing = shard_.methods.try_emplace(method->name, method, method->kind).first;
    }
    cached_method_ = existing == shard_.methods.end() ? nullptr : &existing->second;
  }
  return cached_method_;
}

void server_link::on_call_ended(std::unique_ptr<server_call>& call) noexcept {
  if (!call->method) ++shard_.unknown_methods;
  if (server_->observers.empty()) return;
  call->call_duration = now() - call->arrival_time;
  ++pending_report_count_;
  report_completion(*this, std::move(call));
}

void server_link::on_call_reported() {
  --pending_report_count_;
  on_progress();
}

bool server_link::intercept(served_call& call, rpc::call& view) {
  call.needs_interception = false;
  return server_->interceptors.visit_while([&](interceptor& function) {
    function(view);
    return !is_closed_by_handler_.load(std::memory_order_relaxed);
  });
}

void server_link::dispatch(server_call& call) {
  // A call that has waited for the backlog is dispatched again.
  if (!std::exchange(call.host, this)) call.needs_interception = !server_->interceptors.empty();
  call.method_name = call.method->method->name;
  call.finish = &run_handler;
  owner_engine_.start_completed(call);
}

void server_link::run_handler(operation& op, operation::completion_action action) {
  auto& call = static_cast<server_call&>(op);
  auto& self = static_cast<server_link&>(*call.host);
  // Counts as a started operation, so that the poll loop may run the next ready operation in the same pass.
  operation_started = true;
  handler_worker* worker = nullptr;
  {
    const engine::guard lock(self.owner_engine_);
    if (action == operation::completion_action::destroy || self.server_->current_phase == phase::closed)
      call.cancel(outcome::interrupted);
    if (!self.call_session_.begin_call(call)) return self.on_progress();
    worker = self.assign_idle_worker(call);
  }
  worker ? worker->start(call) : call.method->method->invoke(call);
}

void server_link::resume_handler(operation& resumption) {
  owner_engine_.start(resumption);
  owner_engine_.complete_unlinked(resumption, status::ok);
}

void server_link::cancel_handler(server_call& call) {
  cancellation& op = *std::make_unique<cancellation>(call).release();
  owner_engine_.start(op);
  owner_engine_.complete_unlinked(op, status::ok);
}

void server_link::reply(served_call& served) noexcept {
  auto& call = static_cast<server_call&>(served);
  const engine::guard lock(owner_engine_);
  if (call.reply_status != status::ok) record_failure(call);
  if (call.worker) release_worker(call);
  if (call.is_blocking) owner_engine_.work_finished();
  call.set_reply(convert_to_outcome(call.reply_status), std::move(call.reply_bytes), call.reply_failure_code);
  on_progress();
}

void server_link::record_failure(server_call& call) noexcept try {
  const std::string& name = call.method->method->name;
  if (call.reply_status == status::call_failure && !server_->observers.empty()) {
    keep_failure_text(call);
  } else if (call.reply_status == status::handler_failed && !call.is_cancelled()) {
    owner_engine_.log(log_level::warning,
                      "the handler of " + quoted(name) + " has failed: " + quoted(call.reply_bytes.get_view()));
  } else if (call.reply_status == status::bad_reply) {
    owner_engine_.log(log_level::warning,
                      "cannot encode the reply of " + quoted(name) + ": " + quoted(call.reply_bytes.get_view()));
  }
} catch (const std::bad_alloc&) {
  // The client and the observers still get the error code.
}

void server_link::open_stream(served_call& call) {
  const engine::guard lock(owner_engine_);
  static_cast<server_call&>(call).open_stream();
  on_progress();
}

std::string server_link::get_peer_identity() {
  const engine::guard lock(owner_engine_);
  return get_info().peer_identity;
}

void server_link::close_connection() {
  const engine::guard lock(owner_engine_);
  is_closed_by_handler_ = true;
  call_session_.end();
  on_progress();
}

void server_link::set_worker(served_call& served, std::shared_ptr<handler_worker> worker) {
  auto& call = static_cast<server_call&>(served);
  const engine::guard lock(owner_engine_);
  call.method->idle_workers.reserve(max_idle_workers);  // Keeps `release_worker` from allocating.
  call.worker = std::move(worker);
  owner_engine_.work_started();
  if (call.is_cancelled()) cancel_handler(call);
}

// The latest workers may still be finishing on other threads. One that stays in use has a child that outlives its call.
handler_worker* server_link::assign_idle_worker(server_call& call) {
  auto& workers = call.method->idle_workers;
  for (std::size_t depth = 1; depth <= workers.size(); ++depth) {
    std::shared_ptr<handler_worker>& candidate = workers[workers.size() - depth];
    const bool is_reserved = candidate->try_reserve();
    if (!is_reserved && depth < max_worker_candidates) continue;
    is_reserved ? call.worker.swap(candidate) : owner_engine_.destroy_unlocked(std::move(candidate));
    if (depth > 1) candidate = std::move(workers.back());
    workers.pop_back();
    if (is_reserved) owner_engine_.work_started();
    break;
  }
  return call.worker.get();
}

// A cancellation may still be on its way to the worker, and must not reach a later call.
void server_link::release_worker(server_call& call) {
  auto& workers = call.method->idle_workers;
  owner_engine_.work_finished();
  call.is_cancelled() || workers.size() == max_idle_workers ? owner_engine_.destroy_unlocked(std::move(call.worker))
                                                            : workers.push_back(std::move(call.worker));
}

bool server_link::try_pause_handler(call_id call, operation& resumption) {
  const engine::guard lock(owner_engine_);
  server_call* const existing = call_session_.find_call(call);
  const bool is_paused = existing && call_session_.try_pause_handler(*existing, resumption);
  on_progress();
  return is_paused;
}

void server_link::start(call_transfer& op) {
  const engine::guard lock(owner_engine_);
  owner_engine_.start(op);
  server_call* const call = call_session_.find_call(op.call);
  call ? call->start(op) : owner_engine_.complete(op, status::bad_descriptor);
  on_progress();
}

bool server_link::try_write(call_id call, encoded_bytes& value) {
  const engine::guard lock(owner_engine_);
  server_call* const existing = call_session_.find_call(call);
  const bool had_batch = has_batched_frames();
  if (!existing || !owner_engine_.allow_immediate_operation(value.size()) || !existing->try_write(value)) return false;
  // Starts the stall timer, or records the calls whose replies were in the batch that the value has flushed.
  if (!is_writable() || (had_batch && !has_batched_frames())) on_progress();
  return true;
}

void server_link::cancel(operation_id id, cancel_mode /*mode*/) {
  const engine::guard lock(owner_engine_);
  if (auto* const op = static_cast<call_transfer*>(owner_engine_.find(id)))
    call_session_.find_call(op->call)->cancel(*op);
  on_progress();
}

}  // namespace weft::detail::calls
