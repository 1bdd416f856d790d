#include <functional>

#include "base/process_stamp.hpp"
#include "channel/connection.hpp"
#include "channel/device/device_messages.hpp"
#include "memory/range_check.hpp"
#include "memory/ticket.hpp"

namespace weft::detail {
namespace {

using protocol::hello;
using opcode = transfer::opcode;

hello::hello_type select_hello_type(const std::vector<location>& peers, const channel_options& options) {
  if (peers.empty() || peers.size() > protocol::max_paths) {
    throw failure(status::invalid_argument,
                  format_text("a channel takes from 1 to {} addresses, but got {}", protocol::max_paths, peers.size()));
  }
  if (options.discover_rails) return hello::hello_type::discover_rails;
  return peers.size() > 1 ? hello::hello_type::multi_rail : hello::hello_type::single_rail;
}

/// Implements `channel` and `stream`: connects, and then forwards operations to a `connection`.
class channel_impl final : public channel_core,
                           public std::enable_shared_from_this<channel_impl>,
                           private closable,
                           private device_table::observer {
 public:
  /// The channel starts in the connected state if `connected` is not null.
  channel_impl(std::shared_ptr<engine> io_engine, framing kind, const channel_options& options,
               std::shared_ptr<connection> connected)
      : engine_(std::move(io_engine)), kind_(kind), options_(options), connection_(std::move(connected)) {
    if (connection_) attach_session();
  }

  void connect(operation& op, std::vector<location> peers) override {
    const engine::guard lock(*engine_);
    engine_->start(op);
    if (dialer_) return engine_->complete(op, status::already_started);
    if (is_connected() && !session_->is_ending()) return engine_->complete(op, status::already_connected);
    detach_session();
    if (connection_) {
      connection_->get_session().close();
      previous_stats_ += connection_->get_stats();
      engine_->destroy_unlocked(std::move(connection_));
    }
    if (device_messages_) engine_->destroy_unlocked(std::move(device_messages_));
    is_closed_ = false;
    error_text_.clear();
    pending_connect_.push_back(op);
    try {
      // A shared-memory channel has one rail.
      if (engine_->requires_shared_memory() && !peers.empty()) peers.resize(1);
      hello_ = hello::make_request(kind_, options_, select_hello_type(peers, options_));
      engine_->register_closable(*this);
      dialer_ = make_owned<rail_dialer>(*engine_, peers, source_address_, hello_,
                                        std::bind_front(&channel_impl::on_rail, this),
                                        std::bind_front(&channel_impl::on_unreachable, this));
    } catch (const failure& cause) {
      on_unreachable(cause.get_code(), cause.what());
    }
  }

  void send(transfer& op) override {
    engine& io_engine = *engine_;
    const auto try_short_path = [&] [[gnu::always_inline]] () noexcept {
      if (!try_send_contiguous(op.buffers)) return false;
      op.transferred = op.size;
      io_engine.start_completed(op);
      return true;
    };
    io_engine.run_locked(try_short_path, [this, &op] { start_send(op); });
  }

  void receive(receive_operation& op) override {
    using enum protocol::receiver::start_result;
    op.kind = opcode::receive;
    engine& io_engine = *engine_;
    const auto try_short_path = [&] [[gnu::always_inline]] () noexcept {
      const auto result = host_session_ && !op.needs_dispatch ? host_session_->try_start_receive(op) : not_started;
      if (result == waiting) io_engine.start(op);
      if (result == ready) io_engine.start_completed(op);
      return result != not_started;
    };
    io_engine.run_locked(try_short_path, [this, &op] { start_receive(op); });
  }

  bool try_send(std::span<const segment> buffers, std::size_t size) override {
    engine& io_engine = *engine_;
    const engine::guard lock(io_engine);
    if (!host_session_) return try_send_beside_device(buffers, size);
    if (!io_engine.allow_immediate_operation(size)) return false;
    return try_send_contiguous(buffers) || try_send_any(buffers, size);
  }

  std::size_t try_receive(std::span<const segment> buffers, std::size_t capacity) override {
    engine& io_engine = *engine_;
    const engine::guard lock(io_engine);
    if (!is_host_only()) return try_receive_beside_device(buffers, capacity);
    if (!io_engine.allow_immediate_operation(0)) return no_message;
    std::size_t size = buffers.size() == 1 ? host_session_->try_receive_contiguous(buffers.front()) : 0;
    if (size == 0) size = try_receive_any(buffers, capacity);
    if (size != no_message) io_engine.count_immediate_bytes(size);
    return size;
  }

  bool try_take_result(receive_operation& op) override {
    const engine::guard lock(*engine_);
    if (host_session_) {
      host_session_->take_result(op);
    } else if (op.source) {  // See `defer_dispatched_handler`.
      op.source->take_result(op);
      return false;
    } else if (connection_ && !(device_messages_ && device_messages_->try_take_result(op))) {
      connection_->get_session().take_result(op);
    }
    return true;
  }

  void abandon(receive_operation& op) noexcept override {
    const engine::guard lock(*engine_);
    if (connection_ && !(device_messages_ && device_messages_->try_abandon(op))) connection_->get_session().abandon(op);
    if (op.source) op.source->abandon(op);  // See `defer_dispatched_handler`.
  }

  void start_access(remote_transfer& op) override {
    const engine::guard lock(*engine_);
    engine_->start(op);
    is_usable() ? submit_transfer(op) : queue_or_reject(op);
  }

  void shutdown(operation& op) override {
    const engine::guard lock(*engine_);
    engine_->start(op);
    is_usable() ? start_shutdown(&op) : engine_->complete(op, get_state_error());
  }

  status shutdown_now(bool stop_sending, bool stop_receiving) override {
    const engine::guard lock(*engine_);
    if (!is_usable()) return get_state_error();
    if (!is_connected()) return status::not_connected;
    if (stop_sending) start_shutdown(nullptr);
    if (stop_receiving) session_->shutdown_receiving();
    return status::ok;
  }

  std::shared_ptr<grant_core> expose(segment memory, remote_access rights) override {
    const engine::guard lock(*engine_);
    if (!is_usable()) throw failure(status::not_connected, "cannot expose memory: not connected");
    check_exposed_range(*engine_, memory, rights);
    return connection_->expose(memory, rights);
  }

  void bind(const location& source) override {
    const engine::guard lock(*engine_);
    source_address_ = source;
  }

  // Every operation supports total cancellation, so every `mode` acts as a terminal one.
  void cancel(operation_id id, cancel_mode /*mode*/) override {
    const engine::guard lock(*engine_);
    operation* op = engine_->find_for_cancellation(id, cancel_mode::terminal);
    if (op && op == pending_connect_.front()) return stop_connecting(status::aborted);
    if (op && dialer_ && !op->is_in_progress) return engine_->complete(*op, status::aborted);
    if (device_messages_ && device_messages_->try_cancel(id, op)) return;
    if (connection_) connection_->get_session().cancel(id, op);
  }

  void cancel_all() override {
    const engine::guard lock(*engine_);
    stop_connecting(status::aborted);
    if (device_messages_) device_messages_->cancel_all();
    if (connection_) connection_->get_session().cancel_all();
  }

  void close() noexcept override {
    const engine::guard lock(*engine_);
    is_closed_ = true;
    detach_session();
    stop_connecting(status::aborted);
    if (connection_) connection_->get_session().close();
  }

  void abort() noexcept override {
    {
      const engine::guard lock(*engine_);
      if (session_) session_->fail(status::aborted, {});
    }
    close();
  }

  bool is_open() override {
    const engine::guard lock(*engine_);
    return !engine_->is_stopped() && (dialer_ || is_connected());
  }

  std::size_t available() override {
    const engine::guard lock(*engine_);
    return (connection_ ? connection_->get_session().available() : 0) +
           (device_messages_ ? device_messages_->get_held_size() : 0);
  }

  connection_info get_connection_info() override {
    const engine::guard lock(*engine_);
    return connection_ ? connection_->get_info() : connection_info{.error_text = error_text_};
  }

  traffic_stats stats() override {
    const engine::guard lock(*engine_);
    traffic_stats total = previous_stats_;
    if (connection_) total += connection_->get_stats();
    return total;
  }

  std::vector<rail_stats> get_rail_stats() override {
    const engine::guard lock(*engine_);
    return connection_ ? connection_->get_rail_stats() : std::vector<rail_stats>();
  }

  location local_address() override { return get_connection_info().local; }
  std::shared_ptr<fabric_core> fabric() override { return engine_; }

 private:
  /// The error for an operation that starts while `is_usable` is false.
  [[nodiscard]] status get_state_error() const noexcept {
    return is_closed_ || connection_ ? status::bad_descriptor : status::not_connected;
  }

  // As with a socket, an orderly close by the peer leaves this side open.
  [[nodiscard]] bool is_connected() const noexcept {
    return is_usable() && (!session_->has_ended() || session_->is_ending());
  }

  [[nodiscard]] bool is_usable() const noexcept { return session_ && session_->get_end_status() != status::aborted; }

  /// As `is_usable`, unless the fabric has device memory.
  [[nodiscard]] bool is_host_only() const noexcept {
    return host_session_ && host_session_->get_end_status() != status::aborted;
  }

  void attach_session() noexcept {
    host_session_ = session_ = &connection_->get_session();
    engine_->use_service<memory_table>().get_devices().add_observer(*this);
  }

  void detach_session() noexcept {
    host_session_ = session_ = nullptr;
    device_table::observer::unlink();
    if (device_messages_) device_messages_->close();
  }

  void on_device_memory() noexcept override { host_session_ = nullptr; }

  /// Requires that the channel is usable, and not `is_host_only`.
  device::device_messages& get_device_messages() {
    if (!device_messages_) device_messages_ = std::make_shared<device::device_messages>(*engine_, connection_);
    return *device_messages_;
  }

  /// For a send or a receive, unless `is_host_only`.
  [[gnu::noinline]] void submit_slow_path(transfer& op) {
    if (!is_usable()) return queue_or_reject(op);
    op.kind == opcode::send ? get_device_messages().send(op)
                            : get_device_messages().receive(static_cast<receive_operation&>(op));
  }

  [[gnu::noinline]] bool try_send_beside_device(std::span<const segment> buffers, std::size_t size) {
    return is_usable() && get_device_messages().can_pass_send(buffers) && engine_->allow_immediate_operation(size) &&
           try_send_any(buffers, size);
  }

  [[gnu::noinline]] std::size_t try_receive_beside_device(std::span<const segment> buffers, std::size_t capacity) {
    const bool can_pass =
        is_usable() && get_device_messages().can_pass_receive(buffers) && engine_->allow_immediate_operation(0);
    const std::size_t size = can_pass ? try_receive_any(buffers, capacity) : no_message;
    if (size != no_message) engine_->count_immediate_bytes(size);
    return size;
  }

  void start_shutdown(operation* op) { device_messages_ ? device_messages_->shutdown(op) : session_->shutdown(op); }

  // Such a message is too short for a range check.
  [[gnu::always_inline]] bool try_send_contiguous(std::span<const segment> buffers) noexcept {
    return buffers.size() == 1 && host_session_ && host_session_->try_send_contiguous(buffers.front());
  }

  void start_send(transfer& op) {
    engine_->start(op);
    if (!is_host_only()) return submit_slow_path(op);
    needs_send_checks(op.size) ? submit_transfer(op) : host_session_->send(op);
  }

  void start_receive(receive_operation& op) {
    if (op.needs_dispatch) op.channel = shared_from_this();
    engine_->start(op);
    is_host_only() ? host_session_->receive(op) : submit_slow_path(op);
  }

  [[gnu::noinline]] std::size_t try_receive_any(std::span<const segment> buffers, std::size_t capacity) {
    const auto size = session_->get_immediate_size();
    return size && *size <= capacity && session_->try_receive(buffers, *size) ? *size : no_message;
  }

  [[gnu::noinline]] void queue_or_reject(transfer& op) noexcept {
    dialer_ ? queued_transfers_.push_back(op) : engine_->complete(op, get_state_error());
  }

  /// The checks that a short send skips, unless the process has forked.
  auto find_transfer_error(transfer& op) {
    connection_->fail_if_inherited();
    return find_bad_buffer(*engine_, op);
  }
  [[nodiscard]] bool needs_send_checks(std::size_t size) const noexcept {
    return size >= min_checked_size || stamp_.is_inherited();
  }

  [[gnu::noinline]] bool try_send_any(std::span<const segment> buffers, std::size_t size) {
    if (needs_send_checks(size)) {
      transfer op;
      op.buffers = buffers;
      op.size = size;
      if (find_transfer_error(op)) return false;
    }
    return session_->try_send(buffers, size);
  }

  [[gnu::noinline]] void submit_transfer(transfer& op) {
    if (op.kind == opcode::receive) return session_->receive(static_cast<receive_operation&>(op));
    if (const auto error = find_transfer_error(op))
      return connection_->reject_operation(op, error->get_code(), error->what());
    if (op.kind == opcode::send) return session_->send(op);
    auto& access = static_cast<remote_transfer&>(op);
    if (const status error = op.kind == opcode::fence ? status::ok : check_access(access); error != status::ok)
      return connection_->reject_operation(op, error, describe_access_error(access));
    session_->access(access);
  }

  void stop_connecting(status error) noexcept {
    dialer_.reset();
    closable::unlink();
    engine_->complete_all(pending_connect_, error);
    engine_->complete_all(queued_transfers_, error);
  }

  void force_close() noexcept override { stop_connecting(status::aborted); }

  void on_rail(connected_rail new_rail, const hello& reply) {
    const auto parameters =
        negotiate_for_rail(new_rail, hello_, reply, reply.packet_size, connection::get_linger(options_));
    connection_ = std::make_shared<connection>(*engine_, parameters);
    attach_session();
    connection_->attach_as_client(std::move(new_rail), hello_, reply);
    if (parameters.is_multi_rail) connection_->adopt_dialer(std::move(dialer_));
    dialer_.reset();
    closable::unlink();
    engine_->complete_all(pending_connect_, status::ok);
    while (auto* const op = static_cast<transfer*>(queued_transfers_.pop_front())) {
      const bool is_message = op->kind == opcode::send || op->kind == opcode::receive;
      is_message && !is_host_only() ? submit_slow_path(*op) : submit_transfer(*op);
    }
  }

  void on_unreachable(status cause, const std::string& text) {
    ++previous_stats_.errors;
    error_text_ = text;
    stop_connecting(cause);
  }

  std::shared_ptr<engine> engine_;
  framing kind_;
  process_stamp stamp_;
  channel_options options_;
  std::optional<location> source_address_;

  hello hello_;
  owned<rail_dialer> dialer_;         // Set while connecting.
  list<operation> pending_connect_;   // At most one operation.
  list<operation> queued_transfers_;  // Started while connecting.

  std::shared_ptr<connection> connection_;  // Kept after the session ends, for its info and unread messages.
  protocol::session* session_ = nullptr;    // The session of `connection_`; null after a local close.
  // As `session_`, but null once the fabric has device memory. The short paths thus need no further test for that.
  protocol::session* host_session_ = nullptr;
  std::shared_ptr<device::device_messages> device_messages_;  // Created on first use.
  bool is_closed_ = false;
  std::string error_text_;
  traffic_stats previous_stats_;
};

}  // namespace

std::shared_ptr<channel_core> make_channel_core(const std::shared_ptr<fabric_core>& fabric, framing kind,
                                                const channel_options& options) {
  return std::make_shared<channel_impl>(engine::from(fabric), kind, options, nullptr);
}

std::shared_ptr<channel_core> make_accepted_channel(engine& io_engine, framing kind, const channel_options& options,
                                                    std::shared_ptr<connection> accepted) {
  return std::make_shared<channel_impl>(io_engine.get_shared(), kind, options, std::move(accepted));
}

}  // namespace weft::detail
