// A server's listener and its lifecycle, from running to shut down.

#include "channel/channel_admission.hpp"
#include "rpc/server_link.hpp"

namespace weft::detail::calls {
namespace {

void add_counts(rpc::method_stats& sum, const rpc::method_stats& addend) noexcept {
  sum.calls += addend.calls;
  sum.errors += addend.errors;
  sum.latency.sum += addend.latency.sum;
  std::ranges::transform(sum.latency.buckets, addend.latency.buckets, sum.latency.buckets.begin(), std::plus());
}

class server_impl final : public server_core, public std::enable_shared_from_this<server_impl>, private closable {
  using phase = server_state::phase;

 public:
  server_impl(std::shared_ptr<engine> owner_engine, const rpc::server_options& options)
      : engine_(std::move(owner_engine)), state_(std::make_shared<server_state>(options)) {
    check_message_limit(options.max_message_size);
    if (!is_nonzero_up_to(options.max_calls_per_connection, max_slot_count) || options.max_calls == 0) {
      throw failure(status::invalid_argument,
                    format_text("max_calls_per_connection {} must be from 1 to 65,536, and max_calls {} above 0",
                                options.max_calls_per_connection, options.max_calls));
    }
  }

  void listen(const location& bind_address) {
    state_->on_drained = [weak = weak_from_this()](engine& current_engine) {
      if (auto self = weak.lock()) {
        self->post_end();
        current_engine.destroy_unlocked(std::move(self));
      }
    };
    const auto make_link = [state = state_](engine& owner_engine, const protocol::negotiated_parameters& parameters) {
      return std::make_shared<server_link>(owner_engine, parameters, state);
    };
    listener_ = listen_for_connections(engine_, bind_address,
                                       channel_link::make_channel_options(state_->options.peer_timeout), make_link);
    const engine::guard lock(*engine_);
    engine_->register_closable(*this);
  }

  void add_method(std::unique_ptr<method_core> method) override { state_->add_method(std::move(method)); }

  void add_interceptor(interceptor function) override { state_->interceptors.push_back(std::move(function)); }
  void add_observer(completion_observer observer) override { state_->observers.push_back(std::move(observer)); }

  void run(operation& op) override {
    op.is_in_progress = true;
    wait_for_end(op);
    advance_phase(phase::running);
  }

  void shutdown(operation& op) override {
    wait_for_end(op);
    // Releases the port for a replacement server.
    listener_->close();
    advance_phase(phase::shutting_down);
    if (state_->is_drained()) post_end();
  }

  // Cancelling a shutdown ends only the wait. Cancelling a run closes the server.
  void cancel(operation_id id, cancel_mode mode) override {
    {
      const engine::guard lock(*engine_);
      operation* const op = engine_->find_for_cancellation(id, mode);
      if (!op) return;
      if (!op->is_in_progress) return engine_->complete(*op, status::aborted);
    }
    if (mode == cancel_mode::terminal) close();
  }

  void close() noexcept override {
    listener_->close();
    advance_phase(phase::closed);
    const engine::guard lock(*engine_);
    if (final_status_ || state_->is_drained()) return end();
    // The pending operations wait for the last handler, even if the server is destroyed.
    if (!waits_.empty()) self_reference_ = shared_from_this();
  }

  void spread_over(std::vector<std::shared_ptr<fabric_core>> fabrics) override {
    listener_->spread_over(std::move(fabrics));
  }

  location local_address() override { return listener_->local_address(); }

  rpc::server_stats stats() override {
    rpc::server_stats total = state_->make_empty_stats();
    for (const server_shard* shard : state_->get_shards()) {
      const engine::guard lock(*shard->owner_engine);
      for (const auto& [name, method] : shard->methods) add_counts(total.methods[std::string(name)], method.stats);
      for (const server_link& connection_link : shard->links) total.connections += connection_link.is_open() ? 1U : 0U;
      total.calls_under_way += shard->call_count;
      total.unknown_methods += shard->unknown_methods;
    }
    return total;
  }

 private:
  void wait_for_end(operation& op) {
    const engine::guard lock(*engine_);
    engine_->start(op);
    if (final_status_) return engine_->complete(op, *final_status_);
    if (state_->current_phase == phase::closed) op.result = status::bad_descriptor;
    waits_.push_back(op);
  }

  /// Call without a lock. Acquires each fabric's lock in turn.
  void advance_phase(phase next) {
    for (phase previous = state_->current_phase;
         previous < next && !state_->current_phase.compare_exchange_weak(previous, next);) {
    }
    for (server_shard* shard : state_->get_shards()) {
      const engine::guard lock(*shard->owner_engine);
      apply_phase_to_links(*shard);
    }
  }

  static void apply_phase_to_links(server_shard& shard) {
    for (server_link& connection_link : shard.links) connection_link.apply_server_phase();
  }

  /// Callable from any thread, with or without a lock.
  void post_end() {
    engine_->post([weak = weak_from_this(), owner_engine = engine_.get()] {
      if (auto self = weak.lock()) {
        if (self->state_->is_drained()) self->end();
        owner_engine->destroy_unlocked(std::move(self));
      }
    });
  }

  void end() noexcept {
    closable::unlink();
    const bool is_closed = state_->current_phase == phase::closed;
    if (!final_status_) final_status_ = is_closed ? status::bad_descriptor : status::ok;
    for (operation& op : waits_)
      engine_->complete(op, is_closed && op.result == status::ok ? status::aborted : op.result);
    if (self_reference_) engine_->destroy_unlocked(std::move(self_reference_));
  }

  // Posts to the other fabrics, because their locks cannot be acquired under this one.
  void force_close() noexcept override {
    state_->current_phase = phase::closed;
    for (server_shard* shard : state_->get_shards()) {
      if (shard->owner_engine == engine_) continue;
      shard->owner_engine->post([shard, state = state_] { apply_phase_to_links(*shard); });
    }
    end();
  }

  std::shared_ptr<engine> engine_;
  std::shared_ptr<server_state> state_;
  std::shared_ptr<listener_core> listener_;
  list<operation> waits_;  // The pending runs, which have `is_in_progress`, and shutdowns.
  std::shared_ptr<server_impl> self_reference_;
  std::optional<status> final_status_;
};

}  // namespace

std::shared_ptr<server_core> make_server_core(const std::shared_ptr<fabric_core>& fabric, const location& bind_address,
                                              const rpc::server_options& options) {
  auto server = std::make_shared<server_impl>(engine::from(fabric), options);
  server->listen(bind_address);
  return server;
}

}  // namespace weft::detail::calls
