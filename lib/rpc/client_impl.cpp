// Connects a client's `caller` to the engine and to the channels that it dials.

#include <ctime>
#include <expected>
#include <list>
#include <random>

#include "base/random.hpp"
#include "memory/range_check.hpp"
#include "ofi/socket_address.hpp"
#include "rpc/channel_link.hpp"
#include "rpc/protocol/caller.hpp"

namespace weft::detail::calls {
namespace {

class client_impl;

/// For use in every call: the coarse clock is five times faster.
time_point read_coarse_clock() noexcept {
  timespec now{};
  ::clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return time_point(std::chrono::seconds(now.tv_sec) + duration(now.tv_nsec));
}

std::expected<std::vector<location>, failure> resolve_host_name(const location& name) try {
  std::vector<location> addresses;
  for (const ofi::socket_address& address : ofi::resolve(name)) addresses.push_back(address.to_location());
  return addresses;
} catch (const failure& cause) {
  return std::unexpected(cause);
}

class client_link final : public channel_link, public list_hook<client_link> {
 public:
  client_link(engine& owner_engine, const protocol::negotiated_parameters& parameters,
              std::shared_ptr<client_impl> owner)
      : channel_link(owner_engine, parameters), owner_(std::move(owner)) {}

  time_point get_heartbeat_deadline() { return get_session().get_heartbeat_deadline(); }

  client_session* call_session = nullptr;

 private:
  void on_frame(message_bytes&& frame) override { call_session->on_frame(std::move(frame)); }
  void on_lost(status cause, const std::string& reason) override;
  void on_progress() override {
    if (call_session) call_session->process_send_queue();
  }

  std::shared_ptr<client_impl> owner_;
};

class client_impl final : public client_core,
                          public std::enable_shared_from_this<client_impl>,
                          private caller::host,
                          private closable {
 public:
  client_impl(std::shared_ptr<engine> owner_engine, std::span<const location> servers,
              const rpc::client_options& options)
      : engine_(std::move(owner_engine)),
        channel_options_(channel_link::make_channel_options(options.peer_timeout)),
        caller_(*this, options, static_cast<std::uint32_t>(generate_secret())),
        timer_(*engine_, [this] { caller_.on_timer(); }) {
    check_message_limit(options.max_message_size);
    if (servers.empty()) throw failure(status::invalid_argument, "the list of server addresses is empty");
    for (const location& server : servers) caller_.add_address(server, !ofi::socket_address::from_numeric(server));
    const engine::guard lock(*engine_);
    engine_->register_closable(*this);
  }

  void start(call_op& op, outgoing_request&& request, duration timeout) override {
    const engine::guard lock(*engine_);
    engine_->start(op);
    for (attachment& memory : request.attachments) {
      const device_table& devices = engine_->use_service<memory_table>().get_devices();
      memory.is_on_device = devices.is_enabled() && devices.find_memory({memory.data, memory.size});
      if (memory.size <= max_inline_size && memory.rights == remote_access::read) continue;
      if (const auto error = find_bad_range(*engine_, std::array{segment(memory.data, memory.size)}, memory.rights)) {
        caller_.set_error_text(error->what());
        return engine_->complete(op, error->get_code());
      }
    }
    if (const time_point coarse_now = read_coarse_clock(); coarse_now != heartbeat_check_time_)
      retire_overdue_sessions(coarse_now);
    caller_.start(op, std::move(request), timeout);
  }

  void read(client_call& stream, client_op& op) override {
    const engine::guard lock(*engine_);
    if (caller_.try_read(stream, op.reply)) return engine_->start_completed(op);
    engine_->start(op);
    caller_.read(stream, op);
  }

  void write(client_call& stream, stream_write& op) override {
    const engine::guard lock(*engine_);
    if (op.kind == stream_write::opcode::value && op.encode_status == status::ok && stream.try_write(op.value))
      return engine_->start_completed(op);
    engine_->start(op);
    caller_.write(stream, op);
  }

  bool try_read(client_call& stream, received_message& value) override {
    const engine::guard lock(*engine_);
    if (!engine_->allow_immediate_operation(0) || !caller_.try_read(stream, value)) return false;
    engine_->count_immediate_bytes(value.bytes.size());
    return true;
  }

  bool try_write(client_call& stream, encoded_bytes& value) override {
    const engine::guard lock(*engine_);
    return engine_->allow_immediate_operation(value.size()) && stream.try_write(value);
  }

  void release(client_call& stream) noexcept override {
    const engine::guard lock(*engine_);
    caller_.release(stream);
  }

  void cancel(operation_id id, cancel_mode mode) override {
    const engine::guard lock(*engine_);
    auto* const op = static_cast<client_op*>(engine_->find(id));
    // A call that has been sent may have side effects, so it supports only terminal cancellation.
    if (op && (mode == cancel_mode::terminal || !op->call || !op->call->is_sent())) caller_.cancel(*op);
  }

  void cancel_all() override {
    const engine::guard lock(*engine_);
    caller_.cancel_all();
  }

  void close() noexcept override {
    const engine::guard lock(*engine_);
    force_close();
  }

  connection_info get_connection_info() override {
    const engine::guard lock(*engine_);
    client_link* const newest_link = links_.front();
    connection_info info = newest_link ? newest_link->get_info() : connection_info();
    info.error_text = caller_.get_error_text();
    return info;
  }

  traffic_stats stats() override {
    const engine::guard lock(*engine_);
    traffic_stats total = previous_stats_;
    for (client_link& open_link : links_) total += open_link.get_stats();
    return total;
  }

  void on_lost(client_link& lost_link, status cause, const std::string& reason) {
    previous_stats_ += lost_link.get_stats();
    lost_link.list_hook<client_link>::unlink();
    caller_.detach(*std::exchange(lost_link.call_session, nullptr), cause, reason);
  }

 private:
  struct dial_attempt {
    replica& target;
    protocol::hello hello{};
    owned<rail_dialer> dialer{};
  };

  // The server may have dropped such a connection, and a call would then fail with `connection_lost` (may have run).
  [[gnu::noinline]] void retire_overdue_sessions(time_point coarse_now) {
    heartbeat_check_time_ = coarse_now;
    for (client_link& open_link : links_) {
      if (coarse_now > open_link.get_heartbeat_deadline())
        open_link.call_session->retire("the client's event loop was stopped past its heartbeat deadline");
    }
  }

  time_point now() override { return clock::now(); }
  void finish_operation(operation& op, status result) override { engine_->complete(op, result); }
  void arm_call_timer(time_point expiry) override { timer_.expire_at(expiry); }
  duration add_jitter(duration delay) override {
    return duration(std::uniform_int_distribution(delay.count() / 2, delay.count())(random_));
  }

  void resolve(server_address& target) override {
    auto lookup = [token = std::weak_ptr(open_token_), &target, name = target.name] {
      return [token, &target, result = resolve_host_name(name)] {
        if (const auto self = token.lock()) (*self)->on_resolved(target, result);
      };
    };
    try {
      engine_->start_lookup(std::move(lookup), lookup_kind::host_name);
    } catch (const failure& cause) {
      post_unless_closed([this, &target, cause] { on_resolved(target, std::unexpected(cause)); });
    }
  }

  void post_unless_closed(std::function<void()> function) {
    engine_->post([token = std::weak_ptr(open_token_), function = std::move(function)] {
      if (!token.expired()) function();
    });
  }

  void on_resolved(server_address& target, const std::expected<std::vector<location>, failure>& result) {
    if (result) return caller_.on_resolved(target, *result);
    ++previous_stats_.errors;
    caller_.on_resolve_failed(target, result.error().get_code(), result.error().what());
  }

  void dial(replica& target) override {
    dial_attempt& attempt = dial_attempts_.emplace_back(target);
    try {
      attempt.hello =
          protocol::hello::make_request(framing::messages, channel_options_, protocol::hello::hello_type::single_rail);
      attempt.dialer = make_owned<rail_dialer>(*engine_, std::vector{target.address}, std::nullopt, attempt.hello,
                                               std::bind_front(&client_impl::on_rail, this, std::ref(attempt)),
                                               std::bind_front(&client_impl::on_unreachable, this, std::ref(attempt)),
                                               target.get_name().host);
    } catch (const failure& cause) {
      post_unless_closed([this, &attempt, cause] { on_unreachable(attempt, cause.get_code(), cause.what()); });
    }
  }

  /// Destroys `attempt`.
  replica& end_attempt(dial_attempt& attempt) {
    replica& target = attempt.target;
    dial_attempts_.remove_if([&](const dial_attempt& candidate) { return &candidate == &attempt; });
    return target;
  }

  void on_rail(dial_attempt& attempt, connected_rail rail, const protocol::hello& reply) {
    const protocol::hello hello = attempt.hello;
    replica& target = end_attempt(attempt);
    const auto parameters =
        negotiate_for_rail(rail, hello, reply, reply.packet_size, connection::get_linger(channel_options_));
    const auto new_link = std::make_shared<client_link>(*engine_, parameters, shared_from_this());
    new_link->attach_as_client(std::move(rail), hello, reply);
    links_.prepend(*new_link);
    new_link->call_session = &caller_.attach(target, *new_link, get_transport_rank(new_link->get_info().provider));
  }

  /// Shared memory and RDM providers come first, and then the connected providers in order of preference.
  [[nodiscard]] std::size_t get_transport_rank(std::string_view provider_name) const {
    const auto& providers = engine_->get_connected_providers();
    for (std::size_t index = 0; index < providers.size(); ++index) {
      if (providers[index]->get_name() == provider_name) return index + 1;
    }
    return 0;
  }

  void on_unreachable(dial_attempt& attempt, status cause, const std::string& text) {
    ++previous_stats_.errors;
    // Another program may hold the port only until the server starts.
    caller_.on_dial_failed(end_attempt(attempt), cause == status::not_weft ? status::connection_refused : cause, text);
  }

  void force_close() noexcept override {
    closable::unlink();
    dial_attempts_.clear();
    open_token_.reset();
    caller_.close();
    timer_.cancel();
  }

  std::shared_ptr<engine> engine_;
  const channel_options channel_options_;
  caller caller_;
  timer timer_;
  std::minstd_rand random_{static_cast<std::uint32_t>(generate_secret())};

  std::list<dial_attempt> dial_attempts_;
  // Lookups and posted functions hold weak references, which expire when the client closes.
  std::shared_ptr<client_impl*> open_token_ = std::make_shared<client_impl*>(this);
  list<client_link, client_link> links_;  // The most recent is first.
  time_point heartbeat_check_time_;
  traffic_stats previous_stats_;
};

void client_link::on_lost(status cause, const std::string& reason) { owner_->on_lost(*this, cause, reason); }

}  // namespace

std::shared_ptr<client_core> make_client_core(const std::shared_ptr<fabric_core>& fabric,
                                              std::span<const location> servers, const rpc::client_options& options) {
  return std::make_shared<client_impl>(engine::from(fabric), servers, options);
}

}  // namespace weft::detail::calls
